package output

import (
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// History is the output of history.
type History struct {
	Outcome
	At    *time.Time `json:"at"`
	Notes []string   `json:"notes"`
	// The lists come last, so that a writer can add their rows one at a time.
	Holdings []Holding `json:"holdings,omitzero"`
	Nearest  []Holding `json:"nearest,omitzero"`
	Refusals []Refusal `json:"refusals,omitzero"`
}

// Source is the network that a row is of. Node is set only in a saved log, and in answers from one.
type Source struct {
	Node    string        `json:"node,omitempty"`
	Network ident.Network `json:"network"`
	DataDir string        `json:"dataDir"`
}

// Holding is the time during which one owner had one address.
type Holding struct {
	Source
	Address     netip.Addr        `json:"address"`
	Owner       ident.ContainerID `json:"owner"`
	IfName      ident.IfName      `json:"ifName"`
	Pod         *Pod              `json:"pod"`
	From        time.Time         `json:"from"`
	To          *time.Time        `json:"to"`
	Approximate bool              `json:"approximate"`
	Observed    bool              `json:"observed"`
	EndedBy     eventlog.Actor    `json:"endedBy"`
	Why         string            `json:"why"`
}

// Refusal is an ADD that was refused.
type Refusal struct {
	Source
	Time  time.Time         `json:"time"`
	Owner ident.ContainerID `json:"owner"`
	Pod   *Pod              `json:"pod"`
	Cause string            `json:"cause"`
}
