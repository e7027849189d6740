//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

const now = "--grace=0s"

func TestPodsReachEachOther(t *testing.T) {
	for name, main := range map[string]string{"bridge": bridge, "ptp": `"type":"ptp"`} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, conflist(main, Plugin, dualStack))
			a, b := n.pod("a"), n.pod("b")
			Equal(t, "addresses", fmt.Sprint(a.addrs, b.addrs), "[10.88.0.2 fd00:88::2] [10.88.0.3 fd00:88::3]")
			n.ping(a, b)
			n.ping(b, a)
			Equal(t, "a healthy run", n.sh("/opt/cni/bin/ipam-local gc"), "4 reservations in 1 network: 4 live; nothing to do")
			Must(t, n.remove(a))
			n.ownOnly(b)
		})
	}
}

// rig wraps the real plugins, so that a file in /run can hold up an ADD after it
// has done its work, or make the IPAM's DEL fail or do nothing.
func (n *node) rig(ipam Binary) {
	n.sh(fmt.Sprintf("mkdir /opt/cni/real; mv /opt/cni/bin/{bridge,%s} /opt/cni/real/", ipam))
	n.write("/opt/cni/bin/bridge", `#!/bin/sh
/opt/cni/real/bridge || exit
while [ $CNI_COMMAND = ADD ] && [ -e /run/hold-add ]; do touch /run/add-held; sleep 0.05; done
`)
	n.write("/opt/cni/bin/"+string(ipam), `#!/bin/sh
[ $CNI_COMMAND = DEL ] && [ -e /run/skip-del ] && exit 0
[ $CNI_COMMAND = DEL ] && [ -e /run/fail-del ] && echo '{"code":999,"msg":"broken"}' && exit 1
exec /opt/cni/real/`+string(ipam)+"\n")
}

func TestStatesThatACollectorMeets(t *testing.T) {
	for _, ipam := range []Binary{Plugin, HostLocal} {
		t.Run(string(ipam), func(t *testing.T) {
			n := newNode(t, conflist(bridge, ipam, dualStack))
			n.rig(ipam)
			running := n.pod("running")
			host, err := n.tryPod(t.Context(), "host-network", cri.NamespaceMode_NODE)
			Must(t, err)
			n.ownOnly(running, host)
			n.restartRuntime()

			pauseKilled, containerRuns := n.pod("pause-killed"), n.pod("container-runs")
			n.runContainer(containerRuns)
			n.killPause(pauseKilled)
			n.killPause(containerRuns)

			delFails, delSkipped := n.pod("del-fails"), n.pod("del-skipped")
			n.sh("touch /run/fail-del")
			Contains(t, fmt.Sprint(n.remove(delFails)), "broken")
			n.sh("mv /run/fail-del /run/skip-del")
			Must(t, n.remove(delSkipped))

			n.sh("mv /run/skip-del /run/hold-add")
			starting, started := &pod{addrs: []string{"10.88.0.7", "fd00:88::7"}}, make(chan error, 1)
			go func() { _, err := n.tryPod(t.Context(), "starting", cri.NamespaceMode_POD); started <- err }()
			n.await("test -e /run/add-held")

			want := map[*pod]string{running: "live", starting: "held", pauseKilled: "held", containerRuns: "live", delFails: "young", delSkipped: "young"}
			expect(t, n.gc(), want)
			before := Fingerprint(t, n.files().DataDir)
			want[delFails], want[delSkipped] = "leaked/would-release", "leaked/would-release"
			expect(t, n.gc(now, "--dry-run"), want)
			Equal(t, "the data directory", Fingerprint(t, n.files().DataDir), before)
			want[delFails], want[delSkipped] = "leaked/released", "leaked/released"
			expect(t, n.gc(now), want)
			n.sh("rm /run/hold-add")
			Must(t, <-started)

			orphan, pathless, unmounted := n.pod("orphan"), n.pod("pathless"), n.pod("unmounted")
			n.wipeRuntime(pathless)
			n.sh("umount -l " + pathless.netns + "; rm " + pathless.netns)
			n.unmount(unmounted)
			n.ping(nil, orphan)
			n.ping(nil, pathless)
			// No sandbox is listed, but the runtime's config names the network.
			expect(t, n.gc(now, "--dry-run"), map[*pod]string{unmounted: "leaked/would-release"})
			fresh := n.pod("fresh")
			report := n.gc(now)
			expect(t, report, map[*pod]string{orphan: "held", pathless: "held", unmounted: "leaked/released", fresh: "live"})
			for _, f := range report.Findings {
				Equal(t, "orphan: "+f.Reason, f.Orphan, f.Verdict == "held" && f.Owner != pathless.id)
			}

			n.reboot()
			expect(t, n.gc(now), map[*pod]string{fresh: "leaked/released", orphan: "leaked/released", pathless: "leaked/released"})
			n.ownOnly()
		})
	}
}

