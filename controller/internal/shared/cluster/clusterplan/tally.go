package clusterplan

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/big"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/capacity"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// tally counts a range's addresses. A nil tally counts nothing.
type tally struct {
	*ranges.Range
	// zones are as in the range.
	zones [][]*zoneTally
	// leases counts those that exist or should, and outside those that no range set gives in turn.
	leases, outside, unguarded, vms int
	byNamespace                     map[string]int
	// conflicts, twins, occupants and oldMasks have a sentence for each address. A twin is one that another range has leased too.
	conflicts, twins, occupants, oldMasks []string
	stranded                              map[string]Absence
}

type zoneTally struct {
	name     string
	capacity *big.Int
	states   map[v1alpha1.State]int
	// recallable are the range's own spares that have not been recalled.
	recallable                   []*v1alpha1.IPAMLease
	sparesOnTheirWay, stoppedVMs int
}

func newTally(r *ranges.Range) *tally {
	t := &tally{Range: r, byNamespace: map[string]int{}, stranded: map[string]Absence{}}
	for _, zones := range r.Zones {
		var counts []*zoneTally
		for _, z := range zones {
			counts = append(counts, &zoneTally{name: z.Name, capacity: capacity.Of(z.Set), states: map[v1alpha1.State]int{}})
		}
		t.zones = append(t.zones, counts)
	}
	return t
}

// zoneOf returns nil for an address that is not given in turn.
func (t *tally) zoneOf(addr netip.Addr) *zoneTally {
	set, zone, found := t.ZoneOf(addr)
	if !found || !t.Zones[set][zone].Usable(addr) {
		return nil
	}
	return t.zones[set][zone]
}

// countAddresses counts each address that something shows, once for each range that has it.
func (p *plan) countAddresses() map[ident.RangeName]*tally {
	tallies := map[ident.RangeName]*tally{}
	for name, r := range p.ranges {
		tallies[name] = newTally(r)
	}
	var concerned []ident.RangeName
	for addr, place := range p.places {
		concerned = p.rangesConcerned(concerned[:0], place)
		for _, name := range concerned {
			tallies[name].count(p, addr)
		}
	}
	for _, t := range tallies {
		for addr := range p.unplaced(t.Range) {
			t.count(p, addr)
		}
	}
	return tallies
}

// rangesConcerned appends the ranges that could have the address of a place.
func (p *plan) rangesConcerned(names []ident.RangeName, at *place) []ident.RangeName {
	var first ident.RangeName
	isOfOneRange := true
	note := func(name ident.RangeName) {
		first = cmp.Or(first, name)
		isOfOneRange = isOfOneRange && name == first
	}
	for _, l := range at.leases {
		note(l.Spec.Range)
	}
	for _, l := range at.listings {
		note(l.network.Range)
	}
	for _, key := range at.others {
		note(key.Range)
	}
	if !isOfOneRange || p.ranges[first] == nil || p.ranges[first].Err != nil {
		return slices.AppendSeq(names, maps.Keys(p.ranges))
	}
	for _, other := range p.neighboursOf(first) {
		names = append(names, other.Name())
	}
	return append(names, first)
}

// unplaced returns the addresses of r that only whereabouts, a Node, a gateway or a route has.
func (p *plan) unplaced(r *ranges.Range) map[netip.Addr]bool {
	addrs := map[netip.Addr]bool{}
	note := func(addr netip.Addr) {
		if _, isOfRange := r.Addresses.Find(addr); isOfRange && p.places[addr] == nil {
			addrs[addr] = true
		}
	}
	for addr := range p.beside(r).Allocated() {
		note(addr)
	}
	for addr := range p.nodeAddresses {
		note(addr)
	}
	for addr := range p.nextHops {
		note(addr)
	}
	for _, other := range p.neighboursOf(r.Name()) {
		for _, set := range other.Sets {
			for _, part := range set.Ranges {
				note(part.Gateway)
			}
		}
	}
	return addrs
}

func (t *tally) count(p *plan, addr netip.Addr) {
	z := t.zoneOf(addr)
	if z == nil {
		return
	}
	u := p.useOf(t.Range, addr)
	switch l := u.lease; {
	case u.state == "" && p.isNextHop(t.Range, addr):
		u.state = v1alpha1.Used
	case u.state == "":
		return
	case u.state != v1alpha1.Used && u.state != v1alpha1.Stranded && p.vmOnLink(t.Range, addr).Kind == lease.VM:
		u.state = v1alpha1.SetAside
		z.stoppedVMs++
	case u.state == v1alpha1.Spare && (l.IsRecalled() || p.isLeaving(l)):
		z.sparesOnTheirWay++
	case u.state == v1alpha1.Spare && l.Spec.Range == t.Name():
		z.recallable = append(z.recallable, l)
	}
	z.states[u.state]++
	if u.lease == nil && u.kept.Range == t.Name() && p.sticky[u.kept].Spec.Owner.Kind == lease.VM {
		t.vms++
	}
}

