package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// historyFlags are those of history alone.
type historyFlags struct {
	zone, from string
	follow     bool
}

func historyCommand(o *options) *cobra.Command {
	var h historyFlags
	cmd := &cobra.Command{
		Use:   "history [ADDRESS|ID|POD]",
		Short: "Show who had each address, and how that ended",
		Long: `Show each holding of an address: its pod and owner, from when to when, and who ended
it and why. An argument picks by address, subnet, ID or pod, as for list. With --at,
show who had it at that moment, or else the holders just before and after.

With --follow, print each event as it happens, from now or from --since. Saved with
-o json, those lines outlive the node, and --from answers from them.

A TIME is 2026-12-24T14:05:00Z, "2026-12-24 14:05", 14:05, or a duration ago such as
3h or 2d. It changes nothing, and needs no runtime.`,
		Example: `  ipam-gc history 10.244.1.17
  ipam-gc history 10.244.1.17 --at "2026-12-24 14:05"
  ipam-gc history default/web --since 3h
  ipam-gc history --follow -o json >>history.log
  ipam-gc history 10.244.1.17 --at 2d --from history.log`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			s, err := o.begin(cmd)
			if err != nil {
				return err
			}
			return s.history(h, cmd.Flags(), strings.Join(args, ""))
		},
	}
	f := cmd.Flags()
	f.String("at", "", "who had it at this `TIME`?")
	f.String("since", "", "only holdings that lasted to this `TIME` or later")
	f.StringVar(&h.zone, "zone", "", "read and show times in this `ZONE`, such as UTC, Europe/Paris or +01:00, "+
		"and not the node's")
	f.BoolVarP(&h.follow, "follow", "f", false, "print each event as it happens, until interrupted")
	f.StringVar(&h.from, "from", "", "answer from a `FILE` with the lines of --follow -o json, or - for standard input")
	return cmd
}

func (s *session) history(h historyFlags, flags *pflag.FlagSet, argument string) (err error) {
	listing := &holdings.Listing{
		JSON: s.output == asJSON, WithNodes: s.given["from"], Style: s.style.Style, Zone: time.Local,
	}
	if h.zone != "" {
		if listing.Zone, err = holdings.ParseZone(h.zone); err != nil {
			return fmt.Errorf("--zone %w", err)
		}
	}
	value := func(name string) *string {
		if !s.given[name] {
			return nil
		}
		return new(flags.Lookup(name).Value.String())
	}
	query, err := holdings.ParseQuery(argument, value("at"), value("since"), time.Now().In(listing.Zone))
	switch {
	case err != nil:
		return err
	case h.follow && (s.given["at"] || s.given["from"]):
		return errors.New("--follow goes with neither --at nor --from")
	case h.follow:
		return s.end(s.follow(query, listing.Zone))
	case s.given["from"]:
		saved := holdings.Saved{Query: query, File: h.from, Networks: s.networks}
		if err := saved.Answer(s.ctx, listing); err != nil {
			return failure{err}
		}
	default:
		s.DiscoverFiles()
		s.warn()
		s.askEachNetwork(listing, query)
		s.sumUp(listing, query, cmp.Or(argument, "an address"))
	}
	return s.end(listing.Write(s.stdout))
}

func (s *session) askEachNetwork(listing *holdings.Listing, query holdings.Query) {
	for _, network := range s.Node.Networks {
		if err := network.Store.CheckSideState(); err != nil {
			s.Err = errors.Join(s.Err, err)
			continue
		}
		source := output.Source{Network: network.Store.Network(), DataDir: network.Store.DataDir()}
		answer, err := history.Ask(s.ctx, network.Store, s.Clock, query, history.Sink{
			Holding: func(h holdings.Holding) {
				if network.Shows(h.Addr) {
					listing.Add(source, h)
				}
			},
			Refusal: func(e eventlog.Event) { listing.AddRefusal(source, e) },
		})
		s.Err = errors.Join(s.Err, err)
		listing.AddNearest(source, answer.Found)
		if gap := describeGap(network, answer, query, listing.Zone); gap != "" {
			listing.Notes = append(listing.Notes, gap)
		}
	}
}

// sumUp says how far the answer can be trusted, and what it means if it is empty.
func (s *session) sumUp(l *holdings.Listing, query holdings.Query, subject string) {
	certain := len(l.Notes) == 0 && s.Err == nil && len(s.Node.Networks) > 0
	l.At = query.At
	l.Complete = certain
	l.Errors = errorLines(s.Err)
	when := query.At.In(l.Zone).Format(holdings.TimeLayout)
	served := slices.ContainsFunc(s.Node.Networks, func(n node.Network) bool { return mayServe(n, query.Subnet) })
	switch {
	case !l.IsEmpty(), query.At.IsZero() && s.Err != nil:
	case query.At.IsZero() && query.Text != "":
		l.Notes = append(l.Notes, "the history shows no address for "+subject)
	case query.At.IsZero() && query.Subnet.IsValid():
		l.Notes = append(l.Notes, "the history shows no pod that has had "+subject)
	case query.At.IsZero():
		l.Notes = append(l.Notes, "the history shows no pod that has had an address")
	case certain && query.Subnet.IsValid() && !l.HasNearest() && !served:
		l.Notes = append(l.Notes, subject+" is in none of this node's ranges, and no log mentions it")
	case certain && query.Text != "":
		l.Notes = append(l.Notes, subject+" had no address at "+when)
	case certain:
		l.Notes = append(l.Notes, "nobody had "+subject+" at "+when)
	default:
		l.Notes = append(l.Notes, "the history cannot tell about "+subject+" at "+when)
	}
}

// describeGap says why a network's log may lack a holding that the query asks about.
func describeGap(n node.Network, a history.Answer, q holdings.Query, zone *time.Location) string {
	from := cmp.Or(q.At, q.Since)
	name := "network " + string(n.Store.Network())
	var gaps []string
	switch {
	case q.Subnet.IsValid() && !mayServe(n, q.Subnet) && a.Count+len(a.Nearest()) == 0:
		return ""
	case !q.At.IsZero() && a.Approximate:
		return "nothing saw the end of a holding on " + name + ", so it may have been over by then"
	case !q.At.IsZero() && a.Count > 0 && q.Subnet.IsSingleIP():
		return "" // an address has one holder, and it has been found
	case n.Source != "" && n.HistorySize == 0:
		return name + ` has "history": 0, so nothing is being logged`
	case a.LogStart.IsZero():
		return name + " has no log yet; ipam-local or a collector starts one"
	case !from.IsZero() && from.Before(a.LogStart):
		gaps = append(gaps, "the log of "+name+" reaches back only to "+a.LogStart.In(zone).Format(holdings.TimeLayout))
	}
	if a.Observed || n.Store.LastAddUnrecorded() || n.Store.Settings() == nil {
		gaps = append(gaps, "host-local or an admin has made files in "+name+
			", so a pod that came and went between two runs of the collector is not shown")
	}
	return strings.Join(gaps, "; ")
}

// mayServe reports whether a network has addresses in subnet, or has unknown ranges.
func mayServe(n node.Network, subnet netip.Prefix) bool {
	return len(n.Sets) == 0 || slices.ContainsFunc(n.Sets, func(set iprange.Set) bool {
		return slices.ContainsFunc(set.Ranges, func(r iprange.Range) bool { return r.Subnet.Overlaps(subnet) })
	})
}
