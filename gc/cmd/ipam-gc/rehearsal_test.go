package main_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/vishvananda/netlink"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// withPlugins checks a node that has the reference plugins.
func withPlugins(t *testing.T, config string, more ...string) *exec.Cmd {
	t.Helper()
	args := []string{"check", "--no-runtime", "--cni-conf-dir", configDir(t, files{"net.conflist": config}), "--cni-bin-dir", BinDir()}
	return exec.Command(Collector.Path(), append(args, more...)...)
}

// addUplink gives the host a default route.
func addUplink(t *testing.T) {
	t.Helper()
	lan := HostInterface(t, "lan0", "192.168.7.2/24")
	Must(t, netlink.RouteAdd(&netlink.Route{LinkIndex: lan.Attrs().Index, Gw: net.IPv4(192, 168, 7, 1)}))
}

func TestRehearsalNamesTheKey(t *testing.T) {
	UseDefaultPaths(t)
	healthy := onBridge("cni0", "10.1.0.0/24")
	for plugin, want := range map[string]string{
		strings.Replace(healthy, "{", `{"mtu":"1400",`, 1):                       "plugins[0].mtu: network net fails",
		strings.Replace(onBridge("cni0", "fd01::/64"), "{", `{"mtu":1210,`, 1):   "plugins[0].mtu: network net fails",
		strings.Replace(healthy, `"ranges"`, `"resolvConf":"/none","ranges"`, 1): "plugins[0].ipam.resolvConf: network net fails",
		onBridge("lo", "10.1.0.0/24"):                                            "not a bridge",
		`{"type":"macvlan","ipam":{"type":"host-local","subnet":"10.1.0.0/24"}}`: "no default route",
	} {
		Contains(t, Run(t, withPlugins(t, list("net", plugin))).String(), "exit 1", want, "[add-fails]")
	}
	Contains(t, Run(t, checkNode(t, files{"net.conflist": list("net", healthy, `{"type":"firewall"}`)}, "--no-runtime")).String(),
		"exit 0", "ADD and DEL work in a rehearsal with bridge, host-local", "skipped: the rehearsal of", "leaves out firewall")
}

func TestSecondPodIsRehearsed(t *testing.T) {
	UseDefaultPaths(t)
	addUplink(t)
	const fixedMAC = `{"type":"macvlan","master":"lan0","mac":"02:00:00:00:00:07","ipam":{"type":"host-local","subnet":"10.1.0.0/%d"}}`
	Contains(t, Run(t, withPlugins(t, list("net", fmt.Sprintf(fixedMAC, 24)))).String(), "exit 1", "plugins[0].mac", "a second pod")
	Contains(t, Run(t, withPlugins(t, list("net", fmt.Sprintf(fixedMAC, 30)))).String(), "exit 0", "ADD and DEL work")
}

// realADD reports the error of a pod's start on the testbed's own host.
func realADD(t *testing.T, config string) error {
	t.Helper()
	network, err := libcni.NetworkConfFromBytes([]byte(config))
	if err != nil {
		return err
	}
	cni := libcni.NewCNIConfigWithCacheDir([]string{BinDir()}, t.TempDir(), nil)
	call := &libcni.RuntimeConf{ContainerID: ID("pod"), NetNS: NewNetNS(t).Path, IfName: "eth0"}
	_, err = cni.AddNetworkList(t.Context(), network, call)
	_ = cni.DelNetworkList(t.Context(), network, call) // it fails where ADD has
	return err
}

func typeOf(value string) string {
	switch {
	case value[0] == '"':
		return "string"
	case value == "true" || value == "false":
		return "boolean"
	}
	return "other"
}

