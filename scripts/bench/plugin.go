package main

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ipamlocal/ipam-local/testbed"
)

var pods atomic.Int64

// pair times one ADD and one DEL of a new pod, as whole processes.
func (b *bench) pair(n testbed.Network) time.Duration {
	pod := fmt.Sprint("pod-", pods.Add(1))
	add, del := n.Call(testbed.Add, pod, b.netns).Command(), n.Call(testbed.Del, pod, b.netns).Command()
	start := time.Now()
	added, addErr := add.Output()
	deleted, delErr := del.Output()
	took := time.Since(start)
	if addErr != nil || delErr != nil {
		b.Fatal(string(added), string(deleted), addErr, delErr)
	}
	return took
}

// againstFloor alternates the two, so that both meet the same machine.
func (b *bench) againstFloor(n testbed.Network, before func()) (floor, ours time.Duration) {
	var floors, times []time.Duration
	for range b.rounds {
		before()
		floors, times = append(floors, b.pair(n.Using(testbed.Floor))), append(times, b.pair(n))
	}
	return median(floors), median(times)
}

func (b *bench) sizes() {
	fmt.Println("| Held | Floor ms | ipam-local ms | Ratio | host-local ms | Ratio | " +
		"ipam-local MiB (target 1.25 times) | host-local MiB |")
	fmt.Println("|---|---|---|---|---|---|---|---|")
	for _, held := range []int{110, 250, 2500, 25000} {
		c := contents{subnet: "10.0.0.0/16", held: held}
		n, stock := b.network(testbed.Plugin, c), b.network(testbed.HostLocal, c)
		floor, ours := b.againstFloor(n, func() {})
		var theirs []time.Duration
		for range max(min(b.rounds, 200_000/held), 5) {
			theirs = append(theirs, b.pair(stock))
		}
		oursMiB, theirsMiB := b.pairMemory(n), b.pairMemory(stock)
		fmt.Printf("| %d | %.2f | %.2f | %.2f | %.1f%s | %.1f | %.1f%s | %.1f |\n", held, ms(floor), ms(ours),
			ratio(ours, floor), ms(median(theirs)), b.target(ours <= median(theirs)),
			ratio(median(theirs), floor), oursMiB, b.target(oursMiB <= 1.25*theirsMiB), theirsMiB)
	}
}

// pairMemory is the larger peak of an ADD and a DEL, averaged over several pairs.
func (b *bench) pairMemory(n testbed.Network) (mib float64) {
	const samples = 5
	for range samples {
		mib += max(b.peakMiB(n.Call(testbed.Add, "memory", b.netns).Command(), 0),
			b.peakMiB(n.Call(testbed.Del, "memory", b.netns).Command(), 0)) / samples
	}
	return mib
}

func (b *bench) cliffs() {
	fmt.Println("| Case | Floor ms | ipam-local ms | Ratio |\n|---|---|---|---|")
	const longCooldown, noCooldown = `,"cooldown":"1h"`, `,"cooldown":0`
	for _, c := range []struct {
		name string
		contents
		// cursor, if set, is put back before each ADD.
		cursor string
	}{
		{"/16 with 1 address free", contents{subnet: "10.0.0.0/16", held: 65532, extra: noCooldown}, ""},
		{"/16 with 500 free, scattered",
			contents{subnet: "10.0.0.0/16", held: 65030, gapEvery: 130, extra: noCooldown}, ""},
		{"/64 with 250 held", contents{subnet: "fd00::/64", held: 250}, ""},
		{"10,000 cooling", contents{subnet: "10.0.0.0/16", cooling: 10000, held: 250, extra: longCooldown}, ""},
		{"10,000 cooling, all just ahead of the cursor",
			contents{subnet: "10.0.0.0/16", cooling: 10000, held: 250, extra: longCooldown}, "10.0.0.1"},
	} {
		n := b.network(testbed.Plugin, c.contents)
		floor, ours := b.againstFloor(n, func() {
			if c.cursor != "" {
				n.Write(b, "last_reserved_ip.0", c.cursor)
			}
		})
		fmt.Printf("| %s | %.2f | %.2f | %.2f |\n", c.name, ms(floor), ms(ours), ratio(ours, floor))
	}
}

func (b *bench) concurrent() {
	const callers, each, turns = 64, 8, 3
	c := contents{subnet: "10.0.0.0/16", held: 250}
	networks := []testbed.Network{b.network(testbed.Plugin, c), b.network(testbed.HostLocal, c)}
	var took [2]time.Duration
	for range turns {
		for i, n := range networks {
			var all sync.WaitGroup
			start := time.Now()
			for range callers {
				all.Go(func() {
					for range each {
						b.pair(n)
					}
				})
			}
			all.Wait()
			took[i] += time.Since(start)
		}
	}
	rate := func(d time.Duration) float64 { return callers * each * turns / d.Seconds() }
	fmt.Printf("64 callers, 250 held: ipam-local %.0f pairs/s, host-local %.0f pairs/s, ratio %.2f (target 2)%s\n",
		rate(took[0]), rate(took[1]), ratio(took[1], took[0]), b.target(ratio(took[1], took[0]) >= 2))
}
