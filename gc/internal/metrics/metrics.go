// Package metrics writes a run's outcome for node_exporter's textfile collector.
package metrics

import (
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

const (
	prefix      = "ipam_gc_"
	lastSuccess = "last_success_timestamp_seconds"
	maxFile     = 16 << 20
)

// Run is what is written.
type Run struct {
	Usage     []node.Usage
	Actions   map[gc.Action]int
	Succeeded bool
	Ended     time.Time
	Took      time.Duration
}

// Write replaces the file by rename. The totals and the time of the last success
// carry on from the old file, which is their only store.
func Write(path string, run Run) error {
	if _, err := os.Stat(filepath.Dir(path)); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("--metrics-file %s: the directory does not exist; use node_exporter's textfile directory", path)
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() { // a rename would replace even /dev/null
		return fmt.Errorf("--metrics-file %s is not a regular file; name one such as ipam-gc.prom", path)
	}
	// Runs that overlap take turns, so that neither's releases are lost. Whoever
	// else locks the directory may cost us a count, but may not hang us.
	if dir, err := os.Open(filepath.Dir(path)); err == nil {
		defer dir.Close()
		for try := 0; try < 100 && unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil; try++ {
			time.Sleep(10 * time.Millisecond)
		}
	}
	old, _ := textfile.Read(path, maxFile)
	registry := prometheus.NewRegistry()
	describeRun(registry, run, carried(string(old)))
	describeNetworks(registry, run.Usage)
	if err := prometheus.WriteToTextfile(path, registry); err != nil {
		return fmt.Errorf("write --metrics-file %s: %w", path, err)
	}
	return nil
}

// carried reads the samples that have no labels.
func carried(text string) map[string]float64 {
	samples := map[string]float64{}
	for line := range strings.Lines(text) {
		name, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		if value, err := strconv.ParseFloat(number, 64); err == nil && value >= 0 && value < 1<<53 {
			samples[strings.TrimPrefix(name, prefix)] = value
		}
	}
	return samples
}

func describeRun(registry *prometheus.Registry, run Run, old map[string]float64) {
	total := func(name, help string, action gc.Action) {
		c := prometheus.NewCounter(prometheus.CounterOpts{Name: prefix + name, Help: help})
		c.Add(old[name] + float64(run.Actions[action]))
		registry.MustRegister(c)
	}
	total("releases_total", "Leaked reservations freed.", gc.Released)
	total("restores_total", "Missing reservations restored.", gc.Restored)
	total("teardowns_total", "Reservations ended by tearing down an orphan.", gc.TornDown)

	succeeded, successAt := 0.0, old[lastSuccess]
	if run.Succeeded {
		succeeded, successAt = 1, float64(run.Ended.Unix())
	}
	gauge(registry, "last_run_success", "Whether the last run met no error.").WithLabelValues().Set(succeeded)
	gauge(registry, lastSuccess, "When a run last met no error, or 0.").WithLabelValues().Set(successAt)
	gauge(registry, "last_run_timestamp_seconds", "When the last run ended.").WithLabelValues().Set(float64(run.Ended.Unix()))
	gauge(registry, "last_run_duration_seconds", "How long the last run took.").WithLabelValues().Set(run.Took.Seconds())
}

func gauge(registry *prometheus.Registry, name, help string, labels ...string) *prometheus.GaugeVec {
	g := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: prefix + name, Help: help}, labels)
	registry.MustRegister(g)
	return g
}

func describeNetworks(registry *prometheus.Registry, usage []node.Usage) {
	perNetwork := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return gauge(registry, name, help, slices.Concat([]string{"data_dir", "network"}, labels)...)
	}
	var (
		capacity  = perNetwork("capacity_addresses", "Addresses that a range set can hand out.", "range_set")
		addresses = perNetwork("addresses", "Addresses of a range set by state: used, cooling or free.", "range_set", "state")
		verdicts  = perNetwork("reservations", "Reservations that the run left, by verdict.", "verdict")
		conflicts = perNetwork("conflicts", "Addresses that have two users, or one who is not their owner.")
		orphans   = perNetwork("orphans", "Reservations held by sandboxes that the runtime has forgotten.")
	)
	float := func(n *big.Int) float64 { f, _ := n.Float64(); return f }
	// A label must be UTF-8, and a directory's name need not be.
	label := func(s string) string { return strings.ToValidUTF8(s, "\ufffd") }
	for _, u := range usage {
		dir, name := label(u.Store.DataDir()), label(string(u.Store.Network()))
		for i, s := range u.Sets {
			set := strconv.Itoa(i)
			capacity.WithLabelValues(dir, name, set).Set(float(s.Capacity))
			addresses.WithLabelValues(dir, name, set, "used").Set(float64(s.Used))
			addresses.WithLabelValues(dir, name, set, "cooling").Set(float64(s.Cooling))
			addresses.WithLabelValues(dir, name, set, "free").Set(float(s.Free))
		}
		for _, v := range []gc.Verdict{gc.Live, gc.Held, gc.Young, gc.Leaked, gc.Foreign, gc.Unverified} {
			verdicts.WithLabelValues(dir, name, string(v)).Set(float64(u.Verdicts[v]))
		}
		conflicts.WithLabelValues(dir, name).Set(float64(u.Verdicts[gc.Conflict]))
		orphans.WithLabelValues(dir, name).Set(float64(u.Orphans))
	}
}
