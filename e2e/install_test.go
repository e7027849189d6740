//go:build e2e

package e2e

import (
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

const clone = `git -c safe.directory='*' clone -q "file://$TESTBED_ROOT" $NODE/clone; cd $NODE/clone; `

// troubled leaves one pod running, one an orphan and one leaked.
func (n *node) troubled() (live, orphan, leaked *pod) {
	n.t.Helper()
	orphan, leaked = n.pod("orphan"), n.pod("leaked")
	n.wipeRuntime()
	n.unmount(leaked)
	return n.pod("live"), orphan, leaked
}

func TestEachWayToInstall(t *testing.T) {
	const arch = `$(go env GOARCH)`
	for name, way := range map[string]struct{ install, remove string }{
		"deb": {
			`mkdir -p /var/lib/dpkg; dpkg -i "$TESTBED_ROOT"/dist/*_` + arch + `.deb`,
			`dpkg --purge ipam-local`,
		},
		"rpm": {
			`rpm --dbpath /var/lib/rpm -i --nodeps "$TESTBED_ROOT"/dist/*.$(uname -m).rpm`,
			`rpm --dbpath /var/lib/rpm -e ipam-local`,
		},
		"tarball": {
			`mkdir $NODE/tar; tar -C $NODE/tar -xf "$TESTBED_ROOT"/dist/*-` + arch + `.tar.gz; $NODE/tar/*/install.sh`,
			`$NODE/tar/*/install.sh uninstall`,
		},
		"make": {clone + `make install; mv $NODE/clone $NODE/moved`, `make -C $NODE/moved uninstall`},
	} {
		t.Run(name, func(t *testing.T) {
			config := conflist(bridge, Plugin, dualStack)
			n := bareNode(t, config)
			// As on k3s, the name is a link, and what it leads to must stay whole.
			n.sh("echo multi-call >/opt/cni/bin/cni; ln -s cni /opt/cni/bin/ipam-local")
			n.sh(way.install)
			Equal(t, "untouched files", n.sh("cat /opt/cni/bin/cni /etc/cni/net.d/*"), "multi-call\n"+config)

			n.startRuntime()
			live, orphan, leaked := n.troubled()
			expect(t, n.gc(now), map[*pod]string{live: "live", orphan: "held", leaked: "leaked/released"})
			Equal(t, "names a version", regexp.MustCompile(`^ipam-gc version v?\d`).MatchString(n.sh("/opt/cni/bin/ipam-local gc --version")), true)
			prefix := strings.TrimSuffix(n.sh("command -v ipam-gc"), "/bin/ipam-gc")
			Contains(t, n.sh("cat "+prefix+"/lib/systemd/system/ipam-gc.service"), "ExecStart="+prefix+"/bin/ipam-gc ")
			Equal(t, "systemd-analyze", n.sh("systemd-analyze verify --man=no --recursive-errors=no "+prefix+"/lib/systemd/system/ipam-gc.* 2>&1"), "")
			Contains(t, n.sh(`bash -c '. `+prefix+`/share/bash-completion/completions/ipam-gc; complete -p ipam-gc'`), "ipam-gc")
			if name == "make" { // slim images tell dpkg to leave man pages out
				Contains(t, n.sh("MANWIDTH=200 man ipam-gc ipam-gc-release ipam-local"), "--teardown-orphans", "--force", "cooldownPolicy")
			}

			// Removal refuses while a config, or one that flannel has saved for a pod, needs the binary.
			n.sh("ipam-gc plugin enable")
			Contains(t, n.sh(way.remove+" 2>&1 || true"), confFile+" still names ipam-local")
			n.sh("mkdir /var/lib/cni/flannel; cp " + confFile + " /var/lib/cni/flannel/" + live.id + "; sed -i s/ipam-local/host-local/ " + confFile)
			Contains(t, n.sh(way.remove+" 2>&1 || true"), "pod default/live could not stop")
			n.sh("test -x /opt/cni/bin/ipam-local; rm -r /var/lib/cni/flannel")
			if removed := n.sh(way.remove); name == "make" || name == "tarball" {
				Contains(t, removed, "host-local is still a copy of ipam-local")
			}
			Equal(t, "files left", n.sh(`find $NODE/disk/{usr,etc,own} -type f \( -name '*ipam-*' -o -name alerts.yaml \)`), "")
			n.ownOnly(live, orphan)
		})
	}
}

func TestPackageWhereTheRuntimeLooksElsewhere(t *testing.T) {
	for name, dir := range map[string]string{"Debian": "/usr/lib/cni", "k3s": "/var/lib/rancher/k3s/data/cni"} {
		t.Run(name, func(t *testing.T) {
			n := bareNode(t, conflist(bridge, Plugin, dualStack))
			n.write("/etc/containerd/config.toml", containerdConfig+"[plugins.\"io.containerd.grpc.v1.cri\".cni]\n  bin_dir = \""+dir+"\"\n")
			n.sh("mkdir -p /var/lib/dpkg " + dir + "; mv /opt/cni/bin/* " + dir)
			n.startRuntime()
			_, remedy, _ := strings.Cut(n.sh(`dpkg -i "$TESTBED_ROOT"/dist/*_`+runtime.GOARCH+`.deb`), "to use this type, run: ")
			Equal(t, "the install has something to say", remedy != "", name == "k3s")
			remedy, _, _ = strings.Cut(remedy, "\n")
			n.sh(remedy)
			n.ownOnly(n.pod("a"))
		})
	}
}

func TestTimerAndHardenedService(t *testing.T) {
	n := bareNode(t, conflist(bridge+`,"ipMasq":true`, Plugin, dualStack))
	n.sh(`cd "$TESTBED_ROOT"; BIN=bin SHARE=.tools/share packaging/install.sh`)
	n.startRuntime()
	live, orphan, leaked := n.troubled()
	const flags = `IPAM_GC_FLAGS="--grace 0s --metrics-file /var/lib/ipam-gc.prom`
	n.write("/etc/default/ipam-gc", flags+`"`)
	n.write("/etc/systemd/system/ipam-gc.service.d/log.conf", "[Service]\nStandardOutput=append:/var/log/ipam-gc.log\n") // there is no journald
	n.startSystemd()
	n.sh("systemctl enable --now ipam-gc.timer")

	log := n.await("grep -q reservations /var/log/ipam-gc.log; cat /var/log/ipam-gc.log")
	Contains(t, log, "2 live, 2 held, 2 leaked; released 2", "an orphan", leaked.id[:13]+"  default/leaked", "its netns is gone")
	n.ownOnly(live, orphan)
	n.await(`systemctl list-timers ipam-gc.timer | grep -E ' [0-9]+s left'`)
	Contains(t, n.sh("promtool check metrics </var/lib/ipam-gc.prom; cat /var/lib/ipam-gc.prom"), "ipam_gc_releases_total 2", `network="podnet"} 2`)

	n.write("/etc/default/ipam-gc", flags+` --teardown-orphans --orphan-grace 0s"`)
	n.sh("systemctl start ipam-gc.service || { cat /var/log/ipam-gc.log; exit 1; }")
	n.ownOnly(live)
	Equal(t, "what is left of the orphan", n.sh("(iptables-save; cat /proc/mounts) | grep -c -e "+orphan.id+" -e "+strings.TrimPrefix(orphan.netns, "/var")+" || true"), "0")
	n.ping(nil, live)

	// The rules must be about metrics that are really written. The fleet's test has the agent's own.
	metrics := n.sh("cat /var/lib/ipam-gc.prom")
	for _, name := range regexp.MustCompile(`ipam_gc_\w+`).FindAllString(n.sh("grep -v plugin_ /usr/local/share/ipam-local/alerts.yaml"), -1) {
		Contains(t, metrics, "# TYPE "+name+" ")
	}
}

func TestAlertRules(t *testing.T) {
	Contains(t, Run(t, exec.Command(Root()+"/.tools/promtool", "test", "rules", Root()+"/packaging/alerts_test.yaml")).String(), "exit 0", "SUCCESS")
}
