package monitor

import (
	"maps"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	agentUp = prometheus.NewDesc("ipam_monitor_agent_up",
		"Whether the node's agent answers. A node that has never had an agent has no series.", []string{"node"}, nil)
	underPressure = prometheus.NewDesc("ipam_monitor_pod_address_pressure",
		"Whether a new pod on the node would get no address.", []string{"node"}, nil)
)

// Describe implements prometheus.Collector.
func (m *Monitor) Describe(to chan<- *prometheus.Desc) {
	to <- agentUp
	to <- underPressure
	m.evicted.Describe(to)
}

// Collect implements prometheus.Collector. A node's series go with the Node, so a cluster may shrink unalarmed.
func (m *Monitor) Collect(to chan<- prometheus.Metric) {
	m.mu.Lock()
	all := slices.Collect(maps.Values(m.nodes))
	m.mu.Unlock()
	for _, n := range all {
		t := n.snapshot()
		if t.last.Agent == "" && t.failure.Pod == "" {
			continue
		}
		flags := map[*prometheus.Desc]bool{agentUp: t.failure.Agent == "", underPressure: t.pressure == pressed}
		for desc, set := range flags {
			to <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, map[bool]float64{true: 1}[set], n.name)
		}
	}
	m.evicted.Collect(to)
}
