package main_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestMain(m *testing.M) { MainInShards(m) }

const (
	// small has the usable addresses .2 to .6.
	small    = `"subnet":"10.0.0.0/29"`
	allSmall = "10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5 10.0.0.6"
	dual     = `"ranges":[[{"subnet":"10.0.0.0/29"}],[{"subnet":"fd00::/125"}]]`
	noCool   = `,"cooldown":0`
	// single has one usable address, .2.
	single = `"subnet":"10.0.0.0/30"`
)

// fill starts the pods p2 to p6, each in a real netns, on the five addresses of small.
func fill(t *testing.T, n Network) (namespaces []*NetNS) {
	t.Helper()
	for i := 2; i <= 6; i++ {
		ns := NewNetNS(t)
		Contains(t, n.Add(t, fmt.Sprint("p", i), ns), fmt.Sprint("10.0.0.", i))
		namespaces = append(namespaces, ns)
	}
	return namespaces
}

func refused(t *testing.T, c Call, code uint, parts ...string) Reply {
	t.Helper()
	reply := c.Run(t)
	Equal(t, "the code of "+reply.Stdout, reply.Code, code)
	Contains(t, reply.Msg+" | "+reply.Details, parts...)
	return reply
}

func asking(c Call, addr string) Call { c.Args += ";IP=" + addr; return c }

func TestCommandLine(t *testing.T) {
	run := func(binary string, args ...string) Outcome { return Run(t, exec.Command(binary, args...)) }
	Contains(t, run(Plugin.Path(), "--version").Stdout, "ipam-local version")
	Contains(t, run(Plugin.Path(), "--help").Stdout, "ipam-local gc")
	Contains(t, run(Plugin.Path()).Stderr, "0.1.0", "1.1.0")
	Equal(t, "status of a wrong argument", run(Plugin.Path(), "frob").Status, 2)
	Contains(t, run(Plugin.Path(), "gc", "--version").Stdout, "ipam-gc version")
	Equal(t, "status of ipam-gc", run(Plugin.Path(), "gc", "--frob").Status, 2)

	// Away from ipam-gc and under host-local's name.
	renamed := filepath.Join(t.TempDir(), "host-local")
	binary, err := os.ReadFile(Plugin.Path())
	Must(t, err)
	Must(t, os.WriteFile(renamed, binary, 0o755))
	t.Setenv("PATH", "/nowhere")
	Contains(t, run(renamed, "gc").String(), "exit 1", "ipam-gc is neither beside")
	t.Setenv("PATH", BinDir())
	Contains(t, run(renamed, "gc", "--version").Stdout, "ipam-gc version")

	add := NewNetwork(t, small).Using(HostLocal).Call(Add, "a", nil).Command()
	add.Path = renamed
	Contains(t, Run(t, add).Stdout, "10.0.0.2/29")
}

// Each of these packages would add to the cost of every CNI call.
func TestPluginStaysLight(t *testing.T) {
	list := exec.Command("go", "list", "-deps", "./plugins/ipam-local")
	list.Dir = Root()
	deps := Run(t, list).Stdout
	Contains(t, deps, "pkg/skel")
	for _, heavy := range []string{"grpc", "libcni", "opentelemetry", "net/http", "crypto/sha256", "prometheus", "cobra", "testbed"} {
		Equal(t, "imports "+heavy, strings.Contains(deps, heavy), false)
	}
}
