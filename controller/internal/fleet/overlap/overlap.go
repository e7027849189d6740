// Package overlap finds the ranges of several nodes that share addresses.
package overlap

import (
	"fmt"
	"slices"
	"strings"

	"go4.org/netipx"

	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Overlap is one group of such ranges. The fields are documented output.
type Overlap struct {
	// Addresses is the span that they cover together, as FIRST-LAST.
	Addresses string   `json:"addresses"`
	Networks  []string `json:"networks"`
	Nodes     []string `json:"nodes"`
}

// Remedy is for any of them.
const Remedy = "if their pods can reach each other, give each node a range of its own"

func (o Overlap) String() string {
	return fmt.Sprintf("the ranges of %s overlap in %s on nodes %s",
		strings.Join(o.Networks, " and "), o.Addresses, table.SomeOf(o.Nodes))
}

// Ranges are those of all nodes.
type Ranges []nodeRange

type nodeRange struct {
	netipx.IPRange
	node, network string
}

// Add takes those of a node's networks that could give another node's pod its address.
// It leaves out a network that stays inside its node, and a range set with no pod on it.
func (all *Ranges) Add(node string, status output.Status) {
	for _, network := range status.Networks {
		for _, set := range network.RangeSets {
			if !network.Outward || set.Used == 0 {
				continue
			}
			for _, text := range set.Ranges {
				if r, err := netipx.ParseIPRange(text); err == nil {
					*all = append(*all, nodeRange{r, node, string(network.Network)})
				}
			}
		}
	}
}

// Find returns one Overlap for a range that every node has, and not one for each pair of nodes.
func (all Ranges) Find() []Overlap {
	slices.SortFunc(all, func(a, b nodeRange) int { return a.From().Compare(b.From()) })
	overlaps := []Overlap{}
	for len(all) > 0 {
		var nodes, networks []string
		first, last := all[0].From(), all[0].To()
		for ; len(all) > 0 && !last.Less(all[0].From()); all = all[1:] {
			nodes = append(nodes, all[0].node)
			networks = append(networks, all[0].network)
			if last.Less(all[0].To()) {
				last = all[0].To()
			}
		}
		slices.Sort(nodes)
		slices.Sort(networks)
		nodes = slices.Compact(nodes)
		if len(nodes) > 1 {
			overlaps = append(overlaps, Overlap{first.String() + "-" + last.String(), slices.Compact(networks), nodes})
		}
	}
	return overlaps
}
