package gc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// tearDownOrphans takes each sandbox whole, once all its attachments are due.
func (c *Collector) tearDownOrphans(ctx context.Context, report *Report) {
	notDue := func(a findingInNetwork) bool { return !c.dueForTeardown(a.Finding) }
	how := removal{eventlog.ByCollector, func(f *Finding) bool { return f.Removable }, c.replayDELs}
	for _, attachments := range report.attachmentsInUse(c.dueForTeardown) {
		if !slices.ContainsFunc(attachments, notDue) && ctx.Err() == nil {
			c.tearDown(ctx, report, attachments, how)
		}
	}
}

// tearDownByHand removes a sandbox that has no process, even where libcni's cache cannot reach it.
func (c *Collector) tearDownByHand(ctx context.Context, report *Report, id store.ContainerID) {
	attachments := report.attachmentsInUse(func(f *Finding) bool { return f.Owner.ID == id })[0]
	if i := slices.IndexFunc(attachments, func(a findingInNetwork) bool { return !isIdle(a.Finding) }); i >= 0 {
		busy := attachments[i]
		report.errs.Add(fmt.Errorf("sandbox %s also has %s, which is in use (%s: %s)",
			id, busy.Addr, busy.Verdict, busy.Reason))
		for _, a := range attachments {
			a.Action = Refused
		}
		return
	}
	c.tearDown(ctx, report, attachments, removal{eventlog.ByAdmin, isIdle, c.unplugAndRelease})
}

// removal is one way to tear a sandbox down.
type removal struct {
	by eventlog.Actor
	// stillWanted checks an attachment in the survey that is made just before.
	stillWanted func(*Finding) bool
	// remove may return a note for the admin, even if it succeeds.
	remove func(context.Context, *observations, []findingInNetwork) (note string, err error)
}

// tearDown surveys the sandbox once more, because the report may be minutes old, and
// removes it if nothing has changed. Overlapping runs take turns, so the later one
// finds the files gone, and neither counts nor fails.
func (c *Collector) tearDown(ctx context.Context, report *Report, attachments []findingInNetwork, how removal) {
	id, action, note := attachments[0].Owner.ID, WouldTearDown, ""
	isOwn := func(r store.Reservation) bool { return r.Owner.ID == id }
	inTurn := func() (err error) {
		fresh := c.survey(ctx, scope{by: byTeardown, extent: reservationsOnly, only: isOwn})
		if fresh.QueryErr != nil {
			return fresh.QueryErr
		}
		current := slices.Concat(fresh.attachmentsInUse(func(f *Finding) bool { return isOwn(f.Reservation) })...)
		unchanged := func(was, is findingInNetwork) bool { return is.Same(was.Reservation) && how.stillWanted(is.Finding) }
		if !slices.EqualFunc(attachments, current, unchanged) {
			action = Changed
			return fresh.VisibilityErr
		}
		if note, err = how.remove(ctx, fresh.seen, current); err == nil {
			action = TornDown
			c.logTeardown(ctx, current, how.by)
		}
		return err
	}
	if !c.DryRun {
		action = Failed
		if err := attachments[0].network.Store.Exclusively(ctx, store.TearingDown, c.LockTimeout, inTurn); err != nil {
			report.errs.Add(fmt.Errorf("tear down sandbox %s: %w", id, err))
		}
	}
	for _, a := range attachments {
		a.Action, a.Reason = action, a.Reason+note
		if action == TornDown {
			a.Advice = Advice{}
		} else if action == Failed && how.by == eventlog.ByCollector {
			a.Advice = Advice{Kind: TearDownWithoutDEL}
		}
	}
}

func (c *Collector) logTeardown(ctx context.Context, attachments []findingInNetwork, by eventlog.Actor) {
	why := "an orphan: no runtime listed it, and it had no process"
	if by == eventlog.ByAdmin {
		why = "its teardown was asked for, and it had no process"
	}
	for i, a := range attachments {
		same := func(earlier findingInNetwork) bool { return earlier.network == a.network && earlier.Owner == a.Owner }
		event := eventlog.Event{
			Kind: eventlog.TornDown, By: by, Addr: a.Addr, Owner: a.Owner, Pod: a.Pod, Held: a.Age, Why: why,
		}
		// If the lock cannot be had, only the history is lost.
		_ = a.network.Store.Update(context.WithoutCancel(ctx), c.LockTimeout, func(tx *store.Tx) error {
			tx.Log(event)
			if !slices.ContainsFunc(attachments[:i], same) {
				tx.CountLostDEL(by)
			}
			return nil
		})
	}
}

func (c *Collector) replayDELs(ctx context.Context, o *observations, attachments []findingInNetwork) (string, error) {
	a := attachments[0]
	return "", c.Teardown(ctx, o.cache[a.Owner.ID], o.cached(a.network.name, a.Owner).NetNS)
}

// unplugAndRelease replays what DELs it can, and deletes the links that they leave.
// No file is removed while its address is still on an interface.
func (c *Collector) unplugAndRelease(ctx context.Context, o *observations, attachments []findingInNetwork) (string, error) {
	if c.Teardown == nil {
		return "", errors.New("this collector cannot tear down a sandbox")
	}
	id, netns := attachments[0].Owner.ID, attachments[0].ownNetNS
	unplug := func(which func(findingInNetwork) bool) (err error) {
		for _, a := range attachments {
			if which(a) {
				err = errors.Join(err, c.Kernel.Unplug(*a.ownNetNS, a.Addr))
			}
		}
		return err
	}
	// A DEL that cannot reach the netns would free the address and leave the link.
	err := unplug(func(a findingInNetwork) bool { return !a.delReaches })
	note := ""
	if err != nil {
		return "", err
	}
	if err := c.Teardown(ctx, o.cache[id], ""); err != nil {
		note = "; its DEL failed, so firewall rules may be left: " + err.Error()
	}
	if err := unplug(func(findingInNetwork) bool { return true }); err != nil {
		return "", err
	}
	for _, pin := range netns.Pins {
		err = errors.Join(err, c.Teardown(ctx, nil, pin))
	}
	for _, a := range attachments {
		release := func(tx *store.Tx) error {
			_, err := tx.ReleaseAs(store.Ending{By: eventlog.ByAdmin, Pod: a.Pod}, a.Reservation)
			return err
		}
		err = errors.Join(err, a.network.Store.Update(context.WithoutCancel(ctx), c.LockTimeout, release))
	}
	return note, err
}
