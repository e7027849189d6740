package lending

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/lease"
)

// Serve returns the steps that pods are waiting for. Unless a range is full, its cost does not grow with the leases.
func (v *View) Serve(now time.Time) []Step {
	if v.AwaitsAgents(now) {
		return nil
	}
	p := v.newPlan(now)
	for _, key := range slices.SortedFunc(maps.Keys(p.returned), compareKeys) {
		p.remove(p.leases[key], NotFenced)
	}
	answers := map[string][]Answer{}
	for _, key := range p.inTurn(false) {
		if answer := p.serve(key); answer.Outcome != "" {
			answers[key.node] = append(answers[key.node], Answer{key.id, answer})
		}
	}
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		// Answers to closed requests do no harm, so they stay until there is a new one.
		request := p.Requests[node]
		if slices.ContainsFunc(answers[node], func(a Answer) bool { return !slices.Contains(request.Status.Answers, a) }) {
			p.add(SetAnswers{request, answers[node]})
		}
	}
	return p.steps
}

// inTurn returns the open requests for spares, or the others, the oldest first. Every allocator has the same order.
func (p *plan) inTurn(spare bool) (keys []requestKey) {
	for key, ask := range p.open {
		if ask.Spare == spare {
			keys = append(keys, key)
		}
	}
	slices.SortFunc(keys, p.compareTurns)
	return keys
}

func (p *plan) compareTurns(a, b requestKey) int {
	return cmp.Or(p.open[a].Since.Compare(p.open[b].Since), cmp.Compare(a.node, b.node), cmp.Compare(a.id, b.id))
}

// source is where one address of a request can come from.
type source struct {
	addr netip.Addr
	// isFree is whether it can be granted now. Otherwise the request waits, after the steps.
	isFree bool
	steps  []Step
	// inTurn is whether the range set's cursor moves to it.
	inTurn bool
	// answer is final if no address can come. It may also say what the request waits for.
	answer lease.Answer
}

func refusing(outcome lease.Outcome, message string) source {
	return source{answer: lease.Answer{Outcome: outcome, Message: message}}
}

func isFinal(a lease.Answer) bool { return a.Outcome != "" && a.Outcome != lease.Waiting }

// serve grants a request an address from every range set that it lacks, or from none.
func (p *plan) serve(key requestKey) (answer lease.Answer) {
	ask := p.open[key]
	for _, earlier := range p.Requests[key.node].Status.Answers {
		if earlier.ID == key.id && isFinal(earlier.Answer) {
			return earlier.Answer
		}
	}
	isSpoilt := func(l *IPAMLease) bool { return l.isRecalled() || p.promised[l.Key()] }
	if slices.ContainsFunc(p.answering[key], isSpoilt) { // the node will ask again
		return answer
	}
	r := p.Ranges[ask.Range]
	if why := p.whyNoLeases(ask.Range); why != "" {
		if WhyClosed(ask.Range, r) == "" && p.awaitsPools(r) {
			return lease.Answer{Outcome: lease.Waiting, Message: why}
		}
		return lease.Answer{Outcome: lease.Invalid, Message: why}
	}
	if _, isKnown := p.Nodes[key.node]; !isKnown {
		return lease.Answer{Outcome: lease.Waiting, Message: "the cluster has no Node named " + key.node}
	}
	if why := p.makePools(r); why != "" {
		return lease.Answer{Outcome: lease.Waiting, Message: why}
	}
	sources := map[int]source{}
	for _, i := range p.setsLacking(r, key) {
		sources[i] = p.sourceFor(r, i, key)
		if isFinal(sources[i].answer) {
			return sources[i].answer
		}
	}
	return p.draw(key, sources)
}

func (p *plan) setsLacking(r *Range, key requestKey) (lacking []int) {
	for i := range r.Sets {
		if !slices.ContainsFunc(p.answering[key], func(l *IPAMLease) bool { return r.SetOf(l.Spec.Address) == i }) {
			lacking = append(lacking, i)
		}
	}
	return lacking
}

