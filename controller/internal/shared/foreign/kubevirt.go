package foreign

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// The pod that a virtual machine migrates to keeps these for life, so the next migration's source has them too.
const (
	MigrationUIDLabel       = "kubevirt.io/migrationJobUID"
	MigrationNameAnnotation = "kubevirt.io/migrationJobName"
)

// VMI is KubeVirt's VirtualMachineInstance: one run of a virtual machine. It has the VM's name, and a new UID at each start.
//
// +kubebuilder:object:root=true
type VMI struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              VMISpec   `json:"spec"`
	Status            VMIStatus `json:"status"`
}

// VMISpec has its networks.
type VMISpec struct {
	Networks []VMINetwork `json:"networks"`
	Domain   Domain       `json:"domain"`
}

// Domain is the machine that the guest sees.
type Domain struct {
	Devices Devices `json:"devices"`
}

// Devices has an interface for each network.
type Devices struct {
	Interfaces []Binding `json:"interfaces"`
}

// Binding says how the guest is joined to the network of its name.
type Binding struct {
	Name   string   `json:"name"`
	Bridge *Bridged `json:"bridge"`
}

// Bridged has no keys.
type Bridged struct{}

// VMINetwork has no Multus if it is the pod network.
type VMINetwork struct {
	Name   string         `json:"name"`
	Multus *MultusNetwork `json:"multus"`
}

// MultusNetwork names a NetworkAttachmentDefinition, with or without its namespace.
type MultusNetwork struct {
	NetworkName string `json:"networkName"`
	Default     bool   `json:"default"`
}

// VMIStatus says where it runs, and what its guest has.
type VMIStatus struct {
	NodeName   string           `json:"nodeName"`
	Interfaces []GuestInterface `json:"interfaces"`
	Conditions []NodeCondition  `json:"conditions"`
}

// GuestInterface has the name of one of the spec's networks.
type GuestInterface struct {
	Name string   `json:"name"`
	IPs  []string `json:"ipAddresses"`
}

// ControllingVMI returns the reference to the pod's controller if that is a VMI, and otherwise nil.
func (p *Pod) ControllingVMI() *metav1.OwnerReference {
	ref := metav1.GetControllerOfNoCopy(p)
	if ref == nil || schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind).GroupKind().String() != "VirtualMachineInstance.kubevirt.io" {
		return nil
	}
	return ref
}

// networkOf returns the secondary network that a pod's interface is on, and the lasting name of that interface.
// KubeVirt names it by a hash of the network's name. Older pods have net1, net2 and so on, and a migration may rename those.
func (v *VMI) networkOf(ifName ident.IfName) (network string, lasting ident.IfName) {
	const hashDigits = 11
	position := 0
	for _, n := range v.Spec.Networks {
		if n.Multus == nil || n.Multus.Default {
			continue
		}
		position++
		hashed := ident.IfName("pod" + fmt.Sprintf("%x", sha256.Sum256([]byte(n.Name)))[:hashDigits])
		if ifName == hashed || string(ifName) == fmt.Sprint("net", position) {
			return n.Name, hashed
		}
	}
	return "", ifName
}

// GivesToGuest reports whether the guest gets the addresses of one of its pod's interfaces. On the pod network only the
// binding bridge does that. With masquerade or passt the pod keeps them, and routes for the guest.
func (v *VMI) GivesToGuest(ifName ident.IfName) bool {
	for _, n := range v.Spec.Networks {
		if ifName == "eth0" && (n.Multus == nil || n.Multus.Default) {
			return slices.ContainsFunc(v.Spec.Domain.Devices.Interfaces, func(b Binding) bool { return b.Name == n.Name && b.Bridge != nil })
		}
	}
	return true
}

// OwnerOf returns the virtual machine as the owner of what one of its pod's interfaces has.
func (v *VMI) OwnerOf(ifName ident.IfName) lease.Owner {
	_, lasting := v.networkOf(ifName)
	return lease.Owner{Kind: lease.VM, Namespace: v.Namespace, Name: v.Name, Interface: lasting}
}

// GuestAddresses returns what the guest has behind one of its pod's interfaces.
func (v *VMI) GuestAddresses(ifName ident.IfName) []netip.Addr {
	network, _ := v.networkOf(ifName)
	for _, i := range v.Status.Interfaces {
		if i.Name == network && network != "" {
			return parseAddresses(i.IPs...)
		}
	}
	return nil
}

// CanMigrate goes by KubeVirt's own condition.
func (v *VMI) CanMigrate() bool {
	for _, c := range v.Status.Conditions {
		if c.Type == "LiveMigratable" {
			return c.Status == metav1.ConditionTrue
		}
	}
	return false
}

// Migration is KubeVirt's VirtualMachineInstanceMigration.
//
// +kubebuilder:object:root=true
type Migration struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              MigrationSpec   `json:"spec"`
	Status            MigrationStatus `json:"status"`
}

// MigrationSpec names the VMI that moves.
type MigrationSpec struct {
	VMIName string `json:"vmiName"`
}

// MigrationStatus says how far it has come.
type MigrationStatus struct {
	Phase string `json:"phase"`
}

// IsFinished reports whether it has succeeded or failed.
func (m *Migration) IsFinished() bool {
	return m.Status.Phase == "Succeeded" || m.Status.Phase == "Failed"
}
