package v1alpha1

import (
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

const (
	// AddressLabel has a lease's address, as [AddressText] writes it. A leaser finds by it the leases of other ranges.
	AddressLabel = Group + "/address"
	// MigratingLabel is on a lease while it has targets, so that their leasers can watch it.
	MigratingLabel = Group + "/migrating"
)

// IPAMLease lends one address to one network on one boot of one node. To free a dead node's, fence the node.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:selectablefield:JSONPath=.spec.node
// +kubebuilder:selectablefield:JSONPath=.spec.range
// +kubebuilder:printcolumn:name=Address,type=string,JSONPath=.spec.address
// +kubebuilder:printcolumn:name=Range,type=string,JSONPath=.spec.range
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=.spec.node
// +kubebuilder:printcolumn:name=State,type=string,JSONPath=.status.state
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
// +kubebuilder:printcolumn:name=Used-by,type=string,JSONPath=.status.usedBy
// +kubebuilder:printcolumn:name=Network,type=string,JSONPath=.spec.network,priority=1
// +kubebuilder:printcolumn:name=Follows,type=string,JSONPath=.spec.pod,priority=1
type IPAMLease struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	// Spec says who holds the address.
	Spec LeaseSpec `json:"spec"`
	// Status is for people, but for the recall.
	// +optional
	Status LeaseStatus `json:"status,omitzero"`
}

// LeaseSpec names the address and its holder. The holder changes only to a migration's target.
//
// +kubebuilder:validation:XValidation:rule="self.range == oldSelf.range && self.address == oldSelf.address && ((self.node == oldSelf.node && self.boot == oldSelf.boot && self.network == oldSelf.network && self.request == oldSelf.request) || (has(oldSelf.targets) && self.node == oldSelf.targets[0].node && self.request == oldSelf.targets[0].request))",message="a lease is never reassigned"
type LeaseSpec struct {
	Key    `json:",inline"`
	Holder `json:",inline"`
	// Targets are further holders: the nodes to which a virtual machine is migrating, the oldest first.
	// +kubebuilder:validation:MaxItems=8
	Targets []Holder `json:"targets,omitempty"`
	// Owner is whose the address is: NAMESPACE/NAME/INTERFACE of a pod, or with "vm:" before it, of a virtual machine.
	// +optional
	Owner lease.Owner `json:"pod,omitzero"`
	// VMI is the UID of the VirtualMachineInstance whose pods the holders have.
	VMI types.UID `json:"vmi,omitempty"`
	// Adopted are the pods that were found with the address and no lease. The lease lasts while one of them has it.
	Adopted []AdoptedPod `json:"adopted,omitempty"`
	// EchoUntil is for how long the link is not asked, since a pod has given the address up and a switch may still answer for it.
	// +optional
	EchoUntil Instant `json:"echoUntil,omitzero"`
	// Fenced is how release 1.1 stored a fence. The monitor moves it into an IPAMFence.
	Fenced bool `json:"fenced,omitempty"`
}

// Holder is one network on one boot of one node.
type Holder struct {
	// Node is the node's name.
	// +kubebuilder:validation:MaxLength=4096
	Node string `json:"node"`
	// NodeUID is that of its Node when the lease was made.
	NodeUID types.UID `json:"nodeUID,omitempty"`
	// GoesWithNode is set if that Node has Karpenter's finalizer, which goes only once the machine has.
	GoesWithNode   bool `json:"goesWithNode,omitempty"`
	lease.Identity `json:",inline"`
	// Network is the name of the CNI network.
	Network ident.Network `json:"network"`
	// DataDir is where the node keeps the network's reservations.
	DataDir string `json:"dataDir,omitempty"`
	// Request is the node's request that the lease answers.
	Request lease.RequestID `json:"request"`
	// IsTarget is set if a virtual machine came to this node by migration.
	IsTarget bool `json:"isTarget,omitempty"`
}

// AdoptedPod has an address that it got from another IPAM, or whose lease was lost.
type AdoptedPod struct {
	lease.Pod `json:",inline"`
	// Node is the one that it runs on.
	// +optional
	Node string `json:"node"`
	// Definition is NAMESPACE/NAME of the NetworkAttachmentDefinition on which it has the address. It is kept
	// only while that may be on another link, so that the pod stops counting once the range names its own.
	Definition string `json:"definition,omitempty"`
	// Sandbox is the container ID in whereabouts' entry for the address, if there is one.
	Sandbox string `json:"sandbox,omitempty"`
	// InGuest is set if the pod's virtual machine has the address, and the pod itself has another.
	InGuest bool `json:"inGuest,omitempty"`
}

