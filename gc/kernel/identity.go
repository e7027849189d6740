package kernel

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/store"
)

// Identify notes what a later proof of a netns's death will need, and gives the netns
// an ID if it has none. ifName is the attachment's interface, which need not exist yet.
// The Inode is 0 if path is not a netns.
func (h *Host) Identify(path string, ifName store.IfName) store.NetNS {
	if abs, err := filepath.Abs(path); err == nil {
		path = abs
	}
	ns := store.NetNS{Path: path, Machine: h.machine()}
	opened, err := openNetNS(path)
	if err != nil {
		return ns
	}
	defer opened.close()
	id := opened.id()
	ns.Inode, ns.Cookie, ns.SeenFrom = id.Inode, id.Cookie, h.vantage()
	if pid, ok := processOf(path); ok {
		ns.ProcessStart, _ = startTime(pid)
	} else if !strings.HasPrefix(path, "/proc/") && !strings.HasPrefix(path, "/dev/fd/") {
		// Those paths mean something else to every process that follows them.
		ns.ParentDev, ns.ParentInode = parentOf(path)
	}
	// Without an ID, the netns is judged by its path and a walk of /proc.
	if ns.Inode == ns.SeenFrom.Net {
		return ns
	}
	conn, err := dial()
	if err != nil {
		return ns
	}
	defer conn.close()
	ns.HostCookie = cookieOf(conn.fd)
	if id, err := conn.ensureNSID(opened, ns.Cookie); err == nil && id != noNSID {
		ns.NSID, ns.HasNSID = int32(id), true
	}
	if ns.HasNSID && ns.NSID < MinUniqueNSID && ifName != "" {
		ns.HostLink = conn.hostEndOf(opened, nsid(ns.NSID), string(ifName))
	}
	return ns
}

// hostEndOf returns the index of our end of the veth that is called name in a netns,
// or 0 if there is no such veth.
func (c *rtnlConn) hostEndOf(opened handle, id nsid, name string) int32 {
	inside, err := dialIn(opened)
	if err != nil {
		return 0
	}
	defer inside.close()
	inner, err := inside.device(0, name)
	if err != nil || inner.lower <= 0 {
		return 0
	}
	// A macvlan names its parent in the same way, and that does not lead back.
	if outer, err := c.device(inner.lower, ""); err != nil || outer.peer != id {
		return 0
	}
	return inner.lower
}

// Describe returns what a record needs to find a netns again, as an ADD would note it.
// It gives the netns an ID, and reports false if it still has none.
func (h *Host) Describe(found Namespace) (store.NetNS, bool) {
	ns := store.NetNS{Machine: h.machine(), SeenFrom: h.vantage(), NSID: found.NSID, HasNSID: found.HasNSID}
	if found.Path != "" {
		ns = h.Identify(found.Path, "")
		if (Identity{Inode: ns.Inode, Cookie: ns.Cookie}) != found.ID {
			return ns, false
		}
	} else if conn, err := dial(); err == nil {
		ns.HostCookie = cookieOf(conn.fd)
		conn.close()
	}
	if len(found.HostLinks) > 0 {
		ns.HostLink = found.HostLinks[0].Index
	}
	return ns, ns.HasNSID
}

// AssignNSIDs gives an ID to each sandbox that has none, which is how host-local leaves those on macvlan,
// ipvlan or hardware. From then on [Host.Holders] asks them for their addresses. It walks /proc.
// It returns what it saw, and whether another try could find more.
func (h *Host) AssignNSIDs(ctx context.Context) (view View, tryLater bool, err error) {
	// The pin or task that led to a netns may have gone while another keeps the netns. The next look finds that one.
	err = askAgain(ctx, func() (err error) {
		view, err = h.Look(ctx, Query{Depth: Tasks})
		for _, ns := range view.Namespaces {
			isSandbox := slices.ContainsFunc(ns.Interfaces, func(i Interface) bool { return i.Given })
			if ns.HasNSID || !isSandbox {
				continue
			}
			if _, given := h.Describe(ns); !given {
				err = errors.Join(err, errors.New("could not give an ID to "+ns.Where))
			}
		}
		return errors.Join(err, view.Trouble())
	})
	return view, err != nil && !isLasting(err), err
}

func parentOf(path string) (dev, inode uint64) {
	var st unix.Stat_t
	if unix.Stat(filepath.Dir(path), &st) != nil {
		return 0, 0
	}
	return st.Dev, st.Ino
}
