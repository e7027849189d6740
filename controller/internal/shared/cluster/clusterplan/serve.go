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
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Serve returns the steps that pods are waiting for. Unless a range is full, its cost does not grow with the leases.
func (v *View) Serve(now time.Time) []Step {
	if !v.isListed {
		return nil
	}
	p := v.newPlan(now)
	p.callEveryone()
	if v.awaitsNodes {
		p.explainWait()
		return p.steps
	}
	for key := range p.returns {
		// An adopted lease is returned for as long as its pod has the address on no interface, so Tidy sees to those.
		if l := p.leases[key]; l != nil && len(l.Spec.Adopted) == 0 {
			p.add(p.release(l, false)...)
		}
	}
	p.answer(p.serve)
	// A lease that a pod wants goes before its cooldown is over, so the same deletion may be here twice. The caller takes one.
	return p.steps
}

// explainWait names the nodes that hold everyone up. Most roll calls are over before that is worth a write.
func (p *plan) explainWait() {
	if len(p.open) > 0 && p.everyone.isOlderThan(recallLasts, p.now) {
		answer := waiting(p.describeWait())
		p.answer(func(requestKey) lease.Answer { return answer })
	}
}

func (p *plan) describeWait() string {
	return fmt.Sprintf("the monitor waits up to %s for the leaser of %s to say which addresses it has", longestWait, table.SomeOf(p.Unanswered()))
}

// answer goes through the requests that pods wait for, and tells their nodes what is new.
func (p *plan) answer(serve func(requestKey) lease.Answer) {
	answers := map[string][]v1alpha1.Answer{}
	for _, key := range p.podRequests() {
		answer, isFinal := p.finalAnswer(key)
		if !isFinal {
			answer = serve(key)
		}
		if answer.Outcome != "" {
			answers[key.node] = append(answers[key.node], v1alpha1.Answer{ID: key.id, Answer: answer})
		}
	}
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		// Answers to closed requests do no harm, so they stay until there is a new one.
		request := p.requests[node]
		if slices.ContainsFunc(answers[node], func(a v1alpha1.Answer) bool { return !slices.Contains(request.Status.Answers, a) }) {
			p.add(SetAnswers{request, answers[node]})
		}
	}
}

// finalAnswer returns the refusal that a request has had already. Its ADD is about to end.
func (p *plan) finalAnswer(key requestKey) (lease.Answer, bool) {
	for _, earlier := range p.requests[key.node].Status.Answers {
		if earlier.ID == key.id && earlier.IsFinal() {
			return earlier.Answer, true
		}
	}
	return lease.Answer{}, false
}

func (p *plan) podRequests() []requestKey   { return p.requestsInOrder(false) }
func (p *plan) spareRequests() []requestKey { return p.requestsInOrder(true) }

// requestsInOrder returns the open requests for spares, or the others, the oldest first. Every monitor has the same order.
func (p *plan) requestsInOrder(spare bool) (keys []requestKey) {
	for key, ask := range p.open {
		if ask.Spare == spare && p.canTakeAnswer(key) {
			keys = append(keys, key)
		}
	}
	slices.SortFunc(keys, p.compareTurns)
	return keys
}

// canTakeAnswer is false for an open request whose node is out of touch, or whose boot is said to have ended.
// A lease for that would only be stranded, or be freed and made again for good.
func (p *plan) canTakeAnswer(key requestKey) bool {
	boot := v1alpha1.Boot{Node: key.node, ID: p.requests[key.node].Spec.Boot}
	isReplaced := p.nodes[key.node].Exists() && p.isFencedByDeletion(p.open[key].Range, p.holderOfList(p.lists[boot]))
	return !p.late[key.node] && p.fences[boot] == nil && !isReplaced
}

func (p *plan) compareTurns(a, b requestKey) int {
	return cmp.Or(p.open[a].Since.Compare(p.open[b].Since.Time), cmp.Compare(a.node, b.node), cmp.Compare(a.id, b.id))
}

// asker is an open request, with what the view knows of its node and its pod.
type asker struct {
	requestKey
	*v1alpha1.Ask
	r     *ranges.Range
	share ranges.Share
	// guest has the owner, which for an ordinary pod is the one that the request names.
	guest
}

// askerOf returns why a request cannot be served yet, or at all, or else the zero Answer.
func (p *plan) askerOf(key requestKey) (asker, lease.Answer) {
	ask := p.open[key]
	a := asker{requestKey: key, Ask: ask, r: p.ranges[ask.Range]}
	if o := p.obstacleOf(ask.Range); o.message != "" {
		return a, lease.Answer{Outcome: o.outcome, Message: o.message}
	}
	node := p.nodes[key.node]
	if !node.Exists() {
		return a, waiting("the cluster has no Node named " + key.node)
	}
	if p.hasEarlierLeaser(key.node) && (a.r.HasZones() || a.r.SelectsNamespaces) {
		return a, waiting(fmt.Sprintf("the IPAMRange %s has a selector, and the leaser of node %s is of a release that knows none", ask.Range, key.node))
	}
	var why string
	if a.share, why = a.r.ShareOf(key.node, node); why != "" {
		return a, lease.Answer{Outcome: lease.Invalid, Message: why}
	}
	if a.r.Sticky > 0 && ask.Owner.Kind == lease.PodName {
		a.owner = ask.Owner
	}
	return a, lease.Answer{}
}

