package ipam

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// picker picks an address from one range set, and changes nothing.
type picker struct {
	*add
	answer
	tx      *store.Tx
	cooling *store.Cooling
	// sticky is oldest first. setAside has the pod's name for each of them that has been released.
	sticky   []store.StickyAddress
	setAside map[netip.Addr]string
	// inUse says why each address that was met with no file may not be given.
	inUse map[netip.Addr]string
}

func newPicker(a *add, tx *store.Tx, seen answer) *picker {
	p := &picker{
		add: a, answer: seen, tx: tx, cooling: tx.PruneCooling(a.conf.Cooldown), sticky: tx.StickyAddresses(),
		setAside: map[netip.Addr]string{}, inUse: map[netip.Addr]string{},
	}
	for _, s := range p.sticky {
		if s.Released {
			p.setAside[s.Addr] = s.Pod
		}
	}
	return p
}

// mayGive makes the three checks that every address passes, whatever led to it: of
// the files, of the kernel's answer and of the records. own is the attachment's dead reservations.
func (p *picker) mayGive(addr netip.Addr, own ...store.Reservation) (bool, error) {
	file, taken, err := p.tx.Get(addr)
	if err != nil || (taken && !slices.ContainsFunc(own, file.Same)) {
		return false, err
	}
	holders, records := p.holders[addr], p.recordsNaming(addr)
	if len(holders)+len(records) == 0 {
		return true, nil
	} else if p.examined == nil {
		return false, new(needsExamination)
	}
	objection := p.examined.Objection(addr, holders, records)
	if objection != "" {
		p.inUse[addr] = objection
	}
	return objection == "", nil
}

// recordsNaming leaves out the records that are of no sandbox, and the one of this very attachment.
func (p *picker) recordsNaming(addr netip.Addr) []*store.Record {
	return slices.DeleteFunc(p.tx.RecordsNaming(addr), func(r *store.Record) bool {
		return !r.NetNS.Identified() || (r.Owner == p.owner && r.NetNS == p.netns)
	})
}

// firstOf returns the first of addrs that may be given, or the zero Addr.
func (p *picker) firstOf(set iprange.Set, addrs []netip.Addr) (netip.Addr, error) {
	for _, addr := range addrs {
		if !set.Usable(addr) {
			continue
		} else if ok, err := p.mayGive(addr); ok || err != nil {
			return addr, err
		}
	}
	return netip.Addr{}, nil
}

// pick chooses from the range set i. wanted is the requested address, if there is one.
func (p *picker) pick(i int, wanted netip.Addr, dead []store.Reservation) (grant, error) {
	set := p.conf.Sets[i]
	for _, r := range dead {
		if fits := (wanted == r.Addr && mayAskFor(set, wanted)) || (!wanted.IsValid() && set.Usable(r.Addr)); !fits {
			continue
		} else if ok, err := p.mayGive(r.Addr, r); ok || err != nil {
			return grant{r, inherited}, err
		}
	}
	if set.OnRequest(wanted) {
		return granting(wanted, outOfTurn), p.checkRequest(set, wanted)
	} else if wanted.IsValid() {
		return granting(wanted, inTurn), p.checkRequest(set, wanted)
	}
	if addr, err := p.firstOf(set, p.formerAddresses()); err != nil || addr.IsValid() {
		return granting(addr, outOfTurn), err
	}
	if addr, err := set.Next(p.tx.Cursor(i), p.obstacle); err != nil || addr.IsValid() {
		return granting(addr, inTurn), err
	}
	if p.conf.Reclaim && p.sweptAt == 0 {
		return grant{}, errNeedsSweep
	}
	// The index may say where to look, but never that the range is full.
	taken, err := p.tx.Addresses()
	if err != nil {
		return grant{}, err
	}
	if addr, err := set.Next(p.tx.Cursor(i), p.obstacle); err != nil || addr.IsValid() {
		return granting(addr, inTurn), err
	}
	return p.lastResort(set, taken)
}

func notAvailable(addr netip.Addr, set iprange.Set) string {
	return fmt.Sprintf("requested IP address %s is not available in range set %s", addr, set)
}

func mayAskFor(set iprange.Set, addr netip.Addr) bool { return set.Usable(addr) || set.OnRequest(addr) }

