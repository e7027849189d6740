package gc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// settleTime is how long an ADD in flight may have a file but no link or address.
const settleTime = 3 * time.Second

// Target is a network to look at.
type Target struct {
	Store *store.Store
	// Named is whether the admin named it, and so vouches that it is the runtime's.
	Named bool
	// Cooldown is the network's, as far as it is known. Older stamps are dropped.
	Cooldown time.Duration
}

// Collector compares reservations with what is alive.
type Collector struct {
	Targets []Target
	// Cache must have been read before the collector runs, so that the ADD
	// behind each entry had made its files before they are read.
	Cache  []CacheEntry
	Kernel Kernel
	// Runtime is nil to use the kernel's evidence alone.
	Runtime Runtime
	Clock   store.Clock
	// Sleep waits on Clock, and fails if the context ends first.
	Sleep func(context.Context, time.Duration) error

	Grace, OrphanGrace, LockTimeout time.Duration
	// Teardown undoes all of a sandbox's attachments and unpins its netns. If
	// it is nil, orphans are only reported.
	Teardown func(ctx context.Context, attachments []*CacheEntry, netns string) error
	// DryRun plans every action and takes none.
	DryRun bool
	// Progress, if set, is told how far the changes to a network have got.
	Progress func(network store.Network, done, total int)
}

// Report is the outcome of a run.
type Report struct {
	Networks []NetworkReport
	// Doubt is set if a witness failed. Nothing is then freed.
	Doubt error

	testimony *testimony
	errs      errorList
	forced    bool
}

// Err gathers all that went wrong, with Doubt unless the admin has overruled it.
func (r *Report) Err() error {
	if r.forced {
		return r.errs.err()
	}
	return errors.Join(r.Doubt, r.errs.err())
}

// NetworkReport is the findings in one network, in address order.
type NetworkReport struct {
	Target
	// Exists is whether the network had a directory.
	Exists   bool
	Findings []Finding

	records []*store.Record
}

// Finding is a verdict on a reservation, or a Missing or Conflict finding. For
// those, Owner is the sandbox that uses the address, if that is known.
type Finding struct {
	store.Reservation
	Pod     store.Pod
	Age     time.Duration
	Verdict Verdict
	Reason  string
	// Orphan marks a Held address of a sandbox that its runtime has forgotten
	// and that has no process.
	Orphan bool
	Action Action

	provablyDead bool
	// removable is whether a DEL through the cached netns path would take the
	// address off the only interface that has it.
	removable bool
}

// Reserved reports whether f is a verdict on a reservation.
func (f *Finding) Reserved() bool { return f.Verdict != Missing && f.Verdict != Conflict }

// find returns the verdict on a reservation, or nil.
func (n *NetworkReport) find(addr netip.Addr) *Finding {
	i, found := slices.BinarySearchFunc(n.Findings, addr, func(f Finding, a netip.Addr) int { return f.Addr.Compare(a) })
	if found && n.Findings[i].Reserved() {
		return &n.Findings[i]
	}
	return nil
}

// Survey judges every reservation and changes nothing. It reads the files before
// it asks the witnesses: an owner that they do not know had its chance to appear.
func (c *Collector) Survey(ctx context.Context) *Report {
	report := &Report{Networks: make([]NetworkReport, len(c.Targets))}
	snapshots := make([]store.Snapshot, len(c.Targets))
	var records []*store.Record
	for i, target := range c.Targets {
		var err error
		if snapshots[i], err = target.Store.Snapshot(ctx); err != nil {
			report.errs.add(fmt.Errorf("network %s: %w", target.Store.Network(), err))
		}
		denied := func(r store.Reservation) bool { return errors.Is(r.Junk, fs.ErrPermission) }
		if at := slices.IndexFunc(snapshots[i].Reservations, denied); at >= 0 {
			report.errs.add(fmt.Errorf("network %s: %w", target.Store.Network(), snapshots[i].Reservations[at].Junk))
		}
		records = append(records, snapshots[i].Records...)
	}

	t := newTestimony(c.Kernel, c.Clock(), c.Cache)
	if c.Runtime != nil {
		t.askRuntime(ctx, c.Runtime)
	}
	t.askKernel(ctx)
	if t.doubt == nil {
		t.checkSight(records)
	}
	report.Doubt, report.testimony = t.doubt, t

	for i, target := range c.Targets {
		report.Networks[i] = c.judgeNetwork(t, target, snapshots[i])
		snapshots[i] = store.Snapshot{}
	}
	report.lookBack()
	return report
}

func (c *Collector) judgeNetwork(t *testimony, target Target, snap store.Snapshot) NetworkReport {
	n := NetworkReport{Target: target, Exists: snap.Exists, records: snap.Records, Findings: make([]Finding, len(snap.Reservations))}
	network := target.Store.Network()
	runtimesNetwork := target.Named || slices.ContainsFunc(snap.Reservations, func(r store.Reservation) bool {
		return t.sandboxes[r.Owner.ID] != nil
	})
	// Thousands of reservations can share one reason.
	reasons := map[string]string{}
	for i, r := range snap.Reservations {
		e, entry := t.about(network, r), t.cached(network, r.Owner)
		e.runtimesNetwork = runtimesNetwork
		f := Finding{Reservation: r, Age: e.age, Pod: podOf(e.sandbox, r.Record, entry), provablyDead: e.provablyDead()}
		if f.Verdict, f.Reason = judge(e, c.Grace); f.Verdict == Held {
			c.markOrphan(t, &f, e, entry)
			if e.sandbox != nil {
				f.Reason += "; its sandbox is NOTREADY, and kubelet's removal of that frees it"
			}
		}
		if shared, ok := reasons[f.Reason]; ok {
			f.Reason = shared
		} else if len(reasons) < 64 {
			reasons[f.Reason] = f.Reason
		}
		n.Findings[i] = f
	}
	return n
}

func podOf(sandbox *Sandbox, record *store.Record, entry *CacheEntry) store.Pod {
	switch {
	case sandbox != nil && sandbox.Pod.Name != "":
		return sandbox.Pod
	case record != nil && record.Pod.Name != "":
		return record.Pod
	case entry != nil:
		return entry.Pod
	}
	return store.Pod{}
}

// settledSurvey is Survey for a run that will act on the wanted findings. If one
// could be an ADD in flight, it waits for that to finish and looks again.
func (c *Collector) settledSurvey(ctx context.Context, wanted func(*Finding) bool) *Report {
	before := c.Survey(ctx)
	var wait time.Duration
	for _, n := range before.Networks {
		for i := range n.Findings {
			if f := &n.Findings[i]; f.Reserved() && wanted(f) && !f.provablyDead {
				wait = max(wait, settleTime-f.Age)
			}
		}
	}
	if wait <= 0 {
		return before
	}
	if err := c.Sleep(ctx, wait); err != nil {
		before.Doubt = errors.Join(before.Doubt, err)
		return before
	}
	after := c.Survey(ctx)
	for i, n := range after.Networks {
		for j := range n.Findings {
			f := &n.Findings[j]
			if !f.Reserved() || !wanted(f) {
				continue
			}
			old := before.Networks[i].find(f.Addr)
			waitedFor := old != nil && old.Same(f.Reservation) && (old.Age+wait >= settleTime || f.provablyDead)
			if !waitedFor {
				f.Verdict, f.Reason, f.Orphan = Young, "made just before or during this run", false
			}
		}
	}
	return after
}
