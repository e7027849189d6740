// Package metrics describes a run's outcome to Prometheus: in a file for node_exporter's
// textfile collector, or through the agent. No metric has a pod's name.
package metrics

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// Prefix starts every metric's name.
const Prefix = "ipam_gc_"

// Run is one run's outcome. It is plain data, so that a run can hand it to the agent.
type Run struct {
	Networks  []Network
	Actions   map[gc.Action]int
	Succeeded bool
	// BrokenDefaults is whether the plugin ignores the node's defaults file.
	BrokenDefaults bool
	Ended          time.Time
	Took           time.Duration
}

// Network is how full a network is, and what has happened to it.
type Network struct {
	DataDir, Name, SharedRange string
	Sets                       []Set
	Verdicts                   map[gc.Verdict]int
	Orphans                    int
	Counters                   map[eventlog.Counter]uint64
}

// Set counts the addresses of a range set.
type Set struct{ Capacity, Used, Cooling, Free, SetAside float64 }

// Label makes a directory's name a label, which must be UTF-8.
func Label(name string) string { return strings.ToValidUTF8(name, "\ufffd") }

// Networks takes from usage what the metrics need.
func Networks(usage []node.Usage) []Network {
	networks := make([]Network, len(usage))
	for i, u := range usage {
		n := Network{DataDir: Label(u.Store.DataDir()), Name: Label(string(u.Store.Network())), Verdicts: u.Verdicts,
			SharedRange: string(u.SharedRange), Orphans: u.Orphans, Counters: u.Counters}
		for _, s := range u.Sets {
			set := Set{Used: float64(s.Used), Cooling: float64(s.Cooling), SetAside: float64(s.SetAside)}
			set.Capacity, _ = s.Capacity.Float64()
			set.Free, _ = s.Free.Float64()
			n.Sets = append(n.Sets, set)
		}
		networks[i] = n
	}
	return networks
}

// Totals is what carries on from run to run.
type Totals struct{ Releases, Restores, Teardowns, LastSuccess float64 }

// Add counts a run.
func (t *Totals) Add(run Run) {
	t.Releases += float64(run.Actions[gc.Released])
	t.Restores += float64(run.Actions[gc.Restored])
	t.Teardowns += float64(run.Actions[gc.TornDown])
	if run.Succeeded {
		t.LastSuccess = float64(run.Ended.Unix())
	}
}

// Registry is a set of metrics whose names all get the [Prefix].
type Registry struct{ *prometheus.Registry }

// Gauge registers one.
func (r Registry) Gauge(name, help string, labels ...string) *prometheus.GaugeVec {
	g := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: Prefix + name, Help: help}, labels)
	r.MustRegister(g)
	return g
}

// Counter registers one.
func (r Registry) Counter(name, help string, labels ...string) *prometheus.CounterVec {
	c := prometheus.NewCounterVec(prometheus.CounterOpts{Name: Prefix + name, Help: help}, labels)
	r.MustRegister(c)
	return c
}

// Bool is 1 or 0.
func Bool(set bool) float64 {
	if set {
		return 1
	}
	return 0
}

// Describe returns the metrics of the last run, whose counts totals already has.
func Describe(run Run, totals Totals) Registry {
	r := Registry{prometheus.NewRegistry()}
	r.Counter("releases_total", "Leaked reservations freed.").WithLabelValues().Add(totals.Releases)
	r.Counter("restores_total", "Missing reservations restored.").WithLabelValues().Add(totals.Restores)
	r.Counter("teardowns_total", "Reservations ended by tearing down an orphan.").
		WithLabelValues().Add(totals.Teardowns)
	r.Gauge("last_run_success", "Whether the last run met no error.").WithLabelValues().Set(Bool(run.Succeeded))
	r.Gauge("last_success_timestamp_seconds", "When a run last met no error, or 0.").
		WithLabelValues().Set(totals.LastSuccess)
	r.Gauge("last_run_timestamp_seconds", "When the last run ended.").
		WithLabelValues().Set(float64(max(run.Ended.Unix(), 0)))
	r.Gauge("last_run_duration_seconds", "How long the last run took.").WithLabelValues().Set(run.Took.Seconds())
	r.Gauge("defaults_file_broken", "Whether the node's defaults file is ignored for a fault in it.").WithLabelValues().
		Set(Bool(run.BrokenDefaults))
	r.describeNetworks(run.Networks)
	return r
}

