// Command demo leaks some addresses and collects them, with the real bridge plugin,
// in private namespaces.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/testbed"
)

// stage is a testbed.T whose namespaces do all the cleaning up.
type stage struct{ *log.Logger }

func (stage) Helper()         {}
func (stage) Cleanup(func())  {}
func (stage) TempDir() string { return os.TempDir() }

type pod struct {
	name, addr string
	netns      *testbed.NetNS
}

func main() {
	testbed.Main(func() int {
		demo(stage{log.New(os.Stderr, "demo failed: ", 0)})
		return 0
	})
}

func demo(t stage) {
	network := testbed.Network{
		Binary: testbed.Bridge, Name: "demo", Version: "1.0.0", DataDir: store.DefaultDataDir,
		Top: `"type":"bridge","bridge":"demo0","isGateway":true`, IPAM: `"subnet":"10.88.0.0/28"`,
	}
	start := func(name string) pod {
		p := pod{name: name, netns: testbed.NewNetNS(t)}
		p.addr = network.Add(t, name, p.netns)
		fmt.Printf("  %-6s %s\n", name, p.addr)
		return p
	}
	// The demo has no container runtime, and its pods are seconds old.
	collector := func(args ...string) {
		args = append(args, "--no-runtime", "--grace", "0s")
		fmt.Println("\n$ ipam-gc", strings.Join(args, " "))
		cmd := exec.Command(testbed.Collector.Path(), args...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		testbed.Must(t, cmd.Run())
	}

	fmt.Println("1. Start six pods with bridge and ipam-local.")
	var pods []pod
	for _, name := range []string{"web-1", "job-1", "web-2", "job-2", "db-1", "job-3"} {
		pods = append(pods, start(name))
	}

	fmt.Println("\n2. The three jobs end, and their DELs are lost.")
	var freed []string
	pods = slices.DeleteFunc(pods, func(p pod) bool {
		if !strings.HasPrefix(p.name, "job") {
			return false
		}
		p.netns.Destroy()
		freed = append(freed, p.addr)
		return true
	})
	collector("--dry-run")

	fmt.Println("\n3. Collect.")
	collector()
	collector("status")

	fmt.Println("\n4. The live pods kept their addresses, and reach each other.")
	files := network.Reservations(t)
	testbed.Equal(t, "reservations", len(files), len(pods))
	for i, p := range pods {
		from := pods[(i+1)%len(pods)]
		testbed.Equal(t, "the file of "+p.addr, files[p.addr], testbed.Owned(p.name))
		testbed.Must(t, from.netns.Reach(p.netns, p.addr))
		fmt.Printf("  %-6s %s is still reserved, and answers %s\n", p.name, p.addr, from.name)
	}

	fmt.Println("\n5. The freed addresses cool for 30 s, so a new pod gets none of them.")
	testbed.Equal(t, "reused", slices.Contains(freed, start("web-3").addr), false)
}
