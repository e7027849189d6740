package main_test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// codesOf returns those of the problems, and after a slash those of the warnings.
func codesOf(t *testing.T, cmd *exec.Cmd) (string, Outcome) {
	t.Helper()
	cmd.Args = append(cmd.Args, "-o", "json")
	var doc struct{ Problems, Warnings []struct{ Code string } }
	out := Run(t, cmd)
	Must(t, json.Unmarshal([]byte(out.Stdout), &doc))
	Equal(t, "the status of "+out.String(), out.Status, min(len(doc.Problems), 1))
	return strings.NewReplacer("{", "", "}", "", "[", "", "]", "").Replace(fmt.Sprint(doc.Problems, "/", doc.Warnings)), out
}

func list(name string, plugins ...string) string {
	return `{"cniVersion":"1.0.0","name":"` + name + `","plugins":[` + strings.Join(plugins, ",") + `]}`
}

func onBridge(bridge, subnet string) string {
	return `{"type":"bridge","bridge":"` + bridge + `","isGateway":true,"ipam":{"type":"host-local","ranges":[[{"subnet":"` + subnet + `"}]]}}`
}

// with adds keys to the range of an onBridge.
func with(plugin, keys string) string {
	return strings.Replace(plugin, `"subnet"`, keys+`,"subnet"`, 1)
}

func manifest(kind, config string) string {
	place := map[string]string{"ConfigMap": "data: {cni-conf.json: '%s'}", "NetworkAttachmentDefinition": "spec: {config: '%s'}"}[kind]
	return "kind: " + kind + "\nmetadata: {name: it}\n" + fmt.Sprintf(place, config)
}

type files = map[string]string

func configDir(t *testing.T, all files) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range all {
		WriteFile(t, filepath.Join(dir, name), text)
	}
	return dir
}

const (
	portmap    = `{"type":"portmap","capabilities":{"portMappings":true}}`
	kubeRouter = `{"cniVersion":"0.3.0","name":"mynet","plugins":[{"name":"kubernetes","type":"bridge","bridge":"kube-bridge","isDefaultGateway":true,"ipam":{"type":"host-local"}}]}`
	macvlan    = `{"cniVersion":"0.3.1","type":"macvlan","master":"lan0","ipam":{"type":"host-local","subnet":"192.168.7.0/24","rangeStart":"192.168.7.%d"}}`
)

// healthyShapes are of our own writing, in the shapes that each system uses.
var healthyShapes = map[string]files{
	"flannel, and CRI-O's sample behind it":        {"10-flannel.conflist": flannelList, "100-crio-bridge.conflist": list("crio", onBridge("cni0", "10.85.0.0/16"))},
	"flannel, and a file of the admin's behind it": {"10-flannel.conflist": flannelList, "10-mynet.conflist": list("mynet", onBridge("cni0", "10.22.0.0/16"))},
	"k3s":                  {"10-flannel.conflist": list("cbr0", `{"type":"flannel","delegate":{"hairpinMode":true,"forceAddress":true,"isDefaultGateway":true}}`, portmap)},
	"Calico":               {"10-calico.conflist": list("k8s-pod-network", `{"type":"calico","mtu":1450,"ipam":{"type":"host-local","subnet":"usePodCidr"}}`, portmap)},
	"Canal":                {"10-canal.conflist": list("k8s-pod-network", `{"type":"calico","ipam":{"type":"host-local","ranges":[[{"subnet":"usePodCidr"}]]}}`)},
	"Multus":               {"00-multus.conf": `{"cniVersion":"1.0.0","name":"multus-cni-network","type":"multus","delegates":[` + flannelList + `]}`, "10-flannel.conflist": flannelList},
	"kube-router":          {"10-kuberouter.conflist": strings.Replace(kubeRouter, `"host-local"`, `"host-local","subnet":"10.42.1.0/24"`, 1)},
	"kind":                 {"10-kindnet.conflist": list("kindnet", `{"type":"ptp","ipam":{"type":"host-local","dataDir":"/run/cni-ipam-state","ranges":[[{"subnet":"10.42.1.0/24"}]]}}`, portmap)},
	"podman":               {"87-podman.conflist": list("podman", onBridge("cni-podman0", "10.88.0.0/16"), portmap), "web.conflist": list("web", onBridge("cni-podman1", "10.89.0.0/24"))},
	"nerdctl":              {"nerdctl-bridge.conflist": list("bridge", onBridge("nerdctl0", "10.4.0.0/24")), "ns/nerdctl-a.conflist": list("a", onBridge("br-a", "10.4.1.0/24"))},
	"Nomad":                {"nomad.conflist": list("nomad", `{"type":"loopback"}`, onBridge("nomad", "172.26.64.0/20"), `{"type":"firewall"}`)},
	"libcni 1.3":           {"10-net.conflist": `{"cniVersion":"1.1.0","name":"net"}`, "net/10-bridge.conf": onBridge("cni0", "10.42.1.0/24")},
	"a macvlan on the LAN": {"10-lan.conf": strings.Replace(fmt.Sprintf(macvlan, 100), "{", `{"name":"lan",`, 1)},
}

