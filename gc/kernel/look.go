package kernel

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
)

// mostErrors is enough to show the cause, which is nearly always one.
const mostErrors = 3

// look is one pass over the machine. It has at most one netns open at a time, so
// that it keeps no dead sandbox's netns alive.
type look struct {
	ctx     context.Context
	conn    *rtnlConn
	found   []*gc.Namespace
	byInode map[uint64]*gc.Namespace
	byNSID  map[nsid]*gc.Namespace
	// unopened are pins that are covered by another mount, or lie on a stalled one.
	unopened      []pin
	errs, denials []error
}

type lookResult struct {
	view gc.View
	err  error
}

// Look implements [gc.Inspector].
func (h *Host) Look(ctx context.Context, q gc.Query) (gc.View, error) {
	result, finished := untilDone(ctx, func() lookResult {
		view, err := h.look(ctx, q)
		return lookResult{view, err}
	})
	if !finished || ctx.Err() != nil {
		return result.view, fmt.Errorf("it was not done in time: %w", ctx.Err())
	}
	return result.view, result.err
}

func (h *Host) look(ctx context.Context, q gc.Query) (view gc.View, err error) {
	l := &look{ctx: ctx, byInode: map[uint64]*gc.Namespace{}, byNSID: map[nsid]*gc.Namespace{}}
	if l.conn, err = dial(); err != nil {
		return view, err
	}
	defer l.conn.close()
	here := h.vantage()
	if here.Net == 0 {
		return view, errors.New("cannot read " + self + "/ns/net; /proc must be that of this PID namespace")
	}
	if err := l.conn.checkStrictly(); err != nil {
		return view, err
	}
	view.Here = gc.NamespaceID{Inode: here.Net, Cookie: cookieOf(l.conn.fd)}
	view.InContainer, view.BootStamp = here.PID != initialPIDNamespace, bootStamp()

	l.addHost(here.Net, q.NSIDs)
	for _, path := range q.Paths {
		l.addPath(path, "netns "+path)
	}
	if q.Depth >= gc.Pins {
		l.addPins(self, "")
	}
	if q.Depth >= gc.Tasks {
		l.walk(q.Depth, here.Mount)
	}
	l.addUnopenedPins()
	for _, ns := range l.found {
		view.Namespaces = append(view.Namespaces, *ns)
	}
	return view, errors.Join(slices.Concat(l.errs, l.denials)...)
}

// fail notes an error, unless it is only that something ended during the look.
func (l *look) fail(what string, err error) {
	if err == nil || vanished(err) || errors.Is(err, errNotNetNS) {
		return
	}
	// ADD looks again after any error but a denial, so denials must not crowd the others out.
	list := &l.errs
	if errors.Is(err, fs.ErrPermission) {
		list = &l.denials
	}
	if len(*list) < mostErrors {
		*list = append(*list, fmt.Errorf("%s: %w", what, err))
	}
}

// addHost adds our own netns, those behind its links, and those that have the IDs.
func (l *look) addHost(inode uint64, ids []int32) {
	host := &gc.Namespace{ID: gc.NamespaceID{Inode: inode}, Where: "the host's netns", Host: true, Link: "lo"}
	l.found, l.byInode[inode] = append(l.found, host), host
	l.fail(host.Where, l.conn.inspect(noNSID, host))

	links, err := l.conn.links(noNSID, hostLinkTries)
	l.fail("list the host's links", err)
	for _, link := range links {
		if link.peer == noNSID {
			continue
		}
		ns := l.byNSID[link.peer]
		if ns == nil {
			ns = l.addByID(link.peer, gc.Namespace{Where: "the netns behind host link " + link.name, Link: "to the host's " + link.name})
		}
		if ns != nil {
			ns.HostLinks = append(ns.HostLinks, link.HostLink)
		}
	}
	for _, id := range ids {
		if l.byNSID[nsid(id)] == nil && l.ctx.Err() == nil {
			l.addByID(nsid(id), gc.Namespace{Where: "the netns with ID " + strconv.Itoa(int(id))})
		}
	}
}

