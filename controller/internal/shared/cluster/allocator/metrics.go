package allocator

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
)

func rangeGauge(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("ipam_monitor_shared_"+name, help, append([]string{"range"}, labels...), nil)
}

var (
	addresses = rangeGauge("addresses", "The addresses of a shared range's fullest range set, by state.", "state")
	capacity  = rangeGauge("capacity_addresses", "How many that range set has.")
	conflicts = rangeGauge("conflicts", "The addresses of a shared range that have two holders.")
	ready     = rangeGauge("ready", "Whether new leases are made from a shared range.")
)

// Describe implements prometheus.Collector.
func (l *Lender) Describe(to chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{addresses, capacity, conflicts, ready} {
		to <- desc
	}
}

// Collect implements prometheus.Collector. Only the monitor that leads has any series.
func (l *Lender) Collect(to chan<- prometheus.Metric) {
	l.mu.Lock()
	statuses := l.statuses
	l.mu.Unlock()
	for name, s := range statuses {
		gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
			to <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, append([]string{string(name)}, labels...)...)
		}
		size, _ := strconv.ParseFloat(s.Capacity, 64) // both are our own numbers
		free, _ := strconv.ParseFloat(s.Free, 64)
		gauge(capacity, size)
		gauge(addresses, free, "free")
		for state, count := range map[string]int{
			"used": s.Used, "spare": s.Spare, "cooling": s.Cooling, "set-aside": s.SetAside, "stranded": s.Stranded,
		} {
			gauge(addresses, float64(count), state)
		}
		gauge(conflicts, float64(s.Conflicts))
		gauge(ready, map[bool]float64{true: 1}[s.Ready])
	}
}
