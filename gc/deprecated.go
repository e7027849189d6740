package gc

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/engine"
	"github.com/ipamlocal/ipam-local/store"
)

// Selection is what an admin asks to have released.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type Selection = engine.Selection

// ReleaseSelected is [Collector.Release] with more ways to choose.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (c *Collector) ReleaseSelected(ctx context.Context, s Selection) *Report {
	return c.run(ctx, func(e *engine.Collector, ctx context.Context) *engine.Report { return e.Release(ctx, s) })
}

// Sandboxes yields those that the runtime listed.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (r *Report) Sandboxes() iter.Seq[*Sandbox] {
	return cmp.Or(r.inner, new(engine.Report)).Sandboxes()
}

// Healer is the collector as the plugin runs it: on one network, with no runtime to ask.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type Healer struct {
	Collector Collector
	ReadCache func() ([]CacheEntry, error)
}

func (h Healer) inner() engine.Healer {
	return engine.Healer{Collector: *h.Collector.engine(), ReadCache: h.ReadCache}
}

// Dead returns those of the chosen reservations that are provably dead.
func (h Healer) Dead(ctx context.Context, chosen func(store.Reservation) bool) ([]store.Reservation, error) {
	return h.inner().Dead(ctx, chosen)
}

// Reclaim frees those of the chosen reservations that are provably dead.
func (h Healer) Reclaim(ctx context.Context, chosen func(store.Reservation) bool) error {
	return h.inner().Reclaim(ctx, chosen)
}

// ReleaseDisowned frees the reservations that the runtime has disowned, unless they may be in use.
func (h Healer) ReleaseDisowned(ctx context.Context, disowned func(store.Reservation) bool) error {
	return h.inner().ReleaseDisowned(ctx, disowned)
}

// Occupant is an address that is in use with no file. Only those that may be on the network's
// own link are listed, so SameBridge is always set, and Routed never.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type Occupant struct {
	Addr               netip.Addr
	SameBridge, Routed bool
}

// Recover restores the files of running sandboxes. It then returns the pool's addresses that are in use
// with no file, outside the netns own. With walk, it first gives IDs to host-local's macvlan sandboxes.
func (h Healer) Recover(ctx context.Context, own store.NetNS, walk bool) (occupants []Occupant, err error) {
	healer := h.inner()
	if walk {
		err = healer.GiveIDs(ctx)
	}
	examined, lookErr := healer.Examine(ctx, store.Owner{}, own.Path, func(store.Reservation) bool { return false })
	view, ownErr := healer.Collector.Kernel.Look(ctx, Query{Depth: HostLinks, Paths: []string{own.Path}})
	for _, inUse := range examined.Unreserved {
		isOwn := func(ns Namespace) bool {
			return ns.Path == own.Path && own.Path != "" && slices.Contains(ns.Addrs, inUse.Addr)
		}
		if !h.Collector.Targets[0].Store.Has(inUse.Addr) && !slices.ContainsFunc(view.Namespaces, isOwn) {
			occupants = append(occupants, Occupant{Addr: inUse.Addr, SameBridge: true})
		}
	}
	return occupants, errors.Join(err, lookErr, ownErr)
}
