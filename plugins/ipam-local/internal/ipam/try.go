package ipam

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/store"
)

// state is how a try ended.
type state uint8

const (
	granted state = iota
	refused
	// needsHealing means that an address is not clear, or that a dead sandbox may have one.
	needsHealing
	// needsLease means that the node has no lease that would do, and that the cluster may give one.
	needsLease
	// outdated means that the node has changed since the evidence was gathered.
	outdated
	// needsWalk means that another writer may have started sandboxes that no look can see yet.
	needsWalk
	// awaitsReplay means that the collector is sending a DEL for this container's earlier sandbox.
	awaitsReplay
)

// outcome is what one try came to.
type outcome struct {
	state state
	// grants has one for each range set, if the state is granted.
	grants  []grant
	refusal *refusal
	// toRelease is what the attachment holds for an earlier sandbox. It keeps those that are among the grants.
	toRelease []store.Reservation
	// mayBeCrowded is whether a range set may have under a quarter of its addresses left.
	mayBeCrowded bool

	// seen is the kernel's answer, and lockedAt the uptime at which the lock was taken after it.
	seen     answer
	lockedAt time.Duration
	scan     store.Scan
	// needsJudging is whether an address with no file had a holder or a record, or the attachment has files.
	needsJudging bool
	// neighbourRecords are those that it met of other networks.
	neighbourRecords []*store.Record
}

// answer is who had the ranges' addresses between two uptimes.
type answer struct {
	kernel.Answer
	from, until time.Duration
}

// walk is a search of /proc for sandboxes that have no netns ID.
type walk struct {
	// after is the scan of the directory that led to it.
	after store.Scan
	// tryLater is whether it failed in a way that may pass.
	tryLater bool
}

// walkTimeout is well below the two minutes that kubelet gives a sandbox to start.
const walkTimeout = 10 * time.Second

// try looks, and then chooses and writes under the lock. healed is nil for a try that takes only clear addresses.
func (a *add) try(ctx context.Context, healed *healing) (outcome, error) {
	got, err := a.reserve(ctx, healed, nil)
	if err == nil && got.state == needsWalk {
		got, err = a.reserve(ctx, healed, a.walk(ctx, got.scan))
	}
	switch {
	case err != nil:
		return got, err
	case got.state == awaitsReplay:
		return outcome{state: outdated}, a.store.AwaitReplay(ctx, a.owner.ID, a.conf.LockTimeout)
	case got.state == granted && !healed.isFinal() && a.wasTakenMeanwhile(ctx, got):
		return outcome{state: outdated}, a.undo(ctx, got, "it turned out to be in use")
	}
	return got, nil
}

func (a *add) reserve(ctx context.Context, healed *healing, walked *walk) (got outcome, err error) {
	seen := a.look(ctx)
	err = a.store.Update(ctx, a.conf.LockTimeout, func(tx *store.Tx) error {
		// Save the settings even if this ADD fails. They tell DEL the history's size, and reports the ranges.
		a.saveSettings(tx)
		if tx.IsReplaying(a.owner.ID) {
			got.state = awaitsReplay
			return nil
		}
		owned, err := tx.Owned(a.owner)
		if err != nil {
			return err
		}
		if walked != nil && !walked.tryLater {
			tx.MarkWalked(walked.after)
		}
		if scan, isWalked := tx.LastScan(); !isWalked && walked == nil && healed == nil {
			got = outcome{state: needsWalk, scan: scan}
			return nil
		}
		p := newPicker(ctx, a, tx, seen.Holders, healed)
		if p.leases, err = a.lockLeases(ctx, tx); err != nil {
			return err
		}
		defer p.leases.unlock()
		if got, err = p.choose(owned); err != nil {
			return err
		}
		got.seen, got.lockedAt = seen, tx.Now().Uptime
		tx.PruneCooling(p.cooling)
		return a.write(tx, p.leases, got)
	})
	return got, err
}

// look asks the kernel who has the ranges' addresses. If that fails, ADD goes on with the answers
// that it got, its files and its records, which is still more than host-local has.
func (a *add) look(ctx context.Context) answer {
	from := a.plugin.Clock().Uptime
	seen, err := a.plugin.Kernel.Holders(ctx, kernel.Question{
		Ranges: a.conf.Sets, Sandbox: a.netns, Link: a.conf.Link, Brief: !a.hasLooked, Notebook: a.store,
	})
	a.hasLooked, a.lookErr = true, cmp.Or(a.lookErr, err)
	return answer{seen, from, a.plugin.Clock().Uptime}
}

// walk makes the sandboxes that host-local has started visible to look.
func (a *add) walk(ctx context.Context, after store.Scan) *walk {
	ctx, cancel := context.WithTimeout(ctx, walkTimeout)
	defer cancel()
	tryLater, err := a.plugin.Kernel.AssignNSIDs(ctx)
	a.lookErr = cmp.Or(a.lookErr, err)
	return &walk{after, tryLater}
}

// For the kernel's answer to go wrong, another sandbox must take an address and then lose its file
// and its record. So the answer stands if the lock was had at once, and the asking did not stall.
const longestWait, longestAsking = 5 * time.Millisecond, 250 * time.Millisecond

// wasTakenMeanwhile runs after the files are written and the lock is let go. It asks again if the answer had grown
// old by then, and for what a brief answer left out. Refreshing the answer before writing could starve the ADD,
// since each refresh gives up the lock.
func (a *add) wasTakenMeanwhile(ctx context.Context, got outcome) bool {
	before := got.seen
	if got.lockedAt-before.until <= longestWait && before.until-before.from <= longestAsking {
		isHosts := func(g grant) bool { return g.Addr.Is4() && a.plugin.Kernel.MayHave(g.Addr) }
		return before.HostCutShort && slices.ContainsFunc(got.grants, isHosts)
	}
	now := a.look(ctx)
	return slices.ContainsFunc(got.grants, func(g grant) bool {
		return hasNewHolder(before.Holders[g.Addr], now.Holders[g.Addr])
	})
}

// hasNewHolder leaves out a sandbox's lo, on which a pod may add and remove addresses without end.
func hasNewHolder(before, now []kernel.Holder) bool {
	return slices.ContainsFunc(now, func(h kernel.Holder) bool {
		return !slices.Contains(before, h) && (h.Index != kernel.LoopbackIndex || h.NSID < 0)
	})
}
