package allocator

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

func rangeGauge(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("ipam_monitor_shared_"+name, help, append([]string{"range"}, labels...), nil)
}

var (
	addresses   = rangeGauge("addresses", "The addresses of the fullest range set in a zone of a shared range, by state.", "zone", "state")
	capacity    = rangeGauge("capacity_addresses", "How many that range set has there.", "zone")
	stoppedVMs  = rangeGauge("stopped_vm_addresses", "Those of the set-aside that stopped virtual machines keep.", "zone")
	byNamespace = rangeGauge("namespace_addresses", "The addresses of a shared range that the pods of a namespace have.", "pod_namespace")
	conflicts   = rangeGauge("conflicts", "The addresses of a shared range that have two holders.")
	ready       = rangeGauge("ready", "Whether new leases are made from a shared range.")
)

// Describe implements prometheus.Collector.
func (a *Allocator) Describe(to chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{addresses, capacity, stoppedVMs, byNamespace, conflicts, ready} {
		to <- desc
	}
}

// Collect implements prometheus.Collector. Only a monitor that leads has any series, and while that serves nobody it has only "ready".
func (a *Allocator) Collect(to chan<- prometheus.Metric) {
	a.mu.Lock()
	reports, all := a.reports, a.view.Ranges()
	a.mu.Unlock()
	for _, r := range all {
		isReady := reports[ident.RangeName(r.Name)].Status.Ready
		to <- prometheus.MustNewConstMetric(ready, prometheus.GaugeValue, map[bool]float64{true: 1}[isReady], r.Name)
	}
	for name, report := range reports {
		gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
			// A node could list a namespace whose name is not text. That series is left out.
			if metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value, append([]string{string(name)}, labels...)...); err == nil {
				to <- metric
			}
		}
		zones := report.Status.Zones
		if len(zones) == 0 {
			zones = []v1alpha1.Zone{{Counts: report.Status.Counts}}
		}
		for _, z := range zones {
			size, _ := strconv.ParseFloat(z.Capacity, 64) // both are our own numbers
			free, _ := strconv.ParseFloat(z.Free, 64)
			gauge(capacity, size, z.Name)
			gauge(addresses, free, z.Name, "free")
			gauge(stoppedVMs, float64(z.StoppedVMs), z.Name)
			for state, count := range map[string]int{
				"used": z.Used, "spare": z.Spare, "cooling": z.Cooling, "set-aside": z.SetAside, "stranded": z.Stranded, "occupied": z.Occupied,
			} {
				gauge(addresses, float64(count), z.Name, state)
			}
		}
		for namespace, count := range report.ByNamespace {
			gauge(byNamespace, float64(count), namespace)
		}
		gauge(conflicts, float64(report.Status.Conflicts))
	}
}
