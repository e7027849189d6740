// Package kernel asks Linux which network namespaces exist, and what addresses they have. It
// reaches each by its ID, and turns to mount tables and /proc only when it is asked to look deeper.
// It needs root's capabilities, and Linux 5.0.
//
// Other programs may rely on [New]. The rest serves package gc and the plugin.
package kernel

import (
	"context"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/store"
)

// self is the calling thread's directory. /proc/self is the first thread's, which
// may be inside a sandbox's netns at that moment.
const self = "/proc/thread-self"

// Host is the machine as this process sees it. It keeps some of what it has read,
// so make a new one for each run.
type Host struct {
	vantage func() store.Vantage
	machine func() store.Machine
	// release is the kernel's version, as uname gives it.
	release func() string

	mu sync.Mutex
	// pinsIn holds the mount tables of other mount namespaces, once read. An old
	// table can only make a netns seem to be pinned still.
	pinsIn map[uint64]pinTable
	// stalled has the directories in which opening a path has timed out.
	stalled map[string]bool
}

// New returns the host's view. It makes no system call.
func New() *Host {
	return &Host{
		pinsIn: map[uint64]pinTable{}, stalled: map[string]bool{},
		vantage: sync.OnceValue(readVantage), release: sync.OnceValue(readRelease),
		machine: sync.OnceValue(store.ThisMachine),
	}
}

// Machine returns this machine's ID and host name.
func (h *Host) Machine() store.Machine { return h.machine() }

func readVantage() store.Vantage {
	own := func(kind string) uint64 { return linkedInode(self + "/ns/" + kind) }
	return store.Vantage{Mount: own("mnt"), PID: own("pid"), Net: own("net")}
}

func readRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // the release is then empty
	return unix.ByteSliceToString(name.Release[:])
}

// untilDone returns the result of work, or false if ctx ends first. The work is then
// left running, since a system call on a stalled filesystem cannot be cancelled.
func untilDone[R lookResult | Sighting](ctx context.Context, work func() R) (result R, finished bool) {
	done := make(chan R, 1)
	go func() { done <- work() }()
	select {
	case result = <-done:
		return result, true
	case <-ctx.Done():
		return result, false
	}
}
