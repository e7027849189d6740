package testbed

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

const pinDir = "/run/netns"

var serial atomic.Int64

// NetNS is a real network namespace, pinned on a path as a runtime would pin it.
type NetNS struct {
	t    T
	Path string
	// unmounted is whether the netns may live on where its path no longer leads.
	unmounted atomic.Bool
}

// NewNetNS makes a netns that is destroyed when the test ends.
func NewNetNS(t T) *NetNS {
	t.Helper()
	return NewNetNSAt(t, fmt.Sprint(pinDir, "/cni-", serial.Add(1)))
}

// NewNetNSAt is NewNetNS on a given path.
func NewNetNSAt(t T, path string) *NetNS {
	t.Helper()
	n, err := tryNetNSAt(t, path)
	Must(t, err)
	return n
}

// TryNetNS is NewNetNS for any goroutine.
func TryNetNS(t T) (*NetNS, error) { return tryNetNSAt(t, fmt.Sprint(pinDir, "/cni-", serial.Add(1))) }

func tryNetNSAt(t T, path string) (*NetNS, error) {
	n := &NetNS{t: t, Path: path}
	t.Cleanup(n.cleanUp)
	if err := os.WriteFile(path, nil, 0o444); err != nil {
		return nil, err
	}
	return n, away(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() error {
		return unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, "")
	})
}

// away runs do on this thread after leave has moved it, and then moves it home.
func away(leave, do func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer home.Close()
	if err := leave(); err != nil {
		return err
	}
	return errors.Join(do(), netns.Set(home))
}

// TryDo runs do inside the netns, and returns its error.
func (n *NetNS) TryDo(do func() error) error {
	target, err := netns.GetFromPath(n.Path)
	if err != nil {
		return err
	}
	defer target.Close()
	return away(func() error { return netns.Set(target) }, do)
}

// Do runs do inside the netns.
func (n *NetNS) Do(do func() error) { n.t.Helper(); Must(n.t, n.TryDo(do)) }

// Unmount leaves a plain file at the path.
func (n *NetNS) Unmount() {
	n.t.Helper()
	n.unmounted.Store(true)
	Must(n.t, unix.Unmount(n.Path, unix.MNT_DETACH))
}

// Unpin removes the path. The netns lives on if something else holds it.
func (n *NetNS) Unpin() { n.t.Helper(); n.Unmount(); Must(n.t, os.Remove(n.Path)) }

// Destroy ends the sandbox with no DEL, and returns once the kernel has let go of the
// netns. A socket that was closed in it keeps it for some milliseconds more.
func (n *NetNS) Destroy() { AwaitDeath(n.end()) }

// DestroyAll is Destroy for many, which the kernel ends far faster together than one by one.
func DestroyAll(all []*NetNS) {
	var ids []int
	for _, n := range all {
		ids = append(ids, n.NSID())
		_, _ = unix.Unmount(n.Path, unix.MNT_DETACH), os.Remove(n.Path) // some may have ended already
	}
	for _, id := range ids {
		AwaitDeath(id)
	}
	awaitRCU()
}

// AwaitDeath waits until no netns has the ID, for at most two seconds, since a test
// may be keeping the netns alive on purpose.
func AwaitDeath(nsid int) {
	deadline := time.Now().Add(2 * time.Second)
	for ; nsid >= 0 && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		req := nl.NewNetlinkRequest(unix.RTM_GETNSID, 0)
		req.AddData(nl.NewRtGenMsg())
		req.AddData(nl.NewRtAttr(unix.NETNSA_NSID, nl.Uint32Attr(uint32(nsid))))
		if _, err := req.Execute(unix.NETLINK_ROUTE, 0); err != nil {
			return
		}
	}
}

// NSID returns the netns's ID in the host's, or -1 if it has none or is not pinned.
func (n *NetNS) NSID() int {
	target, err := netns.GetFromPath(n.Path)
	if err != nil {
		return -1
	}
	defer target.Close()
	id, err := netlink.GetNetNsIdByFd(int(target))
	if err != nil {
		return -1
	}
	return id
}

// cleanUp leaves no address behind for the next test's ADD to find.
func (n *NetNS) cleanUp() {
	_ = n.TryDo(func() error { // the test may have destroyed it
		eth0, err := netlink.LinkByName("eth0")
		if err == nil && eth0.Type() != "veth" {
			err = netlink.LinkDel(eth0)
		}
		return err
	})
	if n.end(); n.unmounted.Load() {
		awaitRCU()
	}
}

// awaitRCU outwaits a closed socket, which keeps its netns for an RCU period. Removing a link waits for one.
func awaitRCU() {
	barrier := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: fmt.Sprint("wait", serial.Add(1))}}
	_, _ = netlink.LinkAdd(barrier), netlink.LinkDel(barrier)
}

// end removes the veths itself, since the kernel would do that only some time later.
func (n *NetNS) end() (nsid int) {
	if nsid = n.NSID(); nsid >= 0 {
		links, _ := netlink.LinkList() // the kernel removes any that this misses
		for _, l := range links {
			if l.Attrs().NetNsID == nsid {
				_ = netlink.LinkDel(l)
			}
		}
	}
	_ = unix.Unmount(n.Path, unix.MNT_DETACH)
	_ = os.Remove(n.Path)
	return nsid
}

// KeepBySocket opens a socket in the netns, and returns the function that closes it.
func (n *NetNS) KeepBySocket() (closeIt func()) {
	n.t.Helper()
	n.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		closeIt = sync.OnceFunc(func() { unix.Close(fd) })
		return err
	})
	n.t.Cleanup(closeIt)
	return closeIt
}

// MacvlanParent makes the host's link for macvlans, if it is not there, and returns its name.
func MacvlanParent() string {
	const name = "parent0"
	_ = netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: name, Flags: net.FlagUp, TxQLen: -1}})
	return name
}

