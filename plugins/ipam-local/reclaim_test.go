package main_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// notReclaimed checks that the only address stays with the pod "old": against
// another pod, a request for it, a restart under its ID, and the collector.
func notReclaimed(t *testing.T, n Network) {
	t.Helper()
	refused(t, n.Call(Add, "new", nil), 999, "no IP addresses available")
	refused(t, asking(n.Call(Add, "new", nil), "10.0.0.2"), 999, "not available")
	refused(t, n.Call(Add, "old", nil), 999, "duplicate allocation")
	Equal(t, "owner", n.Files(t)["10.0.0.2"], Owned("old"))
}

func collectorKeeps(t *testing.T, n Network, verdict string) {
	t.Helper()
	Equal(t, "verdict", RunReport(t, n.Collector("--no-runtime", "--grace=0s")).Of("10.0.0.2"), verdict)
}

// inBothFormats runs test with a way to start the pod "old", first with a record that has
// a netns ID, and then with one of format 1.
func inBothFormats(t *testing.T, name string, test func(*testing.T, func(Network, *NetNS))) {
	t.Helper()
	for _, format := range []int{2, 1} {
		t.Run(name+"/format "+strconv.Itoa(format), func(t *testing.T) {
			test(t, func(n Network, ns *NetNS) {
				if n.Add(t, "old", ns); format == 1 {
					n.DowngradeRecords(t)
				}
			})
		})
	}
}

func TestNothingIsReclaimedWithoutProof(t *testing.T) {
	// Each case returns the collector's verdict and, if it can, a way to supply the proof.
	for name, arrange := range map[string]func(*testing.T, Network, *NetNS) (string, func()){
		"address taken off its interface": func(_ *testing.T, _ Network, ns *NetNS) (string, func()) {
			ns.Plug()
			return "held", ns.Destroy
		},
		"kept by a process": func(_ *testing.T, _ Network, ns *NetNS) (string, func()) {
			p := ns.Start()
			ns.Unpin()
			return "held", p.Kill
		},
		"kept by a descriptor": func(t *testing.T, _ Network, ns *NetNS) (string, func()) {
			ns.Do(func() error { return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "eth0"}}) })
			f, err := os.Open(ns.Path)
			Must(t, err)
			ns.Unpin()
			return "held", func() { f.Close() }
		},
		"kept by one thread": func(t *testing.T, _ Network, ns *NetNS) (string, func()) {
			inside, leave, left := make(chan error), make(chan bool), make(chan bool)
			go func() {
				if err := ns.TryDo(func() error { inside <- nil; <-leave; return nil }); err != nil {
					inside <- err
				}
				close(left)
			}()
			Must(t, <-inside)
			ns.Unpin()
			return "held", func() { close(leave); <-left }
		},
		"behind a veth, with no path and no process": func(t *testing.T, _ Network, ns *NetNS) (string, func()) {
			ns.Plug("10.0.0.2")
			ns.KeepBySocket()
			ns.Unpin()
			return "held", nil
		},
		"pinned on another path": func(t *testing.T, _ Network, ns *NetNS) (string, func()) {
			ns.Plug()
			other := filepath.Join(t.TempDir(), "with space")
			Must(t, errors.Join(os.WriteFile(other, nil, 0o600), unix.Mount(ns.Path, other, "", unix.MS_BIND, "")))
			ns.Unpin()
			return "held", func() { Must(t, unix.Unmount(other, unix.MNT_DETACH)) }
		},
		"address in another netns": func(t *testing.T, _ Network, ns *NetNS) (string, func()) {
			ns.Destroy()
			other := NewNetNS(t)
			other.Plug("10.0.0.2")
			return "held", other.Destroy
		},
		"file rewritten by host-local": func(t *testing.T, n Network, ns *NetNS) (string, func()) {
			ns.Destroy()
			n.Using(HostLocal).Del(t, "old")
			n.Using(HostLocal).Add(t, "old", NewNetNS(t))
			return "unverified", nil
		},
		"record torn": func(t *testing.T, n Network, ns *NetNS) (string, func()) {
			ns.Destroy()
			records, _ := filepath.Glob(n.SideDir() + "/records/*")
			Must(t, os.Truncate(records[0], 300))
			return "unverified", nil
		},
	} {
		inBothFormats(t, name, func(t *testing.T, add func(Network, *NetNS)) {
			n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
			add(n, ns)
			nsid := ns.NSID()
			verdict, end := arrange(t, n, ns)
			notReclaimed(t, n)
			collectorKeeps(t, n, verdict)
			if end != nil {
				end()
				AwaitDeath(nsid)
				Equal(t, "address", n.Add(t, "new", nil), "10.0.0.2")
			}
		})
	}
}