// noteLease counts what only the range's own leases show.
func (t *tally) noteLease(p *plan, l *v1alpha1.IPAMLease, state v1alpha1.State) {
	if t == nil {
		return
	}
	t.leases++
	p.users[user{t.Name(), l.Spec.Node}] = true
	if t.zoneOf(l.Addr()) == nil {
		t.outside++
	}
	if l.Spec.Owner.Kind == lease.VM {
		t.vms++
	}
	if p.isLeaving(l) {
		return
	}
	if p.beside(t.Range).IsUnguarded(l.Addr()) {
		t.unguarded++
	}
	if namespace := p.podOf(l).Namespace; namespace != "" {
		t.byNamespace[namespace]++
	}
	if listed := p.listingOf(l.Key(), l.Spec.Holder); listed != nil && listed.OldMask != 0 {
		t.oldMasks = append(t.oldMasks, fmt.Sprintf("%s (%s/%d)", cmp.Or(listed.Pod.FullName(), "a container"), l.Addr(), listed.OldMask))
	}
	if state == v1alpha1.Occupied {
		t.occupants = append(t.occupants, fmt.Sprintf("%s by %s", l.Addr(), p.occupantOf(l)))
	}
	for _, h := range l.Holders() {
		if absence := p.absenceOf(h); absence != isPresent {
			t.stranded[h.Node] = absence
		}
	}
}

// noteUnleased keeps the range from going while an address of it is held with no lease.
func (t *tally) noteUnleased() {
	if t != nil {
		t.leases++
	}
}

// noteRival returns the state that a used lease has beside its rival. Two ranges that name no link may well be on two, so that is no conflict.
func (t *tally) noteRival(l *v1alpha1.IPAMLease, r rival) v1alpha1.State {
	if t == nil {
		return v1alpha1.Conflict
	}
	if r.otherRange != "" && t.Link() == "" {
		t.twins = append(t.twins, fmt.Sprintf("%s is leased in the IPAMRange %s too", l.Addr(), r.otherRange))
		return v1alpha1.Used
	}
	t.conflicts = append(t.conflicts, fmt.Sprintf("%s is leased to node %s, and %s has it too", l.Addr(), l.Spec.Node, r.name))
	return v1alpha1.Conflict
}

func (z *zoneTally) free() *big.Int {
	taken := 0
	for _, count := range z.states {
		taken += count
	}
	return new(big.Int).Sub(z.capacity, big.NewInt(int64(taken)))
}

// freeAtMost is exact unless there are more than any cluster could lease.
func (z *zoneTally) freeAtMost() int {
	if free := z.free(); free.Cmp(big.NewInt(math.MaxInt32)) < 0 {
		return int(free.Int64())
	}
	return math.MaxInt32
}

// isFull reports whether the zone's next pod would be refused, however long it waited.
func (z *zoneTally) isFull() bool {
	movable := z.states[v1alpha1.Spare] + z.states[v1alpha1.Cooling] + z.states[v1alpha1.SetAside] - z.stoppedVMs
	return z.capacity.Sign() > 0 && z.freeAtMost()+movable == 0
}

func (z *zoneTally) counts() v1alpha1.Counts {
	return v1alpha1.Counts{
		Capacity: z.capacity.String(), Free: z.free().String(), Used: z.states[v1alpha1.Used], Spare: z.states[v1alpha1.Spare],
		Cooling: z.states[v1alpha1.Cooling], SetAside: z.states[v1alpha1.SetAside], StoppedVMs: z.stoppedVMs,
		Stranded: z.states[v1alpha1.Stranded], Occupied: z.states[v1alpha1.Occupied],
	}
}

// fullestZones returns each zone as it is in the range set that will run out first there, in the order of the spec.
func (t *tally) fullestZones() (all []*zoneTally) {
	for _, z := range slices.Concat(t.zones...) {
		if at := slices.IndexFunc(all, func(other *zoneTally) bool { return other.name == z.name }); at < 0 {
			all = append(all, z)
		} else if z.free().Cmp(all[at].free()) < 0 {
			all[at] = z
		}
	}
	return all
}
