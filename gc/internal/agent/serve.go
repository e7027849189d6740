package agent

import (
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/release"
)

func (a *Agent) handler() http.Handler {
	probe := func(failure string, passes func() bool) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			a.mu.Lock()
			passed := passes()
			a.mu.Unlock()
			if passed {
				fmt.Fprintln(w, "ok")
			} else {
				http.Error(w, failure, http.StatusServiceUnavailable)
			}
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(prometheus.GathererFunc(a.gather), promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true}))
	// A run that fails is for the alerts to report. A restart would not mend it.
	mux.Handle("GET /healthz", probe("the loop has stopped", func() bool { return time.Since(a.lastTurn) < 2*(a.Interval+a.RunTimeout+stopTime) }))
	mux.Handle("GET /readyz", probe("the last run did not report, or could not set the plugin up; see the log", func() bool { return a.ready }))
	return mux
}

func (a *Agent) gather() ([]*dto.MetricFamily, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	r, plugin := metrics.Describe(a.last.Run, a.totals), a.last.Plugin
	r.Gauge("agent_info", "The agent's mode and version. Always 1.", "mode", "version").WithLabelValues(string(a.Mode), release.Version).Set(1)
	r.Counter("plugin_drifts_total", "Times that something put stock host-local back in ipam-local's place.").WithLabelValues().Add(a.drifts)
	r.Gauge("plugin_last_drift_timestamp_seconds", "When the agent last found that, or 0.").WithLabelValues().Set(float64(max(a.lastDrift.Unix(), 0)))
	if plugin.HostLocal.Kind != "" {
		r.Gauge("plugin_info", "Which plugin the runtime runs as host-local. Always 1.", "plugin", "version").
			WithLabelValues(string(plugin.HostLocal.Kind), plugin.HostLocal.Version).Set(1)
		r.Gauge("plugin_drift", "Whether ipam-local should be in host-local's place, and is not.").WithLabelValues().
			Set(metrics.Bool(plugin.Drifted() || (a.Mode == Replace && plugin.HostLocal.Kind != swap.Ours)))
	}
	return r.Gather()
}