func checkNode(t *testing.T, all files, args ...string) *exec.Cmd {
	t.Helper()
	plugins := t.TempDir()
	for _, real := range []Binary{HostLocal, Bridge, PTP, Macvlan, Loopback} {
		Must(t, os.Symlink(real.Path(), filepath.Join(plugins, string(real))))
	}
	for _, stub := range []string{"flannel", "calico", "multus", "portmap", "firewall"} {
		Must(t, os.Symlink(Floor.Path(), filepath.Join(plugins, stub)))
	}
	return exec.Command(Collector.Path(), append([]string{"check", "--cni-conf-dir", configDir(t, all), "--cni-bin-dir", plugins}, args...)...)
}

func TestHealthyShapes(t *testing.T) {
	UseDefaultPaths(t)
	WriteFile(t, "/run/flannel/subnet.env", "FLANNEL_SUBNET=10.42.1.1/24\n")
	lan := HostInterface(t, "lan0", "192.168.7.2/24")
	_, cluster, _ := net.ParseCIDR("10.42.0.0/16")
	Must(t, netlink.RouteAdd(&netlink.Route{LinkIndex: lan.Attrs().Index, Dst: cluster, Gw: net.IPv4(192, 168, 7, 3)}))
	for name, all := range healthyShapes {
		for _, cmd := range []*exec.Cmd{checkNode(t, all, NewRuntime(t).Flag()), exec.Command(Collector.Path(), "check", configDir(t, all))} {
			_, out := codesOf(t, cmd)
			Equal(t, name+": "+out.String(), out.Status, 0)
		}
	}
}

func TestWhatFilesAloneShow(t *testing.T) {
	for want, all := range map[string]files{
		"bridge-shared/":                       {"a.conflist": list("a", onBridge("cni0", "10.1.0.0/24")), "b.conflist": list("b", onBridge("cni0", "10.2.0.0/24"))},
		"shadowed/":                            {"10-containerd-net.conflist": list("containerd-net", onBridge("cni0", "10.88.0.0/16")), "10-flannel.conflist": flannelList},
		"/shadowed":                            {"10-calico.conflist": healthyShapes["Calico"]["10-calico.conflist"], "10-flannel.conflist": flannelList},
		"not-loaded/":                          {"10-net.conf": list("a", onBridge("cni0", "10.1.0.0/24"))},
		"no-range/":                            {"10-kuberouter.conflist": kubeRouter},
		"/":                                    {"kube-router.yaml": manifest("ConfigMap", kubeRouter)},
		"/overlap":                             {"a.conflist": list("a", strings.Replace(onBridge("a", "10.1.0.0/24"), "true", "false", 1)), "b.conflist": list("b", onBridge("b", "10.1.0.0/24"))},
		"overlap/":                             {"a.conflist": list("a", onBridge("a", "fd00::/64")), "b.conflist": list("b", onBridge("b", "fd00::/48"))},
		"subnet-clash/":                        {"a.conflist": list("a", with(onBridge("a", "10.1.0.0/24"), `"rangeEnd":"10.1.0.99"`)), "b.conflist": list("b", with(onBridge("b", "10.1.0.0/24"), `"rangeStart":"10.1.0.100"`))},
		"invalid-config/":                      {"a.conflist": list("a", onBridge("a-very-long-bridge-name", "10.1.0.0/24"))},
		"stray-gateway/":                       {"a.conflist": list("a", `{"type":"bridge","ipam":{"type":"host-local","subnet":"10.1.0.0/24","routes":[{"dst":"0.0.0.0/0","gw":"10.9.0.1"}]}}`)},
		"defaults-file/":                       {"defaults.json": `{"cooldwon": 1}`},
		"/range-edge same-range-on-every-node": {"nad.yaml": manifest("NetworkAttachmentDefinition", fmt.Sprintf(macvlan, 0))},
	} {
		dir := configDir(t, all)
		got, out := codesOf(t, exec.Command(Collector.Path(), "check", dir))
		Equal(t, out.String(), got, want)
		every := strings.Join(strings.Fields(strings.ReplaceAll(want, "/", " ")), ",")
		Equal(t, "--strict", Run(t, exec.Command(Collector.Path(), "check", dir, "--strict")).Status, min(len(every), 1))
		Equal(t, "--ignore", Run(t, exec.Command(Collector.Path(), "check", dir, "--strict", "--ignore", every)).Status, 0)
	}
	misspelt := configDir(t, files{"defaults.json": "{\n\"networks\": {\"a\": {\n\"stiky\": \"1h\"}}}"})
	Contains(t, Run(t, exec.Command(Collector.Path(), "check", misspelt)).Stdout, "networks.a.stiky: line 3", `did you mean "sticky"?`)
	Contains(t, Run(t, exec.Command(Collector.Path(), "check", "--ignore=ful")).String(), "exit 2", `"ful" is no code`)
}

