package report

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/store"
)

// Status writes how full each network is and what to do next. Without all the
// witnesses, the number of leaks is unknown.
func (st Style) Status(w io.Writer, usage []node.Usage, leaksKnown bool) error {
	if len(usage) == 0 {
		_, err := fmt.Fprintln(w, "no networks found; if the CNI config sets a dataDir, pass it as --data-dir")
		return err
	}
	leaked := func(c node.Count) cell {
		switch {
		case !leaksKnown:
			return cell{"unknown", yellow}
		case c.Leaked > 0:
			return cell{strconv.Itoa(c.Leaked), red}
		}
		return cell{text: "0"}
	}
	var out strings.Builder
	for i, u := range usage {
		if i > 0 {
			out.WriteString("\n")
		}
		fmt.Fprintln(&out, Escape(heading(u)))
		var rows [][]cell
		for _, s := range u.Sets {
			row := cells(s.String(), shortNumber(s.Capacity), strconv.Itoa(s.Used), strconv.Itoa(s.Cooling), shortNumber(s.Free))
			rows = append(rows, append(row, leaked(s.Count), bar(s)))
		}
		if u.Outside.Used > 0 || len(u.Sets) == 0 {
			name := "outside the ranges"
			if len(u.Sets) == 0 {
				name = "unknown"
			}
			rows = append(rows, append(cells(name, "-", strconv.Itoa(u.Outside.Used), "-", "-"), leaked(u.Outside), cell{text: "-"}))
		}
		header := []string{"RANGE SET", "CAPACITY", "USED", "COOLING", "FREE", "LEAKED", "USAGE"}
		if err := st.table(&out, header, slices.Values(rows)); err != nil {
			return err
		}
		fmt.Fprintln(&out, "verdicts:", cmp.Or(verdictCounts(u.Verdicts), "none"))
		for _, hint := range hints(u) {
			fmt.Fprintln(&out, "next:", hint)
		}
	}
	_, err := io.WriteString(w, out.String())
	return err
}

func heading(u node.Usage) string {
	text := fmt.Sprintf("network %s in %s: ", u.Store.Network(), u.Store.DataDir())
	switch {
	case u.Source == "":
		return text + "ranges and cooldown unknown"
	case u.Ranges.Cooldown == 0:
		return text + "no cooldown, ranges from " + u.Source
	}
	return text + fmt.Sprintf("cooldown %s (%s), ranges from %s", u.Ranges.Cooldown, u.Policy, u.Source)
}

// bar draws used addresses as # and cooling ones as ~. It is full only when
// nothing is free.
func bar(s node.SetUsage) cell {
	const width = 20
	capacity, _ := s.Capacity.Float64()
	share := func(n int) float64 {
		if capacity == 0 {
			return 1
		}
		return float64(n) / capacity
	}
	taken := share(s.Used + s.Cooling)
	used, filled := int(share(s.Used)*width), int(taken*width)
	c := cell{colour: green}
	if s.Free.Sign() == 0 {
		c.colour = red
	} else if taken >= 0.8 {
		c.colour = yellow
	}
	c.text = fmt.Sprintf("[%s%s%s] %3.0f%%", strings.Repeat("#", used), strings.Repeat("~", filled-used), strings.Repeat(".", width-filled), math.Floor(taken*100))
	return c
}

func hints(u node.Usage) []string {
	var hints []string
	add := func(n int, text string) {
		if n > 0 {
			hints = append(hints, strconv.Itoa(n)+" "+text)
		}
	}
	add(u.Verdicts[gc.Leaked], "leaked: ipam-gc frees them")
	add(u.Verdicts[gc.Missing], "missing: ipam-gc restores them")
	add(u.Verdicts[gc.Conflict], "in conflict: ipam-gc list ADDRESS names the two pods; delete both")
	add(u.Orphans, "held by orphans: ipam-gc --teardown-orphans removes them")
	add(u.Verdicts[gc.Young], "too young to judge: ipam-gc --grace 0s frees those that have leaked")
	add(u.Verdicts[gc.Foreign], "foreign: ipam-gc list foreign names their owners; ipam-gc release frees one")
	add(u.Verdicts[gc.Unverified], "unverified: ipam-gc list unverified says what is missing")
	for _, s := range u.Sets {
		if s.Free.Sign() > 0 {
			continue
		}
		if i := slices.IndexFunc(u.Cooling, func(stamp store.Stamp) bool { return s.Usable(stamp.Addr) }); i >= 0 {
			add(s.Cooling, "cooling: the first is free in "+shortDuration(u.Cooling[i].Left+time.Second-1)+", and kubelet tries again by itself")
		} else if len(hints) == 0 {
			add(s.Used, "in use, and none free: move pods away, or give the node a larger range")
		}
	}
	return hints
}
