package kernel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m.Run) }

// Kernels from 5.14 to 6.17 give the cookie only through a socket.
func TestSocketCookieTellsNamespacesApart(t *testing.T) {
	cookie := func(ns *testbed.NetNS) uint64 {
		opened, err := openNetNS(ns.Path)
		testbed.Must(t, err)
		defer opened.close()
		return opened.socketCookie()
	}
	a, b := testbed.NewNetNS(t), testbed.NewNetNS(t)
	home := linkedInode(self + "/ns/net")
	if first, again, other := cookie(a), cookie(a), cookie(b); first == 0 || first != again || first == other {
		t.Fatal(first, again, other)
	}
	testbed.Equal(t, "our netns", linkedInode(self+"/ns/net"), home)
}

func TestReusedPIDIsNotTheSameProcess(t *testing.T) {
	ns := testbed.NewNetNS(t)
	host, p := New(), ns.Start()
	defer func() { p.Kill(); ns.Destroy() }()
	was := host.Identify(p.NetNS(), "")
	was.Cookie = 0 // as before Linux 5.14
	testbed.Equal(t, "presence", host.Locate(was).Presence, Alive)
	was.ProcessStart--
	testbed.Equal(t, "presence", host.Locate(was).Presence, Gone)
	was.SeenFrom.PID++
	testbed.Equal(t, "presence from another PID namespace", host.Locate(was).Presence, Unknown)
}

func TestScanDescribesANamespaceOnce(t *testing.T) {
	busy, shell := testbed.NewNetNS(t), testbed.NewNetNS(t)
	busy.Plug("10.0.0.2", "fd00::2")
	p := busy.Start()
	shell.Do(func() error {
		if _, err := netlink.LinkByName("tunl0"); err == nil {
			return nil
		}
		return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "tunl0"}})
	})
	view, err := New().Look(t.Context(), Query{Depth: Everything})
	testbed.Must(t, err)
	var got []string
	for _, ns := range view.Namespaces {
		got = append(got, fmt.Sprint(ns.Pins, ns.Host, ns.PID, ns.InterfaceNote == "", slices.Contains(ns.Addrs, netip.MustParseAddr("fd00::2"))))
	}
	want := fmt.Sprintf("[] true 1 false false|[%s] false %d false true|[%s] false 0 true false", busy.Path, p.PID(), shell.Path)
	testbed.Equal(t, "namespaces", strings.Join(got, "|"), want)
}

func TestWhatVanishesMidScanIsNoFailure(t *testing.T) {
	var looks errgroup.Group
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	looks.Go(func() (err error) {
		for err == nil && ctx.Err() == nil {
			_, err = New().Look(context.Background(), Query{Depth: Everything})
		}
		return err
	})
	for range 100 {
		ns := testbed.NewNetNS(t)
		ns.Plug("10.0.0.2")
		p := ns.Start()
		ns.Unpin()
		p.Kill()
	}
	stop()
	testbed.Must(t, looks.Wait())
}

func TestEveryRecordedIDIsAskedFor(t *testing.T) {
	// The kernel's own list of IDs has been seen to stop at 134.
	host, query := New(), Query{Depth: HostLinks}
	for range 250 {
		was := host.Identify(testbed.NewNetNS(t).Path, "eth0")
		testbed.Equal(t, "a unique ID", was.HasNSID && was.NSID >= MinUniqueNSID, true)
		query.NSIDs = append(query.NSIDs, was.NSID)
	}
	view, err := host.Look(t.Context(), query)
	testbed.Must(t, err)
	found := slices.DeleteFunc(view.Namespaces, func(ns Namespace) bool { return !ns.HasNSID || ns.NSID < MinUniqueNSID })
	testbed.Equal(t, "namespaces", len(found), 250)
}

