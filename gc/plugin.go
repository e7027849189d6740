package gc

import (
	"context"
	"slices"

	"github.com/ipamlocal/ipam-local/store"
)

// ProvablyDead returns those of reservations whose netns is gone and whose
// address no netns holds. It scans namespaces only if some are candidates, and
// must not be called under the lock.
func ProvablyDead(ctx context.Context, kernel Kernel, now store.Instant, reservations []store.Reservation) ([]store.Reservation, error) {
	t := newTestimony(kernel, now, nil)
	var candidates []store.Reservation
	for _, r := range reservations {
		if t.netns(r.Record, nil).presence == Gone {
			candidates = append(candidates, r)
		}
	}
	if len(candidates) == 0 {
		return nil, nil
	}
	t.askKernel(ctx)
	return slices.DeleteFunc(candidates, func(r store.Reservation) bool {
		e := t.about("", r)
		verdict, _ := judge(e, 0)
		return verdict != Leaked || !e.provablyDead()
	}), t.doubt
}

// NotHeld returns those of a network's reservations that the kernel does not show
// in use, or none if it cannot tell. It must not be called under the lock.
func NotHeld(ctx context.Context, kernel Kernel, now store.Instant, network store.Network, reservations []store.Reservation, cache []CacheEntry) ([]store.Reservation, error) {
	t := newTestimony(kernel, now, cache)
	if t.askKernel(ctx); t.doubt != nil {
		return nil, t.doubt
	}
	return slices.DeleteFunc(slices.Clone(reservations), func(r store.Reservation) bool {
		verdict, _ := judge(t.about(network, r), 0)
		return verdict == Held || r.Junk != nil
	}), nil
}
