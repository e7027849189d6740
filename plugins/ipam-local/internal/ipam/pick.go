package ipam

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/store"
)

// pick chooses from the range set i. wanted is the requested address, if there is one. It returns
// a grant or a refusal, and an error only if the files cannot be read.
func (p *picker) pick(i int, wanted netip.Addr, dead []store.Reservation) (grant, *refusal, error) {
	set := p.add.conf.Sets[i]
	if g, err := p.inherit(set, wanted, dead); err != nil || g.Addr.IsValid() {
		return g, nil, err
	}
	if wanted.IsValid() {
		refused, err := p.checkRequest(set, wanted)
		if set.OnRequest(wanted) {
			return granting(wanted, outOfTurn), refused, err
		}
		return granting(wanted, inTurn), refused, err
	}
	if p.leases.follows() {
		return p.pickFollowed(set)
	}
	// A pod's former address counts as one that it asks for.
	if addr, err := p.firstOf(set, p.formerAddresses(), standingClear, standingDoubtful); err != nil || addr.IsValid() {
		return granting(addr, outOfTurn), nil, err
	}
	if addr, err := set.Next(p.tx.Cursor(i), p.obstacle); err != nil || addr.IsValid() {
		return granting(addr, inTurn), nil, err
	}
	return p.pickFromFull(i)
}

// inherit takes over an address that the attachment's earlier sandbox had, if one fits. Else it returns no address.
func (p *picker) inherit(set iprange.Set, wanted netip.Addr, dead []store.Reservation) (grant, error) {
	for _, r := range dead {
		fits := set.Usable(r.Addr)
		if wanted.IsValid() {
			fits = wanted == r.Addr && mayAskFor(set, wanted)
		}
		if !fits {
			continue
		}
		if s, err := p.standingOf(r.Addr, r); err != nil || s == standingClear || s == standingDoubtful {
			return grant{r, inherited}, err
		}
	}
	return grant{}, nil
}

// pickFromFull is for a range set in which the search for the next address has found none.
func (p *picker) pickFromFull(i int) (grant, *refusal, error) {
	set := p.add.conf.Sets[i]
	if p.add.shared.mayAsk() {
		return p.pickBeforeAsking(set)
	}
	// Healing comes before any last resort. A first try goes on all the same, to meet all that healing must judge.
	p.wantsHealing = true

	// That search went by the index, which is only a hint. List the directory, and search once more.
	taken, err := p.tx.Addresses()
	if err != nil {
		return grant{}, nil, err
	}
	p.passedOver = nil
	if addr, err := set.Next(p.tx.Cursor(i), p.obstacle); err != nil || addr.IsValid() {
		return granting(addr, inTurn), nil, err
	}
	if g, err := p.lastResort(set); err != nil || g.Addr.IsValid() {
		return g, nil, err
	}
	if p.leases != nil {
		return grant{}, p.leases.lackLease(), nil
	}
	refused, err := p.nothingFree(set, count(taken, set.InRange))
	return grant{}, refused, err
}

// firstOf returns the first of addrs that has one of the standings, or the zero Addr. If it passes over
// one that is unjudged, the try ends in healing, which may show that this one can be had.
func (p *picker) firstOf(set iprange.Set, addrs []netip.Addr, standings ...standing) (netip.Addr, error) {
	for _, addr := range addrs {
		if !set.Usable(addr) {
			continue
		}
		s, err := p.standingOf(addr)
		if err != nil || slices.Contains(standings, s) {
			return addr, err
		}
		p.wantsHealing = p.wantsHealing || s == standingUnjudged
	}
	return netip.Addr{}, nil
}

func notAvailable(addr netip.Addr, set iprange.Set) string {
	return fmt.Sprintf("requested IP address %s is not available in range set %s", addr, set)
}

func mayAskFor(set iprange.Set, addr netip.Addr) bool { return set.Usable(addr) || set.OnRequest(addr) }

// checkRequest allows an address that the caller named, even if it is doubtful, cooling or set aside.
func (p *picker) checkRequest(set iprange.Set, addr netip.Addr) (*refusal, error) {
	if r, _ := set.RangeOf(addr); r.Gateway == addr {
		return &refusal{cause: badRequest, msg: fmt.Sprintf("requested ip %s is subnet's gateway", addr)}, nil
	}
	if !mayAskFor(set, addr) {
		return &refusal{cause: badRequest, msg: notAvailable(addr, set), details: "ipam.exclude covers it"}, nil
	}
	if !p.leases.allow(addr) {
		return p.leases.lackLease(), nil
	}
	if s, err := p.standingOf(addr); err != nil || s == standingClear || s == standingDoubtful {
		return nil, err
	}
	details := "it has no file, but " + p.inUse[addr]
	if file, taken, _ := p.tx.Get(addr); taken {
		details = fmt.Sprintf("it is reserved for %.64q; to see whether that is alive, run: %s",
			file.Owner.ID, command(p.add.conf, "list", addr.String()))
	}
	return &refusal{cause: unavailable, msg: notAvailable(addr, set), details: details}, nil
}