// PlugMacvlan gives the netns an eth0 that leaves no trace among the host's links.
func (n *NetNS) PlugMacvlan(addrs ...string) {
	n.t.Helper()
	Must(n.t, n.TryPlug(true))
	Must(n.t, n.TryAssign(addrs...))
}

// Plug joins the netns to the host by a veth, eth0, with the given addresses.
func (n *NetNS) Plug(addrs ...string) {
	n.t.Helper()
	Must(n.t, n.TryPlug(false))
	Must(n.t, n.TryAssign(addrs...))
}

// TryPlug makes eth0, as a veth or a macvlan. Like all methods whose names start with
// Try, it may be called from any goroutine.
func (n *NetNS) TryPlug(macvlan bool) error {
	target, err := netns.GetFromPath(n.Path)
	if err != nil {
		return err
	}
	defer target.Close()
	attrs := netlink.NewLinkAttrs()
	if macvlan {
		parent, err := netlink.LinkByName(MacvlanParent())
		if err != nil {
			return err
		}
		attrs.Name, attrs.ParentIndex, attrs.Namespace = "eth0", parent.Attrs().Index, netlink.NsFd(target)
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE})
	}
	veth := netlink.NewVeth(attrs)
	veth.Name, veth.PeerName, veth.PeerNamespace = fmt.Sprint("veth", serial.Add(1)), "eth0", netlink.NsFd(target)
	n.t.Cleanup(func() { _ = netlink.LinkDel(veth) }) // it may have gone with the netns
	return netlink.LinkAdd(veth)
}

// TryAssign puts addresses on eth0.
func (n *NetNS) TryAssign(addrs ...string) error {
	if len(addrs) == 0 {
		return nil
	}
	return n.TryDo(func() error {
		eth0, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		return PutOn(eth0, addrs...)
	})
}

// Flush takes the addresses off an interface, as gVisor and Kata do.
func (n *NetNS) Flush(ifName string) {
	n.t.Helper()
	n.Do(func() error {
		link, err := netlink.LinkByName(ifName)
		if err != nil {
			return err
		}
		addrs, err := netlink.AddrList(link, netlink.FAMILY_ALL)
		for _, a := range addrs {
			err = errors.Join(err, netlink.AddrDel(link, &a))
		}
		return err
	})
}

// Addrs returns the global addresses on its interfaces.
func (n *NetNS) Addrs() []string {
	n.t.Helper()
	var addrs []string
	n.Do(func() error {
		list, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
		for _, a := range list {
			if a.IP.IsGlobalUnicast() {
				addrs = append(addrs, a.IP.String())
			}
		}
		return err
	})
	slices.Sort(addrs)
	return addrs
}

// Reach opens a TCP connection to addr, on which other listens.
func (n *NetNS) Reach(other *NetNS, addr string) error {
	var listener net.Listener
	other.Do(func() (err error) { listener, err = net.Listen("tcp", net.JoinHostPort(addr, "0")); return err })
	defer listener.Close()
	return n.TryDo(func() error {
		conn, err := net.DialTimeout("tcp", listener.Addr().String(), 10*time.Second)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// Process is an idle process, like a pod's pause.
type Process struct{ cmd *exec.Cmd }

// Start starts a process in the netns. It is killed when the test ends.
func (n *NetNS) Start() Process {
	n.t.Helper()
	p := Process{self(rolePause)}
	n.Do(p.cmd.Start)
	n.t.Cleanup(p.Kill)
	return p
}

// PID returns the process's ID.
func (p Process) PID() int { return p.cmd.Process.Pid }

// NetNS returns the path by which cri-dockerd would name its netns.
func (p Process) NetNS() string { return "/proc/" + strconv.Itoa(p.PID()) + "/ns/net" }

// Kill returns once the process is gone.
func (p Process) Kill() {
	_ = p.cmd.Process.Kill() // it may be dead already
	_ = p.cmd.Wait()
}

// TryUnpin is Unpin for a netns that may have lost its pin already.
func (n *NetNS) TryUnpin() {
	if _, err := os.Stat(n.Path); err == nil {
		n.Unpin()
	}
}

// Watch keeps the netns alive by a socket, through which addrs reads its IPv4 addresses.
// end removes its eth0 and lets it die.
func (n *NetNS) Watch() (addrs func() []string, end func()) {
	n.t.Helper()
	var inside *netlink.Handle
	n.Do(func() (err error) { inside, err = netlink.NewHandle(unix.NETLINK_ROUTE); return err })
	id := n.NSID()
	end = sync.OnceFunc(func() {
		if eth0, err := inside.LinkByName("eth0"); err == nil {
			Must(n.t, inside.LinkDel(eth0))
		}
		inside.Close()
		n.end()
		AwaitDeath(id)
	})
	n.t.Cleanup(end)
	return func() (texts []string) {
		list, err := inside.AddrList(nil, netlink.FAMILY_V4)
		Must(n.t, err)
		for _, a := range list {
			texts = append(texts, a.IP.String())
		}
		return texts
	}, end
}

// PutOn gives an interface addresses. Call it in the interface's netns.
func PutOn(device netlink.Link, addrs ...string) (err error) {
	for _, text := range addrs {
		a := netip.MustParseAddr(text)
		single := &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(a.BitLen(), a.BitLen())}
		err = errors.Join(err, netlink.AddrAdd(device, &netlink.Addr{IPNet: single}))
	}
	return err
}

// Make has the netns make an interface for itself, with the given addresses.
func (n *NetNS) Make(device netlink.Link, addrs ...string) {
	n.t.Helper()
	n.Do(func() error { return errors.Join(netlink.LinkAdd(device), PutOn(device, addrs...)) })
}
