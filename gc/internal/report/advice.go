package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/store"
)

// Advice returns what an admin should do next about a network.
func Advice(u node.Usage, reader advice.Reader, now store.Instant) []string {
	steps := []string{}
	add := func(n int, text string) {
		if n > 0 {
			steps = append(steps, strconv.Itoa(n)+" "+text)
		}
	}
	collect := reader.Command()
	if u.NewLeaks > 0 {
		collect = reader.Command("--grace 0s")
	}
	add(u.Verdicts[gc.Leaked], "leaked; to free them, run: "+collect)
	add(u.Verdicts[gc.Missing], "missing; to restore them, run: "+reader.Command())
	add(u.Verdicts[gc.Conflict],
		"in conflict; delete both pods, which this names: "+reader.Command("list conflict"))
	add(u.Removable-u.NewOrphans, "held by orphans; to remove them, run: "+reader.Command("--teardown-orphans"))
	add(u.NewOrphans, "held by orphans, or by pods that are still starting; if none is starting, run: "+
		reader.Command("--teardown-orphans --orphan-grace 0s"))
	add(u.Orphans-u.Removable, "held by orphans that need your help; to see how, run: "+reader.Command("list held"))
	add(u.Verdicts[gc.Young],
		"too young to judge; to free those that have leaked, run: "+reader.Command("--grace 0s"))
	add(u.Verdicts[gc.Foreign], "foreign; to see their owners, run: "+reader.Command("list foreign"))
	for _, machine := range u.Sharing.Machines {
		steps = append(steps, "the data directory has state of another machine, "+machine+", as a cloned disk does; "+reader.ReleaseMachine(machine))
	}
	add(u.Verdicts[gc.Unverified], "unverified; to see what is missing, run: "+reader.Command("list unverified"))
	for _, s := range u.Sets {
		if s.Free.Sign() > 0 || s.Capacity.Sign() == 0 || u.SharedRange != "" {
			continue
		}
		if i := slices.IndexFunc(u.Withheld,
			func(w node.Withheld) bool { return w.State == output.Cooling && s.Usable(w.Addr) }); i >= 0 {
			text := "cooling: the first is free in " + shortDuration(u.Withheld[i].Left+time.Second-1)
			if u.Configured { // only kubelet's pods are on that network
				text += ", and kubelet tries again by itself"
			}
			add(s.Cooling, text)
		} else if len(steps) == 0 {
			add(s.Used, "in use, and none free: move pods away, or "+Enlarge(u, reader))
		}
	}
	if u.Counters[eventlog.RefusedCooling] > 0 && u.CooldownRefuses() && u.SharedRange == "" {
		churn := history.MeasureChurn(u.Store, now, u.Ranges.Cooldown)
		if u.HistorySize == 0 {
			churn.Refused = int(u.Counters[eventlog.RefusedCooling])
		}
		if i := slices.IndexFunc(u.Sets, func(s node.SetUsage) bool { return IsTightest(u, s) }); i >= 0 &&
			churn.Refused > 0 {
			steps = append(steps, table.Plural(churn.Refused, "ADD")+" lately refused because of the cooldown\n"+
				CooldownRemedy(u, u.Sets[i], churn, reader))
		}
	}
	return steps
}

func spare(s node.SetUsage) float64 {
	capacity, _ := s.Capacity.Float64()
	return capacity - float64(s.Used-s.Leaked)
}

// IsTightest reports whether no other range set of the network has less room than s.
func IsTightest(u node.Usage, s node.SetUsage) bool {
	return !slices.ContainsFunc(u.Sets, func(other node.SetUsage) bool { return spare(other) < spare(s) })
}

// CooldownRemedy says which setting or range size would end the cooldown's refusals.
func CooldownRemedy(u node.Usage, s node.SetUsage, churn history.Churn, reader advice.Reader) string {
	remedy := `set "cooldownPolicy": "bestEffort"`
	// Running pods may have been more at the time, so assume at least one too many.
	peak := max(float64(churn.Peak), spare(s)+1)
	if shorter := time.Duration(float64(u.Ranges.Cooldown) * spare(s) / peak).Truncate(time.Second); shorter > 0 &&
		churn.Peak > 0 {
		remedy += fmt.Sprintf("\n"+`or "cooldown": %q, if pods end at an even pace`, shorter.String())
	}
	needed := float64(s.Used-s.Leaked) + peak
	const unusable = 3 // the network, gateway and broadcast addresses
	bits := s.Ranges[0].First.BitLen() - int(math.Ceil(math.Log2(needed+unusable)))
	remedy += fmt.Sprintf("\nor give the range at least %.0f addresses, as a /%d has", needed, bits)
	if reader.Node != "" {
		remedy += "\na setting goes in the chart's pluginDefaults, which each node gets as " + netconf.DefaultsFile
	} else if u.TakesDefaults() {
		remedy += "\na setting goes in " + netconf.DefaultsFile + " if something else writes the CNI config"
	}
	return remedy + afterEnlarging(u, reader)
}

// Enlarge is the advice to give a range set more addresses.
func Enlarge(u node.Usage, reader advice.Reader) string {
	return "give the node a larger range" + afterEnlarging(u, reader)
}

func afterEnlarging(u node.Usage, reader advice.Reader) string {
	if u.Link.Kind != link.Bridge {
		return ""
	}
	return "\na bridge keeps its old address, so once the subnet is larger, run: " +
		reader.Command("mend bridge-address")
}
