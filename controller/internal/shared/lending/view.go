package lending

import (
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file is what an allocator knows. All of it may be stale, and each kind of object by another amount.

// NodeFacts are those of one version of a Node.
type NodeFacts struct {
	UID types.UID
	// Boot is the last that its kubelet has reported.
	Boot string
	// IsSilent is whether its kubelet has stopped reporting, and IsReady whether it reports that all is well.
	IsSilent, IsReady bool
	// IsLeaving is whether it is cordoned, or an autoscaler has tainted it for removal.
	IsLeaving      bool
	IsOutOfService bool
	HasAgent       bool
}

// hearing is the last that an agent has said.
type hearing struct {
	boot string
	// claims are the leases that its node had then.
	claims []*IPAMLease
	// isCurrent is false if a later poll has failed.
	isCurrent bool
	// askedAt is when the last poll began.
	askedAt time.Time
}

// requestKey names a request. A node cannot answer for another by using its IDs.
type requestKey struct {
	node string
	id   lease.RequestID
}

func (l *IPAMLease) requestKey() requestKey { return requestKey{l.Spec.Node, l.Spec.Request} }

type followerKey struct {
	name     ident.RangeName
	follower ident.Follower
}

// SetKey names a range set.
type SetKey struct {
	Range ident.RangeName
	Index int
}

// View is an allocator's. Its unexported maps are indexes, which only its methods may change.
type View struct {
	Ranges   map[ident.RangeName]*Range
	Requests map[string]*IPAMRequest
	Nodes    map[string]NodeFacts
	// ListedAt is when the last of the objects were listed, or zero while a watch is broken. NodesAt is when Nodes was read.
	ListedAt, NodesAt time.Time
	// Pools are whereabouts', by NAMESPACE/NAME. PoolsErr is why they are not known.
	Pools    map[string]*Pool
	PoolsErr error
	// Cursors are where the search for a free address last ended. They are only hints.
	Cursors map[SetKey]netip.Addr

	leases    map[Key]*IPAMLease
	answering map[requestKey][]*IPAMLease
	sticky    map[Key]*IPAMStickyAddress
	followed  map[followerKey][]Key
	heard     map[string]*hearing
	claims    map[Key][]*IPAMLease
}

// NewView knows nothing.
func NewView() *View {
	return &View{
		Ranges: map[ident.RangeName]*Range{}, Requests: map[string]*IPAMRequest{}, Nodes: map[string]NodeFacts{},
		Pools: map[string]*Pool{}, Cursors: map[SetKey]netip.Addr{},
		leases: map[Key]*IPAMLease{}, answering: map[requestKey][]*IPAMLease{}, sticky: map[Key]*IPAMStickyAddress{},
		followed: map[followerKey][]Key{}, heard: map[string]*hearing{}, claims: map[Key][]*IPAMLease{},
	}
}

// unlist takes one occurrence of value out of an index.
func unlist[K, V comparable](index map[K][]V, key K, value V) {
	if at := slices.Index(index[key], value); at >= 0 {
		index[key] = slices.Delete(index[key], at, at+1)
	}
	if len(index[key]) == 0 {
		delete(index, key)
	}
}

// Leases is for reading only.
func (v *View) Leases() map[Key]*IPAMLease { return v.leases }

// PutLease adds a lease, or a new version of one.
func (v *View) PutLease(l *IPAMLease) {
	v.RemoveLease(l.Key())
	v.leases[l.Key()] = l
	v.answering[l.requestKey()] = append(v.answering[l.requestKey()], l)
	v.follow(l.Key(), l.Spec.Follower)
}

// RemoveLease is for one that was returned or fenced, or never made.
func (v *View) RemoveLease(key Key) {
	if l := v.leases[key]; l != nil {
		delete(v.leases, key)
		unlist(v.answering, l.requestKey(), l)
		unlist(v.followed, followerKey{key.Range, l.Spec.Follower}, key)
	}
}

// LoseLease is for one that has gone in any other way: by hand, or in a restore of etcd. Its node may
// still have the address, so that counts as the agent's last word until the agent is next heard.
func (v *View) LoseLease(key Key) {
	l := v.leases[key]
	v.RemoveLease(key)
	if l == nil || len(l.Spec.Adopted) > 0 || slices.ContainsFunc(v.claims[key], l.isSameLoan) {
		return
	}
	h := v.hearingOf(l.Spec.Node)
	h.claims = append(h.claims, l)
	v.claims[key] = append(v.claims[key], l)
}

// isSameLoan reports whether two leases of one address answer one request.
func (l *IPAMLease) isSameLoan(other *IPAMLease) bool { return l.requestKey() == other.requestKey() }

func (v *View) follow(key Key, follower ident.Follower) {
	if follower != "" {
		at := followerKey{key.Range, follower}
		v.followed[at] = append(v.followed[at], key)
	}
}

// Sticky is for reading only.
func (v *View) Sticky() map[Key]*IPAMStickyAddress { return v.sticky }

// PutSticky adds one, or a new version.
func (v *View) PutSticky(s *IPAMStickyAddress) {
	key := Key(s.Spec.Address)
	v.RemoveSticky(key)
	v.sticky[key] = s
	v.follow(key, s.Spec.Follower)
}

// RemoveSticky forgets whose address this was.
func (v *View) RemoveSticky(key Key) {
	if s := v.sticky[key]; s != nil {
		delete(v.sticky, key)
		unlist(v.followed, followerKey{key.Range, s.Spec.Follower}, key)
	}
}

func (v *View) hearingOf(node string) *hearing {
	if v.heard[node] == nil {
		v.heard[node] = new(hearing)
	}
	return v.heard[node]
}

// Hear replaces all that a node's agent has said before.
func (v *View) Hear(node string, report lease.Report, askedAt time.Time) {
	h := v.hearingOf(node)
	for _, claim := range h.claims {
		unlist(v.claims, claim.Key(), claim)
	}
	*h = hearing{boot: report.Boot, isCurrent: true, askedAt: askedAt}
	for _, held := range report.Held {
		key := Key{held.Range, held.Address}
		claim := v.leases[key] // most often it says the same, and is shared to save memory
		if claim == nil || claim.requestKey() != (requestKey{node, held.Request}) {
			claim = NewLease(LeaseSpec{
				Network: held.Network, Address: held.Address, Node: node, Identity: report.Identity, Request: held.Request,
			}, Used)
			if s := v.sticky[key]; held.Follows && s != nil {
				claim.Spec.Follower = s.Spec.Follower
			}
		}
		h.claims = append(h.claims, claim)
		v.claims[key] = append(v.claims[key], claim)
	}
}

// HearNoNews notes a poll that brought the same report again, or none. What the agent last said still counts.
func (v *View) HearNoNews(node string, hasAnswered bool, askedAt time.Time) {
	h := v.hearingOf(node)
	h.isCurrent, h.askedAt = hasAnswered, askedAt
}

// agentPatience is how long an allocator that has just listed the leases waits for the agent of a Ready node.
const agentPatience = 30 * time.Second

// AwaitsAgents reports whether the allocator must do nothing yet. Any list may be of a restored etcd
// that lacks some leases, and only the agents can say which.
func (v *View) AwaitsAgents(now time.Time) bool {
	if v.ListedAt.IsZero() || v.NodesAt.Before(v.ListedAt) {
		return true
	}
	if now.Sub(v.ListedAt) >= agentPatience {
		return false
	}
	for name := range v.Nodes {
		if v.WaitsFor(name, now) {
			return true
		}
	}
	return false
}

// WaitsFor reports whether this node's agent is one that the allocator awaits.
func (v *View) WaitsFor(name string, now time.Time) bool {
	node, h := v.Nodes[name], v.heard[name]
	wasAsked := h != nil && !h.askedAt.Before(v.ListedAt)
	if (!node.HasAgent && v.Requests[name] == nil) || (wasAsked && h.isCurrent) {
		return false
	}
	return now.Sub(v.ListedAt) < agentPatience && (node.IsReady || !wasAsked)
}

// Void drops what an agent has said of a lease that its node has since returned, or that was fenced.
func (v *View) Void(l *IPAMLease) {
	for _, claim := range slices.Clone(v.claims[l.Key()]) {
		if l.isSameLoan(claim) {
			unlist(v.claims, l.Key(), claim)
		}
	}
}

// ForgetNode frees the memory for a node of which nothing is left.
func (v *View) ForgetNode(node string) {
	isClaimed := func(l *IPAMLease) bool { return slices.Contains(v.claims[l.Key()], l) }
	if h := v.heard[node]; h != nil && !slices.ContainsFunc(h.claims, isClaimed) {
		delete(v.heard, node)
	}
}

// IsAnswering reports whether the agent of this boot has answered its last poll.
func (v *View) IsAnswering(node, boot string) bool {
	h := v.heard[node]
	return h != nil && h.isCurrent && h.boot == boot
}

// Fence is why a lease's boot is known to have ended.
type Fence string

// The fences. A node that boots again returns its earlier leases by itself.
const (
	NotFenced    Fence = ""
	ByAdmin      Fence = "kubectl ipam fence"
	OutOfService Fence = "the taint node.kubernetes.io/out-of-service"
	// NodeDeleted must be checked against the API server, since a view may not have a new Node yet.
	NodeDeleted Fence = "the deletion of its Node"
)

// fenceOf never goes by silence, NotReady or a deleted Pod. An agent that answers from the boot overrules any fence.
func (v *View) fenceOf(l *IPAMLease) Fence {
	node, r := v.Nodes[l.Spec.Node], v.Ranges[l.Spec.Range]
	switch {
	case v.IsAnswering(l.Spec.Node, l.Spec.Boot):
		return NotFenced
	case l.Spec.Fenced:
		return ByAdmin
	// The taint speaks of the boot that the same version of the Node names. So it stays true however stale that version is.
	case node.IsOutOfService && !node.IsReady && node.Boot == l.Spec.Boot:
		return OutOfService
	case r != nil && r.FenceDeletedNodes && HasOutlivedNode(l, node):
		return NodeDeleted
	}
	return NotFenced
}

// HasOutlivedNode reports whether the Node that l was made for is gone. node is the zero value if none has its name.
func HasOutlivedNode(l *IPAMLease, node NodeFacts) bool {
	return node.UID == "" || (l.Spec.NodeUID != "" && node.UID != l.Spec.NodeUID && node.Boot != l.Spec.Boot)
}

// isStranded reports whether nothing shows that l's node can return it.
func (v *View) isStranded(l *IPAMLease) bool {
	node, request := v.Nodes[l.Spec.Node], v.Requests[l.Spec.Node]
	return node.UID == "" || node.IsSilent || (request != nil && request.Spec.Boot != l.Spec.Boot)
}

// recallLasts is how long a node may take to return a spare, before another is recalled in its place.
const recallLasts = 2 * time.Second
