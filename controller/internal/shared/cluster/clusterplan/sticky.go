package clusterplan

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file lets an address follow its owner. A lease says whose address it is, and an IPAMStickyAddress goes on
// saying so after the lease has gone. Neither is what keeps an address off two pods: it moves only as any other does.

// restoreLasts is how long an IPAMStickyAddress may come before its range or its virtual machine, as when a backup is restored.
const restoreLasts = 10 * time.Minute

// ownerOf returns whose address this is, or nobody.
func (p *plan) ownerOf(r *ranges.Range, key v1alpha1.Key) (owner lease.Owner) {
	if l := p.leases[key]; l != nil {
		owner = l.Spec.Owner
	} else if s := p.sticky[key]; s != nil && (s.Spec.Until.IsZero() || s.Spec.Until.After(p.now)) {
		owner = s.Spec.Owner
	}
	if owner.Kind != lease.PodName {
		return owner
	}
	// Another IPAM may have given the pod a Node's address or a router's, for which it would wait in vain.
	if p.fixedHolder(r, key.Addr()) != "" || p.isNextHop(r, key.Addr()) {
		return lease.Owner{}
	}
	// whereabouts knows nothing of names that we remember, and may have given the address to another pod.
	if pod := p.beside(r).Holder(key.Addr()); r.Sticky == 0 || (pod != "" && pod != owner.FullName()) {
		return lease.Owner{}
	}
	return owner
}

// keptUntil is when an address stops being set aside, if its owner has ended or ends now.
func (p *plan) keptUntil(r *ranges.Range, key v1alpha1.Key) time.Time {
	if s := p.sticky[key]; s != nil && !s.Spec.Until.IsZero() {
		return s.Spec.Until.Time
	}
	return p.now.Add(r.Sticky)
}

// addressOf returns the one that an owner has in part of a range, or the zero Addr. It may have had several, if two
// monitors each gave it one, or another IPAM did meanwhile. Then it is the one that a sandbox may have, or else the latest.
func (p *plan) addressOf(r *ranges.Range, part iprange.Set, owner lease.Owner) netip.Addr {
	var best v1alpha1.Key
	for _, key := range p.owned[owner] {
		// A virtual machine keeps its address when its network goes over to another range, as in a rename.
		counts := key.Range == r.Name() || (owner.Kind == lease.VM && p.isOnLink(r, key.Range))
		isOwned := counts && p.ownerOf(r, key) == owner && (part.Usable(key.Addr()) || (owner.Kind == lease.VM && part.OnRequest(key.Addr())))
		if isOwned && (!best.Address.IsValid() || p.compareOwned(key, best) > 0) {
			best = key
		}
	}
	return best.Addr()
}

func (p *plan) compareOwned(a, b v1alpha1.Key) int {
	rank := func(key v1alpha1.Key) (standing int, since time.Time) {
		l, s := p.leases[key], p.sticky[key]
		switch {
		case l != nil && p.hasPod(l):
			return 2, l.CreationTimestamp.Time
		case s != nil:
			return 1, s.CreationTimestamp.Time
		}
		return 1, l.CreationTimestamp.Time
	}
	standingOfA, sinceOfA := rank(a)
	standingOfB, sinceOfB := rank(b)
	return cmp.Or(cmp.Compare(standingOfA, standingOfB), sinceOfA.Compare(sinceOfB), b.Compare(a))
}

// hasPod reports whether a sandbox may have l's address.
func (p *plan) hasPod(l *v1alpha1.IPAMLease) bool {
	state := p.stateOf(l)
	return state == v1alpha1.Used || state == v1alpha1.Stranded
}

// isOwners reports whether an address is the one that its owner has in its zone.
func (p *plan) isOwners(r *ranges.Range, key v1alpha1.Key, owner lease.Owner) bool {
	set, zone, found := r.ZoneOf(key.Addr())
	return found && owner.Kind != lease.Nobody && p.addressOf(r, r.Zones[set][zone].Set, owner) == key.Addr()
}

// mustRemember reports whether the deletion of l would make the range forget whose its address is.
func (p *plan) mustRemember(l *v1alpha1.IPAMLease) bool {
	r, s := p.ranges[l.Spec.Range], p.sticky[l.Key()]
	isRemembered := s != nil && s.Spec.Owner == l.Spec.Owner
	return l.Spec.Owner.Kind != lease.Nobody && !isRemembered && r.IsOpen() && p.isOwners(r, l.Key(), l.Spec.Owner)
}

func (p *plan) remember(key v1alpha1.Key, owner lease.Owner, until time.Time) Step {
	s := new(v1alpha1.IPAMStickyAddress)
	if old := p.sticky[key]; old != nil {
		s = old.DeepCopy()
	}
	s.Name, s.Spec = key.ObjectName(), v1alpha1.StickySpec{Key: key, Owner: owner, Until: v1alpha1.At(until)}
	return Remember{s}
}

