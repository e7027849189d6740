package remote

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// render returns nothing if there are no rows.
func render(header string, rows [][]string) string {
	return table.Render(strings.Split(header, ","), rows)
}

// StatusTable has a row for each node and network, the fullest first.
func StatusTable(answers []Answer) string {
	type row struct {
		usage float64
		cells []string
	}
	var rows []row
	for a, status := range results[output.Status](answers) {
		if len(status.Networks) == 0 {
			rows = append(rows, row{-1, []string{a.Node, "", "", "", "", "", "", "", servedBy(status, output.Network{})}})
		}
		for _, n := range status.Networks {
			fullest, usage := fullestSet(n)
			percent, capacity, leaked := "unknown", "unknown", "unknown"
			if n.SharedRange != "" { // the table of ranges says how full that is
				percent, capacity, usage = "shared", "", -1
			} else if usage >= 0 {
				size, _ := strconv.ParseFloat(fullest.Capacity, 64)
				percent = fmt.Sprintf("%d%%", int(100*usage))
				capacity = strconv.FormatFloat(size, 'g', 10, 64)
			}
			if isRecalled := !a.AsOf.IsZero(); isRecalled || n.Outside.Leaked != nil {
				leaked = strconv.Itoa(n.Verdicts["leaked"])
			}
			rows = append(rows, row{usage, []string{
				a.Node, string(n.Network), percent, strconv.Itoa(fullest.Used), strconv.Itoa(fullest.Cooling), capacity,
				leaked, strconv.Itoa(n.Verdicts["conflict"]), servedBy(status, n),
			}})
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(b.usage, a.usage) })
	cells := make([][]string, len(rows))
	for i, r := range rows {
		cells[i] = r.cells
	}
	return render("NODE,NETWORK,USAGE,USED,COOLING,CAPACITY,LEAKED,CONFLICTS,PLUGIN", cells)
}

// fullestSet returns the range set that will run out first, and how full it is. That is
// below zero if the ranges are unknown.
func fullestSet(n output.Network) (output.RangeSet, float64) {
	fullest, most := output.RangeSet{Count: n.Outside}, -1.0
	for _, set := range n.RangeSets {
		usage := 1.0
		if capacity, _ := strconv.ParseFloat(set.Capacity, 64); capacity > 0 {
			usage = float64(set.Used+set.Cooling) / capacity
		}
		if usage > most {
			fullest, most = set, usage
		}
	}
	return fullest, most
}

// servedBy names the binary that serves a network. Only ipam-local has a cooldown policy, so a
// network that has one, on a node that still has host-local, names ipam-local as its type.
func servedBy(status output.Status, n output.Network) string {
	b := status.Plugin.HostLocal
	if b.Kind != output.IPAMLocal && n.CooldownPolicy != "" && status.Plugin.IPAMLocal.Kind == output.IPAMLocal {
		b = status.Plugin.IPAMLocal
	}
	return strings.TrimSuffix(strings.TrimSpace(string(b.Kind)+" "+b.Version), " unknown")
}

func findingCells(node string, f output.Finding) []string {
	return []string{node, string(f.Network), f.Address.String(), table.Owner(f.Owner), f.Pod.FullName(), string(f.Verdict)}
}

// ListTable has a row for each finding and each withheld address.
func ListTable(answers []Answer) string {
	var rows [][]string
	for a, result := range results[output.Findings](answers) {
		for _, f := range result.Findings {
			rows = append(rows, append(findingCells(a.Node, f), f.Reason))
		}
		for _, w := range result.Withheld {
			rows = append(rows, []string{
				a.Node, string(w.Network), w.Address.String(), table.Owner(w.Owner), w.Pod.FullName(), string(w.State),
				fmt.Sprint("for ", time.Duration(w.LeftSeconds)*time.Second, " more"),
			})
		}
	}
	return cmp.Or(render("NODE,NETWORK,ADDRESS,OWNER,POD,VERDICT,REASON", rows), "no reservation matches\n")
}

// CollectTable has a row for each address that is not live, and a summary.
func CollectTable(answers []Answer) string {
	var rows [][]string
	actions, nodes := map[output.Action]int{}, 0
	for a, result := range results[output.Findings](answers) {
		nodes++
		for _, f := range result.Findings {
			if f.Action != "" {
				actions[f.Action]++
			}
			if f.Verdict != "live" {
				rows = append(rows, append(findingCells(a.Node, f), cmp.Or(string(f.Action), "kept"), f.Reason))
			}
		}
	}
	var done []string
	for _, action := range slices.Sorted(maps.Keys(actions)) {
		done = append(done, fmt.Sprint(table.Line(strings.ReplaceAll(string(action), "-", " ")), " ", actions[action]))
	}
	summary := fmt.Sprintf("%d of %d nodes answered; %s\n", nodes, len(answers),
		cmp.Or(strings.Join(done, ", "), "nothing to do"))
	return render("NODE,NETWORK,ADDRESS,OWNER,POD,VERDICT,ACTION,REASON", rows) + summary
}

// MendTable has the commands that each node has run.
func MendTable(answers []Answer) string {
	var rows [][]string
	header := "NODE,RAN"
	for a, result := range results[output.Mend](answers) {
		for _, command := range result.Commands {
			rows = append(rows, []string{a.Node, command})
		}
		if result.DryRun {
			header = "NODE,WOULD RUN"
		}
	}
	return cmp.Or(render(header, rows), "no command was run\n")
}

// HistoryTable shows the holdings of all nodes in order, with times in the local zone.
// If there are none, it shows the nearest, and what the logs cannot tell.
func HistoryTable(answers []Answer) string {
	var (
		held, nearest []output.Holding
		refusals      [][]string
		notes         string
		sure          int
	)
	for a, result := range results[output.History](answers) {
		held = append(held, onNode(a.Node, result.Holdings)...)
		nearest = append(nearest, onNode(a.Node, result.Nearest)...)
		for _, r := range result.Refusals {
			at := r.Time.Local().Format(holdings.TimeLayout)
			refusals = append(refusals, []string{a.Node, string(r.Network), r.Pod.FullName(), at, r.Cause})
		}
		if result.Complete {
			sure++
		} else {
			notes += table.Line(a.Node+": "+strings.Join(result.Notes, "; ")) + "\n"
		}
	}
	text := holdingsTable(held)
	switch {
	case text != "":
	case sure == len(answers):
		text = "no node has given such an address, or had such a pod\n"
	default:
		text = "nothing was found, but not every node can tell\n" + notes
	}
	if len(held) == 0 && len(nearest) > 0 {
		text += "the nearest holders, before and after:\n" + holdingsTable(nearest)
	}
	if len(refusals) > 0 {
		text += "\nrefused ADDs:\n" + render("NODE,NETWORK,POD,TIME,CAUSE", refusals)
	}
	return text
}

func onNode(node string, all []output.Holding) []output.Holding {
	for i := range all {
		all[i].Node = node
	}
	return all
}

func holdingsTable(all []output.Holding) string {
	slices.SortStableFunc(all, func(a, b output.Holding) int { return a.From.Compare(b.From) })
	var rows [][]string
	for _, h := range all {
		rows = append(rows, holdings.Cells(h, time.Local, "still held"))
	}
	return render("NODE,"+holdings.Header, rows)
}