// obstacle is the [iprange.Obstacle] of a search for a clear address.
func (p *picker) obstacle(addr netip.Addr) (netip.Addr, error) {
	if through := p.leases.gapThrough(addr); through.IsValid() {
		return through, nil
	}
	if through := p.cooling.Through(addr); through.IsValid() {
		return through, nil
	}
	if through, err := p.tx.TakenThrough(addr); err != nil || through.IsValid() {
		return through, err
	}
	if p.setAside[addr] != "" || !p.leases.allow(addr) {
		return addr, nil
	}
	s, err := p.standingOf(addr)
	if err != nil || s == standingClear {
		return netip.Addr{}, err
	}
	p.passedOver = append(p.passedOver, addr)
	// Healing restores the file that a record has lost, or else drops the record.
	if s == standingUnjudged && len(p.recordsNaming(addr)) > 0 {
		p.wantsHealing = true
	}
	return addr, nil
}

// formerAddresses returns the pod's own cooling ones, and those that are set aside for its name.
func (p *picker) formerAddresses() []netip.Addr {
	former := p.cooling.LastHeldBy(p.add.owner.ID, p.add.pod.UID)
	for _, s := range slices.Backward(p.sticky) {
		if s.Pod == ident.FullName(p.add.pod) {
			former = append(former, s.Addr)
		}
	}
	return former
}

// lastResort chooses from a range set in which no address is both clear and next in turn.
func (p *picker) lastResort(set iprange.Set) (grant, error) {
	// First the cooling address of an earlier pod of this name, whose traffic was meant for this one.
	namesakes := p.cooling.LastHeldUnderName(p.add.pod)
	withheld := slices.Concat(namesakes, p.withheld())
	addr, err := p.firstOf(set, withheld, standingClear)
	if err == nil && !addr.IsValid() {
		// An interface that proves nothing is a smaller doubt than a record whose sandbox cannot be found.
		doubtful := slices.Concat(p.passedOver, withheld)
		addr, err = p.firstOf(set, slices.Concat(p.withNoRecord(doubtful), doubtful), standingDoubtful)
	}
	if p.setAside[addr] != "" || slices.Contains(namesakes, addr) {
		return granting(addr, outOfTurn), err
	}
	return granting(addr, inTurn), err
}

func (p *picker) withNoRecord(addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool { return len(p.recordsNaming(a)) > 0 })
}

// withheld returns the addresses that are kept for other pods, and that this ADD may take all the same.
func (p *picker) withheld() (addrs []netip.Addr) {
	for _, s := range p.sticky {
		if s.Released && !p.cooling.Through(s.Addr).IsValid() {
			addrs = append(addrs, s.Addr)
		}
	}
	if p.add.takesCooling {
		for _, s := range p.cooling.Stamps() {
			addrs = append(addrs, s.Addr)
		}
	}
	// Those whose names will not return go first, and otherwise the oldest.
	sort.SliceStable(addrs, func(i, j int) bool {
		return ident.ChanceOfReturn(p.setAside[addrs[i]]) < ident.ChanceOfReturn(p.setAside[addrs[j]])
	})
	return addrs
}

// nothingFree counts an address as cooling only if it could be given afterwards.
func (p *picker) nothingFree(set iprange.Set, used int) (*refusal, error) {
	refused := &refusal{cause: full, msg: noAddresses(set)}
	cooling := 0
	for _, s := range p.cooling.Stamps() {
		addr, err := p.firstOf(set, []netip.Addr{s.Addr}, standingClear, standingDoubtful)
		if err != nil {
			return nil, err
		}
		if !addr.IsValid() {
			continue
		}
		if cooling == 0 {
			refused.cause, refused.wait = onlyCooling, s.Left
		}
		cooling++
	}
	inUse := slices.SortedFunc(maps.Keys(p.inUse), netip.Addr.Compare)
	inUse = slices.DeleteFunc(inUse, func(a netip.Addr) bool { return !set.Contains(a) })
	refused.details = fmt.Sprintf("%d used, %d cooling", used, cooling)
	if len(inUse) > 0 {
		refused.details += fmt.Sprintf(", %d in use with no file (%s: %s)", len(inUse), inUse[0], p.inUse[inUse[0]])
	}
	switch {
	case cooling > 0:
		refused.details += "; the next is free in " + (refused.wait + time.Second - 1).Truncate(time.Second).String()
	case p.healed != nil && p.healed.LeftToCollector > 0:
		refused.details += fmt.Sprintf("; %d have leaked with their host ports, which only ipam-gc can remove",
			p.healed.LeftToCollector)
	case used+len(inUse) == 0 && len(set.RequestOnly) > 0:
		refused.details += "; ipam.requestOnly keeps the addresses for ADDs that ask for one"
	case used+len(inUse) == 0:
		refused.details += "; the gateway and ipam.exclude leave no address to give"
	default:
		refused.details += "; waiting will not help until a pod ends"
	}
	refused.details += "; " + whoHoldsThem(p.add.conf)
	return refused, nil
}