func (r Registry) describeNetworks(networks []Network) {
	labels := func(more ...string) []string { return slices.Concat([]string{"data_dir", "network"}, more) }
	var (
		capacity  = r.Gauge("capacity_addresses", "Addresses that a range set can hand out.", labels("range_set")...)
		addresses = r.Gauge("addresses", "Addresses of a range set by state: used, cooling or free.",
			labels("range_set", "state")...)
		setAside = r.Gauge("set_aside_addresses", "Free addresses that are set aside for a pod's name.",
			labels("range_set")...)
		shared    = r.Gauge("shared_range_info", "The shared range that a network uses, of which it counts only this node's part. Always 1.", labels("range")...)
		verdicts  = r.Gauge("reservations", "Reservations that the run left, by verdict.", labels("verdict")...)
		conflicts = r.Gauge("conflicts", "Addresses that have two users, or one who is not their owner.", labels()...)
		orphans   = r.Gauge("orphans", "Reservations held by sandboxes that the runtime has forgotten.", labels()...)
		reclaims  = r.Counter("plugin_reclaims_total", "Attachments of dead sandboxes that the plugin freed in an ADD.",
			labels()...)
		lostDELs = r.Counter("lost_dels_total",
			"Attachments that outlived their sandbox, and that the plugin or the collector then freed.", labels()...)
		failedLooks = r.Counter("failed_looks_total", "ADDs that went on without a whole answer from the kernel.",
			labels()...)
		refusals = r.Counter("refused_adds_total", "ADDs that the plugin refused, by cause.", labels("cause")...)
	)
	for _, n := range networks {
		if n.SharedRange != "" {
			shared.WithLabelValues(n.DataDir, n.Name, Label(n.SharedRange)).Set(1)
		}
		for i, s := range n.Sets {
			set := strconv.Itoa(i)
			capacity.WithLabelValues(n.DataDir, n.Name, set).Set(s.Capacity)
			addresses.WithLabelValues(n.DataDir, n.Name, set, "used").Set(s.Used)
			addresses.WithLabelValues(n.DataDir, n.Name, set, "cooling").Set(s.Cooling)
			addresses.WithLabelValues(n.DataDir, n.Name, set, "free").Set(s.Free)
			setAside.WithLabelValues(n.DataDir, n.Name, set).Set(s.SetAside)
		}
		for _, v := range []gc.Verdict{gc.Live, gc.Held, gc.Young, gc.Leaked, gc.Foreign,
			gc.Unverified} {
			verdicts.WithLabelValues(n.DataDir, n.Name, string(v)).Set(float64(n.Verdicts[v]))
		}
		conflicts.WithLabelValues(n.DataDir, n.Name).Set(float64(n.Verdicts[gc.Conflict]))
		orphans.WithLabelValues(n.DataDir, n.Name).Set(float64(n.Orphans))
		reclaims.WithLabelValues(n.DataDir, n.Name).Add(float64(n.Counters[eventlog.Reclaims]))
		lostDELs.WithLabelValues(n.DataDir, n.Name).Add(float64(n.Counters[eventlog.LostDELs]))
		failedLooks.WithLabelValues(n.DataDir, n.Name).Add(float64(n.Counters[eventlog.FailedLooks]))
		for _, cause := range eventlog.Refusals() {
			refusals.WithLabelValues(n.DataDir, n.Name, string(cause)).Add(float64(n.Counters[cause]))
		}
	}
}
