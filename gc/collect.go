package gc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Action is what a run did about a finding. It is empty if there was nothing to do.
type Action string

// The actions. The Would ones are those of a dry run.
const (
	Released      Action = "released"
	Restored      Action = "restored"
	TornDown      Action = "torn-down"
	WouldRelease  Action = "would-release"
	WouldRestore  Action = "would-restore"
	WouldTearDown Action = "would-tear-down"
	// Changed means that the file was made, remade or removed during the run.
	Changed Action = "changed"
	// Refused is the answer to a release of an address that may be in use.
	Refused Action = "refused"
	Failed  Action = "failed"
)

func isLeaked(f *Finding) bool { return f.Verdict == Leaked }

// Collect restores what is missing, frees what has leaked and tears down orphans.
// It also writes a record for each of host-local's files whose sandbox it finds.
func (c *Collector) Collect(ctx context.Context) *Report {
	report := c.settledSurvey(ctx, scope{}, func(f *Finding) bool { return isLeaked(f) || f.Verdict == Missing || c.dueForTeardown(f) })
	// Restores come first, and go ahead even if a witness failed. They rest on what
	// was seen, and until they are done a live address can be handed out again.
	for i := range report.Networks {
		c.restore(ctx, report, &report.Networks[i], eventlog.ByCollector)
	}
	if report.Doubt != nil {
		return report
	}
	for i := range report.Networks {
		c.release(ctx, report, &report.Networks[i], eventlog.ByCollector, isLeaked)
	}
	c.tearDownOrphans(ctx, report)
	if !c.DryRun && report.observations.placeErr == nil {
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
			report.errs.add(fmt.Errorf("network %s: %w", n.name, err))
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

func (c *Collector) release(ctx context.Context, report *Report, n *NetworkReport, by eventlog.Actor, chosen func(*Finding) bool) {
	// On a node that runs host-local, no ADD drops old stamps, so the collector does.
	prune := by == eventlog.ByCollector || by == eventlog.ByAdmin
	counted := map[store.Owner]bool{}
	c.act(ctx, report, n, step{chosen, WouldRelease, func(tx *store.Tx, f *Finding) (Action, error) {
		if prune {
			tx.PruneCooling(n.Cooldown)
			prune = false
		}
		switch released, err := tx.ReleaseAs(store.Ending{By: by, Why: f.Reason, Pod: f.Pod, SkipCooldown: f.skipCooldown}, f.Reservation); {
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
	adoptions := c.describeNetNS(n, func(f *Finding) bool { return missing(f) && !f.fromRecord && !c.DryRun })
	c.act(ctx, report, n, step{missing, WouldRestore, func(tx *store.Tx, f *Finding) (Action, error) {
		// A DEL may have run since the survey, and must not be undone.
		if (f.fromRecord && !tx.HasRecord(f.Owner)) || (!f.fromRecord && n.Store.ReleasedWithin(recentRelease, f.Addr, f.Owner.ID)) {
			return Changed, nil
		}
		switch err := tx.RestoreAs(by, f.Addr, f.Owner, f.Pod); {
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

// updateSideState does the bookkeeping that no ADD does where host-local serves a network.
func (c *Collector) updateSideState(ctx context.Context, report *Report) {
	files := map[netip.Addr]int{}
	report.each(func(_ *NetworkReport, f *Finding) {
		if f.Reserved() && len(report.observations.holders[f.Addr]) > 0 {
			files[f.Addr]++
		}
	})
	for i := range report.Networks {
		if n := &report.Networks[i]; n.Exists && n.readWhole && ctx.Err() == nil {
			c.forget(ctx, report, n)
			c.adopt(ctx, report, n, files)
			logChanges(ctx, n)
		}
	}
}

// forget drops the records that have neither a reservation nor a sandbox.
func (c *Collector) forget(ctx context.Context, report *Report, n *NetworkReport) {
	o := report.observations
	var stale []store.Owner
	for _, record := range n.records {
		bound := slices.ContainsFunc(record.Addresses(), func(a netip.Addr) bool {
			f := n.find(a)
			return f != nil && f.Record == record
		})
		if bound || o.sandboxes[record.Owner.ID].live() {
			continue
		}
		if netns := o.recordedNetNS(record); netns.presence != Alive && !netns.undecided {
			stale = append(stale, record.Owner)
		}
	}
	report.errs.add(inBatches(ctx, n.Store, c.LockTimeout, len(stale), func(tx *store.Tx, i int) { tx.Forget(stale[i]) }, nil))
}

// adopt writes a record for each file that has none and whose address is in exactly
// one live sandbox. files counts the networks in which each held address is reserved.
func (c *Collector) adopt(ctx context.Context, report *Report, n *NetworkReport, files map[netip.Addr]int) {
	adoptions := c.describeNetNS(n, func(f *Finding) bool {
		return f.Record == nil && f.Action == "" && (f.Verdict == Live || f.Verdict == Held) && report.observations.mayAdopt(f, files[f.Addr])
	})
	todo := slices.Collect(maps.Keys(adoptions))
	report.errs.add(inBatches(ctx, n.Store, c.LockTimeout, len(todo), func(tx *store.Tx, i int) {
		tx.Adopt(todo[i].Reservation, adoptions[todo[i]], todo[i].Pod)
	}, nil))
}

// describeNetNS returns what a record would say of each chosen finding's netns. It
// leaves out those for which the kernel gives no ID. Call it outside the lock.
func (c *Collector) describeNetNS(n *NetworkReport, chosen func(*Finding) bool) map[*Finding]store.NetNS {
	inspector, ok := c.Kernel.(Inspector)
	if !ok {
		return nil
	}
	described := map[*Finding]store.NetNS{}
	for i := range n.Findings {
		if f := &n.Findings[i]; f.ownNetNS != nil && chosen(f) {
			if netns, ok := inspector.Describe(*f.ownNetNS); ok {
				described[f] = netns
			}
		}
	}
	return described
}

// mayAdopt reports whether f.ownNetNS is surely the netns that f was made for. A record of
// the wrong netns would let ADD free the address when that netns ends.
func (o *observations) mayAdopt(f *Finding, files int) bool {
	if f.ownNetNS == nil || f.ownNetNS.Host || !slices.Contains(o.holders[f.Addr], f.ownNetNS) {
		return false
	}
	if o.cachedNetNS(f.Owner.ID, false).found == f.ownNetNS {
		return true
	}
	reportedByAnother := slices.ContainsFunc(o.reporters[f.Addr], func(s *Sandbox) bool { return s.ID != f.Owner.ID })
	return fromRuntime(f.Owner.ID) && files == 1 && f.ownNetNS.attached() && !reportedByAnother
}

// logChanges tells the history which files are there that our plugin did not make.
func logChanges(ctx context.Context, n *NetworkReport) {
	var present []store.Observed
	for i := range n.Findings {
		f := &n.Findings[i]
		stands := f.Action == Restored || (f.Reserved() && f.Action != Released && f.Action != TornDown)
		if stands && f.Junk == nil && (f.Record == nil || f.Record.Adopted) {
			present = append(present, store.Observed{Reservation: f.Reservation, Pod: f.Pod})
		}
	}
	n.Store.LogObserved(ctx, present)
}
