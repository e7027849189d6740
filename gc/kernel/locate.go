package kernel

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

func unknown(why string) Sighting { return Sighting{Why: why} }

// locateTimeout is far longer than opening a path takes, unless its filesystem has stalled.
const locateTimeout = 2 * time.Second

// Locate looks at a netns path, cheaply. Gone means only that the path provably no
// longer leads to that netns: a look may still find it.
func (h *Host) Locate(was store.NetNS) Sighting {
	dir := filepath.Dir(was.Path)
	h.mu.Lock()
	stalled := h.stalled[dir]
	h.mu.Unlock()
	if !stalled {
		ctx, cancel := context.WithTimeout(context.Background(), locateTimeout)
		defer cancel()
		if seen, finished := untilDone(ctx, func() Sighting { return h.locate(was) }); finished {
			return seen
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stalled[dir] = true
	return unknown("the filesystem of " + dir + " does not answer")
}

func (h *Host) locate(was store.NetNS) Sighting {
	opened, err := openNetNS(was.Path)
	if err == nil {
		id := opened.id()
		opened.close()
		sameCookie := id.Cookie == was.Cookie || id.Cookie == 0 || was.Cookie == 0
		if was.Inode == 0 || (id.Inode == was.Inode && sameCookie && !processReplaced(was)) {
			return Sighting{Presence: Alive, ID: id}
		}
	} else if !vanished(err) && !errors.Is(err, errNotNetNS) {
		return unknown("its netns cannot be opened (" + err.Error() + ")")
	}
	if was.Inode == 0 {
		return Sighting{Why: "its netns was never identified", NoNetNS: true}
	}
	return h.proveGone(was, vanished(err))
}

func processReplaced(was store.NetNS) bool {
	pid, ok := processOf(was.Path)
	if !ok || was.ProcessStart == 0 {
		return false
	}
	start, err := startTime(pid)
	return err == nil && start != was.ProcessStart
}

// proveGone decides whether a path that no longer leads to the netns for us has
// stopped leading to it for the runtime too.
func (h *Host) proveGone(was store.NetNS, missing bool) Sighting {
	here := h.vantage()
	// From anywhere else, a scan would miss the sandbox's processes or its veth.
	if here.PID == 0 || here.PID != was.SeenFrom.PID || here.Net == 0 || here.Net != was.SeenFrom.Net {
		return unknown("this process is not in the PID and network namespaces where the ADD ran")
	}
	if _, ok := processOf(was.Path); ok {
		return Sighting{Presence: Gone}
	}
	if dev, inode := parentOf(was.Path); inode == 0 || dev != was.ParentDev || inode != was.ParentInode {
		return unknown("this process does not see the directory that held its netns")
	}
	// Unlinking a mount point unmounts it everywhere. But a file that is still
	// there may be a mount that never reached our mount namespace.
	if !missing && (here.Mount == 0 || here.Mount != was.SeenFrom.Mount) {
		table := h.readPinsIn(was.SeenFrom.Mount)
		if !table.read || slices.ContainsFunc(table.pins, func(p pin) bool {
			return p.inode == was.Inode && filepath.Base(p.path) == filepath.Base(was.Path)
		}) {
			return unknown("this process does not see the runtime's mounts")
		}
	}
	return Sighting{Presence: Gone}
}

// pinTable is the netns pins of a mount namespace, if it could be read.
type pinTable struct {
	read bool
	pins []pin
}

func (h *Host) readPinsIn(mountNS uint64) pinTable {
	h.mu.Lock()
	table, known := h.pinsIn[mountNS]
	h.mu.Unlock()
	if known || mountNS == 0 {
		return table
	}
	processes, _ := listNumbers("/proc")
	for _, pid := range processes {
		// A chrooted process lists only part of the table, so read on until one has our root.
		if linkedInode("/proc/"+pid+"/ns/mnt") == mountNS {
			if pins, err := readPins("/proc/" + pid); err == nil {
				table.read, table.pins = true, append(table.pins, pins...)
				if sameFile("/proc/"+pid+"/root", "/") {
					break
				}
			}
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pinsIn[mountNS] = table
	return table
}
