package gc

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/engine"
	inner "github.com/ipamlocal/ipam-local/internal/store"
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
	// Sleep waits on Clock, and fails if the context ends first. If it is nil, the collector really sleeps.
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
	// Flags go at the end of each ipam-gc command that a reason suggests.
	//
	// Deprecated: It is a detail of this module's commands, which no longer use it.
	Flags []string
}

// Survey judges every reservation and changes nothing.
func (c *Collector) Survey(ctx context.Context) *Report {
	return c.run(ctx, (*engine.Collector).Survey)
}

// Collect restores what is missing, frees what has leaked and tears down orphans.
// It also writes a record for each of host-local's files whose sandbox it finds.
func (c *Collector) Collect(ctx context.Context) *Report {
	return c.run(ctx, (*engine.Collector).Collect)
}

// Release frees addrs whatever their verdict, unless they are in use or evidence
// is missing; force overrides that. An address that nobody has reserved, or that
// is reserved in several networks, is an error.
func (c *Collector) Release(ctx context.Context, addrs []netip.Addr, force bool) *Report {
	return c.ReleaseSelected(ctx, Selection{Addrs: addrs, Force: force})
}

func (c *Collector) run(ctx context.Context, work func(*engine.Collector, context.Context) *engine.Report) *Report {
	if c.Kernel == nil {
		return &Report{Doubt: errors.New("gc.Collector has no Kernel; set it to kernel.New()")}
	}
	done := work(c.engine(), ctx)
	advice.Reader{Flags: c.Flags}.AddToReasons(done)
	report := &Report{Doubt: done.Doubt, Unseen: done.Unseen, inner: done}
	for i, n := range done.Networks {
		report.Networks = append(report.Networks, NetworkReport{c.Targets[i], n.Exists, n.Findings})
	}
	return report
}

func (c *Collector) engine() *engine.Collector {
	e := &engine.Collector{
		Cache: c.Cache, Kernel: adaptKernel(c), Runtime: adaptRuntime(c.Runtime), Clock: c.Clock, Sleep: c.Sleep,
		Grace: c.Grace, OrphanGrace: c.OrphanGrace, LockTimeout: c.LockTimeout, LookTimeout: c.LookTimeout,
		Teardown: c.Teardown, DryRun: c.DryRun, Progress: c.Progress,
	}
	for _, t := range c.Targets {
		e.Targets = append(e.Targets, engine.Target{
			Store: (*inner.Store)(t.Store), Named: t.Named, Configured: t.Configured,
			Cooldown: t.Cooldown, Pool: t.Pool,
		})
	}
	if e.Clock == nil {
		e.Clock = store.SystemClock()
	}
	if e.Sleep == nil {
		e.Sleep = engine.Sleep
	}
	return e
}

// Report is the outcome of a run.
type Report struct {
	Networks []NetworkReport
	// Doubt is set if the runtime or the kernel did not answer. Nothing is then freed.
	Doubt error
	// Unseen is set if this process could not have seen some sandboxes. The reservations
	// that this bears on are unverified, and the others are judged as usual.
	Unseen error

	inner *engine.Report
}

// NetworkReport is the findings in one network, in address order.
type NetworkReport struct {
	Target
	// Exists is whether the network had a directory.
	Exists   bool
	Findings []Finding
}

// Complete reports whether the runtime and the kernel could be asked about every reservation.
func (r *Report) Complete() bool { return r.Doubt == nil && r.Unseen == nil }

// Err gathers all that went wrong. That includes Doubt and Unseen, unless the admin has overruled them.
func (r *Report) Err() error {
	current := *cmp.Or(r.inner, new(engine.Report))
	current.Doubt, current.Unseen = r.Doubt, r.Unseen
	return current.Err()
}

// Free releases reservations in short batches, keeping any whose file has changed
// since it was read. One that fails does not stop the others.
func Free(ctx context.Context, s *store.Store, lockTimeout time.Duration, reservations []store.Reservation) error {
	return engine.Free(ctx, (*inner.Store)(s), lockTimeout, reservations)
}
