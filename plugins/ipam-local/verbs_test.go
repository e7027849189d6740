package main_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/plugins/ipam-local/internal/ipam"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestCoolingProtectsFromOtherPodsOnly(t *testing.T) {
	n := NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/28"}],[{"subnet":"fd00::/124"}]]`)
	n.Add(t, "other", nil)
	// A sandbox that keeps failing has a new ID each time, and one pod UID. After two tries it leaves its
	// addresses, and it leaves no more while those cool.
	for attempt := range 8 {
		add := n.Call(Add, "failing", nil)
		add.ID = ID(fmt.Sprint(attempt))
		Equal(t, "addresses", add.Must(t).Addrs, []string{"10.0.0.3 fd00::3", "10.0.0.4 fd00::4"}[min(attempt/2, 1)])
		Call{Binary: Plugin, Verb: Del, ID: add.ID, Config: n.Config()}.Must(t)
	}
	podman := Call{Binary: Plugin, Verb: Add, ID: "no-pod", Config: n.Config()}
	for range 2 {
		podman.Verb = Add
		Equal(t, "the same ID", podman.Must(t).Addrs, "10.0.0.5 fd00::5")
		podman.Verb = Del
		podman.Must(t)
	}
	podman.Verb, podman.ID = Add, "no-pod-either"
	Equal(t, "another ID with no pod", podman.Must(t).Addrs, "10.0.0.6 fd00::6")
	Equal(t, "a request", asking(n.Call(Add, "asks", nil), "10.0.0.4").Must(t).Addrs, "10.0.0.4 fd00::7")

	// The address has had another owner since, so it is no longer the first pod's.
	n.Del(t, "asks")
	Equal(t, "addresses", n.Add(t, "failing", nil), "10.0.0.7 fd00::4")
}

func TestBestEffortTakesTheOldest(t *testing.T) {
	n := NewNetwork(t, small+`,"cooldownPolicy":"bestEffort"`)
	fill(t, n)
	for _, pod := range []string{"p5", "p2", "p4"} {
		n.Del(t, pod)
	}
	Equal(t, "addresses", n.Add(t, "a", nil)+" "+n.Add(t, "b", nil)+" "+n.Add(t, "c", nil), "10.0.0.5 10.0.0.2 10.0.0.4")
	refused(t, n.Call(Add, "d", nil), 999, "5 used, 0 cooling")
}

func TestDualStackIsAllOrNothing(t *testing.T) {
	n := NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/24"}],[{"subnet":"fd00::/64","rangeEnd":"fd00::2"}]]`)
	n.Add(t, "a", nil)
	refused(t, n.Call(Add, "b", nil), 999, "failed to allocate for range 1")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 fd00::2")
}

func TestAddThatCannotAnswerKeepsNothing(t *testing.T) {
	n := NewNetwork(t, dual)
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	Must(t, err)
	defer full.Close()
	add := n.Call(Add, "a", nil).Command()
	add.Stdout = full
	Equal(t, "failed", add.Run() != nil, true)
	Equal(t, "reserved", n.Reserved(t), "")
}

func TestOldAndUntidyFiles(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/24"`)
	for i, content := range []string{"%s", "%s\n", "%s\neth0\n", "  %s \r\n eth0\r\n\r\n", "%s\r\neth0\x00\x00"} {
		pod := fmt.Sprint("p", i)
		n.Write(t, "10.0.0.9", fmt.Sprintf(content, ID(pod)))
		n.Call(Check, pod, nil).Must(t)
		refused(t, n.Call(Add, pod, nil), 999, "10.0.0.9 has been allocated")
		n.Del(t, pod)
		Equal(t, "reserved", n.Reserved(t), "")
	}

	// A bare ID beside a named interface is some other interface's.
	n.Write(t, "10.0.0.8", ID("a"))
	n.Write(t, "10.0.0.9", Owned("a"))
	n.Write(t, "10.0.0.10", ID("a")+"\r\nnet1")
	n.Write(t, "10.0.0.11", ID("a")+"0\r\neth0")
	n.Del(t, "a")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.8 10.0.0.10 10.0.0.11")
	n.Write(t, "fd00::2", Owned("a"))
	n.Del(t, "a")
	Equal(t, "beside one of the other family", n.Reserved(t), "10.0.0.8 10.0.0.10 10.0.0.11")
}

func TestLongID(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	add := Call{Binary: Plugin, Verb: Add, ID: strings.Repeat("a", 100_000), NetNS: ns.Path, Config: n.Config()}
	add.Must(t)
	ns.Destroy()
	Equal(t, "restart", add.Must(t).Addrs, "10.0.0.2")
	add.Verb = Del
	add.Must(t)
	Equal(t, "reserved", n.Reserved(t), "")
}