func TestWhatTheHostsLinksShow(t *testing.T) {
	UseDefaultPaths(t)
	HostInterface(t, "lan0", "192.168.7.2/24", "fd07::2/64")
	HostInterface(t, "old0", "10.1.0.1/24", "fd01::1/64")
	one := func(plugin string) files { return files{"10-net.conflist": list("net", plugin)} }
	for _, c := range []struct {
		want string
		files
	}{
		{"bridge-address/", one(onBridge("old0", "10.1.0.0/22"))}, {"bridge-address/", one(onBridge("old0", "fd01::/56"))},
		{"/", one(onBridge("old0", "10.1.0.0/24"))}, {"/", one(onBridge("old0", "fd02::/64"))},
		{"/", one(strings.Replace(onBridge("old0", "10.1.0.0/22"), "{", `{"forceAddress":true,`, 1))},
		{"subnet-clash/", one(onBridge("new0", "192.168.7.0/24"))}, {"subnet-clash/", one(onBridge("new0", "192.168.0.0/16"))},
		{"subnet-clash/", one(onBridge("new0", "fd07::/80"))},
		{"subnet-clash/", one(`{"type":"ptp","ipam":{"type":"host-local","subnet":"192.168.7.128/25"}}`)},
		{"no-link/", one(strings.Replace(fmt.Sprintf(macvlan, 9), "lan0", "eth9", 1))},
		{"no-file/", files{"10-flannel.conflist": flannelList}}, {"no-range/", files{"10-kuberouter.conflist": kubeRouter}},
	} {
		got, out := codesOf(t, checkNode(t, c.files, "--no-runtime"))
		Equal(t, out.String(), got, c.want)
	}
	WriteFile(t, "/run/flannel/subnet.env", "FLANNEL_SUBNET=10.42.1.1/24\n")
	HostInterface(t, "cni0", "10.42.0.1/24")
	again := checkNode(t, files{"10-flannel.conflist": flannelList}, "--no-runtime")
	mending := exec.Command(again.Path, slices.Concat([]string{"mend", "bridge-address"}, again.Args[2:])...)
	Contains(t, Run(t, mending).String(), "exit 0", "ran: ip addr del 10.42.0.1/24 dev cni0 && ip addr replace 10.42.1.1/24 dev cni0")
	Equal(t, "after that", Run(t, again).Status, 0)
}

func TestRangeWithTheAddressOfARouterOrOfTheHost(t *testing.T) {
	UseDefaultPaths(t)
	lan := HostInterface(t, "lan0", "192.168.7.20/24")
	Must(t, netlink.RouteAdd(&netlink.Route{LinkIndex: lan.Attrs().Index, Gw: net.IPv4(192, 168, 7, 10)}))
	for start, want := range map[int]string{10: "address-taken/address-taken", 11: "/address-taken", 21: "/"} {
		got, out := codesOf(t, checkNode(t, files{"a.conflist": list("a", fmt.Sprintf(macvlan, start))}, "--no-runtime"))
		Equal(t, out.String(), got, want)
	}
}

