package check

import (
	"fmt"
	"math/big"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file checks that each range set has an address for the next pod.

func (r *Result) capacity(u *node.Usage) {
	if u.SharedRange != "" { // only the cluster knows
		return
	}
	churn := history.MeasureChurn(u.Store, r.facts.Now, u.Ranges.Cooldown)
	for _, set := range u.Sets {
		capacity, _ := set.Capacity.Float64()
		name := fmt.Sprintf("range set %s of network %s", set, u.Store.Network())
		pods := set.Used - set.Leaked
		maxPods := r.facts.Kubelet.MaxPods
		larger := report.Enlarge(*u, r.reader)
		switch {
		case set.Leaked > 0 && set.Free.Sign() == 0:
			collect := advice.Own()
			if u.NewLeaks > 0 {
				collect = advice.Own("--grace", "0s")
			}
			message := fmt.Sprintf("%s is full, and %d of its addresses have leaked", name, set.Leaked)
			r.fail(Problem{Code: Leaked, Message: message, WhileFull: u.Store.Dir()}.then(collect))
		case float64(pods) >= capacity && r.isMeantToBeFull(u, set, churn):
			r.pass(name + " has no address to spare, and no further pod is expected")
		case float64(pods) >= capacity:
			r.fail(Problem{Code: Full, Message: name + " is full", Remedy: r.fullRemedy(u, larger), WhileFull: u.Store.Dir()})
		case u.Configured && float64(maxPods) > capacity:
			r.fail(onNode(MaxPods, fmt.Sprintf("%s has %.0f addresses, and kubelet may start %d pods", name,
				capacity, maxPods),
				"lower kubelet's maxPods\nor "+larger))
		case u.CooldownRefuses() && float64(pods+churn.Peak) > capacity && (capacity > 1 || churn.Refused > 0):
			r.fail(onNode(Cooldown, fmt.Sprintf(
				"%s has room for %.0f, and needs room for %s and for the %d that have ended "+
					"within one cooldown", name, capacity, table.Plural(pods, "running pod"), churn.Peak),
				report.CooldownRemedy(*u, set, churn, r.reader)))
		case u.CooldownRefuses() && churn.Refused > 0 && report.IsTightest(*u, set):
			r.fail(onNode(Cooldown, fmt.Sprintf("%s lately refused %s because of the cooldown", name,
				table.Plural(churn.Refused, "ADD")), report.CooldownRemedy(*u, set, churn, r.reader)))
		case !u.CooldownRefuses() || churn.Peak == 0:
			r.pass(fmt.Sprintf("%s has room for its %s", name, table.Plural(pods, "pod")))
		default:
			r.pass(fmt.Sprintf("%s has room for its %s, and the %d that ended within one cooldown", name,
				table.Plural(pods, "pod"), churn.Peak))
		}
		if u.Stock {
			r.foreseeCooldown(u, set, name)
		}
	}
}

// isMeantToBeFull reports whether no further pod is expected: the set pins one
// container's address, or gives addresses only on request, or kubelet starts no more pods.
func (r *Result) isMeantToBeFull(u *node.Usage, set node.SetUsage, churn history.Churn) bool {
	inUse := u.Verdicts[gc.Live] + u.Verdicts[gc.Held] - u.Orphans
	atMaxPods := u.Configured && r.facts.Kubelet.MaxPods > 0 && r.facts.Kubelet.MaxPods <= inUse
	isPinned := set.Capacity.Cmp(big.NewInt(1)) <= 0 && inUse >= set.Used
	return churn.RefusedFull == 0 && (isPinned || atMaxPods)
}

// fullRemedy starts with what would free an address, if anything would.
func (r *Result) fullRemedy(u *node.Usage, larger string) string {
	idle := u.Orphans + u.Verdicts[gc.Young] + u.Verdicts[gc.Foreign] + u.Verdicts[gc.Unverified]
	if steps := report.Advice(*u, r.reader, r.facts.Now); idle > 0 && len(steps) > 0 {
		return steps[0]
	}
	return "see what holds it with: " + r.reader.Command("status") + "\nor " + larger
}

// fewestSpare is the least that a range should have beyond its running pods, for a burst of short ones.
const fewestSpare = 30

// foreseeCooldown says, before ipam-local is swapped in, whether its cooldown could refuse pods. host-local keeps no
// history, so it goes by the range alone: a rolling update ends every running pod within moments.
func (r *Result) foreseeCooldown(u *node.Usage, set node.SetUsage, name string) {
	would := *u
	would.Tuning = u.UnderOurs
	capacity, _ := set.Capacity.Float64()
	pods := set.Used - set.Leaked
	spare := capacity - float64(pods)
	wanted := max(pods, fewestSpare)
	if !would.CooldownRefuses() || capacity <= 1 || spare >= float64(wanted) {
		return
	}
	r.warn(onNode(Cooldown, fmt.Sprintf("with ipam-local, its cooldown of %s could make pods wait: %s has %.0f spare addresses beside %s",
		would.Ranges.Cooldown, name, spare, table.Plural(pods, "running pod")),
		report.CooldownRemedy(would, set, history.Churn{Peak: wanted}, r.reader)))
}
