package gc

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Healer is the collector as the plugin runs it: on one network, with no runtime to ask.
// Its methods must not be called under the lock.
//
// A node may have thousands of stale entries in libcni's cache. So if it has a ReadCache, a Healer needs
// no Cache, and reads only the entries that could change a verdict.
type Healer Collector

// prepare reads the files, and the cache entries of those with no record. It returns no collector if there
// is nothing to judge.
func (h Healer) prepare(ctx context.Context, s scope) (*Collector, scope) {
	c, chosen := Collector(h), s.only
	snap, readErr := c.Targets[0].Store.Snapshot(ctx)
	if s.extent == reservationsOnly && readErr == nil && !slices.ContainsFunc(snap.Reservations, chosen) {
		return nil, s
	}
	// Only the cache can show that the sandbox of a file with no record is alive.
	unrecorded := Containers{}
	for _, r := range snap.Reservations {
		if chosen(r) && r.Record == nil {
			unrecorded[r.Owner.ID] = true
		}
	}
	if len(unrecorded) > 0 && c.ReadCache != nil {
		var cacheErr error
		if c.Cache, cacheErr = c.ReadCache(unrecorded); cacheErr != nil {
			readErr = errors.Join(readErr, cacheErr)
			s.only = func(r store.Reservation) bool { return chosen(r) && r.Record != nil }
		}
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
	report := c.survey(ctx, s)
	for _, f := range report.Findings() {
		if isLeaked(f) && !report.seen.running[f.Owner.ID] {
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
	report := c.settledSurvey(ctx, s, isLeaked)
	if report.QueryErr == nil {
		c.release(ctx, report, &report.Networks[0], eventlog.ByGCVerb, isPlainLeak)
		c.removeHostPorts(ctx, report, portWork{by: eventlog.ByGCVerb, frees: isLeaked})
	}
	return report.Err()
}

// CatchUp is for the first ADD after a reboot or after another writer, which has walked /proc and has that view.
// It notes the other machines that write here. It also restores the files that only libcni's cache still tells of.
// No look of an ADD's would show such an address to be in use if it is on no interface, as under gVisor.
func (h Healer) CatchUp(ctx context.Context, view kernel.View, newSandbox store.NetNS) {
	c := Collector(h)
	target := c.Targets[0]
	report := &Report{Networks: []NetworkReport{newNetworkReport(target, target.Store.SideSnapshot(ctx), nil)}}
	o := c.newObservations(report, scope{by: byADD})
	o.view = view
	o.findSharing()
	_ = c.noteWriters(ctx, o, &report.Networks[0]) // the ADD itself will meet a lock that is stuck

	// The whole cache may take a second to read, so some sandbox must give cause.
	lacksFile := func(a netip.Addr) bool { return target.HandsOut.Contains(a) && !target.Store.Has(a) }
	mayLackFile := func(ns kernel.Namespace) bool {
		return !ns.Host && ns.ID.Inode != newSandbox.Inode && (ns.HasBareInterface() || slices.ContainsFunc(ns.Addrs, lacksFile))
	}
	if !slices.ContainsFunc(view.Namespaces, mayLackFile) {
		return
	}
	all, _ := c.ReadCache(nil) // those that it could read still keep their addresses
	c.Cache = slices.DeleteFunc(all, func(e CacheEntry) bool {
		return e.Network != target.Store.Network() || e.NetNS == newSandbox.Path || !slices.ContainsFunc(e.Addrs, lacksFile)
	})
	if len(c.Cache) > 0 {
		nothing := func(store.Reservation) bool { return false }
		report = c.survey(ctx, scope{by: byADD, only: nothing, newSandbox: newSandbox.Path})
		c.restore(ctx, report, &report.Networks[0], eventlog.ByAdd)
	}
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
	// Needs picks the addresses that are worth the removal of a dead sandbox's host ports. It may be nil.
	Needs func(netip.Addr) bool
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
	// Mapped are the addresses of other dead sandboxes that a host port still points to.
	Mapped []netip.Addr
	// LookErr is why the kernel may not have shown everything. Err is all that kept a leak from being freed.
	LookErr, Err error
}

// timeForHostPorts is how long an ADD goes on to the ports of further sandboxes. Its own pod is waiting.
const timeForHostPorts = 5 * time.Second

// Heal restores the files of running sandboxes, frees other attachments' reservations that are
// provably dead, and says which addresses are in use.
func (h Healer) Heal(ctx context.Context, add ADD) Healing {
	everything := func(store.Reservation) bool { return true }
	c, s := h.prepare(ctx, scope{by: byADD, only: everything, newSandbox: add.NetNS, neighbourRecords: add.NeighbourRecords})
	report := c.survey(ctx, s)
	n := &report.Networks[0]
	mayFree := func(f *Finding) bool { return add.Reclaim && isLeaked(f) && !f.Owner.Covers(add.Owner) }
	c.restore(ctx, report, n, eventlog.ByAdd)
	c.release(ctx, report, n, eventlog.ByReclaim, func(f *Finding) bool { return mayFree(f) && !f.mapped })
	c.forget(ctx, report, n)
	report.errs.Add(c.noteWriters(ctx, report.seen, n))
	if add.Needs != nil {
		ctx, cancel := context.WithTimeout(ctx, timeForHostPorts)
		defer cancel()
		// A sandbox with both families may have lost only the file of the address that is needed.
		namesNeeded := func(r *store.Record) bool { return r != nil && slices.ContainsFunc(r.Addresses(), add.Needs) }
		c.removeHostPorts(ctx, report, portWork{
			by:      eventlog.ByReclaim,
			frees:   func(f *Finding) bool { return mayFree(f) && (add.Needs(f.Addr) || namesNeeded(f.Record)) },
			forgets: namesNeeded,
		})
	}
	return report.healingFor(add)
}

func (r *Report) healingFor(add ADD) Healing {
	n := &r.Networks[0]
	found := Healing{
		InUse: map[netip.Addr]string{}, Records: slices.Concat(n.records, add.NeighbourRecords),
		LookErr: errors.Join(r.seen.lookErr, r.Trouble), Err: r.Err(),
	}
	for _, record := range n.deadWithLostFile {
		if r.seen.isMappedRecord(record) {
			found.Mapped = append(found.Mapped, record.Addresses()...)
		} else {
			found.Ended = append(found.Ended, record)
		}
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
		case f.Verdict == Leaked && f.mapped && f.Action != Released:
			found.Mapped = append(found.Mapped, f.Addr)
		}
	}
	return found
}
