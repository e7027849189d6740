package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Flags are those of this run that say where things are. Each is one word for the shell.
type Flags []string

// Command returns an ipam-gc command that finds what this run found.
func (f Flags) Command(words ...string) string {
	return strings.Join(slices.Concat([]string{"ipam-gc"}, words, f), " ")
}

// Advice returns what an admin should do next about a network.
func Advice(u node.Usage, flags Flags, now store.Instant) []string {
	advice := []string{}
	add := func(n int, text string) {
		if n > 0 {
			advice = append(advice, strconv.Itoa(n)+" "+text)
		}
	}
	collect := flags.Command()
	if u.NewLeaks > 0 {
		collect = flags.Command("--grace 0s")
	}
	add(u.Verdicts[gc.Leaked], "leaked; to free them, run: "+collect)
	add(u.Verdicts[gc.Missing], "missing; to restore them, run: "+flags.Command())
	add(u.Verdicts[gc.Conflict], "in conflict; delete both pods, which this names: "+flags.Command("list conflict"))
	add(u.Removable-u.NewOrphans, "held by orphans; to remove them, run: "+flags.Command("--teardown-orphans"))
	add(u.NewOrphans, "held by orphans, or by pods that are still starting; if none is starting, run: "+flags.Command("--teardown-orphans --orphan-grace 0s"))
	add(u.Orphans-u.Removable, "held by orphans that need your help; to see how, run: "+flags.Command("list held"))
	add(u.Verdicts[gc.Young], "too young to judge; to free those that have leaked, run: "+flags.Command("--grace 0s"))
	add(u.Verdicts[gc.Foreign], "foreign; to see their owners, run: "+flags.Command("list foreign"))
	add(u.Verdicts[gc.Unverified], "unverified; to see what is missing, run: "+flags.Command("list unverified"))
	for _, s := range u.Sets {
		if s.Free.Sign() > 0 {
			continue
		}
		if i := slices.IndexFunc(u.Withheld, func(w node.Withheld) bool { return w.State == node.Cooling && s.Usable(w.Addr) }); i >= 0 {
			add(s.Cooling, "cooling: the first is free in "+shortDuration(u.Withheld[i].Left+time.Second-1)+", and kubelet tries again by itself")
		} else if len(advice) == 0 {
			add(s.Used, "in use, and none free: move pods away, or give the node a larger range")
		}
	}
	if u.Counters[eventlog.RefusedCooling] > 0 && u.CooldownRefuses() {
		churn := history.MeasureChurn(u.Store, now, u.Ranges.Cooldown)
		if u.HistorySize == 0 {
			churn.Refused = int(u.Counters[eventlog.RefusedCooling])
		}
		if i := slices.IndexFunc(u.Sets, func(s node.SetUsage) bool { return IsTightest(u, s) }); i >= 0 && churn.Refused > 0 {
			advice = append(advice, Plural(churn.Refused, "ADD")+" lately refused because of the cooldown; "+CooldownRemedy(u, u.Sets[i], churn))
		}
	}
	return advice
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
func CooldownRemedy(u node.Usage, s node.SetUsage, churn history.Churn) string {
	remedy := `set "cooldownPolicy": "bestEffort"`
	// Running pods may have been more at the time, so assume at least one too many.
	peak := max(float64(churn.Peak), spare(s)+1)
	if shorter := time.Duration(float64(u.Ranges.Cooldown) * spare(s) / peak).Truncate(time.Second); shorter > 0 && churn.Peak > 0 {
		remedy += fmt.Sprintf(`, or "cooldown": %q if pods end at an even pace`, shorter.String())
	}
	needed := float64(s.Used-s.Leaked) + peak
	const unusable = 3 // the network, gateway and broadcast addresses
	bits := s.Ranges[0].First.BitLen() - int(math.Ceil(math.Log2(needed+unusable)))
	return remedy + fmt.Sprintf(", or give the range at least %.0f addresses, as a /%d has", needed, bits)
}
