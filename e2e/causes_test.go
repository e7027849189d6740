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
	text := n.await("! ipam-gc check -o json >$NODE/check.json; grep -q '\"" + code + "\"' $NODE/check.json; cat $NODE/check.json")
	Must(n.t, json.Unmarshal([]byte(text), &result))
	for _, p := range result.Problems {
		if _, commands, found := strings.Cut(p.Remedy, "run: "); p.Code == code && found {
			Contains(n.t, p.File+" "+p.Message, named...)
			n.sh(commands)
			n.await("ipam-gc check --ignore no-collector")
			return
		}
	}
	n.t.Fatal("no command mends ", code, " in ", text)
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
