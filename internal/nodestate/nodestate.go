// Package nodestate is what an agent tells the monitor, which copies it into the node's IPAMNode. It names no pod.
// The fields are documented output, and where ipam-gc status or check has the same fact, they have its name.
//
// +kubebuilder:validation:Optional
package nodestate

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Path is where the agent serves a [State], on its port "metrics".
const Path = "/node"

// Limits keep one node from filling the monitor's memory, or the cluster's database.
const (
	MaxSize        = 256 << 10
	maxNetworks    = 32
	maxItems       = 16
	maxName        = 128
	maxText        = 600
	maxRemedyLines = 4
)

// Mode is how much the agent changes on its node.
type Mode string

// The modes. Collect does what Observe does and more, and Replace more than that.
const (
	Observe Mode = "observe"
	Collect Mode = "collect"
	Replace Mode = "replace"
	// Leave is the last before an uninstall. It puts host-local back, unless the node's config needs ipam-local.
	Leave Mode = "leave"
)

// Supply is what a new pod would meet.
//
// +kubebuilder:validation:Enum=available;unknown;cooling;none
type Supply string

// The supplies, from the best to the worst.
const (
	Available Supply = "available"
	// Unknown is a range that looks full, while the agent has yet to see whether ADD would heal it.
	Unknown Supply = "unknown"
	// Cooling is a range whose only free addresses are withheld for now.
	Cooling Supply = "cooling"
	None    Supply = "none"
)

// Worse returns the worse of a and b.
func Worse(a, b Supply) Supply {
	order := []Supply{Available, Unknown, Cooling, None}
	return order[max(slices.Index(order, a), slices.Index(order, b), 0)]
}

// State is one node's.
type State struct {
	// Node is the name of the node that says this. Another machine may have a dead node's IP address.
	Node string `json:"node,omitempty"`
	// Version is the agent's.
	Version string `json:"version"`
	// Mode is how much the agent changes on its node.
	Mode Mode `json:"mode"`
	// Plugin is what the runtime runs as host-local.
	Plugin Plugin `json:"plugin"`
	// Supply is what a new pod would meet on the runtime's own pod network.
	Supply Supply `json:"supply"`
	// LastGrant is when the newest reservation of that network was made, by the node's clock.
	// It is set if Supply is None, and only the monitor sees it.
	// +kubebuilder:validation:Schemaless
	// +kubebuilder:validation:Type=string
	LastGrant time.Time `json:"lastGrant,omitzero"`
	// Networks are the node's, with the pod network first.
	Networks []Network `json:"networks"`
	// Problems are what ipam-gc check has found.
	Problems []output.Problem `json:"problems"`
	// Warnings are what it has found that stops no pod yet.
	Warnings []output.Problem `json:"warnings"`
	// Skipped says what it could not look at.
	Skipped []string `json:"skipped,omitempty"`
}

// DeepCopy is for the generated code of the IPAMNode.
func (s *State) DeepCopy() *State {
	copied := new(State)
	text, _ := json.Marshal(s) // it has nothing that could fail
	_ = json.Unmarshal(text, copied)
	return copied
}

// Plugin is what the runtime runs as host-local.
type Plugin struct {
	// Name is host-local or ipam-local.
	Name string `json:"name"`
	// Version is that of the binary.
	Version string `json:"version"`
	// Drifts counts how often something has put stock back since the agent started.
	Drifts int `json:"drifts"`
	// Failure says why the plugin or its defaults are not what the agent's mode asks for.
	Failure string `json:"failure,omitempty"`
	// Kept says why an agent that is being uninstalled has left ipam-local in place.
	Kept string `json:"kept,omitempty"`
}

// Network is one of the node's.
type Network struct {
	// Name is that of the CNI network.
	Name string `json:"network"`
	// DataDir is where the node keeps its reservations.
	DataDir string `json:"dataDir"`
	// ForPods is whether it is the runtime's own pod network.
	ForPods bool `json:"forPods"`
	// SharedRange names the IPAMRange that it uses. Its counts are then only this node's part.
	SharedRange string `json:"sharedRange,omitempty"`
	// Outward is whether its pods can reach other nodes, which must then not use the same range.
	Outward bool `json:"outward,omitempty"`
	// Supply is what a new pod would meet.
	Supply Supply `json:"supply"`
	// Settings are ipam-local's keys, as they are in force.
	Settings []output.Setting `json:"settings,omitempty"`
	// Sets are its range sets.
	Sets []Set `json:"rangeSets"`
	// Verdicts counts the reservations by their verdicts.
	Verdicts map[string]int `json:"verdicts"`
	// Orphans counts the sandboxes that the runtime has forgotten.
	Orphans int `json:"orphans"`
}

