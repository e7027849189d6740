package ipam

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

const (
	// walkTimeout is well below the two minutes that kubelet gives a sandbox to start.
	walkTimeout = 10 * time.Second
	// earlyTimeout is for healing that the pod does not need.
	earlyTimeout = 2 * time.Second
	// turnTimeout is how long an ADD waits for the healing of others, before it heals beside them.
	turnTimeout = 10 * time.Second
	// After mostHealings, what appears during a healing no longer makes an ADD heal again.
	// So a busy node cannot keep it from an answer.
	mostHealings = 16
)

// healings is what an ADD has learnt from its healing so far. The zero value is for one that has not healed.
type healings struct {
	// walk is nil until it has caught up with other writers.
	walk *walk
	// hasReclaimed is set once the plain leaks have been freed, by this ADD or by another since it began.
	hasReclaimed bool
	// hasJudged is set once it has healed itself. The Healing is then that of the last time.
	hasJudged bool
	gc.Healing
	// holders were seen before that healing, which has therefore judged them.
	holders kernel.Holders
	count   int
}

// walk is a search of /proc for sandboxes that have no netns ID.
type walk struct {
	// after is the scan of the directory that led to it.
	after store.Scan
	// tryLater is whether it failed in a way that may pass.
	tryLater bool
}

func (h *healings) isFinal() bool { return h.count >= mostHealings }

// standingOf is for an address with no file, which the holders have or the records name. It returns the proof of its use too.
func (h *healings) standingOf(addr netip.Addr, holders []kernel.Holder, records []*store.Record) (standing, string) {
	// The healing cannot have judged a record or a holder that has appeared since.
	hasNewRecord := slices.ContainsFunc(records, func(r *store.Record) bool { return !includes(h.Records, r) })
	isNews := hasNewRecord || hasNewHolder(h.holders[addr], holders)
	switch {
	case !h.hasJudged:
		return standingUnjudged, ""
	case h.InUse[addr] != "":
		return standingInUse, h.InUse[addr]
	case isNews && !h.isFinal():
		return standingUnjudged, ""
	case hasNewRecord: // no further healing will come, and only an ADD of a moment ago leaves a new record
		return standingInUse, "another sandbox has just been given it"
	}
	return standingDoubtful, ""
}

// split parts an attachment's reservations into those whose sandbox may be alive, and those that the healing has found dead.
func (h *healings) split(owned []store.Reservation) (live, dead []store.Reservation) {
	for _, r := range owned {
		if slices.ContainsFunc(h.OwnDead, r.Same) {
			dead = append(dead, r)
		} else {
			live = append(live, r)
		}
	}
	return live, dead
}

// includes reports whether records has this very one, and not just a later one of its owner.
func includes(records []*store.Record, record *store.Record) bool {
	return slices.ContainsFunc(records, func(r *store.Record) bool {
		return r.Owner == record.Owner && r.Uptime == record.Uptime && r.NetNS == record.NetNS
	})
}

// heal does the work that a round has called for, in which the kernel's answer was seen.
// ADDs take turns at it, so that one's reclaiming can serve the others.
func (a *add) heal(ctx context.Context, work heal, seen sight) {
	if work.purpose == toCatchUp {
		a.healed.walk = a.catchUp(ctx, work.scan)
		return
	}
	// The removal of a host port may hang, and must not keep other ADDs from their plain leaks.
	if work.purpose != toRemovePorts {
		// After a timeout this ADD heals beside the one that is slow.
		endTurn, _ := a.store.TakeTurn(ctx, store.Reclaiming, turnTimeout)
		defer endTurn()
	}
	a.healed.hasReclaimed = true
	if work.purpose == toReclaim && (!a.conf.Reclaim || a.store.StartedAfter(store.Reclaiming, seen.lockedAt)) {
		return
	}
	call := gc.ADD{NeighbourRecords: a.neighbourRecords(ctx)}
	if work.purpose == toRemovePorts {
		a.triedPorts = append(a.triedPorts, work.mapped...)
		call.Needs = func(addr netip.Addr) bool { return slices.Contains(work.mapped, addr) }
	}
	a.healed.Healing = a.runHealer(ctx, a.healer(), call)
	a.healed.hasJudged = true
	a.healed.holders = seen.Holders
	a.healed.count++
	a.lookErr = cmp.Or(a.lookErr, a.healed.LookErr)
}

