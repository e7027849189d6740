package report

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/store"
)

// Status is what the command of that name shows.
type Status struct {
	Usage []node.Usage
	// LeaksKnown is false if a witness is missing.
	LeaksKnown bool
	// HasDefaults is whether the node has a defaults file that sets something.
	HasDefaults bool
	// IsOutward reports whether a network's addresses are seen on other nodes.
	IsOutward func(node.Usage) bool
	Reader    advice.Reader
	Now       store.Instant
}

// Status writes how full each network is and what to do next.
func (st Style) Status(w io.Writer, status Status) error {
	if len(status.Usage) == 0 {
		_, err := fmt.Fprintln(w, "no networks found; either no pod has an address, "+
			"or the CNI config sets a dataDir, to be passed as --data-dir")
		return err
	}
	leaked := func(c node.Count) table.Cell {
		switch {
		case !status.LeaksKnown:
			return table.Cell{Text: "unknown", Colour: table.Yellow}
		case c.Leaked > 0:
			return table.Cell{Text: strconv.Itoa(c.Leaked), Colour: table.Red}
		}
		return table.Cell{Text: "0"}
	}
	var out strings.Builder
	for i, u := range status.Usage {
		if i > 0 {
			out.WriteString("\n")
		}
		fmt.Fprintln(&out, table.Escape(heading(u)))
		var rows [][]table.Cell
		for _, s := range u.Sets {
			row := table.Cells(s.String(), shortNumber(s.Capacity), strconv.Itoa(s.Used), strconv.Itoa(s.Cooling),
				shortNumber(s.Free))
			rows = append(rows, append(row, leaked(s.Count), bar(s)))
		}
		if u.OnRequest.Used > 0 {
			row := table.Cells("on request only", "-", strconv.Itoa(u.OnRequest.Used), "-", "-")
			rows = append(rows, append(row, leaked(u.OnRequest), table.Cell{Text: "-"}))
		}
		if u.Outside.Used > 0 || len(u.Sets) == 0 {
			name := "outside the ranges"
			if len(u.Sets) == 0 {
				name = "unknown"
			}
			rows = append(rows, append(table.Cells(name, "-", strconv.Itoa(u.Outside.Used), "-", "-"),
				leaked(u.Outside), table.Cell{Text: "-"}))
		}
		header := []string{"RANGE SET", "CAPACITY", "USED", "COOLING", "FREE", "LEAKED", "USAGE"}
		if err := st.Write(&out, header, slices.Values(rows)); err != nil {
			return err
		}
		if status.HasDefaults && u.Source != "" && !u.Stock {
			fmt.Fprintln(&out, "settings:", settingsLine(u))
		}
		fmt.Fprintln(&out, "verdicts:", cmp.Or(verdictCounts(u.Verdicts), "none"))
		for _, line := range totals(u) {
			fmt.Fprintln(&out, line)
		}
		for _, hint := range Advice(u, status.Reader, status.Now) {
			label := "next:"
			for line := range strings.SplitSeq(hint, "\n") {
				fmt.Fprintln(&out, label, table.Escape(line))
				label = "     "
			}
		}
	}
	_, err := io.WriteString(w, out.String())
	return err
}

func heading(u node.Usage) string {
	text := fmt.Sprintf("network %s in %s: ", u.Store.Network(), u.Store.DataDir())
	sticky := ""
	if u.Sticky > 0 {
		sticky = "sticky " + u.Sticky.String() + ", "
	}
	switch {
	case u.Source == "":
		return text + "ranges and cooldown unknown"
	case u.Ranges.Cooldown == 0:
		return text + "no cooldown, " + sticky + "ranges from " + u.Source
	}
	return text + fmt.Sprintf("cooldown %s (%s), %sranges from %s", u.Ranges.Cooldown, u.Policy, sticky, u.Source)
}

// settingsLine says where each setting came from.
func settingsLine(u node.Usage) string {
	var parts []string
	for _, origin := range []struct {
		netconf.Origin
		words string
	}{
		{netconf.FromSharedRange, "from the IPAMRange"},
		{netconf.FromConfig, "from the CNI config"},
		{netconf.FromNetwork, "from the network's entry in " + netconf.DefaultsFile},
		{netconf.FromDefaults, "from " + netconf.DefaultsFile},
		{netconf.BuiltIn, "built in"},
		{netconf.FromLastADD, "from the last ADD"},
	} {
		var list []string
		for _, s := range u.List() {
			if s.Origin == string(origin.Origin) {
				list = append(list, s.Key+" "+s.Value)
			}
		}
		if len(list) > 0 {
			parts = append(parts, strings.Join(list, ", ")+" "+origin.words)
		}
	}
	return strings.Join(parts, "; ")
}

// bar draws used addresses as # and cooling ones as ~. It is full only when
// nothing is free.
func bar(s node.SetUsage) table.Cell {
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
	c := table.Cell{Colour: table.Green}
	if s.Free.Sign() == 0 {
		c.Colour = table.Red
	} else if taken >= 0.8 {
		c.Colour = table.Yellow
	}
	c.Text = fmt.Sprintf("[%s%s%s] %3.0f%%", strings.Repeat("#", used), strings.Repeat("~", filled-used),
		strings.Repeat(".", width-filled), math.Floor(taken*100))
	return c
}

// totals has a line each, if there is anything to say, for the addresses that are set
// aside, for what has been healed, and for refused ADDs.
func totals(u node.Usage) (lines []string) {
	if u.SharedRange != "" {
		lines = append(lines, "shared range: these counts are only this node's; for all nodes, run: kubectl get ipamrange "+string(u.SharedRange))
	}
	setAside := 0
	for _, s := range u.Sets {
		setAside += s.SetAside
	}
	if n := len(u.Unreserved); n > 0 {
		lines = append(lines, table.Escape(fmt.Sprintf("in use with no file: %d of the used addresses (%s: %s)", n,
			u.Unreserved[0].Addr, u.Unreserved[0].Reason)))
	}
	if setAside > 0 {
		lines = append(lines, fmt.Sprintf("set aside: %d of the free addresses, for pods that may come back", setAside))
	}
	if lost := u.Counters[eventlog.LostDELs]; lost > 0 {
		lines = append(lines, fmt.Sprintf("healed: %s so far, %d of them reclaimed by the plugin",
			table.Plural(int(lost), "lost DEL"), u.Counters[eventlog.Reclaims]))
	}
	if n := u.Counters[eventlog.FailedLooks]; n > 0 {
		lines = append(lines, fmt.Sprintf("failed looks: %s so far went on without a whole answer from the kernel",
			table.Plural(int(n), "ADD")))
	}
	if u.Sharing.Shared() {
		lines = append(lines, "shared: "+table.Escape(DescribeSharing(u.Sharing)))
	}
	var refused []string
	for _, cause := range eventlog.Refusals() {
		if n := u.Counters[cause]; n > 0 {
			refused = append(refused, fmt.Sprint(n, " ", cause))
		}
	}
	if len(refused) > 0 {
		lines = append(lines, "refused ADDs so far: "+strings.Join(refused, ", "))
	}
	return lines
}

// DescribeSharing says why a data directory counts as shared, and what follows from that.
func DescribeSharing(s gc.Sharing) string {
	why := "it is on a network filesystem"
	if len(s.Writers) > 0 {
		why = strings.Join(s.Writers, ", ") + " has written to it while this one ran"
	}
	return "other machines may use the data directory, since " + why +
		"; only reservations that are shown to be this machine's are freed"
}