// LeaseStatus is written by the monitor alone.
type LeaseStatus struct {
	// State is what the address is doing.
	State State `json:"state,omitempty"`
	// UsedBy names the pod, the virtual machine with its nodes, or the MAC address of the device that has the address.
	UsedBy string `json:"usedBy,omitempty"`
	// Recall is set once the node has been asked to return the address.
	// +optional
	Recall Recall `json:"recall,omitzero"`
}

// State is what a leased address is doing.
//
// +kubebuilder:validation:Enum=Used;Spare;Cooling;SetAside;Occupied;Stranded;Conflict
type State string

// The states. A node reports the first five, and only the monitor can tell the others.
const (
	Used     State = "Used"
	Spare    State = "Spare"
	Cooling  State = "Cooling"
	SetAside State = "SetAside"
	// Occupied is an address for which something on the link answers.
	Occupied State = "Occupied"
	// Stranded awaits its node's return, or a fence.
	Stranded State = "Stranded"
	Conflict State = "Conflict"
)

// Recall asks a node to return an address once no pod has it.
type Recall struct {
	// At is when the monitor asked.
	// +optional
	At Instant `json:"at"`
	// EvenIfCooling is for a pod that asks for this very address.
	EvenIfCooling bool `json:"evenIfCooling,omitempty"`
}

// NewLease returns a lease that is named after its range and address, and has its labels.
func NewLease(spec LeaseSpec, status LeaseStatus) *IPAMLease {
	l := &IPAMLease{Spec: spec, Status: status}
	l.Name = spec.ObjectName()
	l.SetOurLabels()
	return l
}

// SetOurLabels brings them into line with the spec, and leaves the labels of others.
func (l *IPAMLease) SetOurLabels() {
	metav1.SetMetaDataLabel(&l.ObjectMeta, NoBackupLabel, "true")
	metav1.SetMetaDataLabel(&l.ObjectMeta, AddressLabel, AddressText(l.Addr()))
	delete(l.Labels, MigratingLabel)
	if len(l.Spec.Targets) > 0 {
		l.Labels[MigratingLabel] = "true"
	}
}

// Key returns the lease's range and address.
func (l *IPAMLease) Key() Key { return l.Spec.Key }

// Addr returns its address.
func (l *IPAMLease) Addr() netip.Addr { return l.Spec.Addr() }

// IsRecalled reports whether its node has been asked to return it.
func (l *IPAMLease) IsRecalled() bool { return !l.Status.Recall.At.IsZero() }

// Holders returns the first holder, and then the targets. The caller must not change the result.
func (l *IPAMLease) Holders() []Holder { return append([]Holder{l.Spec.Holder}, l.Spec.Targets...) }

// HolderFor returns the holder that answers a request of a node.
func (l *IPAMLease) HolderFor(node string, request lease.RequestID) (Holder, bool) {
	for _, h := range l.Holders() {
		if h.Node == node && h.Request == request {
			return h, true
		}
	}
	return Holder{}, false
}

// NetworkOf returns the network of one of the lease's holders.
func (l *IPAMLease) NetworkOf(h Holder) lease.Network {
	return lease.Network{Range: l.Spec.Range, Name: h.Network, DataDir: h.DataDir}
}

// IPAMStickyAddress remembers whose an address is, also while no node has a lease for it. It has the lease's name.
// Delete a stopped virtual machine's to let its address go.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,path=ipamstickyaddresses
// +kubebuilder:printcolumn:name=Address,type=string,JSONPath=.spec.address
// +kubebuilder:printcolumn:name=Range,type=string,JSONPath=.spec.range
// +kubebuilder:printcolumn:name=Pod,type=string,JSONPath=.spec.pod
// +kubebuilder:printcolumn:name=Until,type=string,JSONPath=.spec.until
type IPAMStickyAddress struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	// Spec names the address and its owner.
	Spec StickySpec `json:"spec"`
}

// StickySpec names an address and its owner.
type StickySpec struct {
	Key `json:",inline"`
	// Owner is NAMESPACE/NAME/INTERFACE of a pod, or with "vm:" before it, of a virtual machine.
	Owner lease.Owner `json:"pod"`
	// Until is when the address is let go. It is not set while the pod runs, or the virtual machine exists.
	// +optional
	Until Instant `json:"until,omitzero"`
}
