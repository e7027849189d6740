// Package lending decides who has which address of a shared range. It has the API's objects and two pure functions
// over them: [Node.Next] is a leaser's step, and [View.Serve] and [View.Tidy] are the allocator's. Packages leaser
// and lender gather the facts and take the steps. docs/architecture.md has the rules that keep an address on one node.
package lending

import (
	"encoding/json"
	"net/netip"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// API is a cluster's objects. deploy/chart/templates/shared-crds.yaml has the schemas of ours.
type API struct {
	Ranges   resource.Collection[*IPAMRange]
	Leases   resource.Collection[*IPAMLease]
	Requests resource.Collection[*IPAMRequest]
	Sticky   resource.Collection[*IPAMStickyAddress]
	Pools    resource.Collection[*IPPool]
	Pods     resource.Collection[*Pod]
	Nodes    resource.Collection[*NodeObject]
}

// NewAPI takes the client of any group.
func NewAPI(client rest.Interface) API {
	const ours = "ipam-local.dev/v1alpha1"
	return API{
		Ranges:   collection[*IPAMRange](client, ours, "IPAMRange", "ipamranges"),
		Leases:   collection[*IPAMLease](client, ours, "IPAMLease", "ipamleases"),
		Requests: collection[*IPAMRequest](client, ours, "IPAMRequest", "ipamrequests"),
		Sticky:   collection[*IPAMStickyAddress](client, ours, "IPAMStickyAddress", "ipamstickyaddresses"),
		Pools:    collection[*IPPool](client, "whereabouts.cni.cncf.io/v1alpha1", "IPPool", "ippools"),
		Pods:     collection[*Pod](client, "v1", "Pod", "pods"),
		Nodes:    collection[*NodeObject](client, "v1", "Node", "nodes"),
	}
}

func collection[T resource.Object](client rest.Interface, version, kind, plural string) resource.Collection[T] {
	return resource.Collection[T]{Client: client, Kind: resource.Kind{APIVersion: version, Name: kind, Plural: plural}}
}

// Finalizer keeps an IPAMRange for as long as it has leases.
const Finalizer = "ipam-local.dev/leases"

// IPAMRange is addresses that all nodes share. Its spec is read by [NewRange].
type IPAMRange struct {
	resource.Meta `json:"metadata"`
	Spec          json.RawMessage `json:"spec"`
	Status        RangeStatus     `json:"status,omitzero"`
}

// RangeStatus is documented output. Its counts are those of the range set that will run out first.
type RangeStatus struct {
	ObservedGeneration int64 `json:"observedGeneration"`
	// Ready is whether new leases are made. If not, Message says why, and otherwise it is the first warning.
	Ready    bool     `json:"ready"`
	Message  string   `json:"message,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// Capacity and Free are decimal numbers, which for IPv6 are too large for JSON's.
	Capacity string `json:"capacity"`
	Free     string `json:"free"`
	Used     int    `json:"used"`
	Spare    int    `json:"spare"`
	Cooling  int    `json:"cooling"`
	// SetAside counts those that are kept for a pod's name, whether or not a node still has them.
	SetAside int `json:"setAside"`
	Stranded int `json:"stranded"`
	// Whereabouts counts what that has allocated. Those that are not leased are among the used.
	Whereabouts int `json:"whereabouts"`
	// Unguarded counts the leases that lack a placeholder in one of whereabouts' pools.
	Unguarded int `json:"unguarded"`
	// Outside counts the leases that no range set gives in turn, and Conflicts the addresses with two holders.
	Outside   int `json:"outside"`
	Conflicts int `json:"conflicts"`
}

// Key names an address of a range.
type Key struct {
	Range ident.RangeName
	Addr  netip.Addr
}

// ObjectName is that of the address's lease, so the API server refuses a second one.
func (k Key) ObjectName() string {
	return string(k.Range) + "." + strings.ReplaceAll(k.Addr.StringExpanded(), ":", "-")
}

// IPAMLease lends one address to one network on one boot of one node.
type IPAMLease struct {
	resource.Meta `json:"metadata"`
	Spec          LeaseSpec   `json:"spec"`
	Status        LeaseStatus `json:"status"`
}

// LeaseSpec never changes, but for Fenced and Adopted.
type LeaseSpec struct {
	lease.Network
	Address netip.Addr `json:"address"`
	Node    string     `json:"node"`
	NodeUID types.UID  `json:"nodeUID,omitempty"`
	lease.Identity
	Request lease.RequestID `json:"request"`
	// Follower is the only pod that the node may give the address to.
	Follower ident.Follower `json:"pod,omitempty"`
	// Fenced is an admin's word that the node's boot has ended.
	Fenced bool `json:"fenced,omitempty"`
	// Adopted are the pods that got the address from another IPAM. The lease lasts while one of them has it.
	Adopted []PodRef `json:"adopted,omitempty"`
}

// PodRef names a pod that has an adopted address.
type PodRef struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid"`
	Node      string    `json:"node"`
}

// LeaseStatus is written by the allocator alone.
type LeaseStatus struct {
	// State is for people. No decision rests on it.
	State  State  `json:"state"`
	Recall Recall `json:"recall,omitzero"`
}

// State is what a leased address is doing.
type State string

// The states.
const (
	Used     State = "Used"
	Spare    State = "Spare"
	Cooling  State = "Cooling"
	SetAside State = "SetAside"
	// Stranded awaits its node's return, or a fence.
	Stranded State = "Stranded"
	Conflict State = "Conflict"
)

// Recall asks a node to return an address once no pod has it.
type Recall struct {
	At time.Time `json:"at"`
	// EvenIfCooling is for a pod that asks for this very address.
	EvenIfCooling bool `json:"evenIfCooling,omitempty"`
}

// NewLease names it.
func NewLease(spec LeaseSpec, state State) *IPAMLease {
	l := &IPAMLease{Spec: spec, Status: LeaseStatus{State: state}}
	l.Name = l.Key().ObjectName()
	return l
}

// Key returns the lease's range and address.
func (l *IPAMLease) Key() Key { return Key{l.Spec.Range, l.Spec.Address} }

func (l *IPAMLease) isRecalled() bool { return !l.Status.Recall.At.IsZero() }

// IPAMRequest has a node's name, and is all that its leaser may write.
type IPAMRequest struct {
	resource.Meta `json:"metadata"`
	Spec          RequestSpec   `json:"spec"`
	Status        RequestStatus `json:"status,omitzero"`
}

// RequestSpec is what a node asks for, returns and has to spare.
type RequestSpec struct {
	lease.Identity
	// Ranges are those that the node's plugin knows.
	Ranges []ident.RangeName `json:"ranges,omitempty"`
	Open   []Ask             `json:"open,omitempty"`
	// Returns are leases that the node does not have and will never take.
	Returns []Return `json:"returns,omitempty"`
	// Idle are those that no pod has.
	Idle []Idle `json:"idle,omitempty"`
}

// Ask is an open request for one address from every range set.
type Ask struct {
	ID lease.RequestID `json:"id"`
	lease.Need
	Since time.Time `json:"since"`
	// Spare is set if no pod waits for it.
	Spare bool `json:"spare,omitempty"`
}

// Address is a [Key] in JSON.
type Address struct {
	Range ident.RangeName `json:"range"`
	Addr  netip.Addr      `json:"address"`
}

// Return is a lease that may be deleted.
type Return struct {
	Address
	UID types.UID `json:"uid"`
}

// Idle is a lease that is Spare, Cooling or SetAside.
type Idle struct {
	Address
	State State `json:"state"`
}

// RequestStatus has what the allocator says of the requests that it has not served.
type RequestStatus struct {
	Answers []Answer `json:"answers,omitempty"`
}

// Answer is that to one request.
type Answer struct {
	ID lease.RequestID `json:"id"`
	lease.Answer
}

// IPAMStickyAddress remembers whose address this is, while no node has a lease for it. It has the lease's name.
type IPAMStickyAddress struct {
	resource.Meta `json:"metadata"`
	Spec          StickySpec `json:"spec"`
}

// StickySpec has no Until while the pod has the address.
type StickySpec struct {
	Address
	Follower ident.Follower `json:"pod"`
	Until    time.Time      `json:"until,omitzero"`
}

// NodeObject is the little of a Node that says which boot it is in.
type NodeObject struct {
	resource.Meta `json:"metadata"`
	Status        struct {
		NodeInfo struct {
			BootID string `json:"bootID"`
		} `json:"nodeInfo"`
	} `json:"status"`
}
