package main_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// inRootlessEngine runs a script in new user, mount and network namespaces, as such an engine's service does. In
// it, start makes a netns and sends the ADD of one container, and crash ends that netns with no DEL.
func inRootlessEngine(t *testing.T, n Network, script string) string {
	t.Helper()
	add := n.WithTop(`"type":"bridge"`).Call(Add, "web", nil).Command()
	const steps = `config=$(cat)
		start() {
			unshare --net sleep 60 >/dev/null 2>&1 & pid=$!
			while [ /proc/$pid/ns/net -ef /proc/self/ns/net ]; do :; done
			printf %s "$config" | CNI_NETNS=/proc/$pid/ns/net "$0"
		}
		crash() { kill $pid; wait; sleep 0.5; }
	`
	// podman's pause process is in the engine's user namespace, and in the machine's netns.
	const engine = `sleep 60 >/dev/null 2>&1 & unshare --mount --net sh -c "$0" "$1"; kill $!`
	cmd := exec.Command("unshare", "--user", "--map-root-user", "sh", "-c", engine, steps+script, Bridge.Path())
	cmd.Env, cmd.Stdin = append(add.Env, "PATH="+os.Getenv("PATH")), add.Stdin
	return Run(t, cmd).String()
}

func TestRootlessContainerStartsAgainUnderItsID(t *testing.T) {
	out := inRootlessEngine(t, NewNetwork(t, small), "start; crash; start; crash")
	Equal(t, out, strings.Count(out, `"address": "10.0.0.2/`), 2)
}

func TestRootlessContainerStartsAfterItsEngineRestarts(t *testing.T) {
	n := NewNetwork(t, small)
	Contains(t, inRootlessEngine(t, n, "start; crash"), "10.0.0.2/")
	Equal(t, "its verdict", RunReport(t, n.Collector("--no-runtime", "--grace=0s")).Of("10.0.0.2"), "leaked/released")
	Contains(t, inRootlessEngine(t, n, "start; crash"), "10.0.0.2/")
}

func TestRootlessEngineHealsAfterAReboot(t *testing.T) {
	n := NewNetwork(t, single)
	Contains(t, inRootlessEngine(t, n, "start; crash"), "10.0.0.2/")
	NewBootID(t)
	Contains(t, inRootlessEngine(t, n, "export CNI_CONTAINERID=another; start; crash"), "10.0.0.2/")
}
