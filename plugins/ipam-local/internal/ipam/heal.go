package ipam

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// This file has what ADD does outside the lock, between its tries.

const (
	// lookTimeout is well below the two minutes that kubelet gives a sandbox to start.
	lookTimeout = 30 * time.Second
	// earlyLookTimeout is for a look that the pod does not need.
	earlyLookTimeout = 2 * time.Second
	// turnTimeout is how long an ADD waits for the looks of others.
	turnTimeout = 2 * lookTimeout
)

func (p Plugin) healer(s *store.Store, lockTimeout time.Duration, sets iprange.Sets) gc.Healer {
	return gc.Healer{ReadCache: p.ReadCache, Collector: gc.Collector{
		Targets: []gc.Target{{Store: s, Pool: sets}}, Kernel: p.Kernel, Clock: p.Clock, LockTimeout: lockTimeout, LookTimeout: lookTimeout,
		Sleep: func(_ context.Context, d time.Duration) error { p.Sleep(d); return nil },
	}}
}

func among(list []store.Reservation) func(store.Reservation) bool {
	return func(r store.Reservation) bool { return slices.ContainsFunc(list, r.Same) }
}

// reclaim frees the provably dead reservations of other attachments. Concurrent ADDs
// take turns, and each skips its look if another's began after the uptime since.
func (q *request) reclaim(ctx context.Context, h gc.Healer, since, wait time.Duration) error {
	return q.store.Exclusively(ctx, store.Reclaiming, wait, func() error {
		if q.store.StartedAfter(store.Reclaiming, since) {
			return nil
		}
		defer q.store.NoteStart(store.Reclaiming, h.Collector.Clock())
		return h.Reclaim(ctx, func(r store.Reservation) bool { return r.Owner != q.owner })
	})
}

// reclaimEarly frees dead reservations before a range set runs out, so that they have
// cooled when they are needed. It does so at most once in a third of the cooldown.
func (q *request) reclaimEarly(ctx context.Context, h gc.Healer) {
	since := h.Collector.Clock().Uptime - q.conf.Cooldown/3
	if !q.mayBeCrowded || q.store.StartedAfter(store.Reclaiming, since) {
		return
	}
	unavailable, _ := q.store.Addresses()
	for _, stamp := range q.store.Cooling(q.conf.Cooldown).Stamps() {
		unavailable = append(unavailable, stamp.Addr)
	}
	slices.SortFunc(unavailable, netip.Addr.Compare)
	unavailable = slices.Compact(unavailable)
	if slices.ContainsFunc(q.conf.Sets, func(set iprange.Set) bool {
		return isCrowded(set, len(slices.DeleteFunc(slices.Clone(unavailable), func(a netip.Addr) bool { return !set.Usable(a) })))
	}) {
		h.Collector.LookTimeout, h.Collector.LockTimeout = earlyLookTimeout, min(earlyLookTimeout, q.conf.LockTimeout)
		_ = q.reclaim(ctx, h, since, 0) // the pod has its addresses, and a full range would try again
	}
}

// isCrowded reports whether under a quarter of set is left.
func isCrowded(set iprange.Set, unavailable int) bool {
	return float64(unavailable) > 0.75*set.Capacity()
}

// needsRecovery is a try that stopped because an address with no file may be in use.
type needsRecovery struct {
	// outsideChange is whether the only cause is someone else's change to the directory,
	// or another network's ADD on the same wire.
	outsideChange bool
}

func (*needsRecovery) Error() string { return "an address with no file may be in use" }

// wire is the same for two networks if one may be the other under a new name. It is
// empty if the config does not say what its pods are attached to.
func (q *request) wire() string {
	if q.conf.Segment == "" {
		return ""
	}
	return q.conf.Segment + " " + q.conf.Sets[0].Ranges[0].Subnet.String()
}

