// Package kernel is the real [gc.Kernel]. It asks Linux for each network namespace by
// its ID, and turns to mount tables and /proc only when it is asked to look deeper.
// It needs root's capabilities, and Linux 5.0.
package kernel

import (
	"context"
	"sync"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/store"
)

// self is the calling thread's directory. /proc/self is the first thread's, which
// may be inside a sandbox's netns at that moment.
const self = "/proc/thread-self"

// Host is the machine as this process sees it. It keeps some of what it has read,
// so make a new one for each run.
type Host struct {
	vantage func() store.Vantage

	mu sync.Mutex
	// pinsIn holds the mount tables of other mount namespaces, once read. An old
	// table can only make a netns seem to be pinned still.
	pinsIn map[uint64]pinTable
	// stalled has the directories in which opening a path has timed out.
	stalled map[string]bool
}

var _ gc.Inspector = (*Host)(nil)

// New returns the host's view. It makes no system call.
func New() *Host {
	return &Host{pinsIn: map[uint64]pinTable{}, stalled: map[string]bool{}, vantage: sync.OnceValue(func() store.Vantage {
		return store.Vantage{Mount: linkedInode(self + "/ns/mnt"), PID: linkedInode(self + "/ns/pid"), Net: linkedInode(self + "/ns/net")}
	})}
}

// Scan implements [gc.Kernel].
func (h *Host) Scan(ctx context.Context) ([]gc.Namespace, error) {
	view, err := h.Look(ctx, gc.Query{Depth: gc.Everything})
	return view.Namespaces, err
}

// untilDone returns the result of work, or false if ctx ends first. The work is then
// left running, since a system call on a stalled filesystem cannot be cancelled.
func untilDone[R lookResult | gc.Sighting](ctx context.Context, work func() R) (result R, finished bool) {
	done := make(chan R, 1)
	go func() { done <- work() }()
	select {
	case result = <-done:
		return result, true
	case <-ctx.Done():
		return result, false
	}
}