func TestCheckSeesExactlyTheADDsThatFail(t *testing.T) {
	UseDefaultPaths(t)
	addUplink(t)
	const ipam = `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24","rangeStart":"10.1.0.10","gateway":"10.1.0.1"}]],` +
		`"routes":[{"dst":"172.29.0.0/16"}]}`
	healthy := []string{
		`{"type":"bridge","bridge":"cni0","isGateway":true,"hairpinMode":true,"mtu":1400,` + ipam + `}`,
		`{"type":"ptp","ipMasq":false,"mtu":1400,` + ipam + `}`,
		`{"type":"macvlan","master":"lan0","mode":"bridge","mtu":1400,` + ipam + `}`,
	}
	anywhere := []string{`null`, `true`, `false`, `0`, `-1`, `20`, `9000`, `70000`, `""`, `"1400"`, `"x"`, `"lo"`, `"lan0"`, `[]`, `{}`}
	alike := []string{`"0.3.1"`, `"9.9.9"`, `"ptp"`, `"vepa"`, `"10.1.0.0/16"`, `"172.29.4.1/16"`, `"10.1.0.0"`, `"10.1.0.254"`, `"10.9.0.1"`}
	value := regexp.MustCompile(`:("[^"]*"|\w+)`)
	failingADD := regexp.MustCompile(`^(add-fails|syntax|not-loaded|invalid-config|no-range|no-link|no-plugin|old-plugin|bridge-address)$`)
	random, failures, tries := rand.New(rand.NewPCG(26, 0)), 0, 0
	for _, plugin := range healthy {
		config := list("net", plugin)
		for _, at := range value.FindAllStringSubmatchIndex(config, -1) {
			for round := range Scale(3) {
				// Most values of another type fail, so two in three are of the same type.
				choices := slices.Concat(anywhere, alike)
				if round%3 > 0 {
					choices = slices.DeleteFunc(choices, func(other string) bool { return typeOf(other) != typeOf(config[at[2]:at[3]]) })
				}
				changed := config[:at[2]] + choices[random.IntN(len(choices))] + config[at[3]:]
				t.Run("", func(t *testing.T) {
					RemoveBridgesAfter(t)
					t.Cleanup(func() { Must(t, os.RemoveAll("/var/lib/cni/networks")) })
					out := Run(t, withPlugins(t, changed, "-o", "json"))
					var doc struct{ Problems []struct{ Code string } }
					Must(t, json.Unmarshal([]byte(out.Stdout), &doc))
					foreseen := slices.ContainsFunc(doc.Problems, func(p struct{ Code string }) bool { return failingADD.MatchString(p.Code) })
					err := realADD(t, changed)
					if foreseen != (err != nil) {
						t.Errorf("%s\nthe real ADD gives: %v\ncheck gives: %s", changed, err, out)
					}
					tries++
					if err != nil {
						failures++
					}
				})
			}
		}
	}
	t.Logf("%d of %d ADDs failed", failures, tries)
	Equal(t, "some fail and some work", failures > 0 && failures < tries, true)
}

// traces is all that a plugin could change on the host.
func traces(t *testing.T) string {
	t.Helper()
	links, err := netlink.LinkList()
	Must(t, err)
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	Must(t, err)
	text := fmt.Sprintln(len(links), routes, read(t, "/proc/sys/net/ipv4/ip_forward"), read(t, "/proc/self/mountinfo"))
	return text + Fingerprint(t, "/var/lib") + Fingerprint(t, "/run")
}

