package ipam

import (
	"fmt"
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// This file chooses from a range set in which no address is both clear and next in turn.

func isUnjudged(c candidate) bool { return c.standing == standingUnjudged }

// pickFromFull heals first, then turns to a last resort, and only then refuses.
func (c *chooser) pickFromFull(i int, passedOver []candidate) (decision, error) {
	set := c.add.conf.Sets[i]
	if slices.ContainsFunc(passedOver, isUnjudged) && !c.healed.hasJudged {
		return heal{purpose: toJudge}, nil
	}
	if !c.healed.hasReclaimed {
		return heal{purpose: toReclaim}, nil
	}
	// The first search went by the index, which is only a hint. List the directory, and search once more.
	taken, err := c.tx.Addresses()
	if err != nil {
		return nil, err
	}
	found, err := c.search(set, c.tx.Cursor(i))
	if next := found.decision(); next != nil || err != nil {
		return next, err
	}
	if next, err := c.lastResort(set, found.passedOver); next != nil || err != nil {
		return next, err
	}
	cooling, err := c.examineAll(set, c.coolingAddresses())
	if err != nil {
		return nil, err
	}
	others := slices.Concat(found.passedOver, cooling)
	if slices.ContainsFunc(others, isUnjudged) {
		return heal{purpose: toJudge}, nil
	}
	// An address that is freed now would cool for longer than one that is cooling already. So while
	// one is, only an ADD that has just done the healing goes on to the leaks with host ports.
	if c.healed.hasJudged || !slices.ContainsFunc(cooling, candidate.mayBeAskedFor) {
		if next := c.toFree(set.Usable); next != nil {
			return next, nil
		}
	}
	if c.leases != nil {
		return c.lackLease(), nil
	}
	return c.nothingFree(set, taken, cooling, others), nil
}

// examineAll leaves out the addresses that the range set cannot give.
func (c *chooser) examineAll(set iprange.Set, addrs []netip.Addr) (all []candidate, _ error) {
	for _, addr := range usableIn(set, addrs) {
		next, err := c.examine(addr)
		if err != nil {
			return nil, err
		}
		all = append(all, next)
	}
	return all, nil
}

// coolingAddresses has the one that was released longest ago first.
func (c *chooser) coolingAddresses() (addrs []netip.Addr) {
	for _, s := range c.cooling.Stamps() {
		addrs = append(addrs, s.Addr)
	}
	return addrs
}

// lastResort takes an address that is kept for another pod, and failing that a doubtful one.
func (c *chooser) lastResort(set iprange.Set, passedOver []candidate) (decision, error) {
	// First the cooling address of an earlier pod of this name, whose traffic was meant for this one.
	namesakes := c.cooling.LastHeldUnderName(c.add.pod)
	take := func(addr netip.Addr) decision {
		if c.setAside[addr] != "" || slices.Contains(namesakes, addr) {
			return picking(addr, outOfTurn)
		}
		return picking(addr, inTurn)
	}
	others := slices.Clone(passedOver)
	for _, addr := range usableIn(set, slices.Concat(namesakes, c.withheld())) {
		switch next, err := c.examine(addr); {
		case err != nil:
			return nil, err
		case next.standing == standingClear:
			return take(addr), nil
		case isUnjudged(next):
			return heal{purpose: toJudge}, nil
		default:
			others = append(others, next)
		}
	}
	doubtful := slices.DeleteFunc(others, func(other candidate) bool { return other.standing != standingDoubtful })
	if len(doubtful) == 0 {
		return nil, nil
	}
	// An interface that proves nothing is a smaller doubt than a record whose sandbox cannot be found.
	if at := slices.IndexFunc(doubtful, func(d candidate) bool { return !d.isRecorded }); at >= 0 {
		return take(doubtful[at].addr), nil
	}
	// The record may be that of a dead sandbox whose host port still points to the address.
	if next := c.toHave(doubtful[0]); next != nil {
		return next, nil
	}
	return take(doubtful[0].addr), nil
}

// withheld returns the addresses that are kept for other pods, and that this ADD may take all the same.
func (c *chooser) withheld() (addrs []netip.Addr) {
	for _, s := range c.sticky {
		if s.Released && !c.cooling.Through(s.Addr).IsValid() {
			addrs = append(addrs, s.Addr)
		}
	}
	if c.add.takesCooling() {
		addrs = append(addrs, c.coolingAddresses()...)
	}
	// Those whose names will not return go first, and otherwise the oldest.
	sort.SliceStable(addrs, func(i, j int) bool {
		return ident.ChanceOfReturn(c.setAside[addrs[i]]) < ident.ChanceOfReturn(c.setAside[addrs[j]])
	})
	return addrs
}

// nothingFree explains a full range set. It counts an address as cooling only if it could be given afterwards.
// examined has all the addresses with no file.
func (c *chooser) nothingFree(set iprange.Set, taken []netip.Addr, cooling, examined []candidate) *refusal {
	refused := &refusal{cause: full, msg: noAddresses(set)}
	used := count(taken, set.InRange)
	cooling = slices.DeleteFunc(cooling, func(next candidate) bool { return !next.mayBeAskedFor() })
	inUse := slices.DeleteFunc(examined, func(next candidate) bool { return next.proof == "" })
	sort.Slice(inUse, func(i, j int) bool { return inUse[i].addr.Less(inUse[j].addr) })
	mapped := count(c.healed.Mapped, func(a netip.Addr) bool { return set.Usable(a) && slices.Contains(taken, a) })

	refused.details = fmt.Sprintf("%d used, %d cooling", used, len(cooling))
	if len(inUse) > 0 {
		refused.details += fmt.Sprintf(", %d in use with no file (%s: %s)", len(inUse), inUse[0].addr, inUse[0].proof)
	}
	switch {
	case len(cooling) > 0:
		refused.cause, refused.wait = onlyCooling, c.timeToCool(cooling[0].addr)
		refused.details += "; the next is free in " + (refused.wait + time.Second - 1).Truncate(time.Second).String()
	case mapped > 0:
		refused.details += fmt.Sprintf("; %d have leaked with host ports that still point to them", mapped)
	case used+len(inUse) == 0 && len(set.RequestOnly) > 0:
		refused.details += "; ipam.requestOnly keeps the addresses for ADDs that ask for one"
	case used+len(inUse) == 0:
		refused.details += "; the gateway and ipam.exclude leave no address to give"
	default:
		refused.details += "; waiting will not help until a pod ends"
	}
	refused.details += "; " + whoHoldsThem(c.add.conf)
	return refused
}

func (c *chooser) timeToCool(addr netip.Addr) time.Duration {
	for _, s := range c.cooling.Stamps() {
		if s.Addr == addr {
			return s.Left
		}
	}
	return 0
}
