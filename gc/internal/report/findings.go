package report

import (
	"cmp"
	"fmt"
	"io"
	"iter"
	"strings"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/store"
)

// Findings is the part of a report that a command shows.
type Findings struct {
	*gc.Report
	// Wanted is nil to show all.
	Wanted func(*gc.Finding) bool
	// Withheld is set only by list.
	Withheld []output.Withheld
}

// All yields each wanted finding with its network.
func (fs Findings) All() iter.Seq2[*store.Store, *gc.Finding] {
	return func(yield func(*store.Store, *gc.Finding) bool) {
		for _, n := range fs.Networks {
			for i := range n.Findings {
				if f := &n.Findings[i]; (fs.Wanted == nil || fs.Wanted(f)) && !yield(n.Store, f) {
					return
				}
			}
		}
	}
}

// Tally counts the wanted findings.
func (fs Findings) Tally() (map[gc.Verdict]int, map[gc.Action]int) {
	verdicts, actions := map[gc.Verdict]int{}, map[gc.Action]int{}
	for _, f := range fs.All() {
		verdicts[f.Verdict]++
		if f.Action != "" {
			actions[f.Action]++
		}
	}
	return verdicts, actions
}

// networkLabels are names, or paths where one name is in two data directories.
func (fs Findings) networkLabels() map[*store.Store]string {
	uses := map[store.Network]int{}
	for _, n := range fs.Networks {
		uses[n.Store.Network()]++
	}
	labels := map[*store.Store]string{}
	for _, n := range fs.Networks {
		labels[n.Store] = string(n.Store.Network())
		if uses[n.Store.Network()] > 1 {
			labels[n.Store] = n.Store.Dir()
		}
	}
	return labels
}

// Table writes one line for each finding, and nothing if there are none.
func (st Style) Table(w io.Writer, fs Findings, withAction bool) error {
	header := []string{"NETWORK", "ADDRESS", "OWNER", "POD", "AGE", "VERDICT"}
	if withAction {
		header = append(header, "ACTION")
	}
	header = append(header, "REASON")
	labels := fs.networkLabels()
	return st.Write(w, header, func(yield func([]table.Cell) bool) {
		row := make([]table.Cell, 0, len(header))
		for s, f := range fs.All() {
			pod, age := cmp.Or(ident.FullName(f.Pod), "-"), "-"
			if f.Reserved() {
				age = shortDuration(f.Age)
			}
			row = append(row[:0], table.Cell{Text: labels[s]}, table.Cell{Text: f.Addr.String()},
				table.Cell{Text: table.Owner(f.Owner.ID)}, table.Cell{Text: pod}, table.Cell{Text: age},
				table.Cell{Text: string(f.Verdict), Colour: verdictColour(f.Verdict)})
			if withAction {
				row = append(row, table.Cell{Text: cmp.Or(string(f.Action), "kept")})
			}
			if !yield(append(row, table.Cell{Text: f.Reason})) {
				return
			}
		}
	})
}

// Summary is a run in one line.
func Summary(fs Findings, dryRun bool) string {
	verdicts, actions := fs.Tally()
	networks, reservations := 0, 0
	for _, n := range fs.Networks {
		if n.Exists {
			networks++
		}
	}
	for _, f := range fs.All() {
		if f.Reserved() {
			reservations++
		}
	}
	line := table.Plural(reservations, "reservation") + " in " + table.Plural(networks, "network")
	if counts := verdictCounts(verdicts); counts != "" {
		line += ": " + counts
	}
	var done []string
	for _, a := range []gc.Action{gc.Released, gc.Restored, gc.TornDown, gc.WouldRelease,
		gc.WouldRestore, gc.WouldTearDown, gc.Changed, gc.Refused, gc.Failed} {
		if actions[a] > 0 {
			done = append(done, fmt.Sprint(strings.ReplaceAll(string(a), "-", " "), " ", actions[a]))
		}
	}
	done = append(done, summariseReplays(fs.Replays)...)
	if fs.QueryErr != nil {
		done = append(done, "freed nothing, as the runtime or the kernel could not be asked")
	} else if fs.VisibilityErr != nil {
		done = append(done, "kept those whose sandboxes cannot be seen from here")
	}
	line += "; " + cmp.Or(strings.Join(done, ", "), "nothing to do")
	if dryRun {
		line += " (dry run)"
	}
	return line
}

func verdictCounts(verdicts map[gc.Verdict]int) string {
	var parts []string
	for _, v := range []gc.Verdict{gc.Live, gc.Held, gc.Young, gc.Leaked, gc.Foreign,
		gc.Unverified, gc.Missing, gc.Conflict} {
		if verdicts[v] > 0 {
			parts = append(parts, fmt.Sprint(verdicts[v], " ", v))
		}
	}
	return strings.Join(parts, ", ")
}
