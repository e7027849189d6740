package v1alpha1

import (
	"crypto/sha256"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// IPAMFence says that one boot of a node has ended, so that its addresses may go to others. If one of its pods still runs, two pods
// will have one address. So the monitor calls the node first, and deletes the fence if that boot answers or a Ready Node names it.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=.spec.node
// +kubebuilder:printcolumn:name=Boot,type=string,JSONPath=.spec.boot
// +kubebuilder:printcolumn:name=Reason,type=string,JSONPath=.spec.reason
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type IPAMFence struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	// Spec names the boot.
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="a fence is never changed"
	Spec FenceSpec `json:"spec"`
}

// FenceSpec names a boot, and says how it is known to have ended.
type FenceSpec struct {
	Boot `json:",inline"`
	// Reason says how.
	// +optional
	// +kubebuilder:default=Admin
	Reason FenceReason `json:"reason,omitempty"`
}

// Boot is one boot of one node.
type Boot struct {
	// Node is the node's name.
	// +kubebuilder:validation:MaxLength=4096
	Node string `json:"node"`
	// ID is the kernel's boot ID, as the node's leases have it.
	// +kubebuilder:validation:MaxLength=4096
	ID string `json:"boot"`
}

// BootOf returns the boot of a lease's holder.
func BootOf(h Holder) Boot { return Boot{h.Node, h.Boot} }

// FenceReason is how a boot is known to have ended.
//
// +kubebuilder:validation:Enum=Admin;OutOfService;Rebooted;Renamed;Karpenter
type FenceReason string

// The reasons.
const (
	// ByAdmin is the word of whoever ran kubectl ipam fence.
	ByAdmin FenceReason = "Admin"
	// OutOfService is the taint node.kubernetes.io/out-of-service.
	OutOfService FenceReason = "OutOfService"
	// Rebooted is a later boot of the same machine.
	Rebooted FenceReason = "Rebooted"
	// Renamed is a boot that lists its leases under another node's name.
	Renamed FenceReason = "Renamed"
	// ByKarpenter is the deletion of a Node that had its finalizer.
	ByKarpenter FenceReason = "Karpenter"
)

// NewFence returns one that is named after its boot, so that a boot has only one.
func NewFence(boot Boot, reason FenceReason) *IPAMFence {
	const longestNode = 200
	node := strings.Trim(boot.Node[:min(len(boot.Node), longestNode)], ".-")
	name := fmt.Sprintf("%s.%.6x", node, sha256.Sum256([]byte(boot.Node+"/"+boot.ID)))
	return &IPAMFence{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: FenceSpec{boot, reason}}
}
