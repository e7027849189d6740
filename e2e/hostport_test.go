//go:build e2e

package e2e

import (
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// withPortmap adds the real portmap to a node's config.
func (n *node) withPortmap() {
	n.sh(`cp "$TESTBED_ROOT"/.tools/cni/usr/lib/cni/portmap /opt/cni/bin/
		sed -i 's/}]}$/},{"type":"portmap","capabilities":{"portMappings":true}}]}/' ` + confFile)
}

// rulesTo counts the NAT rules that lead to an address.
func (n *node) rulesTo(addr string) string {
	return n.sh("iptables-save -t nat | grep -c -e '--to-destination " + addr + ":' || true")
}

// leakHostPort starts a pod with a host port, and ends it with no DEL.
func (n *node) leakHostPort(name string) *pod {
	n.t.Helper()
	p, err := n.tryPod(n.t.Context(), name, cri.NamespaceMode_POD, &cri.PortMapping{HostPort: 8080, ContainerPort: 80})
	Must(n.t, err)
	n.wipeRuntime()
	n.unmount(p)
	Equal(n.t, "rules of the dead pod", n.rulesTo(p.addrs[0]), "1")
	return p
}

func TestHostPortGoesBeforeItsAddress(t *testing.T) {
	n := bareNode(t, conflist(bridge, Plugin, `"subnet":"10.88.0.0/30","cooldown":0`))
	n.withPortmap()
	n.sh(`cd "$TESTBED_ROOT"; BIN=bin SHARE=.tools/share packaging/install.sh`)
	n.copyOurs()
	n.startRuntime()
	isFreed := func(by string, p *pod) {
		t.Helper()
		n.await("! ls /var/lib/cni/networks/podnet/" + p.addrs[0])
		Equal(t, "rules after "+by, n.rulesTo(p.addrs[0]), "0")
	}

	p := n.leakHostPort("first")
	// The agent's pod has mounts of its own, with none of the node's plugins, and enters those of process 1.
	agent := n.daemon("agent", `unshare --mount --propagation slave sh -c 'mount -t tmpfs tmpfs /opt/cni/bin;
		IPAM_GC_ON_HOST=1 exec ipam-gc agent --mode collect --grace 0s --listen 127.0.0.1:10382'`)
	isFreed("the agent", p)
	n.await("grep 'removed the host ports of' $NODE/agent.log")
	n.kill(agent)

	p = n.leakHostPort("second")
	n.write("/etc/default/ipam-gc", `IPAM_GC_FLAGS="--grace 0s"`)
	n.write("/etc/systemd/system/ipam-gc.service.d/log.conf", "[Service]\nStandardOutput=append:/var/log/ipam-gc.log\n") // there is no journald
	n.startSystemd()
	n.sh("systemctl start ipam-gc.service || { cat /var/log/ipam-gc.log; exit 1; }")
	isFreed("the hardened service", p)

	p = n.leakHostPort("third")
	n.ownOnly(n.pod("next"))
	Equal(t, "rules after an ADD", n.rulesTo(p.addrs[0]), "0")
}

// withFirewall gives podman's network the chain of its default one, on a host that forwards nothing else.
func (h podmanHost) withFirewall() {
	h.withPortmap()
	h.sh(`cp "$TESTBED_ROOT"/.tools/cni/usr/lib/cni/firewall /opt/cni/bin/; iptables -P FORWARD DROP
		sed -i 's/}]}$/},{"type":"firewall","backend":"iptables"}]}/' ` + confFile)
}

func (h podmanHost) leakHostPort(name string, flags ...string) *pod {
	h.t.Helper()
	p := h.start(name, flags...)
	h.crash(p)
	h.unmount(p)
	Equal(h.t, "rules of the dead container", h.rulesTo(p.addrs[0]), "1")
	return p
}

// firewall's DEL goes by address, and the replacement has the dead container's.
func TestReplayLeavesTheReplacementAlone(t *testing.T) {
	h := newPodmanHost(t)
	h.withFirewall()
	replace := func(addr, ports, plugin string) (dead *pod) {
		h.sh("ipam-gc plugin enable")
		dead = h.leakHostPort("old"+ports, "--ip "+addr+" -p 80"+ports+":80")
		h.sh("rm /var/lib/cni/networks/podnet/" + addr + "; ipam-gc plugin " + plugin)
		h.start("new"+ports, "--ip "+addr+" -p 90"+ports+":80")
		return dead
	}
	isUntouched := func(addr string) {
		t.Helper()
		Equal(t, "the firewall's rules", h.sh("iptables-save -t filter | grep -c '"+addr+"/32.*ACCEPT' || true"), "2")
		Equal(t, "the host ports", h.rulesTo(addr), "1")
	}
	// The replacement's own ADD removes the old port.
	replace("10.89.0.4", "10", "enable")
	h.sh("ipam-gc --grace 0s")
	isUntouched("10.89.0.4")

	// host-local leaves that to the timer.
	dead := replace("10.89.0.5", "20", "disable")
	Contains(t, h.sh("ipam-gc --grace 0s --dry-run"), "would remove the host ports of "+dead.id[:13])
	Contains(t, h.sh("ipam-gc --grace 0s"), "removed the host ports of "+dead.id[:13])
	isUntouched("10.89.0.5")
}

func TestPodmansLeakBesideACRIRuntime(t *testing.T) {
	h := newPodmanHost(t)
	h.withFirewall()
	h.sh(`ipam-gc plugin enable; mkdir -p /opt/cri/bin /etc/cri.d; cp /opt/cni/bin/{ptp,loopback} /opt/cri/bin/`)
	h.write("/etc/containerd/config.toml", containerdConfig+"[plugins.\"io.containerd.grpc.v1.cri\".cni]\nbin_dir = \"/opt/cri/bin\"\nconf_dir = \"/etc/cri.d\"\n")
	h.startRuntime()
	p := h.leakHostPort("web", "-p 8080:80")
	expect(t, h.gc(now), map[*pod]string{p: "leaked/released"})
	Equal(t, "rules after the run", h.rulesTo(p.addrs[0]), "0")
}

func TestHostPortOnPodman(t *testing.T) {
	h := newPodmanHost(t)
	h.withPortmap()
	h.sh("ipam-gc plugin enable")
	p := h.leakHostPort("once", "-p 8080:80")
	expect(t, h.gc(now), map[*pod]string{p: "leaked/released"})
	Equal(t, "rules after the run", h.rulesTo(p.addrs[0]), "0")

	// The collector's DEL is held up in portmap, while podman starts that ID again. With its state in
	// /run gone, podman forgets the dead sandbox and sends no DEL of its own.
	p = h.leakHostPort("again", "-p 8080:80")
	h.sh(`mkdir /opt/slow; cp /opt/cni/bin/* /opt/slow/; rm /opt/slow/portmap`)
	h.write("/opt/slow/portmap", "#!/bin/sh\ntouch /run/replaying; sleep 4; exec /opt/cni/bin/portmap\n")
	h.sh(`ipam-gc --grace 0s --cni-bin-dir /opt/slow >$NODE/gc.log 2>&1 &
		until [ -e /run/replaying ]; do sleep 0.05; done
		rm -r /run/libpod/alive /dev/shm/libpod_lock /run/runc/*; podman start again; wait`)
	again := h.inspect("again")
	Equal(t, "its ID", again.id, p.id)
	h.ownOnly(again)
	Equal(t, "rules of the new sandbox", h.rulesTo(again.addrs[0]), "1")
	expect(t, h.gc(now), map[*pod]string{again: "held"})
}
