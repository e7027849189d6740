// Package overlap finds the ranges of several nodes that share addresses.
package overlap

import (
	"fmt"
	"slices"
	"strings"

	"go4.org/netipx"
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
		strings.Join(o.Networks, " and "), o.Addresses, SomeOf(o.Nodes))
}

// SomeOf names the first few, and counts the rest.
func SomeOf(names []string) string {
	const most = 5
	text := strings.Join(names[:min(len(names), most)], ", ")
	if len(names) > most {
		text += fmt.Sprintf(" and %d more", len(names)-most)
	}
	return text
}

// Ranges are those of all nodes.
type Ranges []nodeRange

type nodeRange struct {
	netipx.IPRange
	node, network string
}

// Add takes ranges as FIRST-LAST, and passes over any other text.
func (all *Ranges) Add(node, network string, ranges []string) {
	for _, text := range ranges {
		if r, err := netipx.ParseIPRange(text); err == nil {
			*all = append(*all, nodeRange{r, node, network})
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
