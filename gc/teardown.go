package gc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// tearDownOrphans takes each sandbox whole, once all its attachments are due.
func (c *Collector) tearDownOrphans(ctx context.Context, report *Report) {
	ids, orphans := report.attachmentsInUse(c.dueForTeardown)
	for _, id := range ids {
		if c.allDue(orphans[id]) && ctx.Err() == nil {
			c.tearDown(ctx, report, orphans[id], removal{
				by: eventlog.ByCollector, stillWanted: func(_ *Report, f *Finding) bool { return f.Removable }, remove: c.replayDELs,
			})
		}
	}
}

// tearDownByHand removes a sandbox that has no process, even where libcni's cache
// cannot reach it.
func (c *Collector) tearDownByHand(ctx context.Context, report *Report, id store.ContainerID) {
	_, sandboxes := report.attachmentsInUse(func(f *Finding) bool { return f.Owner.ID == id })
	if i := slices.IndexFunc(sandboxes[id], func(a attachment) bool { return !report.hasIdleSandbox(a.Finding) }); i >= 0 {
		busy := sandboxes[id][i]
		report.errs.add(fmt.Errorf("sandbox %s also has %s, which is in use (%s: %s)", id, busy.Addr, busy.Verdict, busy.Reason))
		for _, a := range sandboxes[id] {
			a.Action = Refused
		}
		return
	}
	c.tearDown(ctx, report, sandboxes[id], removal{by: eventlog.ByAdmin, stillWanted: (*Report).hasIdleSandbox, remove: c.unplugAndRelease})
}

// removal is one way to tear a sandbox down.
type removal struct {
	by eventlog.Actor
	// stillWanted checks an attachment in the survey that is made just before.
	stillWanted func(*Report, *Finding) bool
	// remove may return a note for the admin, even if it succeeds.
	remove func(context.Context, *observations, []attachment) (note string, err error)
}

// tearDown surveys the sandbox once more, because the report may be minutes old, and
// removes it if nothing has changed. Overlapping runs take turns, so the later one
// finds the files gone, and neither counts nor fails.
func (c *Collector) tearDown(ctx context.Context, report *Report, attachments []attachment, how removal) {
	id, action, note := attachments[0].Owner.ID, WouldTearDown, ""
	if !c.DryRun {
		action = Failed
		err := attachments[0].network.Store.Exclusively(ctx, store.TearingDown, c.LockTimeout, func() (err error) {
			fresh := c.survey(ctx, scope{only: func(r store.Reservation) bool { return r.Owner.ID == id }, skipClaims: true, depth: Tasks})
			if fresh.Doubt != nil {
				return fresh.Doubt
			}
			_, current := fresh.attachmentsInUse(func(f *Finding) bool { return f.Owner.ID == id })
			unchanged := slices.EqualFunc(attachments, current[id], func(was, is attachment) bool {
				return is.Same(was.Reservation) && how.stillWanted(fresh, is.Finding)
			})
			if !unchanged {
				action = Changed
				return fresh.Unseen
			}
			if note, err = how.remove(ctx, fresh.observations, current[id]); err == nil {
				action = TornDown
				c.logTeardown(ctx, current[id], how.by)
			}
			return err
		})
		if err != nil {
			report.errs.add(fmt.Errorf("tear down sandbox %s: %w", id, err))
		}
	}
	for _, a := range attachments {
		if action == TornDown { // the advice on how to remove it has been taken
			a.Reason = cmp.Or(a.reasonWithoutAdvice, a.Reason)
		}
		a.Action, a.Reason = action, a.Reason+note
		if action == Failed && how.by == eventlog.ByCollector {
			a.Reason += "; to remove it without its DEL, run: " + c.command("release --teardown", a.Addr.String())
		}
	}
}

func (c *Collector) logTeardown(ctx context.Context, attachments []attachment, by eventlog.Actor) {
	why := "an orphan: no runtime listed it, and it had no process"
	if by == eventlog.ByAdmin {
		why = "its teardown was asked for, and it had no process"
	}
	for i, a := range attachments {
		counted := slices.ContainsFunc(attachments[:i], func(earlier attachment) bool { return earlier.network == a.network && earlier.Owner == a.Owner })
		// If the lock cannot be had, only the history is lost.
		_ = a.network.Store.Update(context.WithoutCancel(ctx), c.LockTimeout, func(tx *store.Tx) error {
			tx.Log(eventlog.Event{Kind: eventlog.TornDown, By: by, Addr: a.Addr, Owner: a.Owner, Pod: a.Pod, Held: a.Age, Why: why})
			if !counted {
				tx.CountLostDEL(by)
			}
			return nil
		})
	}
}

func (c *Collector) replayDELs(ctx context.Context, o *observations, attachments []attachment) (string, error) {
	a := attachments[0]
	return "", c.Teardown(ctx, o.cache[a.Owner.ID], o.cached(a.network.name, a.Owner).NetNS)
}

// unplugAndRelease replays what DELs it can, and deletes the links that they leave.
// No file is removed while its address is still on an interface.
func (c *Collector) unplugAndRelease(ctx context.Context, o *observations, attachments []attachment) (note string, err error) {
	inspector, ok := o.kernel.(Inspector)
	if !ok || c.Teardown == nil {
		return "", errors.New("this collector cannot tear down a sandbox")
	}
	id, netns := attachments[0].Owner.ID, attachments[0].ownNetNS
	unplug := func(which func(attachment) bool) (err error) {
		for _, a := range attachments {
			if which(a) {
				err = errors.Join(err, inspector.Unplug(*a.ownNetNS, a.Addr))
			}
		}
		return err
	}
	// A DEL that cannot reach the netns would free the address and leave the link.
	outOfReach := func(a attachment) bool {
		entry := o.cached(a.network.name, a.Owner)
		return entry == nil || entry.NetNS == "" || o.followEntry(entry).found != a.ownNetNS
	}
	if err := unplug(outOfReach); err != nil {
		return "", err
	}
	if err := c.Teardown(ctx, o.cache[id], ""); err != nil {
		note = "; its DEL failed, so firewall rules may be left: " + err.Error()
	}
	if err := unplug(func(attachment) bool { return true }); err != nil {
		return "", err
	}
	for _, pin := range netns.Pins {
		err = errors.Join(err, c.Teardown(ctx, nil, pin))
	}
	for _, a := range attachments {
		err = errors.Join(err, a.network.Store.Update(context.WithoutCancel(ctx), c.LockTimeout, func(tx *store.Tx) error {
			_, err := tx.ReleaseAs(store.Ending{By: eventlog.ByAdmin, Pod: a.Pod}, a.Reservation)
			return err
		}))
	}
	return note, err
}
