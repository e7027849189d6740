package gc

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// place is where this process runs. Not finding a sandbox is evidence only where it would have been found.
type place uint8

const (
	withTheRuntime  place = iota // the plugin sees what its runtime sees, which need not be the whole node
	onTheNode                    // it would find any of the node's namespaces
	inSomeContainer              // nothing shows that this container is the node
	wrongPlace
)

// checkPlace sets the place of a collector. Seeing some pod's address shows nothing: the pod may be our own.
func (o *observations) checkPlace(k Kernel, runtime Runtime) {
	var runtimePIDs []int
	if o.sandboxes != nil {
		runtimePIDs = runtime.PIDs()
	}
	o.place, o.placeErr = onTheNode, k.CheckPlace(runtimePIDs)
	if o.placeErr == nil && len(runtimePIDs) == 0 && o.view.InContainer {
		o.placeErr = o.checkNotASandbox()
		// A container with an uplink, or with no network at all, may just have been given the node's files.
		if (o.mayHaveUplink() || o.view.OnlyLoopback) && !o.addsRanHere() {
			o.place = inSomeContainer
		}
	}
	if o.placeErr != nil {
		o.place = wrongPlace
		o.placeErr = fmt.Errorf("%w; run it on the host, or in a pod with hostNetwork and hostPID", o.placeErr)
	}
}

// checkNotASandbox tells a pod from a node that is itself a container. The node has the
// address too if host-local has given a pod one of the node's.
func (o *observations) checkNotASandbox() error {
	isHost := func(ns *kernel.Namespace) bool { return ns.Host }
	for _, f := range o.report.Findings() {
		if ident.FromRuntime(f.Owner.ID) && o.has(f.Addr, isHost) && !o.has(f.Addr, isBehindAVeth) {
			return fmt.Errorf("this process runs in the sandbox that has %s", f.Addr)
		}
	}
	return nil
}

func isBehindAVeth(ns *kernel.Namespace) bool { return len(ns.HostLinks) > 0 }

// mayHaveUplink reports whether one of our interfaces could lead out to a host, as a container's does.
func (o *observations) mayHaveUplink() bool {
	return slices.ContainsFunc(o.view.Namespaces, func(ns kernel.Namespace) bool {
		return slices.ContainsFunc(ns.HostLinks, func(l kernel.HostLink) bool { return l.Bridge == 0 })
	})
}

// addsRanHere reports whether some reservation was made in this process's netns: its
// record says so, or one of our interfaces leads to its sandbox.
func (o *observations) addsRanHere() bool {
	madeHere := func(r *store.Record) bool {
		return idOf(r.NetNS).host == o.view.Here && (r.Boot == o.now.Boot || o.view.Here.Cookie != 0)
	}
	// The veth of a container leads to the host, which may have a gateway's placeholder.
	leadsToSandbox := func(f Finding) bool { return ident.FromRuntime(f.Owner.ID) && o.has(f.Addr, isBehindAVeth) }
	return slices.ContainsFunc(o.report.Networks, func(n NetworkReport) bool {
		return slices.ContainsFunc(n.records, madeHere) || slices.ContainsFunc(n.Findings, leadsToSandbox)
	})
}

// errInSomeContainer is why nothing but proof frees an address there.
var errInSomeContainer = errors.New(
	"this process is in a container, and nothing shows that the sandboxes were started there; run it on the host")

// isSandbox reports whether ns is one of the node's own, as far as can be told: it is joined
// to one of the host's interfaces, or it is pinned where this process could open it.
func isSandbox(ns *kernel.Namespace) bool {
	return isBehindAVeth(ns) || isOnAParent(ns) || (ns.Path != "" && !isProcessPath(ns.Path))
}

func isOnAParent(ns *kernel.Namespace) bool {
	return !ns.Host && slices.ContainsFunc(ns.Interfaces,
		func(i kernel.Interface) bool { return i.Link.Kind == link.Parent })
}

// findUnlistable returns a netns whose addresses could not all be listed, and that
// nothing ties to a sandbox. Any reservation whose netns is unknown could be for it.
// Such trouble in a known sandbox, or on the host, bears on no other reservation.
func (o *observations) findUnlistable() *kernel.Namespace {
	for i := range o.view.Namespaces {
		ns := &o.view.Namespaces[i]
		if !ns.Partial || ns.Host || !isSandbox(ns) {
			continue
		}
		known := slices.ContainsFunc(ns.Addrs, func(a netip.Addr) bool { return len(o.reporters[a]) > 0 })
		for n, f := range o.report.Findings() {
			known = known || o.has(f.Addr, func(other *kernel.Namespace) bool { return other == ns }) ||
				(f.Record != nil && !ns.Ending && o.recordedNetNS(n, f.Record).found == ns)
		}
		if !known {
			return ns
		}
	}
	return nil
}
