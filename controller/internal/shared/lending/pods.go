package lending

import (
	"encoding/json"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
)

// Pod is the little that shows which addresses a pod has on Multus's networks.
type Pod struct {
	PodMeta `json:"metadata"`
	Spec    struct {
		NodeName string `json:"nodeName"`
	} `json:"spec"`
	Status struct {
		Phase string `json:"phase"`
	} `json:"status"`
}

// PodMeta has Multus's annotation.
type PodMeta struct {
	resource.Meta
	Annotations struct {
		NetworkStatus string `json:"k8s.v1.cni.cncf.io/network-status"`
	} `json:"annotations"`
}

// PodInterface is one that Multus has made.
type PodInterface struct {
	// Network is NAMESPACE/NAME of its NetworkAttachmentDefinition.
	Network string   `json:"name"`
	Name    string   `json:"interface"`
	IPs     []string `json:"ips"`
}

// Addresses leaves out any text that is none.
func (i PodInterface) Addresses() (addrs []netip.Addr) {
	for _, text := range i.IPs {
		if addr, err := netip.ParseAddr(text); err == nil {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs
}

// Interfaces returns none for a pod that has ended, though its annotation stays.
func (p *Pod) Interfaces() (all []PodInterface) {
	if p.Status.Phase != "Succeeded" && p.Status.Phase != "Failed" {
		_ = json.Unmarshal([]byte(p.Annotations.NetworkStatus), &all) // a pod without the annotation has none
	}
	return all
}

// Has reports whether one of the pod's interfaces has addr.
func (p *Pod) Has(addr netip.Addr) bool {
	return slices.ContainsFunc(p.Interfaces(), func(i PodInterface) bool { return slices.Contains(i.Addresses(), addr) })
}
