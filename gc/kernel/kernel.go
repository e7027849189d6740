// Package kernel is the real [gc.Kernel]. It asks Linux for each network namespace by
// its ID, and turns to mount tables and /proc only when it is asked to look deeper.
// It needs root's capabilities, and Linux 5.0.
package kernel

import (
	"context"
	"net/netip"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/kernel"
	"github.com/ipamlocal/ipam-local/store"
)

// Host is the machine as this process sees it. It keeps some of what it has read,
// so make a new one for each run.
type Host kernel.Host

var _ gc.Inspector = (*Host)(nil)

func (h *Host) inner() *kernel.Host { return (*kernel.Host)(h) }

// New returns the host's view. It makes no system call.
func New() *Host { return (*Host)(kernel.New()) }

// Locate implements [gc.Kernel].
func (h *Host) Locate(was store.NetNS) gc.Sighting { return h.inner().Locate(was) }

// Scan implements [gc.Kernel].
func (h *Host) Scan(ctx context.Context) ([]gc.Namespace, error) {
	view, err := h.Look(ctx, gc.Query{Depth: gc.Everything})
	return view.Namespaces, err
}

// Look implements [gc.Inspector].
func (h *Host) Look(ctx context.Context, q gc.Query) (gc.View, error) { return h.inner().Look(ctx, q) }

// CheckPlace implements [gc.Inspector].
func (h *Host) CheckPlace(runtimePIDs []int) error { return h.inner().CheckPlace(runtimePIDs) }

// Describe implements [gc.Inspector].
func (h *Host) Describe(found gc.Namespace) (store.NetNS, bool) { return h.inner().Describe(found) }

// Unplug implements [gc.Inspector].
func (h *Host) Unplug(ns gc.Namespace, addr netip.Addr) error { return h.inner().Unplug(ns, addr) }

// Identify notes what a later proof of a netns's death will need, and gives the netns an ID.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (h *Host) Identify(path string, ifName store.IfName) store.NetNS {
	return h.inner().Identify(path, ifName)
}
