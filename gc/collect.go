package gc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

func isLeaked(f *Finding) bool { return f.Verdict == Leaked }

// isPlainLeak reports whether removing f's file is all that it takes to end a leak.
func isPlainLeak(f *Finding) bool { return isLeaked(f) && !f.mapped }

// Collect restores what is missing, frees what has leaked and tears down orphans.
// It also writes a record for each of host-local's files whose sandbox it finds.
func (c *Collector) Collect(ctx context.Context) *Report {
	wanted := func(f *Finding) bool { return isLeaked(f) || f.Verdict == Missing || c.dueForTeardown(f) }
	report := c.settledSurvey(ctx, scope{by: byCollector}, wanted)
	// Restores come first, and go ahead even if the runtime or a look failed. They rest on what
	// was seen, and until they are done a live address can be handed out again.
	for i := range report.Networks {
		c.restore(ctx, report, &report.Networks[i], eventlog.ByCollector)
	}
	if report.QueryErr != nil {
		return report
	}
	for i := range report.Networks {
		c.release(ctx, report, &report.Networks[i], eventlog.ByCollector, isPlainLeak)
	}
	// These two run other plugins, which may hang, so they come after the plain leaks.
	everyRecord := func(*store.Record) bool { return true }
	c.removeHostPorts(ctx, report, portWork{by: eventlog.ByCollector, frees: isLeaked, forgets: everyRecord})
	c.tearDownOrphans(ctx, report)
	if !c.DryRun && report.seen.place != wrongPlace {
		c.updateSideState(ctx, report)
	}
	return report
}

// step is one kind of change to the files.
type step struct {
	chosen  func(*Finding) bool
	planned Action
	change  func(*store.Tx, *Finding) (Action, error)
}

// act makes the change to each chosen finding under the lock, in batches.
func (c *Collector) act(ctx context.Context, report *Report, n *NetworkReport, s step) {
	var todo []*Finding
	for i := range n.Findings {
		if f := &n.Findings[i]; s.chosen(f) {
			f.Action = s.planned
			todo = append(todo, f)
		}
	}
	if c.DryRun {
		return
	}
	fail := func(err error) {
		if err != nil {
			report.errs.Add(fmt.Errorf("network %s: %w", n.name, err))
		}
	}
	fail(inBatches(ctx, n.Store, c.LockTimeout, len(todo), func(tx *store.Tx, i int) {
		action, err := s.change(tx, todo[i])
		todo[i].Action = action
		fail(err)
	}, func(done int) {
		if c.Progress != nil {
			c.Progress(n.name, done, len(todo))
		}
	}))
	for _, f := range todo {
		if f.Action == s.planned { // the lock was not to be had, or the run was stopped
			f.Action = Failed
		}
	}
}

func (c *Collector) release(
	ctx context.Context, report *Report, n *NetworkReport, by eventlog.Actor, chosen func(*Finding) bool,
) {
	// On a node that runs host-local, no ADD drops old stamps, so the collector does.
	prune := by == eventlog.ByCollector || by == eventlog.ByAdmin
	counted := map[store.Owner]bool{}
	c.act(ctx, report, n, step{chosen, WouldRelease, func(tx *store.Tx, f *Finding) (Action, error) {
		if prune {
			tx.PruneCooling(tx.Cooling(n.Cooldown))
			prune = false
		}
		end := store.Ending{By: by, Why: f.Reason, Pod: f.Pod, SkipCooldown: f.era != thisBoot}
		switch released, err := tx.ReleaseAs(end, f.Reservation); {
		case err != nil:
			return Failed, err
		case !released:
			return Changed, nil
		}
		// One DEL would have freed all of an attachment's addresses. An empty file names no attachment.
		if by != eventlog.ByAdmin && !counted[f.Owner] {
			tx.CountLostDEL(by)
			counted[f.Owner] = f.Owner.ID != ""
		}
		return Released, nil
	}})
}

func (c *Collector) restore(ctx context.Context, report *Report, n *NetworkReport, by eventlog.Actor) {
	missing := func(f *Finding) bool { return f.Verdict == Missing && f.Action == "" }
	// A file that is restored from the cache gets a record. If host-local's DEL was
	// under way after all, that record proves the sandbox's death a moment later.
	adoptions := c.describeNetNS(n, func(f *Finding) bool { return missing(f) && f.ground != fromRecord && !c.DryRun })
	c.act(ctx, report, n, step{missing, WouldRestore, func(tx *store.Tx, f *Finding) (Action, error) {
		// A DEL may have run since the survey, and must not be undone.
		if (f.ground == fromRecord && tx.RecordOf(f.Owner) == nil) ||
			(f.ground != fromRecord && n.Store.ReleasedWithin(recentRelease, f.Addr, f.Owner.ID)) {
			return Changed, nil
		}
		switch err := tx.Restore(by, f.Addr, f.Owner, f.Pod); {
		case errors.Is(err, fs.ErrExist):
			return Changed, nil
		case err != nil:
			return Failed, err
		}
		if restored, found, _ := tx.Get(f.Addr); found {
			f.Reservation = restored
		}
		if netns, ok := adoptions[f]; ok {
			tx.Adopt(f.Reservation, netns, f.Pod)
		}
		return Restored, nil
	}})
}
