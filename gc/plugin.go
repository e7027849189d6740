package gc

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Healer is the collector as the plugin runs it: on one network, with no runtime to
// ask. Its methods must not be called under the lock. For this module's commands only.
type Healer struct {
	// Collector has one target, and neither a Runtime nor a Cache.
	Collector Collector
	// ReadCache is called only if a file with no record must be judged, or
	// files must be restored.
	ReadCache func() ([]CacheEntry, error)
}

// prepare reads the files, and the cache if the chosen reservations need it. It
// reports false if none is chosen.
func (h Healer) prepare(ctx context.Context, chosen func(store.Reservation) bool) (*Collector, scope, bool) {
	c := h.Collector
	snap, readErr := c.Targets[0].Store.Snapshot(ctx)
	var cacheErr error
	if slices.ContainsFunc(snap.Reservations, func(r store.Reservation) bool { return chosen(r) && (r.Record == nil || !r.Record.NetNS.HasNSID) }) {
		c.Cache, cacheErr = h.ReadCache()
	}
	return &c, scope{
		read: func(context.Context, Target) (store.Snapshot, error) { return snap, errors.Join(readErr, cacheErr) },
		// Only the cache can show that the sandbox of a file with no record is alive.
		only:     func(r store.Reservation) bool { return chosen(r) && (r.Record != nil || cacheErr == nil) },
		inPlugin: true, skipClaims: true,
	}, readErr != nil || slices.ContainsFunc(snap.Reservations, chosen)
}

func isProvablyDead(f *Finding) bool { return f.Verdict == Leaked && f.provablyDead }

// Dead returns those of the chosen reservations that are provably dead.
func (h Healer) Dead(ctx context.Context, chosen func(store.Reservation) bool) ([]store.Reservation, error) {
	c, s, anyChosen := h.prepare(ctx, chosen)
	if !anyChosen {
		return nil, nil
	}
	s.proofOnly = true
	return c.survey(ctx, s).reservations(isProvablyDead)
}

// Reclaim frees those of the chosen reservations that are provably dead.
func (h Healer) Reclaim(ctx context.Context, chosen func(store.Reservation) bool) error {
	c, s, anyChosen := h.prepare(ctx, chosen)
	if !anyChosen {
		return nil
	}
	s.proofOnly = true
	report := c.survey(ctx, s)
	c.release(ctx, report, &report.Networks[0], eventlog.ByReclaim, isProvablyDead)
	return report.Err()
}

// ReleaseDisowned is the GC verb. It frees the reservations that the runtime has
// disowned, unless the kernel shows them in use or this process could not have seen that.
func (h Healer) ReleaseDisowned(ctx context.Context, disowned func(store.Reservation) bool) error {
	c, s, anyChosen := h.prepare(ctx, disowned)
	if !anyChosen {
		return nil
	}
	s.disowned = true
	report := c.settledSurvey(ctx, s, isLeaked)
	if report.Doubt == nil {
		c.release(ctx, report, &report.Networks[0], eventlog.ByGCVerb, isLeaked)
	}
	return report.Err()
}

// Occupant is an address that a sandbox has on an interface, with no file in the network.
type Occupant struct {
	Addr netip.Addr
	// SameBridge is whether that sandbox and the new one are ports of one bridge.
	SameBridge bool
	// Routed is whether the host reaches that sandbox over a veth that is on no bridge.
	Routed bool
}

