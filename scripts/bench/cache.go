package main

import (
	"fmt"
	"os"
	"time"

	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/testbed"
)

// staleCache measures ADDs that heal early, on a node whose libcni has never cleared its cache.
// The first row has the cache's cost alone. The second adds that of asking the kernel about each pod.
func (b *bench) staleCache() {
	const staleEntries = 20_000
	n := testbed.NewNetwork(b, `"subnet":"10.6.0.0/24"`).WithTop(onABridge)
	for i := range staleEntries {
		n.Cache(b, platform.CacheDir, fmt.Sprint("stale-", i), fmt.Sprint("/run/netns/gone-", i), fmt.Sprint("10.6.0.", 2+i%250))
	}
	fmt.Println("| 25 ADDs beside 195 reservations, 5 leaks and 20,000 stale cache entries | CPU ms | Ratio to host-local | The last release's |")
	fmt.Println("|---|---|---|---|")
	for _, sandboxes := range []int{1, 195} {
		var times [3][]time.Duration
		for turn := range 15 {
			i := (turn + turn/3) % 3
			n.Binary, n.DataDir = []testbed.Binary{testbed.Plugin, testbed.LastRelease, testbed.HostLocal}[i], b.TempDir()
			times[i] = append(times[i], b.addOnCrowded(n, sandboxes))
		}
		ours, before, theirs := median(times[0]), median(times[1]), median(times[2])
		fmt.Printf("| In %d netns | %.0f | %.2f%s | %.2f |\n",
			sandboxes, ms(ours), ratio(ours, theirs), b.target(sandboxes > 1 || ours <= theirs), ratio(before, theirs))
	}
	testbed.Must(b, os.RemoveAll(platform.CacheDir+"/results"))
}

// addOnCrowded fills over three quarters of a /24, and returns the CPU time of the next ADDs.
func (b *bench) addOnCrowded(n testbed.Network, sandboxes int) (took time.Duration) {
	const running, leaks, adds = 195, 5, 25
	// With no cooldown, these ADDs do not heal early, and so the first that is measured does.
	filling := n.With(n.IPAM + `,"cooldown":0`)
	_, all := b.startPods(filling, leaks+sandboxes)
	for i := sandboxes; i < running; i++ {
		filling.Add(b, fmt.Sprint("pod-", pods.Add(1)), all[leaks])
	}
	testbed.DestroyAll(all[:leaks])
	for range adds {
		took += b.cpu(n.Call(testbed.Add, fmt.Sprint("pod-", pods.Add(1)), b.netns).Command())
	}
	testbed.DestroyAll(all[leaks:])
	return took
}
