package clusterplan

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file keeps the view's leases, and remembers those that go in any way but ours.

// missingLease is one that should exist. Its address stays taken until it does, or is known not to be needed.
type missingLease struct {
	*v1alpha1.IPAMLease
	// afterCall is how many roll calls there had been when it was missed. An answer to a later one shows whether its node has it.
	afterCall int
	// isChecked is set once its pods have been read again, and still showed the address.
	isChecked bool
}

// PutLease adds a lease, or a new version of one.
func (v *View) PutLease(l *v1alpha1.IPAMLease) {
	old := v.leases[l.Key()]
	if !v.deleted[l.UID].IsZero() || (old != nil && resource.IsOlder(l, old)) {
		return
	}
	if old != nil && old.UID != l.UID && old.UID != "" {
		v.RemoveLease(old)
	}
	v.setLease(l)
}

func (v *View) setLease(l *v1alpha1.IPAMLease) {
	v.unsetLease(l.Key())
	v.leases[l.Key()] = l
	v.changePlace(l.Addr(), func(p *place) { p.leases = append(p.leases, l) })
	for _, h := range l.Holders() {
		v.leasesFor[requestOf(h)] = append(v.leasesFor[requestOf(h)], l)
	}
	v.own(l.Key(), l.Spec.Owner)
}

func (v *View) unsetLease(key v1alpha1.Key) {
	l := v.leases[key]
	if l == nil {
		return
	}
	delete(v.leases, key)
	v.changePlace(l.Addr(), func(p *place) { p.leases = without(p.leases, l) })
	for _, h := range l.Holders() {
		unindex(v.leasesFor, requestOf(h), l)
	}
	unindex(v.owned, l.Spec.Owner, key)
}

func (v *View) own(key v1alpha1.Key, owner lease.Owner) {
	if owner.Kind != lease.Nobody {
		v.owned[owner] = append(v.owned[owner], key)
	}
	v.hasVMs = v.hasVMs || owner.Kind == lease.VM
}

// RemoveLease takes the news that a lease has been deleted, and reports whether it is now missed. It is unless this monitor
// has deleted it, or all its holders have let it go. Someone may have deleted it by hand, or etcd may have been restored.
func (v *View) RemoveLease(gone *v1alpha1.IPAMLease) (isMissed bool) {
	l := v.leases[gone.Key()]
	if l == nil || l.UID != gone.UID {
		return false
	}
	v.unsetLease(l.Key())
	if _, isOurDoing := v.deleted[l.UID]; isOurDoing || v.isLeaving(l) {
		return false
	}
	v.miss(l)
	v.wantsCall = true
	return true
}

// ReplaceLeases takes a whole list. If that lacks a lease which the view had, it may lack others that the view never saw, so the nodes are awaited.
func (v *View) ReplaceLeases(all []*v1alpha1.IPAMLease) {
	listed := make(map[types.UID]bool, len(all))
	for _, l := range all {
		listed[l.UID] = true
	}
	for _, old := range slices.Collect(maps.Values(v.leases)) {
		// A lease with no UID is being created.
		if !listed[old.UID] && old.UID != "" && v.RemoveLease(old) {
			v.awaitsNodes = true
		}
	}
	for _, l := range all {
		delete(v.deleted, l.UID) // a restore has brought it back
		if old := v.leases[l.Key()]; old != nil && old.UID == l.UID && len(old.Spec.Targets) > 0 && old.ResourceVersion != l.ResourceVersion {
			v.miss(old) // a restore may have undone the addition of a holder
		}
		v.setLease(l)
	}
}

func (v *View) miss(l *v1alpha1.IPAMLease) {
	v.missing[l.Key()] = append(v.missing[l.Key()], &missingLease{IPAMLease: l, afterCall: v.callCount})
	v.changePlace(l.Addr(), func(p *place) { p.others = append(p.others, l.Key()) })
}

func (v *View) stopMissing(m *missingLease) {
	if slices.Contains(v.missing[m.Key()], m) {
		unindex(v.missing, m.Key(), m)
		v.changePlace(m.Addr(), func(p *place) { p.others = without(p.others, m.Key()) })
	}
}

// isStillMissed reports whether some holder of m may have the address, with nothing else in the view to say so.
func (v *View) isStillMissed(m *missingLease) bool {
	if len(m.Spec.Adopted) > 0 {
		return v.isStillShown(m)
	}
	return slices.ContainsFunc(m.Holders(), func(h v1alpha1.Holder) bool {
		if l := v.leases[m.Key()]; l != nil && l.UID != "" && hasHolder(l, h) {
			return false
		}
		isHeardSince := v.callCount > m.afterCall && v.hasAnswered(v1alpha1.BootOf(h), v.everyone)
		return !isHeardSince && !v.hasEnded(m.IPAMLease, h)
	})
}

// forgetSettled drops the missing leases that have come back, or that are known not to be needed.
func (v *View) forgetSettled() {
	for _, all := range v.missing {
		for _, m := range slices.Clone(all) {
			if !v.isStillMissed(m) {
				v.stopMissing(m)
			}
		}
	}
}

func hasHolder(l *v1alpha1.IPAMLease, h v1alpha1.Holder) bool {
	_, found := l.HolderFor(h.Node, h.Request)
	return found
}

// PutSticky adds an IPAMStickyAddress, or a new version of one.
func (v *View) PutSticky(s *v1alpha1.IPAMStickyAddress) {
	key := s.Spec.Key
	if old := v.sticky[key]; old != nil && resource.IsOlder(s, old) {
		return
	}
	v.unsetSticky(key)
	v.sticky[key] = s
	v.changePlace(key.Addr(), func(p *place) { p.others = append(p.others, key) })
	v.own(key, s.Spec.Owner)
}

// RemoveSticky forgets whose an address was.
func (v *View) RemoveSticky(s *v1alpha1.IPAMStickyAddress) {
	if old := v.sticky[s.Spec.Key]; old != nil && old.UID == s.UID {
		v.unsetSticky(s.Spec.Key)
	}
}

// ReplaceSticky takes a whole list.
func (v *View) ReplaceSticky(all []*v1alpha1.IPAMStickyAddress) {
	for key := range v.sticky {
		v.unsetSticky(key)
	}
	for _, s := range all {
		v.PutSticky(s)
	}
}

func (v *View) unsetSticky(key v1alpha1.Key) {
	if s := v.sticky[key]; s != nil {
		delete(v.sticky, key)
		v.changePlace(key.Addr(), func(p *place) { p.others = without(p.others, key) })
		unindex(v.owned, s.Spec.Owner, key)
	}
}
