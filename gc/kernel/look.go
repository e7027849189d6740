package kernel

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/errlist"
)

// endingTime is how long a look waits for the kernel to remove the veths of namespaces
// that it has begun to destroy. On an idle machine that takes some tens of milliseconds.
const endingTime = time.Second

// look is one pass over the machine. It has at most one netns open at a time, so
// that it keeps no dead sandbox's netns alive.
type look struct {
	ctx     context.Context
	conn    *rtnlConn
	links   hostLinks
	found   []*Namespace
	byInode map[uint64]*Namespace
	byNSID  map[nsid]*Namespace
	// unopened are pins that are covered by another mount, or lie on a stalled one.
	unopened []pin
	errs     errlist.List
}

type lookResult struct {
	view View
	err  error
}

// Look finds the namespaces that a query covers. With an error it returns
// those that it did find. It keeps none open, and returns when ctx ends.
func (h *Host) Look(ctx context.Context, q Query) (View, error) {
	result, finished := untilDone(ctx, func() lookResult {
		var last lookResult
		_ = askAgain(ctx, func() error { // last has the errors
			last.view, last.err = h.look(ctx, q)
			return errors.Join(last.err, last.view.Trouble())
		})
		return last
	})
	if !finished || ctx.Err() != nil {
		return result.view, fmt.Errorf("it was not done in time: %w", ctx.Err())
	}
	return result.view, result.err
}

func (h *Host) look(ctx context.Context, q Query) (view View, err error) {
	l := &look{ctx: ctx, byInode: map[uint64]*Namespace{}, byNSID: map[nsid]*Namespace{}}
	if l.conn, err = dial(); err != nil {
		return view, err
	}
	defer l.conn.close()
	targetErr := h.allowTargets(l.conn)
	here := h.vantage()
	if here.Net == 0 { // the IDs can still show a sandbox to be alive
		l.errs.Add(errNoProc())
	}
	view.Here = Identity{Inode: here.Net, Cookie: cookieOf(l.conn.fd)}
	view.PIDNamespace, view.InContainer, view.BootStamp = here.PID, here.PID != InitialPIDNamespace, bootStamp()
	if view.InContainer {
		view.InitStarted = initStarted()
	}

	l.addHost(view.Here)
	view.Joins = l.links.joins()
	view.OnlyLoopback = !slices.ContainsFunc(slices.Collect(maps.Values(l.links.devices)),
		func(d device) bool { return d.real })
	if targetErr != nil { // the host's own addresses are in use all the same
		view.Namespaces = []Namespace{*l.found[0]}
		return view, targetErr
	}
	l.addPeers()
	l.addIDs(q.NSIDs)
	for _, path := range q.Paths {
		l.addPath(path, "netns "+path)
	}
	if q.Depth >= Pins {
		l.addPins(self, "")
	}
	if q.Depth >= Tasks {
		l.walk(q.Depth, here.Mount)
	}
	l.addUnopenedPins()
	for _, ns := range l.found {
		view.Namespaces = append(view.Namespaces, *ns)
	}
	return view, l.errs.Err()
}

// failAll notes an error that could hide any netns.
func (l *look) failAll(what string, err error) {
	if err != nil {
		l.errs.Add(fmt.Errorf("%s: %w", what, err))
	}
}

// fail is failAll for a path or a process, which may have ended during the look.
func (l *look) fail(what string, err error) {
	if !vanished(err) && !errors.Is(err, errNotNetNS) {
		l.failAll(what, err)
	}
}

// failIn notes an error that hides only what is inside ns. A missing right hides the same in every netns.
func (l *look) failIn(ns *Namespace, what string, err error) {
	if isLasting(err) {
		l.fail(what, err)
	} else if err != nil {
		ns.Err = fmt.Errorf("%s: %w", what, err)
	}
}

