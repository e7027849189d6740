package gc

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Healer is the collector as the plugin runs it: on one network, with no runtime to
// ask. Its methods must not be called under the lock.
type Healer struct {
	// Collector has one target, and neither a Runtime nor a Cache.
	Collector Collector
	// ReadCache is called only if a file with no record must be judged, or files must be restored.
	ReadCache func() ([]CacheEntry, error)
	// Read replaces the reading of the target's files, if it is set.
	Read func() (store.Snapshot, error)
}

// prepare reads the files, and the cache if that is needed. It returns no collector if there is nothing to judge.
func (h Healer) prepare(ctx context.Context, s scope) (*Collector, scope) {
	c, chosen := h.Collector, s.only
	if h.Read == nil {
		h.Read = func() (store.Snapshot, error) { return c.Targets[0].Store.Snapshot(ctx) }
	}
	snap, readErr := h.Read()
	if s.extent == reservationsOnly && readErr == nil && !slices.ContainsFunc(snap.Reservations, chosen) {
		return nil, s
	}
	var cacheErr error
	lacksID := func(r store.Reservation) bool { return chosen(r) && (r.Record == nil || !r.Record.NetNS.HasNSID) }
	if s.extent == wholeNetwork || slices.ContainsFunc(snap.Reservations, lacksID) {
		c.Cache, cacheErr = h.ReadCache()
	}
	s.read = func() (store.Snapshot, error) { return snap, errors.Join(readErr, cacheErr) }
	// Only the cache can show that the sandbox of a file with no record is alive.
	s.only = func(r store.Reservation) bool { return chosen(r) && (r.Record != nil || cacheErr == nil) }
	return &c, s
}

// Dead returns those of the chosen reservations that are provably dead.
func (h Healer) Dead(ctx context.Context, chosen func(store.Reservation) bool) ([]store.Reservation, error) {
	c, s := h.prepare(ctx, scope{by: byProof, extent: reservationsOnly, only: chosen})
	if c == nil {
		return nil, nil
	}
	report := c.survey(ctx, s)
	return report.Leaked(), report.Err()
}

// Reclaim frees those of the chosen reservations that are provably dead.
func (h Healer) Reclaim(ctx context.Context, chosen func(store.Reservation) bool) error {
	c, s := h.prepare(ctx, scope{by: byProof, extent: reservationsOnly, only: chosen})
	if c == nil {
		return nil
	}
	report := c.survey(ctx, s)
	c.release(ctx, report, &report.Networks[0], eventlog.ByReclaim, isLeaked)
	return report.Err()
}

// JudgeDisowned rules on reservations that the runtime says it does not know.
func (h Healer) JudgeDisowned(ctx context.Context, disowned func(store.Reservation) bool) *Report {
	c, s := h.prepare(ctx, scope{by: byGCVerb, extent: reservationsOnly, only: disowned})
	if c == nil {
		return new(Report)
	}
	return c.settledSurvey(ctx, s, isLeaked)
}

// ReleaseDisowned is the GC verb. It frees the reservations that the runtime has
// disowned, unless the kernel shows them in use or this process could not have seen that.
func (h Healer) ReleaseDisowned(ctx context.Context, disowned func(store.Reservation) bool) error {
	report := h.JudgeDisowned(ctx, disowned)
	if report.Doubt == nil && len(report.Networks) > 0 {
		h.Collector.release(ctx, report, &report.Networks[0], eventlog.ByGCVerb, isLeaked)
	}
	return report.Err()
}

// Leaked returns the reservations of that verdict.
func (r *Report) Leaked() (list []store.Reservation) {
	for _, f := range r.Findings() {
		if isLeaked(f) && r.Doubt == nil {
			list = append(list, f.Reservation)
		}
	}
	return list
}

// GiveIDs gives a netns ID to each sandbox that is on a parent interface and has none, which
// is how host-local leaves them. From then on, every ADD asks them for their addresses.
func (h Healer) GiveIDs(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, defaultLookTimeout)
	defer cancel()
	// The pin or task that led to a netns may have gone, while another keeps the netns. The next
	// look finds that one, so only a netns that is missed twice is a reason to refuse an ADD.
	missed := map[kernel.NamespaceID]bool{}
	for {
		view, err := h.Collector.Kernel.Look(ctx, kernel.Query{Depth: kernel.Tasks})
		if err != nil && !errors.Is(err, kernel.ErrCannotAsk) {
			return err
		}
		before := len(missed)
		for _, ns := range view.Namespaces {
			if ns.HasNSID || !isOnAParent(&ns) {
				continue
			}
			if _, given := h.Collector.Kernel.Describe(ns); given {
				continue
			}
			if missed[ns.ID] {
				return errors.New("could not give an ID to " + ns.Where)
			}
			missed[ns.ID] = true
		}
		if len(missed) == before {
			return err
		}
	}
}

// Examination is what a close look found of the addresses that stood in an ADD's way.
type Examination struct {
	// Dead is what the ADD's own attachment holds for a sandbox that is provably dead.
	Dead []store.Reservation
	// Unreserved is the addresses with no file that are in use.
	Unreserved []Unreserved

	report *Report
}

// Examine takes a close look for an ADD by owner, whose new netns is at path. It frees those of the
// chosen reservations that are provably dead, but for owner's. It restores the files of running
// sandboxes, and judges every other address that an interface has or a record names.
func (h Healer) Examine(
	ctx context.Context, owner store.Owner, path string, chosen func(store.Reservation) bool,
) (*Examination, error) {
	c, s := h.prepare(ctx, scope{by: byProof, only: chosen, newSandbox: path})
	report := c.survey(ctx, s)
	n := &report.Networks[0]
	isOthers := func(r store.Reservation) bool { return !r.Owner.Covers(owner) }
	c.restore(ctx, report, n, eventlog.ByAdd)
	c.release(ctx, report, n, eventlog.ByReclaim,
		func(f *Finding) bool { return isLeaked(f) && isOthers(f.Reservation) })
	c.forget(ctx, report, n)
	return &Examination{slices.DeleteFunc(report.Leaked(), isOthers), n.Unreserved, report}, report.Err()
}

// Objection says why addr may not be given, now that these interfaces have it and these records
// name it. It is empty if the close look showed each interface to be on another link, and each
// record's sandbox to be gone.
func (e *Examination) Objection(addr netip.Addr, holders []kernel.Holder, records []*store.Record) string {
	n, o := &e.report.Networks[0], e.report.seen
	i, inUse := slices.BinarySearchFunc(e.Unreserved, addr,
		func(u Unreserved, a netip.Addr) int { return u.Addr.Compare(a) })
	if inUse {
		return e.Unreserved[i].Reason
	}
	onLink, _ := o.usersOnLink(n, addr, "", nil)
	for _, now := range holders {
		isSame := func(h holder) bool {
			return h.Index == now.Index && ((h.ns.Host && now.NSID < 0) || (h.ns.HasNSID && h.ns.NSID == now.NSID))
		}
		if !slices.ContainsFunc(o.holders[addr], isSame) || slices.ContainsFunc(onLink, isSame) {
			return "the address is on an interface of another netns"
		}
	}
	for _, now := range records {
		wasGone := func(r *store.Record) bool {
			return r.Owner == now.Owner && r.NetNS == now.NetNS && r.Uptime == now.Uptime && o.isForgettable(r)
		}
		if !slices.ContainsFunc(n.records, wasGone) {
			return "the record of sandbox " + describe(now.Owner.ID, now.Pod) + " names the address"
		}
	}
	return ""
}
