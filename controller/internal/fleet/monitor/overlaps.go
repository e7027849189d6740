package monitor

import (
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/overlap"
)

// markOverlaps tells each node whose range another node has too, which neither agent can see. It leaves out
// a network that stays inside its node, and one with no pod on it.
func markOverlaps(all []*node) {
	var ranges overlap.Ranges
	for _, n := range all {
		for _, network := range n.snapshot().last.State.Networks {
			for _, set := range network.Sets {
				if network.Outward && set.Used > 0 {
					ranges.Add(n.name, network.Name, set.Ranges)
				}
			}
		}
	}
	messages := map[string]string{}
	for _, found := range ranges.Find() {
		message := found.String()
		for _, name := range found.Nodes {
			messages[name] = message
		}
	}
	for _, n := range all {
		n.mu.Lock()
		n.overlap = messages[n.name]
		n.mu.Unlock()
	}
}
