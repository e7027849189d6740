package main_test

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// These tests imitate the files that each system writes, in the testbed's own /var/lib and /run.

const (
	flannelList  = `{"name":"cbr0","cniVersion":"1.0.0","plugins":[{"type":"flannel","delegate":{"isDefaultGateway":true}},{"type":"portmap"}]}`
	flannelSaved = `{"cniVersion":"1.0.0","name":"cbr0","type":"bridge","ipam":{"ranges":[[{"subnet":"10.42.1.0/24"}]],"type":"host-local"}}`
)

// stockNode has one reservation of host-local's, and returns ipam-gc with no flag but
// for the directory of the configs.
func stockNode(t *testing.T, dataDir, network, addr, config string) func(...string) Outcome {
	UseDefaultPaths(t)
	n, configs := Network{Name: network, DataDir: dataDir}, t.TempDir()
	n.Write(t, addr, Owned("pod"))
	n.Write(t, "lock", "")
	if config != "" {
		WriteFile(t, configs+"/10-net.conflist", config)
	}
	return func(args ...string) Outcome {
		return Run(t, exec.Command(Collector.Path(), append(args, "--cni-conf-dir", configs)...))
	}
}

const defaultDir = "/var/lib/cni/networks"

func TestRangesOfFlannel(t *testing.T) {
	gc := stockNode(t, defaultDir, "cbr0", "10.42.1.2", flannelList)
	WriteFile(t, "/var/lib/cni/flannel/"+ID("pod"), flannelSaved)
	Contains(t, gc("status").Stdout, "ranges from /var/lib/cni/flannel", "10.42.1.1-10.42.1.254  253")
	WriteFile(t, "/run/flannel/subnet.env", "FLANNEL_NETWORK=10.42.0.0/16\nFLANNEL_IPV6_SUBNET=fd42::1/64\nFLANNEL_SUBNET=10.42.1.1/25\n")
	Contains(t, gc("status").Stdout, "ranges from /run/flannel/subnet.env", "10.42.1.1-10.42.1.126", "fd42::1-")
}

func TestRangesOfCalico(t *testing.T) {
	gc := stockNode(t, defaultDir, "k8s-pod-network", "10.244.3.7",
		`{"name":"k8s-pod-network","plugins":[{"type":"calico","ipam":{"type":"host-local","ranges":[[{"subnet":"usePodCidr"}]]}}]}`)
	for _, cidr := range []string{"10.244.3.0/24", "192.168.0.0/26"} {
		_, dst, _ := net.ParseCIDR(cidr)
		route := &netlink.Route{Dst: dst, Type: unix.RTN_BLACKHOLE}
		Must(t, netlink.RouteAdd(route))
		t.Cleanup(func() { Must(t, netlink.RouteDel(route)) })
	}
	Contains(t, gc("status").Stdout, "10.244.3.1-10.244.3.254  253")
}

func TestK3sNeedsNoFlag(t *testing.T) {
	stockNode(t, defaultDir, "cbr0", "10.42.1.2", "")
	WriteFile(t, "/var/lib/rancher/k3s/agent/etc/cni/net.d/10-flannel.conflist", flannelList)
	WriteFile(t, "/run/flannel/subnet.env", "FLANNEL_SUBNET=10.42.1.1/24\n")
	WriteFile(t, "/var/lib/rancher/k3s/data/cni/flannel", "")
	NewFaultyRuntime(t, "/run/k3s/containerd/containerd.sock", nil)
	gc := func(args ...string) string { return Run(t, exec.Command(Collector.Path(), args...)).String() }
	Contains(t, gc("status"), "10.42.1.1-10.42.1.254", "1 leaked")
	Contains(t, gc("plugin", "status"), "/var/lib/rancher/k3s/data/cni/host-local", "ln -s "+Plugin.Path()+" /var/lib/rancher/k3s/data/cni/ipam-local")
}

func TestDataDirsThatAreHardToFind(t *testing.T) {
	const found = "1 reservation in 1 network"
	ipam := func(dir string) string {
		return `"ipam":{"type":"host-local","subnet":"10.0.0.0/24","dataDir":"` + dir + `"}`
	}
	for name, plugin := range map[string]func(dir string) string{
		"under delegate": func(dir string) string { return `{"type":"meta","delegate":{"type":"bridge",` + ipam(dir) + `}}` },
		"under delegates": func(dir string) string {
			return `{"type":"multus","delegates":[{"name":"net","plugins":[{"type":"ptp",` + ipam(dir) + `}]}]}`
		},
		"in other letters": func(dir string) string {
			return `{"type":"bridge",` + strings.NewReplacer("ipam", "IPAM", "dataDir", "datadir").Replace(ipam("DIR")) + `}`
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			Contains(t, stockNode(t, dir, "net", "10.0.0.2", `{"name":"net","plugins":[`+strings.Replace(plugin(dir), "DIR", dir, 1)+`]}`)().Stdout, found)
		})
	}
	t.Run("in a cache entry", func(t *testing.T) {
		dir := t.TempDir()
		gc := stockNode(t, dir, "net", "10.0.0.2", "")
		CacheEntry{Network: "net", ID: ID("pod"), Config: `{"name":"net","type":"bridge",` + ipam(dir) + `}`}.Write(t, "/var/lib/cni/cache")
		Contains(t, gc().Stdout, found)
	})
	t.Run("Nomad's", func(t *testing.T) { Contains(t, stockNode(t, "/run/cni", "nomad", "172.26.64.2", "")().Stdout, found) })
}

