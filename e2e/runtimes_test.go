//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// fiveAddresses is the range of the main job. Its pods wait out the cooldown in their ADD.
const fiveAddresses = `"subnet":"10.88.0.0/29","cooldown":"1s","cooldownPolicy":"wait"`

// loseDEL removes a pod of a rigged node, and keeps the DEL from its IPAM.
func (n *node) loseDEL(p *pod) {
	n.t.Helper()
	n.write("/run/skip-del", "")
	Must(n.t, errors.Join(n.remove(p), os.Remove(n.path("/run/skip-del"))))
}

// mainJob starts pods, loses DELs, collects, restores, tears down and heals in ADD. It
// returns the five pods that it leaves running.
func (n *node) mainJob() (pods []*pod) {
	t := n.t
	n.rig(Plugin)
	live, orphan, leaked := n.troubled()
	expect(t, n.gc(now), map[*pod]string{live: "live", orphan: "held", leaked: "leaked/released"})

	n.sh("rm /var/lib/cni/networks/podnet/" + live.addrs[0])
	expect(t, n.gc(), map[*pod]string{live: "missing/restored"})
	expect(t, n.gc("--teardown-orphans", "--orphan-grace=0s"), map[*pod]string{live: "live", orphan: "held/torn-down"})
	n.ownOnly(live)

	for i := range 4 {
		n.loseDEL(n.pod(fmt.Sprint("job", i)))
	}
	pods = []*pod{live}
	for i := range 4 {
		pods = append(pods, n.pod(fmt.Sprint("web", i)))
	}
	n.ownOnly(pods...)
	n.ping(pods[1], live)
	Contains(t, n.sh("ipam-gc status"), "6 lost DELs so far, 4 of them reclaimed by the plugin")
	return pods
}

func TestMainJobOnContainerd1(t *testing.T) {
	n := newNode(t, conflist(bridge, Plugin, fiveAddresses))
	n.mainJob()
	Contains(t, n.sh("ipam-gc check || true"), "the runtime containerd 1.")
}

func TestMainJobOnContainerd2(t *testing.T) {
	n := bareNode(t, strings.Replace(conflist(bridge, Plugin, fiveAddresses+`,"statusFailsWhenFull":true`), "1.0.0", "1.1.0", 1))
	n.copyOurs()
	n.sh(`cp "$TESTBED_ROOT"/.tools/containerd2/* /usr/local/bin/`)
	n.startRuntime()
	networkReady := func() bool {
		status, err := n.runtime.Status(t.Context(), &cri.StatusRequest{})
		Must(t, err)
		return slices.ContainsFunc(status.GetStatus().GetConditions(), func(c *cri.RuntimeCondition) bool { return c.GetType() == cri.NetworkReady && c.GetStatus() })
	}
	Equal(t, "STATUS of an empty range", networkReady(), true)
	pods := n.mainJob()
	Contains(t, n.sh("ipam-gc check || true"), "the runtime containerd 2.")
	Equal(t, "STATUS of a full range", networkReady(), false)
	n.loseDEL(pods[0])
	n.await("ipam-gc list --grace 0s | grep leaked")
	Equal(t, "STATUS while an ADD would heal it", networkReady(), true)
}

// podmanHost has Debian's podman, stock host-local, our install, and no CRI runtime.
type podmanHost struct{ *node }

func newPodmanHost(t testing.TB) podmanHost {
	t.Helper()
	config := strings.Replace(conflist(bridge, HostLocal, `"ranges":[[{"subnet":"10.89.0.0/29"}]],"cooldown":"2s"`), "1.0.0", "0.4.0", 1)
	h := podmanHost{bareNode(t, config)}
	h.sh(`cd "$TESTBED_ROOT"; BIN=bin SHARE=.tools/share packaging/install.sh
		cp -rn .tools/podman/{usr,etc} /; [ ! -d .tools/podman/lib ] || cp -rn .tools/podman/lib /usr; rm -f /etc/cni/net.d/87-*; mount -t tmpfs tmpfs /dev/shm`)
	h.write("/etc/containers/storage.conf", "[storage]\ndriver = \"vfs\"\nrunroot = \"/run/containers/storage\"\ngraphroot = \"/var/lib/containers/storage\"\n")
	h.write("/etc/containers/containers.conf", `[containers]
default_ulimits = []
default_sysctls = []
[network]
network_backend = "cni"
cni_plugin_dirs = ["/opt/cni/bin"]
[engine]
cgroup_manager = "cgroupfs"
runtime = "runc"
events_logger = "file"
`)
	return h
}

