package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
)

func releaseCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release ADDRESS...",
		Short: "Free addresses by hand, unless they are in use",
		Long: `Free the given addresses under the lock, whatever their age or owner. It refuses
one that is in use, or whose use cannot be checked, and says who holds it.`,
		Example: `  ipam-gc release 10.244.1.17 --dry-run
  ipam-gc release 10.244.1.17 fd00:10:244:1::11`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			addrs, err := parseAddresses(args)
			if err != nil {
				return err
			}
			o.grace = 0 // the other commands' default shares the field
			work := func(c *gc.Collector, ctx context.Context) *gc.Report { return c.Release(ctx, addrs, o.force) }
			return o.examine(cmd, work, func(s *session) error {
				asked := report.Findings{Report: s.report, Wanted: func(f *gc.Finding) bool { return slices.Contains(addrs, f.Addr) }}
				if s.output == asJSON {
					return report.WriteJSON(s.stdout, s.outcome(), asked, s.dryRun)
				}
				return s.style.Table(s.stdout, asked, true)
			})
		},
	}
	cmd.Flags().BoolVar(&o.force, "force", false, "free it even if it is in use; two pods may then get one address")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "show what would be freed and change nothing")
	return cmd
}

func parseAddresses(args []string) ([]netip.Addr, error) {
	if len(args) == 0 {
		return nil, errors.New("name at least one address to release")
	}
	var addrs []netip.Addr
	for _, arg := range args {
		a, ok := parseAddress(arg)
		if !ok {
			return nil, fmt.Errorf("%q is not an address; ipam-gc list finds the address of an ID or a pod", arg)
		}
		if !slices.Contains(addrs, a) {
			addrs = append(addrs, a)
		}
	}
	return addrs, nil
}
