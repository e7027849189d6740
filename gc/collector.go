package gc

import (
	"context"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/link"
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
	// HandsOut is the network's addresses, or nil if those are unknown.
	HandsOut interface{ Contains(netip.Addr) bool }
	// Links are what its configs attach pods to. With none, those of its last ADDs count.
	Links []link.Link
}

// Collector compares reservations with what is alive. It needs Targets and a Kernel.
type Collector struct {
	Targets []Target
	// Cache must have been read before the collector runs, so that the ADD
	// behind each entry had made its files before they are read.
	Cache []CacheEntry
	// ReadCache reads a container's entries again before its address is freed. If it is nil, the collector
	// misses the host ports of a sandbox that has started and ended since Cache was read.
	ReadCache CacheReader
	Kernel    Kernel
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
	Teardown func(ctx context.Context, entries []*CacheEntry, netns string) error
	// RemoveHostPorts removes the rules that lead to the attachments of a sandbox that has gone. If it is nil,
	// a leak that has host ports is only reported.
	RemoveHostPorts func(ctx context.Context, entries []*CacheEntry) error
	// DryRun plans every action and takes none.
	DryRun bool
	// Progress, if set, is told how far the changes to a network have got.
	Progress func(network store.Network, done, total int)
}

// defaultLookTimeout is well below the two minutes that kubelet gives a sandbox to start.
const defaultLookTimeout = 30 * time.Second

func (c *Collector) now() store.Instant {
	if c.Clock == nil {
		return store.SystemClock()()
	}
	return c.Clock()
}

func (c *Collector) sleep(ctx context.Context, d time.Duration) error {
	if c.Sleep == nil {
		return Sleep(ctx, d)
	}
	return c.Sleep(ctx, d)
}

// Sleep is the real [Collector.Sleep].
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