const podmanRun = "podman run --network podnet --rootfs "

func (h podmanHost) start(name string, flags ...string) *pod {
	h.t.Helper()
	h.sh(strings.Replace(podmanRun, "run", "run -d --name "+name+" "+strings.Join(flags, " "), 1) + "$NODE/image:O /bin/sleep 9999")
	return h.inspect(name)
}

func (h podmanHost) inspect(name string) *pod {
	h.t.Helper()
	f := strings.Fields(h.sh("podman inspect " + name + " --format '{{.Id}} {{.State.Pid}} {{.NetworkSettings.SandboxKey}} {{.NetworkSettings.Networks.podnet.IPAddress}}'"))
	return &pod{id: f[0], pause: f[1], netns: f[2], addrs: f[3:]}
}

// crash ends a container and its monitor, so that nothing sends its DEL.
func (h podmanHost) crash(p *pod) {
	h.t.Helper()
	h.kill(h.sh("awk '{print $4}' /proc/"+p.pause+"/stat"), p.pause)
}

func TestMainJobOnPodman(t *testing.T) {
	h := newPodmanHost(t)
	h.files().Write(t, "10.89.0.6", "the router")
	live, orphan, leaked := h.start("live"), h.start("orphan"), h.start("leaked")
	// These runs have no flag but the grace, as the timer's have none.
	Equal(t, "a healthy run", strings.Count(h.sh("ipam-gc"), "\n"), 2) // the header, the placeholder and the summary
	h.crash(orphan)
	h.crash(leaked)
	h.unmount(leaked)
	report := h.gc(now)
	expect(t, report, map[*pod]string{live: "held", orphan: "held", leaked: "leaked/released"})
	Equal(t, "the placeholder", report.Of("10.89.0.6"), "foreign")
	Contains(t, h.sh("ipam-gc list live"), "  live  ", "this host has no CRI runtime")

	h.sh("rm /var/lib/cni/networks/podnet/" + live.addrs[0])
	expect(t, h.gc(), map[*pod]string{live: "missing/restored"})
	expect(t, h.gc("release", "--teardown", orphan.addrs[0]), map[*pod]string{orphan: "held/torn-down"})
	h.sh("ipam-gc release foreign")
	h.ownOnly(live)

	h.sh("ipam-gc plugin enable")
	for i := range 4 {
		p := h.start(fmt.Sprint("job", i))
		h.crash(p)
		h.unmount(p)
	}
	for range 7 {
		h.sh(strings.Replace(podmanRun, "run", "run --rm", 1) + "$NODE/image:O /bin/sleep 0")
	}
	h.ownOnly(live)
	h.ping(nil, live)
	Contains(t, h.sh("ipam-gc status"), "cooldown 2s (wait)", "4 of them reclaimed by the plugin")
}

// This is why the docs send podman's users to "By name".
func TestPodmanKnowsSubnetsOnlyUnderTheTypeHostLocal(t *testing.T) {
	h := newPodmanHost(t)
	next := "podman network create next >/dev/null; grep -o '10.89.[0-9]*.0/24' /etc/cni/net.d/next.conflist; rm /etc/cni/net.d/next.conflist"
	Equal(t, "by name", h.sh("ipam-gc plugin enable >/dev/null; "+next), "10.89.1.0/24")
	Equal(t, "by type", h.sh("sed -i s/host-local/ipam-local/ "+confFile+"; "+next), "10.89.0.0/24")
}
