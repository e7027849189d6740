package agent

import (
	"context"
	"errors"
	"fmt"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/gc/internal/visit"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/store"
)

// This file is what the agent's child does, in the host's mounts.

// Findings is what a run, or a probe between runs, has seen.
type Findings struct {
	// Boot is the node's. On a node that is itself a container, the agent's pod sees the machine's instead.
	Boot               store.BootID
	Watched            []Watched
	Problems, Warnings []output.Problem
	// WhileFull has the problems that last only while a network is full, by the network's directory.
	WhileFull map[string][]output.Problem
	Skipped   []string
	// Rehearsals spare the next run those that it would only repeat.
	Rehearsals rehearsal.Memory
}

// Outcome is what one run tells the agent.
type Outcome struct {
	metrics.Run
	Findings
	Plugin output.Installed
	// Drifted is whether the run found that something had put host-local back.
	Drifted bool
	// PluginFailure says why the plugin or its defaults could not be set up or taken out.
	PluginFailure string
	// Kept says why an agent in the mode leave has not put host-local back.
	Kept string
}

// RunOnce sets the plugin up as the wish asks, collects, and checks the node. v.Err has what went wrong.
func RunOnce(ctx context.Context, v *visit.Visit, wish Wish) (outcome Outcome) {
	v.Observing = ChangesNoReservation(wish.Mode)
	v.DryRun = v.Observing
	v.Discover(ctx)
	done, pluginErr := outcome.setUpPlugin(ctx, wish, v.Node, v.Rehearsals)
	for _, line := range done {
		fmt.Fprintln(v.Stderr, table.Escape(line))
	}
	if len(done) > 0 { // the networks now have other settings
		v.Discover(ctx)
	}
	v.Collect(ctx, (*gc.Collector).Collect, nil)
	v.Err = errors.Join(v.Err, pluginErr)
	outcome.Run = v.Measure()
	outcome.Findings = findings(ctx, v, outcome.Plugin)
	return outcome
}

// Probe changes nothing. It leaves any error for the next run to log.
func Probe(ctx context.Context, v *visit.Visit, wish Wish) Findings {
	v.Observing = ChangesNoReservation(wish.Mode)
	v.Discover(ctx)
	v.Collect(ctx, (*gc.Collector).Survey, nil)
	return findings(ctx, v, v.Node.Plugins.Inspect(ctx))
}

func findings(ctx context.Context, v *visit.Visit, plugin output.Installed) Findings {
	result := v.Check(ctx, plugin)
	f := Findings{
		Boot: v.Clock().Boot, Warnings: result.Warnings, Skipped: result.Skipped,
		WhileFull: map[string][]output.Problem{}, Rehearsals: v.Rehearsals,
	}
	for _, p := range withoutPodNames(result.Problems, v.Reader) {
		if p.WhileFull == "" {
			f.Problems = append(f.Problems, p)
		} else {
			f.WhileFull[p.WhileFull] = append(f.WhileFull[p.WhileFull], p)
		}
	}
	for _, u := range v.Node.Measure(v.Report) {
		healer := gc.Healer{Targets: []gc.Target{u.Target}, Kernel: kernel.New(), Clock: v.Clock, Cache: v.Node.Cache}
		w := watch(ctx, u, healer)
		w.Outward = v.IsOutward(u)
		w.FullRemedy = "see what holds it with: " + v.Reader.Command("status")
		f.Watched = append(f.Watched, w)
	}
	return f
}

// withoutPodNames rewords the problems that name pods, since anyone who can reach the node may read them.
func withoutPodNames(problems []output.Problem, reader advice.Reader) (public []output.Problem) {
	reworded := map[output.Code]output.Problem{
		check.Conflict: {
			Code: check.Conflict, Message: "an address has two holders",
			Remedy: "see which with: " + reader.Command("list conflict"),
		},
		check.CutOff: {
			Code: check.CutOff, Message: "a pod is cut off from its network",
			Remedy: "see which with: " + reader.Command("check"),
		},
	}
	said := map[output.Code]bool{}
	for _, p := range problems {
		general, namesPods := reworded[p.Code]
		if !namesPods {
			public = append(public, p)
		} else if !said[p.Code] {
			public = append(public, general)
		}
		said[p.Code] = true
	}
	return public
}
