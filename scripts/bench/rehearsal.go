package main

import (
	"fmt"
	"os/exec"
	"time"

	"github.com/ipamlocal/ipam-local/testbed"
)

// rehearsal compares what it adds to check with one real ADD and DEL of the same network.
func (b *bench) rehearsal() {
	const turns = 41
	fmt.Println("| Network | Real ADD and DEL ms | The rehearsal adds ms | Ratio (target 2) |\n|---|---|---|---|")
	for i, main := range []testbed.Binary{testbed.Bridge, testbed.PTP, testbed.Macvlan} {
		top := fmt.Sprintf(`"type":%q,"bridge":"rehearsed0","isGateway":true,"master":%q`, main, testbed.MacvlanParent())
		n := testbed.NewNetwork(b, fmt.Sprintf(`"subnet":"10.6.%d.0/24"`, i)).WithTop(top).Using(main)
		configs := b.TempDir()
		testbed.WriteFile(b, configs+"/net.conf", n.Config())
		// With no plugins there is nothing to rehearse, and check does all the rest.
		check := func(plugins, want string) time.Duration {
			start := time.Now()
			out := testbed.Run(b, exec.Command(testbed.Collector.Path(), "check", "--no-runtime",
				"--cni-conf-dir", configs, "--cni-bin-dir", plugins))
			testbed.Contains(b, out.Stdout, want)
			return time.Since(start)
		}
		var actual, with, without []time.Duration
		none := b.TempDir()
		for range turns {
			ns := testbed.NewNetNS(b)
			start := time.Now()
			n.Call(testbed.Add, "pod", ns).Must(b)
			n.Call(testbed.Del, "pod", ns).Must(b)
			actual = append(actual, time.Since(start))
			ns.Destroy()
			with = append(with, check(testbed.BinDir(), "ADD and DEL work in a rehearsal"))
			without = append(without, check(none, "no pod can start"))
		}
		added := median(with) - median(without)
		r := ratio(added, median(actual))
		fmt.Printf("| `%s` | %.1f | %.1f | %.2f%s |\n", main, ms(median(actual)), ms(added), r, b.target(r <= 2))
	}
}