// source is where one address of a request can come from.
type source struct {
	addr netip.Addr
	// isFree is whether it can be granted now. Otherwise the request waits, after the steps.
	isFree bool
	steps  []Step
	// movesCursor is whether the range set's cursor moves to it.
	movesCursor bool
	// joins is the lease that a migration's target is added to.
	joins *v1alpha1.IPAMLease
	// answer is final if no address can come. It may also say what the request waits for.
	answer lease.Answer
}

func waiting(message string) lease.Answer {
	return lease.Answer{Outcome: lease.Waiting, Message: message}
}

func refusing(outcome lease.Outcome, message string) source {
	return source{answer: lease.Answer{Outcome: outcome, Message: message}}
}

// serve grants a request an address from every range set that it lacks, or from none.
// The lease itself tells the node of a grant, so it returns the zero Answer unless it refuses, or has a reason to wait.
func (p *plan) serve(key requestKey) lease.Answer {
	isSpoilt := func(l *v1alpha1.IPAMLease) bool {
		return (l.IsRecalled() && l.Spec.Request == key.id) || slices.Contains(p.promised[l.Addr()], l.Spec.Range)
	}
	if slices.ContainsFunc(p.leasesFor[key], isSpoilt) { // the node will ask again
		return lease.Answer{}
	}
	a, answer := p.askerOf(key)
	if answer.Outcome != "" {
		return answer
	}
	lacking := p.setsLacking(a)
	if len(lacking) > 0 && a.For.MayBeVM() {
		var isKnown bool
		if a.guest, answer, isKnown = p.guestOf(a); !isKnown {
			return answer
		}
	}
	sources := map[int]source{}
	for _, i := range lacking {
		sources[i] = p.sourceFor(a, i)
		if sources[i].answer.IsFinal() {
			p.add(sources[i].steps...)
			return sources[i].answer
		}
	}
	return p.draw(a, sources)
}

// setsLacking returns the range sets from which a request has no lease yet.
func (p *plan) setsLacking(a asker) (lacking []int) {
	for i := range a.share {
		if !slices.ContainsFunc(p.leasesFor[a.requestKey], func(l *v1alpha1.IPAMLease) bool { return a.share.SetOf(l.Addr()) == i }) {
			lacking = append(lacking, i)
		}
	}
	return lacking
}

// draw promises the request its addresses, so that no later one takes half of what it needs. It grants them once all are free.
func (p *plan) draw(a asker, sources map[int]source) (answer lease.Answer) {
	allFree := true
	for _, s := range sources {
		allFree = allFree && s.isFree
	}
	for _, i := range slices.Sorted(maps.Keys(sources)) {
		s := sources[i]
		p.promised[s.addr] = append(p.promised[s.addr], a.Range)
		p.add(s.steps...)
		answer = cmp.Or(answer, s.answer)
		var cursor *shareKey
		if s.movesCursor {
			cursor = new(a.shareKey(i))
			p.moved[*cursor] = s.addr
		}
		switch {
		case allFree && s.joins != nil:
			p.add(withHolder(s.joins, p.holderFor(a)))
		case allFree:
			p.add(p.grant(a, s.addr, cursor))
		}
	}
	return answer
}

func (a asker) shareKey(set int) shareKey { return shareKey{a.Range, set, a.share[set].Name} }

// sourceFor finds the address that a request gets from one range set: the one that it asks for, or else its owner's, or else the next.
func (p *plan) sourceFor(a asker, i int) source {
	owned := p.addressOf(a.r, a.share[i].Set, a.owner)
	for _, wanted := range a.Addresses {
		set := a.share.SetOf(wanted.Addr)
		if set < 0 {
			return refusing(lease.Invalid, fmt.Sprintf("requested IP address %s is not in the IPAMRange %s, as far as that is for node %s", wanted, a.Range, a.node))
		}
		if set == i {
			return p.requestedSource(a, wanted.Addr)
		}
	}
	if why := p.whyTargetCannotMove(a); why != "" {
		return refusing(lease.Invalid, why)
	}
	if owned.IsValid() {
		return p.ownedSource(a, owned)
	}
	if addr := p.nextFree(a, i); addr.IsValid() {
		return source{addr: addr, isFree: true, movesCursor: true}
	}
	return p.supplyOf(a, i).next(p, a)
}

func (p *plan) requestedSource(a asker, addr netip.Addr) source {
	if a.owner.Kind == lease.VM && p.ownerOf(a.r, v1alpha1.KeyOf(a.Range, addr)) == a.owner {
		return p.ownedSource(a, addr)
	}
	s, inUseBy := p.obtain(a, addr)
	if inUseBy != "" {
		return refusing(lease.InUse, fmt.Sprintf("requested IP address %s is in use %s", addr, inUseBy))
	}
	return s
}

