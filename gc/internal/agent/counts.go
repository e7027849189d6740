package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/release"
	"github.com/ipamlocal/ipam-local/store"
)

// This file keeps the counts fresh between runs. The agent stays in its own mounts, and
// reaches the host's files through process 1.

const (
	hostRoot = "/proc/1/root"
	// countsLast is how long a count serves, however often it is asked for.
	countsLast = time.Second
	// While the pod network is full, a probe looks for what ADD could heal:
	// soon after a change, and otherwise now and then.
	probeSoon, probeAgain = 2 * time.Second, 20 * time.Second
)

// Watched is what a run tells the agent of one network, so that it can count the files by itself.
type Watched struct {
	Network store.Network
	// RealDataDir is DataDir with no links in it, which would lead out of the host's mounts.
	DataDir, RealDataDir string
	Ranges               node.Ranges
	ForPods, Outward     bool
	// WasFull is whether a range set had no free address. FullRemedy is for one that has filled since.
	WasFull    bool
	FullRemedy string
	Verdicts   map[gc.Verdict]int
	Orphans    int
	Unreserved []netip.Addr
	// Reserved is the files' digest, and Dead those of them that an ADD would reclaim.
	// They are set if a range was full.
	Reserved string
	Dead     []netip.Addr
}

// watch describes a network after a run. It asks the healer only if a range is full.
func watch(ctx context.Context, u node.Usage, healer gc.Healer) Watched {
	w := Watched{
		Network: u.Store.Network(), DataDir: u.Store.DataDir(), RealDataDir: u.Store.DataDir(),
		Ranges: u.Ranges, ForPods: u.Configured, Verdicts: u.Verdicts, Orphans: u.Orphans,
		WasFull: slices.ContainsFunc(u.Sets, isFull),
	}
	if resolved, err := filepath.EvalSymlinks(w.DataDir); err == nil {
		w.RealDataDir = resolved
	}
	for _, inUse := range u.Unreserved {
		w.Unreserved = append(w.Unreserved, inUse.Addr)
	}
	if w.Ranges.Reclaim && w.WasFull {
		w.Reserved, _ = u.Store.Newest()
		for _, r := range healer.Freeable(ctx, func(store.Reservation) bool { return true }) {
			w.Dead = append(w.Dead, r.Addr)
		}
	}
	return w
}

func isFull(s node.SetUsage) bool { return s.Free.Sign() <= 0 }

func (w Watched) open(boot store.BootID) *store.Store {
	s, _ := store.Open(hostRoot+w.RealDataDir, w.Network, clockOfBoot(boot)) // the run has checked the name
	return s
}

// clockOfBoot has the node's boot ID in place of the pod's, since cooling stamps count only in the boot that wrote them.
func clockOfBoot(boot store.BootID) store.Clock {
	machine := store.SystemClock()
	return func() store.Instant {
		now := machine()
		now.Boot = boot
		return now
	}
}

// counts is the networks as their files were at one time.
type counts struct {
	at      time.Time
	state   []byte
	metrics []metrics.Network
}

// recount returns counts that are at most countsLast old. The caller holds a.mu.
func (a *Agent) recount() counts {
	if time.Since(a.counts.at) < countsLast {
		return a.counts
	}
	fresh, state := counts{at: time.Now()}, a.describe()
	if a.unreported {
		state.Problems = append(state.Problems, output.Problem{
			Code: check.NoCollector, Message: "the agent's last run did not finish, so all but the counts is out of date",
			Remedy: "see the agent's log",
		})
	}
	for _, w := range a.found.Watched {
		u := node.Recount(w.open(a.found.Boot), w.Ranges, w.Unreserved)
		u.Verdicts, u.Orphans = w.Verdicts, w.Orphans
		described := metrics.Networks([]node.Usage{u})[0]
		described.DataDir = metrics.Label(w.DataDir)
		fresh.metrics = append(fresh.metrics, described)
		a.addNetwork(&state, w, u)
		state.Problems = append(state.Problems, a.fullness(w, u)...)
	}
	fresh.state, _ = json.Marshal(state.Clipped()) // it has nothing that could fail
	a.counts = fresh
	return fresh
}

// fullness returns the problems that agree with a fresh count, so that the node's state is that of one moment.
func (a *Agent) fullness(w Watched, u node.Usage) []output.Problem {
	full := slices.IndexFunc(u.Sets, isFull)
	switch {
	case full < 0 || w.Ranges.SharedRange != "":
		return nil
	case w.WasFull:
		return a.found.WhileFull[filepath.Join(w.DataDir, string(w.Network))]
	case u.Sets[full].Used <= 1: // it pins one container's address
		return nil
	}
	message := fmt.Sprintf("range set %s of network %s is full", u.Sets[full], w.Network)
	if w.Ranges.Supply(u.Sets[full], nil, true) == nodestate.Available {
		return nil
	}
	if cooling := u.Sets[full].Cooling; cooling > 0 {
		message += fmt.Sprintf(", with %d of its addresses cooling", cooling)
	}
	return []output.Problem{{Code: check.Full, Message: message, Remedy: w.FullRemedy}}
}

func (a *Agent) addNetwork(state *nodestate.State, w Watched, u node.Usage) {
	n := nodestate.Network{Name: string(w.Network), DataDir: w.DataDir, ForPods: w.ForPods, Outward: w.Outward, Orphans: w.Orphans}
	n.SharedRange = string(w.Ranges.SharedRange)
	n.Supply, n.Verdicts = nodestate.Available, map[string]int{}
	for verdict, count := range w.Verdicts {
		n.Verdicts[string(verdict)] = count
	}
	if !w.Ranges.Stock && w.Ranges.Source != "" {
		n.Settings = w.Ranges.List()
	}
	var (
		reserved  string
		lastGrant time.Time
	)
	if w.ForPods && slices.ContainsFunc(u.Sets, isFull) {
		reserved, lastGrant = u.Store.Newest()
		if since := time.Since(a.lastLook); since > probeAgain ||
			(since > probeSoon && w.Ranges.Reclaim && reserved != w.Reserved) {
			a.askForProbe()
		}
	}
	for _, s := range u.Sets {
		n.Supply = nodestate.Worse(n.Supply, w.Ranges.Supply(s, w.Dead, reserved == w.Reserved || !w.ForPods))
		n.Sets = append(n.Sets, nodestate.Set{
			Ranges: strings.Split(s.String(), ","), Capacity: s.Capacity.String(), Used: s.Used, Cooling: s.Cooling,
			Free: s.Free.String(),
		})
	}
	if !w.ForPods {
		state.Networks = append(state.Networks, n)
		return
	}
	state.Supply, state.Networks = nodestate.Worse(state.Supply, n.Supply), slices.Insert(state.Networks, 0, n)
	if n.Supply == nodestate.None && lastGrant.After(state.LastGrant) {
		state.LastGrant = lastGrant
	}
}

func (a *Agent) describe() nodestate.State {
	node, _ := Pod()
	plugin := a.last.Plugin.HostLocal
	return nodestate.State{
		Node: node, Version: release.Version, Mode: a.Mode, Supply: nodestate.Available,
		Problems: slices.Clone(a.found.Problems), Warnings: a.found.Warnings, Skipped: a.found.Skipped,
		Plugin: nodestate.Plugin{
			Name: string(plugin.Kind), Version: plugin.Version, Drifts: int(a.drifts),
			Failure: a.last.PluginFailure, Kept: a.last.Kept,
		},
	}
}
