// Package lease has what the plugin, the agent and the cluster's programs all say about a shared range's leases.
package lease

import (
	"net/netip"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// RequestID names one request for addresses. A leaser never uses one twice, and never opens a closed request again.
type RequestID string

// Network is one of a node's that uses a shared range.
type Network struct {
	Range   ident.RangeName `json:"range"`
	Name    ident.Network   `json:"network"`
	DataDir string          `json:"dataDir"`
}

// Identity says which boot of which machine a node is.
type Identity struct {
	Boot string `json:"boot"`
	// Machine is empty if nothing tells this machine from another.
	Machine string `json:"machine,omitempty"`
}

// Need is what one ADD lacks: an address from every range set.
type Need struct {
	Network
	// Addresses are those that the pod asks for.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// Follower is set if the range is sticky, and the pod's name may come back.
	Follower ident.Follower `json:"pod,omitempty"`
}

// Outcome is what has come of a request.
type Outcome string

// The outcomes. All but Waiting are final.
const (
	Granted Outcome = "Granted"
	// Waiting says what the request waits for, in case the ADD gives up.
	Waiting Outcome = "Waiting"
	Full    Outcome = "Full"
	Cooling Outcome = "Cooling"
	// InUse is a requested address that a pod has.
	InUse Outcome = "InUse"
	// Invalid is a range that does not exist, is being deleted or has a bad spec.
	Invalid Outcome = "Invalid"
)

// Answer is an outcome, with its reason in words.
type Answer struct {
	Outcome Outcome `json:"outcome"`
	Message string  `json:"message,omitempty"`
}

// Path is where the agent serves its [Report], on its port "metrics".
const Path = "/leases"

// MaxReport is room for over 20,000 leases on one node.
const MaxReport = 4 << 20

// Report is the leases that a node has, as its agent reads them. It names no pod.
type Report struct {
	Identity
	Held []Claim `json:"held"`
}

// Claim is one of those.
type Claim struct {
	Network
	Address netip.Addr `json:"address"`
	Request RequestID  `json:"request"`
	// Follows is whether it is kept for one pod's name.
	Follows bool `json:"follows,omitempty"`
}
