package agent

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/release"
)

// server can be reached by anyone who can reach the node, so no client may take much memory or keep another waiting.
func (a *Agent) server() *http.Server {
	handler := a.handler()
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.ContentLength != 0 { // the server would wait for the body before it answers
				w.Header().Set("Connection", "close")
				http.Error(w, "no request here has a body", http.StatusBadRequest)
				return
			}
			handler.ServeHTTP(w, r)
		}),
		ConnState: new(connections).track, MaxHeaderBytes: 8 << 10,
		ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute,
	}
}

// mostConnections is far above what Prometheus, the monitor and kubelet need.
const mostConnections = 128

// connections are the open ones, the oldest first.
type connections struct {
	mu   sync.Mutex
	open []net.Conn
}

// track closes the oldest to make room for a new one. Refusing the new one would let idle clients shut out a scrape.
func (c *connections) track(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch state {
	case http.StateNew:
		c.open = append(c.open, conn)
	case http.StateClosed:
		c.open = slices.DeleteFunc(c.open, func(other net.Conn) bool { return other == conn })
	default:
	}
	if len(c.open) > mostConnections {
		c.open[0].Close()
		c.open = slices.Delete(c.open, 0, 1)
	}
}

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
	mux.Handle("GET /metrics", promhttp.HandlerFor(prometheus.GathererFunc(a.gather),
		promhttp.HandlerOpts{DisableCompression: true}))
	mux.HandleFunc("GET "+nodestate.Path, a.serveState)
	// A run that fails is for the alerts to report. A restart would not mend it.
	mux.Handle("GET /healthz", probe("the loop has stopped",
		func() bool { return time.Since(a.lastTurn) < 2*(a.Interval+a.RunTimeout+stopTime) }))
	mux.Handle("GET /readyz", probe("the last run did not report, or could not set the plugin up; see the log",
		func() bool { return a.ready }))
	return mux
}

func (a *Agent) serveState(w http.ResponseWriter, _ *http.Request) {
	a.mu.Lock()
	hasRun, state := a.last.Plugin.HostLocal.Kind != "", a.recount().state
	a.mu.Unlock()
	if !hasRun {
		http.Error(w, "its first run has not ended", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(state) // the monitor may have gone
}

func (a *Agent) gather() ([]*dto.MetricFamily, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	run := a.last.Run
	run.Networks = a.recount().metrics
	r, plugin := metrics.Describe(run, a.totals), a.last.Plugin
	r.Gauge("agent_info", "The agent's mode and version. Always 1.", "mode", "version").
		WithLabelValues(string(a.Mode), release.Version).Set(1)
	r.Counter("plugin_drifts_total", "Times that something put host-local back in ipam-local's place.").
		WithLabelValues().Add(a.drifts)
	r.Gauge("plugin_last_drift_timestamp_seconds", "When the agent last found that, or 0.").
		WithLabelValues().Set(float64(max(a.lastDrift.Unix(), 0)))
	if plugin.HostLocal.Kind != "" {
		r.Gauge("plugin_info", "Which plugin the runtime runs as host-local. Always 1.", "plugin", "version").
			WithLabelValues(string(plugin.HostLocal.Kind), plugin.HostLocal.Version).Set(1)
		r.Gauge("plugin_drift", "Whether ipam-local should be in host-local's place, and is not.").WithLabelValues().
			Set(metrics.Bool(plugin.Drifted() || (a.Mode == nodestate.Replace && plugin.HostLocal.Kind != output.IPAMLocal)))
	}
	return r.Gather()
}