func TestDummyNetNSIsNeverDead(t *testing.T) {
	file := filepath.Join(t.TempDir(), "plain")
	Must(t, os.WriteFile(file, nil, 0o600))
	for _, path := range []string{"/dummy", "/run/netns/never", file, "/proc/1/ns/mnt", "/dev/null"} {
		n := NewNetwork(t, single+noCool)
		add := n.Call(Add, "old", nil)
		add.NetNS = path
		add.Must(t)
		if path == file {
			Must(t, os.Remove(file))
		}
		notReclaimed(t, n)
		NewBootID(t)
		notReclaimed(t, n)
		collectorKeeps(t, n, "unverified")
	}
}

// inMountsOfItsOwn runs cmd after change has altered a private copy of the mounts.
func inMountsOfItsOwn(t *testing.T, cmd *exec.Cmd, change func() error) (stdout string) {
	t.Helper()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good: the thread cannot go back
		err := errors.Join(unix.Unshare(unix.CLONE_NEWNS), change())
		out, _ := cmd.Output()
		stdout = string(out)
		done <- err
	}()
	Must(t, <-done)
	return stdout
}

func TestBlindProcessReclaimsNothing(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	n.Add(t, "old", ns) // no process, link or address: only the mount keeps it alive
	n.DowngradeRecords(t)
	for name, blind := range map[string]func() error{
		"another /run":    func() error { return unix.Mount("tmpfs", "/run/netns", "tmpfs", 0, "") },
		"mount not shown": func() error { return unix.Unmount(ns.Path, unix.MNT_DETACH) },
	} {
		Contains(t, name+inMountsOfItsOwn(t, n.Call(Add, "new", nil).Command(), blind), "no IP addresses available")
		// Nor does it if the runtime's processes are hidden too.
		alone := n.Call(Add, "new", nil).Command()
		alone.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}
		Contains(t, name+inMountsOfItsOwn(t, alone, blind), "no IP addresses available")
	}

	// From another netns, the host's veths cannot be seen.
	ns.Destroy()
	NewNetNS(t).Do(func() error { notReclaimed(t, n); return nil })

	// A hardened service has mounts of its own, and can still check the runtime's.
	Must(t, os.WriteFile(ns.Path, nil, 0o600))
	Contains(t, inMountsOfItsOwn(t, n.Call(Add, "new", nil).Command(), func() error { return nil }), "10.0.0.2/30")
}

// The runtime's mounts can outlive all its processes, and no scan finds them then.
func TestMountsThatNoProcessShows(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	var mounts *os.File
	added := inMountsOfItsOwn(t, n.Call(Add, "old", ns).Command(), func() (err error) {
		mounts, err = os.Open("/proc/thread-self/ns/mnt")
		return err
	})
	defer mounts.Close()
	Contains(t, added, "10.0.0.2/30")
	ns.Unmount()
	notReclaimed(t, n)
	n.DowngradeRecords(t)
	notReclaimed(t, n)
}

func TestProcPaths(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	pause, app := ns.Start(), ns.Start()
	ns.Unpin()
	add := n.Call(Add, "old", nil)
	add.NetNS = pause.NetNS()
	add.Must(t)
	notReclaimed(t, n)

	pause.Kill() // the path dies, and the netns does not
	notReclaimed(t, n)

	app.Kill()
	stranger := NewNetNS(t)
	for try := 0; ; try++ {
		// The counter is this PID namespace's own. A new thread may get there first.
		Must(t, os.WriteFile("/proc/sys/kernel/ns_last_pid", []byte(strconv.Itoa(pause.PID()-1)), 0o600))
		p := stranger.Start()
		if p.PID() == pause.PID() {
			break
		}
		p.Kill()
		Equal(t, "gave up on reusing the PID", try < 50, true)
	}
	stranger.Unpin()
	Equal(t, "address", n.Add(t, "new", nil), "10.0.0.2")
}

