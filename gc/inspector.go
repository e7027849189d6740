package gc

import (
	"context"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// The names in this file are the contract between this package and the witnesses
// in gc/kernel and gc/cri. Other programs should not need them.

// Inspector is a [Kernel] that can find a netns by its ID, and can stop short of a
// whole scan. With any other Kernel, every run scans everything.
type Inspector interface {
	Kernel
	// Look finds the namespaces that a query covers. With an error it returns
	// those that it did find. It keeps none open, and returns when ctx ends.
	Look(context.Context, Query) (View, error)
	// CheckPlace says why this process would not see the sandboxes of the runtimes
	// that have these process IDs. With none, it checks what it can about the host.
	CheckPlace(runtimePIDs []int) error
	// Describe returns what a record needs to find ns again, as an ADD would note it.
	Describe(ns Namespace) (store.NetNS, bool)
	// Unplug deletes the links of ns that have addr.
	Unplug(ns Namespace, addr netip.Addr) error
}

// LocalRuntime is a [Runtime] that knows its processes. With any other Runtime, the
// collector makes only the checks that it makes with none.
type LocalRuntime interface {
	Runtime
	// PIDs returns the processes that answered the last call of Sandboxes. One that
	// is outside our PID namespace has the ID 0.
	PIDs() []int
}

// Depth is how far a look goes. Each depth includes those before it, and costs more.
type Depth uint8

// The depths.
const (
	_ Depth = iota
	// HostLinks is this process's netns, those behind its links, and those that
	// the query names.
	HostLinks
	// Pins adds those that are mounted where this process can see them.
	Pins
	// Tasks adds those that any thread is in.
	Tasks
	// Everything adds those that other processes have mounted or opened.
	Everything
)

// Query says what to look for.
type Query struct {
	Depth Depth
	// NSIDs are IDs in this process's netns. One that the view lacks is unknown to the kernel.
	NSIDs []int32
	Paths []string
}

// View is the answer to a [Query].
type View struct {
	Namespaces []Namespace
	// Here is this process's own netns.
	Here NamespaceID
	// InContainer is whether this process has a PID namespace other than the machine's.
	InContainer bool
	// BootStamp is a file's timestamp from the start of this boot, or zero.
	BootStamp time.Time
}

// HostLink is the host's end of a veth.
type HostLink struct {
	Index int32
	// Bridge is the index of the bridge that it is a port of, or 0.
	Bridge int32
}

// MinUniqueNSID is the least ID that ADD gives a netns, at random. The kernel itself
// picks the lowest free ID, so one this high has never been another netns's.
const MinUniqueNSID = 1 << 24