// draw promises the request its addresses, so that no later one takes half of what it needs. It grants them once all are free.
func (p *plan) draw(key requestKey, sources map[int]source) (answer lease.Answer) {
	ask, allFree := p.open[key], true
	for _, s := range sources {
		allFree = allFree && s.isFree
	}
	for _, i := range slices.Sorted(maps.Keys(sources)) {
		s := sources[i]
		p.promised[Key{ask.Range, s.addr}] = true
		p.add(s.steps...)
		answer = cmp.Or(answer, s.answer)
		var set *SetKey
		if s.inTurn {
			set = &SetKey{ask.Range, i}
			p.cursors[*set] = s.addr
		}
		if allFree {
			p.add(p.grant(key.node, ask, s.addr, set))
		}
	}
	return answer
}

func (p *plan) sourceFor(r *Range, i int, key requestKey) source {
	ask := p.open[key]
	for _, addr := range ask.Addresses {
		if r.SetOf(addr) < 0 {
			return refusing(lease.Invalid, fmt.Sprintf("requested IP address %s is not in the IPAMRange %s", addr, r.Name()))
		}
		if r.SetOf(addr) == i {
			s, holder := p.obtain(r, addr, key)
			if holder != "" {
				return refusing(lease.InUse, fmt.Sprintf("requested IP address %s is in use %s", addr, holder))
			}
			return s
		}
	}
	if addr := p.addressOf(r, i, ask.Follower); addr.IsValid() {
		s, holder := p.obtain(r, addr, key)
		if holder != "" {
			s.answer = lease.Answer{Outcome: lease.Waiting, Message: p.describeWait(Key{r.Name(), addr}, holder)}
		}
		return s
	}
	if addr := p.nextFree(r, i); addr.IsValid() {
		return source{addr: addr, isFree: true, inTurn: true}
	}
	return p.supplyOf(r, i).next(p, key)
}

// obtain gets one particular address for a request. If a pod may have it, holder says where.
func (p *plan) obtain(r *Range, addr netip.Addr, key requestKey) (s source, holder string) {
	at, s := Key{r.Name(), addr}, source{addr: addr}
	if p.promised[at] {
		return s, "by a pod that asked earlier"
	}
	if pod := p.whereaboutsHolder(r, addr); pod != "" {
		return s, fmt.Sprintf("by %.300q, which has it from whereabouts", pod)
	}
	l := p.leases[at]
	if l == nil && len(p.claims[at]) > 0 {
		return s, "on node " + p.claims[at][0].Spec.Node
	}
	if l == nil {
		s.isFree = !p.hasOthersPlaceholder(r, addr, key)
		return s, ""
	}
	if p.isLeaving(l) {
		return s, ""
	}
	holder = "on node " + l.Spec.Node
	if other, isOpen := p.open[l.requestKey()]; isOpen && !other.Spare && p.compareTurns(l.requestKey(), key) < 0 {
		return s, holder
	}
	s.steps = p.recall(l, true)
	state := p.stateOf(l)
	if _, isOpen := p.open[l.requestKey()]; state == Stranded || (state == Used && !isOpen) {
		return s, holder
	}
	if p.isOverdue(l) {
		s.answer = lease.Answer{Outcome: lease.Waiting, Message: fmt.Sprintf("node %s has not returned %s", l.Spec.Node, addr)}
	}
	return s, ""
}

// nextFree returns the zero Addr if the range set has no address that nobody has or is promised.
func (p *plan) nextFree(r *Range, i int) netip.Addr {
	set := SetKey{r.Name(), i}
	if p.supplies[set] != nil { // an earlier search has found none
		return netip.Addr{}
	}
	addr, _ := r.Sets[i].Next(cmp.Or(p.cursors[set], p.Cursors[set]), func(addr netip.Addr) (netip.Addr, error) {
		if key := (Key{r.Name(), addr}); p.isTaken(r, key) || p.promised[key] || p.isSetAside(r, key) {
			return addr, nil
		}
		return netip.Addr{}, nil
	})
	return addr
}

// isTaken reports whether a lease, an agent or one of whereabouts' pools has the address.
func (p *plan) isTaken(r *Range, key Key) bool {
	return p.leases[key] != nil || len(p.claims[key]) > 0 || p.isInAPool(r, key.Addr)
}