// catchUp makes the sandboxes that host-local has started visible to a look, and then has the healer see to the rest.
func (a *add) catchUp(ctx context.Context, after store.Scan) *walk {
	ctx, cancel := context.WithTimeout(ctx, walkTimeout)
	defer cancel()
	view, tryLater, err := a.plugin.Kernel.AssignNSIDs(ctx)
	a.lookErr = cmp.Or(a.lookErr, err)
	a.healer().CatchUp(ctx, view, a.netns)
	return &walk{after, tryLater}
}

// neighbourRecords returns those of the other networks on this link that name an address which this one could give.
func (a *add) neighbourRecords(ctx context.Context) (records []*store.Record) {
	if a.conf.Link.Kind == link.Unknown {
		return nil
	}
	for _, other := range a.store.Neighbours() {
		if isOnLink(other, a.conf.Link) {
			records = append(records, other.SideSnapshot(ctx).Records...)
		}
	}
	return slices.DeleteFunc(records, func(r *store.Record) bool {
		return !slices.ContainsFunc(r.Addresses(), iprange.Sets(a.conf.Sets).Contains)
	})
}

func (a *add) healer() gc.Healer {
	return a.plugin.healer(a.store, a.conf.LockTimeout, &a.conf.Settings)
}

// runHealer fills in the rest of call.
func (a *add) runHealer(ctx context.Context, h gc.Healer, call gc.ADD) gc.Healing {
	if a.conf.Reclaim {
		defer a.store.RecordRun(store.Reclaiming, a.plugin.Clock())
	}
	call.Owner, call.NetNS, call.Reclaim = a.attachment, a.netns.Path, a.conf.Reclaim
	return h.Heal(ctx, call)
}

// reclaimEarly frees dead reservations before a range set runs out, so that they have
// cooled when they are needed. It does so at most once in a third of the cooldown.
func (a *add) reclaimEarly(ctx context.Context, sizes []float64) {
	since := a.plugin.Clock().Uptime - a.conf.Cooldown/3
	if a.store.StartedAfter(store.Reclaiming, since) || !a.hasCrowdedSet(sizes) {
		return
	}
	h := a.healer()
	h.LookTimeout = earlyTimeout
	h.LockTimeout = min(earlyTimeout, a.conf.LockTimeout)
	// The pod has its addresses, so it waits for no other ADD's turn.
	endTurn, err := a.store.TakeTurn(ctx, store.Reclaiming, 0)
	defer endTurn()
	if err == nil {
		a.runHealer(ctx, h, gc.ADD{})
	}
}

func (a *add) hasCrowdedSet(sizes []float64) bool {
	unavailable, _ := a.store.Addresses()
	for _, stamp := range a.store.Cooling(a.conf.Cooldown).Stamps() {
		unavailable = append(unavailable, stamp.Addr)
	}
	slices.SortFunc(unavailable, netip.Addr.Compare)
	unavailable = slices.Compact(unavailable)
	for i, set := range a.conf.Sets {
		if isCrowded(sizes[i], count(unavailable, set.Usable)) {
			return true
		}
	}
	return false
}

// isCrowded reports whether under a quarter of size addresses is left.
func isCrowded(size float64, unavailable int) bool { return float64(unavailable) > 0.75*size }

func count(addrs []netip.Addr, test func(netip.Addr) bool) (n int) {
	for _, addr := range addrs {
		if test(addr) {
			n++
		}
	}
	return n
}
