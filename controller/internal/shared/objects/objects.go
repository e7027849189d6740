// Package objects says where the API server has each kind of object that shared ranges read or write.
package objects

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// API is one cluster's. A list of a kind that is not installed there fails with NotFound.
type API struct {
	Ranges    resource.Collection[*v1alpha1.IPAMRange]
	Leases    resource.Collection[*v1alpha1.IPAMLease]
	Requests  resource.Collection[*v1alpha1.IPAMRequest]
	Sticky    resource.Collection[*v1alpha1.IPAMStickyAddress]
	Fences    resource.Collection[*v1alpha1.IPAMFence]
	RollCalls resource.Collection[*v1alpha1.IPAMRollCall]

	Nodes       resource.Collection[*foreign.Node]
	Pods        resource.Collection[*foreign.Pod]
	Namespaces  resource.Collection[*metav1.PartialObjectMetadata]
	Definitions resource.Collection[*foreign.Definition]
	Pools       resource.Collection[*foreign.IPPool]
	VMs         resource.Collection[*metav1.PartialObjectMetadata]
	VMIs        resource.Collection[*foreign.VMI]
	Migrations  resource.Collection[*foreign.Migration]
}

// New takes the client of any group.
func New(client rest.Interface) API {
	const ours, kubevirt = v1alpha1.APIVersion, "kubevirt.io/v1"
	var api API
	locate(&api.Ranges, client, ours, "IPAMRange", "ipamranges")
	locate(&api.Leases, client, ours, "IPAMLease", "ipamleases")
	locate(&api.Requests, client, ours, "IPAMRequest", "ipamrequests")
	locate(&api.Sticky, client, ours, "IPAMStickyAddress", "ipamstickyaddresses")
	locate(&api.Fences, client, ours, "IPAMFence", "ipamfences")
	locate(&api.RollCalls, client, ours, "IPAMRollCall", "ipamrollcalls")
	locate(&api.Nodes, client, "v1", "Node", "nodes")
	locate(&api.Pods, client, "v1", "Pod", "pods")
	locate(&api.Namespaces, client, "v1", "Namespace", "namespaces")
	locate(&api.Definitions, client, "k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition", "network-attachment-definitions")
	locate(&api.Pools, client, "whereabouts.cni.cncf.io/v1alpha1", "IPPool", "ippools")
	locate(&api.VMs, client, kubevirt, "VirtualMachine", "virtualmachines")
	locate(&api.VMIs, client, kubevirt, "VirtualMachineInstance", "virtualmachineinstances")
	locate(&api.Migrations, client, kubevirt, "VirtualMachineInstanceMigration", "virtualmachineinstancemigrations")
	api.Namespaces.IsMetadataOnly, api.VMs.IsMetadataOnly = true, true
	api.Definitions.KeepsManagers = true // they show whether an operator would undo an edit
	return api
}

func locate[T resource.Object](c *resource.Collection[T], client rest.Interface, version, kind, plural string) {
	c.Client, c.Kind = client, resource.Kind{APIVersion: version, Name: kind, Plural: plural}
}
