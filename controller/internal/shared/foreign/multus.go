package foreign

import (
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// NetworkStatusAnnotation is where Multus writes a pod's addresses. It stays as it is after the sandbox has ended.
const NetworkStatusAnnotation = "k8s.v1.cni.cncf.io/network-status"

// NotEnded selects the pods that may have a sandbox. One that is Pending has it while its init containers run.
const NotEnded = "status.phase!=Succeeded,status.phase!=Failed"

// Pod is Kubernetes' own.
//
// +kubebuilder:object:root=true
type Pod struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              PodSpec   `json:"spec"`
	Status            PodStatus `json:"status"`
}

// PodSpec says where it runs.
type PodSpec struct {
	NodeName string `json:"nodeName"`
}

// PodStatus says whether it has ended.
type PodStatus struct {
	Phase string `json:"phase"`
}

// PodInterface is one that Multus has made.
type PodInterface struct {
	// Definition is NAMESPACE/NAME of its NetworkAttachmentDefinition.
	Definition string       `json:"name"`
	Name       ident.IfName `json:"interface"`
	IPs        []string     `json:"ips"`
}

// Addresses returns those of the interface.
func (i PodInterface) Addresses() []netip.Addr { return parseAddresses(i.IPs...) }

// HasEnded reports whether the pod will never run again.
func (p *Pod) HasEnded() bool { return p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed" }

// Interfaces returns none for a pod that has ended, or that is on no node.
func (p *Pod) Interfaces() (all []PodInterface) {
	if p.HasEnded() || p.Spec.NodeName == "" {
		return nil
	}
	_ = json.Unmarshal([]byte(p.Annotations[NetworkStatusAnnotation]), &all) // a pod without the annotation has none
	for i := range all {
		if !strings.Contains(all[i].Definition, "/") { // older releases of Multus leave out the pod's own namespace
			all[i].Definition = p.Namespace + "/" + all[i].Definition
		}
	}
	return all
}

// Has reports whether one of the pod's interfaces has addr.
func (p *Pod) Has(addr netip.Addr) bool {
	return slices.ContainsFunc(p.Interfaces(), func(i PodInterface) bool { return slices.Contains(i.Addresses(), addr) })
}

// With names the pod and one of its interfaces, as a runtime would.
func (p *Pod) With(ifName ident.IfName) lease.Pod {
	return lease.Pod{Namespace: p.Namespace, Name: p.Name, UID: ident.PodUID(p.UID), Interface: ifName}
}

// Definition is Multus's NetworkAttachmentDefinition.
//
// +kubebuilder:object:root=true
type Definition struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              DefinitionSpec `json:"spec"`
}

// DefinitionSpec has the network's CNI config.
type DefinitionSpec struct {
	Config string `json:"config"`
}

// FullName is NAMESPACE/NAME.
func (d *Definition) FullName() string { return d.Namespace + "/" + d.Name }

// IPPool is whereabouts' object.
//
// +kubebuilder:object:root=true
type IPPool struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              PoolSpec `json:"spec"`
}

// PoolSpec has the allocations by their decimal offset from the address in Range.
type PoolSpec struct {
	Range       string                `json:"range"`
	Allocations map[string]Allocation `json:"allocations"`
}

// Allocation is one entry of a pool.
type Allocation struct {
	ID string `json:"id"`
	// Pod is NAMESPACE/NAME. whereabouts' reconciler keeps an entry that has none.
	Pod string `json:"podref"`
	// IfName is not in the schema before whereabouts 0.8.
	IfName string `json:"ifname,omitempty"`
}