// addByID fills in ns and adds it. It returns nil if no netns has the ID.
func (l *look) addByID(id nsid, ns gc.Namespace) *gc.Namespace {
	ns.NSID, ns.HasNSID = int32(id), true
	err := l.conn.inspect(id, &ns)
	// If it has died and a new netns has its ID already, inspect that one.
	for try := 0; try < otherTries && errors.Is(err, unix.EINVAL); try++ {
		if l.conn.died(id, err) {
			return nil
		}
		err = l.conn.inspect(id, &ns)
	}
	switch {
	case errors.Is(err, unix.EACCES) && l.conn.administered():
		// This is the uplink of a node in a user namespace, and so none of its sandboxes.
		ns.Nested, ns.Link = true, "beyond this user namespace"
	case err != nil:
		ns.Partial = true
		l.fail(ns.Where, err)
	}
	l.found, l.byNSID[id] = append(l.found, &ns), &ns
	return &ns
}

// addPath adds the netns at a path, and returns nil if there is none.
func (l *look) addPath(path, where string) *gc.Namespace {
	opened, err := openNetNS(path)
	if err != nil {
		l.fail("open "+path, err)
		return nil
	}
	return l.addOpened(opened, path, where)
}

// addOpened adds a netns, or joins it to what its ID has already shown. It closes opened.
func (l *look) addOpened(opened handle, path, where string) *gc.Namespace {
	defer opened.close()
	if ns := l.byInode[opened.inode]; ns != nil {
		return ns
	}
	id, err := l.conn.nsidOf(opened)
	l.fail("ask for the ID of "+where, err)
	ns := l.byNSID[id]
	if ns == nil && id != noNSID {
		ns = l.addByID(id, gc.Namespace{Where: where})
	}
	if ns == nil {
		ns = &gc.Namespace{Where: where}
		l.found = append(l.found, ns)
		conn, err := dialIn(opened)
		if err == nil {
			err = conn.inspect(noNSID, ns)
			conn.close()
		}
		l.fail(where, err)
	}
	_, ofProcess := processOf(path)
	ns.ID, ns.Path, ns.Where = opened.id(), path, where
	ns.Nested = ns.Nested || (ofProcess && len(ns.HostLinks) == 0 && !opened.ownedByOurUserNS())
	l.byInode[opened.inode] = ns
	return ns
}

// addPins adds what is mounted in a process's mount namespace. root leads to that
// process's root directory, and is empty for our own.
func (l *look) addPins(process, root string) {
	pins, err := readPins(process)
	if !errors.Is(err, unix.EINVAL) { // it has just exited
		l.fail("read the mounts of "+process, err)
	}
	rootDir, err := unix.Open(root+"/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(rootDir)
	}
	for _, p := range pins {
		if l.ctx.Err() != nil {
			return
		}
		ns := l.byInode[p.inode]
		if ns == nil {
			opened, err := p.open(rootDir, root == "")
			if err != nil {
				l.unopened = append(l.unopened, p)
				continue
			}
			ns = l.addOpened(opened, root+p.path, "netns "+root+p.path)
		}
		addPin(ns, p.path)
	}
}

// addUnopenedPins shows each such netns by its inode and its pin's name alone. That
// keeps a reservation whose record or cache entry matches, and bears on no other.
func (l *look) addUnopenedPins() {
	for _, p := range l.unopened {
		ns := l.byInode[p.inode]
		if ns == nil {
			ns = &gc.Namespace{ID: gc.NamespaceID{Inode: p.inode}, Where: "netns " + p.path + ", which cannot be opened", Partial: true}
			l.found, l.byInode[p.inode] = append(l.found, ns), ns
		}
		addPin(ns, p.path)
	}
}

// mostPins keeps a pod that pins one netns thousands of times from slowing the look.
const mostPins = 64

func addPin(ns *gc.Namespace, path string) {
	if len(ns.Pins) < mostPins && !slices.Contains(ns.Pins, path) {
		ns.Pins = append(ns.Pins, path)
	}
}
