// Package clusterplan decides who gets which address of a shared range. A [View] is what one monitor knows.
// [View.Serve] and [View.Tidy] return the [Step] values to take, each of which is one small write.
// Package allocator feeds the view from its watches, and takes the steps. docs/architecture.md has the rules that keep an address on one pod.
package clusterplan

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/definitions"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// View is what one monitor knows. All of it may be stale, and each kind of object by another amount.
// A write's own result goes in before the watch brings it, so each Put passes over a version that is older than the one it has.
//
// Its methods must not be called at the same time.
type View struct {
	// WantsLeaser reports whether the chart puts a leaser on a node.
	WantsLeaser func(name string, node foreign.NodeFacts) bool
	// NewName returns one that no roll call has ever had.
	NewName func() string

	ranges      map[ident.RangeName]*ranges.Range
	nodes       map[string]foreign.NodeFacts
	definitions map[string]definitions.Summary
	whereabouts pools.Cluster

	leases map[v1alpha1.Key]*v1alpha1.IPAMLease
	sticky map[v1alpha1.Key]*v1alpha1.IPAMStickyAddress
	// missing are leases that should exist and may not. One that has a UID was lost, and the others stand for what Pods show.
	missing map[v1alpha1.Key][]*missingLease
	// deleted has when this monitor deleted each lease, or the zero time while it is at it.
	deleted map[types.UID]time.Time

	// requests are by node. lists has the last that each boot has written, which another boot may have replaced since.
	requests map[string]*v1alpha1.IPAMRequest
	lists    map[v1alpha1.Boot]*list
	fences   map[v1alpha1.Boot]*v1alpha1.IPAMFence

	roll
	readings
	vms
	// echoes has until when the link is not asked about an address.
	echoes map[netip.Addr]time.Time
	// users are the nodes that have had addresses of each range.
	users map[user]bool
	// cursors are where each search for a free address last ended. They are only hints.
	cursors map[shareKey]netip.Addr

	indexes
}

// indexes are worked out from the rest, so that serving a request does not cost more with more leases.
type indexes struct {
	places map[netip.Addr]*place
	// leasesFor has the leases that were made for each request, and owned the addresses of each owner.
	leasesFor map[requestKey][]*v1alpha1.IPAMLease
	owned     map[lease.Owner][]v1alpha1.Key
	// open and returns are from the nodes' requests.
	open    map[requestKey]*v1alpha1.Ask
	returns map[v1alpha1.Key][]nodeReturn
	// renamed has what each boot calls itself now, if it has said that it has another name.
	renamed map[v1alpha1.Boot][]v1alpha1.Boot
	// nodeAddresses and nextHops count who names each.
	nodeAddresses map[netip.Addr][]string
	nextHops      map[netip.Addr][]ident.RangeName
	// neighbours has, for each range, the others on its link whose subnets overlap its own. It is nil when out of date.
	neighbours map[ident.RangeName][]*ranges.Range
}

// place is all that names one address, in any range.
type place struct {
	leases   []*v1alpha1.IPAMLease
	listings []listing
	// others are the keys under which the address is sticky or missing.
	others []v1alpha1.Key
}

// requestKey names a request. A node cannot answer for another by using its IDs.
type requestKey struct {
	node string
	id   lease.RequestID
}

func requestOf(h v1alpha1.Holder) requestKey { return requestKey{h.Node, h.Request} }

type user struct {
	name ident.RangeName
	node string
}

type ownerKey struct {
	name  ident.RangeName
	owner lease.Owner
}

// shareKey names the part of a range set that some nodes draw on.
type shareKey struct {
	name  ident.RangeName
	set   int
	zones string
}

