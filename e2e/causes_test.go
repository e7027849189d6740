//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// mend runs, as it is printed, the remedy of the problem with a code. Then check must pass.
func (n *node) mend(code string, named ...string) {
	n.t.Helper()
	var result struct {
		Problems []struct{ Code, File, Message, Remedy string }
	}
	text := n.await("ipam-gc check -o json >$NODE/check.json && exit 1; grep -q '\"" + code + "\"' $NODE/check.json; cat $NODE/check.json")
	Must(n.t, json.Unmarshal([]byte(text), &result))
	for _, p := range result.Problems {
		first, _, _ := strings.Cut(p.Remedy, "\n")
		if commands, found := strings.CutPrefix(first, "run: "); p.Code == code && found {
			Contains(n.t, p.File+" "+p.Message, named...)
			n.sh(commands)
			n.await("ipam-gc check --ignore no-collector")
			return
		}
	}
	n.t.Fatal("no command mends ", code, " in ", text)
}

// failsWith makes a config the node's, and waits until a real pod and check both fail on it.
func (n *node) failsWith(config, podError string, named ...string) {
	n.t.Helper()
	n.write(confFile, config)
	n.restartRuntime()
	n.awaitPod(podError)
	Contains(n.t, Run(n.t, n.command("ipam-gc", "check")).String(), append(named, "exit 1")...)
}

// worksWith makes a config the node's. Then check must pass, and a pod must answer another.
func (n *node) worksWith(config string) {
	n.t.Helper()
	n.write(confFile, config)
	n.restartRuntime()
	Contains(n.t, n.await("ipam-gc check --ignore no-collector"), "ADD and DEL work in a rehearsal with loopback")
	n.ping(n.awaitPod("address "), n.pod("other"))
}

// awaitPod starts pods until the outcome of one has the text, since containerd reloads its configs in its own time.
func (n *node) awaitPod(text string) (p *pod) {
	n.t.Helper()
	tries := 0
	eventually(n.t, "a pod with "+text, func() (err error) {
		tries++
		p, err = n.tryPod(n.t.Context(), fmt.Sprintf("%x-%d", text, tries), cri.NamespaceMode_POD)
		outcome := fmt.Sprint(err)
		if err == nil {
			outcome = "address " + p.addrs[0]
		}
		if strings.Contains(outcome, text) {
			return nil
		} else if err == nil {
			Must(n.t, n.remove(p))
		}
		return fmt.Errorf("got %s", outcome)
	})
	return p
}

