package lending

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file finds an address in a range set that has none free.

// supply is what such a range set could still give, the best first.
type supply struct {
	r *Range
	// coming will be free with no further step.
	coming []netip.Addr
	spares []*IPAMLease
	// halves have been granted to requests that still lack another range set's.
	halves []*IPAMLease
	// setAside are kept for pods that are not asking now.
	setAside []Key
	// overdue are spares whose nodes have not returned them.
	overdue []*IPAMLease
	// placeholders have been written for open requests whose leases were then not made.
	placeholders map[requestKey]netip.Addr

	used, cooling, stranded int
}

func (p *plan) supplyOf(r *Range, i int) *supply {
	at := SetKey{r.Name(), i}
	if s := p.supplies[at]; s != nil {
		return s
	}
	s := &supply{r: r, placeholders: map[requestKey]netip.Addr{}}
	p.supplies[at] = s
	asking := map[followerKey]bool{}
	for _, ask := range p.open {
		asking[followerKey{ask.Range, ask.Follower}] = ask.Follower != ""
	}
	// Nothing is free, so the range set is no larger than what the view has.
	for _, span := range r.Sets[i].UsableSpans() {
		for addr := span.First; addr.IsValid() && span.Contains(addr); addr = addr.Next() {
			key := Key{r.Name(), addr}
			if p.promised[key] || asking[followerKey{r.Name(), p.followerOf(r, key)}] {
				s.used++
			} else {
				s.sort(p, key)
			}
		}
	}
	isSilent := func(l *IPAMLease) int {
		if p.IsAnswering(l.Spec.Node, l.Spec.Boot) {
			return 0
		}
		return 1
	}
	slices.SortStableFunc(s.spares, func(a, b *IPAMLease) int { return cmp.Compare(isSilent(a), isSilent(b)) })
	slices.SortStableFunc(s.setAside, func(a, b Key) int { return p.keptUntil(r, a).Compare(p.keptUntil(r, b)) })
	return s
}

// sort puts an address where it belongs.
func (s *supply) sort(p *plan, key Key) {
	l := p.leases[key]
	if l == nil {
		s.sortUnleased(p, key)
		return
	}
	ask, isOpen := p.open[l.requestKey()]
	switch state := p.stateOf(l); {
	case p.isLeaving(l):
		s.coming = append(s.coming, key.Addr)
	case state == Stranded:
		s.stranded++
	case state == Cooling:
		s.cooling++
	case state == Used && !isOpen:
		s.used++
	case p.isOverdue(l):
		s.overdue = append(s.overdue, l)
	case l.isRecalled():
		s.coming = append(s.coming, key.Addr)
	case state == SetAside:
		s.setAside = append(s.setAside, key)
	case state == Spare:
		s.spares = append(s.spares, l)
	case !ask.Spare && len(p.setsLacking(s.r, l.requestKey())) > 0:
		s.halves = append(s.halves, l)
	default:
		s.used++
	}
}

func (s *supply) sortUnleased(p *plan, key Key) {
	owner, hasPlaceholder := p.placeholderOwner(s.r, key.Addr)
	_, isOpen := p.open[owner]
	switch {
	case len(p.claims[key]) > 0 || p.whereaboutsHolder(s.r, key.Addr) != "":
		s.used++
	case hasPlaceholder && isOpen:
		s.placeholders[owner] = key.Addr
		s.used++
	case hasPlaceholder:
		s.coming = append(s.coming, key.Addr)
	default:
		s.setAside = append(s.setAside, key)
	}
}

// next returns the best source that no earlier request has been promised.
func (s *supply) next(p *plan, key requestKey) source {
	name := s.r.Name()
	isPromised := func(addr netip.Addr) bool { return p.promised[Key{name, addr}] }
	isLeft := func(l *IPAMLease) bool { return !isPromised(l.Spec.Address) }
	if addr, found := s.placeholders[key]; found && !p.hasOthersPlaceholder(s.r, addr, key) {
		return source{addr: addr, isFree: true}
	}
	for len(s.coming) > 0 && isPromised(s.coming[0]) {
		s.coming = s.coming[1:]
	}
	if len(s.coming) > 0 {
		return source{addr: s.coming[0]}
	}
	if i := slices.IndexFunc(s.spares, isLeft); i >= 0 {
		s.spares = s.spares[i:]
		return source{addr: s.spares[0].Spec.Address, steps: p.recall(s.spares[0], false)}
	}
	// The older request wins, so that two nodes cannot each keep the half that the other needs.
	for _, l := range s.halves {
		if isLeft(l) && p.compareTurns(key, l.requestKey()) < 0 {
			return source{addr: l.Spec.Address, steps: p.recall(l, false)}
		}
	}
	for _, kept := range s.setAside {
		if l := p.leases[kept]; l != nil && isLeft(l) {
			return source{addr: kept.Addr, steps: p.recall(l, false)}
		}
		if !isPromised(kept.Addr) {
			return source{addr: kept.Addr, isFree: true}
		}
	}
	if i := slices.IndexFunc(s.overdue, isLeft); i >= 0 {
		l := s.overdue[i]
		message := fmt.Sprintf("only spares are left, and node %s has not returned %s", l.Spec.Node, l.Spec.Address)
		return source{addr: l.Spec.Address, answer: lease.Answer{Outcome: lease.Waiting, Message: message}}
	}
	return s.refuse()
}

func (s *supply) refuse() source {
	message := fmt.Sprintf("%d used, %d cooling", s.used, s.cooling)
	if s.stranded > 0 {
		message += fmt.Sprintf(", %d stranded on nodes that await a fence", s.stranded)
	}
	if s.cooling > 0 {
		return refusing(lease.Cooling, message+"; one is free within "+s.r.Cooldown.String())
	}
	return refusing(lease.Full, message)
}
