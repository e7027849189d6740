package gc

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// Target is a network to look at.
type Target struct {
	Store *store.Store
	// Named is whether the admin named it, and so vouches that it is the runtime's.
	Named bool
	// Configured is whether the runtime's own CNI config names it.
	Configured bool
	// Cooldown is the network's, as far as it is known. Older stamps are dropped.
	Cooldown time.Duration
	// Pool is what the network hands out, or nil if that is unknown.
	Pool interface{ Contains(netip.Addr) bool }
}

// Collector compares reservations with what is alive. It needs Targets and a
// Kernel, and refuses to run without the Kernel. The other fields are optional.
type Collector struct {
	Targets []Target
	// Cache must have been read before the collector runs, so that the ADD
	// behind each entry had made its files before they are read.
	Cache  []CacheEntry
	Kernel Kernel
	// Runtime is nil to use the kernel's evidence alone.
	Runtime Runtime
	// Clock is the machine's if it is nil.
	Clock store.Clock
	// Sleep waits on Clock, and fails if the context ends first. If it is nil,
	// the collector really sleeps.
	Sleep func(context.Context, time.Duration) error

	// Grace and OrphanGrace are the ages below which a reservation is not freed
	// and an orphan not torn down. With a LockTimeout of 0, a busy lock is an error.
	Grace, OrphanGrace, LockTimeout time.Duration
	// LookTimeout limits the looks at the kernel in one survey. It is 30 s if it is 0.
	LookTimeout time.Duration
	// Teardown undoes all of a sandbox's attachments and unpins its netns. If
	// it is nil, orphans are only reported.
	Teardown func(ctx context.Context, attachments []*CacheEntry, netns string) error
	// DryRun plans every action and takes none.
	DryRun bool
	// Progress, if set, is told how far the changes to a network have got.
	Progress func(network store.Network, done, total int)
	// Flags go at the end of each ipam-gc command that a reason suggests. Each is one
	// word for the shell. For this module's commands only.
	Flags []string
}

const defaultLookTimeout = 30 * time.Second

func (c *Collector) now() store.Instant {
	if c.Clock == nil {
		return store.SystemClock()()
	}
	return c.Clock()
}

func (c *Collector) sleep(ctx context.Context, d time.Duration) error {
	if c.Sleep != nil {
		return c.Sleep(ctx, d)
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Report is the outcome of a run.
type Report struct {
	Networks []NetworkReport
	// Doubt is set if a witness failed. Nothing is then freed.
	Doubt error
	// Unseen is set if this process could not have seen some sandboxes, because
	// of where it runs or because a deep look failed. The reservations that this
	// bears on are unverified, and the others are judged as usual.
	Unseen error

	observations *observations
	errs         errorList
	forced       bool
}

// Complete reports whether every witness could be asked about every reservation.
func (r *Report) Complete() bool { return r.Doubt == nil && r.Unseen == nil }

// Err gathers all that went wrong. That includes Doubt and Unseen, unless the admin
// has overruled them.
func (r *Report) Err() error {
	if r.forced {
		return r.errs.err()
	}
	return errors.Join(r.Doubt, r.Unseen, r.errs.err())
}

// NetworkReport is the findings in one network, in address order.
type NetworkReport struct {
	Target
	// Exists is whether the network had a directory.
	Exists   bool
	Findings []Finding

	name    store.Network
	records []*store.Record
	// changed is when an entry was last made in or removed from the directory.
	changed time.Time
	// readWhole is whether every file could be listed.
	readWhole bool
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
	// Removable marks an orphan whose whole sandbox a collector's Teardown can remove.
	Removable bool
	Action    Action

	// reasonWithoutAdvice is an orphan's Reason, less the advice on how to remove it.
	reasonWithoutAdvice string
	provablyDead        bool
	// skipCooldown is whether no sandbox has had the address in this boot.
	skipCooldown bool
	// incomplete is whether evidence about this reservation is missing.
	incomplete bool
	// ownNetNS is the netns of a sandbox that is alive, if a look met it.
	ownNetNS *Namespace
	// fromRecord is whether a Missing finding rests on a record.
	fromRecord bool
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

// each calls visit for every finding of every network.
func (r *Report) each(visit func(*NetworkReport, *Finding)) {
	for i := range r.Networks {
		n := &r.Networks[i]
		for j := range n.Findings {
			visit(n, &n.Findings[j])
		}
	}
}
