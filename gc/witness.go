// Package gc decides which reservations have leaked, and frees them.
//
// It works in three steps. It gathers evidence from the witnesses: the runtime,
// the kernel and libcni's cache. It judges each reservation, in a pure function
// of that evidence. Then it acts, under the lock, on files that have not changed
// since they were read. The plugin and ipam-gc share all three.
//
// Start with [Collector], as the example does. The real witnesses are in gc/kernel,
// gc/cri and gc/cnicache. Names that are marked "for this module's commands only" are
// details of the plugin and ipam-gc, which other programs should not need.
package gc

import (
	"context"
	"net/netip"

	"github.com/ipamlocal/ipam-local/store"
)

// Runtime is a container runtime.
type Runtime interface {
	// Sandboxes lists all of them, or fails: a partial list is never returned.
	Sandboxes(context.Context) ([]Sandbox, error)
}

// Sandbox is what a runtime says of a pod sandbox.
type Sandbox struct {
	ID  store.ContainerID
	Pod store.Pod
	// Running is whether one of its containers runs.
	Ready, Running, HostNetwork bool
	// Addrs is what a READY sandbox reports. It omits secondary networks.
	Addrs []netip.Addr
}

// live reports whether the runtime shows s in use. One that is not listed is nil.
func (s *Sandbox) live() bool { return s != nil && (s.Ready || s.Running) }

// Kernel is this process's view of the machine's network namespaces.
type Kernel interface {
	// Locate looks at a netns path, cheaply. Gone means only that the path
	// provably no longer leads to that netns: a scan may still find it.
	Locate(store.NetNS) Sighting
	// Scan finds every netns. With an error it returns those that it did find.
	Scan(context.Context) ([]Namespace, error)
}

// Presence is whether a netns still exists.
type Presence uint8

// A netns is Gone only if there is proof.
const (
	Unknown Presence = iota
	Alive
	Gone
)

// Sighting is the answer of [Kernel.Locate].
type Sighting struct {
	Presence Presence
	// ID is that of the netns at the path, if it is Alive.
	ID NamespaceID
	// Why says what stands in the way of proof, if it is Unknown.
	Why string
	// NoNetNS is whether the path was looked at, and leads to no netns at all.
	NoNetNS bool
}

// NamespaceID is as in [store.NetNS]. It is zero for a netns that can be reached
// only through a veth.
type NamespaceID struct{ Inode, Cookie uint64 }

// Namespace is a netns that a scan found.
type Namespace struct {
	ID NamespaceID
	// Where tells an admin how to find it.
	Where string
	Host  bool
	// Pins are the paths that it is mounted on.
	Pins []string
	// PID is one of its processes, or 0.
	PID int
	// Link is a link other than loopback and the idle tunnel devices that every
	// netns is given, or empty.
	Link  string
	Addrs []netip.Addr

	// The rest is set only by an [Inspector].

	// Path is one by which this process could open it, or empty.
	Path string
	// NSID is its ID in this process's netns, if HasNSID is set.
	NSID    int32
	HasNSID bool
	// HostLinks are the links of this process's netns that lead into it.
	HostLinks []HostLink
	// Partial is whether Addrs may lack some, because they kept changing or
	// because the netns could not be opened.
	Partial bool
	// Nested is whether another user namespace than ours owns it, and it is no sandbox
	// of the node's: a pod has made it, or it is the machine around a rootless node.
	Nested bool
}

// attached reports whether ns is one of the node's own sandboxes, as far as can be
// told: it has a link to the host, or it is pinned where this process could open it.
func (ns *Namespace) attached() bool {
	return len(ns.HostLinks) > 0 || (ns.Path != "" && !isProcessPath(ns.Path))
}

// reachable reports whether a look could list what is in ns.
func (ns *Namespace) reachable() bool { return ns.HasNSID || ns.Path != "" || !ns.Partial }

// CacheEntry is libcni's note of a finished ADD. It outlives reboots and failed
// DELs, so it proves neither life nor death; it only says where to look.
type CacheEntry struct {
	// File is the entry's path.
	File    string
	Network store.Network
	Owner   store.Owner
	Pod     store.Pod
	NetNS   string
	Addrs   []netip.Addr
	// DataDir is set if the cached config shows for certain where host-local or
	// ipam-local keeps the network's files.
	DataDir string
}
