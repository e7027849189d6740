package main

import (
	"fmt"
	"os/exec"
	"strings"

	"github.com/ipamlocal/ipam-local/testbed"
)

// scaling runs each case at a tenth of their size and at all of it. A cost that is the
// sum of two sizes grows tenfold, and one that is their product a hundredfold.
func (b *bench) scaling() {
	fmt.Println("| Case | A tenth, CPU ms | All, CPU ms | Ratio (linear is 10, and the target 15) |\n|---|---|---|---|")
	for _, c := range []struct {
		name    string
		arrange func(divisor int) func() *exec.Cmd
	}{
		{"A dry run, 5,000 networks and 50,000 cache entries", b.manyNetworks},
		{"`status`, 1,024 range sets and 65,536 excludes", b.manySets},
		{"`check`, 5,000 configs and 5,000 routes", b.manyConfigs},
	} {
		measure := func(divisor int) float64 {
			command := c.arrange(divisor)
			return ms(b.medianCPU(3, func() []*exec.Cmd { return []*exec.Cmd{command()} }))
		}
		tenth, all := measure(10), measure(1)
		fmt.Printf("| %s | %.0f | %.0f | %.1f%s |\n", c.name, tenth, all, all/tenth, b.target(all/tenth <= 15))
	}

	fmt.Println("\n| Refusing 16 MiB of | Peak MiB (target 100) |\n|---|---|")
	for _, list := range []struct{ key, item string }{{"exclude", `"::"`}, {"ranges", `[]`}, {"routes", `{}`}} {
		n := testbed.NewNetwork(b, `"subnet":"10.0.0.0/24","`+list.key+`":[`+strings.Repeat(list.item+",",
			(16<<20-1000)/(len(list.item)+1))+list.item+`]`)
		testbed.Contains(b, n.Call(testbed.Add, "a", nil).Run(b).Msg, "the limit is")
		peak := b.peakMiB(n.Call(testbed.Add, "a", nil).Command(), 1)
		fmt.Printf("| `%s` | %.0f%s |\n", list.key, peak, b.target(peak < 100))
	}
}

func (b *bench) manyNetworks(divisor int) func() *exec.Cmd {
	dir := testbed.Tmpfs(b, "nr_inodes=0")
	n := testbed.Network{Binary: testbed.HostLocal, Version: "1.0.0", DataDir: dir + "/networks",
		IPAM: `"subnet":"10.0.0.0/24"`}
	for i := range 5000 / divisor {
		n.Name = fmt.Sprint("net", i)
		n.Write(b, "10.0.0.2", testbed.Owned(n.Name+"-0"))
		for j := range 10 {
			n.Cache(b, dir, fmt.Sprint(n.Name, "-", j), "/run/netns/gone", fmt.Sprint("10.0.0.", 2+j))
		}
	}
	runtime := testbed.NewRuntime(b)
	return func() *exec.Cmd { return n.Collector("--dry-run", runtime.Flag(), "--cni-cache-dir", dir) }
}

func (b *bench) manySets(divisor int) func() *exec.Cmd {
	var sets, excludes []string
	for i := range 1024 / divisor {
		sets = append(sets, fmt.Sprintf(`[{"subnet":"10.%d.%d.0/24"}]`, i/256, i%256))
		for j := range 64 {
			excludes = append(excludes, fmt.Sprintf(`"10.%d.%d.%d"`, i/256, i%256, 10+2*j))
		}
	}
	n := testbed.NewNetwork(b, `"ranges":[`+strings.Join(sets, ",")+`],"exclude":[`+strings.Join(excludes, ",")+`]`)
	n.Add(b, "a", b.netns)
	return func() *exec.Cmd { return n.Collector("status", "--no-runtime") }
}

// manyConfigs adds the routes to the benchmark's own netns.
func (b *bench) manyConfigs(divisor int) func() *exec.Cmd {
	dir, link := b.TempDir(), fmt.Sprint("lan", divisor)
	routes := "link add " + link + " up type bridge\n"
	for i := range 5000 / divisor {
		testbed.WriteFile(b, fmt.Sprintf("%s/%d.conflist", dir, i),
			fmt.Sprintf(`{"cniVersion":"1.0.0","name":"n%d","plugins":[
			{"type":"ptp","ipam":{"type":"host-local","subnet":"10.%d.%d.0/24"}}]}`, i, 100+i/256, i%256))
		routes += fmt.Sprintf("route replace 172.%d.%d.0/24 dev %s\n", i/256, i%256, link)
	}
	add := exec.Command("ip", "-batch", "-")
	add.Stdin = strings.NewReader(routes)
	testbed.Must(b, add.Run())
	return func() *exec.Cmd {
		return exec.Command(testbed.Collector.Path(), "check", "--no-runtime", "--cni-conf-dir", dir, "--ignore",
			"no-plugin,no-collector")
	}
}
