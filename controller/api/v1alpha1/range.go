package v1alpha1

import (
	"encoding/json"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

const (
	// Finalizer keeps an IPAMRange for as long as it has leases.
	Finalizer = Group + "/leases"
	// ClosedAnnotation makes a range give no address, and its nodes return what no pod has. The uninstall sets it before it looks for pods.
	ClosedAnnotation = Group + "/closed"
	// ReadPodsAnnotation makes the monitor read the Pods again whenever its value changes. `kubectl ipam adopt` sets it.
	ReadPodsAnnotation = Group + "/read-pods"
	// BeforeAnnotation keeps the ipam object that `kubectl ipam adopt` replaces in a definition. The IPAMRange has it
	// too, for each definition by NAMESPACE/NAME, since an operator that owns a definition overwrites its annotations.
	BeforeAnnotation = Group + "/ipam-before"
)

// IPAMRange is addresses that all nodes share. A network uses it with the key ipam.sharedRange.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z0-9-]{1,63}$')",message="metadata.name must be at most 63 lower-case letters, digits and -"
// +kubebuilder:printcolumn:name=Capacity,type=string,JSONPath=.status.capacity
// +kubebuilder:printcolumn:name=Used,type=integer,JSONPath=.status.used
// +kubebuilder:printcolumn:name=Spare,type=integer,JSONPath=.status.spare
// +kubebuilder:printcolumn:name=Cooling,type=integer,JSONPath=.status.cooling
// +kubebuilder:printcolumn:name=Free,type=string,JSONPath=.status.free
// +kubebuilder:printcolumn:name=Stranded,type=integer,JSONPath=.status.stranded
// +kubebuilder:printcolumn:name=Whereabouts,type=integer,JSONPath=.status.whereabouts
// +kubebuilder:printcolumn:name=Ready,type=boolean,JSONPath=.status.ready
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=.status.message
// +kubebuilder:printcolumn:name=Set-aside,type=integer,JSONPath=.status.setAside,priority=1
// +kubebuilder:printcolumn:name=Outside,type=integer,JSONPath=.status.outside,priority=1
// +kubebuilder:printcolumn:name=Conflicts,type=integer,JSONPath=.status.conflicts,priority=1
// +kubebuilder:printcolumn:name=Occupied,type=integer,JSONPath=.status.occupied,priority=1
// +kubebuilder:printcolumn:name=Stopped-VMs,type=integer,JSONPath=.status.stoppedVMs,priority=1
type IPAMRange struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	// Spec says which addresses it has, and who may have them.
	Spec RangeSpec `json:"spec"`
	// Status is what the monitor has counted and found.
	// +optional
	Status RangeStatus `json:"status,omitzero"`
}

// RangeSpec has keys that mean what they do under ipam in a CNI config, and then those that only a cluster has.
type RangeSpec struct {
	// Ranges are the range sets. A pod gets one address from each.
	// +kubebuilder:validation:MinItems=1
	// +kubebuilder:validation:MaxItems=16
	Ranges []RangeSet `json:"ranges"`
	// Exclude has addresses and CIDRs that no pod gets.
	// +kubebuilder:validation:MaxItems=4096
	Exclude []AddressOrCIDR `json:"exclude,omitempty"`
	// RequestOnly has addresses and CIDRs that go only to a pod that asks for them.
	// +kubebuilder:validation:MaxItems=4096
	RequestOnly []AddressOrCIDR `json:"requestOnly,omitempty"`
	// Cooldown is how long a freed address is withheld, such as 30s, which is the default.
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:Pattern=`^([0-9]+|([0-9]+(\.[0-9]+)?(ms|s|m|h))+|[0-9]+(\.[0-9]+)?d)$`
	Cooldown *intstr.IntOrString `json:"cooldown,omitempty"`
	// Sticky is how long an address is kept for its pod's name after the pod has ended, such as 1h or 7d.
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:Pattern=`^([0-9]+|([0-9]+(\.[0-9]+)?(ms|s|m|h))+|[0-9]+(\.[0-9]+)?d)$`
	Sticky *intstr.IntOrString `json:"sticky,omitempty"`
	// Link is any name for the network's link. Two ranges may give the same address only if both name a link, and the names differ.
	// +kubebuilder:validation:MaxLength=63
	Link string `json:"link,omitempty"`
	// Probe is whether a node asks the link about an address before a pod gets it. The default is true.
	Probe *bool `json:"probe,omitempty"`
	// NamespaceSelector says whose pods get addresses. Without it, those of every namespace do.
	NamespaceSelector *LabelSelector `json:"namespaceSelector,omitempty"`
	// FenceDeletedNodes says that the deletion of a Node proves that its machine is gone.
	FenceDeletedNodes bool `json:"fenceDeletedNodes,omitempty"`
	// Whereabouts lets that IPAM serve the same addresses.
	Whereabouts *Whereabouts `json:"whereabouts,omitempty"`
}

