package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/gc/internal/turnover"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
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
	mux.Handle("GET /metrics", promhttp.HandlerFor(prometheus.GathererFunc(a.gather),
		promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true}))
	mux.HandleFunc("GET "+nodestate.Path, a.serveState)
	mux.HandleFunc("GET "+turnoverPath, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(turnoverReply{a.turnover.Seen(), a.Mode}) // the caller may have gone
	})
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

// turnoverPath is for the commands that run in the agent's pod.
const turnoverPath = "/turnover"

type turnoverReply struct {
	Seen turnover.Seen
	Mode Mode
}

// AskOwnAgent returns what the agent has seen, and whether it is meant to change nothing.
// Outside its pod there is none.
func AskOwnAgent(ctx context.Context) (seen turnover.Seen, observing bool) {
	address := os.Getenv(addressVariable)
	if address == "" {
		return nil, false
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+turnoverPath, nil)
	if err != nil {
		return nil, false
	}
	response, err := new(http.Transport).RoundTrip(request) // with no proxy
	if err != nil {
		return nil, false
	}
	defer response.Body.Close()
	var reply turnoverReply
	_ = json.NewDecoder(response.Body).Decode(&reply) // then nothing has been seen
	return reply.Seen, reply.Mode == Observe
}

func (a *Agent) gather() ([]*dto.MetricFamily, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	run := a.last.Run
	run.Networks = a.recount().metrics
	r, plugin := metrics.Describe(run, a.totals), a.last.Plugin
	r.Gauge("agent_info", "The agent's mode and version. Always 1.", "mode", "version").
		WithLabelValues(string(a.Mode), release.Version).Set(1)
	r.Counter("plugin_drifts_total", "Times that something put stock host-local back in ipam-local's place.").
		WithLabelValues().Add(a.drifts)
	r.Gauge("plugin_last_drift_timestamp_seconds", "When the agent last found that, or 0.").
		WithLabelValues().Set(float64(max(a.lastDrift.Unix(), 0)))
	if plugin.HostLocal.Kind != "" {
		r.Gauge("plugin_info", "Which plugin the runtime runs as host-local. Always 1.", "plugin", "version").
			WithLabelValues(string(plugin.HostLocal.Kind), plugin.HostLocal.Version).Set(1)
		r.Gauge("plugin_drift", "Whether ipam-local should be in host-local's place, and is not.").WithLabelValues().
			Set(metrics.Bool(plugin.Drifted() || (a.Mode == Replace && plugin.HostLocal.Kind != swap.Ours)))
	}
	return r.Gather()
}