func TestRehearsalLeavesNothingEvenIfKilled(t *testing.T) {
	UseDefaultPaths(t)
	WriteFile(t, "/proc/sys/net/ipv4/ip_forward", "0")
	before := traces(t)
	config := list("net", onBridge("cni0", "10.1.0.0/24"))
	Contains(t, Run(t, withPlugins(t, config)).String(), "ADD and DEL work in a rehearsal")
	Equal(t, "after a rehearsal", traces(t), before)

	// This bridge does its work, tries to write beside the real files, and then hangs.
	plugins := t.TempDir()
	WriteFile(t, plugins+"/bridge", "#!/bin/sh\n"+BinDir()+"/bridge\n[ $CNI_COMMAND != ADD ] || { touch /var/lib/stray; exec sleep 98765; }")
	Must(t, os.Chmod(plugins+"/bridge", 0o755))
	Must(t, os.Symlink(HostLocal.Path(), plugins+"/host-local"))
	check := exec.Command(Collector.Path(), "check", "--no-runtime", "--cni-conf-dir", configDir(t, files{"net.conflist": config}), "--cni-bin-dir", plugins)
	Must(t, check.Start())
	awaitSleeper := func(want bool) {
		for deadline := time.Now().Add(time.Minute); hasProcess("sleep\x0098765") != want; time.Sleep(10 * time.Millisecond) {
			Equal(t, fmt.Sprint("still in time for the plugin's presence to be ", want), time.Now().Before(deadline), true)
		}
	}
	awaitSleeper(true)
	Must(t, check.Process.Kill())
	_ = check.Wait() // it reports the kill
	awaitSleeper(false)
	Equal(t, "after a kill", traces(t), before)
}

func hasProcess(commandLine string) bool {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	return slices.ContainsFunc(paths, func(path string) bool {
		text, _ := os.ReadFile(path) // it may have ended
		return strings.HasPrefix(string(text), commandLine)
	})
}

func TestRehearsalRunsOnlyInItsOwnNamespaces(t *testing.T) {
	Contains(t, Run(t, exec.Command(Collector.Path(), "rehearse")).String(), "exit 2", "namespaces of its own")
}

func TestWhatCheckCannotSeeIsSaid(t *testing.T) {
	UseDefaultPaths(t)
	healthy := files{"10-net.conflist": list("net", onBridge("cni0", "10.96.0.0/24")), "whereabouts.d/whereabouts.conf": `{"datastore":"kubernetes"}`}
	runtime := NewRuntime(t).Flag()
	Contains(t, Run(t, checkNode(t, healthy, runtime)).String(), "exit 0", "skipped: max-pods and clusterDNS")

	WriteFile(t, "/var/lib/kubelet/config.yaml", "clusterDNS: [10.96.0.10]")
	t.Cleanup(func() { Must(t, os.RemoveAll("/var/lib/kubelet")) })
	Contains(t, Run(t, checkNode(t, healthy, runtime)).String(), "exit 1", "10.96.0.10, which is kubelet's clusterDNS")
}

func TestNodeWhereTheNewPluginWouldFailKeepsHostLocal(t *testing.T) {
	n := NewNetwork(t, subnet+`,"sticky":"soon"`).Using(HostLocal).WithTop(`"type":"bridge"`)
	plugins, flags := podNetwork(t, n)
	Must(t, os.Symlink(Bridge.Path(), plugins+"/bridge"))
	before := listing(t, plugins)
	a := startAgent(t, n, append(flags, "--mode=replace", "--interval=1h")...)
	a.await("/node", `"name":"host-local"`, "it fails on", "ipam.sticky")
	Equal(t, "the plugins", listing(t, plugins), before)
}

func TestFlannelsDelegateIsRehearsedAsFlannelWouldCallIt(t *testing.T) {
	UseDefaultPaths(t)
	const subnets = "FLANNEL_SUBNET=10.42.1.1/24\nFLANNEL_IPV6_SUBNET=fd42::1/64\nFLANNEL_IPMASQ=true\n"
	WriteFile(t, "/run/flannel/subnet.env", subnets+"FLANNEL_MTU=1210")
	check := checkNode(t, files{"10-flannel.conflist": flannelList}, "--no-runtime")
	again := exec.Command(check.Path, check.Args[1:]...)
	Contains(t, Run(t, check).String(), "exit 1", "[add-fails]")
	Must(t, os.Remove(check.Args[5]+"/bridge"))
	Contains(t, Run(t, again).String(), "exit 1", `there is no plugin "bridge"`)
}
