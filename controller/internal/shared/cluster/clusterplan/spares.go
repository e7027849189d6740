package clusterplan

import (
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// This file keeps each zone's spares in proportion to its free addresses.

// shrinkSpares recalls some when a zone has more of them than free addresses.
func (p *plan) shrinkSpares(t *tally) {
	for _, zones := range t.zones {
		for _, z := range zones {
			slices.SortFunc(z.recallable, func(a, b *v1alpha1.IPAMLease) int { return a.Key().Compare(b.Key()) })
			free := z.freeAtMost() + z.sparesOnTheirWay
			for left := len(z.recallable); left > free; left-- {
				p.add(p.recall(z.recallable[left-1], false)...)
				free++
			}
		}
	}
}

// grantSpares answers the requests for them while a zone has twice as many free addresses as spares.
// The gap between that and [plan.shrinkSpares] keeps a spare from going back and forth.
func (p *plan) grantSpares(tallies map[ident.RangeName]*tally) {
	hasWaiters := map[shareKey]bool{}
	for _, key := range p.podRequests() {
		if a, answer := p.askerOf(key); answer.Outcome == "" && len(p.leasesFor[key]) == 0 {
			hasWaiters[a.shareKey(0)] = true
		}
	}
	for _, key := range p.spareRequests() {
		node := p.nodes[key.node]
		a, answer := p.askerOf(key)
		if answer.Outcome != "" || node.IsLeaving || node.IsSilent || node.IsOutOfService || hasWaiters[a.shareKey(0)] {
			continue
		}
		t, lacking, sources := tallies[a.Range], p.setsLacking(a), map[int]source{}
		for _, i := range lacking {
			if free, spares := t.roomFor(i, node.Labels); free-1 >= 2*(spares+1) {
				if addr := p.nextFree(a, i); addr.IsValid() {
					sources[i] = source{addr: addr, isFree: true, movesCursor: true}
				}
			}
		}
		if len(sources) < len(lacking) {
			continue
		}
		p.draw(a, sources)
		for _, s := range sources {
			t.zoneOf(s.addr).states[v1alpha1.Spare]++
		}
	}
}

// roomFor adds up the zones of a range set that a node with these labels draws on.
func (t *tally) roomFor(set int, labels map[string]string) (free, spares int) {
	for i, z := range t.zones[set] {
		if t.Zones[set][i].Selects(labels) {
			free, spares = free+z.freeAtMost(), spares+z.states[v1alpha1.Spare]
		}
	}
	return free, spares
}
