package kernel

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/errlist"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// Depth is how far a look goes. Each depth includes those before it, and costs more.
type Depth uint8

// The depths.
const (
	_ Depth = iota
	// HostLinks is this process's netns, all that have an ID in it, and those that the query names.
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
	Here Identity
	// PIDNamespace is the inode of this process's.
	PIDNamespace uint64
	// InContainer is whether this process has a PID namespace other than the machine's.
	InContainer bool
	// BootStamp is a file's timestamp from the start of this boot, or zero.
	BootStamp time.Time
	// InitStarted is the uptime at which a container's process 1 started. It is 0 outside a container.
	InitStarted time.Duration
	// OnlyLoopback is whether this process's netns has no interface that could lead anywhere.
	OnlyLoopback bool
	// Joins are the links that the host's veths join.
	Joins []link.Join
}

// Trouble returns what went wrong inside single namespaces, or nil.
func (v View) Trouble() error {
	var errs errlist.List
	for _, ns := range v.Namespaces {
		errs.Add(ns.Err)
	}
	return errs.Err()
}

// Identity is as in [store.NetNS]. It is zero for a netns that no look has opened.
type Identity struct{ Inode, Cookie uint64 }

// Namespace is a netns that a look found.
type Namespace struct {
	ID Identity
	// Where tells an admin how to find it.
	Where string
	Host  bool
	// Pins are the paths that it is mounted on.
	Pins []string
	// PID is one of its processes, or 0.
	PID int
	// InterfaceNote describes for people an interface other than loopback and the idle tunnel
	// devices that every netns is given. It is empty if the look saw none.
	InterfaceNote string
	Addrs         []netip.Addr

	// Path is one by which this process could open it, or empty.
	Path string
	// NSID is its ID in this process's netns, if HasNSID is set.
	NSID    int32
	HasNSID bool
	// HostLinks are the interfaces of this process's netns that lead into it.
	HostLinks []HostLink
	// Partial is whether Addrs may lack some, because they kept changing, or because
	// the netns could not be opened or is ending.
	Partial bool
	// Err is why the look could not learn all about it. That says nothing of other namespaces.
	Err error
	// Nested is whether another user namespace than ours owns it, and it is no sandbox
	// of the node's: a pod has made it, or it is the machine around a rootless node.
	Nested bool
	// Ending is whether the kernel has begun to destroy it, and its veth is still on the host.
	Ending bool
	// Interfaces says where each of Addrs is. Without it, their links are unknown.
	Interfaces []Interface
}

// HasBareInterface reports whether the host has given the netns an interface that shows no address of its own.
// gVisor and Kata leave a running pod's like that.
func (ns Namespace) HasBareInterface() bool {
	return slices.ContainsFunc(ns.Interfaces, func(i Interface) bool {
		return i.Given && !slices.ContainsFunc(i.Addrs, netip.Addr.IsGlobalUnicast)
	})
}

// Interface is one of a netns's.
type Interface struct {
	Index int32
	// Name is empty if the look could not list the netns's interfaces.
	Name  string
	Link  link.Link
	Addrs []netip.Addr
	// Given is whether the look saw that the host gave it to a sandbox, or that it leads to such an interface.
	Given bool
	// Idle is whether it is one of the host's, and joins the host to nothing.
	Idle bool
}

// HostLink is the host's end of a veth.
type HostLink struct {
	Index int32
	// Bridge is the index of the bridge that it is a port of, or 0.
	Bridge int32
}

// MinUniqueNSID is the least ID that ADD gives a netns. The kernel itself
// picks the lowest free ID, so one this high has never been another netns's.
const MinUniqueNSID = 1 << 24

// Presence is whether a netns still exists.
type Presence uint8

// A netns is Gone only if there is proof.
const (
	Unknown Presence = iota
	Alive
	Gone
)

// Sighting is the answer of [Host.Locate].
type Sighting struct {
	Presence Presence
	// ID is that of the netns at the path, if it is Alive.
	ID Identity
	// Why says what stands in the way of proof, if it is Unknown.
	Why string
	// NoNetNS is whether the path was looked at, and leads to no netns at all.
	NoNetNS bool
}