// checkRequest allows an address that the caller named, even if it is cooling or set aside.
func (p *picker) checkRequest(set iprange.Set, addr netip.Addr) error {
	if r, _ := set.RangeOf(addr); r.Gateway == addr {
		return &refusal{cause: badRequest, msg: fmt.Sprintf("requested ip %s is subnet's gateway", addr)}
	}
	if !mayAskFor(set, addr) {
		return &refusal{cause: badRequest, msg: notAvailable(addr, set), details: "ipam.exclude covers it"}
	}
	if ok, err := p.mayGive(addr); ok || err != nil {
		return err
	}
	details := "it has no file, but " + p.inUse[addr]
	if file, taken, _ := p.tx.Get(addr); taken {
		details = fmt.Sprintf("it is reserved for %.64q; to see whether that is alive, run: %s",
			file.Owner.ID, command(p.conf, "list", addr.String()))
	}
	return &refusal{cause: unavailable, msg: notAvailable(addr, set), details: details}
}

// obstacle is an [iprange.Obstacle]. It passes over an address that any interface has, even one on another link.
func (p *picker) obstacle(addr netip.Addr) (netip.Addr, error) {
	if through := p.cooling.Through(addr); through.IsValid() {
		return through, nil
	}
	if through, err := p.tx.TakenThrough(addr); err != nil || through.IsValid() {
		return through, err
	}
	// If a record says whose it is, the close look restores its file.
	if p.setAside[addr] != "" || (len(p.holders[addr]) > 0 && len(p.recordsNaming(addr)) == 0) {
		return addr, nil
	}
	if ok, err := p.mayGive(addr); !ok || len(p.holders[addr]) > 0 {
		return addr, err
	}
	return netip.Addr{}, nil
}

// formerAddresses returns the pod's own cooling ones, and those that are set aside for its name.
func (p *picker) formerAddresses() []netip.Addr {
	former := p.cooling.LastHeldBy(p.owner.ID, p.pod.UID)
	for _, s := range slices.Backward(p.sticky) {
		if s.Pod == ident.FullName(p.pod) {
			former = append(former, s.Addr)
		}
	}
	return former
}

// lastResort chooses from a range set in which every address is taken, withheld, or on some interface.
func (p *picker) lastResort(set iprange.Set, taken []netip.Addr) (grant, error) {
	// First the cooling address of an earlier pod of this name, whose traffic was meant for this one.
	if addr, err := p.firstOf(set, p.cooling.LastHeldUnderName(p.pod)); err != nil || addr.IsValid() {
		return granting(addr, outOfTurn), err
	}
	isCooling := func(a netip.Addr) bool { return p.cooling.Through(a).IsValid() }
	var withheld []netip.Addr
	for _, s := range p.sticky {
		if s.Released && !isCooling(s.Addr) {
			withheld = append(withheld, s.Addr)
		}
	}
	stamps := p.cooling.Stamps()
	if p.conf.Policy == netconf.BestEffort {
		for _, s := range stamps {
			withheld = append(withheld, s.Addr)
		}
	}
	// Those whose names will not return go first, and otherwise the oldest.
	slices.SortStableFunc(withheld, func(a, b netip.Addr) int {
		return cmp.Compare(ident.ChanceOfReturn(p.setAside[a]), ident.ChanceOfReturn(p.setAside[b]))
	})
	onInterfaces := slices.DeleteFunc(slices.SortedFunc(maps.Keys(p.holders), netip.Addr.Compare), isCooling)
	addr, err := p.firstOf(set, slices.Concat(withheld, onInterfaces))
	if p.setAside[addr] != "" {
		return granting(addr, outOfTurn), err
	} else if err != nil || addr.IsValid() {
		return granting(addr, inTurn), err
	}
	return grant{}, p.nothingFree(set, count(taken, set.InRange), stamps)
}

// nothingFree counts an address as cooling only if it could be given afterwards.
func (p *picker) nothingFree(set iprange.Set, used int, stamps []store.Stamp) error {
	refused, cooling := &refusal{cause: full, msg: noAddresses(set)}, 0
	for _, s := range stamps {
		if addr, err := p.firstOf(set, []netip.Addr{s.Addr}); err != nil {
			return err
		} else if !addr.IsValid() {
			continue
		} else if cooling++; cooling == 1 {
			refused.cause, refused.wait = onlyCooling, s.Left
		}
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
	case used+len(inUse) == 0 && len(set.RequestOnly) > 0:
		refused.details += "; ipam.requestOnly keeps the addresses for ADDs that ask for one"
	case used+len(inUse) == 0:
		refused.details += "; the gateway and ipam.exclude leave no address to give"
	default:
		refused.details += "; waiting will not help until a pod ends"
	}
	refused.details += "; " + whoHoldsThem(p.conf)
	return refused
}
