package gc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ipamlocal/ipam-local/store"
)

// markOrphan notes on a Held finding whether its sandbox is an orphan, and what
// can be done about it.
func (c *Collector) markOrphan(t *testimony, f *Finding, e evidence, entry *CacheEntry) {
	home := e.netns.found
	if home == nil && e.netns.presence != Alive {
		home = e.heldIn
	}
	madeByCRI := isSandboxID(f.Owner.ID) && f.Pod.Namespace != "" && f.Pod.Name != ""
	if e.doubt != nil || !e.runtimeAsked || e.sandbox != nil || !madeByCRI || home == nil || home.Host || home.PID != 0 {
		return
	}
	f.Orphan = true
	// DEL frees the address even if it cannot reach the interface.
	f.removable = entry != nil && t.netns(nil, entry).found == home &&
		!slices.ContainsFunc(t.holders[f.Addr], func(ns *Namespace) bool { return ns != home })

	f.Reason += "; an orphan (not listed, no process)"
	switch {
	case !f.removable:
		f.Reason += "; --teardown-orphans cannot reach it through libcni's cache, so delete its link by hand"
	case c.Teardown == nil:
		f.Reason += "; --teardown-orphans removes it"
	case f.Age < c.OrphanGrace:
		f.Reason += "; newer than --orphan-grace " + c.OrphanGrace.String()
	}
}

func (c *Collector) dueForTeardown(f *Finding) bool {
	return c.Teardown != nil && f.Orphan && f.removable && f.Age >= c.OrphanGrace
}

// orphan is a forgotten sandbox with its reservations in all networks.
type orphan struct {
	findings []*Finding
	stores   []*store.Store
	due      bool
}

// tearDownOrphans takes each sandbox whole, since unpinning its netns ends all
// of its attachments.
func (c *Collector) tearDownOrphans(ctx context.Context, report *Report) {
	var order []store.ContainerID
	orphans := map[store.ContainerID]*orphan{}
	for _, n := range report.Networks {
		for i := range n.Findings {
			f := &n.Findings[i]
			if f.Verdict != Held && f.Verdict != Live {
				continue
			}
			o := orphans[f.Owner.ID]
			if o == nil {
				o = &orphan{due: true}
				orphans[f.Owner.ID], order = o, append(order, f.Owner.ID)
			}
			o.findings, o.stores = append(o.findings, f), append(o.stores, n.Store)
			o.due = o.due && c.dueForTeardown(f)
		}
	}
	for _, id := range order {
		if o := orphans[id]; o.due && ctx.Err() == nil {
			action, err := c.tearDown(ctx, report.testimony, o)
			if err != nil {
				report.errs.add(fmt.Errorf("tear down sandbox %s: %w", id, err))
			}
			for _, f := range o.findings {
				f.Action = action
			}
		}
	}
}

var errChanged = errors.New("the reservation has changed")

func (c *Collector) tearDown(ctx context.Context, t *testimony, o *orphan) (Action, error) {
	if c.DryRun {
		return WouldTearDown, nil
	}
	// DEL takes the lock itself, so the reread cannot share it.
	for i, f := range o.findings {
		err := o.stores[i].Update(ctx, c.LockTimeout, func(tx *store.Tx) error {
			current, _, err := tx.Get(f.Addr)
			if err == nil && !current.Same(f.Reservation) {
				return errChanged
			}
			return err
		})
		if errors.Is(err, errChanged) {
			return Changed, nil
		} else if err != nil {
			return Failed, err
		}
	}
	owner := o.findings[0].Owner
	if err := c.Teardown(ctx, t.cache[owner.ID], t.cached(o.stores[0].Network(), owner).NetNS); err != nil {
		return Failed, err
	}
	return TornDown, nil
}