func TestRestartInAnotherSubnet(t *testing.T) {
	n := NewNetwork(t, single)
	addDead(t, n, "a")
	n.With(`"subnet":"10.0.1.0/30"`).Add(t, "a", NewNetNS(t))
	Equal(t, "after a dead sandbox", n.Reserved(t), "10.0.1.2")
	n.With(`"subnet":"10.0.2.0/30"`).Add(t, "a", nil)
	Equal(t, "after a live one", n.Reserved(t), "10.0.1.2 10.0.2.2")
}

func TestRestartUnderTheSameID(t *testing.T) {
	n, ns := NewNetwork(t, small+`,"reclaim":false`), NewNetNS(t)
	n.Add(t, "running", NewNetNS(t))
	n.Add(t, "a", ns)
	restart := func(n Network, request string) string {
		t.Helper()
		ns.Destroy()
		ns = NewNetNSAt(t, ns.Path) // as Nomad does; the inode may be the same too
		return asking(n.Call(Add, "a", ns), request).Must(t).Addrs
	}
	Equal(t, "same config", restart(n, ""), "10.0.0.3")
	n = n.With(dual)
	Equal(t, "now dual-stack", restart(n, ""), "10.0.0.3 fd00::2")
	Equal(t, "asking for its own", restart(n, "10.0.0.3"), "10.0.0.3 fd00::2")
	Equal(t, "asking for another", restart(n, "10.0.0.6"), "10.0.0.6 fd00::2")
	Equal(t, "now excluded", restart(n.With(dual+`,"exclude":["fd00::2"]`), ""), "10.0.0.6 fd00::3")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.6 fd00::3")
	n.Call(Check, "running", nil).Must(t)

	// A restart that fails keeps what the attachment had.
	ns.Destroy()
	refused(t, n.With(dual+`,"exclude":["fd00::/64"]`).Call(Add, "a", nil), 999, "range 1")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.6 fd00::3")
}

// A DEL must not queue behind the retries of a node that is really full.
func TestReclaimLooksOutsideTheLock(t *testing.T) {
	n := NewNetwork(t, small+noCool+`,"lockTimeout":"1s"`)
	namespaces := fill(t, n)
	scans := func() (steps int) {
		Trace(t, n.Call(Add, "new", nil).Command(), "/proc", func(s Step) Fault {
			if s.Path == "/1/fd" {
				steps++
				n.Call(Check, "p6", nil).Must(t)
			}
			return Fault{}
		})
		return steps
	}
	Equal(t, "scans with no candidate", scans(), 0)
	namespaces[1].Destroy()
	Equal(t, "scans with a candidate that its ID settles", scans(), 0)
	n.Del(t, "new")
	n.Add(t, "filler", NewNetNS(t))
	n.DowngradeRecords(t)
	namespaces[0].Destroy()
	Equal(t, "scanned with a candidate of format 1", scans() > 0, true)
	Equal(t, "owner", n.Files(t)["10.0.0.2"], Owned("new"))
}

func TestIncompleteScanReclaimsNothing(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	n.Add(t, "old", ns)
	n.DowngradeRecords(t)
	ns.Destroy()
	broken := func(s Step) Fault {
		if s.Path == "/1/task" {
			return Fault{Errno: unix.EIO}
		}
		return Fault{}
	}
	Contains(t, Trace(t, n.Call(Add, "new", nil).Command(), "/proc", broken).Stdout, "no IP addresses available", "scan is incomplete")
	Contains(t, Trace(t, n.Call(GC, "", nil).Command(), "/proc", broken).Stdout, "scan is incomplete")
	Contains(t, Trace(t, n.Collector("--no-runtime", "--grace=0s"), "/proc", broken).String(), "exit 1", "scan is incomplete", "1 unverified")
	Equal(t, "owner", n.Files(t)["10.0.0.2"], Owned("old"))
}
