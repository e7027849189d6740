// Package lease has what the plugin and the cluster's programs all say about a shared range's leases.
package lease

import (
	"net/netip"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// RequestID names one request for addresses. A leaser never uses one twice, and never opens a closed request again.
//
// +kubebuilder:validation:MaxLength=64
// +kubebuilder:validation:Pattern=`^[a-z0-9-]+$`
type RequestID string

// Network is one of a node's that uses a shared range.
type Network struct {
	// Range is the name of the IPAMRange.
	Range ident.RangeName `json:"range"`
	// Name is that of the CNI network.
	Name ident.Network `json:"network"`
	// DataDir is where the node keeps the network's reservations.
	// +optional
	DataDir string `json:"dataDir"`
}

// Identity says which boot of which machine a node is.
type Identity struct {
	// Boot is the kernel's boot ID.
	// +kubebuilder:validation:MaxLength=4096
	Boot string `json:"boot"`
	// Machine is the same for every boot of one machine. It is empty if nothing tells this machine from another.
	Machine string `json:"machine,omitempty"`
}

// Pod is one interface of a pod, as the runtime names it.
type Pod struct {
	// Namespace is empty for a container outside Kubernetes.
	Namespace string `json:"namespace,omitempty"`
	// Name is the pod's.
	Name string `json:"name,omitempty"`
	// UID is empty if the runtime passes none.
	UID ident.PodUID `json:"uid,omitempty"`
	// Interface is the name that the address's interface has inside the pod.
	Interface ident.IfName `json:"interface,omitempty"`
}

// PodOf returns one interface of a pod.
func PodOf(pod ident.Pod, ifName ident.IfName) Pod {
	return Pod{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Interface: ifName}
}

// FullName is NAMESPACE/NAME.
func (p Pod) FullName() string {
	return ident.FullName(ident.Pod{Namespace: p.Namespace, Name: p.Name})
}

// MayBeVM reports whether the pod has the name of one in which KubeVirt runs a virtual machine.
// Any pod can have such a name, so only the monitor can tell whose it is.
func (p Pod) MayBeVM() bool { return p.Namespace != "" && strings.HasPrefix(p.Name, "virt-launcher-") }

// Wiring is what a network's config says of its link. Only the plugin sees the config, so it passes this on.
type Wiring struct {
	Link link.Link `json:"link,omitzero"`
	// NextHops are the routers that its routes name. They go only to a pod that asks for them.
	NextHops []netip.Addr `json:"nextHops,omitempty"`
}

// Need is what one ADD lacks: an address from every range set.
type Need struct {
	Network
	Wiring
	// Addresses are those that the pod asks for.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// Owner is set if the range is sticky, and the pod's name may come back. Its key is the one that release 1.1 reads.
	Owner Owner `json:"pod,omitzero"`
	// For is the pod that waits.
	For Pod `json:"for,omitzero"`
}

// Outcome is what has come of a request.
type Outcome string

// The outcomes. All but Waiting are final.
const (
	// Granted tells the ADD to read the leases again. Only the leaser sends it. It promises no address, since one may be occupied.
	Granted Outcome = "Granted"
	// Waiting says what the request waits for, in case the ADD gives up.
	Waiting Outcome = "Waiting"
	Full    Outcome = "Full"
	Cooling Outcome = "Cooling"
	// InUse is a requested address that a pod or a device has.
	InUse Outcome = "InUse"
	// Invalid is a range that does not exist, is being deleted, has a bad spec, or is not for this node or this namespace.
	Invalid Outcome = "Invalid"
	// Unreadable is a virtual machine whose objects cannot be read just now.
	Unreadable Outcome = "Unreadable"
)

// Answer is an outcome, with its reason in words.
type Answer struct {
	// Outcome is Waiting, or says why the request is refused.
	// +optional
	Outcome Outcome `json:"outcome"`
	// Message is the reason, which the pod's Event shows.
	Message string `json:"message,omitempty"`
}

// IsFinal reports whether the ADD need wait no longer.
func (a Answer) IsFinal() bool { return a.Outcome != "" && a.Outcome != Waiting }
