package lending

import (
	"math"
	"math/big"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/capacity"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// tally counts a range's addresses. A nil tally counts nothing.
type tally struct {
	*Range
	sets []setTally
	// leases counts them all, and outside those that no range set gives in turn.
	leases, outside      int
	conflicts, unguarded int
	firstConflict        string
	strandedOn           map[string]bool
}

type setTally struct {
	capacity *big.Int
	states   map[State]int
	// recallable are the spares that have not been recalled.
	recallable  []*IPAMLease
	whereabouts int
}

func newTally(r *Range) *tally {
	t := &tally{Range: r, strandedOn: map[string]bool{}}
	for _, set := range r.Sets {
		t.sets = append(t.sets, setTally{capacity: capacity.Of(set), states: map[State]int{}})
	}
	return t
}

// setOf returns nil for an address that is not given in turn.
func (t *tally) setOf(addr netip.Addr) *setTally {
	if i := slices.IndexFunc(t.Sets, func(set iprange.Set) bool { return set.Usable(addr) }); i >= 0 {
		return &t.sets[i]
	}
	return nil
}

func (t *tally) count(l *IPAMLease, state State, isLeaving bool) {
	if t == nil {
		return
	}
	t.leases++
	if state == Stranded {
		t.strandedOn[l.Spec.Node] = true
	}
	set := t.setOf(l.Spec.Address)
	if set == nil {
		t.outside++
		return
	}
	set.states[state]++
	if state == Spare && !isLeaving && !l.isRecalled() {
		set.recallable = append(set.recallable, l)
	}
}

func (t *tally) noteConflict(text string) {
	if t == nil {
		return
	}
	t.conflicts++
	if t.firstConflict == "" || text < t.firstConflict { // the same one each time, so that the status is not written again
		t.firstConflict = text
	}
}

// countUnleased adds the addresses that whereabouts has, and those that are set aside.
func (t *tally) countUnleased(p *plan) {
	isUnleased := func(addr netip.Addr) bool {
		key := Key{t.Name(), addr}
		return p.leases[key] == nil && len(p.claims[key]) == 0
	}
	seen := map[netip.Addr]bool{}
	for _, pool := range p.poolsOf(t.Range) {
		for addr, a := range pool.Entries {
			set := t.setOf(addr)
			if set == nil || a.IsPlaceholder() || seen[addr] {
				continue
			}
			seen[addr] = true
			set.whereabouts++
			if isUnleased(addr) {
				set.states[Used]++
			}
		}
	}
	for key := range p.sticky {
		if key.Range != t.Name() || !isUnleased(key.Addr) || seen[key.Addr] || !p.isSetAside(t.Range, key) {
			continue
		}
		if set := t.setOf(key.Addr); set != nil {
			set.states[SetAside]++
		}
	}
}

func (s *setTally) free() *big.Int {
	taken := 0
	for _, count := range s.states {
		taken += count
	}
	return new(big.Int).Sub(s.capacity, big.NewInt(int64(taken)))
}

// freeAtMost is exact unless there are more than any cluster could lease.
func (s *setTally) freeAtMost() int {
	if free := s.free(); free.Cmp(big.NewInt(math.MaxInt32)) < 0 {
		return int(free.Int64())
	}
	return math.MaxInt32
}

func (t *tally) status() RangeStatus {
	status := RangeStatus{
		ObservedGeneration: t.Object.Generation, Capacity: "0", Free: "0", Outside: t.outside, Conflicts: t.conflicts,
		Unguarded: t.unguarded,
	}
	if len(t.sets) == 0 {
		return status
	}
	set := slices.MinFunc(t.sets, func(a, b setTally) int { return a.free().Cmp(b.free()) })
	status.Capacity, status.Free = set.capacity.String(), set.free().String()
	status.Used, status.Spare, status.Cooling = set.states[Used], set.states[Spare], set.states[Cooling]
	status.SetAside, status.Stranded = set.states[SetAside], set.states[Stranded]
	for _, other := range t.sets { // whereabouts may go only when it has none in any
		status.Whereabouts = max(status.Whereabouts, other.whereabouts)
	}
	return status
}
