package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
)

func listCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list [ADDRESS|ID|POD|VERDICT]",
		Short: "Show each reservation's owner, pod, age, verdict and reason",
		Long: `Show the reservations in address order, and then the addresses that are cooling or
set aside. An argument keeps those with that address, subnet or verdict, and those
whose container ID, pod name or NAMESPACE/NAME starts with it. It changes nothing.`,
		Example: `  ipam-gc list
  ipam-gc list 10.244.1.17
  ipam-gc list leaked
  ipam-gc list cooling
  ipam-gc list set-aside
  ipam-gc list 3f9a1c
  ipam-gc list kube-system/coredns`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			return o.examine(cmd, (*gc.Collector).Survey,
				func(s *session) error { return s.showList(strings.Join(args, "")) })
		},
	}
	o.addGraceFlag(cmd)
	return cmd
}

func (s *session) showList(query string) error {
	filter := holdings.ParseFilter(query)
	isShown := func(f *gc.Finding) bool {
		return !slices.ContainsFunc(s.Node.Networks, func(n node.Network) bool { return !n.Shows(f.Addr) })
	}
	found := report.Findings{Report: s.Report, Withheld: s.findWithheld(filter), Wanted: func(f *gc.Finding) bool {
		return isShown(f) && (string(f.Verdict) == query || filter.Matches(f.Addr, f.Owner.ID, f.Pod))
	}}
	switch verdicts, _ := found.Tally(); {
	case s.output == asJSON:
		return report.WriteJSON(s.stdout, s.outcome(), found, false)
	case len(verdicts) == 0 && len(found.Withheld) == 1 && filter.Subnet.IsSingleIP():
		return s.println(describeWithheld(found.Withheld[0]))
	case len(verdicts)+len(found.Withheld) > 0 || s.blank():
		err := s.style.Table(s.stdout, found, false)
		if len(verdicts) > 0 && len(found.Withheld) > 0 {
			err = errors.Join(err, s.println(""))
		}
		return errors.Join(err, s.style.WithheldTable(s.stdout, found.Withheld), s.noteAbsentRuntime())
	case query == "":
		return s.println("no reservations")
	}
	return s.println("no reservation matches " + query + " by address, subnet, verdict, ID or pod")
}

func describeWithheld(w output.Withheld) string {
	left := time.Duration(w.LeftSeconds) * time.Second
	who := string(w.Owner)
	if w.Pod != nil {
		who = strings.TrimSpace(w.Pod.FullName() + " " + who)
	}
	if w.State == output.SetAside {
		return fmt.Sprintf("%s is not reserved; it is set aside for %s more in network %s, for %s", w.Address, left,
			w.Network, who)
	}
	return fmt.Sprintf("%s is not reserved; it cools for %s more in network %s, and was last held by %s", w.Address,
		left, w.Network, who)
}

// findWithheld takes the pods of cooling addresses from the history, since a cooling
// stamp has only digests.
func (s *session) findWithheld(filter holdings.Filter) []output.Withheld {
	list := []output.Withheld{}
	for _, u := range s.Node.Measure(s.Report) {
		if len(u.Withheld) == 0 {
			continue
		}
		releases := history.LastReleases(u.Store, s.Clock(), u.Ranges.Cooldown+time.Second)
		start := len(list)
		for _, w := range u.Withheld {
			owner, pod := w.Owner, ident.ParsePod(w.Pod)
			if e, logged := releases[w.Addr]; logged && strings.HasPrefix(string(e.Owner.ID), string(w.Owner)) {
				owner, pod = e.Owner.ID, cmp.Or(e.Pod, pod)
			}
			if filter.Text == string(output.SetAside) && w.SetAsideFor > 0 {
				w.State, w.Left = output.SetAside, w.SetAsideFor
			}
			if string(w.State) == filter.Text || filter.Matches(w.Addr, owner, pod) {
				list = append(list, output.Withheld{
					Network: u.Store.Network(), DataDir: u.Store.DataDir(), Address: w.Addr, State: w.State,
					LeftSeconds: int64(w.Left.Round(time.Second).Seconds()), Owner: owner, Pod: output.PodOf(pod),
				})
			}
		}
		slices.SortFunc(list[start:], func(a, b output.Withheld) int { return a.Address.Compare(b.Address) })
	}
	return list
}
