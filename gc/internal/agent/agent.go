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
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

const (
	// stopTime is how long a run has after SIGTERM, to finish its batch or its DEL.
	stopTime = 10 * time.Second
	// mostStuck limits the runs that even SIGKILL has not ended.
	mostStuck = 3
)

// Agent runs collections and serves their metrics.
type Agent struct {
	Mode nodestate.Mode
	// RunArgs make this program do one run and print an [Outcome].
	RunArgs              []string
	Interval, RunTimeout time.Duration
	Log                  io.Writer
	// History gets a line for each event, if it is set.
	History io.Writer

	probes chan struct{}

	unfinished atomic.Int32

	mu        sync.Mutex
	last      Outcome
	totals    metrics.Totals
	drifts    float64
	lastDrift time.Time
	// unreported is whether the last run ended with no outcome, so that found is from an earlier one.
	unreported bool
	// ready is whether the last run reported, and left the plugin as the mode asks.
	ready bool
	// lastTurn is when the loop last went round.
	lastTurn time.Time
	// found is from the last run or probe, which ended at lastLook.
	found    Findings
	lastLook time.Time
	counts   counts
}

// Run serves on listener and collects until ctx ends. It leaves the plugin as it is
// then, so that a restart or an upgrade of the agent changes nothing for pods.
func (a *Agent) Run(ctx context.Context, listener net.Listener) error {
	a.lastTurn, a.probes = time.Now(), make(chan struct{}, 1)
	if a.History != nil {
		ctx, stop := context.WithCancel(ctx)
		var printing sync.WaitGroup
		printing.Go(func() { a.printHistory(ctx) })
		defer printing.Wait()
		defer stop()
	}
	server := a.server()
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	defer server.Close()
	for {
		start := time.Now()
		outcome, err := a.runOnce(ctx, a.RunArgs)
		if err != nil && ctx.Err() == nil {
			fmt.Fprintln(a.Log, "ipam-gc: agent:", err)
		}
		a.note(outcome, err == nil, start)
		debug.FreeOSMemory() // the agent is idle nearly all the time
		for next := time.After(a.Interval); next != nil; {
			select {
			case <-ctx.Done():
				return nil
			case err := <-served:
				return fmt.Errorf("serve metrics: %w", err)
			case <-a.probes:
				a.probe(ctx)
			case <-next:
				next = nil
			}
		}
	}
}

// ProbeFlag makes a run change nothing, and print only its [Findings].
const ProbeFlag = "probe"

func (a *Agent) askForProbe() {
	select {
	case a.probes <- struct{}{}:
	default: // one has been asked for
	}
}

func (a *Agent) probe(ctx context.Context) {
	outcome, err := a.runOnce(ctx, append(slices.Clone(a.RunArgs), "--"+ProbeFlag))
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lastLook = time.Now()
	if err == nil {
		a.take(outcome.Findings)
	}
}

// take is called with a.mu held.
func (a *Agent) take(f Findings) {
	a.found = f
	a.lastLook, a.counts = time.Now(), counts{}
	select {
	case <-a.probes: // it was asked for before these findings
	default:
	}
	a.recount()
}

// runOnce fails only if the run gave no outcome. A run logs its own errors.
func (a *Agent) runOnce(ctx context.Context, args []string) (outcome Outcome, err error) {
	if a.unfinished.Load() >= mostStuck {
		return outcome, errors.New("earlier runs are stuck in the kernel, so no other is started")
	}
	ctx, cancel := context.WithTimeout(ctx, a.RunTimeout)
	defer cancel()
	var stdout bytes.Buffer
	cmd := exec.CommandContext(ctx, "/proc/self/exe", args...)
	cmd.Args[0], cmd.Stdout, cmd.Stderr = os.Args[0], &stdout, a.Log
	rehearsals, _ := json.Marshal(Findings{Rehearsals: a.found.Rehearsals}) // only this goroutine changes them
	cmd.Stdin = bytes.NewReader(rehearsals)
	cmd.Env = append(os.Environ(), OnHostVariable+"=1")
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = min(stopTime, a.RunTimeout)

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
	}
	if ctx.Err() != nil {
		return Outcome{}, fmt.Errorf("a run took over --run-timeout %s, and was ended", a.RunTimeout)
	}
	return Outcome{}, fmt.Errorf("a run ended with no outcome: %w", err)
}

// note keeps the last known state of the networks if the run did not report.
func (a *Agent) note(outcome Outcome, reported bool, start time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !reported {
		outcome = a.last
		outcome.Run = metrics.Run{BrokenDefaults: outcome.BrokenDefaults, Ended: time.Now(), Took: time.Since(start)}
	}
	// Drift that nothing mends is one drift, however many runs see it.
	if reported && outcome.Drifted && !a.last.Plugin.Drifted() {
		a.drifts, a.lastDrift = a.drifts+1, time.Now()
	}
	a.totals.Add(outcome.Run)
	a.unreported = !reported
	a.counts = counts{}
	a.last, a.ready, a.lastTurn = outcome, reported && outcome.PluginFailure == "", time.Now()
	if reported {
		a.take(outcome.Findings)
	}
}
