package main_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	. "github.com/ipamlocal/ipam-local/internal/testbed"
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
	Equal(t, report.String(), fmt.Sprint(report.Status, len(report.Findings), n.Reservations(t)), fmt.Sprint(0, 1, map[string]string{"10.0.0.2": Owned("a")}))
	networks, _ := filepath.Glob(n.DataDir + "/[a-z]*")
	Equal(t, "networks", len(networks), 1)
}

func TestConflictsAreReportedAndLeftAlone(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, first := running(t, n, "first")
	running(t, n, "orphan")
	// An admin clears the directory, and two new pods get the same addresses.
	Must(t, os.RemoveAll(n.Dir()))
	_, second := running(t, n, "second")
	_, third := running(t, n, "third")
	// Networks may overlap, and that is no conflict.
	overlapping := n.With(subnet + `,"rangeStart":"10.0.0.4"`)
	overlapping.Name = "overlapping"
	_, fourth := running(t, n, "fourth")
	_, fifth := running(t, overlapping, "fifth")

	before := n.Files(t)
	report := RunReport(t, n.Collector(NewRuntime(t, first, second, third, fourth, fifth).Flag(), now))
	verdicts(t, report, map[string]string{"10.0.0.2": "live conflict", "10.0.0.3": "live conflict", "10.0.0.4": "live live"})
	Contains(t, report.Stdout, "default/first", "reserved for another owner", "on interfaces in both")
	Equal(t, "files", fmt.Sprint(n.Files(t)), fmt.Sprint(before))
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
