package clusterplan

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file finds an address in a range set that has none free. The leases may be of any range on its link.

// supply is what such a range set could still give, the best first.
type supply struct {
	r *ranges.Range
	// coming will be free with no further step.
	coming []netip.Addr
	spares []*v1alpha1.IPAMLease
	// halves have been granted to requests that still lack another range set's.
	halves []*v1alpha1.IPAMLease
	// setAside are kept for pods that are not asking now.
	setAside []v1alpha1.Key
	// overdue are spares whose nodes have not returned them.
	overdue []*v1alpha1.IPAMLease
	// placeholders have been written for open requests whose leases were then not made.
	placeholders map[requestKey]netip.Addr

	used, cooling, stranded, ofStoppedVMs int
	occupied                              []string
}

func (p *plan) supplyOf(a asker, i int) *supply {
	if s := p.supplies[a.shareKey(i)]; s != nil {
		return s
	}
	s := &supply{r: a.r, placeholders: map[requestKey]netip.Addr{}}
	p.supplies[a.shareKey(i)] = s
	isAsking := map[ownerKey]bool{}
	for key, ask := range p.open {
		if ask.Owner.Kind != lease.Nobody && p.canTakeAnswer(key) {
			isAsking[ownerKey{ask.Range, ask.Owner}] = true
		}
	}
	// Nothing is free, so the range set is no larger than what the view has.
	for _, span := range a.share[i].UsableSpans() {
		for addr := span.First; addr.IsValid() && span.Contains(addr); addr = addr.Next() {
			owner := p.ownerOf(a.r, v1alpha1.KeyOf(a.Range, addr))
			if p.isPromised(a.r, addr) || p.isNextHop(a.r, addr) || isAsking[ownerKey{a.Range, owner}] {
				s.used++
			} else {
				s.sort(p, addr)
			}
		}
	}
	keptUntil := func(key v1alpha1.Key) time.Time { return p.keptUntil(p.ranges[key.Range], key) }
	slices.SortStableFunc(s.setAside, func(a, b v1alpha1.Key) int { return keptUntil(a).Compare(keptUntil(b)) })
	return s
}

// sort puts an address where it belongs.
func (s *supply) sort(p *plan, addr netip.Addr) {
	u := p.useOf(s.r, addr)
	switch {
	case u.state == v1alpha1.Stranded:
		s.stranded++
	case u.state != v1alpha1.Used && p.vmOnLink(s.r, addr).Kind == lease.VM:
		s.ofStoppedVMs++
	case u.lease != nil:
		s.sortLeased(p, u.lease, u.state)
	case u.holder != "":
		s.used++
	default:
		s.sortUnleased(p, addr, u)
	}
}

func (s *supply) sortLeased(p *plan, l *v1alpha1.IPAMLease, state v1alpha1.State) {
	ask := p.open[requestOf(l.Spec.Holder)]
	switch {
	case state == v1alpha1.Cooling:
		s.cooling++
	case p.isLeaving(l), p.isOfRestartingPod(l):
		s.coming = append(s.coming, l.Addr())
	case state == v1alpha1.Occupied:
		s.occupied = append(s.occupied, fmt.Sprintf("%s by %s", l.Addr(), p.occupantOf(l)))
	case state == v1alpha1.Used && ask == nil:
		s.used++
	case p.isOverdue(l):
		s.overdue = append(s.overdue, l)
	case l.IsRecalled():
		s.coming = append(s.coming, l.Addr())
	case state == v1alpha1.SetAside && p.ranges[l.Spec.Range] != nil:
		s.setAside = append(s.setAside, l.Key())
	case state != v1alpha1.Used:
		s.spares = append(s.spares, l)
	case p.isHalf(l):
		s.halves = append(s.halves, l)
	default:
		s.used++
	}
}

// isHalf reports whether the open request that l answers still lacks an address.
func (p *plan) isHalf(l *v1alpha1.IPAMLease) bool {
	a, answer := p.askerOf(requestOf(l.Spec.Holder))
	return answer.Outcome == "" && len(p.setsLacking(a)) > 0
}

func (s *supply) sortUnleased(p *plan, addr netip.Addr, u use) {
	owner, hasPlaceholder := p.placeholderOwner(s.r, addr)
	switch {
	case hasPlaceholder && p.open[owner] != nil:
		s.placeholders[owner] = addr
		s.used++
	case hasPlaceholder:
		s.coming = append(s.coming, addr)
	case u.state == v1alpha1.SetAside:
		s.setAside = append(s.setAside, u.kept)
	}
}

// next returns the best source that no earlier request has been promised.
func (s *supply) next(p *plan, a asker) source {
	isLeft := func(l *v1alpha1.IPAMLease) bool { return !p.isPromised(s.r, l.Addr()) }
	if addr, found := s.placeholders[a.requestKey]; found && !p.hasOthersPlaceholder(a, addr) {
		return source{addr: addr, isFree: true}
	}
	for len(s.coming) > 0 && p.isPromised(s.r, s.coming[0]) {
		s.coming = s.coming[1:]
	}
	if len(s.coming) > 0 {
		return source{addr: s.coming[0]}
	}
	if i := slices.IndexFunc(s.spares, isLeft); i >= 0 {
		s.spares = s.spares[i:]
		return source{addr: s.spares[0].Addr(), steps: p.recall(s.spares[0], false)}
	}
	// The older request wins, so that two nodes cannot each keep the half that the other needs.
	for _, l := range s.halves {
		if isLeft(l) && p.compareTurns(a.requestKey, requestOf(l.Spec.Holder)) < 0 {
			return source{addr: l.Addr(), steps: p.recall(l, false)}
		}
	}
	for _, kept := range s.setAside {
		if l := p.leases[kept]; l != nil && isLeft(l) {
			return source{addr: kept.Addr(), steps: p.recall(l, false)}
		}
		if !p.isPromised(s.r, kept.Addr()) {
			return source{addr: kept.Addr(), isFree: true}
		}
	}
	p.wonderWhoIsThere()
	if i := slices.IndexFunc(s.overdue, isLeft); i >= 0 {
		l := s.overdue[i]
		return source{addr: l.Addr(), answer: waiting(fmt.Sprintf("only spares are left, and node %s has not returned %s", l.Spec.Node, l.Addr()))}
	}
	return s.refuse()
}

// probeAdvice follows every message that names what has answered on the link.
const probeAdvice = "; if that answers for addresses which it does not have, set probe: false in the IPAMRange"

func (s *supply) refuse() source {
	var message strings.Builder
	fmt.Fprintf(&message, "%d used, %d cooling", s.used, s.cooling)
	if s.stranded > 0 {
		fmt.Fprintf(&message, ", %d stranded on nodes that are gone or out of touch", s.stranded)
	}
	if s.ofStoppedVMs > 0 {
		fmt.Fprintf(&message, ", %d kept for stopped virtual machines", s.ofStoppedVMs)
	}
	if len(s.occupied) > 0 {
		fmt.Fprintf(&message, ", %d occupied on the link (%s)%s", len(s.occupied), table.SomeOf(s.occupied), probeAdvice)
	}
	if s.cooling > 0 {
		return refusing(lease.Cooling, message.String()+"; one is free within "+s.r.Cooldown.String())
	}
	return refusing(lease.Full, message.String())
}
