// Package gc decides which reservations have leaked, and frees them.
//
// It gathers evidence from the runtime, the kernel and libcni's cache, and judges each
// reservation. Then it acts, under the lock, on files that have not changed since they were read.
//
// Start with [Collector], as the example does. The real sources of evidence are
// in gc/kernel, gc/cri and gc/cnicache.
package gc

import (
	"context"
	"net/netip"

	"github.com/ipamlocal/ipam-local/internal/engine"
	"github.com/ipamlocal/ipam-local/internal/kernel"
	"github.com/ipamlocal/ipam-local/store"
)

// Runtime is a container runtime.
type Runtime interface {
	// Sandboxes lists all of them, or fails: a partial list is never returned.
	Sandboxes(context.Context) ([]Sandbox, error)
}

// LocalRuntime is a [Runtime] that knows its processes, so that the collector can check where it runs.
type LocalRuntime interface {
	Runtime
	// PIDs returns the processes that answered the last call of Sandboxes. One that
	// is outside our PID namespace has the ID 0.
	PIDs() []int
}

// Kernel is this process's view of the machine's network namespaces.
type Kernel interface {
	// Locate looks at a netns path, cheaply. Gone means only that the path
	// provably no longer leads to that netns: a scan may still find it.
	Locate(store.NetNS) Sighting
	// Scan finds every netns. With an error it returns those that it did find.
	Scan(context.Context) ([]Namespace, error)
}

// Inspector is a [Kernel] that can find a netns by its ID, and can stop short of a
// whole scan. With any other Kernel, every run scans everything.
type Inspector interface {
	Kernel
	// Look finds the namespaces that a query covers. With an error it returns those that it did find.
	Look(context.Context, Query) (View, error)
	// CheckPlace says why this process would not see the sandboxes of the runtimes with these process IDs.
	CheckPlace(runtimePIDs []int) error
	// Describe returns what a record needs to find ns again, as an ADD would note it.
	Describe(ns Namespace) (store.NetNS, bool)
	// Unplug deletes the interfaces of ns that have addr.
	Unplug(ns Namespace, addr netip.Addr) error
}

type (
	// Finding is an address with its Verdict, the Reason for that, and the Action that a run took.
	Finding = engine.Finding
	// Verdict is the judgement on an address.
	Verdict = engine.Verdict
	// Action is what a run did about a finding. It is empty if there was nothing to do.
	Action = engine.Action

	// Sandbox is what a runtime says of a pod sandbox.
	Sandbox = engine.Sandbox
	// CacheEntry is libcni's note of a finished ADD. It only says where to look.
	CacheEntry = engine.CacheEntry
	// Namespace is a netns that a scan found.
	Namespace = kernel.Namespace
	// NamespaceID is a netns's Inode and Cookie.
	NamespaceID = kernel.NamespaceID
	// HostLink is the host's end of a veth.
	HostLink = kernel.HostLink
	// Presence is whether a netns still exists.
	Presence = kernel.Presence
	// Sighting is the answer of [Kernel.Locate].
	Sighting = kernel.Sighting
	// Query says what [Inspector.Look] should look for.
	Query = kernel.Query
	// View is the answer to a [Query].
	View = kernel.View
	// Depth is how far a look goes. Each depth includes those before it, and costs more.
	Depth = kernel.Depth
)

// The verdicts. Only Leaked is freed. Missing and Conflict run the other way, from a sandbox to the files.
const (
	Live       = engine.Live
	Held       = engine.Held
	Young      = engine.Young
	Leaked     = engine.Leaked
	Foreign    = engine.Foreign
	Unverified = engine.Unverified
	Missing    = engine.Missing
	Conflict   = engine.Conflict
)

// The actions. The Would ones are those of a dry run, and Changed means that the file changed during the run.
const (
	Released      = engine.Released
	Restored      = engine.Restored
	TornDown      = engine.TornDown
	WouldRelease  = engine.WouldRelease
	WouldRestore  = engine.WouldRestore
	WouldTearDown = engine.WouldTearDown
	Changed       = engine.Changed
	Refused       = engine.Refused
	Failed        = engine.Failed
)

// A netns is Gone only if there is proof.
const (
	Unknown = kernel.Unknown
	Alive   = kernel.Alive
	Gone    = kernel.Gone
)

// The depths: namespaces with an ID, mounted ones, those of threads, and those that any process has open.
const (
	HostLinks  = kernel.HostLinks
	Pins       = kernel.Pins
	Tasks      = kernel.Tasks
	Everything = kernel.Everything
)

// MinUniqueNSID is the least ID that ADD gives a netns, at random.
const MinUniqueNSID = kernel.MinUniqueNSID