func TestJunkStopsNothing(t *testing.T) {
	n := NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/28"}],[{"subnet":"fd00::/64"}]],"statusFailsWhenFull":true`)
	n.Junk(t, "10.0.0.")
	Equal(t, "addresses", n.Add(t, "a", nil), "10.0.0.8 fd00::2")
	refused(t, asking(n.Call(Add, "b", nil), "10.0.0.7"), 999, "not available")
	refused(t, n.Call(Check, "victim", nil), 999, "Failed to find address")
	n.Del(t, "victim")
	n.Call(Status, "", nil).Must(t)
	n.Call(GC, "", nil).Must(t)
	for _, name := range []string{"10.0.0.4", "10.0.0.5/inner", "10.0.0.6", "10.0.0.7", "notes.txt", "10.0.0.09"} {
		_, err := os.Lstat(filepath.Join(n.Dir(), name))
		Must(t, err)
	}
	Equal(t, "reserved", n.Reserved(t), "")
}

func TestJunkInPlaceOfOurFiles(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "precious")
	for kind, plant := range map[string]func(string) error{
		"directory": func(path string) error { return os.Mkdir(path, 0o755) },
		"FIFO":      func(path string) error { return unix.Mkfifo(path, 0o600) },
		"link":      func(path string) error { return os.Symlink(outside, path) },
		"socket":    func(path string) error { return unix.Mknod(path, unix.S_IFSOCK|0o600, 0) },
		"huge":      func(path string) error { return errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, 64<<30)) },
	} {
		for _, name := range []string{"net/lock", "net/last_reserved_ip.0", ".ipam-local", ".ipam-local/net", ".ipam-local/net/index",
			".ipam-local/net/cooling", ".ipam-local/net/settings", ".ipam-local/net/records", ".ipam-local/net/staged", ".ipam-local/net/history",
			".ipam-local/net/counters", ".ipam-local/net/sticky", ".ipam-local/net/occupied", ".ipam-local/net/restoring", ".ipam-local/net/collecting"} {
			n := NewNetwork(t, small+`,"sticky":"1h"`)
			path := filepath.Join(n.DataDir, name)
			Must(t, errors.Join(os.WriteFile(outside, []byte("1"), 0o600), os.MkdirAll(filepath.Dir(path), 0o755), plant(path)))
			what := kind + " as " + name
			Equal(t, what, n.Add(t, "a", nil)+" "+n.Add(t, "b", nil), "10.0.0.2 10.0.0.3")
			refused(t, n.Call(Add, "a", nil), 999, "duplicate")
			n.Del(t, "a")
			Equal(t, what, Run(t, n.Collector("--no-runtime")).Status, 0)
			Equal(t, what, n.Reserved(t), "10.0.0.3")
			kept, _ := os.ReadFile(outside)
			Equal(t, what, string(kept), "1")
		}
	}
}

