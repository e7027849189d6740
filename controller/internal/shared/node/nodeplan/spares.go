package nodeplan

import (
	"cmp"
	"maps"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file decides which leases the node keeps while no pod has them.

// SparesFor returns how many a network asks for. It keeps up to twice that. recent is how many pods have started on it in the last minute.
func SparesFor(recent int, isInUse bool) int {
	const fewest, most = 2, 8
	if recent == 0 && !isInUse {
		return 0
	}
	return min(max(recent, fewest), most)
}

// isFree reports whether no file, record, interface or waiting ADD has h.
func (p *planner) isFree(h Held) bool { return !p.isWaiting(h.Waiter) && p.Traces[h.Key].IsFree() }

// isUnwanted reports whether h should go back as soon as it is free. The cluster then keeps the rest of its cooldown.
func (p *planner) isUnwanted(h Held) bool {
	l, r := p.Leases[h.Key], p.Ranges[h.Range]
	if l == nil || l.IsRecalled() || r.IsGoing() || p.Facts.IsLeaving {
		return true
	}
	if _, isHolder := l.HolderFor(p.Name, h.Request); !isHolder || h.Readiness == Vacated || h.Readiness == Rebuilt {
		return true
	}
	// A guest may live on elsewhere with the address, so only the monitor can say who is next.
	if h.Readiness != Occupied && (h.Owner.Kind == lease.VM || l.Spec.Owner.Kind == lease.VM || h.Pod.MayBeVM()) {
		return true
	}
	// The leaser may never come back. It keeps only the spares, which pods need while it is being upgraded.
	if p.IsStopping && (p.Traces[h.Key] == Cooling || h.Owner.Kind != lease.Nobody || h.Readiness != Usable) {
		return true
	}
	if r.Err != nil { // a slip in the spec is no reason to give spares away
		return false
	}
	if h.Readiness == Occupied {
		return !r.Probes() || p.shares[h.Range].SetOf(h.Addr()) < 0
	}
	isRouter := slices.Contains(p.Wirings[h.Network].NextHops, h.Addr())
	return !p.shares[h.Range].GivesInTurn(h.Addr()) || isRouter || (h.Owner.Kind != lease.Nobody && r.Sticky == 0)
}

// slot is one range set of one network.
type slot struct {
	network lease.Network
	set     int
}

// slotOf returns where h counts as a spare. A lease that only an interface keeps here counts as
// one too, or a pod that put the range on a link of its own would draw all of it to this node.
func (p *planner) slotOf(h Held) (at slot, isSpare bool) {
	share := p.shares[h.Range]
	isKept := h.Owner.Kind != lease.Nobody || p.isWaiting(h.Waiter) || h.Readiness == Occupied
	isInUse := h.WasUsed && !p.isFree(h) && p.Traces[h.Key] != OnInterface
	return slot{h.Network, share.SetOf(h.Addr())}, share != nil && !isKept && !isInUse && !p.isUnwanted(h)
}

// giveUp finds what the node should not keep. While the API server cannot be reached it finds nothing, since the spares are then all that the node has.
func (p *planner) giveUp() {
	if !p.InTouch {
		return
	}
	ready := map[slot]int{}
	for _, h := range p.held {
		// A spare that is cooling does not count, or a scale-down would leave the node with none that it can give.
		at, isSpare := p.slotOf(h)
		isReady := isSpare && p.Traces[h.Key] == Cooled
		if isReady {
			ready[at]++
		}
		// With this slack, no lease is made or deleted for a pod that comes and goes.
		isSurplus := isReady && ready[at] > 2*p.Spares[h.Network]
		if p.isFree(h) && (isSurplus || p.isUnwanted(h)) {
			p.GiveUp = append(p.GiveUp, h)
		}
	}
}

// sparesLacking returns how many more each network should have, in the range set that has the fewest.
// Those that are cooling count here, since they will soon be ready and the cluster would have to give others.
func (p *planner) sparesLacking() map[lease.Network]int {
	spares := map[slot]int{}
	for _, h := range p.held {
		if at, isSpare := p.slotOf(h); isSpare {
			spares[at]++
		}
	}
	// An answer that came after its request was closed cannot go back either, while an interface has its address.
	for key, l := range p.Leases {
		if !p.holds(key) && p.Traces[key] == OnInterface && len(l.Spec.Adopted) == 0 {
			spares[slot{l.NetworkOf(l.Spec.Holder), p.shares[key.Range].SetOf(key.Addr())}]++
		}
	}
	lacking := map[lease.Network]int{}
	for network, wanted := range p.Spares {
		for i := range p.shares[network.Range] {
			lacking[network] = max(lacking[network], wanted-spares[slot{network, i}])
		}
	}
	return lacking
}

// askForSpares leaves as many requests open as the node lacks. The monitor answers them only while the range has room.
func (p *planner) askForSpares() {
	isAboutToChange := len(p.Take) > 0 || len(p.Waiters) > 0
	if !p.InTouch || p.Facts.IsLeaving || p.IsStopping || isAboutToChange {
		return
	}
	lacking := p.sparesLacking()
	p.Open = slices.DeleteFunc(p.Open, func(o Open) bool {
		lacking[o.Network]--
		return lacking[o.Network] < 0
	})
	for _, network := range slices.SortedFunc(maps.Keys(lacking), compareNetworks) {
		for range lacking[network] {
			ask := v1alpha1.Ask{ID: p.NewID(), Network: network, Since: v1alpha1.At(p.Now), Spare: true}
			p.Open = append(p.Open, Open{Ask: ask})
		}
	}
}

func compareNetworks(a, b lease.Network) int {
	return cmp.Or(cmp.Compare(a.Range, b.Range), cmp.Compare(a.Name, b.Name), cmp.Compare(a.DataDir, b.DataDir))
}
