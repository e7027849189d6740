package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/internal/holdings"
)

func releaseCommand(o *options) *cobra.Command {
	var (
		force   bool
		machine string
	)
	cmd := &cobra.Command{
		Use:   "release ADDRESS|SUBNET|VERDICT...",
		Short: "Free addresses by hand, unless they are in use",
		Long: `Free the given addresses under the lock, whatever their age or owner. It refuses
one that is in use, or whose use cannot be checked, and says who holds it. A subnet
or a verdict stands for the reservations that match it. Given both, it takes those
that match both.

With --teardown it also takes an address that is held by a sandbox with no process.
It sends the sandbox's DEL if it can, deletes its links and unpins its netns. That
needs no CRI runtime.

Another machine's reservations, as on a shared or cloned disk, match no subnet or
verdict unless --machine names that machine.`,
		Example: `  ipam-gc release 10.244.1.17 --dry-run
  ipam-gc release 10.244.1.17 fd00:10:244:1::11
  ipam-gc release unverified 10.88.0.0/24
  ipam-gc release --teardown 10.244.1.17
  ipam-gc release --machine old-node --dry-run`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 && machine == "" {
				return errors.New("name at least one address, subnet or verdict to release")
			}
			selection, err := parseSelection(args)
			if err != nil {
				return err
			}
			selection.Force, selection.Teardown, selection.Machine = force, o.plan.Teardown, machine
			many := len(selection.Subnets)+len(selection.Verdicts) > 0 || machine != ""
			if many && force {
				return errors.New("--force takes only addresses, so that no running pod loses one unnamed")
			}
			if many && o.plan.Teardown {
				return errors.New("--teardown takes only addresses, " +
					"because a pod that is starting has no process either")
			}
			release := func(c *gc.Collector, ctx context.Context) *gc.Report {
				return c.Release(ctx, selection)
			}
			return o.examine(cmd, release, func(s *session) error {
				s.noteSharedRanges(force)
				asked := report.Findings{Report: s.Report, Wanted: func(f *gc.Finding) bool {
					return f.Action != "" || slices.Contains(selection.Addrs, f.Addr)
				}}
				if s.output == asJSON {
					return report.WriteJSON(s.stdout, s.outcome(), asked, s.DryRun)
				}
				if verdicts, _ := asked.Tally(); len(verdicts) == 0 && s.Err == nil {
					return s.println("no reservation matches, so nothing was released")
				}
				return s.style.Table(s.stdout, asked, true)
			})
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "free it even if it is in use; two pods may then get one address, on a shared range anywhere in the cluster")
	cmd.Flags().BoolVar(&o.plan.Teardown, "teardown", false, "first remove the address from a sandbox that has no process")
	cmd.Flags().StringVar(&machine, "machine", "", "free what the other machine with this `HOSTNAME` has reserved")
	cmd.Flags().BoolVar(&o.plan.DryRun, "dry-run", false, "show what would be freed and change nothing")
	return cmd
}

// noteSharedRanges says how far a forced release reaches.
func (s *session) noteSharedRanges(force bool) {
	for i, n := range s.Report.Networks {
		isFreed := func(f gc.Finding) bool { return f.Action != "" }
		if name := s.Node.Networks[i].SharedRange; force && name != "" && slices.ContainsFunc(n.Findings, isFreed) {
			fmt.Fprintf(s.Stderr, "ipam-gc: network %s uses the shared range %s, so --force frees an address for the whole cluster: "+
				"once no interface here has it, a pod on any node may get it\n", n.Store.Network(), name)
		}
	}
}

func parseSelection(args []string) (s gc.Selection, err error) {
	for _, arg := range args {
		switch subnet, verdict := holdings.ParseFilter(arg).Subnet, gc.Verdict(arg); {
		case subnet.IsSingleIP():
			if !slices.Contains(s.Addrs, subnet.Addr()) {
				s.Addrs = append(s.Addrs, subnet.Addr())
			}
		case subnet.IsValid():
			s.Subnets = append(s.Subnets, subnet)
		case slices.Contains([]gc.Verdict{gc.Leaked, gc.Foreign, gc.Unverified, gc.Held}, verdict):
			s.Verdicts = append(s.Verdicts, verdict)
		default:
			return s, fmt.Errorf("%q is not an address, a subnet, or one of leaked, foreign, unverified and held; "+
				"ipam-gc list finds the address of an ID or a pod", arg)
		}
	}
	return s, nil
}