func TestReadOnlyFilesystem(t *testing.T) {
	n := Network{Binary: Plugin, Name: "net", Version: "1.1.0", DataDir: Tmpfs(t, ""), IPAM: dual}
	n.Add(t, "a", nil)
	n.Write(t, "10.0.0.6", "")
	Must(t, unix.Mount("", n.DataDir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	refused(t, n.Call(Add, "b", nil), 5, "read-only file system")
	n.Del(t, "never-added")
	n.Call(Check, "a", nil).Must(t)
	Equal(t, "status of a dry run", Run(t, n.Collector("--no-runtime", "--dry-run")).Status, 0)
	Contains(t, Run(t, n.Collector("--no-runtime")).String(), "exit 1", "failed 1", "10.0.0.6: read-only file system")

	Must(t, unix.Mount("", n.DataDir, "", unix.MS_REMOUNT|unix.MS_BIND, ""))
	n.Del(t, "a")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.6")
	n.Check(t)
}

func TestDelReleasesAllThatItCan(t *testing.T) {
	n := NewNetwork(t, dual)
	n.Add(t, "a", nil)
	out := Trace(t, n.Call(Del, "a", nil).Command(), n.Dir(), func(s Step) Fault {
		if s.Call == "unlinkat" && s.Path == "/10.0.0.2" {
			return Fault{Errno: unix.EIO}
		}
		return Fault{}
	})
	Contains(t, out.String(), "exit 1", "10.0.0.2: input/output error")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2")

	// containerd would take the usual words for this error as success.
	out = Trace(t, n.Call(Del, "a", nil).Command(), n.Dir(), func(s Step) Fault {
		if s.Call == "flock" {
			return Fault{Errno: unix.ENOENT}
		}
		return Fault{}
	})
	Contains(t, out.String(), "exit 1", "ENOENT")
	Equal(t, "says no such file", strings.Contains(out.Stdout, "no such file"), false)
}

func throughLibcni(t *testing.T, plugin Binary, n Network) (*libcni.CNIConfig, *libcni.NetworkConfigList) {
	t.Helper()
	n.Top = fmt.Sprintf(`"type":%q,"bridge":"cni0"`, plugin)
	list, err := libcni.NetworkConfFromBytes([]byte(`{"cniVersion":"1.1.0","name":"net","plugins":[` + n.Config() + `]}`))
	Must(t, err)
	return libcni.NewCNIConfigWithCacheDir([]string{BinDir()}, t.TempDir(), nil), list
}

func TestGC(t *testing.T) {
	n := NewNetwork(t, small)
	namespaces := fill(t, n)
	namespaces[1].Plug("10.0.0.3")
	namespaces[2].Start()
	n.Write(t, "10.0.1.2", ID("p2"))
	n.Write(t, "10.0.1.3", ID("p2")+"\r\nnet1")

	cni, list := throughLibcni(t, Plugin, n.With(""))
	Must(t, cni.GCNetworkList(t.Context(), list, &libcni.GCArgs{ValidAttachments: []types.GCAttachment{
		{ContainerID: ID("p2"), IfName: "eth0"}, {ContainerID: ID("p6"), IfName: "eth0"},
	}}))
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.6 10.0.1.2")
	refused(t, n.Call(Add, "new", nil), 11, "1 cooling")

	keep := `[{"containerID":"` + ID("p6") + `","ifname":"eth0"}]`
	refused(t, n.WithTop(`"cni.dev/valid-attachments":[{"id":"x"}]`).Call(GC, "", nil), 7, "cni.dev/valid-attachments")
	for _, key := range []string{"cni.dev/attachments", "cni.dev/valid-attachments"} {
		n.WithTop(`"`+key+`":`+keep).Call(GC, "", nil).Must(t)
		Equal(t, "reserved", n.Reserved(t), "10.0.0.3 10.0.0.4 10.0.0.6")
	}
	n.WithTop(`"cni.dev/valid-attachments":null`).Call(GC, "", nil).Must(t)
	Equal(t, "reserved", n.Reserved(t), "10.0.0.3 10.0.0.4")
}

func TestGCKeepsWhatItCannotRuleOut(t *testing.T) {
	n, ns := NewNetwork(t, single), NewNetNS(t)
	n.Add(t, "starting", ns)
	// The link comes once GC has had its first look, as it does after ptp's ADD.
	plugin := ipam.Plugin{Clock: store.SystemClock(), Kernel: kernel.New(), ReadCache: func(gc.Containers) ([]gc.CacheEntry, error) { return nil, nil }, Sleep: func(time.Duration) { ns.Plug("10.0.0.2") }}
	Must(t, plugin.GC(t.Context(), &skel.CmdArgs{StdinData: []byte(n.Config())}))
	Equal(t, "with an ADD in flight", n.Reserved(t), "10.0.0.2")

	ns.Destroy()
	NewNetNS(t).Do(func() error { n.Call(GC, "", nil).Must(t); return nil })
	Equal(t, "from where the host's veths cannot be seen", n.Reserved(t), "10.0.0.2")
	n.Call(GC, "", nil).Must(t)
	Equal(t, "from the host", n.Reserved(t), "")
}

func TestStatusPassesWhileAnAddWouldReclaim(t *testing.T) {
	n := NewNetwork(t, single+`,"statusFailsWhenFull":true`)
	addDead(t, n, "dead")
	n.Call(Status, "", nil).Must(t)
	refused(t, n.With(n.IPAM+`,"reclaim":false`).Call(Status, "", nil), 50)
}

func TestStatus(t *testing.T) {
	const fails = `"statusFailsWhenFull":true`
	for _, plugin := range []Binary{Plugin, Bridge} {
		n := NewNetwork(t, small)
		code := func(ipam string) uint {
			cni, list := throughLibcni(t, plugin, n.With(ipam))
			err := cni.GetStatusNetworkList(t.Context(), list)
			if e, ok := errors.AsType[*types.Error](err); ok {
				return e.Code
			}
			Must(t, err)
			return 0
		}
		Equal(t, "with no ranges", code(fails), 0)
		wroteNothing(t, n)
		fill(t, n)
		release := n.HoldLock(t)
		Equal(t, "full, by default", code(small), 0)
		Equal(t, "full", code(small+","+fails), 50)
		Equal(t, "full, by the last ADD's ranges", code(fails), 50)
		Equal(t, "a bad config", code(small+`,"cooldown":"x"`), 7)
		release()
		n.Del(t, "p3")
		Equal(t, "one cooling", code(small+","+fails), 0)
	}
}

func TestWithRealMainPlugins(t *testing.T) {
	for _, plugin := range []Binary{Bridge, PTP} {
		n := NewNetwork(t, dual).WithTop(fmt.Sprintf(`"type":%q,"bridge":"cni1"`, plugin)).Using(plugin)
		a, b := NewNetNS(t), NewNetNS(t)
		Equal(t, "addresses", n.Add(t, "a", a)+" "+n.Add(t, "b", b), "10.0.0.2 fd00::2 10.0.0.3 fd00::3")
		Must(t, a.Reach(b, "10.0.0.3"))
		Must(t, a.Reach(b, "fd00::3"))
		// A repeated ADD must not end in a DEL of the running pod.
		refused(t, n.Call(Add, "a", a), 999)
		Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.3 fd00::2 fd00::3")
		n.Call(Del, "a", a).Must(t)
		n.Call(Del, "b", b).Must(t)
		Equal(t, "reserved", n.Reserved(t), "")
	}
}
