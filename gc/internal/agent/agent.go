// Package agent is the process of the DaemonSet. It starts each collection as a child
// process, so that each begins from fresh state, and one that hangs or crashes ends
// only itself.
package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
)

const (
	// stopTime is how long a run has after SIGTERM, to finish its batch or its DEL.
	stopTime = 10 * time.Second
	// mostStuck limits the runs that even SIGKILL has not ended.
	mostStuck = 3
)

// Agent runs collections and serves their metrics.
type Agent struct {
	Mode Mode
	// RunArgs make this program do one run and print an [Outcome].
	RunArgs              []string
	Interval, RunTimeout time.Duration
	Log                  io.Writer

	unfinished atomic.Int32

	mu        sync.Mutex
	last      Outcome
	totals    metrics.Totals
	drifts    float64
	lastDrift time.Time
	// ready is whether the last run reported, and left the plugin as the mode asks.
	ready bool
	// lastTurn is when the loop last went round.
	lastTurn time.Time
}

// Run serves on listener and collects until ctx ends. It leaves the plugin as it is
// then, so that a restart or an upgrade of the agent changes nothing for pods.
func (a *Agent) Run(ctx context.Context, listener net.Listener) error {
	a.lastTurn = time.Now()
	server := &http.Server{Handler: a.handler(), ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	defer server.Close()
	for {
		start := time.Now()
		outcome, err := a.runOnce(ctx)
		if err != nil && ctx.Err() == nil {
			fmt.Fprintln(a.Log, "ipam-gc: agent:", err)
		}
		a.note(outcome, err == nil, start)
		debug.FreeOSMemory() // the agent is idle nearly all the time
		select {
		case <-ctx.Done():
			return nil
		case err := <-served:
			return fmt.Errorf("serve metrics: %w", err)
		case <-time.After(a.Interval):
		}
	}
}

// runOnce fails only if the run gave no outcome. A run logs its own errors.
func (a *Agent) runOnce(ctx context.Context) (outcome Outcome, err error) {
	if a.unfinished.Load() >= mostStuck {
		return outcome, errors.New("earlier runs are stuck in the kernel, so no other is started")
	}
	ctx, cancel := context.WithTimeout(ctx, a.RunTimeout)
	defer cancel()
	var stdout bytes.Buffer
	cmd := exec.CommandContext(ctx, "/proc/self/exe", a.RunArgs...)
	cmd.Args[0], cmd.Env, cmd.Stdout, cmd.Stderr = os.Args[0], append(os.Environ(), OnHostVariable+"=1"), &stdout, a.Log
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, min(stopTime, a.RunTimeout)

	ended := make(chan error, 1)
	a.unfinished.Add(1)
	go func() { err := cmd.Run(); a.unfinished.Add(-1); ended <- err }()
	select {
	case err = <-ended:
	case <-time.After(a.RunTimeout + 2*cmd.WaitDelay):
		return outcome, errors.New("a run is stuck in the kernel, and has been left behind")
	}
	if json.Unmarshal(stdout.Bytes(), &outcome) == nil {
		return outcome, nil
	} else if ctx.Err() != nil {
		return Outcome{}, fmt.Errorf("a run took over --run-timeout %s, and was ended", a.RunTimeout)
	}
	return Outcome{}, fmt.Errorf("a run ended with no outcome: %w", err)
}

// note keeps the last known state of the networks if the run did not report.
func (a *Agent) note(outcome Outcome, reported bool, start time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !reported {
		outcome = Outcome{Plugin: a.last.Plugin, Drifted: a.last.Drifted, Run: metrics.Run{Networks: a.last.Networks, Ended: time.Now(), Took: time.Since(start)}}
	}
	// Drift that nothing mends is one drift, however many runs see it.
	if reported && outcome.Drifted && !a.last.Plugin.Drifted() {
		a.drifts, a.lastDrift = a.drifts+1, time.Now()
	}
	a.totals.Add(outcome.Run)
	a.last, a.ready, a.lastTurn = outcome, reported && !outcome.PluginFailed, time.Now()
}
