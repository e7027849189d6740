package main_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestMacvlanThatOnlyASocketKeeps(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	n.WithTop(`"type":"macvlan","master":"`+MacvlanParent()+`"`).Using(Macvlan).Add(t, "old", ns)
	closeSocket, nsid := ns.KeepBySocket(), ns.NSID()
	ns.Unpin()
	notReclaimed(t, n)
	collectorKeeps(t, n, "held")
	n.Call(GC, "", nil).Must(t)
	Equal(t, "after the GC verb", n.Reserved(t), "10.0.0.2")
	closeSocket()
	AwaitDeath(nsid)
	Equal(t, "address", n.Add(t, "new", nil), "10.0.0.2")
}

// bridge makes its veth first, so the kernel picks the netns's ID, and reuses it at once.
func TestReusedNetNSID(t *testing.T) {
	for name, disguise := range map[string]func(*NetNS){
		"by a pinned netns":   func(*NetNS) {},
		"by one in a process": func(ns *NetNS) { ns.Start(); ns.Unpin() },
		"by one in a socket":  func(ns *NetNS) { ns.KeepBySocket(); ns.Unpin() },
	} {
		for _, cookies := range []bool{true, false} {
			t.Run(fmt.Sprint(name, "/cookies ", cookies), func(t *testing.T) {
				n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
				ns.Plug()
				pause := ns.Start()
				was := kernel.New().Identify(pause.NetNS(), "eth0")
				pause.Kill()
				ns.Destroy()

				stranger := NewNetNS(t)
				stranger.Plug()
				now := kernel.New().Identify(stranger.Path, "eth0")
				was.NSID, was.Inode = now.NSID, now.Inode // as it nearly always is by itself
				if !cookies {
					was.Cookie = 0
				}
				disguise(stranger)
				record(t, n, was)
				Equal(t, "address", n.Add(t, "new", nil), "10.0.0.2")
			})
		}
	}
}

// record gives 10.0.0.2 to the pod "old", as an ADD that saw netns would have.
func record(t *testing.T, n Network, netns store.NetNS) {
	t.Helper()
	s, err := store.Open(n.DataDir, "net", store.SystemClock())
	Must(t, err)
	Must(t, s.Update(t.Context(), time.Minute, func(tx *store.Tx) error {
		owner := store.Owner{ID: store.ContainerID(ID("old")), IfName: "eth0"}
		r, err := tx.Reserve(netip.MustParseAddr("10.0.0.2"), owner)
		tx.SaveRecord(owner, netns, store.Pod{}, []store.Reservation{r})
		return err
	}))
}

// gVisor takes the address off the interface, so only the netns itself shows life.
func TestKernelsOwnIDOfALiveSandbox(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	ns.Plug()
	n.Add(t, "old", ns)
	ns.KeepBySocket()
	ns.Unpin()
	notReclaimed(t, n)
	collectorKeeps(t, n, "held")
}

func TestIDsOfAnotherNetNSProveNothing(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	ns.PlugMacvlan(n.Add(t, "old", ns))
	ns.KeepBySocket()
	ns.Unpin()
	NewNetNS(t).Do(func() error { notReclaimed(t, n); return nil })
}

func TestReclaimNeedsNoViewOfMountsOrProcesses(t *testing.T) {
	dir := t.TempDir()
	n, ns := NewNetwork(t, single+noCool), NewNetNSAt(t, dir+"/netns")
	n.Add(t, "old", ns)
	ns.Destroy()
	Must(t, os.Remove(dir)) // the pin's directory goes with the container
	// The plugin runs in an agent's container, which has been restarted.
	add := n.Call(Add, "new", nil).Command()
	contained := exec.Command("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", SameBoot+add.Path)
	contained.Env, contained.Stdin = add.Env, add.Stdin
	Contains(t, Run(t, contained).String(), "10.0.0.2/30")
}

