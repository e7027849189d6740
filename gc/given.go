package gc

import (
	"context"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/engine"
	"github.com/ipamlocal/ipam-local/store"
)

// ProvablyDead returns those of reservations whose record shows that their netns is
// gone, and whose address no netns holds. It must not be called under the lock.
func ProvablyDead(
	ctx context.Context, kernel Kernel, now store.Instant, reservations []store.Reservation,
) ([]store.Reservation, error) {
	c := Collector{Kernel: kernel, Clock: func() store.Instant { return now }}
	return c.healerOf(reservations).Dead(ctx, func(r store.Reservation) bool { return r.Record != nil })
}

// NotHeld returns those of a network's reservations that the kernel does not show
// in use, or none if it cannot tell. Like a collector, it waits for an ADD in flight,
// whose netns is still empty. It must not be called under the lock. A cache entry
// counts for its container whatever its network, so the network's name goes unused.
func NotHeld(
	ctx context.Context, kernel Kernel, clock store.Clock, sleep func(time.Duration),
	_ store.Network, reservations []store.Reservation, cache []CacheEntry,
) ([]store.Reservation, error) {
	c := Collector{Cache: cache, Kernel: kernel, Clock: clock}
	c.Sleep = func(_ context.Context, d time.Duration) error { sleep(d); return nil }
	report := c.healerOf(reservations).JudgeDisowned(ctx, func(store.Reservation) bool { return true })
	return report.Leaked(), report.Err()
}

// healerOf judges reservations that the caller has read, so its store leads to no files.
func (c Collector) healerOf(reservations []store.Reservation) engine.Healer {
	snap := store.Snapshot{Reservations: slices.Clone(reservations)}
	slices.SortStableFunc(snap.Reservations, func(a, b store.Reservation) int { return a.Compare(b.Addr) })
	for _, r := range reservations {
		if r.Record != nil {
			snap.Records = append(snap.Records, r.Record)
		}
	}
	c.Targets = []Target{{Store: new(store.Store)}}
	return engine.Healer{
		Collector: *c.engine(),
		Read:      func() (store.Snapshot, error) { return snap, nil },
		ReadCache: func() ([]CacheEntry, error) { return c.Cache, nil },
	}
}