// Recover restores the files of sandboxes that a record or cache entry leads to. It
// then returns the pool's addresses that are in use with no file, outside the new
// sandbox's own netns. With walk, it also looks in every process's netns.
func (h Healer) Recover(ctx context.Context, own store.NetNS, walk bool) ([]Occupant, error) {
	c := h.Collector
	var cacheErr error
	c.Cache, cacheErr = h.ReadCache()
	s := scope{only: func(store.Reservation) bool { return false }, inPlugin: true, depth: Pins}
	if walk {
		s.depth = Tasks
	}
	report := c.survey(ctx, s)
	n, o := &report.Networks[0], report.observations
	c.restore(ctx, report, n, eventlog.ByAdd)

	var ownBridges []int32
	ownNS := o.find(NamespaceID{own.Inode, own.Cookie}, own.Path)
	if own.HasNSID {
		ownNS = o.byNSID[own.NSID]
	}
	if own.Inode == 0 || ownNS == nil {
		ownNS = new(Namespace)
	}
	for _, l := range ownNS.HostLinks {
		ownBridges = append(ownBridges, l.Bridge)
	}
	var occupants []Occupant
	for addr, holders := range o.holders {
		if !n.Pool.Contains(addr) || n.Store.Has(addr) {
			continue
		}
		for _, ns := range holders {
			if !ns.Host && !ns.Nested && ns != ownNS {
				sameBridge := slices.ContainsFunc(ns.HostLinks, func(l HostLink) bool { return l.Bridge != 0 && slices.Contains(ownBridges, l.Bridge) })
				routed := slices.ContainsFunc(ns.HostLinks, func(l HostLink) bool { return l.Bridge == 0 })
				occupants = append(occupants, Occupant{Addr: addr, SameBridge: sameBridge, Routed: routed})
			}
		}
	}
	// A record with no file is reason enough to stay away while its sandbox may be alive.
	// gVisor and Kata take the address off the interface, and an ADD in flight has yet to set it.
	for _, record := range n.records {
		for _, addr := range record.Addresses() {
			if n.Store.Has(addr) {
				continue
			}
			netns := o.recordedNetNS(record)
			if netns.found != ownNS && (netns.undecided || (netns.presence == Alive && !netns.emptyShell()) || (o.lookErr != nil && netns.presence != Gone)) &&
				!slices.Contains(o.holders[addr], netns.found) {
				occupants = append(occupants, Occupant{Addr: addr, SameBridge: true})
			}
		}
	}
	slices.SortFunc(occupants, func(a, b Occupant) int { return a.Addr.Compare(b.Addr) })
	return occupants, errors.Join(cacheErr, report.Err(), o.lookErr)
}

func (r *Report) reservations(chosen func(*Finding) bool) (list []store.Reservation, _ error) {
	r.each(func(_ *NetworkReport, f *Finding) {
		if chosen(f) && r.Doubt == nil {
			list = append(list, f.Reservation)
		}
	})
	return list, r.Err()
}

// scopeOf is the scope of a plugin's survey of reservations that it has already read.
func scopeOf(reservations []store.Reservation) scope {
	snap := store.Snapshot{Reservations: slices.Clone(reservations)}
	slices.SortStableFunc(snap.Reservations, func(a, b store.Reservation) int { return a.Addr.Compare(b.Addr) })
	for _, r := range reservations {
		if r.Record != nil {
			snap.Records = append(snap.Records, r.Record)
		}
	}
	return scope{read: func(context.Context, Target) (store.Snapshot, error) { return snap, nil }, inPlugin: true, skipClaims: true}
}

// ProvablyDead returns those of reservations whose record shows that their netns is
// gone, and whose address no netns holds. It must not be called under the lock.
func ProvablyDead(ctx context.Context, kernel Kernel, now store.Instant, reservations []store.Reservation) ([]store.Reservation, error) {
	s := scopeOf(reservations)
	s.proofOnly, s.only = true, func(r store.Reservation) bool { return r.Record != nil }
	if !slices.ContainsFunc(reservations, s.only) {
		return nil, nil
	}
	c := Collector{Targets: []Target{{}}, Kernel: kernel, Clock: func() store.Instant { return now }}
	return c.survey(ctx, s).reservations(isProvablyDead)
}

// NotHeld returns those of a network's reservations that the kernel does not show
// in use, or none if it cannot tell. Like a collector, it waits for an ADD in flight,
// whose netns is still empty. It must not be called under the lock. A cache entry
// counts for its container whatever its network, so the network's name goes unused.
func NotHeld(ctx context.Context, kernel Kernel, clock store.Clock, sleep func(time.Duration), _ store.Network, reservations []store.Reservation, cache []CacheEntry) ([]store.Reservation, error) {
	s := scopeOf(reservations)
	s.disowned = true
	c := Collector{Targets: []Target{{}}, Cache: cache, Kernel: kernel, Clock: clock, Sleep: func(_ context.Context, d time.Duration) error { sleep(d); return nil }}
	return c.settledSurvey(ctx, s, isLeaked).reservations(isLeaked)
}