// RangeSet is ranges of one family.
//
// +kubebuilder:validation:MinItems=1
// +kubebuilder:validation:MaxItems=64
type RangeSet []Range

// Range is the part of a subnet that is handed out.
type Range struct {
	// Subnet is a CIDR, and gives a pod its mask.
	// +kubebuilder:validation:MaxLength=49
	// +kubebuilder:validation:XValidation:rule="isCIDR(self) && cidr(self) == cidr(self).masked()",message="want a subnet with no host bits set, such as 10.0.0.0/24"
	Subnet string `json:"subnet"`
	// RangeStart is the first address to hand out. The default is the subnet's first host.
	// +kubebuilder:validation:MaxLength=45
	// +kubebuilder:validation:XValidation:rule="isIP(self)",message="want an address"
	RangeStart string `json:"rangeStart,omitempty"`
	// RangeEnd is the last address to hand out. The default is the subnet's last host.
	// +kubebuilder:validation:MaxLength=45
	// +kubebuilder:validation:XValidation:rule="isIP(self)",message="want an address"
	RangeEnd string `json:"rangeEnd,omitempty"`
	// Gateway is the subnet's first address, unless it is given. With none, no address is kept back.
	// +kubebuilder:validation:MaxLength=45
	// +kubebuilder:validation:XValidation:rule="self == 'none' || isIP(self)",message="want an address, or none"
	Gateway string `json:"gateway,omitempty"`
	// NodeSelector has the labels of the nodes that draw on this range. Without it, all do.
	NodeSelector Labels `json:"nodeSelector,omitempty"`
}

// AddressOrCIDR is an address, or a block of them.
//
// +kubebuilder:validation:MaxLength=49
// +kubebuilder:validation:Pattern=`^[0-9a-fA-F.:]+(/[0-9]+)?$`
type AddressOrCIDR string

// Labels are those that an object must all have.
//
// +kubebuilder:validation:MaxProperties=8
// +kubebuilder:validation:XValidation:rule="self.all(key, !format.qualifiedName().validate(key).hasValue())",message="a key is no label's name"
type Labels map[string]LabelValue

// LabelValue is a label's value.
//
// +kubebuilder:validation:MaxLength=63
// +kubebuilder:validation:Pattern=`^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$`
type LabelValue string

// LabelSelector is Kubernetes' own, with limits that let the API server check it.
type LabelSelector struct {
	// MatchLabels are labels that the object must have.
	MatchLabels Labels `json:"matchLabels,omitempty"`
	// MatchExpressions are further tests that its labels must all pass.
	// +kubebuilder:validation:MaxItems=16
	MatchExpressions []LabelTest `json:"matchExpressions,omitempty"`
}

// LabelTest is about one label.
//
// +kubebuilder:validation:XValidation:rule="(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",message="In and NotIn need values, and the other operators take none"
type LabelTest struct {
	// Key is the label's name.
	// +kubebuilder:validation:MaxLength=317
	// +kubebuilder:validation:XValidation:rule="!format.qualifiedName().validate(self).hasValue()",message="it is no label's name"
	Key string `json:"key"`
	// Operator is In, NotIn, Exists or DoesNotExist.
	// +kubebuilder:validation:Enum=In;NotIn;Exists;DoesNotExist
	Operator metav1.LabelSelectorOperator `json:"operator"`
	// Values are those that In and NotIn compare with.
	// +kubebuilder:validation:MaxItems=256
	Values []LabelValue `json:"values,omitempty"`
}

// Whereabouts says which of that IPAM's pools are of this network.
type Whereabouts struct {
	// Namespace is that of its IPPools.
	// +kubebuilder:default=kube-system
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=63
	Namespace string `json:"namespace,omitempty"`
	// NetworkName is its key network_name.
	// +optional
	// +kubebuilder:default=""
	// +kubebuilder:validation:MaxLength=200
	NetworkName string `json:"networkName"`
}

// AdoptedDefinitions returns what [BeforeAnnotation] says: the earlier ipam object of each, by NAMESPACE/NAME.
func (r *IPAMRange) AdoptedDefinitions() map[string]string {
	before := map[string]string{}
	_ = json.Unmarshal([]byte(r.Annotations[BeforeAnnotation]), &before) // a range that was not adopted has none
	return before
}
