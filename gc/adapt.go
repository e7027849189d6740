package gc

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/engine"
	"github.com/ipamlocal/ipam-local/store"
)

// remoteRuntime is a [Runtime] that does not know its processes.
type remoteRuntime struct{ Runtime }

func (remoteRuntime) PIDs() []int { return nil }

func adaptRuntime(runtime Runtime) engine.Runtime {
	if local, ok := runtime.(LocalRuntime); ok || runtime == nil {
		return local
	}
	return remoteRuntime{runtime}
}

// scanner makes an engine's kernel of a [Kernel] that is no [Inspector].
type scanner struct {
	*Collector
	// ctx and found are those of the last scan.
	ctx   context.Context
	found []Namespace
}

func adaptKernel(c *Collector) engine.Kernel {
	if inspector, ok := c.Kernel.(Inspector); ok {
		return inspector
	}
	return &scanner{Collector: c}
}

func (s *scanner) Look(ctx context.Context, _ Query) (view View, err error) {
	view.Namespaces, err = s.Kernel.Scan(ctx)
	s.ctx, s.found = ctx, view.Namespaces
	return view, err
}

func (s *scanner) Locate(was store.NetNS) Sighting      { return s.Kernel.Locate(was) }
func (*scanner) Describe(Namespace) (store.NetNS, bool) { return store.NetNS{}, false }
func (*scanner) Unplug(Namespace, netip.Addr) error     { return errors.ErrUnsupported }

// CheckPlace can check only that the netns of at least one READY pod is seen, if there are any.
func (s *scanner) CheckPlace([]int) error {
	if s.Runtime == nil {
		return nil
	}
	pods, _ := s.Runtime.Sandboxes(s.ctx) // the survey has met this error too
	pods = slices.DeleteFunc(slices.Clone(pods), func(pod Sandbox) bool { return !pod.Ready || pod.HostNetwork })
	if len(pods) > 0 && !slices.ContainsFunc(pods, s.sees) {
		return errors.New("the runtime has READY pods, and this process can see the netns of none")
	}
	return nil
}

func (s *scanner) sees(pod Sandbox) bool {
	isPods := func(a netip.Addr) bool { return slices.Contains(pod.Addrs, a) }
	isCached := func(e CacheEntry) bool {
		return e.Owner.ID == pod.ID && s.Locate(store.NetNS{Path: e.NetNS}).Presence == Alive
	}
	isRecorded := func(r *store.Record) bool { return r.Owner.ID == pod.ID && s.Locate(r.NetNS).Presence == Alive }
	return slices.ContainsFunc(s.found, func(ns Namespace) bool { return slices.ContainsFunc(ns.Addrs, isPods) }) ||
		slices.ContainsFunc(s.Cache, isCached) ||
		slices.ContainsFunc(s.Targets, func(t Target) bool {
			snap, _ := t.Store.Snapshot(s.ctx)
			return slices.ContainsFunc(snap.Records, isRecorded)
		})
}
