package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// Escape makes text from a node safe to show on one line of a terminal.
func Escape(text string) string {
	const longest = 1024
	quoted := strconv.Quote(text[:min(len(text), longest)])
	return strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(quoted[1 : len(quoted)-1])
}

// table returns nothing if there are no rows.
func table(header string, rows [][]string) string {
	if len(rows) == 0 {
		return ""
	}
	var out strings.Builder
	w := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, strings.ReplaceAll(header, ",", "\t"))
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(Escape(cell), "-")
		}
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush() // a Builder cannot fail
	return out.String()
}

// shortID is as long as crictl shows one.
func shortID(id string) string {
	if len(id) == 64 {
		return id[:13]
	}
	return id
}

// StatusTable has a row for each node and network, the fullest first.
func StatusTable(answers []Answer) string {
	type row struct {
		usage float64
		cells []string
	}
	var rows []row
	for node, status := range results[statusResult](answers) {
		if len(status.Networks) == 0 {
			rows = append(rows, row{-1, []string{node, "", "", "", "", "", "", "", status.plugin(networkStatus{})}})
		}
		for _, n := range status.Networks {
			fullest, usage := n.fullest()
			percent, capacity := "unknown", "unknown"
			if usage >= 0 {
				size, _ := strconv.ParseFloat(fullest.Capacity, 64)
				percent, capacity = fmt.Sprintf("%d%%", int(100*usage)), strconv.FormatFloat(size, 'g', 10, 64)
			}
			leaked := "unknown"
			if n.Outside.Leaked != nil || n.Supply != "" { // only an IPAMNode has a supply
				leaked = strconv.Itoa(n.Verdicts["leaked"])
			}
			rows = append(rows, row{usage, []string{
				node, n.Network, percent, strconv.Itoa(fullest.Used), strconv.Itoa(fullest.Cooling), capacity, leaked,
				strconv.Itoa(n.Verdicts["conflict"]), status.plugin(n),
			}})
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(b.usage, a.usage) })
	cells := make([][]string, len(rows))
	for i, r := range rows {
		cells[i] = r.cells
	}
	return table("NODE,NETWORK,USAGE,USED,COOLING,CAPACITY,LEAKED,CONFLICTS,PLUGIN", cells)
}

// fullest returns the range set that will run out first, and how full it is. That is
// below zero if the ranges are unknown.
func (n networkStatus) fullest() (setStatus, float64) {
	fullest, most := n.Outside, -1.0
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

// plugin names the binary that serves a network. Only ours has a cooldown policy, so a
// network with one on a node with stock host-local names ours by type.
func (s statusResult) plugin(n networkStatus) string {
	b := s.Plugin.HostLocal
	if b.Plugin != "ipam-local" && n.CooldownPolicy != "" && s.Plugin.IPAMLocal.Plugin == "ipam-local" {
		b = s.Plugin.IPAMLocal
	}
	return strings.TrimSuffix(strings.TrimSpace(b.Plugin+" "+b.Version), " unknown")
}

// ListTable has a row for each finding and each withheld address.
func ListTable(answers []Answer) string {
	var rows [][]string
	for node, result := range results[findingsResult](answers) {
		for _, f := range result.Findings {
			rows = append(rows, []string{node, f.Network, f.Address, shortID(f.Owner), f.Pod.String(),
				f.Verdict, f.Reason})
		}
		for _, w := range result.Withheld {
			rows = append(rows, []string{node, w.Network, w.Address, shortID(w.Owner), w.Pod.String(), w.State,
				fmt.Sprint("for ", time.Duration(w.LeftSeconds)*time.Second, " more")})
		}
	}
	return cmp.Or(table("NODE,NETWORK,ADDRESS,OWNER,POD,VERDICT,REASON", rows), "no reservation matches\n")
}

// CollectTable has a row for each address that is not live, and a summary.
func CollectTable(answers []Answer) string {
	var rows [][]string
	actions, nodes := map[string]int{}, 0
	for node, result := range results[findingsResult](answers) {
		nodes++
		for _, f := range result.Findings {
			if f.Action != "" {
				actions[f.Action]++
			}
			if f.Verdict != "live" {
				rows = append(rows, []string{node, f.Network, f.Address, shortID(f.Owner), f.Pod.String(), f.Verdict,
					cmp.Or(f.Action, "kept"), f.Reason})
			}
		}
	}
	var done []string
	for _, action := range slices.Sorted(maps.Keys(actions)) {
		done = append(done, fmt.Sprint(Escape(strings.ReplaceAll(action, "-", " ")), " ", actions[action]))
	}
	summary := fmt.Sprintf("%d of %d nodes answered; %s\n", nodes, len(answers),
		cmp.Or(strings.Join(done, ", "), "nothing to do"))
	return table("NODE,NETWORK,ADDRESS,OWNER,POD,VERDICT,ACTION,REASON", rows) + summary
}

// MendTable has the commands that each node has run.
func MendTable(answers []Answer) string {
	var rows [][]string
	header := "NODE,RAN"
	for node, result := range results[mendResult](answers) {
		for _, command := range result.Commands {
			rows = append(rows, []string{node, command})
		}
		if result.DryRun {
			header = "NODE,WOULD RUN"
		}
	}
	return cmp.Or(table(header, rows), "no command was run\n")
}

const timeLayout = "2006-01-02 15:04:05 MST"

// HistoryTable shows the holdings of all nodes in order, with times in the local zone.
// If there are none, it shows the nearest, and what the logs cannot tell.
func HistoryTable(answers []Answer) string {
	var (
		holdings, nearest, refusals [][]string
		notes                       []string
		everyNodeKnows              = true
		answered                    int
	)
	for node, result := range results[historyResult](answers) {
		answered++
		holdings = appendHoldings(holdings, node, result.Holdings)
		nearest = appendHoldings(nearest, node, result.Nearest)
		for _, r := range result.Refusals {
			refusals = append(refusals,
				[]string{node, r.Network, r.Pod.String(), r.Time.Local().Format(timeLayout), r.Cause})
		}
		if !result.Complete {
			everyNodeKnows, notes = false, append(notes, Escape(node+": "+strings.Join(result.Notes, "; "))+"\n")
		}
	}
	const header, from = "NODE,NETWORK,ADDRESS,POD,OWNER,FROM,TO,ENDED BY,WHY", 5
	slices.SortStableFunc(holdings, func(a, b []string) int { return cmp.Compare(a[from], b[from]) })
	text := table(header, holdings)
	switch {
	case text != "":
	case everyNodeKnows && answered == len(answers):
		text = "no node has a holding that matches\n"
	default:
		text = "no holding was found, but not every node can tell\n" + strings.Join(notes, "")
	}
	if len(holdings) == 0 && len(nearest) > 0 {
		text += "the nearest holdings, before and after:\n" + table(header, nearest)
	}
	if len(refusals) > 0 {
		text += "\nrefused ADDs:\n" + table("NODE,NETWORK,POD,TIME,CAUSE", refusals)
	}
	return text
}

func appendHoldings(rows [][]string, node string, holdings []holding) [][]string {
	for _, h := range holdings {
		to := "still held"
		if !h.To.IsZero() {
			to = h.To.Local().Format(timeLayout)
		}
		if h.Approximate {
			to = "by " + to
		}
		rows = append(rows, []string{node, h.Network, h.Address, h.Pod.String(), shortID(h.Owner),
			h.From.Local().Format(timeLayout), to, h.EndedBy, h.Why})
	}
	return rows
}
