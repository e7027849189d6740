// Package fakenode stands in for the kernel, the clock and the runtime, where a test needs
// faults or orders of events that the real ones cannot give on demand.
package fakenode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/testbed"
)

// Node is a clock, a kernel and a runtime that a test can steer. Its kernel reuses
// inodes and netns IDs at once, as Linux does.
type Node struct {
	Now      store.Instant
	Identity store.Machine
	Running  map[string]*Sandbox // by pod
	// Serial counts the sandboxes that have been started.
	Serial int32

	BootStamp time.Time
	// NoCookies is a kernel before 5.14.
	NoCookies bool
	// FailsFrom, if set, is the depth from which looks fail and see nothing.
	FailsFrom kernel.Depth
	// Elsewhere is whether this process is in namespaces of its own.
	Elsewhere bool
	HostAddrs []netip.Addr
	// Cache has libcni's entries, by pod.
	Cache map[string]gc.CacheEntry
	// Meanwhile, if set, runs each time that the clock is read, which is between the steps of a call.
	Meanwhile func()
}

// Sandbox is a pod's netns.
type Sandbox struct {
	Path   string
	Inode  uint64
	Cookie uint64
	NSID   int32 // or -1
	// HostLink is 0 for a macvlan, which the host's links do not show.
	HostLink int32
	Addrs    []netip.Addr
	// SelfMade is what it has put on a tun of its own.
	SelfMade []netip.Addr
	Link     link.Link
	// Hidden is whether its addresses are on no interface, as with gVisor.
	Forgotten, Pinned, Process, Hidden bool
}

var hostNetNS = kernel.Identity{Inode: 1}

// New returns one with no sandbox, a minute after its boot.
func New() *Node {
	return &Node{Now: store.Instant{Boot: "boot", Uptime: time.Minute, Wall: time.Now()}, Running: map[string]*Sandbox{},
		Identity: store.Machine{ID: "1", Hostname: "node1"}, Cache: map[string]gc.CacheEntry{}}
}

// Clock never gives two calls one wall time.
func (n *Node) Clock() store.Instant {
	if n.Now.Wall = n.Now.Wall.Add(time.Microsecond); n.Meanwhile != nil {
		n.Meanwhile()
	}
	return n.Now
}

// Sleep moves the clock on.
func (n *Node) Sleep(_ context.Context, d time.Duration) error {
	n.Now.Uptime, n.Now.Wall = n.Now.Uptime+d, n.Now.Wall.Add(d)
	return nil
}

func (n *Node) lowestFree(from int32, used func(*Sandbox) int32) int32 {
	for slices.ContainsFunc(slices.Collect(maps.Values(n.Running)), func(s *Sandbox) bool { return used(s) == from }) {
		from++
	}
	return from
}

// Start makes a sandbox with a veth, as bridge does before it asks for an address.
func (n *Node) Start(pod string) *Sandbox {
	n.Serial++
	s := &Sandbox{
		Path: fmt.Sprint("/run/netns/", n.Serial), Cookie: uint64(n.Serial), HostLink: n.Serial, Pinned: true, Process: true,
		Inode: uint64(n.lowestFree(2, func(s *Sandbox) int32 { return int32(s.Inode) })), NSID: n.lowestFree(0, func(s *Sandbox) int32 { return s.NSID }),
	}
	n.Running[pod] = s
	return s
}

func (n *Node) id(s *Sandbox) kernel.Identity {
	if n.NoCookies {
		return kernel.Identity{Inode: s.Inode}
	}
	return kernel.Identity{Inode: s.Inode, Cookie: s.Cookie}
}

// ProcessPath leads to the netns while it has a process.
func (s *Sandbox) ProcessPath() string { return fmt.Sprint("/proc/", s.Cookie, "/ns/net") }

func (n *Node) pinnedAt(path string) *Sandbox {
	for _, s := range n.Running {
		if !n.Elsewhere && ((s.Pinned && s.Path == path) || (s.Process && s.ProcessPath() == path)) {
			return s
		}
	}
	return nil
}

// Identify gives the sandbox a netns ID, as ADD does.
func (n *Node) Identify(path string, _ store.IfName) store.NetNS {
	s := n.pinnedAt(path)
	if s.NSID < 0 {
		s.NSID = kernel.MinUniqueNSID + int32(s.Cookie)
	}
	id := n.id(s)
	return store.NetNS{Machine: n.Identity, Path: path, Inode: id.Inode, Cookie: id.Cookie, NSID: s.NSID, HasNSID: true, HostLink: s.HostLink, SeenFrom: store.Vantage{Net: hostNetNS.Inode}}
}

// Describe implements [gc.Kernel].
func (n *Node) Describe(ns kernel.Namespace) (store.NetNS, bool) {
	if ns.Path != "" {
		return n.Identify(ns.Path, ""), true
	} else if len(ns.HostLinks) == 0 {
		return store.NetNS{}, false
	}
	return store.NetNS{Machine: n.Identity, NSID: ns.NSID, HasNSID: true, HostLink: ns.HostLinks[0].Index, SeenFrom: store.Vantage{Net: hostNetNS.Inode}}, true
}

// Machine implements [gc.Kernel].
func (n *Node) Machine() store.Machine { return n.Identity }

// ReadCache is a [gc.CacheReader].
func (n *Node) ReadCache(wanted gc.Containers) ([]gc.CacheEntry, error) {
	all := slices.SortedFunc(maps.Values(n.Cache), func(a, b gc.CacheEntry) int { return cmp.Compare(a.Owner.ID, b.Owner.ID) })
	return slices.DeleteFunc(all, func(e gc.CacheEntry) bool { return wanted != nil && !wanted[e.Owner.ID] }), nil
}

