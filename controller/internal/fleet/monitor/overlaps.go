package monitor

import (
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/overlap"
)

// markOverlaps tells each node whose range another node has too, which neither agent can see.
func markOverlaps(all []*node) {
	var ranges overlap.Ranges
	for _, n := range all {
		ranges.Add(n.name, n.snapshot().last.State.Status())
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
