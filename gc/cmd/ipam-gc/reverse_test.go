package main_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/vishvananda/netlink"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestRestoreFromTheCache(t *testing.T) {
	n, cache := NewNetwork(t, subnet).Using(HostLocal), t.TempDir()
	var sandboxes []Sandbox
	for _, pod := range []string{"a", "stopped", "no-address"} {
		ns, s := running(t, n, pod)
		n.Cache(t, cache, pod, ns.Path, s.Addrs[0])
		if s.Ready = pod != "stopped"; pod == "no-address" {
			ns.Destroy()
		}
		sandboxes = append(sandboxes, s)
	}
	Must(t, os.WriteFile(cache+"/results/net-torn-eth0", []byte(`{"kind":`), 0o600))
	// Another IPAM's network gets no directory.
	elsewhere := NewNetNS(t)
	elsewhere.Plug("10.5.0.2")
	other := Network{Name: "other", DataDir: n.DataDir, IPAM: `"type":"dhcp"`}
	other.Cache(t, cache, "a", elsewhere.Path, "10.5.0.2")

	Must(t, os.RemoveAll(n.DataDir))
	report := RunReport(t, n.Collector(NewRuntime(t, sandboxes...).Flag(), "--cni-cache-dir", cache))
	Equal(t, report.String(), fmt.Sprint(report.Status, len(report.Findings), n.Reservations(t)), fmt.Sprint(0, 2, map[string]string{"10.0.0.2": Owned("a"), "10.0.0.3": Owned("stopped")}))
	networks, _ := filepath.Glob(n.DataDir + "/[a-z]*")
	Equal(t, "networks", len(networks), 1)
}

func TestConflictsAreReportedAndLeftAlone(t *testing.T) {
	n := NewNetwork(t, subnet)
	stock := n.Using(HostLocal)
	_, first := running(t, n, "first")
	running(t, stock, "orphan")
	// An admin clears the directory, and host-local gives two new pods the same addresses.
	Must(t, os.RemoveAll(n.Dir()))
	_, second := running(t, stock, "second")
	_, third := running(t, stock, "third")
	// Isolated networks may overlap, as long as Kubernetes is told of only one.
	overlapping := stock.With(subnet + `,"rangeStart":"10.0.0.4"`)
	overlapping.Name = "overlapping"
	_, fourth := running(t, stock, "fourth")
	running(t, overlapping, "fifth")

	before := n.Files(t)
	report := RunReport(t, n.Collector(NewRuntime(t, first, second, third, fourth).Flag(), now))
	verdicts(t, report, map[string]string{"10.0.0.2": "live conflict", "10.0.0.3": "live conflict", "10.0.0.4": "live live"})
	Contains(t, report.Stdout, "(default/first) uses the address, but it is reserved for another owner", "on interfaces in both")
	Equal(t, "files", fmt.Sprint(n.Files(t)), fmt.Sprint(before))
}

func TestNetworkRenamedUnderHostLocalIsAConflict(t *testing.T) {
	n := NewNetwork(t, subnet).Using(HostLocal)
	_, old := running(t, n, "old")
	n.Name = "renamed"
	_, twin := running(t, n, "twin")
	report := RunReport(t, n.Collector("list", "conflict", NewRuntime(t, old, twin).Flag()))
	Equal(t, "findings", report.Of("10.0.0.2"), "conflict")
	Contains(t, report.Findings[0].Reason, "default/old", "default/twin")
}

// pasta gives a rootless container in a pod a copy of the pod's address.
func TestNestedCopyOfAnAddressIsNoConflict(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, pod := running(t, n, "pod")
	leak(t, n, "makes-the-run-look-deeper")
	n.Write(t, "10.0.0.9", Owned("and-deeper-still"))
	nested := NewNetNS(t)
	nested.Do(func() error { return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "eth0"}}) })
	Must(t, nested.TryAssign("10.0.0.2"))
	nested.Start()
	verdicts(t, RunReport(t, n.Collector(NewRuntime(t, pod).Flag(), now)), map[string]string{"10.0.0.2": "live", "10.0.0.9": "leaked/released"})
}

func TestRestoreOnTheKernelsWordAlone(t *testing.T) {
	for name, flag := range map[string]string{"runtime down": "--runtime-endpoint=/run/none.sock", "forgotten": NewRuntime(t).Flag(), "podman": "--no-runtime"} {
		t.Run(name, func(t *testing.T) {
			n, cache := NewNetwork(t, subnet), t.TempDir()
			running(t, n, "recorded")
			ns := NewNetNS(t)
			ns.PlugMacvlan(n.Using(HostLocal).Add(t, "cached", ns))
			n.Cache(t, cache, "cached", ns.Path, "10.0.0.3")
			Must(t, os.RemoveAll(n.Dir()))
			verdicts(t, RunReport(t, n.Collector(flag, "--cni-cache-dir", cache)), map[string]string{"10.0.0.2": "missing/restored", "10.0.0.3": "missing/restored"})
			Equal(t, "files", fmt.Sprint(n.Reservations(t)), fmt.Sprint(map[string]string{"10.0.0.2": Owned("recorded"), "10.0.0.3": Owned("cached")}))
		})
	}
}