func TestCoveredPinHasNoEffect(t *testing.T) {
	dir := t.TempDir()
	Must(t, os.Mkdir(dir+"/pins", 0o755))
	NewNetNSAt(t, dir+"/pins/hostile")
	Must(t, errors.Join(unix.Mount("tmpfs", dir, "tmpfs", 0, ""), os.WriteFile(dir+"/pins", nil, 0o600)))
	t.Cleanup(func() { Must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	inBothFormats(t, "leak", func(t *testing.T, add func(Network, *NetNS)) {
		for _, collect := range []bool{false, true} {
			n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
			add(n, ns)
			if ns.Destroy(); collect {
				collectorKeeps(t, n, "leaked/released")
			}
			Equal(t, "address", n.Add(t, "new", nil), "10.0.0.2")
		}
	})
}

// churnAddresses puts many addresses on a new link, and changes one until the test ends.
func churnAddresses(t *testing.T, h *netlink.Handle) {
	t.Helper()
	link := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "services"}}
	Must(t, h.LinkAdd(link))
	nth := func(i int) *netlink.Addr {
		return &netlink.Addr{IPNet: &net.IPNet{IP: net.IP{172, 16, byte(i >> 8), byte(i)}, Mask: net.CIDRMask(32, 32)}}
	}
	for i := range min(Scale(3000), 30_000) {
		Must(t, h.AddrAdd(link, nth(i+1)))
	}
	var churn errgroup.Group
	churn.Go(func() (err error) {
		for ; err == nil && t.Context().Err() == nil; time.Sleep(100 * time.Microsecond) {
			err = errors.Join(h.AddrAdd(link, nth(0)), h.AddrDel(link, nth(0)))
		}
		return err
	})
	t.Cleanup(func() { defer h.Close(); Must(t, errors.Join(churn.Wait(), h.LinkDel(link))) })
}

func TestChangingAddressListsBlockNoUnrelatedLeak(t *testing.T) {
	n, busy := NewNetwork(t, small+noCool), NewNetNS(t)
	busy.Plug(n.Add(t, "busy", busy))
	churn := func() error {
		h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
		if err == nil {
			churnAddresses(t, h)
		}
		return err
	}
	Must(t, churn())
	busy.Do(churn)
	for range 5 {
		addDead(t, n, "dead")
		n.Write(t, "10.0.1.9", Owned("host-local's"))
		report := RunReport(t, n.Collector(NewRuntime(t).Flag(), "--network=net", "--grace=0s"))
		Equal(t, report.String(), fmt.Sprint(report.Status, report.Complete, " ", n.Reserved(t)), "0 true 10.0.0.2")
	}
}

func TestRetriesKeepNoDeadNetNSAlive(t *testing.T) {
	const callers, pods = 16, 20
	n := NewNetwork(t, `"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.21"`+noCool)
	var dying []*NetNS
	for i := range pods {
		ns := NewNetNS(t)
		ns.Plug(n.Add(t, fmt.Sprint("old", i), ns))
		dying = append(dying, ns)
	}
	// An ADD that has many namespaces open keeps them alive, and another's look would find them there.
	lost := dying[0].KeepBySocket()
	dying[0].Unpin()
	dying = dying[1:]
	mostOpen := 0
	Trace(t, n.Call(Add, "watched", nil).Command(), "/proc", func(s Step) Fault {
		descriptors, _ := filepath.Glob(fmt.Sprint("/proc/", s.PID, "/fd/*"))
		mostOpen = max(mostOpen, len(slices.DeleteFunc(descriptors, func(fd string) bool {
			var fs unix.Statfs_t
			return unix.Statfs(fd, &fs) != nil || fs.Type != unix.NSFS_MAGIC
		})))
		return Fault{}
	})
	Equal(t, fmt.Sprint("it had ", mostOpen, " namespaces open"), mostOpen <= 3, true)
	lost()

	var (
		retries sync.WaitGroup
		// A caller is served within a few tries of the last death. It is counted in
		// tries, not seconds, so that a slow machine does not matter.
		allDead atomic.Bool
	)
	for c := range callers {
		retries.Go(func() {
			for triesSince := 0; n.Call(Add, fmt.Sprint("new", c), nil).Command().Run() != nil; {
				if allDead.Load() {
					triesSince++
				}
				if triesSince > 20 {
					t.Error("caller ", c, " was never served")
					return
				}
			}
		})
	}
	var last int
	for _, ns := range dying {
		last = ns.NSID()
		ns.Unpin()
	}
	AwaitDeath(last)
	allDead.Store(true)
	retries.Wait()
}

