package main_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/containernetworking/cni/libcni"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestTeardownOrphans(t *testing.T) {
	n, cache := NewNetwork(t, subnet).WithTop(`"type":"bridge","bridge":"cni0"`), t.TempDir()
	list, err := libcni.NetworkConfFromBytes([]byte(`{"cniVersion":"1.1.0","name":"net","plugins":[` + n.Config() + `]}`))
	Must(t, err)
	start := func(pod string, madeByCRI bool) *NetNS {
		ns := NewNetNS(t)
		call := &libcni.RuntimeConf{ContainerID: ID(pod), NetNS: ns.Path, IfName: "eth0"}
		if madeByCRI {
			call.Args = [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", "default"}, {"K8S_POD_NAME", pod}}
		}
		_, err := libcni.NewCNIConfigWithCacheDir([]string{BinDir()}, cache, nil).AddNetworkList(t.Context(), list, call)
		Must(t, err)
		return ns
	}
	orphan := start("orphan", true)
	start("with-a-process", true).Start()
	start("listed", true)
	start("podman", false)
	noPath := start("no-path", true)
	holder, err := os.Open(noPath.Path)
	Must(t, err)
	defer holder.Close()
	noPath.Unpin()
	start("shares-its-address", true)
	NewNetNS(t).Plug("10.0.0.7")

	runtime := NewRuntime(t, Sandbox{Pod: "listed"})
	run := func(args ...string) Report {
		return RunReport(t, n.Collector(append(args, runtime.Flag(), now, "--cni-cache-dir", cache)...))
	}
	want := map[string]string{"10.0.0.2": "held", "10.0.0.3": "held", "10.0.0.4": "held", "10.0.0.5": "held", "10.0.0.6": "held", "10.0.0.7": "held conflict"}
	report := run()
	verdicts(t, report, want)
	Contains(t, report.Findings[0].Reason, "--teardown-orphans removes it")
	Contains(t, report.Findings[4].Reason, "ipam-gc release --teardown 10.0.0.6")
	Equal(t, "orphan", report.Findings[0].Orphan, true)

	report = run("--teardown-orphans")
	verdicts(t, report, want)
	Contains(t, report.Findings[0].Reason, "--orphan-grace")

	want["10.0.0.2"] = "held/failed"
	report = run("--teardown-orphans", "--orphan-grace=0s", "--cni-bin-dir", t.TempDir())
	verdicts(t, report, want)
	Contains(t, report.String(), "exit 1", "--cni-bin-dir")

	want["10.0.0.2"] = "held/would-tear-down"
	verdicts(t, run("--teardown-orphans", "--orphan-grace=0s", "--dry-run"), want)
	Equal(t, "its address", orphan.Addrs()[0], "10.0.0.2")

	want["10.0.0.2"] = "held/torn-down"
	verdicts(t, run("--teardown-orphans", "--orphan-grace=0s", "--cni-bin-dir", BinDir()), want)
	Equal(t, "reserved", n.Reserved(t), "10.0.0.3 10.0.0.4 10.0.0.5 10.0.0.6 10.0.0.7")
	for _, path := range []string{orphan.Path, filepath.Join(cache, "results", "net-"+ID("orphan")+"-eth0")} {
		_, err := os.Lstat(path)
		Equal(t, path+" is gone", os.IsNotExist(err), true)
	}
}
