//go:build e2e

package e2e

import (
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The tests here need programs that the rehearsal's plugins call, or a runtime that it imitates.

const checkQuietly = "ipam-gc check --ignore no-collector 2>&1 || echo failed"

func (n *node) startsPodsAndPassesCheck() {
	n.t.Helper()
	n.pod("web")
	out := n.sh(checkQuietly)
	Contains(n.t, out, "ADD and DEL work in a rehearsal")
	Equal(n.t, out, strings.HasSuffix(out, "failed"), false)
}

func TestCheckPassesProtectionAgainstSpoofing(t *testing.T) {
	newNode(t, conflist(bridge+`,"macspoofchk":true`, HostLocal, `"subnet":"10.88.0.0/24"`)).startsPodsAndPassesCheck()
}

// Debian's plugins know the spec up to 1.0.0. containerd 1.6 does not read cniVersions, and containerd 2 does.
func TestCheckGoesByTheVersionThatTheRuntimeUses(t *testing.T) {
	config := strings.Replace(conflist(bridge, HostLocal, `"subnet":"10.88.0.0/24"`), `"name"`, `"cniVersions":["1.0.0","1.1.0"],"name"`, 1)
	n := bareNode(t, config)
	n.sh(`cp "$TESTBED_ROOT"/.tools/cni/usr/lib/cni/bridge /opt/cni/bin/`)
	n.copyOurs()
	n.startRuntime()
	n.startsPodsAndPassesCheck()
	Contains(t, n.sh("ipam-gc check --no-runtime --cni-bin-dir /opt/cni/bin || true"), "whether the runtime reads the cniVersions", "ADD and DEL work")

	n.sh(`cp "$TESTBED_ROOT"/.tools/containerd2/* /usr/local/bin/`)
	n.restartRuntime()
	Contains(t, n.sh(checkQuietly), "[add-fails]", "incompatible CNI versions")
}

func TestCheckNamesAPortmapThatCannotWork(t *testing.T) {
	n := bareNode(t, conflist(bridge, HostLocal, `"subnet":"10.88.0.0/24"`))
	n.withPortmap()
	n.copyOurs()
	n.startRuntime()
	n.startsPodsAndPassesCheck()
	n.sh(`mount --bind /dev/null "$(realpath "$(command -v iptables)")"`)
	Contains(t, n.sh(checkQuietly), "[add-fails]", "with a host port", "iptables")
}