// NewView returns an empty view. Serve grants nothing from it until [View.Listed] has been called, and the nodes have answered.
func NewView(newName func() string) *View {
	return &View{
		NewName: newName, WantsLeaser: func(string, foreign.NodeFacts) bool { return true },
		ranges: map[ident.RangeName]*ranges.Range{}, nodes: map[string]foreign.NodeFacts{}, definitions: map[string]definitions.Summary{},
		whereabouts: pools.Cluster{Pools: map[string]*pools.Pool{}, Networks: map[string]whereabouts.Config{}},
		leases:      map[v1alpha1.Key]*v1alpha1.IPAMLease{}, sticky: map[v1alpha1.Key]*v1alpha1.IPAMStickyAddress{},
		missing: map[v1alpha1.Key][]*missingLease{}, deleted: map[types.UID]time.Time{},
		requests: map[string]*v1alpha1.IPAMRequest{}, lists: map[v1alpha1.Boot]*list{}, fences: map[v1alpha1.Boot]*v1alpha1.IPAMFence{},
		roll: newRoll(), readings: newReadings(), vms: newVMs(), echoes: map[netip.Addr]time.Time{}, cursors: map[shareKey]netip.Addr{},
		users: map[user]bool{},
		indexes: indexes{
			places: map[netip.Addr]*place{}, leasesFor: map[requestKey][]*v1alpha1.IPAMLease{}, owned: map[lease.Owner][]v1alpha1.Key{},
			open: map[requestKey]*v1alpha1.Ask{}, returns: map[v1alpha1.Key][]nodeReturn{},
			renamed:       map[v1alpha1.Boot][]v1alpha1.Boot{},
			nodeAddresses: map[netip.Addr][]string{}, nextHops: map[netip.Addr][]ident.RangeName{},
		},
	}
}

// without takes one occurrence of value out of a list.
func without[V comparable](all []V, value V) []V {
	if at := slices.Index(all, value); at >= 0 {
		return slices.Delete(all, at, at+1)
	}
	return all
}

// unindex takes one occurrence of value out of an index.
func unindex[K, V comparable](index map[K][]V, key K, value V) {
	if index[key] = without(index[key], value); len(index[key]) == 0 {
		delete(index, key)
	}
}

// at returns what names an address. The caller must not change it.
func (v *View) at(addr netip.Addr) place {
	if p := v.places[addr]; p != nil {
		return *p
	}
	return place{}
}

func (v *View) changePlace(addr netip.Addr, change func(*place)) {
	if v.places[addr] == nil {
		v.places[addr] = new(place)
	}
	p := v.places[addr]
	if change(p); len(p.leases)+len(p.listings)+len(p.others) == 0 {
		delete(v.places, addr)
	}
}

// PutRange adds a range, or a new version of one.
func (v *View) PutRange(object *v1alpha1.IPAMRange) {
	name := ident.RangeName(object.Name)
	old := v.ranges[name]
	if old != nil && resource.IsOlder(object, old.Object) {
		return
	}
	if old == nil {
		v.recallEchoes(object.Status.Echoes)
	}
	if !old.HasSpecOf(object) {
		v.neighbours = nil
	}
	v.ranges[name] = old.Updated(object)
}

// RemoveRange leaves the range's leases, which go when their nodes return them.
func (v *View) RemoveRange(object *v1alpha1.IPAMRange) {
	delete(v.ranges, ident.RangeName(object.Name))
	v.neighbours = nil
}

// ReplaceRanges takes a whole list. So do the other methods of such a name. After a restore of etcd a list may be older than the view.
func (v *View) ReplaceRanges(all []*v1alpha1.IPAMRange) {
	clear(v.ranges)
	v.neighbours = nil
	for _, object := range all {
		v.PutRange(object)
	}
}

// Ranges returns their objects.
func (v *View) Ranges() (all []*v1alpha1.IPAMRange) {
	for _, r := range v.ranges {
		all = append(all, r.Object)
	}
	return all
}

