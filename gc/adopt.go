package gc

import (
	"context"
	"maps"
	"slices"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// updateSideState does the bookkeeping that no ADD does where host-local serves a network.
func (c *Collector) updateSideState(ctx context.Context, report *Report) {
	for i := range report.Networks {
		if n := &report.Networks[i]; n.Exists && n.readErr == nil && ctx.Err() == nil {
			c.forget(ctx, report, n)
			c.adopt(ctx, report, n)
			report.errs.Add(c.noteWriters(ctx, report.seen, n))
			logChanges(ctx, n)
		}
	}
}

// forget drops the stale records. One that a port mapping may lead to stays, so that ADD gives its address last.
func (c *Collector) forget(ctx context.Context, report *Report, n *NetworkReport) {
	stale := slices.DeleteFunc(slices.Clone(n.deadWithNoFiles), report.seen.isMappedRecord)
	report.errs.Add(inBatches(ctx, n.Store, c.LockTimeout, len(stale), func(tx *store.Tx, i int) {
		// A new ADD may have written it since.
		if now := tx.RecordOf(stale[i].Owner); now != nil && now.Uptime == stale[i].Uptime {
			tx.Forget(now.Owner)
		}
	}, nil))
}

// adopt writes a record for each file that has none and whose address is in exactly one live sandbox.
func (c *Collector) adopt(ctx context.Context, report *Report, n *NetworkReport) {
	adoptions := c.describeNetNS(n, func(f *Finding) bool { return f.adoptable && f.Action == "" })
	todo := slices.Collect(maps.Keys(adoptions))
	report.errs.Add(inBatches(ctx, n.Store, c.LockTimeout, len(todo), func(tx *store.Tx, i int) {
		tx.Adopt(todo[i].Reservation, adoptions[todo[i]], todo[i].Pod)
	}, nil))
}

// describeNetNS returns what a record would say of each chosen finding's netns, to which it gives
// an ID. It leaves out those for which the kernel gives none. Call it outside the lock.
func (c *Collector) describeNetNS(n *NetworkReport, chosen func(*Finding) bool) map[*Finding]store.NetNS {
	described := map[*Finding]store.NetNS{}
	for i := range n.Findings {
		if f := &n.Findings[i]; f.ownNetNS != nil && chosen(f) {
			if netns, ok := c.Kernel.Describe(*f.ownNetNS); ok {
				described[f] = netns
			}
		}
	}
	return described
}

// mayAdopt reports whether f.ownNetNS is surely the netns that f was made for. A record of
// the wrong netns would let ADD free the address when that netns ends.
func (o *observations) mayAdopt(f *Finding) bool {
	if f.Record != nil || f.ownNetNS == nil || (f.Verdict != Live && f.Verdict != Held) {
		return false
	}
	if f.ownNetNS.Host || !o.has(f.Addr, func(ns *kernel.Namespace) bool { return ns == f.ownNetNS }) {
		return false
	}
	if o.cachedNetNS(f.Owner.ID, false).found == f.ownNetNS {
		return true
	}
	reportedByAnother := slices.ContainsFunc(o.reporters[f.Addr], func(s *Sandbox) bool { return s.ID != f.Owner.ID })
	isOnlyFile := len(o.reservationsOf(f.Addr)) == 1
	return ident.FromRuntime(f.Owner.ID) && isOnlyFile && isSandbox(f.ownNetNS) && !reportedByAnother
}

// logChanges tells the history which files are there that our plugin did not make.
func logChanges(ctx context.Context, n *NetworkReport) {
	var present []store.Observed
	for _, f := range n.Findings {
		stands := f.Action == Restored || (f.Reserved() && f.Action != Released && f.Action != TornDown)
		if stands && f.Junk == nil && (f.Record == nil || f.Record.Adopted) {
			present = append(present, store.Observed{Reservation: f.Reservation, Pod: f.Pod})
		}
	}
	n.Store.LogObserved(ctx, present)
}
