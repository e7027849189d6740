package lending

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Step is one write that an allocator should make. Each is safe by itself, whenever it is made and whichever others fail.
type Step interface {
	// Subject is the same for two steps that must not be under way at once.
	Subject() string
}

// Grant writes the placeholders, and only then creates the lease.
type Grant struct {
	Lease        *IPAMLease
	Placeholders []Placeholder
	// Set is the range set whose cursor moves to the address, if that was chosen in turn.
	Set *SetKey
}

// Delete removes a lease that its node has returned, or that is fenced.
type Delete struct {
	Lease *IPAMLease
	Fence Fence
	// Unless are pods that must first be seen not to have the address.
	Unless []PodRef
}

// Void drops an agent's claim that has no lease and is fenced. It writes nothing.
type Void struct {
	Claim *IPAMLease
	Fence Fence
}

// Unfence withdraws an admin's fence from a boot that is running. It would otherwise free the lease at the agent's next silence.
type Unfence struct{ Lease *IPAMLease }

// SetRecall asks a lease's node to return it.
type SetRecall struct {
	Lease  *IPAMLease
	Recall Recall
}

// SetState shows what a lease is doing.
type SetState struct {
	Lease *IPAMLease
	State State
}

// SetAnswers tells a node why its requests are not served.
type SetAnswers struct {
	Request *IPAMRequest
	Answers []Answer
}

// DropRequest removes the IPAMRequest of a node that has gone.
type DropRequest struct{ Request *IPAMRequest }

// Remember creates an IPAMStickyAddress, or replaces it if it has a version.
type Remember struct{ Sticky *IPAMStickyAddress }

// Forget removes one.
type Forget struct{ Sticky *IPAMStickyAddress }

// SetStatus writes a range's.
type SetStatus struct {
	Range  *IPAMRange
	Status RangeStatus
}

// SetFinalizers keeps a range from going, or lets it go.
type SetFinalizers struct {
	Range      *IPAMRange
	Finalizers []string
}

// MakePool creates one of whereabouts' pools before whereabouts does, so that it has the placeholders from the start.
type MakePool struct{ Pool *IPPool }

// Hold writes a placeholder for a lease that exists already.
type Hold struct{ Placeholder }

// Unhold removes a placeholder. The API server must first show that its request is closed, and then that it has no lease.
type Unhold struct{ Placeholder }

// Subject implements [Step], as do the methods below.
func (s Grant) Subject() string         { return "lease " + s.Lease.Name }
func (s Delete) Subject() string        { return "lease " + s.Lease.Name }
func (s Void) Subject() string          { return "claim " + s.Claim.Name }
func (s Unfence) Subject() string       { return "fence " + s.Lease.Name }
func (s SetRecall) Subject() string     { return "recall " + s.Lease.Name }
func (s SetState) Subject() string      { return "state " + s.Lease.Name }
func (s SetAnswers) Subject() string    { return "request " + s.Request.Name }
func (s DropRequest) Subject() string   { return "request " + s.Request.Name }
func (s Remember) Subject() string      { return "sticky " + s.Sticky.Name }
func (s Forget) Subject() string        { return "sticky " + s.Sticky.Name }
func (s SetStatus) Subject() string     { return "status " + s.Range.Name }
func (s SetFinalizers) Subject() string { return "finalizers " + s.Range.Name }
func (s MakePool) Subject() string      { return "pool " + s.Pool.Namespace + "/" + s.Pool.Name }

// Subject serves [Hold] and [Unhold].
func (p Placeholder) Subject() string { return "placeholder " + p.Pool.Key() + " " + p.Addr.String() }

// plan is one call of Serve or Tidy. It changes nothing in the view.
type plan struct {
	*View
	now   time.Time
	steps []Step

	// These are from the nodes' requests. Each node speaks only for its own leases.
	returned map[Key]bool
	idle     map[Key]State
	open     map[requestKey]Ask

	// promised are the addresses that this plan has found a use for.
	promised map[Key]bool
	cursors  map[SetKey]netip.Addr
	supplies map[SetKey]*supply
	pools    map[ident.RangeName][]*Pool
}

