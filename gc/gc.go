// Package gc decides which reservations have leaked, and frees them.
//
// It works in three steps. A survey gathers facts from the runtime, the kernel and libcni's
// cache. A pure function, judge, rules on each address. Then the collector acts, under the
// lock, on files that have not changed since they were read. The plugin and ipam-gc share all three.
//
// Other programs may rely on the names in the example: [Collector], [Target], [Report] and [Finding], with
// the constructors in gc/kernel, gc/cri and gc/cnicache. The other exported names serve this
// module's commands, and may change in any release.
package gc

import (
	"context"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// Kernel is this process's view of the machine's network namespaces. [kernel.Host]
// is the real one, and describes the methods.
type Kernel interface {
	Look(context.Context, kernel.Query) (kernel.View, error)
	Locate(store.NetNS) kernel.Sighting
	Machine() store.Machine
	CheckPlace(runtimePIDs []int) error
	Describe(kernel.Namespace) (store.NetNS, bool)
	Unplug(ns kernel.Namespace, addr netip.Addr) error
}

// Runtime is a container runtime.
type Runtime interface {
	// Sandboxes lists all of them, or fails: a partial list is never returned.
	Sandboxes(context.Context) ([]Sandbox, error)
	// PIDs returns the processes that answered the last call of Sandboxes, if they are
	// known. One that is outside our PID namespace has the ID 0.
	PIDs() []int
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

func (s *Sandbox) describe() string { return describe(s.ID, s.Pod) }

// describe names a sandbox as crictl does.
func describe(id store.ContainerID, pod store.Pod) string {
	short := string(id[:min(len(id), 13)])
	if pod.Name == "" {
		return short
	}
	return short + " (" + ident.FullName(pod) + ")"
}

// CacheEntry is libcni's note of a finished ADD. It outlives reboots and failed
// DELs, so it proves neither life nor death; it only says where to look.
type CacheEntry struct {
	// File is the entry's path, and Written its mtime, which may be the zero Time.
	File    string
	Written time.Time
	Network store.Network
	Owner   store.Owner
	Pod     store.Pod
	NetNS   string
	Addrs   []netip.Addr
	// DataDir is set if the cached config shows for certain where host-local or
	// ipam-local keeps the network's files.
	DataDir string
	// KeepsNoFiles is set if the config shows another IPAM, whose DEL would leave a restored file behind.
	KeepsNoFiles bool
	// HasPortMappings is whether the node has a rule that points to the address until the sandbox's DEL.
	HasPortMappings bool
}