// ownedSource waits for the address that is kept for the asker, however long that takes.
func (p *plan) ownedSource(a asker, addr netip.Addr) source {
	if s, isMigration := p.migrationSource(a, addr); isMigration {
		return s
	}
	s, inUseBy := p.obtain(a, addr)
	if inUseBy != "" {
		s.answer = waiting(p.describeOwnersWait(a, addr, inUseBy))
	}
	return s
}

// obtain gets one particular address for a request. If something else may have it, inUseBy says what.
func (p *plan) obtain(a asker, addr netip.Addr) (s source, inUseBy string) {
	const evenIfCooling = true
	s = source{addr: addr}
	if p.isPromised(a.r, addr) {
		return s, "by a pod that asked earlier"
	}
	if vm := p.vmOnLink(a.r, addr); vm.Kind == lease.VM && vm != a.owner {
		return s, "by the virtual machine " + vm.FullName()
	}
	u := p.useOf(a.r, addr)
	l := u.lease
	switch {
	case u.holder != "":
		return s, u.holder
	case l == nil:
		s.isFree = !p.hasOthersPlaceholder(a, addr)
		return s, ""
	case p.isLeaving(l), p.isOfRestartingPod(l):
		s.steps = p.release(l, evenIfCooling)
		return s, ""
	case u.state == v1alpha1.Occupied:
		return s, "by " + p.occupantOf(l) + " on the link" + probeAdvice
	}
	inUseBy = "on node " + l.Spec.Node
	other := p.open[requestOf(l.Spec.Holder)]
	if other != nil && !other.Spare && p.compareTurns(requestOf(l.Spec.Holder), a.requestKey) < 0 {
		return s, inUseBy
	}
	if s.steps = p.release(l, evenIfCooling); s.steps == nil {
		s.steps = p.recall(l, evenIfCooling)
	}
	if u.state == v1alpha1.Stranded || (u.state == v1alpha1.Used && other == nil) {
		return s, inUseBy
	}
	if p.isOverdue(l) {
		p.wonderWhoIsThere()
		s.answer = waiting(fmt.Sprintf("node %s has not returned %s", l.Spec.Node, addr))
	}
	return s, ""
}

// nextFree returns the zero Addr if the asker's part of a range set has no address that is free.
func (p *plan) nextFree(a asker, i int) netip.Addr {
	key := a.shareKey(i)
	if p.supplies[key] != nil { // an earlier search has found none
		return netip.Addr{}
	}
	addr, _ := a.share[i].Next(cmp.Or(p.moved[key], p.cursors[key]), func(addr netip.Addr) (netip.Addr, error) {
		if p.isFreeInTurn(a.r, addr) {
			return netip.Addr{}, nil
		}
		return addr, nil
	})
	return addr
}

func (p *plan) holderFor(a asker) v1alpha1.Holder {
	node := p.nodes[a.node]
	return v1alpha1.Holder{
		Node: a.node, NodeUID: node.UID, GoesWithNode: node.GoesWithMachine, Identity: p.requests[a.node].Spec.Identity,
		Network: a.Name, DataDir: a.DataDir, Request: a.ID, IsTarget: a.isTarget,
	}
}

func (p *plan) grant(a asker, addr netip.Addr, cursor *shareKey) Grant {
	spec := v1alpha1.LeaseSpec{Key: v1alpha1.KeyOf(a.Range, addr), Holder: p.holderFor(a), VMI: a.vmi}
	// A pod that asks for its address needs no name to find it again. A virtual machine's target does.
	if a.owner.Kind == lease.VM || !slices.Contains(a.Addresses, spec.Address) {
		spec.Owner = a.owner
	}
	if until := p.echoes[addr]; until.After(p.now) {
		spec.EchoUntil = v1alpha1.At(until)
	}
	l := v1alpha1.NewLease(spec, v1alpha1.LeaseStatus{State: v1alpha1.Spare})
	if !a.Spare {
		l.Status = v1alpha1.LeaseStatus{State: v1alpha1.Used, UsedBy: p.usedBy(l)}
	}
	return Grant{Lease: l, Placeholders: p.missingPlaceholders(a.r, l), cursor: cursor}
}

// obstacle is why a range makes no lease. outcome is what a pod is told, and reason is for the condition Ready.
type obstacle struct {
	outcome         lease.Outcome
	reason, message string
}

// obstacleOf returns the zero obstacle if new leases may be made from the range of this name.
func (p *plan) obstacleOf(name ident.RangeName) obstacle {
	r := p.ranges[name]
	if reason, why := ranges.WhyClosed(name, r); why != "" {
		return obstacle{lease.Invalid, reason, why}
	}
	if why := p.whyUnread(r); why != "" {
		return obstacle{lease.Waiting, v1alpha1.ReadingPods, why}
	}
	switch why, isLasting := p.beside(r).Obstacle(); {
	case isLasting:
		return obstacle{lease.Invalid, v1alpha1.AwaitingPools, why}
	case why != "":
		return obstacle{lease.Waiting, v1alpha1.AwaitingPools, why}
	}
	return obstacle{}
}
