//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// shellBlocks returns a page's commands, for a machine where all is done as root.
func shellBlocks(t testing.TB, page string) []string {
	t.Helper()
	blocks := CodeBlocks(t, page, "sh")
	for i, block := range blocks {
		blocks[i] = `sudo() { "$@"; }; ` + block
	}
	return blocks
}

func TestREADME(t *testing.T) {
	n := bareNode(t, CodeBlocks(t, "README.md", "json")[0])
	n.startSystemd()
	n.sh(clone)
	var out string
	for _, block := range shellBlocks(t, "README.md") {
		if strings.Contains(block, "ipam-gc status") {
			n.startRuntime()
			n.pod("a")
		}
		// That one is a step of CI, and is not run a second time here.
		out += n.sh("cd $NODE/clone; " + strings.Replace(block, "make test", "", 1))
	}
	Contains(t, out, "The live pods kept their addresses", "cooldown 30s", "live")
	n.sh("systemctl is-active ipam-gc.timer")
}

// The node runs host-local, and its range is full of all that the runbook deals with.
func TestRunbook(t *testing.T) {
	n := bareNode(t, conflist(bridge, HostLocal, `"subnet":"10.88.0.0/28"`))
	n.sh(`cd "$TESTBED_ROOT"; BIN=bin SHARE=.tools/share packaging/install.sh`)
	n.startSystemd()
	n.startRuntime()
	n.files().Write(t, "10.88.0.9", "kept for a router that is long gone")
	var lost []*pod
	for i := range 10 {
		lost = append(lost, n.pod(fmt.Sprint("lost-", i)))
	}
	n.wipeRuntime()
	n.unmount(lost[2:]...)
	n.sh("touch -d '1 hour ago' /var/lib/cni/networks/podnet/10.88.0.[2-6]")
	a, b := n.pod("a"), n.pod("b")
	_, err := n.tryPod(t.Context(), "stuck", cri.NamespaceMode_POD)
	Contains(t, fmt.Sprint(err), strings.TrimSpace(CodeBlocks(t, "docs/runbook.md", "text")[0]))

	for _, block := range shellBlocks(t, "docs/runbook.md") {
		out := n.sh(block)
		t.Log(block, out)
		if strings.Contains(block, "history 10.88.0.7") {
			Contains(t, out, "10.88.0.7", "lost-5")
		} else if strings.Contains(block, "history") {
			Contains(t, out, "collector", "no netns holds the address", "admin")
		}
	}
	n.ownOnly(a, b)
	n.ping(a, b)
	n.ownOnly(a, b, n.pod("stuck"))
	Contains(t, n.sh("systemctl is-active ipam-gc.timer; ipam-gc status"), "cooldown 30s (strict), ranges from the last ADD")
}
