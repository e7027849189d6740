package clusterplan

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// This file keeps what the nodes say in their IPAMRequests.

// list is the last that one boot has said. It outlasts the object, since the boot may still have what it listed.
type list struct {
	boot v1alpha1.Boot
	spec *v1alpha1.RequestSpec
	// These are of the boot's Node, and are set once that has gone.
	nodeUID      types.UID
	goesWithNode bool
}

// listing is one lease in a list.
type listing struct {
	list    *list
	network *v1alpha1.NetworkList
	*v1alpha1.ListedLease
}

func (l listing) key() v1alpha1.Key { return v1alpha1.Key{Range: l.network.Range, Address: l.Address} }

// isOf reports whether the listing is the node's own word of a holder.
func (l listing) isOf(key v1alpha1.Key, h v1alpha1.Holder) bool {
	return l.Request == h.Request && l.list.boot.Node == h.Node && l.network.Range == key.Range
}

// nodeReturn is a return, with the node that has made it.
type nodeReturn struct {
	node string
	*v1alpha1.Return
}

// holderOfList returns the boot of a list as the holder of a lease, with no network and no request.
func (v *View) holderOfList(l *list) v1alpha1.Holder {
	h := v1alpha1.Holder{Node: l.boot.Node, Identity: l.spec.Identity, NodeUID: l.nodeUID, GoesWithNode: l.goesWithNode}
	if node := v.nodes[h.Node]; h.NodeUID == "" {
		h.NodeUID, h.GoesWithNode = node.UID, node.GoesWithMachine
	}
	return h
}

// holderOf returns the holder that a listing's lease has, or should have.
func (v *View) holderOf(l listing) v1alpha1.Holder {
	h := v.holderOfList(l.list)
	h.Network, h.DataDir, h.Request = l.network.Name, l.network.DataDir, l.Request
	return h
}

// listingOf returns what a holder's node last said of the lease, or nil.
func (v *View) listingOf(key v1alpha1.Key, h v1alpha1.Holder) *v1alpha1.ListedLease {
	for _, l := range v.at(key.Addr()).listings {
		if l.isOf(key, h) {
			return l.ListedLease
		}
	}
	return nil
}

// PutRequest adds a node's request, or a new version of it.
func (v *View) PutRequest(r *v1alpha1.IPAMRequest) {
	if old := v.requests[r.Name]; old != nil && resource.IsOlder(r, old) {
		return
	}
	v.RemoveRequest(r)
	v.requests[r.Name] = r
	for i := range r.Spec.Open {
		v.open[requestKey{r.Name, r.Spec.Open[i].ID}] = &r.Spec.Open[i]
	}
	boot := v1alpha1.Boot{Node: r.Name, ID: r.Spec.Boot}
	updated := &list{boot: boot, spec: &r.Spec}
	if old := v.lists[boot]; old != nil {
		updated.nodeUID, updated.goesWithNode = old.nodeUID, old.goesWithNode
	}
	v.setList(updated)
	if v.hasAnswered(boot, v.everyone) {
		delete(v.late, r.Name)
	}
}

// RemoveRequest closes a node's requests. What it has listed and returned still counts.
func (v *View) RemoveRequest(r *v1alpha1.IPAMRequest) {
	if old := v.requests[r.Name]; old != nil {
		for _, ask := range old.Spec.Open {
			delete(v.open, requestKey{r.Name, ask.ID})
		}
		delete(v.requests, r.Name)
	}
}

// ReplaceRequests takes a whole list.
func (v *View) ReplaceRequests(all []*v1alpha1.IPAMRequest) {
	for _, old := range v.requests {
		v.RemoveRequest(old)
	}
	for _, r := range all {
		v.PutRequest(r)
	}
}

func (v *View) setList(l *list) {
	v.unsetList(l.boot)
	v.lists[l.boot] = l
	for _, name := range l.spec.EarlierNames {
		earlier := v1alpha1.Boot{Node: name, ID: l.boot.ID}
		v.renamed[earlier] = append(v.renamed[earlier], l.boot)
	}
	for i := range l.spec.Networks {
		network := &l.spec.Networks[i]
		for _, hop := range network.NextHops {
			v.nextHops[hop.Addr] = append(v.nextHops[hop.Addr], network.Range)
		}
		for j := range network.Leases {
			listed := listing{l, network, &network.Leases[j]}
			v.changePlace(listed.Address.Addr, func(p *place) { p.listings = append(p.listings, listed) })
		}
	}
	for i := range l.spec.Returns {
		r := &l.spec.Returns[i]
		v.returns[r.Key] = append(v.returns[r.Key], nodeReturn{l.boot.Node, r})
	}
}

func (v *View) unsetList(boot v1alpha1.Boot) {
	l := v.lists[boot]
	if l == nil {
		return
	}
	delete(v.lists, boot)
	for _, name := range l.spec.EarlierNames {
		unindex(v.renamed, v1alpha1.Boot{Node: name, ID: boot.ID}, boot)
	}
	for _, network := range l.spec.Networks {
		for _, hop := range network.NextHops {
			unindex(v.nextHops, hop.Addr, network.Range)
		}
		for _, listed := range network.Leases {
			v.changePlace(listed.Address.Addr, func(p *place) {
				p.listings = slices.DeleteFunc(p.listings, func(other listing) bool { return other.list == l })
			})
		}
	}
	for i := range l.spec.Returns {
		unindex(v.returns, l.spec.Returns[i].Key, nodeReturn{boot.Node, &l.spec.Returns[i]})
	}
}

// noteNodeOfLists remembers which Node a boot had when that is deleted or replaced, since a later Node of its name says nothing of it.
func (v *View) noteNodeOfLists(name string, old, next foreign.NodeFacts) {
	for boot, l := range v.lists {
		switch {
		case boot.Node != name:
		case next.Exists() && next.Boot == boot.ID: // the same boot has joined again
			l.nodeUID, l.goesWithNode = "", false
		case l.nodeUID == "":
			l.nodeUID, l.goesWithNode = old.UID, old.GoesWithMachine
		}
	}
}

// isCurrent reports whether a boot is the one that has last written its node's request.
func (v *View) isCurrent(boot v1alpha1.Boot) bool {
	request := v.requests[boot.Node]
	return request != nil && request.Spec.Boot == boot.ID
}

// hasEarlierLeaser reports whether a node's leaser is of a release that lists no leases, and answers no roll call.
func (v *View) hasEarlierLeaser(node string) bool {
	request := v.requests[node]
	return request != nil && !request.Spec.ListsLeases
}

// returnOf returns what a holder's own node has said to give the lease up, or nil.
func (v *View) returnOf(l *v1alpha1.IPAMLease, h v1alpha1.Holder) *v1alpha1.Return {
	for _, r := range v.returns[l.Key()] {
		// A leaser of release 1.1 names no request, and is never a lease's target.
		isOfHold := r.Request == h.Request || (r.Request == "" && !h.IsTarget)
		if r.UID == l.UID && r.node == h.Node && isOfHold {
			return r.Return
		}
	}
	return nil
}
