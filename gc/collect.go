package gc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"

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

// Collect restores what is missing, frees what has leaked and tears down orphans.
func (c *Collector) Collect(ctx context.Context) *Report {
	leaked := func(f *Finding) bool { return f.Verdict == Leaked }
	report := c.settledSurvey(ctx, func(f *Finding) bool { return leaked(f) || c.dueForTeardown(f) })
	// Restores come first and despite doubt: they rest on what was seen, and
	// until they are done a live address can be handed out again.
	for i := range report.Networks {
		c.restore(ctx, report, &report.Networks[i])
	}
	if report.Doubt != nil {
		return report
	}
	for i := range report.Networks {
		c.release(ctx, report, &report.Networks[i], leaked)
		c.forget(ctx, report, &report.Networks[i])
	}
	c.tearDownOrphans(ctx, report)
	return report
}

// Release frees addrs whatever their verdict, unless they are in use or a witness
// is missing; force overrides that. An address that nobody has reserved, or that
// is reserved in several networks, is an error.
func (c *Collector) Release(ctx context.Context, addrs []netip.Addr, force bool) *Report {
	asked := func(f *Finding) bool { return f.Reserved() && slices.Contains(addrs, f.Addr) }
	safe := func(f *Finding) bool { return f.Verdict != Live && f.Verdict != Held && f.Verdict != Young }
	report := c.settledSurvey(ctx, func(f *Finding) bool { return !force && asked(f) && safe(f) })

	for _, addr := range addrs {
		owners := report.ownersOf(addr)
		if len(owners) == 0 {
			report.errs.add(fmt.Errorf("%s is not reserved in any network that was read", addr))
		}
		for i := range report.Networks {
			f := report.Networks[i].find(addr)
			var refusal error
			switch {
			case f == nil:
				continue
			case len(owners) > 1:
				refusal = fmt.Errorf("%s is reserved in %s and elsewhere; choose with --network or --data-dir", addr, report.Networks[i].Store.Dir())
			case f.Junk != nil:
				refusal = fmt.Errorf("%s is not a reservation: %w; remove it by hand", addr, f.Junk)
			case force:
			case !safe(f):
				refusal = fmt.Errorf("%s is in use by %s (%s: %s); --force releases it all the same, and two pods may then share it",
					addr, describe(&Sandbox{ID: f.Owner.ID, Pod: f.Pod}), f.Verdict, f.Reason)
			case report.Doubt != nil:
				refusal = fmt.Errorf("%s may be in use, as the runtime or the kernel could not be asked; --force releases it all the same", addr)
			}
			switch {
			case refusal != nil:
				f.Action = Refused
				report.errs.add(refusal)
			case !safe(f):
				f.Reason += "; forced, so two pods may come to share it"
			case f.Verdict != Leaked:
				f.Reason = "its release was asked for"
			}
		}
	}
	report.forced = force
	for i := range report.Networks {
		c.release(ctx, report, &report.Networks[i], func(f *Finding) bool { return asked(f) && f.Action == "" })
	}
	return report
}

// act runs change on each chosen finding under the lock, in batches.
func (c *Collector) act(ctx context.Context, report *Report, n *NetworkReport, chosen func(*Finding) bool, planned Action, change func(*store.Tx, *Finding) (Action, error)) {
	var todo []*Finding
	for i := range n.Findings {
		if f := &n.Findings[i]; chosen(f) {
			todo, f.Action = append(todo, f), planned
		}
	}
	if c.DryRun {
		return
	}
	fail := func(err error) {
		if err != nil {
			report.errs.add(fmt.Errorf("network %s: %w", n.Store.Network(), err))
		}
	}
	fail(inBatches(ctx, n.Store, c.LockTimeout, len(todo), func(tx *store.Tx, i int) {
		action, err := change(tx, todo[i])
		todo[i].Action = action
		fail(err)
	}, func(done int) {
		if c.Progress != nil {
			c.Progress(n.Store.Network(), done, len(todo))
		}
	}))
	for _, f := range todo {
		if f.Action == planned { // the lock was not to be had, or the run was stopped
			f.Action = Failed
		}
	}
}

func (c *Collector) release(ctx context.Context, report *Report, n *NetworkReport, chosen func(*Finding) bool) {
	trimmed := false
	c.act(ctx, report, n, chosen, WouldRelease, func(tx *store.Tx, f *Finding) (Action, error) {
		if !trimmed { // on a node that runs host-local, no ADD drops old stamps
			tx.Cooling(n.Cooldown)
			trimmed = true
		}
		switch released, err := tx.Release(f.Reservation, f.Pod.UID); {
		case err != nil:
			return Failed, err
		case !released:
			return Changed, nil
		}
		return Released, nil
	})
}

func (c *Collector) restore(ctx context.Context, report *Report, n *NetworkReport) {
	missing := func(f *Finding) bool { return f.Verdict == Missing }
	c.act(ctx, report, n, missing, WouldRestore, func(tx *store.Tx, f *Finding) (Action, error) {
		switch err := tx.Restore(f.Addr, f.Owner); {
		case errors.Is(err, fs.ErrExist):
			return Changed, nil
		case err != nil:
			return Failed, err
		}
		return Restored, nil
	})
}

// forget drops the records that have neither a reservation nor a sandbox.
func (c *Collector) forget(ctx context.Context, report *Report, n *NetworkReport) {
	if c.DryRun || !n.Exists {
		return
	}
	t := report.testimony
	var stale []store.Owner
	for _, record := range n.records {
		bound := slices.ContainsFunc(record.Addresses(), func(a netip.Addr) bool {
			f := n.find(a)
			return f != nil && f.Record == record
		})
		if !bound && !t.sandboxes[record.Owner.ID].live() && t.netns(record, nil).presence != Alive {
			stale = append(stale, record.Owner)
		}
	}
	report.errs.add(inBatches(ctx, n.Store, c.LockTimeout, len(stale), func(tx *store.Tx, i int) { tx.Forget(stale[i]) }, nil))
}
