package gc

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Healer is the collector as the plugin runs it: on one network, with no runtime to
// ask. Its methods must not be called under the lock.
type Healer struct {
	// Collector has one target, and neither a Runtime nor a Cache.
	Collector Collector
	// ReadCache is called only if there is something to judge.
	ReadCache func() ([]CacheEntry, error)
}

// prepare reads the files and the cache. It returns no collector if there is nothing to judge.
func (h Healer) prepare(ctx context.Context, s scope) (*Collector, scope) {
	c, chosen := h.Collector, s.only
	snap, readErr := c.Targets[0].Store.Snapshot(ctx)
	if s.extent == reservationsOnly && readErr == nil && !slices.ContainsFunc(snap.Reservations, chosen) {
		return nil, s
	}
	var cacheErr error
	c.Cache, cacheErr = h.ReadCache()
	// Only the cache can show that the sandbox of a file with no record is alive.
	needsCache := func(r store.Reservation) bool { return chosen(r) && r.Record == nil }
	if cacheErr != nil && slices.ContainsFunc(snap.Reservations, needsCache) {
		readErr = errors.Join(readErr, cacheErr)
		s.only = func(r store.Reservation) bool { return chosen(r) && r.Record != nil }
	}
	s.read = func() (store.Snapshot, error) { return snap, readErr }
	return &c, s
}

// Freeable returns those of the chosen reservations that [Healer.Heal] would free. It changes nothing.
func (h Healer) Freeable(ctx context.Context, chosen func(store.Reservation) bool) (dead []store.Reservation) {
	c, s := h.prepare(ctx, scope{by: byADD, extent: reservationsOnly, only: chosen})
	if c == nil {
		return nil
	}
	for _, f := range c.survey(ctx, s).Findings() {
		if isFreeable(f) {
			dead = append(dead, f.Reservation)
		}
	}
	return dead
}

// ReleaseDisowned is the GC verb. It frees the reservations that the runtime has
// disowned, unless the kernel shows them in use or this process could not have seen that.
func (h Healer) ReleaseDisowned(ctx context.Context, disowned func(store.Reservation) bool) error {
	c, s := h.prepare(ctx, scope{by: byGCVerb, extent: reservationsOnly, only: disowned})
	if c == nil {
		return nil
	}
	report := c.settledSurvey(ctx, s, isFreeable)
	if report.QueryErr == nil {
		c.release(ctx, report, &report.Networks[0], eventlog.ByGCVerb, isFreeable)
	}
	return report.Err()
}

// ADD is the call that asks for healing.
type ADD struct {
	Owner store.Owner
	// NetNS is the path of its sandbox.
	NetNS string
	// Reclaim is whether it may free the reservations of other attachments.
	Reclaim bool
	// NeighbourRecords are of other networks on its link, and name addresses that it could give.
	NeighbourRecords []*store.Record
}

// Healing is what [Healer.Heal] found. It is plain data, so an ADD can read it under the lock.
type Healing struct {
	// OwnDead is what the ADD's own attachment holds for a sandbox that is provably dead.
	OwnDead []store.Reservation
	// OwnHasHostPort is whether a host port still points to those.
	OwnHasHostPort bool
	// InUse has the proof for each address that is in use, whether or not it had a file.
	InUse map[netip.Addr]string
	// Records are those that it judged. Ended are those of them that no longer say anything against an address.
	Records, Ended []*store.Record
	// LeftToCollector counts the leaks that a host port points to.
	LeftToCollector int
	// LookErr is why the kernel may not have shown everything. Err is all that kept a leak from being freed.
	LookErr, Err error
}

// Heal restores the files of running sandboxes, frees other attachments' reservations that are
// provably dead, and says which addresses are in use.
func (h Healer) Heal(ctx context.Context, add ADD) Healing {
	everything := func(store.Reservation) bool { return true }
	c, s := h.prepare(ctx, scope{by: byADD, only: everything, newSandbox: add.NetNS, neighbourRecords: add.NeighbourRecords})
	report := c.survey(ctx, s)
	n := &report.Networks[0]
	c.restore(ctx, report, n, eventlog.ByAdd)
	c.release(ctx, report, n, eventlog.ByReclaim, func(f *Finding) bool {
		return add.Reclaim && isFreeable(f) && !f.Owner.Covers(add.Owner)
	})
	c.forget(ctx, report, n)

	found := Healing{
		InUse: map[netip.Addr]string{}, Records: slices.Concat(n.records, add.NeighbourRecords),
		Ended:   slices.DeleteFunc(slices.Clone(n.deadWithLostFile), report.seen.isMappedRecord),
		LookErr: errors.Join(report.seen.lookErr, report.Trouble), Err: report.Err(),
	}
	for _, u := range n.Unreserved {
		found.InUse[u.Addr] = u.Reason
	}
	for _, f := range n.Findings {
		switch {
		case f.Verdict == Held: // its file may go before the ADD has the lock
			found.InUse[f.Addr] = f.Reason
		case f.Verdict == Leaked && f.Owner.Covers(add.Owner):
			found.OwnDead = append(found.OwnDead, f.Reservation)
			found.OwnHasHostPort = f.mapped
		case f.Verdict == Leaked && f.mapped:
			found.LeftToCollector++
		}
	}
	return found
}