// recoverFiles restores the files of running sandboxes, and learns which other
// addresses are in use. Concurrent ADDs that noticed one change share one look.
func (q *request) recoverFiles(ctx context.Context, h gc.Healer, why *needsRecovery) error {
	return q.store.Exclusively(ctx, store.Restoring, turnTimeout, func() error {
		var (
			change     uint64
			renamed    bool
			remembered []netip.Addr
		)
		if err := q.store.Update(ctx, q.conf.LockTimeout, func(tx *store.Tx) (err error) {
			_, err = tx.Owned(q.owner)
			change, renamed, remembered = tx.OutsideChange(), tx.AnotherServed(q.wire()), tx.Occupied()
			return err
		}); err != nil || (why.outsideChange && change == 0 && !renamed) {
			return err
		}
		q.hasLooked = true

		// With no state at all, even a sandbox that only a process leads to must be found.
		// And one that was found that way is not gone just because a cheap look misses it.
		// The walk stays due until one has been done in this boot.
		started := h.Collector.Clock()
		walk := q.store.Settings() == nil || renamed || !q.store.StartedAfter(store.Restoring, -1)
		occupants, lookErr := h.Recover(ctx, q.netns, walk)
		notSeen := func(a netip.Addr) bool {
			return !q.store.Has(a) && !slices.ContainsFunc(occupants, func(o gc.Occupant) bool { return o.Addr == a })
		}
		if !walk && slices.ContainsFunc(remembered, notSeen) {
			occupants, lookErr = h.Recover(ctx, q.netns, true)
		}
		for _, a := range remembered {
			if lookErr != nil && notSeen(a) {
				occupants = append(occupants, gc.Occupant{Addr: a, SameBridge: true})
			}
		}
		// Unless files may have been lost, a new occupant is some other network's business.
		q.occupants = slices.DeleteFunc(occupants, func(o gc.Occupant) bool {
			return change == 0 && !renamed && !slices.Contains(remembered, o.Addr) && !slices.Contains(q.conf.Requested, o.Addr)
		})
		q.countReservedElsewhere(h.Collector.Clock)
		// What this process is not allowed to see stays hidden, however often it looks.
		// If the look stayed due, every ADD on such a node would walk /proc.
		done := lookErr == nil || onlyDenied(lookErr)
		if done {
			q.store.NoteStart(store.Restoring, started)
		}

		return errors.Join(lookErr, q.store.Update(ctx, q.conf.LockTimeout, func(tx *store.Tx) error {
			addrs := make([]netip.Addr, len(q.occupants))
			for i, o := range q.occupants {
				addrs[i] = o.Addr
			}
			tx.SaveOccupied(addrs)
			if done {
				tx.MarkChecked(change)
				tx.MarkServed(q.wire())
			}
			return nil
		}))
	})
}

// onlyDenied reports whether every cause of err is a lack of permission.
func onlyDenied(err error) bool {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return !slices.ContainsFunc(joined.Unwrap(), func(cause error) bool { return !onlyDenied(cause) })
	}
	if cause := errors.Unwrap(err); cause != nil {
		return onlyDenied(cause)
	}
	return errors.Is(err, fs.ErrPermission)
}

// countReservedElsewhere counts, for each address, the files of the other networks that
// may be isolated from ours.
func (q *request) countReservedElsewhere(clock store.Clock) {
	q.reservedElsewhere = map[netip.Addr]int{}
	if len(q.occupants) == 0 {
		return
	}
	networks, _ := store.Networks(q.conf.DataDir)
	for _, name := range networks {
		other, err := store.Open(q.conf.DataDir, name, clock)
		if err != nil || name == q.conf.Network {
			continue
		}
		// host-local saves no settings, and the kernel does not show a sandbox's parent link from here.
		theirs, _ := netconf.DecodeSettings(other.Settings())
		if (theirs.Segment != "" && theirs.Segment == q.conf.Segment) || (theirs.Segment == "" && q.conf.OnParentLink()) {
			continue // it may share our wire, and be this network under an earlier name
		}
		addrs, _ := other.Addresses()
		for _, a := range addrs {
			q.reservedElsewhere[a]++
		}
	}
}
