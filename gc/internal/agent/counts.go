package agent

import (
	"encoding/json"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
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
	// Next is what the next ADD will go by, and Last what the metrics do.
	Next, Last node.Ranges
	ForPods    bool
	Verdicts   map[gc.Verdict]int
	Orphans    int
	Unreserved []netip.Addr
	// Reserved is the files' digest, and Dead those of them that an ADD would reclaim.
	// They are set if a range was full.
	Reserved string
	Dead     []netip.Addr
}

// Watch describes a network after a run. findDead is called only if a range is full.
func Watch(u node.Usage, findDead func() []store.Reservation) Watched {
	w := Watched{
		Network: u.Store.Network(), DataDir: u.Store.DataDir(), RealDataDir: u.Store.DataDir(),
		Next: u.Next, Last: u.Ranges,
		ForPods: u.Configured, Verdicts: u.Verdicts, Orphans: u.Orphans,
	}
	if resolved, err := filepath.EvalSymlinks(w.DataDir); err == nil {
		w.RealDataDir = resolved
	}
	for _, inUse := range u.Unreserved {
		w.Unreserved = append(w.Unreserved, inUse.Addr)
	}
	next := node.Recount(u.Store, w.Next, w.Unreserved)
	if w.Next.Reclaim && slices.ContainsFunc(next.Sets, func(s node.SetUsage) bool { return s.Free.Sign() <= 0 }) {
		w.Reserved, _ = u.Store.Newest()
		for _, r := range findDead() {
			w.Dead = append(w.Dead, r.Addr)
		}
	}
	return w
}

func (w Watched) open(clock store.Clock) *store.Store {
	s, _ := store.Open(hostRoot+w.RealDataDir, w.Network, clock) // the run has checked the name
	return s
}

// supply says what a new pod would meet in a range set. isCurrent is whether Dead is of the files as they are now.
func (w Watched) supply(s node.SetUsage, isCurrent bool) nodestate.Supply {
	switch {
	case s.Free.Sign() > 0,
		s.Capacity.Sign() == 0 && len(s.RequestOnly) > 0,
		s.Cooling > 0 && !w.Next.CooldownRefuses():
		return nodestate.Available
	case w.Next.Reclaim && slices.ContainsFunc(w.Dead, s.Usable) && isCurrent:
		return nodestate.Available
	case s.Cooling > 0:
		return nodestate.Cooling
	case w.Next.Reclaim && !isCurrent:
		return nodestate.Unknown
	}
	return nodestate.None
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
	for _, w := range a.watched {
		s := w.open(a.clock)
		if w.Next.Stock {
			a.turnover.Watch(filepath.Join(w.DataDir, string(w.Network)), s.Dir())
		}
		next := node.Recount(s, w.Next, w.Unreserved)
		last := next
		if !slices.EqualFunc(w.Next.Sets, w.Last.Sets,
			func(a, b iprange.Set) bool { return a.String() == b.String() }) {
			last = node.Recount(s, w.Last, w.Unreserved)
		}
		last.Verdicts, last.Orphans = w.Verdicts, w.Orphans
		described := metrics.Networks([]node.Usage{last})[0]
		described.DataDir = metrics.Label(w.DataDir)
		fresh.metrics = append(fresh.metrics, described)
		a.addNetwork(&state, w, next)
	}
	fresh.state, _ = json.Marshal(state.Clipped()) // it has nothing that could fail
	a.counts = fresh
	return fresh
}

func (a *Agent) addNetwork(state *nodestate.State, w Watched, u node.Usage) {
	n := nodestate.Network{Name: string(w.Network), DataDir: w.DataDir, ForPods: w.ForPods, Orphans: w.Orphans}
	n.Supply, n.Verdicts = nodestate.Available, map[string]int{}
	for verdict, count := range w.Verdicts {
		n.Verdicts[string(verdict)] = count
	}
	for _, s := range w.Next.List() {
		if !w.Next.Stock && w.Next.Source != "" {
			n.Settings = append(n.Settings, nodestate.Setting{Key: s.Key, Value: s.Value, Origin: string(s.Origin)})
		}
	}
	var (
		reserved  string
		lastGrant time.Time
	)
	if w.ForPods && slices.ContainsFunc(u.Sets, func(s node.SetUsage) bool { return s.Free.Sign() <= 0 }) {
		reserved, lastGrant = u.Store.Newest()
		if since := time.Since(a.lastLook); since > probeAgain ||
			(since > probeSoon && w.Next.Reclaim && reserved != w.Reserved) {
			a.askForProbe()
		}
	}
	for _, s := range u.Sets {
		n.Supply = nodestate.Worse(n.Supply, w.supply(s, reserved == w.Reserved || !w.ForPods))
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
	plugin := a.last.Plugin.HostLocal
	return nodestate.State{
		Version: release.Version, Mode: string(a.Mode), Supply: nodestate.Available,
		Problems: a.problems, Warnings: a.warnings,
		Plugin: nodestate.Plugin{
			Name: string(plugin.Kind), Version: plugin.Version, Drifts: int(a.drifts),
			Failure: a.last.PluginFailure, Kept: a.last.Kept,
		},
	}
}
