package cli

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
)

func listCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list [ADDRESS|ID|POD|VERDICT]",
		Short: "Show each reservation's owner, pod, age, verdict and reason",
		Long: `Show the reservations, in address order. An argument keeps those with that
address, subnet or verdict, and those whose container ID, pod name or
NAMESPACE/NAME starts with it. It changes nothing.`,
		Example: `  ipam-gc list
  ipam-gc list 10.244.1.17
  ipam-gc list leaked
  ipam-gc list 3f9a1c
  ipam-gc list kube-system/coredns`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			return o.examine(cmd, (*gc.Collector).Survey, func(s *session) error { return s.showList(strings.Join(args, "")) })
		},
	}
	o.addGraceFlag(cmd)
	return cmd
}

// parseAddress also takes an address as `ip addr` shows it, with its mask.
func parseAddress(text string) (netip.Addr, bool) {
	a, err := netip.ParseAddr(text)
	if p, masked := netip.ParsePrefix(text); masked == nil && (p != p.Masked() || p.IsSingleIP()) {
		a, err = p.Addr(), nil
	}
	return a.Unmap(), err == nil
}

func (s *session) showList(query string) error {
	addr, byAddress := parseAddress(query)
	subnet, _ := netip.ParsePrefix(query)
	found := report.Findings{Report: s.report, Wanted: func(f *gc.Finding) bool {
		if byAddress {
			return f.Addr == addr
		}
		return subnet.Contains(f.Addr) || string(f.Verdict) == query ||
			strings.HasPrefix(string(f.Owner.ID), query) || strings.HasPrefix(f.Pod.Name, query) ||
			(strings.Contains(query, "/") && strings.HasPrefix(f.Pod.Namespace+"/"+f.Pod.Name, query))
	}}
	switch verdicts, _ := found.Tally(); {
	case s.output == asJSON:
		return report.WriteJSON(s.stdout, s.outcome(), found, false)
	case len(verdicts) > 0 || s.blank():
		return s.style.Table(s.stdout, found, false)
	case query == "":
		return s.println("no reservations")
	}
	for _, u := range s.node.Measure(s.report) {
		for _, stamp := range u.Cooling {
			if stamp.Addr == addr {
				return s.println(fmt.Sprintf("%s is not reserved; it cools for %s more in network %s, and was last held by %s",
					addr, stamp.Left.Round(time.Second), u.Store.Network(), stamp.HeldBy))
			}
		}
	}
	return s.println("no reservation matches " + query + " by address, subnet, verdict, ID or pod")
}
