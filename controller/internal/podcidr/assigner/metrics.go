package assigner

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
)

// Metrics returns the collectors that describe the Assigner and its pools.
func (a *Assigner) Metrics() []prometheus.Collector {
	const namespace = "ipam_controller"
	gauge := func(name, help string, labels prometheus.Labels, value func() float64) prometheus.Collector {
		options := prometheus.GaugeOpts{Namespace: namespace, Name: name, Help: help, ConstLabels: labels}
		return prometheus.NewGaugeFunc(options, value)
	}
	counter := func(name, help string, value func() uint64) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts{Namespace: namespace, Name: name, Help: help},
			func() float64 { return float64(value()) })
	}
	all := []prometheus.Collector{
		counter("assignments_total", "Nodes that were given their CIDRs.", a.assignments.Load),
		counter("releases_total", "Nodes whose blocks were freed.", a.releases.Load),
		gauge("overlapping_nodes", "Nodes that share addresses with another Node or with the services.", nil,
			func() float64 { return float64(a.ledger.Overlapping()) }),
		gauge("waiting_nodes", "Nodes that have no CIDRs yet, and will be tried again.", nil, func() float64 {
			a.mu.Lock()
			defer a.mu.Unlock()
			return float64(len(a.waiting))
		}),
	}
	counted := map[netip.Prefix]bool{}
	for at, p := range a.Pools {
		hasFallback := 0.0
		if slices.ContainsFunc(a.Pools[at+1:], func(later cidrpool.Pool) bool { return later.Selects(p.Selector) }) {
			hasFallback = 1
		}
		byName := prometheus.Labels{"pool": p.Name}
		fullest := func() cidrpool.Use {
			return slices.MinFunc(a.ledger.UseOf(p), func(x, y cidrpool.Use) int { return cmp.Compare(x.Left, y.Left) })
		}
		all = append(all,
			gauge("pool_has_fallback", "1 if a later pool selects every Node that this one does.", byName,
				func() float64 { return hasFallback }),
			gauge("pool_nodes", "Nodes that have a block of the pool.", byName,
				func() float64 { return float64(fullest().Nodes) }),
			gauge("pool_nodes_left", "How many more Nodes fit. With auto, Nodes as large as the pool's largest.",
				byName,
				func() float64 { return fullest().Left }))
		for i, r := range p.Ranges {
			if counted[r.CIDR] {
				continue
			}
			counted[r.CIDR] = true
			byCIDR := prometheus.Labels{"pool": r.CIDR.String()}
			cut := func() cidrpool.Range { return a.ledger.UseOf(p)[i].Range }
			all = append(all,
				gauge("capacity_blocks", "Blocks in the pool.", byCIDR, func() float64 { return cut().Capacity() }),
				gauge("used_blocks", "Blocks of the pool that Nodes or services hold.", byCIDR,
					func() float64 { return a.ledger.Used(cut()) }))
		}
	}
	return all
}
