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
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

const pinDir = "/run/netns"

var serial atomic.Int64

// NetNS is a real network namespace, pinned on a path as a runtime would pin it.
type NetNS struct {
	t    T
	Path string
}

// NewNetNS makes a netns that is destroyed when the test ends.
func NewNetNS(t T) *NetNS {
	t.Helper()
	return NewNetNSAt(t, fmt.Sprint(pinDir, "/cni-", serial.Add(1)))
}

// NewNetNSAt is NewNetNS on a given path.
func NewNetNSAt(t T, path string) *NetNS {
	t.Helper()
	n := &NetNS{t, path}
	Must(t, os.WriteFile(path, nil, 0o444))
	Must(t, away(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() error {
		return unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, "")
	}))
	t.Cleanup(n.Destroy)
	return n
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

func (n *NetNS) enter(do func() error) error {
	target, err := netns.GetFromPath(n.Path)
	if err != nil {
		return err
	}
	defer target.Close()
	return away(func() error { return netns.Set(target) }, do)
}

// Do runs do inside the netns.
func (n *NetNS) Do(do func() error) { n.t.Helper(); Must(n.t, n.enter(do)) }

// Unmount leaves a plain file at the path.
func (n *NetNS) Unmount() { n.t.Helper(); Must(n.t, unix.Unmount(n.Path, unix.MNT_DETACH)) }

// Unpin removes the path. The netns lives on if something else holds it.
func (n *NetNS) Unpin() { n.t.Helper(); n.Unmount(); Must(n.t, os.Remove(n.Path)) }

// Destroy ends the sandbox with no DEL. It removes the veths itself, since the
// kernel would do that only some time later.
func (n *NetNS) Destroy() {
	_ = n.enter(func() error { // the test may have unpinned it
		links, err := netlink.LinkList()
		for _, l := range links {
			_ = netlink.LinkDel(l) // loopback refuses
		}
		return err
	})
	_ = unix.Unmount(n.Path, unix.MNT_DETACH)
	_ = os.Remove(n.Path)
}

// Plug joins the netns to the host by a veth, eth0, with the given addresses.
func (n *NetNS) Plug(addrs ...string) {
	n.t.Helper()
	target, err := netns.GetFromPath(n.Path)
	Must(n.t, err)
	defer target.Close()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = fmt.Sprint("veth", serial.Add(1)), "eth0", netlink.NsFd(target)
	Must(n.t, netlink.LinkAdd(veth))
	n.t.Cleanup(func() { _ = netlink.LinkDel(veth) }) // it may have gone with the netns
	for _, text := range addrs {
		a := netip.MustParseAddr(text)
		n.Do(func() error {
			eth0, err := netlink.LinkByName("eth0")
			if err != nil {
				return err
			}
			return netlink.AddrAdd(eth0, &netlink.Addr{IPNet: &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(a.BitLen(), a.BitLen())}})
		})
	}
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
	return n.enter(func() error {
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