func TestRequestOnlyAddressThatAnotherNetworkGives(t *testing.T) {
	first := `{"type":"ptp","ipam":{"type":"ipam-local","subnet":"10.1.0.0/24","rangeEnd":"10.1.0.100","requestOnly":["10.1.0.101"]}}`
	second := `{"type":"ptp","ipam":{"type":"host-local","subnet":"10.1.0.0/24","rangeStart":"10.1.0.101"}}`
	dir := configDir(t, files{"a.conflist": list("a", first), "b.conflist": list("b", second)})
	got, out := codesOf(t, exec.Command(Collector.Path(), "check", dir))
	Equal(t, out.String(), got, "overlap/")
}

// mend runs it with the arguments of a check, and returns what that check finds afterwards.
func mend(t *testing.T, code string, check *exec.Cmd) string {
	t.Helper()
	Run(t, exec.Command(check.Path, slices.Concat([]string{"mend", code}, check.Args[2:])...))
	got, _ := codesOf(t, check)
	return got
}

func TestRemediesDoNoHarm(t *testing.T) {
	UseDefaultPaths(t)
	lan := HostInterface(t, "br0", "192.168.7.2/24")
	_, office, _ := net.ParseCIDR("172.16.0.0/12")
	Must(t, netlink.RouteAdd(&netlink.Route{LinkIndex: lan.Attrs().Index, Dst: office, Gw: net.IPv4(192, 168, 7, 9)}))
	check := func(all files) *exec.Cmd { return checkNode(t, all, "--no-runtime") }

	Equal(t, "the machine's own bridge", mend(t, "bridge-address", check(files{"a.conflist": list("a", onBridge("br0", "10.88.0.0/24"))})), "bridge-address/")
	Equal(t, "an interface that is no bridge", mend(t, "bridge-address", check(files{"a.conflist": list("a", onBridge("lo", "10.88.0.0/24"))})), "add-fails/")
	Contains(t, Run(t, exec.Command("cat", "/proc/net/fib_trie")).Stdout, "127.0.0.1")
	good := list("a", onBridge("a", "10.1.0.0/24"))
	beside := check(files{"a.conf": list("b", onBridge("b", "10.2.0.0/24")), "a.conflist": good})
	Equal(t, "a list named .conf", mend(t, "not-loaded", beside), "/")
	Equal(t, "the file beside it", read(t, beside.Args[3]+"/a.conflist"), good)
	Equal(t, "a subnet that another config has", mend(t, "subnet-clash", check(files{
		"a.conflist": list("a", onBridge("a", "192.168.7.0/24")), "b.conflist": list("b", onBridge("b", "10.201.0.0/24")),
	})), "/")
	alike := files{}
	for i, name := range []string{"production-net-a", "production-net-b", "production-net-c"} {
		alike[name+".conflist"] = list(name, onBridge("cni0", fmt.Sprintf("10.%d.0.0/24", i)))
	}
	Equal(t, "names that start alike", mend(t, "bridge-shared", check(alike)), "/")
}

func TestRangeIsNotFullOnceItsConfigIsLarger(t *testing.T) {
	UseDefaultPaths(t)
	n := NewNetwork(t, `"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.3"`)
	running(t, n, "first")
	running(t, n, "second")
	for end, want := range map[string]string{"10.0.0.3": "full/", "10.0.0.9": "/"} {
		config := fmt.Sprintf(`{"type":"ptp","ipam":{"type":"host-local","dataDir":%q,"subnet":"10.0.0.0/24","rangeEnd":%q}}`, n.DataDir, end)
		got, out := codesOf(t, checkNode(t, files{"a.conflist": list(n.Name, config)}, "--no-runtime", "--ignore=no-collector,cooldown,cut-off"))
		Equal(t, out.String(), got, want)
	}
}

// An agent leaves its mark only on a network that has had a pod.
func TestAgentThatHasYetToCollectIsNoProblem(t *testing.T) {
	UseDefaultPaths(t)
	n := NewNetwork(t, subnet)
	running(t, n, "first")
	config := fmt.Sprintf(`{"type":"ptp","ipam":{"type":"host-local","dataDir":%q,%s}}`, n.DataDir, subnet)
	for mode, want := range map[string]string{"collect": "/", "observe": "/no-collector"} {
		cmd := checkNode(t, files{"a.conflist": list(n.Name, config)}, "--no-runtime")
		cmd.Env = append(cmd.Environ(), "IPAM_GC_NODE=n1", "IPAM_GC_MODE="+mode)
		got, out := codesOf(t, cmd)
		Equal(t, out.String(), got, want)
	}
}

