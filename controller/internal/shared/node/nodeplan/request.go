package nodeplan

import (
	"maps"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file works out what the node's IPAMRequest should say, which is all that the cluster ever hears from it.

func (p *planner) buildRequest() {
	p.Request = v1alpha1.RequestSpec{
		Identity: p.Identity, EarlierNames: p.EarlierNames, ListsLeases: true,
		RollCalls: p.answeredCalls(), Networks: p.list(), Returns: p.returns(),
	}
	for _, o := range p.Open {
		p.Request.Open = append(p.Request.Open, o.Ask)
	}
	for _, name := range slices.Sorted(maps.Keys(p.shares)) {
		if p.shares[name] != nil {
			p.Request.Ranges = append(p.Request.Ranges, name)
		}
	}
}

// answeredCalls keeps the names that are written while no call is new, so that the deletion of a call makes no node write.
func (p *planner) answeredCalls() []string {
	written := p.Written.Spec.RollCalls
	if slices.ContainsFunc(p.RollCalls, func(name string) bool { return !slices.Contains(written, name) }) || p.Written.Spec.Boot != p.Boot {
		return p.RollCalls
	}
	return written
}

// list has every lease that the node holds, the unconfirmed ones too.
func (p *planner) list() (networks []v1alpha1.NetworkList) {
	byNetwork := map[lease.Network][]v1alpha1.ListedLease{}
	for _, need := range p.Waiters { // the monitor must know the routers before it answers
		byNetwork[need.Network] = nil
	}
	for _, h := range p.held {
		listed := v1alpha1.ListedLease{Address: h.Address, Request: h.Request, State: p.stateOf(h), Owner: h.Owner, VMI: h.VMI, Occupant: h.Occupant}
		listed.Unconfirmed = h.Readiness == Unconfirmed && h.Owner.Kind != lease.Nobody
		if listed.State == v1alpha1.Used {
			listed.Pod, listed.OldMask = p.podOf(h), p.oldMaskOf(h)
		}
		byNetwork[h.Network] = append(byNetwork[h.Network], listed)
	}
	for _, network := range slices.SortedFunc(maps.Keys(byNetwork), compareNetworks) {
		networks = append(networks, v1alpha1.NetworkList{
			Network: network, NextHops: addressesOf(p.Wirings[network].NextHops), Unprobed: p.Unprobed[network], Leases: byNetwork[network],
		})
	}
	return networks
}

func (p *planner) stateOf(h Held) v1alpha1.State {
	switch trace := p.Traces[h.Key]; {
	case h.Readiness == Occupied || h.Readiness == Vacated:
		return v1alpha1.Occupied
	case !p.isFree(h):
		return v1alpha1.Used
	case trace == Cooling:
		return v1alpha1.Cooling
	case h.Owner.Kind != lease.Nobody:
		return v1alpha1.SetAside
	default:
		return v1alpha1.Spare
	}
}

// oldMaskOf returns 0 unless h's pod has another mask than a new pod would get. It then cannot reach all of those.
func (p *planner) oldMaskOf(h Held) int {
	for _, zone := range p.shares[h.Range] {
		if r, found := zone.RangeOf(h.Addr()); found && r.Subnet.Bits() != h.Mask && !p.isWaiting(h.Waiter) {
			return h.Mask
		}
	}
	return 0
}

// podOf returns the pod that has h's address, or is about to. The list is written often, so it has only what the monitor needs.
func (p *planner) podOf(h Held) lease.Pod {
	pod := h.Pod
	if need, isWaiting := p.Waiters[h.Waiter]; isWaiting {
		pod = need.For
	}
	if !pod.MayBeVM() {
		pod.UID, pod.Interface = "", ""
	}
	return pod
}

// returns lists the leases that the cluster has for this node, and that the monitor may now take back.
func (p *planner) returns() (all []v1alpha1.Return) {
	written := map[v1alpha1.Key][]v1alpha1.Return{}
	for _, r := range p.Written.Spec.Returns {
		written[r.Key] = append(written[r.Key], r)
	}
	for _, l := range p.leases {
		for _, h := range l.Holders() {
			if h.Node != p.Name {
				continue
			}
			// A return stands until the monitor has seen it, even if another boot has made it. The node may have been replaced meanwhile.
			at := slices.IndexFunc(written[l.Key()], func(r v1alpha1.Return) bool { return r.UID == l.UID && r.Request == h.Request })
			if at >= 0 && len(l.Spec.Adopted) == 0 {
				all = append(all, written[l.Key()][at])
			} else if p.mayReturn(l, h) {
				all = append(all, p.returnOf(l, h))
			}
		}
	}
	return all
}

// mayReturn requires that the lease's request is closed, so that the node can never take it, that the node has
// no file of that lease, and that nothing on the node has the address or waits for it.
func (p *planner) mayReturn(l *v1alpha1.IPAMLease, h v1alpha1.Holder) bool {
	isOpen := slices.ContainsFunc(p.Open, func(o Open) bool { return o.ID == h.Request })
	held, isHeld := p.Held[l.Key()]
	if isOpen || !p.CanSpeakFor(l, h) || (isHeld && held.Request == h.Request) {
		return false
	}
	isAwaited := isHeld && p.isWaiting(held.Waiter)
	return p.Traces[l.Key()].IsFree() && !isAwaited
}

// CanSpeakFor reports whether what this node shows of an address says anything of a lease's holder. Another
// machine may have this node's name and still be running, so it speaks only for its own boot. An adopted
// lease may name none, if the pod's Node did not.
func (n Node) CanSpeakFor(l *v1alpha1.IPAMLease, h v1alpha1.Holder) bool {
	return h.Node == n.Name && (h.Boot == n.Boot || (h.Boot == "" && len(l.Spec.Adopted) > 0))
}

func (p *planner) returnOf(l *v1alpha1.IPAMLease, h v1alpha1.Holder) v1alpha1.Return {
	r := v1alpha1.Return{Key: l.Key(), UID: l.UID, Request: h.Request, WasUsed: true}
	if len(l.Spec.Adopted) > 0 { // this return is worked out afresh at each step, so it has nothing that would differ
		return r
	}
	_, wasReleased := p.Released[l.Key()]
	r.WasUsed = wasReleased || p.Traces[l.Key()] == Cooling
	if p.Traces[l.Key()] == Cooling {
		r.CooledAt = v1alpha1.At(p.CooledAt[l.Key()])
	}
	return r
}