// A live pod's old record or cache entry names an address that another sandbox has now.
func TestStaleClaimTakesNothing(t *testing.T) {
	n, cache := NewNetwork(t, subnet+`,"cooldown":0`), t.TempDir()
	ns := NewNetNS(t)
	ns.Plug()
	n.Add(t, "stale", ns)
	n.Cache(t, cache, "stale", ns.Path, "10.0.0.2")
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	n.Write(t, "10.0.0.2", Owned("current"))
	NewNetNS(t).Plug("10.0.0.2")
	run := func() Report {
		return RunReport(t, n.Collector("list", NewRuntime(t, Sandbox{Pod: "stale", Ready: true}).Flag(), "--cni-cache-dir", cache))
	}
	Equal(t, "with the other's file", run().Of("10.0.0.2"), "held")
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	Equal(t, "with no file", run().Of("10.0.0.2"), "")
}

func TestReadyPodWithNothingButItsAddress(t *testing.T) {
	n, configs := NewNetwork(t, subnet).Using(HostLocal), t.TempDir()
	WriteFile(t, configs+"/10-net.conf", n.Config())
	_, pod := running(t, n, "pod")
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	elsewhere := Sandbox{Pod: "of-another-ipam", Ready: true, Addrs: []string{"10.7.0.2"}}
	report := RunReport(t, n.Collector(NewRuntime(t, pod, elsewhere).Flag(), "--cni-conf-dir", configs))
	verdicts(t, report, map[string]string{"10.0.0.2": "missing/restored", "10.7.0.2": ""})
	Equal(t, "file", n.Files(t)["10.0.0.2"], Owned("pod"))
}

// ptp and macvlan free the address first, and then remove the link.
func TestDelInProgressIsNotUndone(t *testing.T) {
	n, cache := NewNetwork(t, subnet), t.TempDir()
	ns, pod := running(t, n, "ours")
	n.Cache(t, cache, "ours", ns.Path, "10.0.0.2")
	n.Del(t, "ours")
	Equal(t, "our DEL", RunReport(t, n.Collector(NewRuntime(t, pod).Flag(), "--cni-cache-dir", cache)).Of("10.0.0.2"), "")

	// This DEL comes between the survey and the restore.
	running(t, n, "late")
	Must(t, os.RemoveAll(n.Dir()))
	report := runWithPause(t, n.Collector(), 1, func() { n.Del(t, "late") })
	Equal(t, "a DEL during the run", report.Of("10.0.0.3"), "missing/changed")
	Equal(t, "reserved", n.Reserved(t), "")
}

func TestRestoreMakesNoDataDirOnAGuess(t *testing.T) {
	UseDefaultPaths(t)
	ns := NewNetNS(t)
	ns.Plug("10.0.0.2")
	CacheEntry{Network: "net", ID: ID("a"), NetNS: ns.Path, Addrs: []string{"10.0.0.2"}, Config: `{"name":"net","type":"some-agent","ipam":{"type":"host-local"}}`}.Write(t, "/var/lib/cni")
	Contains(t, Run(t, exec.Command(Collector.Path())).String(), "exit 0", "nothing to do")
	_, err := os.Stat("/var/lib/cni/networks")
	Equal(t, "no directory", os.IsNotExist(err), true)
}

// flannel's config names no IPAM, and a slow shim makes a running pod NOTREADY.
func TestRestoreOnFlannelWithASlowShim(t *testing.T) {
	n, cache := Network{Binary: HostLocal, Name: "cbr0", Version: "1.0.0", DataDir: "/var/lib/cni/networks", IPAM: subnet}, t.TempDir()
	t.Cleanup(func() { Must(t, os.RemoveAll(n.DataDir)) })
	ns, s := running(t, n, "a")
	s.Ready, s.Running = false, true
	n.WithTop(`"type":"flannel"`).With(`"type":""`).Cache(t, cache, "a", ns.Path, "10.0.0.2")
	Must(t, os.RemoveAll(n.DataDir))
	verdicts(t, RunReport(t, n.Collector(NewRuntime(t, s).Flag(), "--cni-cache-dir", cache)), map[string]string{"10.0.0.2": "missing/restored"})
}

// A gVisor pod shows its address on no interface, so only its file says which link it is on.
func TestPodOnAnotherLinkKeepsNoLeakAlive(t *testing.T) {
	red := NewNetwork(t, subnet).WithTop(`"type":"bridge","bridge":"red0"`)
	blue := red.WithTop(`"type":"bridge","bridge":"blue0"`)
	blue.Name = "blue"
	leak(t, red, "dead")
	hidden := Sandbox{Pod: "gvisor", Ready: true, Addrs: []string{blue.Add(t, "gvisor", NewNetNS(t))}}
	Equal(t, "the leak", red.Reserved(t), hidden.Addrs[0])

	RunReport(t, red.Collector(NewRuntime(t, hidden).Flag(), now))
	Equal(t, "reserved on red", red.Reserved(t), "")
	Equal(t, "reserved on blue", blue.Reserved(t), hidden.Addrs[0])
}