// rememberOwner writes an owner's address down while its pod runs, so that a move need not wait for that write.
// If the owner has another address by now, the node gives this one back. listed is what l's node says of it, and may be nil.
func (p *plan) rememberOwner(l *v1alpha1.IPAMLease, state v1alpha1.State, listed *v1alpha1.ListedLease) {
	r := p.ranges[l.Spec.Range]
	switch {
	case l.Spec.Owner.Kind == lease.Nobody || !r.IsOpen() || p.open[requestOf(l.Spec.Holder)] != nil:
	case listed != nil && listed.Unconfirmed: // the link may yet answer for it
	case state == v1alpha1.Occupied && p.mustRemember(l): // the owner has never had it, and gets another
		disowned := l.DeepCopy()
		disowned.Spec.Owner, disowned.Spec.VMI = lease.Owner{}, ""
		p.add(Update{disowned})
	case p.mustRemember(l):
		p.add(p.remember(l.Key(), l.Spec.Owner, time.Time{}))
	case (state == v1alpha1.SetAside || state == v1alpha1.Cooling) && !p.isOwners(r, l.Key(), l.Spec.Owner):
		p.add(p.recall(l, false)...)
	}
}

// tidySticky starts the clock once an owner has ended, and lets the address go when that has run out.
func (p *plan) tidySticky(s *v1alpha1.IPAMStickyAddress) {
	key, owner, hasClock := s.Spec.Key, s.Spec.Owner, !s.Spec.Until.IsZero()
	r, l := p.ranges[key.Range], p.leases[key]
	switch heir, isInherited := p.heirOf(s); {
	case isInherited:
		p.add(p.remember(heir, owner, s.Spec.Until.Time))
		return
	case r == nil && p.now.Sub(s.CreationTimestamp.Time) < restoreLasts:
		return
	case r == nil || r.Object.DeletionTimestamp != nil:
		p.add(Forget{s})
		return
	case !r.IsOpen(): // a slip in the spec must lose nothing
		return
	case l != nil && l.Spec.Owner != owner && p.mustRemember(l): // that replaces s
		return
	}
	isNeeded := (l != nil && p.hasPod(l)) || (owner.Kind == lease.VM && p.mayExist(s))
	switch {
	case p.ownerOf(r, key) != owner || !p.isOwners(r, key, owner) || p.isGivenByNeighbour(r, key):
		p.add(Forget{s})
	case isNeeded && hasClock:
		p.add(p.remember(key, owner, time.Time{}))
	case !isNeeded && !hasClock:
		p.add(p.remember(key, owner, p.keptUntil(r, key)))
	case !isNeeded && l != nil && !s.Spec.Until.After(p.now) && !p.isLeaving(l):
		p.add(p.recall(l, false)...)
	}
}

// heirOf returns where a virtual machine's address must be written down, since its range is going and another on its link has the address.
func (p *plan) heirOf(s *v1alpha1.IPAMStickyAddress) (heir v1alpha1.Key, isNeeded bool) {
	r, addr := p.ranges[s.Spec.Range], s.Spec.Addr()
	if s.Spec.Owner.Kind != lease.VM || (r != nil && r.Object.DeletionTimestamp == nil) {
		return heir, false
	}
	for _, name := range slices.Sorted(maps.Keys(p.ranges)) {
		other := p.ranges[name]
		isOnLink := other.Link() == "" || (r != nil && ranges.OnOneLink(r, other)) // nothing says which link a range had that has gone
		if heir = v1alpha1.KeyOf(name, addr); isOnLink && other.IsOpen() && other.SetOf(addr) >= 0 {
			return heir, p.sticky[heir] == nil && p.leases[heir] == nil && p.isOwners(other, heir, s.Spec.Owner)
		}
	}
	return heir, false
}

// isGivenByNeighbour reports whether another range on the link had nothing else left, and has taken a pod's set-aside address.
func (p *plan) isGivenByNeighbour(r *ranges.Range, key v1alpha1.Key) bool {
	return p.leases[key] == nil && p.sticky[key].Spec.Owner.Kind != lease.VM && len(p.leasesOnLink(r, key.Addr())) > 0
}

// describeOwnersWait tells the admin of a pod whose address its earlier sandbox, or something else, may still have.
func (p *plan) describeOwnersWait(a asker, addr netip.Addr, holder string) string {
	subject, earlier := "follows this pod", "sandbox"
	if a.owner.Kind == lease.VM {
		subject, earlier = "is this virtual machine's", "run of it"
	}
	message := fmt.Sprintf("%s %s, and may still be in use %s", addr, subject, holder)
	u := p.useOf(a.r, addr)
	switch l := u.lease; {
	case l == nil:
		return message
	case u.state == v1alpha1.Occupied:
		return message + "; for another address, run: kubectl delete ipamstickyaddress " + v1alpha1.KeyOf(a.Range, addr).ObjectName()
	case l.Spec.Range != a.Range:
		return message + ", through the IPAMRange " + string(l.Spec.Range) + "; " + linkAdvice
	case l.Spec.Node == a.node && p.absenceOf(l.Spec.Holder) == isPresent:
		return message + "; it is given when the earlier " + earlier + " has ended there"
	default:
		return message + "; it moves when the earlier " + earlier + " ends there; " + p.absenceOf(l.Spec.Holder).advice("node "+l.Spec.Node, l.Spec.Node)
	}
}