func (v *View) newPlan(now time.Time) *plan {
	p := &plan{
		View: v, now: now.UTC(), returned: map[Key]bool{}, open: map[requestKey]Ask{}, promised: map[Key]bool{},
		cursors: map[SetKey]netip.Addr{}, supplies: map[SetKey]*supply{}, pools: map[ident.RangeName][]*Pool{},
	}
	for node, request := range v.Requests {
		for _, r := range request.Spec.Returns {
			if l := v.leases[Key(r.Address)]; l != nil && l.UID == r.UID && l.Spec.Node == node {
				p.returned[l.Key()] = true
			}
		}
		for _, ask := range request.Spec.Open {
			p.open[requestKey{node, ask.ID}] = ask
		}
	}
	return p
}

func (p *plan) add(steps ...Step) { p.steps = append(p.steps, steps...) }

// stateOf goes by what the lease's node last said.
func (p *plan) stateOf(l *IPAMLease) State {
	if p.idle == nil { // most calls of Serve have no need of it
		p.idle = map[Key]State{}
		for node, request := range p.Requests {
			for _, idle := range request.Spec.Idle {
				if held := p.leases[Key(idle.Address)]; held != nil && held.Spec.Node == node {
					p.idle[held.Key()] = idle.State
				}
			}
		}
	}
	ask, isOpen := p.open[l.requestKey()]
	switch idle := p.idle[l.Key()]; {
	case p.isLeaving(l), isOpen && ask.Spare && !p.isStranded(l):
		return Spare
	case p.isStranded(l):
		return Stranded
	case idle != "" && !isOpen:
		return idle
	}
	return Used
}

// isLeaving reports whether l is about to be deleted.
func (p *plan) isLeaving(l *IPAMLease) bool {
	return len(l.Spec.Adopted) == 0 && (p.returned[l.Key()] || p.fenceOf(l) != NotFenced)
}

// recall returns the step that recalls l, unless that has been done.
func (p *plan) recall(l *IPAMLease, evenIfCooling bool) []Step {
	if l.isRecalled() && (l.Status.Recall.EvenIfCooling || !evenIfCooling) {
		return nil
	}
	return []Step{SetRecall{l, Recall{At: p.now, EvenIfCooling: evenIfCooling}}}
}

// isOverdue reports whether l's node has had time enough to return it.
func (p *plan) isOverdue(l *IPAMLease) bool {
	return l.isRecalled() && p.now.Sub(l.Status.Recall.At) > recallLasts
}

// remove deletes a lease. If it is the only sign of whose address that is, it first writes another.
func (p *plan) remove(l *IPAMLease, fence Fence) {
	if p.mustRemember(l) {
		p.remember(l.Key(), l.Spec.Follower, time.Time{})
		return
	}
	isFenced := func(pod PodRef) bool { return fence != NotFenced && pod.Node == l.Spec.Node }
	p.add(Delete{l, fence, slices.DeleteFunc(slices.Clone(l.Spec.Adopted), isFenced)})
}

func (p *plan) grant(node string, ask Ask, addr netip.Addr, set *SetKey) Grant {
	r := p.Ranges[ask.Range]
	spec := LeaseSpec{
		Network: ask.Network, Address: addr, Node: node, NodeUID: p.Nodes[node].UID,
		Identity: p.Requests[node].Spec.Identity, Request: ask.ID,
	}
	if r.Sticky > 0 && !slices.Contains(ask.Addresses, addr) {
		spec.Follower = ask.Follower
	}
	state := Used
	if ask.Spare {
		state = Spare
	}
	l := NewLease(spec, state)
	return Grant{l, p.missingPlaceholders(r, l), set}
}
