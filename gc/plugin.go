package gc

import (
	"context"
	"slices"
	"time"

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
// in use, or none if it cannot tell. Like a collector, it waits for an ADD in flight,
// whose netns is still empty. It must not be called under the lock.
func NotHeld(ctx context.Context, kernel Kernel, clock store.Clock, sleep func(time.Duration), network store.Network, reservations []store.Reservation, cache []CacheEntry) ([]store.Reservation, error) {
	unused := slices.Clone(reservations)
	look := func() (wait time.Duration, err error) {
		t := newTestimony(kernel, clock(), cache)
		t.askKernel(ctx)
		unused = slices.DeleteFunc(unused, func(r store.Reservation) bool {
			e := t.about(network, r)
			if e.netns.emptyShell() {
				wait = max(wait, settleTime-e.age)
			}
			verdict, _ := judge(e, 0)
			outOfSight := r.Record != nil && r.Record.NetNS.Inode != 0 && e.netns.presence == Unknown
			return t.doubt != nil || verdict == Held || r.Junk != nil || outOfSight
		})
		return wait, t.doubt
	}
	wait, err := look()
	if err == nil && wait > 0 {
		sleep(wait)
		_, err = look()
	}
	return unused, err
}
