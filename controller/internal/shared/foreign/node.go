// Package foreign has the little that shared ranges read of other projects' objects: those of Kubernetes, Multus, whereabouts and KubeVirt.
//
// +kubebuilder:object:generate=true
package foreign

import (
	"net/netip"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Node is Kubernetes' own. Go by its [Node.Facts].
//
// +kubebuilder:object:root=true
type Node struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              NodeSpec   `json:"spec"`
	Status            NodeStatus `json:"status"`
}

// NodeSpec says whether pods should leave the node.
type NodeSpec struct {
	Unschedulable bool    `json:"unschedulable"`
	Taints        []Taint `json:"taints"`
}

// Taint counts whatever its effect.
type Taint struct {
	Key string `json:"key"`
}

// NodeStatus is what its kubelet has reported.
type NodeStatus struct {
	Conditions []NodeCondition `json:"conditions"`
	Addresses  []NodeAddress   `json:"addresses"`
	NodeInfo   NodeInfo        `json:"nodeInfo"`
}

// NodeCondition is one of a Node's.
type NodeCondition struct {
	Type    string                 `json:"type"`
	Status  metav1.ConditionStatus `json:"status"`
	Message string                 `json:"message"`
}

// NodeAddress may be a host name too.
type NodeAddress struct {
	Address string `json:"address"`
}

// NodeInfo says which boot the node is in.
type NodeInfo struct {
	BootID string `json:"bootID"`
}

// NodeFacts are those of one version of a Node. The zero value stands for a Node that does not exist.
//
// +kubebuilder:object:generate=false
type NodeFacts struct {
	UID types.UID
	// Boot is the last that its kubelet has reported.
	Boot      string
	Labels    map[string]string
	Addresses []netip.Addr
	// IsSilent is whether its kubelet has stopped reporting, and IsReady whether it reports that all is well.
	IsSilent, IsReady bool
	// IsLeaving is whether it is cordoned, tainted for removal, shutting down or being deleted.
	IsLeaving      bool
	IsOutOfService bool
	// AwaitsLabels is whether its cloud has yet to say where it is.
	AwaitsLabels bool
	// GoesWithMachine is whether it has Karpenter's finalizer, and IsDeleted whether it waits for its finalizers.
	GoesWithMachine, IsDeleted bool
}

// Exists is false for the zero value.
func (n NodeFacts) Exists() bool { return n.UID != "" }

// Runs reports whether the Node is Ready, and in this boot.
func (n NodeFacts) Runs(boot string) bool { return n.IsReady && n.Boot == boot }

// Facts returns what shared ranges go by.
func (n *Node) Facts() NodeFacts {
	hasTaint := func(keys ...string) bool {
		return slices.ContainsFunc(n.Spec.Taints, func(t Taint) bool { return slices.Contains(keys, t.Key) })
	}
	var ready NodeCondition
	if at := slices.IndexFunc(n.Status.Conditions, func(c NodeCondition) bool { return c.Type == "Ready" }); at >= 0 {
		ready = n.Status.Conditions[at]
	}
	facts := NodeFacts{
		UID: n.UID, Boot: n.Status.NodeInfo.BootID, Labels: n.Labels,
		IsReady: ready.Status == metav1.ConditionTrue, IsSilent: ready.Status == metav1.ConditionUnknown,
		IsOutOfService:  hasTaint("node.kubernetes.io/out-of-service"),
		AwaitsLabels:    hasTaint("node.cloudprovider.kubernetes.io/uninitialized"),
		GoesWithMachine: slices.Contains(n.Finalizers, "karpenter.sh/termination"),
		IsDeleted:       n.DeletionTimestamp != nil,
	}
	// The taints are those of the Cluster Autoscaler, of Karpenter and of a cloud. The message is kubelet's.
	isRemoved := hasTaint("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption", "node.cloudprovider.kubernetes.io/shutdown")
	facts.IsLeaving = n.Spec.Unschedulable || isRemoved || facts.IsDeleted || strings.Contains(ready.Message, "node is shutting down")
	for _, a := range n.Status.Addresses {
		facts.Addresses = append(facts.Addresses, parseAddresses(a.Address)...)
	}
	return facts
}

// parseAddresses leaves out any text that is none.
func parseAddresses(texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		if addr, err := netip.ParseAddr(text); err == nil && addr.Zone() == "" {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs
}
