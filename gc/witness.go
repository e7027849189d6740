// Package gc decides which reservations have leaked, and frees them.
//
// It works in three steps. It gathers evidence from the witnesses: the runtime,
// the kernel and libcni's cache. It judges each reservation, in a pure function
// of that evidence. Then it acts, under the lock, on files that have not changed
// since they were read. The plugin and ipam-gc share all three.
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
}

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
	// DataDir is set if the cached config names host-local or ipam-local, or is
	// flannel's, which uses host-local by default.
	DataDir string
}
