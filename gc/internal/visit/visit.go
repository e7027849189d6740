// Package visit is one look at a node: it finds the networks, runs the collector on them, and checks the node.
// Each command makes one visit, and so does each run of the agent.
package visit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/cnicache"
	"github.com/ipamlocal/ipam-local/gc/cri"
	"github.com/ipamlocal/ipam-local/gc/hostport"
	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/internal/teardown"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/progress"
	"github.com/ipamlocal/ipam-local/store"
)

// Plan is what the flags ask of a visit.
type Plan struct {
	Search                      node.Search
	Runtimes                    *cri.Runtimes
	Timeout, Grace, OrphanGrace time.Duration
	NoRuntime, DryRun, Teardown bool
	// Observing is whether an agent watches the node, and is meant to change nothing.
	Observing bool
	// Reader is who will type the commands in the advice.
	Reader advice.Reader
	// Stderr gets what the CNI plugins print in a replayed DEL.
	Stderr io.Writer
}

// Visit is what has been found so far.
type Visit struct {
	Plan
	Clock  store.Clock
	Node   *node.Node
	Report *gc.Report
	// host is nil until something has needed it.
	host *check.Host
	// Rehearsals are those that need not be repeated.
	Rehearsals rehearsal.Memory
	// RuntimeAbsent is whether the host turned out to have no CRI runtime.
	RuntimeAbsent bool
	// Err is all that has gone wrong.
	Err error

	started time.Time
}

// Begin reads nothing yet.
func Begin(plan Plan) *Visit {
	return &Visit{Plan: plan, Clock: store.SystemClock(), Report: new(gc.Report), Rehearsals: rehearsal.Memory{},
		started: time.Now()}
}

// Discover finds the node's networks, where the runtime says that they are.
func (v *Visit) Discover(ctx context.Context) {
	if !v.NoRuntime {
		v.Search.Runtime = v.Runtimes.Info(ctx)
	}
	v.DiscoverFiles()
}

// DiscoverFiles is [Visit.Discover] for a command that must work while the runtime hangs.
func (v *Visit) DiscoverFiles() {
	v.Search.Clock = v.Clock
	v.Node, v.Err = node.Discover(v.Search)
	for flag, dir := range map[string]string{"cni-conf-dir": v.Search.ConfDir, "cni-cache-dir": v.Search.CacheDir} {
		if _, err := os.Stat(dir); dir != "" && err != nil {
			v.Node.Warnings = append(v.Node.Warnings, fmt.Errorf("--%s: %w", flag, err))
		}
	}
}

// Work is what is asked of the collector, such as [gc.Collector.Survey].
type Work func(*gc.Collector, context.Context) *gc.Report

// Collect does the work on the networks that were discovered. line may be nil.
func (v *Visit) Collect(ctx context.Context, do Work, line *progress.Line) {
	if v.Err != nil && len(v.Node.Networks) == 0 {
		return // a wrong path or name is the whole story
	}
	collector := &gc.Collector{
		Targets: v.Node.Targets(), Cache: v.Node.Cache, Kernel: kernel.New(), Clock: v.Clock,
		Grace: v.Grace, OrphanGrace: v.OrphanGrace, LockTimeout: v.Timeout, LookTimeout: v.Timeout, DryRun: v.DryRun,
		Progress: func(network store.Network, done, total int) { line.Counting(string(network))(done, total) },
		Sleep: func(ctx context.Context, d time.Duration) error {
			line.Set("waiting for any CNI call in flight, to look again")
			return gc.Sleep(ctx, d)
		},
	}
	v.RuntimeAbsent = !v.NoRuntime && v.Node.Runtime.Name == "" && v.Runtimes.Absent(ctx) && !v.Node.ShowsKubernetes(ctx)
	if !v.KernelOnly() {
		collector.Runtime = v.Runtimes
	}
	collector.ReadCache = cnicache.Reader(v.Node.CacheDirs...)
	collector.RemoveHostPorts = hostport.Remover{
		ConfDirs: v.Node.ConfDirs, BinDirs: v.Node.EveryBinDir, Timeout: v.Timeout, Stderr: v.Stderr,
	}.Remove
	if v.Teardown {
		collector.Teardown = teardown.Replayer{
			ConfDirs: v.Node.ConfDirs, BinDirs: v.Node.EveryBinDir, Timeout: v.Timeout, Stderr: v.Stderr,
		}.Sandbox
	}
	v.Report = do(collector, ctx)
	report.AddAdvice(v.Report, v.Reader)
	v.Err = errors.Join(v.Err, v.Report.Err(), ctx.Err())
}

// KernelOnly reports whether the collector did without a runtime.
func (v *Visit) KernelOnly() bool { return v.NoRuntime || v.RuntimeAbsent }

// Check goes by what [Visit.Collect] has found.
func (v *Visit) Check(ctx context.Context, plugin output.Installed) *check.Result {
	result := check.NewResult(v.Reader)
	result.Node(check.Facts{
		Context: ctx, Node: v.Node, Report: v.Report, Plugin: plugin, Host: v.Host(), NoRuntime: v.KernelOnly(),
		Rehearsals: v.Rehearsals, Now: v.Clock(), Kubelet: check.ReadKubelet(), Observing: v.Observing,
	})
	return result
}

// Measure describes the run that has just ended.
func (v *Visit) Measure() metrics.Run {
	_, actions := report.Findings{Report: v.Report}.Tally()
	return metrics.Run{
		Networks: metrics.Networks(v.Node.Measure(v.Report)), Actions: actions, Succeeded: v.Err == nil,
		BrokenDefaults: len(v.Node.DefaultsErrors) > 0, Ended: time.Now(), Took: time.Since(v.started),
	}
}

// IsOutward reports whether a network's addresses are seen on other nodes, which must then not have its range.
func (v *Visit) IsOutward(u node.Usage) bool {
	if u.SharedRange != "" { // every node is meant to have it
		return false
	}
	// EKS gives every node the same range for its pods' way out, and translates those addresses.
	isEgress := func(c node.Config) bool {
		return c.Network == u.Store.Network() && strings.HasPrefix(c.Main, "egress-")
	}
	if slices.ContainsFunc(v.Node.Configs, isEgress) {
		return false
	}
	return u.Configured || !v.Host().StaysInside(u.Link)
}

// Host returns the node's own network, which it reads once.
func (v *Visit) Host() *check.Host {
	if v.host == nil {
		var err error
		if v.host, err = check.ReadHost(); err != nil {
			v.Err = errors.Join(v.Err, fmt.Errorf("read the host's links and routes: %w", err))
		}
	}
	return v.host
}
