package main_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"golang.org/x/sync/errgroup"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// attach adds a Kubernetes pod to a bridge network through libcni, as a runtime or Multus does.
func attach(t *testing.T, n Network, cache, pod, ifName string, ns *NetNS) {
	t.Helper()
	config := n.WithTop(`"type":"bridge","bridge":"br-` + n.Name + `"`).Config()
	list, err := libcni.NetworkConfFromBytes([]byte(`{"cniVersion":"1.0.0","name":"` + n.Name + `","plugins":[` + config + `]}`))
	Must(t, err)
	_, err = libcni.NewCNIConfigWithCacheDir([]string{BinDir()}, cache, nil).AddNetworkList(t.Context(), list, &libcni.RuntimeConf{
		ContainerID: ID(pod), NetNS: ns.Path, IfName: ifName, Args: [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", "default"}, {"K8S_POD_NAME", pod}},
	})
	Must(t, err)
}

// twoNetworks shares one data directory.
func twoNetworks(t *testing.T, plugin Binary) (primary, secondary Network) {
	primary = NewNetwork(t, subnet).Using(plugin)
	secondary = primary.With(`"subnet":"10.1.0.0/24"`)
	secondary.Name = "storage"
	return primary, secondary
}

func tearingDown(n Network, cache string, more ...string) *exec.Cmd {
	return n.Collector(append(more, now, "--teardown-orphans", "--cni-bin-dir", BinDir(), "--cni-cache-dir", cache)...)
}

const due = "--orphan-grace=0s"

// pastSettling makes a file old enough that a run need not wait for its ADD.
func pastSettling(t *testing.T, n Network) {
	t.Helper()
	for addr, owner := range n.Reservations(t) {
		n.Write(t, addr, owner)
	}
}

func TestTeardownAsksAgainJustBefore(t *testing.T) {
	for name, meanwhile := range map[string]func(*testing.T, Network, *NetNS){
		"the file is remade": func(t *testing.T, n Network, _ *NetNS) {
			Must(t, os.Chtimes(n.Dir()+"/10.0.0.3", time.Time{}, time.Now().Add(-time.Minute)))
		},
		"a process starts": func(_ *testing.T, _ Network, ns *NetNS) { ns.Start() },
	} {
		t.Run(name, func(t *testing.T) {
			n, cache, first, ns := NewNetwork(t, subnet).Using(HostLocal), t.TempDir(), NewNetNS(t), NewNetNS(t)
			attach(t, n, cache, "first", "eth0", first)
			attach(t, n, cache, "orphan", "eth0", ns)
			pastSettling(t, n)
			// The second list is the one for the first orphan, so the survey has judged both.
			report := runWithPause(t, tearingDown(n, cache, due), 2, func() { meanwhile(t, n, ns) })
			verdicts(t, report, map[string]string{"10.0.0.2": "held/torn-down", "10.0.0.3": "held/changed"})
			Equal(t, "its address", ns.Addrs()[0], "10.0.0.3")
		})
	}

	t.Run("the runtime lists it after all", func(t *testing.T) {
		n, cache, ns := NewNetwork(t, subnet).Using(HostLocal), t.TempDir(), NewNetNS(t)
		attach(t, n, cache, "starting", "eth0", ns)
		pastSettling(t, n)
		runtime := NewRuntime(t, Sandbox{Pod: "starting", Ready: true, ListedFrom: 2})
		verdicts(t, RunReport(t, tearingDown(n, cache, due, runtime.Flag())), map[string]string{"10.0.0.2": "held/changed"})
	})
}

func TestEveryAttachmentMustBeDue(t *testing.T) {
	primary, secondary := twoNetworks(t, HostLocal)
	cache, ns := t.TempDir(), NewNetNS(t)
	attach(t, primary, cache, "orphan", "eth0", ns)
	pastSettling(t, primary)
	attach(t, secondary, cache, "orphan", "net1", ns) // just now
	verdicts(t, RunReport(t, tearingDown(primary, cache, NewRuntime(t).Flag(), "--orphan-grace=2m")), map[string]string{"10.0.0.2": "held", "10.1.0.2": "held"})
	Equal(t, "its addresses", len(ns.Addrs()), 2)
}

func TestOverlappingTeardownsCountAnOrphanOnce(t *testing.T) {
	n, cache, metrics := NewNetwork(t, subnet).Using(HostLocal), t.TempDir(), t.TempDir()+"/gc.prom"
	for i := range 5 {
		attach(t, n, cache, fmt.Sprint("orphan", i), "eth0", NewNetNS(t))
	}
	pastSettling(t, n)
	var runs errgroup.Group
	for range 3 {
		cmd := tearingDown(n, cache, due, NewRuntime(t).Flag(), "--metrics-file", metrics)
		runs.Go(func() error {
			if out, err := cmd.CombinedOutput(); err != nil {
				return fmt.Errorf("%w: %s", err, out)
			}
			return nil
		})
	}
	Must(t, runs.Wait())
	Contains(t, read(t, metrics), "ipam_gc_teardowns_total 5\n")
	Equal(t, "reserved", n.Reserved(t), "")
}

// Multus keeps its delegates' entries in a cache of its own.
func TestMultus(t *testing.T) {
	primary, secondary := twoNetworks(t, HostLocal)
	cache, ns, runtime := t.TempDir(), NewNetNS(t), NewRuntime(t).Flag()
	attach(t, primary, cache+"/multus", "pod", "eth0", ns)
	attach(t, secondary, cache+"/multus", "pod", "net1", ns)
	// Its DEL would call the delegates'. This one does nothing, so ours must.
	CacheEntry{
		Network: "multus-cni-network", ID: ID("pod"), Namespace: "default", Pod: "pod", NetNS: ns.Path, Addrs: []string{"10.0.0.2"},
		Config: `{"cniVersion":"1.0.0","name":"multus-cni-network","plugins":[{"type":"floor","delegates":[` + primary.Config() + `]}]}`,
	}.Write(t, cache)
	run := func() Report {
		return RunReport(t, primary.Collector(runtime, now, "--network=net,storage", "--cni-cache-dir", cache))
	}

	Must(t, os.RemoveAll(primary.DataDir))
	verdicts(t, run(), map[string]string{"10.0.0.2": "missing/restored", "10.1.0.2": "missing/restored"})
	Contains(t, Run(t, primary.Collector("status", runtime, "--cni-cache-dir", cache)).Stdout, "10.0.0.1-10.0.0.254", "10.1.0.1-10.1.0.254")
	// As for a VM, the secondary address is taken off its interface.
	ns.Flush("net1")
	verdicts(t, run(), map[string]string{"10.0.0.2": "held", "10.1.0.2": "held"})

	pastSettling(t, primary)
	pastSettling(t, secondary)
	verdicts(t, RunReport(t, tearingDown(primary, cache, due, runtime)), map[string]string{"10.0.0.2": "held/torn-down", "10.1.0.2": "held/torn-down"})
	Equal(t, "reserved", primary.Reserved(t)+secondary.Reserved(t), "")
	networks, _ := os.ReadDir(primary.DataDir)
	Equal(t, "the side state and two networks", len(networks), 3)
}

func TestOrphanWithAnAttachmentOutOfReach(t *testing.T) {
	primary, secondary := twoNetworks(t, Plugin)
	cache, ns, runtime := t.TempDir(), NewNetNS(t), NewRuntime(t).Flag()
	attach(t, primary, cache, "orphan", "eth0", ns)
	attach(t, secondary, t.TempDir(), "orphan", "net1", ns) // its entry is lost
	status := Run(t, primary.Collector("status", runtime, "--cni-cache-dir", cache)).Stdout
	Equal(t, "status advises the flag: "+status, strings.Contains(status, "--teardown-orphans"), false)

	report := RunReport(t, tearingDown(primary, cache, due, runtime))
	verdicts(t, report, map[string]string{"10.0.0.2": "held", "10.1.0.2": "held"})
	Contains(t, report.Findings[0].Reason, "cannot reach 10.1.0.2")
	Contains(t, suggested(t, report.Findings[0].Reason).String(), "exit 0", "torn-down")
	Equal(t, "reserved", primary.Reserved(t)+secondary.Reserved(t), "")
	_, err := os.Stat(ns.Path)
	Equal(t, "unpinned", os.IsNotExist(err), true)
}

func TestReleaseWithTeardownNeedsNoRuntime(t *testing.T) {
	n, cache := NewNetwork(t, subnet), t.TempDir()
	noPlugin, inSocket, busy := NewNetNS(t), NewNetNS(t), NewNetNS(t)
	attach(t, n, cache, "its-plugin-is-gone", "eth0", noPlugin)
	inSocket.PlugMacvlan(n.Add(t, "in-a-socket", inSocket))
	inSocket.KeepBySocket()
	inSocket.Unpin()
	busy.Plug(n.Add(t, "busy", busy))
	busy.Start()
	release := func(args ...string) Report {
		return RunReport(t, n.Collector(append(args, "release", "--teardown", "10.0.0.2", "10.0.0.3", "10.0.0.4", "--no-runtime", "--cni-cache-dir", cache, "--cni-bin-dir", t.TempDir())...))
	}
	verdicts(t, release("--dry-run=true"), map[string]string{"10.0.0.2": "held/would-tear-down", "10.0.0.3": "held/would-tear-down", "10.0.0.4": "held/refused"})
	report := release()
	verdicts(t, report, map[string]string{"10.0.0.2": "held/torn-down", "10.0.0.3": "held/torn-down", "10.0.0.4": "held/refused"})
	Contains(t, report.Findings[0].Reason, "firewall rules may be left")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.4")
	// ADD grants a requested address only if it is on no interface.
	for _, addr := range []string{"10.0.0.2", "10.0.0.3"} {
		add := n.Call(Add, "wants "+addr, nil)
		add.Args = "IP=" + addr
		add.Must(t)
	}
	Contains(t, Run(t, n.Collector("history", "in-a-socket")).Stdout, "admin", "its teardown was asked for")
}
