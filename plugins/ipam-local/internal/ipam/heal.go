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
	"github.com/ipamlocal/ipam-local/store"
)

const (
	// earlyTimeout is for healing that the pod does not need.
	earlyTimeout = 2 * time.Second
	// turnTimeout is how long an ADD waits for the healing of others, before it heals beside them.
	turnTimeout = 10 * time.Second
)

// healing is what an ADD knows in its second try.
type healing struct {
	gc.Healing
	// holders were seen before the healing, which has therefore judged them.
	holders kernel.Holders
	// final is set once the node has changed under this ADD too often for it to start again.
	final bool
}

func (h *healing) isFinal() bool { return h != nil && h.final }

// split parts an attachment's reservations into those whose sandbox may be alive, and those that the healing
// has found dead. Before any healing, all may be alive.
func (h *healing) split(owned []store.Reservation) (live, dead []store.Reservation) {
	for _, r := range owned {
		if h != nil && slices.ContainsFunc(h.OwnDead, r.Same) {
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

// heal frees what is dead, and learns what is in use. ADDs take turns at it, so that one's healing can serve the others.
func (a *add) heal(ctx context.Context, first outcome, final bool) *healing {
	// After a timeout this ADD heals beside the one that is slow.
	endTurn, _ := a.store.TakeTurn(ctx, store.Reclaiming, turnTimeout)
	defer endTurn()

	healed := &healing{final: final}
	hasSomethingToJudge := first.needsJudging || final
	mayFreeSomething := a.conf.Reclaim && !a.store.StartedAfter(store.Reclaiming, first.lockedAt)
	if hasSomethingToJudge || mayFreeSomething {
		healed.Healing = a.runHealer(ctx, a.healer(), first.neighbourRecords)
		healed.holders = first.seen.Holders
		a.lookErr = cmp.Or(a.lookErr, healed.LookErr)
	}
	return healed
}

func (a *add) healer() gc.Healer {
	return a.plugin.healer(a.store, a.conf.LockTimeout, &a.conf.Settings)
}

// runHealer is ADD's one way into the engine.
func (a *add) runHealer(ctx context.Context, h gc.Healer, neighbourRecords []*store.Record) gc.Healing {
	if a.conf.Reclaim {
		defer a.store.RecordRun(store.Reclaiming, a.plugin.Clock())
	}
	return h.Heal(ctx, gc.ADD{
		Owner: a.owner, NetNS: a.netns.Path, Reclaim: a.conf.Reclaim, NeighbourRecords: neighbourRecords,
	})
}

// reclaimEarly frees dead reservations before a range set runs out, so that they have
// cooled when they are needed. It does so at most once in a third of the cooldown.
func (a *add) reclaimEarly(ctx context.Context) {
	since := a.plugin.Clock().Uptime - a.conf.Cooldown/3
	if a.store.StartedAfter(store.Reclaiming, since) || !a.hasCrowdedSet() {
		return
	}
	h := a.healer()
	h.Collector.LookTimeout = earlyTimeout
	h.Collector.LockTimeout = min(earlyTimeout, a.conf.LockTimeout)
	// The pod has its addresses, so it waits for no other ADD's turn.
	endTurn, err := a.store.TakeTurn(ctx, store.Reclaiming, 0)
	defer endTurn()
	if err == nil {
		a.runHealer(ctx, h, nil)
	}
}

func (a *add) hasCrowdedSet() bool {
	unavailable, _ := a.store.Addresses()
	for _, stamp := range a.store.Cooling(a.conf.Cooldown).Stamps() {
		unavailable = append(unavailable, stamp.Addr)
	}
	slices.SortFunc(unavailable, netip.Addr.Compare)
	unavailable = slices.Compact(unavailable)
	return slices.ContainsFunc(a.conf.Sets, func(set iprange.Set) bool {
		return isCrowded(set, count(unavailable, set.Usable))
	})
}

// isCrowded reports whether under a quarter of set is left.
func isCrowded(set iprange.Set, unavailable int) bool {
	return float64(unavailable) > 0.75*set.Capacity()
}

func count(addrs []netip.Addr, test func(netip.Addr) bool) (n int) {
	for _, addr := range addrs {
		if test(addr) {
			n++
		}
	}
	return n
}