func TestOnlyAVethHasAHostLink(t *testing.T) {
	veth, macvlan := testbed.NewNetNS(t), testbed.NewNetNS(t)
	veth.Plug()
	macvlan.PlugMacvlan()
	target, err := os.Open(macvlan.Path)
	testbed.Must(t, errors.Join(err, netlink.SetNetNsIdByFd(int(target.Fd()), 1000), target.Close()))
	testbed.Equal(t, "the veth's", New().Identify(veth.Path, "eth0").HostLink > 0, true)
	testbed.Equal(t, "the macvlan's", New().Identify(macvlan.Path, "eth0").HostLink, 0)
}

func FuzzProc(f *testing.F) {
	const mount = `9 1 0:4 net:[42] /run/a\040b rw - nsfs nsfs rw` + "\n"
	const stat = "1 (a) b) S 1 1 1 0 -1 4 1 0 0 0 0 0 0 0 20 0 1 0 77 1"
	if pins := parsePins([]byte("8 1 0:9 / /" + strings.Repeat("x", 1<<17) + " rw - fuse f rw\n7 1 0:8 / /run rw - fuse.sshfs f rw\n" + mount + "9 1 0:4 mnt:[43] /m rw - nsfs nsfs rw\n")); !slices.Equal(pins, []pin{{inode: 42, path: "/run/a b", mayStall: true}}) {
		f.Fatal(pins)
	}
	if start, err := parseStartTime([]byte(stat)); start != 77 {
		f.Fatal(start, err)
	}
	for _, seed := range []string{mount, stat, "/proc/1/task/2/ns/net", `\04`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = parseStartTime([]byte(text))
		_, isProcess := processOf(text)
		if len(parsePins([]byte(text))) > strings.Count(text, "nsfs") || (isProcess && !strings.Contains(text, "proc/")) {
			t.Fatalf("%q", text)
		}
	})
}

// The child is a node such as an unprivileged LXC container, or, without a netns of
// its own, a process that merely believes itself to be root.
func TestPeersBeyondOurUserNamespace(t *testing.T) {
	if os.Getenv("TEST_CHILD") != "" {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends once the link is there
		_, err := New().Look(t.Context(), Query{Depth: HostLinks})
		fmt.Println("error:", err)
		return
	}
	testbed.NewNetNS(t).Plug()
	for flags, want := range map[uintptr]string{unix.CLONE_NEWNET: "error: <nil>", 0: "permission denied"} {
		var out strings.Builder
		cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
		root := []syscall.SysProcIDMap{{Size: 1}}
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER | flags, UidMappings: root, GidMappings: root}
		cmd.Env, cmd.Stdout = append(os.Environ(), "TEST_CHILD=1"), &out
		stdin, err := cmd.StdinPipe()
		testbed.Must(t, errors.Join(err, cmd.Start()))
		if flags != 0 {
			uplink := netlink.NewVeth(netlink.NewLinkAttrs())
			uplink.Name, uplink.PeerName, uplink.PeerNamespace = "uplink", "eth0", netlink.NsPid(cmd.Process.Pid)
			testbed.Must(t, netlink.LinkAdd(uplink))
		}
		testbed.Must(t, errors.Join(stdin.Close(), cmd.Wait()))
		testbed.Contains(t, out.String(), want)
	}
}

func TestKernelThatAnswersForTheWrongNetNS(t *testing.T) {
	for release, broken := range map[string]bool{"6.9.0": true, "6.9.3-76060903-generic": true, "6.9.4": false, "6.9.12": false, "6.1.0-9": false} {
		host := New()
		host.release = func() string { return release }
		_, lookErr := host.Look(t.Context(), Query{Depth: HostLinks})
		_, askErr := host.Holders(t.Context(), Question{Ranges: tenSlashEight})
		testbed.Equal(t, release, fmt.Sprint(errors.Is(lookErr, errors.ErrUnsupported), errors.Is(askErr, errors.ErrUnsupported)), fmt.Sprint(broken, broken))
	}
}