// readAddresses fills in those of ns, which conn reaches as target.
func readAddresses(conn *rtnlConn, target nsid, ns *Namespace) ([]assigned, error) {
	addrs, err := conn.addresses(target, unix.AF_UNSPEC, netip.Addr.IsValid)
	for _, p := range addrs {
		ns.Addrs = append(ns.Addrs, p.addr)
	}
	ns.Interfaces = groupByInterface(addrs, nil)
	ns.Partial = err != nil
	if errors.Is(err, errInterrupted) {
		err = nil
	}
	return addrs, err
}

func (l *look) addHost(id Identity) {
	host := &Namespace{ID: id, Where: "the host's netns", Host: true, InterfaceNote: "lo"}
	l.found, l.byInode[id.Inode] = append(l.found, host), host
	if own, _ := l.conn.nsidOfHost(); own != noNSID {
		l.byNSID[own] = host
	}
	addrs, err := readAddresses(l.conn, noNSID, host)
	l.failAll("list the host's addresses", err)
	all, err := l.conn.devices()
	l.failAll("list the host's interfaces", err)
	filtersByVLAN := func(d device) bool { return d.driver == "bridge" && d.vlan != 0 }
	if slices.ContainsFunc(slices.Collect(maps.Values(all)), filtersByVLAN) {
		if err := l.conn.readPortVLANs(all); !errors.Is(err, errInterrupted) {
			l.failIn(host, "list the VLANs of the host's bridges", err)
		}
	}
	l.links = newHostLinks(all, addrs)
	host.Interfaces = l.links.interfaces(addrs)
}

// addPeers adds the namespaces that are behind the host's interfaces.
func (l *look) addPeers() {
	deadline := time.Now().Add(endingTime)
	for _, index := range slices.Sorted(maps.Keys(l.links.devices)) {
		d := l.links.devices[index]
		if !d.crosses {
			continue
		}
		where := "the netns behind host link " + d.name
		ns := l.addByID(d.peer, where)
		if ns == nil && l.outlasts(d, deadline) {
			ns = &Namespace{Where: where + ", which is ending", Ending: true, Partial: true}
			l.found = append(l.found, ns)
		}
		if ns == nil || ns.Host {
			continue
		}
		ns.HostLinks = append(ns.HostLinks, HostLink{d.index, d.master})
		ns.InterfaceNote = "to the host's " + d.name
		isOtherEnd := func(i Interface) bool { return i.Index == d.lower }
		if i := slices.IndexFunc(ns.Interfaces, isOtherEnd); i >= 0 && d.driver == "veth" {
			ns.Interfaces[i].Link = l.links.behind(d)
			ns.Interfaces[i].Given = true
		}
	}
}

// outlasts reports whether the veth of a netns that no longer answers is still there at the deadline.
func (l *look) outlasts(veth device, deadline time.Time) bool {
	for ; ; time.Sleep(2 * time.Millisecond) {
		if _, err := l.conn.device(veth.index, ""); errors.Is(err, unix.ENODEV) {
			return false
		}
		if time.Now().After(deadline) || l.ctx.Err() != nil {
			return true
		}
	}
}

// addIDs adds those that the kernel lists, and the recorded ones, which a long list may lack.
func (l *look) addIDs(recorded []int32) {
	ids, _, err := l.conn.listNSIDs()
	l.failAll("list the netns IDs", err)
	for _, id := range recorded {
		ids = append(ids, nsid(id))
	}
	for _, id := range ids {
		if l.ctx.Err() == nil {
			l.addByID(id, "the netns with ID "+strconv.Itoa(int(id)))
		}
	}
}

// addByID returns nil if no netns has the ID.
func (l *look) addByID(id nsid, where string) *Namespace {
	if ns := l.byNSID[id]; ns != nil || id == noNSID {
		return ns
	}
	ns := &Namespace{Where: where, NSID: int32(id), HasNSID: true}
	addrs, err := readAddresses(l.conn, id, ns)
	switch {
	case errors.Is(err, errDied):
		return nil
	case l.conn.isUplink(err):
		markAsUplink(ns)
	default:
		l.failIn(ns, "list the addresses of "+where, err)
	}
	if i := slices.IndexFunc(addrs, func(p assigned) bool { return p.index != LoopbackIndex }); i >= 0 {
		ns.InterfaceNote = "with " + addrs[i].addr.String()
	}
	l.found, l.byNSID[id] = append(l.found, ns), ns
	return ns
}

