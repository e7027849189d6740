package monitor

import (
	"maps"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

func nodeGauge(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("ipam_monitor_"+name, help, []string{"node"}, nil)
}

var (
	agentUp       = nodeGauge("agent_up", "Whether the node's agent answers. A node that has never had an agent has no series.")
	underPressure = nodeGauge("pod_address_pressure", "Whether a new pod on the node would get no address.")
	tainted       = nodeGauge("tainted", "Whether the node has the monitor's taint.")
	rangeOverlap  = nodeGauge("range_overlap", "Whether another node hands out addresses from a range that this node uses.")
)

// Describe implements prometheus.Collector.
func (m *Monitor) Describe(to chan<- *prometheus.Desc) {
	to <- agentUp
	to <- underPressure
	to <- tainted
	to <- rangeOverlap
	m.evicted.Describe(to)
}

// Collect implements prometheus.Collector. A node's series go with the Node, so a cluster may shrink unalarmed.
func (m *Monitor) Collect(to chan<- prometheus.Metric) {
	m.mu.Lock()
	all := slices.Collect(maps.Values(m.nodes))
	m.mu.Unlock()
	for _, n := range all {
		n.mu.Lock()
		t, isTainted := n.tracker, n.isTainted
		n.mu.Unlock()
		if t.last.Agent == "" && t.failure.Pod == "" {
			continue
		}
		flags := map[*prometheus.Desc]bool{
			agentUp: t.failure.Agent == "", underPressure: t.pressure == pressed, tainted: isTainted, rangeOverlap: t.overlap != "",
		}
		for desc, set := range flags {
			to <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, map[bool]float64{true: 1}[set], n.name)
		}
	}
	m.evicted.Collect(to)
}
