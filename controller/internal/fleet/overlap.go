package fleet

import (
	"fmt"
	"slices"
	"strings"

	"go4.org/netipx"
)

// Overlap is ranges of several nodes that share addresses. The fields are documented output.
type Overlap struct {
	// Addresses is the span that they cover together, as FIRST-LAST.
	Addresses string   `json:"addresses"`
	Networks  []string `json:"networks"`
	Nodes     []string `json:"nodes"`
}

func (o Overlap) String() string {
	return fmt.Sprintf("the ranges of %s overlap in %s on nodes %s; "+
		"if their pods can reach each other, give each node a range of its own",
		strings.Join(o.Networks, " and "), o.Addresses, someOf(o.Nodes))
}

func someOf(names []string) string {
	const most = 5
	text := strings.Join(names[:min(len(names), most)], ", ")
	if len(names) > most {
		text += fmt.Sprintf(" and %d more", len(names)-most)
	}
	return text
}

// Overlaps finds them in the answers to status. One range that every node has is one
// Overlap, and not one for each pair of nodes.
func Overlaps(answers []Answer) []Overlap {
	type nodeRange struct {
		netipx.IPRange
		node, network string
	}
	var ranges []nodeRange
	for node, status := range results[statusResult](answers) {
		for _, network := range status.Networks {
			for _, set := range network.RangeSets {
				for _, text := range set.Ranges {
					if r, err := netipx.ParseIPRange(text); err == nil {
						ranges = append(ranges, nodeRange{r, node, network.Network})
					}
				}
			}
		}
	}
	slices.SortFunc(ranges, func(a, b nodeRange) int { return a.From().Compare(b.From()) })
	overlaps := []Overlap{}
	for len(ranges) > 0 {
		var o Overlap
		first, last := ranges[0].From(), ranges[0].To()
		for ; len(ranges) > 0 && !last.Less(ranges[0].From()); ranges = ranges[1:] {
			o.Nodes, o.Networks = append(o.Nodes, ranges[0].node), append(o.Networks, ranges[0].network)
			if last.Less(ranges[0].To()) {
				last = ranges[0].To()
			}
		}
		slices.Sort(o.Nodes)
		slices.Sort(o.Networks)
		o.Nodes, o.Networks = slices.Compact(o.Nodes), slices.Compact(o.Networks)
		if o.Addresses = first.String() + "-" + last.String(); len(o.Nodes) > 1 {
			overlaps = append(overlaps, o)
		}
	}
	return overlaps
}
