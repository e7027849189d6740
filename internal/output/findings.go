package output

import (
	"net/netip"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Verdict and Action have the values of the types with those names in package gc.
type (
	Verdict string
	Action  string
)

// Findings is the output of a run, of list and of release.
type Findings struct {
	Outcome
	DryRun   bool            `json:"dryRun"`
	Verdicts map[Verdict]int `json:"verdicts"`
	Actions  map[Action]int  `json:"actions"`
	// Withheld is only in the output of list.
	Withheld []Withheld `json:"withheld,omitempty"`
	// Replays has each removal of a dead sandbox's host ports.
	Replays []Replay `json:"replays,omitempty"`
	// Findings comes last, so that a writer can add them one at a time.
	Findings []Finding `json:"findings,omitempty"`
}

// Finding is the verdict on one address.
type Finding struct {
	Network    ident.Network     `json:"network"`
	DataDir    string            `json:"dataDir"`
	Address    netip.Addr        `json:"address"`
	Owner      ident.ContainerID `json:"owner"`
	IfName     ident.IfName      `json:"ifName"`
	Pod        *Pod              `json:"pod"`
	AgeSeconds int64             `json:"ageSeconds"`
	Verdict    Verdict           `json:"verdict"`
	Reason     string            `json:"reason"`
	Orphan     bool              `json:"orphan"`
	Action     Action            `json:"action"`
}

// Replay is one removal of a dead sandbox's host ports.
type Replay struct {
	Network   ident.Network     `json:"network"`
	DataDir   string            `json:"dataDir"`
	Addresses []netip.Addr      `json:"addresses"`
	Owner     ident.ContainerID `json:"owner"`
	Pod       *Pod              `json:"pod"`
	Action    Action            `json:"action"`
	Error     string            `json:"error,omitempty"`
}

// State is why an address with no file is not the next to be given.
type State string

// The states.
const (
	Cooling  State = "cooling"
	SetAside State = "set-aside"
)

// Withheld is an address that is cooling or set aside.
type Withheld struct {
	Network     ident.Network     `json:"network"`
	DataDir     string            `json:"dataDir"`
	Address     netip.Addr        `json:"address"`
	State       State             `json:"state"`
	LeftSeconds int64             `json:"leftSeconds"`
	Owner       ident.ContainerID `json:"owner"`
	Pod         *Pod              `json:"pod"`
}
