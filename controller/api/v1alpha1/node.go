package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// IPAMNode is what a node's ipam-agent has told ipam-monitor. It has its Node's name, and names no pod but the agent's.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:printcolumn:name=Usage,type=string,JSONPath=.status.summary.usage
// +kubebuilder:printcolumn:name=Used,type=integer,JSONPath=.status.summary.used
// +kubebuilder:printcolumn:name=Free,type=string,JSONPath=.status.summary.free
// +kubebuilder:printcolumn:name=Leaked,type=integer,JSONPath=.status.summary.leaked
// +kubebuilder:printcolumn:name=Problems,type=integer,JSONPath=.status.summary.problems
// +kubebuilder:printcolumn:name=Mode,type=string,JSONPath=.status.mode
// +kubebuilder:printcolumn:name=Plugin,type=string,JSONPath=.status.plugin.name
// +kubebuilder:printcolumn:name=Agent,type=string,JSONPath=.status.agent
// +kubebuilder:printcolumn:name=Changed,type=date,JSONPath=.status.changed
// +kubebuilder:printcolumn:name=Cooling,type=integer,JSONPath=.status.summary.cooling,priority=1
// +kubebuilder:printcolumn:name=Orphans,type=integer,JSONPath=.status.summary.orphans,priority=1
// +kubebuilder:printcolumn:name=Conflicts,type=integer,JSONPath=.status.summary.conflicts,priority=1
// +kubebuilder:printcolumn:name=Range,type=string,JSONPath=.status.summary.range,priority=1
// +kubebuilder:printcolumn:name=Version,type=string,JSONPath=.status.version,priority=1
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=.status.message,priority=1
type IPAMNode struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	// Status is the node's state, as the monitor last wrote it.
	// +optional
	Status NodeStatus `json:"status"`
}

// NodeStatus has the node's own state only while its agent answers.
//
// +structType=atomic
type NodeStatus struct {
	// Agent is how the monitor fares with the node's agent.
	// +optional
	Agent AgentState `json:"agent"`
	// Pod is the agent's.
	Pod string `json:"pod,omitempty"`
	// Message is what most needs an admin's eye.
	Message string `json:"message,omitempty"`
	// Changed is when the monitor last wrote this.
	// +optional
	Changed metav1.Time `json:"changed,omitzero"`
	// Summary has the columns of kubectl get. Its counts of addresses are those of the fullest range set.
	Summary          *NodeSummary `json:"summary,omitempty"`
	*nodestate.State `json:",inline"`
}

// AgentState is how the monitor fares with a node's agent.
//
// +kubebuilder:validation:Enum=Answering;Absent;Silent;Garbled
type AgentState string

// Its values.
const (
	Answering AgentState = "Answering"
	Absent    AgentState = "Absent"
	Silent    AgentState = "Silent"
	Garbled   AgentState = "Garbled"
)

// NodeSummary has the columns of kubectl get.
type NodeSummary struct {
	// Usage is the share of the addresses that are used or cooling.
	Usage string `json:"usage,omitempty"`
	// Used counts those that are reserved.
	Used int `json:"used"`
	// Cooling counts those that are withheld for the cooldown.
	Cooling int `json:"cooling"`
	// Free counts the rest.
	Free string `json:"free,omitempty"`
	// Range has the ranges of the set.
	Range string `json:"range,omitempty"`
	// Leaked counts the node's reservations whose sandboxes are gone.
	Leaked int `json:"leaked"`
	// Orphans counts the sandboxes that the runtime has forgotten.
	Orphans int `json:"orphans"`
	// Conflicts counts the addresses that have two holders.
	Conflicts int `json:"conflicts"`
	// Problems counts what ipam-gc check has found.
	Problems int `json:"problems"`
}
