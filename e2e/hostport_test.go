//go:build e2e

package e2e

import (
	"fmt"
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
	_, err := n.tryPod(t.Context(), "unrelated", cri.NamespaceMode_POD)
	Contains(t, fmt.Sprint(err), "no IP addresses available")
	// The agent's pod has mounts of its own, with none of the node's plugins, and enters those of process 1.
	agent := n.daemon("agent", `unshare --mount --propagation slave sh -c 'mount -t tmpfs tmpfs /opt/cni/bin;
		IPAM_GC_ON_HOST=1 exec ipam-gc agent --mode collect --grace 0s --listen 127.0.0.1:10382'`)
	isFreed("the agent", p)
	n.await("grep 'its DEL was replayed' $NODE/agent.log")
	n.kill(agent)

	p = n.leakHostPort("second")
	n.write("/etc/default/ipam-gc", `IPAM_GC_FLAGS="--grace 0s"`)
	n.write("/etc/systemd/system/ipam-gc.service.d/log.conf", "[Service]\nStandardOutput=append:/var/log/ipam-gc.log\n") // there is no journald
	n.startSystemd()
	n.sh("systemctl start ipam-gc.service || { cat /var/log/ipam-gc.log; exit 1; }")
	isFreed("the hardened service", p)
	n.ownOnly(n.pod("next"))
}

func TestHostPortOnPodman(t *testing.T) {
	h := newPodmanHost(t)
	h.withPortmap()
	h.sh("ipam-gc plugin enable")
	crashed := func(name string) *pod {
		p := h.start(name, "-p 8080:80")
		h.crash(p)
		h.unmount(p)
		Equal(t, "rules of the dead container", h.rulesTo(p.addrs[0]), "1")
		return p
	}
	p := crashed("once")
	expect(t, h.gc(now), map[*pod]string{p: "leaked/released"})
	Equal(t, "rules after the run", h.rulesTo(p.addrs[0]), "0")

	// The collector's DEL is held up in portmap, while podman starts that ID again. With its state in
	// /run gone, podman forgets the dead sandbox and sends no DEL of its own.
	p = crashed("again")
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
