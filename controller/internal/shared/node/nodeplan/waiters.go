package nodeplan

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file turns each waiting ADD into a request, and the leases that answer a request into the ADD's reply.

// takeLeases closes each request that is answered in full, or that nobody needs, and leaves the others open.
// The node takes a lease only here, so a stale watch or a restored etcd cannot revive one.
func (p *planner) takeLeases() {
	leasesFor := map[lease.RequestID][]Taking{}
	for _, l := range p.leases {
		for _, h := range l.Holders() {
			if h.Node == p.Name && h.Boot == p.Boot {
				leasesFor[h.Request] = append(leasesFor[h.Request], Taking{Lease: l, Holder: h})
			}
		}
	}
	// A recalled answer goes back, since an older request needs it. A new request then takes this one's place.
	isSpoilt := func(t Taking) bool { return (t.Lease.IsRecalled() && !t.Holder.IsTarget) || p.holds(t.Lease.Key()) }
	for _, o := range p.WasOpen {
		answers, share := leasesFor[o.ID], p.shares[o.Range]
		isNeeded := p.isWaiting(o.Waiter) || (o.Spare && !p.Facts.IsLeaving)
		if !isNeeded || p.IsStopping || share == nil || slices.ContainsFunc(answers, isSpoilt) {
			continue
		}
		whole := oneFromEachSet(share, answers)
		if whole == nil {
			p.Open = append(p.Open, o)
		}
		for _, t := range whole {
			t.Waiter = o.Waiter
			p.Take = append(p.Take, t)
		}
	}
}

// oneFromEachSet returns nil if a range set has none. Two monitors may both have answered, and the rest go back.
func oneFromEachSet(share ranges.Share, answers []Taking) []Taking {
	whole := make([]Taking, len(share))
	for _, t := range answers {
		if i := share.SetOf(t.Lease.Addr()); i >= 0 && whole[i].Lease == nil {
			whole[i] = t
		}
	}
	if slices.ContainsFunc(whole, func(t Taking) bool { return t.Lease == nil }) {
		return nil
	}
	return whole
}

// serveWaiters opens a request for each ADD that has none, and tells the ADDs what has come of theirs.
func (p *planner) serveWaiters() {
	// An ADD whose lease was found occupied is told Granted too. It finds that it cannot use that, and asks again.
	hasLeases, hasUnconfirmed := map[WaiterID]bool{}, map[WaiterID]bool{}
	for _, h := range p.held {
		hasLeases[h.Waiter] = true
		hasUnconfirmed[h.Waiter] = hasUnconfirmed[h.Waiter] || h.Readiness == Unconfirmed
	}
	for _, t := range p.Take {
		hasUnconfirmed[t.Waiter] = true
	}
	for _, w := range slices.Sorted(maps.Keys(p.Waiters)) {
		need := p.Waiters[w]
		at := slices.IndexFunc(p.Open, func(o Open) bool { return o.Waiter == w })
		switch {
		case hasLeases[w] && !hasUnconfirmed[w]:
			p.Replies[w] = lease.Answer{Outcome: lease.Granted}
		case hasUnconfirmed[w] || !p.InTouch || p.IsStopping:
			// There is no reply yet. Its leases await their confirmation, or no request can be sent.
		case p.shares[need.Range] == nil:
			p.Replies[w] = lease.Answer{Outcome: lease.Invalid, Message: p.WhyNoShare(need.Range)}
		case at < 0:
			p.open(w, need)
		default:
			p.passAnswerOn(p.Open[at])
		}
	}
}

// WhyNoShare says why this node gives no address of a range, or returns "".
func (n Node) WhyNoShare(name ident.RangeName) string {
	if _, why := ranges.WhyClosed(name, n.Ranges[name]); why != "" {
		return why
	}
	_, why := n.Ranges[name].ShareOf(n.Name, n.Facts)
	return why
}

func (p *planner) open(w WaiterID, need lease.Need) {
	ask := v1alpha1.Ask{
		ID: p.NewID(), Network: need.Network, Addresses: addressesOf(need.Addresses), Owner: need.Owner, For: need.For, Since: v1alpha1.At(p.Now),
	}
	if earlier := slices.IndexFunc(p.WasOpen, func(o Open) bool { return o.Waiter == w }); earlier >= 0 {
		ask.Since = p.WasOpen[earlier].Since // the ADD keeps its place in the queue
	}
	p.Open = append(p.Open, Open{ask, w})
}

func (p *planner) passAnswerOn(o Open) {
	for _, answer := range p.Written.Status.Answers {
		if answer.ID == o.ID {
			p.Replies[o.Waiter] = answer.Answer
		}
	}
}

func addressesOf(addrs []netip.Addr) (all []v1alpha1.Address) {
	for _, addr := range addrs {
		all = append(all, v1alpha1.Address{Addr: addr})
	}
	return all
}
