package ipam

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// This file is one round of an ADD: it asks the kernel, takes the lock, chooses, and writes what it has chosen.

// sight is the kernel's answer in one round, with the uptimes that say how old it was when ADD went by it.
type sight struct {
	kernel.Answer
	from, until, lockedAt time.Duration
}

// decide returns what to do next. If that is a grant, it has written the reservations.
func (a *add) decide(ctx context.Context) (next decision, seen sight, err error) {
	seen = a.look(ctx)
	err = a.store.Update(ctx, a.conf.LockTimeout, func(tx *store.Tx) (err error) {
		seen.lockedAt = tx.Now().Uptime
		// Save the settings even if this ADD fails. They tell DEL the history's size, and reports the ranges.
		a.saveSettings(tx)
		next, err = a.decideUnderLock(ctx, tx, seen.Holders)
		return err
	})
	return next, seen, err
}

func (a *add) decideUnderLock(ctx context.Context, tx *store.Tx, holders kernel.Holders) (decision, error) {
	if tx.IsReplaying(a.attachment.ID) {
		return wait{}, nil
	}
	owned, err := tx.Owned(a.attachment)
	if err != nil {
		return nil, err
	}
	if walked := a.healed.walk; walked != nil && !walked.tryLater {
		tx.MarkWalked(walked.after)
	}
	if scan, isWalked := tx.LastScan(); !isWalked && a.healed.walk == nil {
		return heal{purpose: toCatchUp, scan: scan}, nil
	}

	if a.conf.Link.Kind != link.Unknown {
		tx.LockNeighbours(ctx)
	}
	leased, err := a.lockLeases(ctx, tx)
	if err != nil {
		return nil, err
	}
	defer leased.unlock()

	c := newChooser(a, tx, holders, leased)
	next, err := c.choose(owned)
	if err != nil {
		return nil, err
	}
	tx.PruneCooling(c.cooling)
	return next, a.write(tx, leased, next)
}

// look asks the kernel who has the ranges' addresses. If that fails, ADD goes on with the answers
// that it got, its files and its records, which is still more than host-local has.
func (a *add) look(ctx context.Context) sight {
	from := a.plugin.Clock().Uptime
	answer, err := a.plugin.Kernel.Holders(ctx, kernel.Question{
		Ranges: a.conf.Sets, Sandbox: a.netns, Link: a.conf.Link, Brief: !a.hasLooked, Notebook: a.store,
	})
	a.hasLooked = true
	a.lookErr = cmp.Or(a.lookErr, err)
	return sight{Answer: answer, from: from, until: a.plugin.Clock().Uptime}
}

// For the kernel's answer to go wrong, another sandbox must take an address and then lose its file
// and its record. So the answer stands if the lock was had at once, and the asking did not stall.
const longestWait, longestAsking = 5 * time.Millisecond, 250 * time.Millisecond

// lookAgain runs after the files are written and the lock is let go, and reports whether a granted address
// turns out to be taken. It asks again if the answer had grown old by then, and for what a brief answer left out.
// Refreshing the answer before writing could starve the ADD, since each refresh gives up the lock.
func (a *add) lookAgain(ctx context.Context, granted grant, before sight) (isTaken bool) {
	if before.lockedAt-before.until <= longestWait && before.until-before.from <= longestAsking {
		isHosts := func(p pick) bool { return p.Addr.Is4() && a.plugin.Kernel.MayHave(p.Addr) }
		return before.HostCutShort && slices.ContainsFunc(granted.picks, isHosts)
	}
	now := a.look(ctx)
	return slices.ContainsFunc(granted.picks, func(p pick) bool {
		return hasNewHolder(before.Holders[p.Addr], now.Holders[p.Addr])
	})
}

// hasNewHolder leaves out a sandbox's lo, on which a pod may add and remove addresses without end.
func hasNewHolder(before, now []kernel.Holder) bool {
	return slices.ContainsFunc(now, func(h kernel.Holder) bool {
		return !slices.Contains(before, h) && (h.Index != kernel.LoopbackIndex || h.NSID < 0)
	})
}
