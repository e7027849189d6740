package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

func historyCommand(o *options) *cobra.Command {
	var at, since, zoneName string
	cmd := &cobra.Command{
		Use:   "history [ADDRESS|ID|POD]",
		Short: "Show who had each address, and how that ended",
		Long: `Show each holding of an address: its pod and owner, from when to when, and who ended
it and why. An argument picks by address, subnet, ID or pod, as for list. With --at,
show who had it at that moment, or else the holders just before and after.

A TIME is 2026-12-24T14:05:00Z, "2026-12-24 14:05", 14:05, or a duration ago such as
3h or 2d. It changes nothing, and needs no runtime.`,
		Example: `  ipam-gc history 10.244.1.17
  ipam-gc history 10.244.1.17 --at "2026-12-24 14:05"
  ipam-gc history default/web --since 3h`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			s, err := o.begin(cmd)
			if err != nil {
				return err
			}
			now, text := time.Now(), strings.Join(args, "")
			if zoneName != "" {
				zone, err := history.ParseZone(zoneName)
				if err != nil {
					return fmt.Errorf("--zone %w", err)
				}
				now = now.In(zone)
			}
			query := history.Query{Filter: history.ParseFilter(text)}
			if likeAnAddress.MatchString(query.Text) {
				return fmt.Errorf("%q is not an address or a subnet; write one such as 10.244.1.17 or 10.244.1.0/24", text)
			}
			switch flags := cmd.Flags(); {
			case flags.Changed("at") && flags.Changed("since"):
				err = errors.New("give --at or --since, not both")
			case flags.Changed("at"):
				query.At, err = parsePast("--at", at, now)
			case flags.Changed("since"):
				query.Since, err = parsePast("--since", since, now)
			}
			if err != nil {
				return err
			}
			s.discover(false)
			s.warn()
			return s.end(s.showHistory(query, cmp.Or(text, "an address"), now.Location()))
		},
	}
	f := cmd.Flags()
	f.StringVar(&at, "at", "", "who had it at this `TIME`?")
	f.StringVar(&since, "since", "", "only holdings that lasted to this `TIME` or later")
	f.StringVar(&zoneName, "zone", "", "read and show times in this `ZONE`, such as UTC, Europe/Paris or +01:00, and not the node's")
	return cmd
}

// likeAnAddress matches text that no ID or pod name is likely to start with.
var likeAnAddress = regexp.MustCompile(`^(\d+(\.\d*){2,}|[[:xdigit:]]*:[[:xdigit:]:.]*)(/\d*)?$`)

func parsePast(flag, text string, now time.Time) (time.Time, error) {
	t, err := history.ParseTime(text, now)
	if err != nil {
		return t, fmt.Errorf("%s %w", flag, err)
	} else if t.After(now.Add(time.Minute)) {
		return t, fmt.Errorf("%s %s is in the future; it is now %s", flag, t.Format(history.TimeLayout), now.Format(history.TimeLayout))
	}
	return t, nil
}

func (s *session) showHistory(query history.Query, subject string, zone *time.Location) error {
	doc := report.NewHistoryDocument(query.At.In(zone))
	for _, network := range s.node.Networks {
		if err := network.Store.CheckSideState(); err != nil {
			s.err = errors.Join(s.err, err)
			continue
		}
		answer, err := history.Ask(s.ctx, network.Store, s.clock, query)
		s.err = errors.Join(s.err, err)
		doc.Add(network.Store, answer, zone)
		if gap := describeGap(network, answer, query, zone); gap != "" {
			doc.Notes = append(doc.Notes, gap)
		}
	}
	certain := len(doc.Notes) == 0 && s.err == nil && len(s.node.Networks) > 0
	doc.Outcome = report.Outcome{Complete: certain, Errors: errorLines(s.err)}
	when := query.At.In(zone).Format(history.TimeLayout)
	switch {
	case len(doc.Holdings) > 0:
	case query.At.IsZero() && s.err != nil:
	case query.At.IsZero():
		doc.Notes = append(doc.Notes, "the history has no holding that matches")
	case certain && query.Subnet.IsValid() && len(doc.Nearest) == 0 && !slices.ContainsFunc(s.node.Networks, func(n node.Network) bool { return mayServe(n, query.Subnet) }):
		doc.Notes = append(doc.Notes, subject+" is in none of this node's ranges, and no log mentions it")
	case certain && query.Text != "":
		doc.Notes = append(doc.Notes, subject+" had no address at "+when)
	case certain:
		doc.Notes = append(doc.Notes, "nobody had "+subject+" at "+when)
	default:
		doc.Notes = append(doc.Notes, "the history cannot tell about "+subject+" at "+when)
	}
	if s.output == asJSON {
		return report.WriteIndented(s.stdout, doc)
	}
	return s.style.History(s.stdout, doc)
}

// describeGap says why a network's log may lack a holding that the query asks about.
func describeGap(n node.Network, a history.Answer, q history.Query, zone *time.Location) string {
	from, name := cmp.Or(q.At, q.Since), "network "+string(n.Store.Network())
	mentioned := len(a.Holdings) > 0 || a.Before != nil || a.After != nil
	var gaps []string
	switch {
	case q.Subnet.IsValid() && !mayServe(n, q.Subnet) && !mentioned:
		return ""
	case !q.At.IsZero() && slices.ContainsFunc(a.Holdings, func(h history.Holding) bool { return h.Approximate }):
		return "nothing saw the end of a holding on " + name + ", so it may have been over by then"
	case !q.At.IsZero() && len(a.Holdings) > 0 && q.Subnet.IsSingleIP():
		return "" // an address has one holder, and it has been found
	case n.Source != "" && n.HistorySize == 0:
		return name + ` has "history": 0, so nothing is being logged`
	case a.LogStart.IsZero():
		return name + " has no log yet; ipam-local or a collector starts one"
	case !from.IsZero() && from.Before(a.LogStart):
		gaps = append(gaps, "the log of "+name+" reaches back only to "+a.LogStart.In(zone).Format(history.TimeLayout))
	}
	if a.Observed || n.Store.LastAddUnrecorded() || n.Store.Settings() == nil {
		gaps = append(gaps, "host-local or an admin has made files in "+name+", so a pod that came and went between two runs of the collector is not shown")
	}
	return strings.Join(gaps, "; ")
}

// mayServe reports whether a network has addresses in subnet, or has unknown ranges.
func mayServe(n node.Network, subnet netip.Prefix) bool {
	return len(n.Sets) == 0 || slices.ContainsFunc(n.Sets, func(set iprange.Set) bool {
		return slices.ContainsFunc(set.Ranges, func(r iprange.Range) bool { return r.Subnet.Overlaps(subnet) })
	})
}
