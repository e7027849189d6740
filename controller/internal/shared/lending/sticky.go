package lending

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// This file lets an address follow its pod. A lease says whose address it is, and an IPAMStickyAddress goes on
// saying so after the lease has gone. Neither is what keeps an address off two pods: it moves only as any other does.

// followerOf returns whose address this is, or "".
func (p *plan) followerOf(r *Range, key Key) ident.Follower {
	var follower ident.Follower
	if l := p.leases[key]; l != nil {
		follower = l.Spec.Follower
	} else if s := p.sticky[key]; s != nil && p.keptUntil(r, key).After(p.now) {
		follower = s.Spec.Follower
	}
	// whereabouts knows nothing of names that we remember, and may have given the address to another pod.
	if pod := p.whereaboutsHolder(r, key.Addr); r.Sticky == 0 || (pod != "" && !strings.HasPrefix(string(follower), pod+"/")) {
		return ""
	}
	return follower
}

// keptUntil is when an address stops being set aside, if its pod has ended or ends now.
func (p *plan) keptUntil(r *Range, key Key) time.Time {
	if s := p.sticky[key]; s != nil && !s.Spec.Until.IsZero() {
		return s.Spec.Until
	}
	return p.now.Add(r.Sticky)
}

func (p *plan) isSetAside(r *Range, key Key) bool { return p.followerOf(r, key) != "" }

// addressesOf returns those of a range set that are the follower's.
func (p *plan) addressesOf(r *Range, i int, follower ident.Follower) (keys []Key) {
	for _, key := range p.followed[followerKey{r.Name(), follower}] {
		if r.Sets[i].Usable(key.Addr) && p.followerOf(r, key) == follower {
			keys = append(keys, key)
		}
	}
	slices.SortFunc(keys, compareKeys)
	return slices.Compact(keys)
}

// addressOf returns the zero Addr if the follower has none. Two allocators may each have given it one,
// and it is then the one that a sandbox may have.
func (p *plan) addressOf(r *Range, i int, follower ident.Follower) netip.Addr {
	keys := p.addressesOf(r, i, follower)
	if len(keys) == 0 {
		return netip.Addr{}
	}
	isKept := func(key Key) bool { return p.leases[key] != nil && !p.isLeaving(p.leases[key]) }
	isRemembered := func(key Key) bool { return p.sticky[key] != nil }
	if at := slices.IndexFunc(keys, isKept); at >= 0 {
		return keys[at].Addr
	}
	return keys[max(slices.IndexFunc(keys, isRemembered), 0)].Addr
}

// mustRemember reports whether the deletion of l would make the range forget its pod's address.
func (p *plan) mustRemember(l *IPAMLease) bool {
	r, s := p.Ranges[l.Spec.Range], p.sticky[l.Key()]
	if WhyClosed(l.Spec.Range, r) != "" || l.Spec.Follower == "" || (s != nil && s.Spec.Follower == l.Spec.Follower) {
		return false
	}
	i := r.SetOf(l.Spec.Address)
	return i >= 0 && p.addressOf(r, i, l.Spec.Follower) == l.Spec.Address
}

func (p *plan) remember(key Key, follower ident.Follower, until time.Time) {
	s := &IPAMStickyAddress{Spec: StickySpec{Address(key), follower, until}}
	s.Name = key.ObjectName()
	if old := p.sticky[key]; old != nil {
		s.Meta = old.Meta
	}
	p.add(Remember{s})
}

// tidySticky remembers each pod's address while the pod runs, so that a move need not wait for that write.
// It starts the clock once the pod has ended, and lets the address go when that has run out.
func (p *plan) tidySticky() {
	for _, l := range p.leases {
		if _, isOpen := p.open[l.requestKey()]; l.Spec.Follower != "" && !isOpen && !p.isLeaving(l) && p.mustRemember(l) {
			p.remember(l.Key(), l.Spec.Follower, time.Time{})
		}
	}
	for key, s := range p.sticky {
		r, l := p.Ranges[key.Range], p.leases[key]
		hasPod := l != nil && (p.stateOf(l) == Used || p.stateOf(l) == Stranded)
		switch {
		case r != nil && r.Err != nil:
		case r == nil || r.isDeleted() || p.followerOf(r, key) == "":
			p.add(Forget{s})
		case l != nil && l.Spec.Follower != s.Spec.Follower: // the loop above replaces it
		case hasPod && !s.Spec.Until.IsZero():
			p.remember(key, s.Spec.Follower, time.Time{})
		case !hasPod && s.Spec.Until.IsZero():
			p.remember(key, s.Spec.Follower, p.keptUntil(r, key))
		case !hasPod && l != nil && !s.Spec.Until.After(p.now):
			p.add(p.recall(l, false)...)
		}
	}
}

// describeWait tells the admin of a pod whose address its earlier sandbox may still have.
func (p *plan) describeWait(key Key, holder string) string {
	message := fmt.Sprintf("%s follows this pod, and may still be in use %s", key.Addr, holder)
	l := p.leases[key]
	if l == nil || p.whereaboutsHolder(p.Ranges[key.Range], key.Addr) != "" {
		return message
	}
	return message + fmt.Sprintf("; it moves when the earlier sandbox ends there. If that node is powered off, "+
		"give it the taint node.kubernetes.io/out-of-service, or run: kubectl ipam fence %s", l.Spec.Node)
}
