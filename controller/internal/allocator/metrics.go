package allocator

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/ipamlocal/ipam-local/controller/internal/pool"
)

// Metrics returns the collectors that describe the Allocator and its pools.
func (a *Allocator) Metrics(pools []pool.Pool) []prometheus.Collector {
	const namespace = "ipam_controller"
	gauge := func(name, help string, labels prometheus.Labels, value func() float64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Namespace: namespace, Name: name, Help: help, ConstLabels: labels}, value)
	}
	counter := func(name, help string, value func() uint64) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts{Namespace: namespace, Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	all := []prometheus.Collector{
		counter("assignments_total", "Nodes that were given their CIDRs.", a.assignments.Load),
		counter("releases_total", "Nodes whose blocks were freed.", a.releases.Load),
		gauge("overlapping_nodes", "Nodes that share addresses with another Node or with the services.", nil, func() float64 { return float64(a.ledger.Overlapping()) }),
		gauge("waiting_nodes", "Nodes whose assignment has failed and will be tried again.", nil, func() float64 {
			a.mu.Lock()
			defer a.mu.Unlock()
			return float64(len(a.waiting))
		}),
	}
	for _, p := range pools {
		labels := prometheus.Labels{"pool": p.CIDR.String()}
		all = append(all,
			gauge("capacity_blocks", "Blocks in the pool.", labels, p.Capacity),
			gauge("used_blocks", "Blocks of the pool that Nodes or services hold.", labels, func() float64 { return a.ledger.Used(p) }))
	}
	return all
}
