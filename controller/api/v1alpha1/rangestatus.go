package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// RangeStatus is what the monitor has counted and found. Its own counts are those of the range set, and the zone, that will run out first.
type RangeStatus struct {
	// ObservedGeneration is that of the spec which the monitor has read.
	// +optional
	ObservedGeneration int64 `json:"observedGeneration"`
	// Ready is whether new leases are made.
	// +optional
	Ready bool `json:"ready"`
	// Message says why they are not, or else is the first warning.
	Message string `json:"message,omitempty"`
	// Warnings are the messages of the conditions that need an admin's eye.
	Warnings []string `json:"warnings,omitempty"`
	// Conditions are Ready, Conflict, Stranded, Full, Overlap, Occupied, Unguarded, OldMask and LinkProbed.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`

	Counts `json:",inline"`
	// Zones has the counts of each nodeSelector, if the spec has any.
	Zones []Zone `json:"zones,omitempty"`
	// Whereabouts counts what that IPAM has allocated. Those that are not leased are among the used.
	// +optional
	Whereabouts int `json:"whereabouts"`
	// Unguarded counts the leases that lack a placeholder in one of whereabouts' pools.
	// +optional
	Unguarded int `json:"unguarded"`
	// Outside counts the leases of addresses that are given only on request, or no longer.
	// +optional
	Outside int `json:"outside"`
	// Conflicts counts the addresses with two holders.
	// +optional
	Conflicts int `json:"conflicts"`
	// VMs counts the addresses of virtual machines, of every family.
	VMs int `json:"vms,omitempty"`

	// GoneNodes are the last few that had addresses of the range and have been deleted. Their history has gone with them.
	GoneNodes []GoneNode `json:"goneNodes,omitempty"`

	// PodsRead is the value that the annotation ipam-local.dev/read-pods had when the monitor last leased what the Pods show.
	PodsRead string `json:"podsRead,omitempty"`
	// Echoes are addresses that pods have given up within the hour. The link is not asked about
	// them, since a switch may go on answering. They are kept here for the next monitor.
	Echoes []Echoes `json:"echoes,omitempty"`
}

// Counts say what the addresses are doing.
type Counts struct {
	// Capacity is how many there are. It is a decimal number, which for IPv6 is too large for JSON's.
	// +optional
	Capacity string `json:"capacity"`
	// Free is how many nothing has, also as a decimal number.
	// +optional
	Free string `json:"free"`
	// Used are those of pods, of Nodes and routers, and of other ranges on the link.
	// +optional
	Used int `json:"used"`
	// Spare are ready on a node for its next pod.
	// +optional
	Spare int `json:"spare"`
	// Cooling are withheld for the cooldown.
	// +optional
	Cooling int `json:"cooling"`
	// SetAside are kept for a pod's name, or for a stopped virtual machine.
	// +optional
	SetAside int `json:"setAside"`
	// StoppedVMs are those of the set-aside that no other pod can get.
	// +optional
	StoppedVMs int `json:"stoppedVMs"`
	// Stranded are leased to nodes that are out of touch, or that await a fence.
	// +optional
	Stranded int `json:"stranded"`
	// Occupied are those for which something on the link answers.
	// +optional
	Occupied int `json:"occupied"`
}

// Zone is the ranges that have one nodeSelector.
type Zone struct {
	// Name is the selector, as KEY=VALUE with commas between. It is empty for the ranges that have none.
	// +optional
	Name   string `json:"name"`
	Counts `json:",inline"`
}

// GoneNode is one that has been deleted.
type GoneNode struct {
	// Name is the node's.
	Name string `json:"name"`
	// Since is when the monitor first missed it.
	Since metav1.Time `json:"since"`
}

// Echoes are addresses that were given up at about one time.
type Echoes struct {
	// Until is when the link is asked about them again.
	Until Instant `json:"until"`
	// Addresses are spans, as FIRST-LAST.
	Addresses []string `json:"addresses"`
}

// The types of a range's conditions. Ready and LinkProbed are True when all is well, and the others False.
const (
	Ready        = "Ready"
	HasConflict  = "Conflict"
	HasStranded  = "Stranded"
	IsFull       = "Full"
	HasOverlap   = "Overlap"
	HasOccupied  = "Occupied"
	HasUnguarded = "Unguarded"
	HasOldMask   = "OldMask"
	LinkProbed   = "LinkProbed"
)

// The reasons for which LinkProbed is False.
const (
	TurnedOff = "TurnedOff"
	InDoubt   = "InDoubt"
)

// The reasons of the condition Ready.
const (
	Serving = "Serving"
	// InvalidSpec is the only one that an edit of the range mends.
	InvalidSpec    = "InvalidSpec"
	BeingDeleted   = "BeingDeleted"
	BeingRemoved   = "Closed"
	Listing        = "Listing"
	AwaitingNodes  = "AwaitingNodes"
	ReadingPods    = "ReadingPods"
	AwaitingPools  = "AwaitingPools"
	MonitorStopped = "MonitorStopped"
)