func TestNothingIsFreedWhileTheRuntimeIsUnwell(t *testing.T) {
	n := newNode(t, conflist(bridge, Plugin, dualStack))
	n.rig(Plugin)
	live, leaked := n.pod("live"), n.pod("leaked")
	n.runContainer(live)
	n.sh("touch /run/skip-del")
	Must(t, n.remove(leaked))
	fails := func(cmd, message string) {
		t.Helper()
		Contains(t, Run(t, n.command("sh", "-c", cmd+" --grace=0s --timeout=1s")).String(), "exit 1", message, "freed nothing")
		n.ownOnly(live, leaked)
	}

	n.sh("kill -STOP " + n.containerd)
	fails("ipam-gc", "no answer within")
	n.kill(n.containerd)
	fails("ipam-gc", "connection refused")

	n.write("/etc/docker.toml", "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n")
	docker := n.daemon("docker", "containerd --config /etc/docker.toml --root /var/lib/docker --state /run/docker")
	n.await("ctr --connect-timeout 200ms version")
	fails("ipam-gc", "CRI turned off")
	n.kill(docker)

	// containerd is not initialised until it has read each container's status.
	const status = "status=$(echo /var/lib/containerd/io.containerd.grpc.v1.cri/containers/*/status); "
	n.sh(status + "mv $status /run/status; mkfifo $status")
	starting := n.daemon("containerd", "containerd")
	n.await("ctr --connect-timeout 200ms version")
	fails("ipam-gc", "not initialized")
	n.kill(starting)
	n.sh(status + "mv /run/status $status")
	n.startRuntime()

	inPod := Run(t, n.command("unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", "umount -l /run/netns/*; ipam-gc --grace=0s"))
	Contains(t, inPod.String(), "exit 1", "not in the runtime's PID namespace", "2 unverified")
	n.ownOnly(live, leaked)

	// Another runtime's socket: it lists nothing, and the kernel still protects.
	n.daemon("other", "containerd --address /run/other.sock --root /var/lib/other --state /run/other")
	n.await("ipam-gc list --runtime-endpoint /run/other.sock")
	expect(t, n.gc(now, "--runtime-endpoint=/run/other.sock", "--network=podnet"), map[*pod]string{live: "held", leaked: "leaked/released"})
}

func TestDeletedDataDirIsMended(t *testing.T) {
	for _, ipam := range []Binary{Plugin, HostLocal} {
		n := newNode(t, conflist(bridge, ipam, dualStack))
		a, b := n.pod("a"), n.pod("b")
		before := n.files().Reservations(t)
		n.sh("rm -rf /var/lib/cni/networks")
		expect(t, n.gc(), map[*pod]string{a: "missing/restored", b: "missing/restored"})
		Equal(t, "files", fmt.Sprintf("%q", n.files().Reservations(t)), fmt.Sprintf("%q", before))
		c := n.pod("c")
		Must(t, n.remove(a))
		n.ownOnly(b, c)

		// With no collector in time, host-local gives a new pod a live address, and the next run says so.
		n.sh("rm -rf /var/lib/cni")
		n.write(confFile, conflist(bridge, ipam, `"subnet":"10.88.0.0/24","rangeStart":"`+b.addrs[0]+`"`))
		n.restartRuntime()
		if next := n.pod("next"); ipam == HostLocal {
			Equal(t, "verdict", n.gc().Of(b.addrs[0]), "live conflict")
		} else {
			Equal(t, "the address after those in use", next.addrs[0], "10.88.0.5")
			Equal(t, "verdict", n.gc().Of(b.addrs[0]), "missing/restored")
		}
	}
}

func TestMigrationAndBack(t *testing.T) {
	for name, use := range map[string]func(*node, Binary){
		"by type": func(n *node, b Binary) { n.write(confFile, conflist(bridge, b, dualStack)); n.restartRuntime() },
		"by name": func(n *node, b Binary) {
			n.sh(shellBlocks(t, "docs/migrating.md")[map[Binary]int{Plugin: 0, HostLocal: 1}[b]])
			Equal(t, "is ours", strings.Contains(n.sh("/opt/cni/bin/host-local 2>&1"), "ipam-local"), b == Plugin)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, conflist(bridge, HostLocal, dualStack))
			old1, old2 := n.pod("old-1"), n.pod("old-2")
			use(n, Plugin)
			new1, new2 := n.pod("new-1"), n.pod("new-2")
			Must(t, n.remove(old1))
			Must(t, n.remove(new1))
			n.ownOnly(old2, new2)
			Contains(t, n.sh("ipam-gc list "+old1.addrs[0]), "it cools for")

			use(n, HostLocal)
			last := n.pod("last")
			expect(t, n.gc(now), map[*pod]string{old2: "live", new2: "live", last: "live"})
			n.ping(last, old2)
			n.ping(old2, new2)
			for _, p := range []*pod{old2, new2, last} {
				Must(t, n.remove(p))
			}
			n.ownOnly()
		})
	}
}