// Set is one range set.
type Set struct {
	// Ranges are its ranges, as FIRST-LAST.
	Ranges []string `json:"ranges"`
	// Capacity is how many addresses it has. It is a decimal number, which for IPv6 is too large for JSON's.
	Capacity string `json:"capacity"`
	// Used counts those that are reserved.
	Used int `json:"used"`
	// Cooling counts those that are withheld for the cooldown.
	Cooling int `json:"cooling"`
	// Free is the rest, also as a decimal number.
	Free string `json:"free"`
}

// Usage is the share that is used or cooling.
func (s Set) Usage() float64 {
	if capacity, _ := strconv.ParseFloat(s.Capacity, 64); capacity >= 1 {
		return min(max(float64(s.Used+s.Cooling)/capacity, 0), 1)
	}
	return 0
}

// Clip cuts text short, and leaves nothing in it that a terminal would act on.
func Clip(text string) string { return clip(text, maxText) }

func clip(text string, most int) string {
	text = table.Escape(text[:min(len(text), 4*most)])
	if len(text) > most {
		return strings.ToValidUTF8(text[:most-3], "") + "..."
	}
	return text
}

func clipNames(names ...*string) {
	for _, name := range names {
		*name = clip(*name, maxName)
	}
}

func first[T Network | Set | output.Setting | output.Problem | string](list []T, most int) []T {
	return append([]T{}, list[:min(len(list), most)]...)
}

// Clipped returns a copy that is within the limits.
func (s State) Clipped() State {
	s.Mode = Mode(clip(string(s.Mode), maxName))
	s.Node = Clip(s.Node)
	clipNames(&s.Version, &s.Plugin.Name, &s.Plugin.Version)
	s.Plugin.Failure, s.Plugin.Kept, s.Supply = Clip(s.Plugin.Failure), Clip(s.Plugin.Kept), Worse(s.Supply, Available)
	s.Networks = first(s.Networks, maxNetworks)
	s.Problems, s.Warnings = clipProblems(s.Problems), clipProblems(s.Warnings)
	s.Skipped = first(s.Skipped, maxItems)
	for i := range s.Skipped {
		s.Skipped[i] = Clip(s.Skipped[i])
	}
	for i := range s.Networks {
		s.Networks[i].clip()
	}
	return s
}

func (n *Network) clip() {
	clipNames(&n.Name, &n.DataDir, &n.SharedRange)
	n.Supply, n.Settings, n.Sets = Worse(n.Supply, Available), first(n.Settings, maxItems), first(n.Sets, maxItems)
	for i := range n.Settings {
		clipNames(&n.Settings[i].Key, &n.Settings[i].Value, &n.Settings[i].Origin)
	}
	for i := range n.Sets {
		set := &n.Sets[i]
		set.Ranges = first(set.Ranges, maxItems)
		for j := range set.Ranges {
			clipNames(&set.Ranges[j])
		}
		clipNames(&set.Capacity, &set.Free)
	}
	verdicts := map[string]int{}
	for _, name := range first(slices.Sorted(maps.Keys(n.Verdicts)), maxItems) {
		verdicts[clip(name, maxName)] = n.Verdicts[name]
	}
	n.Verdicts = verdicts
}

func clipProblems(problems []output.Problem) []output.Problem {
	problems = first(problems, maxItems)
	for i := range problems {
		p := &problems[i]
		p.Code = output.Code(clip(string(p.Code), maxName))
		clipNames(&p.File, &p.Key)
		lines := first(strings.Split(p.Remedy, "\n"), maxRemedyLines)
		for j := range lines {
			lines[j] = Clip(lines[j])
		}
		p.Message = Clip(p.Message)
		p.Remedy = strings.Join(lines, "\n")
	}
	return problems
}

// Count adds up a verdict over the networks.
func (s State) Count(verdict string) (n int) {
	for _, network := range s.Networks {
		n += network.Verdicts[verdict]
	}
	return n
}

// Orphans adds them up over the networks.
func (s State) Orphans() (n int) {
	for _, network := range s.Networks {
		n += network.Orphans
	}
	return n
}

// Fullest returns the range set that will run out first: of the pod network, if that is known. It leaves out shared ranges.
func (s State) Fullest() (network Network, set Set, found bool) {
	for _, n := range s.Networks {
		if n.SharedRange != "" {
			continue
		}
		for _, candidate := range n.Sets {
			if !found || (n.ForPods && !network.ForPods) ||
				(n.ForPods == network.ForPods && candidate.Usage() > set.Usage()) {
				network, set, found = n, candidate, true
			}
		}
	}
	return network, set, found
}