func TestDataDirThatIsAFile(t *testing.T) {
	UseDefaultPaths(t)
	file := configDir(t, files{"file": ""}) + "/file"
	config := `{"type":"ptp","ipam":{"type":"host-local","dataDir":"` + file + `","subnet":"10.0.0.0/24"}}`
	got, out := codesOf(t, checkNode(t, files{"a.conflist": list("a", config)}, "--no-runtime"))
	Equal(t, out.String(), got, "data-dir/")
}

func TestFullIsAProblemOnlyIfPodsAreRefused(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/30"`)
	_, pod := running(t, n, "pinned")
	runtime := NewRuntime(t, pod).Flag()
	Run(t, n.Collector(runtime))
	got, out := codesOf(t, n.Collector("check", runtime))
	Equal(t, out.String(), got, "/")
	n.Call(Add, "another", nil).Run(t)
	got, out = codesOf(t, n.Collector("check", runtime))
	Equal(t, out.String(), got, "full/")
}

func TestCheckNamesBothHoldersOfAConflict(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, first := running(t, n, "first")
	NewNetNS(t).Plug(first.Addrs...)
	runtime := NewRuntime(t, first, Sandbox{Pod: "second", Ready: true, Addrs: first.Addrs}).Flag()
	Contains(t, Run(t, n.Collector("check", runtime)).String(), "exit 1", first.Addrs[0]+" of network net has two holders", "default/first", "default/second", "[conflict]")
}

func TestCheckSaysWhenADDCannotAsk(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, err := Denying(n.Call(Add, "a", nil).Command(), syscall.SYS_SOCKET, syscall.EPERM)
	Must(t, err)
	Contains(t, Run(t, n.Collector("check", "--no-runtime")).Stdout, "warning: ADD on network net cannot ask the kernel", "can go to a second pod")
}

func TestRunbookHasEveryCode(t *testing.T) {
	_, all, _ := strings.Cut(Run(t, exec.Command(Collector.Path(), "check", "--ignore=x")).Stderr, "they are: ")
	all, _, _ = strings.Cut(all, "\n")
	Equal(t, "there are codes", strings.Count(all, ",") > 20, true)
	for code := range strings.SplitSeq(all, ", ") {
		Contains(t, read(t, Root()+"/docs/runbook.md"), "| `"+code+"` |")
	}
}

func TestEngineWithNoCRIUsesEveryFile(t *testing.T) {
	UseDefaultPaths(t)
	all := files{}
	for i, name := range []string{"a", "b"} {
		WriteFile(t, "/run/flannel/"+name+".env", fmt.Sprintf("FLANNEL_SUBNET=10.4%d.1.1/24\n", i))
		all[name+".conflist"] = list(name, `{"type":"flannel","subnetFile":"/run/flannel/`+name+`.env"}`)
	}
	wantCodes(t, checkNode(t, all, "--no-runtime"), "bridge-shared/", "cni0")
}

func TestDataDirThatIsADanglingLink(t *testing.T) {
	UseDefaultPaths(t)
	dir := t.TempDir()
	Must(t, os.Symlink("/var/lib/unmounted", dir+"/cni"))
	for _, dataDir := range []string{dir + "/cni", dir + "/cni/networks"} {
		config := strings.Replace(list("net", onBridge("cni0", "10.1.0.0/24")), `"ranges"`, `"dataDir":"`+dataDir+`","ranges"`, 1)
		Equal(t, "the real ADD fails", realADD(t, config) != nil, true)
		wantCodes(t, checkNode(t, files{"net.conflist": config}, "--no-runtime"), "data-dir/", "is a link to /var/lib/unmounted")
	}
}

func TestOpenShiftsAdditionalNetworks(t *testing.T) {
	const network = `apiVersion: operator.openshift.io/v1
kind: Network
metadata: {name: cluster}
spec:
  additionalNetworks:
  - {name: simple, type: SimpleMacvlan}
  - name: storage
    type: Raw
    rawCNIConfig: '{"cniVersion":"0.3.1","type":"bridge","ipam":{"type":"host-local","subnet":"%s"}}'
`
	check := func(subnet string) *exec.Cmd {
		return exec.Command(Collector.Path(), "check", configDir(t, files{"network.yaml": fmt.Sprintf(network, subnet)}))
	}
	Contains(t, Run(t, check("10.1.0.0/24")).String(), "exit 0", "Network cluster: spec.additionalNetworks[1].rawCNIConfig")
	Contains(t, Run(t, check("10.1.0.1/24")).String(), "exit 1", "rawCNIConfig: ipam.subnet: Network has host bits set")
}