// markAsUplink is for the machine around a rootless node. No plugin of the node's can have given it an
// address, so the look is whole without it.
func markAsUplink(ns *Namespace) {
	ns.Nested, ns.Partial, ns.InterfaceNote = true, false, "beyond this user namespace"
}

// addPath adds the netns at a path, and returns nil if there is none.
func (l *look) addPath(path, where string) *Namespace {
	opened, err := openNetNS(path)
	if err != nil {
		l.fail("open "+path, err)
		return nil
	}
	return l.addOpened(opened, path, where)
}

// addOpened adds a netns, or joins it to what its ID has already shown. It closes opened.
func (l *look) addOpened(opened handle, path, where string) *Namespace {
	defer opened.close()
	if ns := l.byInode[opened.inode]; ns != nil {
		return ns
	}
	id, err := l.conn.nsidOf(opened)
	l.fail("ask for the ID of "+where, err)
	ns := l.addByID(id, where)
	if ns == nil {
		ns = new(Namespace)
		l.found = append(l.found, ns)
	}
	_, ofProcess := processOf(path)
	ns.ID, ns.Path, ns.Where = opened.id(), path, where
	l.byInode[opened.inode] = ns
	if isPlainSandbox(ns) {
		return ns
	}
	owner := opened.owner()
	if owner == outerUserNS && l.conn.administered() {
		markAsUplink(ns)
		return ns
	}
	ns.Nested = ns.Nested || (ofProcess && len(ns.HostLinks) == 0 && owner != ourUserNS)
	l.failIn(ns, "look into "+where, l.enter(opened, ns))
	return ns
}

// isPlainSandbox reports whether ns has its addresses on veths of the host's, so that its inside would show no more.
func isPlainSandbox(ns *Namespace) bool {
	onVeth := false
	for _, i := range ns.Interfaces {
		if !i.Given && slices.ContainsFunc(i.Addrs, func(a netip.Addr) bool { return !a.IsLoopback() }) {
			return false
		}
		onVeth = onVeth || i.Given
	}
	return onVeth
}

// enter lists a netns's addresses and interfaces from inside it. If that fails, ns keeps what its ID showed.
func (l *look) enter(opened handle, ns *Namespace) error {
	ns.Partial = true
	conn, err := dialIn(opened)
	if err != nil {
		return err
	}
	defer conn.close()
	var seen Namespace
	addrs, addrErr := readAddresses(conn, noNSID, &seen)
	inside, listErr := conn.devices()
	hostID, idErr := conn.nsidOfHost() // after the list, which makes the ID
	if err := errors.Join(addrErr, listErr, idErr); err != nil {
		if !ns.HasNSID {
			ns.Addrs, ns.Interfaces = seen.Addrs, seen.Interfaces
		}
		return err
	}
	ns.Addrs = seen.Addrs
	ns.Partial = seen.Partial
	ns.Interfaces = groupByInterface(addrs, inside)
	sandboxLinks{host: l.links, inside: inside, hostID: hostID, nested: ns.Nested}.describe(ns.Interfaces)
	for _, i := range ns.Interfaces {
		if inside[i.Index].real && len(ns.HostLinks) == 0 {
			ns.InterfaceNote = i.Name
		}
	}
	return nil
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
			where := "netns " + p.path + ", which cannot be opened"
			ns = &Namespace{ID: Identity{Inode: p.inode}, Where: where, Partial: true}
			l.found, l.byInode[p.inode] = append(l.found, ns), ns
		}
		addPin(ns, p.path)
	}
}

// mostPins keeps a pod that pins one netns thousands of times from slowing the look.
const mostPins = 64

func addPin(ns *Namespace, path string) {
	if len(ns.Pins) < mostPins && !slices.Contains(ns.Pins, path) {
		ns.Pins = append(ns.Pins, path)
	}
}