func TestAddsThatMustReclaimShareALook(t *testing.T) {
	n := NewNetwork(t, small)
	for _, ns := range fill(t, n) {
		ns.Destroy()
	}
	// Another ADD looks and finishes between this one's refusal and its turn.
	other, looks := sync.OnceFunc(func() { n.Call(Add, "other", nil).Run(t) }), 0
	Trace(t, n.Call(Add, "new", nil).Command(), n.SideDir(), func(s Step) Fault {
		if s.Path == "/reclaiming" {
			other()
		} else if s.Path == "/records" && s.Call == "getdents" {
			looks++
		}
		return Fault{}
	})
	Equal(t, "reserved", n.Reserved(t), "")
	Equal(t, "its own readings of the records", looks, 0)
}

func TestDelThatCannotOpenItsFileFails(t *testing.T) {
	for _, plugin := range []Binary{Plugin, HostLocal} {
		n := NewNetwork(t, dual)
		n.Add(t, "other", nil)
		n.Using(plugin).Add(t, "a", nil)
		Must(t, os.Chmod(n.Dir()+"/fd00::3", 0))
		done := make(chan Outcome)
		go func() {
			runtime.LockOSThread() // for good: the thread cannot have its capabilities back
			for c := uintptr(0); unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0) == nil; c++ {
			}
			for _, pod := range []string{"a", "a", "other"} {
				out, _ := TryRun(n.Call(Del, pod, nil).Command())
				done <- out
			}
		}()
		for range 2 {
			Contains(t, (<-done).String(), "exit 1", "fd00::3: permission denied")
		}
		Equal(t, "another pod's DEL", (<-done).String(), "exit 0\n")
		Equal(t, "reserved", n.Reserved(t), "fd00::3")
	}
}

func TestAddWhoseReaderHasGoneIsUndone(t *testing.T) {
	n := NewNetwork(t, dual)
	r, w, err := os.Pipe()
	Must(t, errors.Join(err, r.Close()))
	defer w.Close()
	add := n.Call(Add, "a", nil).Command()
	add.Stdout = w
	Contains(t, fmt.Sprint(add.Run()), "exit status 1")
	Equal(t, "reserved", n.Reserved(t), "")
}

func TestPassingErrorKeepsTheStamps(t *testing.T) {
	for _, call := range []string{"openat", "pread"} {
		n := NewNetwork(t, small)
		fill(t, n)
		n.Del(t, "p2")
		Trace(t, n.Call(Del, "p3", nil).Command(), n.SideDir(), func(s Step) Fault {
			if s.Call == call && s.Path == "/cooling" {
				return Fault{Errno: unix.EIO}
			}
			return Fault{}
		})
		Contains(t, Run(t, n.Collector("list", "10.0.0.2", "--no-runtime")).Stdout, "it cools for")
	}
}

func TestFilesWithNoRecordAreReclaimedOnlyOnProof(t *testing.T) {
	UseDefaultPaths(t)
	n := NewNetwork(t, `"subnet":"10.0.0.0/28","rangeEnd":"10.0.0.11"`)
	const uuid = "0b7e3c1a-52f4-4d0e-9a41-6f1d2c3b4a59"
	for i, owner := range []string{Owned("cri"), "default-" + Owned("nerdctl"), uuid + "\r\neth0", "cached\r\neth0", "router", Owned("on-a-link"), Owned("stripped")} {
		n.Write(t, fmt.Sprint("10.0.0.", 2+i), owner)
	}
	n.Backdate(t)
	n.Write(t, "10.0.0.9", Owned("of this boot"))
	n.Write(t, "10.0.0.10", "")
	n.Write(t, "10.0.0.11", strings.Repeat("\x00", 70))
	CacheEntry{Network: "net", ID: "cached", NetNS: "/proc/1/ns/net"}.Write(t, "/var/lib/cni")
	NewNetNS(t).PlugMacvlan("10.0.0.7")
	stripped := NewNetNS(t)
	stripped.Plug()
	CacheEntry{Network: "another", ID: ID("stripped"), NetNS: stripped.Path}.Write(t, filepath.Join("/var/lib/cni", "multus"))

	Equal(t, "the first ADD", n.Add(t, "new", nil), "10.0.0.2")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.6 10.0.0.7 10.0.0.8 10.0.0.9")
	Equal(t, "nothing cools", n.Add(t, "next", nil), "10.0.0.3")
}