// AssignNSIDs reaches the sandboxes that have a pin or a process.
func (n *Node) AssignNSIDs(ctx context.Context) (kernel.View, bool, error) {
	view, err := n.Look(ctx, kernel.Query{Depth: kernel.Tasks})
	if err != nil {
		return view, true, err
	}
	for _, s := range n.Running {
		if s.NSID < 0 && (s.Pinned || s.Process) {
			s.NSID = kernel.MinUniqueNSID + int32(s.Cookie)
		}
	}
	return view, false, nil
}

// Locate implements [gc.Kernel].
func (n *Node) Locate(was store.NetNS) kernel.Sighting {
	if s := n.pinnedAt(was.Path); s != nil {
		return kernel.Sighting{Presence: kernel.Alive, ID: n.id(s)}
	} else if n.Elsewhere || was.Inode == 0 {
		return kernel.Sighting{Why: "out of sight", NoNetNS: true}
	}
	return kernel.Sighting{Presence: kernel.Gone}
}

// Holders reaches the sandboxes that have an ID.
func (n *Node) Holders(_ context.Context, q kernel.Question) (kernel.Answer, error) {
	if n.FailsFrom == kernel.HostLinks {
		return kernel.Answer{}, errors.New("no answer")
	}
	holders := kernel.Holders{}
	for _, a := range n.HostAddrs {
		holders[a] = append(holders[a], kernel.Holder{NSID: -1, Index: 1})
	}
	for _, s := range n.Running {
		for i, addrs := range [][]netip.Addr{s.OnInterface(), s.SelfMade} {
			for _, a := range addrs {
				if s.NSID >= 0 && s.NSID != q.Sandbox.NSID {
					holders[a] = append(holders[a], kernel.Holder{NSID: s.NSID, Index: 2 + int32(i)})
				}
			}
		}
	}
	return kernel.Answer{Holders: holders}, nil
}

// MayHave reports whether the host has the address.
func (n *Node) MayHave(a netip.Addr) bool { return slices.Contains(n.HostAddrs, a) }

// OnInterface returns the addresses that the kernel shows.
func (s *Sandbox) OnInterface() []netip.Addr {
	if s.Hidden {
		return nil
	}
	return s.Addrs
}

// Look shows of each sandbox only what the query would really reach.
func (n *Node) Look(_ context.Context, q kernel.Query) (kernel.View, error) {
	view := kernel.View{Here: hostNetNS, BootStamp: n.BootStamp}
	if n.FailsFrom != 0 && q.Depth >= n.FailsFrom {
		return view, errors.New("no answer")
	} else if n.Elsewhere {
		return kernel.View{Here: kernel.Identity{Inode: 99}}, nil
	}
	view.Namespaces = []kernel.Namespace{{Host: true, Where: "the host", Interfaces: []kernel.Interface{
		{Index: 1, Addrs: n.HostAddrs, Idle: true},
		{Name: "red", Link: link.Link{Kind: link.Parent, Name: "red"}}, {Name: "blue", Link: link.Link{Kind: link.Parent, Name: "blue"}},
	}}}
	for _, pod := range slices.Sorted(maps.Keys(n.Running)) {
		s := n.Running[pod]
		ns := kernel.Namespace{Where: pod, InterfaceNote: "eth0", Addrs: s.OnInterface(), NSID: s.NSID, HasNSID: s.NSID >= 0}
		ns.Interfaces = []kernel.Interface{{Index: 2, Addrs: ns.Addrs}, {Index: 3, Addrs: s.SelfMade}}
		if s.HostLink != 0 {
			ns.HostLinks = []kernel.HostLink{{Index: s.HostLink, Bridge: 1}}
		}
		if s.Pinned && (q.Depth >= kernel.Pins || slices.Contains(q.Paths, s.Path)) {
			ns.ID, ns.Path, ns.Pins = n.id(s), s.Path, []string{s.Path}
		}
		if s.Process && q.Depth >= kernel.Tasks {
			ns.ID, ns.PID, ns.Path = n.id(s), 1, cmp.Or(ns.Path, s.ProcessPath())
		}
		if s.HostLink != 0 || ns.Path != "" {
			ns.Interfaces[0].Link, ns.Interfaces[0].Given = s.Link, true
		}
		if ns.Path != "" {
			ns.Interfaces[1].Link.Kind = link.Nowhere
		}
		if ns.HasNSID || ns.Path != "" {
			view.Namespaces = append(view.Namespaces, ns)
		}
	}
	return view, nil
}

// CheckPlace implements [gc.Kernel].
func (n *Node) CheckPlace([]int) error {
	if n.Elsewhere {
		return errors.New("not in the runtime's namespaces")
	}
	return nil
}

// Unplug implements [gc.Kernel].
func (*Node) Unplug(kernel.Namespace, netip.Addr) error { return errors.ErrUnsupported }

// PIDs implements [gc.Runtime].
func (*Node) PIDs() []int { return []int{1} }

// Sandboxes implements [gc.Runtime].
func (n *Node) Sandboxes(context.Context) (all []gc.Sandbox, _ error) {
	for pod, s := range n.Running {
		if !s.Forgotten {
			all = append(all, gc.Sandbox{ID: store.ContainerID(testbed.ID(pod)), Ready: true, Addrs: s.Addrs})
		}
	}
	return all, nil
}
