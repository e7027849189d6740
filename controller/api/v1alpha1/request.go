package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// IPAMRequest is all that one node says of shared ranges. It has the node's name, and is the only object that its leaser may write.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
type IPAMRequest struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	// Spec is what the node holds, asks for and returns.
	// +optional
	Spec RequestSpec `json:"spec"`
	// Status has what the monitor says of the requests that it has not served.
	// +optional
	Status RequestStatus `json:"status,omitzero"`
}

// RequestSpec is written whole, so all of it is of one moment on the node.
//
// +structType=atomic
type RequestSpec struct {
	lease.Identity `json:",inline"`
	// ListsLeases is set by a leaser that fills in networks and rollCalls. One of release 1.1 does not.
	ListsLeases bool `json:"listsLeases,omitempty"`
	// EarlierNames are those that the node has had during this boot.
	EarlierNames []string `json:"earlierNames,omitempty"`
	// RollCalls are the names of those that this answers.
	RollCalls []string `json:"rollCalls,omitempty"`
	// Ranges are those that the node's plugin knows.
	Ranges []ident.RangeName `json:"ranges,omitempty"`
	// Networks has every lease that the node holds.
	Networks []NetworkList `json:"networks,omitempty"`
	// Open are the requests that await addresses.
	Open []Ask `json:"open,omitempty"`
	// Returns are leases that the node does not hold, and will never take.
	Returns []Return `json:"returns,omitempty"`
	// Idle is how a leaser of release 1.1 names the leases that no pod has.
	Idle []Idle `json:"idle,omitempty"`
}

// NetworkList is the leases that a node holds for one network.
type NetworkList struct {
	lease.Network `json:",inline"`
	// NextHops are the routers that the network's routes name. They go only to a pod that asks for them.
	NextHops []Address `json:"nextHops,omitempty"`
	// Unprobed says why the link cannot be asked on this node.
	Unprobed string `json:"unprobed,omitempty"`
	// Leases are in the order of their addresses.
	Leases []ListedLease `json:"leases,omitempty"`
}

// ListedLease is a lease as its node sees it. It has all that the monitor needs to make the lease again.
type ListedLease struct {
	// Address is the leased one.
	Address Address `json:"address"`
	// Request is the one that the lease answered.
	Request lease.RequestID `json:"request"`
	// State is what the address is doing.
	State State `json:"state"`
	// Pod has the address. Its UID and its interface are given only if it may be a virtual machine's.
	// +optional
	Pod lease.Pod `json:"pod,omitzero"`
	// Owner is the pod's name or the virtual machine that the address is kept for.
	// +optional
	Owner lease.Owner `json:"owner,omitzero"`
	// VMI is the UID of the VirtualMachineInstance that the pod is of.
	VMI types.UID `json:"vmi,omitempty"`
	// Unconfirmed is set while an address that has an owner is being checked, so that no pod has had it yet.
	Unconfirmed bool `json:"unconfirmed,omitempty"`
	// OldMask is the length of the pod's mask, if the range has had another subnet since the pod started.
	OldMask int `json:"oldMask,omitempty"`
	// Occupant is the MAC address of something else on the link that answers for the address.
	// +kubebuilder:validation:MaxLength=64
	Occupant string `json:"occupant,omitempty"`
}

// Ask is an open request for one address from every range set.
type Ask struct {
	// ID names the request. Once it is closed, it is never opened again.
	ID            lease.RequestID `json:"id"`
	lease.Network `json:",inline"`
	// Addresses are those that the pod asks for.
	Addresses []Address `json:"addresses,omitempty"`
	// Owner is the pod's name, if the range is sticky and that name may come back.
	// +optional
	Owner lease.Owner `json:"pod,omitzero"`
	// For is the pod that waits.
	// +optional
	For lease.Pod `json:"for,omitzero"`
	// Since is when it began to wait. The oldest is served first.
	Since Instant `json:"since"`
	// Spare is set if no pod waits.
	Spare bool `json:"spare,omitempty"`
}

// Return tells the monitor that a node no longer has a lease.
type Return struct {
	Key `json:",inline"`
	// UID is the lease's.
	UID types.UID `json:"uid"`
	// Request names the hold, so that an old return cannot drop a newer one of the same node.
	Request lease.RequestID `json:"request,omitempty"`
	// CooledAt is when the address will have cooled. The cluster withholds it until then.
	// +optional
	CooledAt Instant `json:"cooledAt,omitzero"`
	// WasUsed is set if a pod had the address lately, so that a switch may still answer for it.
	WasUsed bool `json:"wasUsed,omitempty"`
}

// Idle is a lease that no pod has.
type Idle struct {
	Key `json:",inline"`
	// State is Spare, Cooling or SetAside.
	State State `json:"state"`
}

// RequestStatus is written by the monitor.
//
// +structType=atomic
type RequestStatus struct {
	// Answers say why requests wait, or are refused.
	Answers []Answer `json:"answers,omitempty"`
}

// Answer is that to one request.
type Answer struct {
	// ID is the request's.
	ID           lease.RequestID `json:"id"`
	lease.Answer `json:",inline"`
}

// IPAMRollCall asks who is there. Each leaser that it is for writes its name into its IPAMRequest, together with its list of
// leases. That shows that the node's boot is alive, and that the list is not from a restored etcd.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=.spec.node
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type IPAMRollCall struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	// Spec says whom it is for.
	// +optional
	Spec RollCallSpec `json:"spec"`
}

// RollCallSpec says whom a roll call is for.
type RollCallSpec struct {
	// Node is the only one that should answer. Without it, all should.
	Node string `json:"node,omitempty"`
}

// NewRollCall returns one for a node, or for all if that is "". Its name must never have been used.
func NewRollCall(name, node string) *IPAMRollCall {
	meta := metav1.ObjectMeta{Name: name, Labels: map[string]string{NoBackupLabel: "true"}}
	return &IPAMRollCall{ObjectMeta: meta, Spec: RollCallSpec{node}}
}