func TestAntrea(t *testing.T) {
	const config, store = `{"name":"antrea","plugins":[{"type":"antrea","ipam":{"type":"host-local"}}]}`, "/run/antrea/cni/networks"
	gc := stockNode(t, store, "antrea", "10.10.0.2", config)
	ns := NewNetNS(t)
	ns.Plug("10.10.0.3")
	CacheEntry{Network: "antrea", ID: ID("live"), Namespace: "default", Pod: "live", NetNS: ns.Path, Config: config, Addrs: []string{"10.10.0.3"}}.Write(t, "/var/lib/cni")
	runtime := NewRuntime(t, Sandbox{Pod: "live", Ready: true, Addrs: []string{"10.10.0.3"}}).Flag()
	Contains(t, gc(runtime).Stdout, "released 1, restored 1")
	Equal(t, "reserved", Network{Name: "antrea", DataDir: store}.Reserved(t), "10.10.0.3")

	Must(t, os.RemoveAll("/run/antrea"))
	Contains(t, gc(runtime).Stdout, "nothing to do")
	for _, dir := range []string{defaultDir, store} {
		_, err := os.Stat(dir)
		Equal(t, dir+" is absent", errors.Is(err, os.ErrNotExist), true)
	}
}

func TestSavedConfigsThatNeedTheBinary(t *testing.T) {
	gc := stockNode(t, defaultDir, "cbr0", "10.42.1.2", flannelList)
	byType := strings.Replace(flannelSaved, "host-local", "ipam-local", 1)
	WriteFile(t, "/var/lib/cni/flannel/"+ID("long-gone"), byType)
	Equal(t, "status", gc("plugin", "dependents").Status, 0)
	Contains(t, gc("plugin", "dependents", NewRuntime(t, Sandbox{Pod: "long-gone"}).Flag()).String(), "exit 1", "long-gone could not stop")

	CacheEntry{Network: "cbr0", ID: ID("pod"), Namespace: "shop", Pod: "web-1", Config: flannelList}.Write(t, "/var/lib/cni")
	WriteFile(t, "/var/lib/cni/flannel/"+ID("pod"), byType)
	Contains(t, gc("plugin", "dependents").String(), "exit 1", "pod shop/web-1 could not stop", "/var/lib/cni/flannel/"+ID("pod"))
	Must(t, os.RemoveAll("/var/lib/cni/flannel"))
	CacheEntry{Network: "cbr0", ID: ID("pod"), IfName: "net1", Config: byType}.Write(t, "/var/lib/cni/multus")
	Contains(t, gc("plugin", "dependents").String(), "exit 1", "pod shop/web-1 could not stop", "/multus/results/")
}

func TestOtherRuntimesHealthyContainersAreQuiet(t *testing.T) {
	n, ns := NewNetwork(t, subnet), NewNetNS(t)
	add := n.Call(Add, "podman", ns)
	add.Args = "IgnoreUnknown=1;K8S_POD_NAME=happy_turing"
	ns.Plug(add.Must(t).Addrs)
	runtime := NewRuntime(t).Flag()
	Equal(t, "a run", Run(t, n.Collector(runtime)).Stdout, "1 reservation in 1 network: 1 held; nothing to do\n")
	Contains(t, Run(t, n.Collector("list", runtime)).Stdout, "  happy_turing  ")
}

func TestNetworkThatIsGoneDropsOutOfStatus(t *testing.T) {
	n, configs := NewNetwork(t, subnet+`,"cooldown":0`), t.TempDir()
	status := func() string { return Run(t, n.Collector("status", "--no-runtime", "--cni-conf-dir", configs)).Stdout }
	n.Add(t, "a", nil)
	Contains(t, status(), "network net")
	n.Del(t, "a")
	Contains(t, status(), "no networks found")
	WriteFile(t, configs+"/10-net.conf", n.Config())
	Contains(t, status(), "network net")
}

// podman 3 passes the container's name as its namespace too, which would make the host look like a node whose runtime is down.
func TestTimerFreesTheLeaksOfPodman3(t *testing.T) {
	UseDefaultPaths(t)
	n, ns := NewNetwork(t, subnet), NewNetNS(t)
	add := n.Call(Add, "job", ns)
	add.Args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=job;K8S_POD_NAME=job;K8S_POD_INFRA_CONTAINER_ID=" + ID("job")
	add.Must(t)
	CacheEntry{Network: n.Name, ID: ID("job"), Namespace: "job", Pod: "job", NetNS: ns.Path, Config: n.Config()}.Write(t, "/var/lib/cni")
	ns.Destroy()
	verdicts(t, RunReport(t, n.Collector(now)), map[string]string{"10.0.0.2": "leaked/released"})
}