func TestCheckNamesEachCauseAndItsRemedyWorks(t *testing.T) {
	const subnet = `"subnet":"10.88.0.0/24"`
	healthy := conflist(bridge, Plugin, subnet)
	for name, run := range map[string]func(n *node){
		"an enlarged range": func(n *node) {
			first := n.pod("first")
			n.write(confFile, strings.Replace(healthy, "/24", "/22", 1))
			n.awaitPod("already has an IP address different from")
			n.mend("bridge-address", "cni0")
			n.ping(n.awaitPod("address 10.88."), first)
		},
		"two networks on one bridge": func(n *node) {
			other := strings.NewReplacer("podnet", "other", "10.88.", "10.89.").Replace(healthy)
			n.write("/etc/cni/net.d/20-other.conflist", other)
			n.sh("ip link add cni0 type bridge; ip addr add 10.89.0.1/24 dev cni0") // as the other's first pod would
			n.awaitPod("already has an IP address different from")
			n.mend("bridge-shared", "cni0", "10-podnet", "20-other")
			n.awaitPod("address 10.88.")
		},
		"the subnet is the LAN": func(n *node) {
			n.sh(`ip link add lan type veth peer name router; ip addr add 10.88.0.50/24 dev lan
				ip link set lan up; ip link set router up; ip route add default via 10.88.0.1`)
			n.mend("subnet-clash", "lan")
			n.ping(nil, n.awaitPod("address 10.2"))
		},
		"a sample config sorts first": func(n *node) {
			n.sh("mv " + confFile + " /etc/cni/net.d/10-kindnet.conflist")
			sample := strings.NewReplacer("podnet", "containerd-net", "10.88.", "10.22.", "cni0", "cni1").Replace(healthy)
			n.write("/etc/cni/net.d/10-containerd-net.conflist", sample)
			Must(n.t, n.remove(n.awaitPod("address 10.22.")))
			n.mend("shadowed", "10-containerd-net", "10-kindnet")
			n.awaitPod("address 10.88.")
		},
		"a list saved as .conf": func(n *node) {
			n.sh("mv " + confFile + " /etc/cni/net.d/10-podnet.conf")
			n.restartRuntime()
			n.awaitPod("cni plugin not initialized")
			n.mend("not-loaded", "10-podnet.conf")
			n.awaitPod("address 10.88.")
		},
		"IPv6 is off": func(n *node) {
			n.sh("sysctl -w net.ipv6.conf.default.disable_ipv6=1") // of the node's own netns
			n.write(confFile, conflist(bridge, Plugin, dualStack))
			n.restartRuntime()
			n.awaitPod("permission denied")
			n.mend("no-ipv6", "podnet")
			n.awaitPod("address 10.88.")
		},
		"no loopback plugin": func(n *node) {
			n.sh("mv /opt/cni/bin/loopback $NODE/")
			n.failsWith(healthy, `failed to find plugin "loopback"`, `there is no plugin "loopback"`, "install the CNI plugins")
			n.sh("mv $NODE/loopback /opt/cni/bin/")
			n.worksWith(healthy)
		},
		"an MTU in quotes": func(n *node) {
			n.failsWith(conflist(bridge+`,"mtu":"1400"`, Plugin, subnet), "cannot unmarshal", "mend or remove plugins[0].mtu")
			n.worksWith(conflist(bridge+`,"mtu":1400`, Plugin, subnet))
		},
		"an MTU too small for IPv6": func(n *node) {
			n.failsWith(conflist(bridge+`,"mtu":1210`, Plugin, dualStack), "failed (add)", "remove plugins[0].mtu")
			n.worksWith(conflist(bridge+`,"mtu":1400`, Plugin, dualStack))
		},
		"a route with host bits": func(n *node) {
			const route = subnet + `,"routes":[{"dst":"172.29.%s/16"}]`
			n.failsWith(conflist(bridge, Plugin, fmt.Sprintf(route, "4.1")), "failed to add route", "172.29.4.1", "routes")
			n.worksWith(conflist(bridge, Plugin, fmt.Sprintf(route, "0.0")))
		},
		"macvlan with nowhere to go": func(n *node) {
			n.sh(`cp "$TESTBED_ROOT"/.tools/test/macvlan /opt/cni/bin/`)
			config := conflist(`"type":"macvlan"`, Plugin, subnet)
			n.failsWith(config, "no default route", `type="macvlan"`, "no default route")
			n.sh("ip link add lan type veth peer name router; ip link set lan up; ip link set router up; ip route add default dev lan")
			n.worksWith(config)
		},
		"the bridge was made again": func(n *node) {
			n.pod("older")
			n.sh("ip link del cni0")
			newer := n.pod("newer")
			n.replaceCutOff("older", newer)
		},
		"the subnet has changed": func(n *node) {
			n.pod("older")
			n.write(confFile, strings.Replace(healthy, "10.88.", "10.89.", 1))
			n.restartRuntime()
			status := n.sh("ipam-gc status")
			Contains(n.t, status, "10.89.0.1-10.89.0.254", "outside the ranges")
			Equal(n.t, "the old subnet is in "+status, strings.Contains(status, "10.88.0.254"), false)
			n.sh("ipam-gc mend bridge-address")
			n.replaceCutOff("older", n.pod("newer"))
		},
		"the cluster's DNS is in the range": func(n *node) {
			n.write("/var/lib/kubelet/config.yaml", "clusterDNS: [10.88.0.2]")
			n.failsWith(healthy, "address 10.88.0.2", "10.88.0.2, which is kubelet's clusterDNS", "rangeStart")
			n.worksWith(conflist(bridge, Plugin, subnet+`,"rangeStart":"10.88.0.3"`))
		},
		"leaks": func(n *node) {
			n.write(confFile, conflist(bridge, HostLocal, `"subnet":"10.88.0.0/30"`))
			n.restartRuntime()
			n.files().Write(n.t, "10.88.0.2", Owned("lost"))
			n.awaitPod("no IP addresses available")
			n.mend("leaked")
			n.awaitPod("address 10.88.0.2")
		},
		"a conflict": func(n *node) {
			n.write(confFile, conflist(bridge, HostLocal, subnet))
			n.restartRuntime()
			first := n.pod("first")
			n.sh("rm -r /var/lib/cni/networks/podnet")
			second := n.pod("second")
			Equal(n.t, "their addresses", first.addrs[0], second.addrs[0])
			n.t.Setenv("CONTAINER_RUNTIME_ENDPOINT", "unix:///run/containerd/containerd.sock") // for crictl
			n.t.Setenv("CRI_CONFIG_FILE", "/dev/null")
			n.mend("conflict", first.addrs[0], "default/first", "default/second")
			n.ping(n.pod("first-again"), second) // as kubelet replaces a sandbox that has stopped
		},
	} {
		t.Run(name, func(t *testing.T) { run(newNode(t, healthy)) })
	}
}

// replaceCutOff expects check to name one pod and not the other, and follows its remedy.
func (n *node) replaceCutOff(name string, other *pod) {
	n.t.Helper()
	n.t.Setenv("CONTAINER_RUNTIME_ENDPOINT", "unix:///run/containerd/containerd.sock") // for crictl
	n.t.Setenv("CRI_CONFIG_FILE", "/dev/null")
	out := Run(n.t, n.command("ipam-gc", "check")).String()
	Equal(n.t, "pods that are cut off in "+out, strings.Count(out, "[cut-off]"), 1)
	n.mend("cut-off", "default/"+name)
	n.ping(n.pod(name+"-again"), other) // as kubelet replaces a sandbox that has stopped
}