// neighboursOf returns the names of the other ranges that could have one of r's addresses, or have it as their gateway.
func (v *View) neighboursOf(name ident.RangeName) []*ranges.Range {
	if v.neighbours == nil {
		v.neighbours = map[ident.RangeName][]*ranges.Range{}
		names := slices.Sorted(maps.Keys(v.ranges))
		subnets := make([]iprange.Spans, len(names))
		for i, name := range names {
			subnets[i] = v.ranges[name].Sets.Subnets()
		}
		for i, a := range names {
			overlaps := func(span iprange.Span) bool { _, found := subnets[i].Overlapping(span); return found }
			for j, b := range names {
				if i != j && ranges.OnOneLink(v.ranges[a], v.ranges[b]) && slices.ContainsFunc(subnets[j], overlaps) {
					v.neighbours[a] = append(v.neighbours[a], v.ranges[b])
				}
			}
		}
	}
	return v.neighbours[name]
}

// PutNode takes the facts of one version of a Node, or the zero value for one that has been deleted. It reports whether they are news.
func (v *View) PutNode(name string, facts foreign.NodeFacts) bool {
	old := v.nodes[name]
	if reflect.DeepEqual(old, facts) {
		return false
	}
	if old.UID != facts.UID {
		v.noteNodeOfLists(name, old, facts)
	}
	for _, addr := range old.Addresses {
		unindex(v.nodeAddresses, addr, name)
	}
	for _, addr := range facts.Addresses {
		v.nodeAddresses[addr] = append(v.nodeAddresses[addr], name)
	}
	v.nodes[name] = facts
	if !facts.Exists() {
		delete(v.nodes, name)
	}
	return true
}

// ReplaceNodes takes a whole list, by name.
func (v *View) ReplaceNodes(all map[string]foreign.NodeFacts) {
	for name := range v.nodes {
		v.PutNode(name, all[name])
	}
	for name, facts := range all {
		v.PutNode(name, facts)
	}
}

// PutDefinition adds a NetworkAttachmentDefinition, or a new version of one.
func (v *View) PutDefinition(d *foreign.Definition) {
	s := definitions.Summarise(d)
	// Its earlier IPAM may have started pods since the last reading, so the range makes no lease until the next.
	if old, isKnown := v.definitions[d.FullName()]; s.Range != old.Range {
		delete(v.read, s.Range)
		if isKnown { // to a monitor that starts, every definition is new
			delete(v.vouched, s.Range)
		}
	}
	v.RemoveDefinition(d)
	v.definitions[d.FullName()] = s
	for _, hop := range s.NextHops {
		if s.Range != "" {
			v.nextHops[hop] = append(v.nextHops[hop], s.Range)
		}
	}
	if len(s.Whereabouts.Ranges) > 0 {
		v.whereabouts.Networks[d.FullName()] = s.Whereabouts
	}
}

// RemoveDefinition forgets one.
func (v *View) RemoveDefinition(d *foreign.Definition) { v.removeDefinition(d.FullName()) }

func (v *View) removeDefinition(name string) {
	for _, hop := range v.definitions[name].NextHops {
		unindex(v.nextHops, hop, v.definitions[name].Range)
	}
	delete(v.definitions, name)
	delete(v.whereabouts.Networks, name)
}

// ReplaceDefinitions takes a whole list.
func (v *View) ReplaceDefinitions(all []*foreign.Definition) {
	isListed := map[string]bool{}
	for _, d := range all {
		isListed[d.FullName()] = true
		v.PutDefinition(d)
	}
	for name := range v.definitions {
		if !isListed[name] {
			v.removeDefinition(name)
		}
	}
}

// Advance makes the changes that time and the last news call for. Call it before Serve or Tidy. It reports whether Tidy has more to do.
func (v *View) Advance(now time.Time) (hasChanged bool) {
	// A deleted lease is remembered for longer than any event that was on its way at the time.
	const deletionsKeptFor = 30 * time.Second
	maps.DeleteFunc(v.deleted, func(_ types.UID, at time.Time) bool { return !at.IsZero() && now.Sub(at) > deletionsKeptFor })
	hasChanged = v.advanceRoll(now)
	v.vouchForServedRanges()
	return hasChanged
}
