package clusterplan

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file says what shows an address to be taken. It is free only if nothing does, so a lease that is lost or bypassed gives no duplicate.

// isOnLink reports whether what the range of this name has is taken for r too.
func (v *View) isOnLink(r *ranges.Range, name ident.RangeName) bool {
	return ranges.OnOneLink(r, v.ranges[name])
}

// leasesOnLink returns those of an address in r, and in the other ranges on its link.
func (v *View) leasesOnLink(r *ranges.Range, addr netip.Addr) (all []*v1alpha1.IPAMLease) {
	for _, l := range v.at(addr).leases {
		if v.isOnLink(r, l.Spec.Range) {
			all = append(all, l)
		}
	}
	return all
}

// isUnleased reports whether a listing keeps its address taken by itself: no lease says the same, and its boot is not fenced.
func (v *View) isUnleased(listed listing) bool {
	if l := v.leases[listed.key()]; l != nil {
		if _, isHolder := l.HolderFor(listed.list.boot.Node, listed.Request); isHolder {
			return false
		}
	}
	return !v.isFenced(listed.network.Range, v.holderOfList(listed.list))
}

// unleasedHolder returns a boot that has an address on r's link with no lease, as its own list, the monitor's memory or a Pod shows.
func (v *View) unleasedHolder(r *ranges.Range, addr netip.Addr) (v1alpha1.Holder, bool) {
	place := v.at(addr)
	for _, listed := range place.listings {
		if v.isOnLink(r, listed.network.Range) && v.isUnleased(listed) {
			return v.holderOf(listed), true
		}
	}
	for _, key := range place.others {
		for _, m := range v.missing[key] {
			if v.isOnLink(r, key.Range) && v.isStillMissed(m) {
				return m.Spec.Holder, true
			}
		}
	}
	return v1alpha1.Holder{}, false
}

// fixedHolder names the Node or the gateway that has an address, or returns "". No pod ever gets such an address.
func (v *View) fixedHolder(r *ranges.Range, addr netip.Addr) string {
	if names := v.nodeAddresses[addr]; len(names) > 0 {
		return "the Node " + names[0]
	}
	hasGateway := func(set iprange.Set) bool {
		return slices.ContainsFunc(set.Ranges, func(part iprange.Range) bool { return part.Gateway == addr })
	}
	for _, other := range v.neighboursOf(r.Name()) {
		if slices.ContainsFunc(other.Sets, hasGateway) {
			return "the gateway of the IPAMRange " + string(other.Name())
		}
	}
	return ""
}

// isNextHop reports whether a route on r's link goes by addr. Only a pod that asks for such an address gets it.
func (v *View) isNextHop(r *ranges.Range, addr netip.Addr) bool {
	return slices.ContainsFunc(v.nextHops[addr], func(name ident.RangeName) bool { return v.isOnLink(r, name) })
}

// setAsideOnLink returns the key under which an address is kept for an owner, in r or another range on its link.
func (p *plan) setAsideOnLink(r *ranges.Range, addr netip.Addr) (v1alpha1.Key, bool) {
	for _, key := range p.at(addr).others {
		if other := p.ranges[key.Range]; other != nil && ranges.OnOneLink(r, other) && p.ownerOf(other, key).Kind != lease.Nobody {
			return key, true
		}
	}
	return v1alpha1.Key{}, false
}

func (p *plan) isPromised(r *ranges.Range, addr netip.Addr) bool {
	return slices.ContainsFunc(p.promised[addr], func(name ident.RangeName) bool { return p.isOnLink(r, name) })
}

// use is what an address is doing, as one range meets it. The zero use is that of a free address.
type use struct {
	state v1alpha1.State
	// lease may be another range's, and is nil if something else has the address.
	lease *v1alpha1.IPAMLease
	// holder says in words what has the address, if that is neither a lease nor an owner.
	holder string
	// kept is the key under which it is set aside.
	kept v1alpha1.Key
}

// useOf asks every witness. Where several show the address, it goes by one that a recall could not move.
func (p *plan) useOf(r *ranges.Range, addr netip.Addr) (u use) {
	for _, l := range p.leasesOnLink(r, addr) {
		if state := p.stateOf(l); u.lease == nil || state == v1alpha1.Used || state == v1alpha1.Stranded {
			u = use{state: state, lease: l}
		}
	}
	if u.state == v1alpha1.Used || u.state == v1alpha1.Stranded {
		return u
	}
	if h, found := p.unleasedHolder(r, addr); found {
		if p.absenceOf(h) != isPresent {
			return use{state: v1alpha1.Stranded, holder: "on node " + h.Node}
		}
		return use{state: v1alpha1.Used, holder: "on node " + h.Node}
	}
	if holder := p.fixedHolder(r, addr); holder != "" {
		return use{state: v1alpha1.Used, holder: "by " + holder}
	}
	if pod := p.beside(r).Holder(addr); pod != "" {
		return use{state: v1alpha1.Used, holder: fmt.Sprintf("by %.300q, which has it from whereabouts", pod)}
	}
	if key, isKept := p.setAsideOnLink(r, addr); isKept && u.lease == nil {
		return use{state: v1alpha1.SetAside, kept: key}
	}
	return u
}

// isFreeInTurn reports whether addr can go now to a pod that asks for no particular address.
func (p *plan) isFreeInTurn(r *ranges.Range, addr netip.Addr) bool {
	if slices.ContainsFunc(p.at(addr).leases, func(l *v1alpha1.IPAMLease) bool { return p.isOnLink(r, l.Spec.Range) }) {
		return false
	}
	return !p.isPromised(r, addr) && !p.isNextHop(r, addr) && p.useOf(r, addr).state == "" && len(p.beside(r).Entries(addr)) == 0
}
