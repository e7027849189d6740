package main

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os/exec"
	"time"

	"github.com/ipamlocal/ipam-local/testbed"
)

const (
	ipv4Only     = `"subnet":"10.4.0.0/16"`
	bothFamilies = `"ranges":[[{"subnet":"10.4.0.0/16"}],[{"subnet":"fd00:4::/64"}]]`
	onABridge    = `"type":"bridge","bridge":"bench0"`
)

// slowestToLastRelease is the target for ADD plus DEL beside up to 250 sandboxes.
const slowestToLastRelease = 1.05

// live measures what it costs to ask the kernel, which grows with the sandboxes and not with the files.
func (b *bench) live() {
	fmt.Println("| Live sandboxes | Families | Floor ms | ipam-local ms | Ratio | To the last release | host-local ms |")
	fmt.Println("|---|---|---|---|---|---|---|")
	var (
		all      []*testbed.NetNS
		networks []testbed.Network
	)
	for _, ipam := range []string{ipv4Only, bothFamilies} {
		for _, plugin := range []testbed.Binary{testbed.Plugin, testbed.LastRelease, testbed.HostLocal} {
			networks = append(networks, testbed.NewNetwork(b, ipam).WithTop(onABridge).Using(plugin))
		}
	}
	for _, count := range []int{0, 110, 250, 1000, 2500} {
		all = b.liveSandboxes(all, count, networks...)
		for i, families := range []string{"IPv4", "both"} {
			n, released, stock := networks[3*i], networks[3*i+1], networks[3*i+2]
			for _, warm := range []testbed.Network{n, released} {
				b.pair(warm)
				b.settle(warm)
			}
			rounds := min(b.rounds, 50_000/max(count, 1))
			times := b.inTurn(rounds, n.Using(testbed.Floor), n, released, stock)
			floor, ours, before, theirs := times[0], times[1], times[2], times[3]
			fmt.Printf("| %d | %s | %.2f | %.2f | %.2f | %.3f%s | %.1f%s |\n", count, families, ms(floor), ms(ours),
				ratio(ours, floor), ratio(ours, before), b.target(count > 250 || ratio(ours, before) <= slowestToLastRelease),
				ms(theirs), b.target(ours <= theirs))
		}
	}
	testbed.DestroyAll(all)
}

// liveSandboxes makes namespaces with a veth and an address of each family, and reserves those in each network.
func (b *bench) liveSandboxes(all []*testbed.NetNS, count int, networks ...testbed.Network) []*testbed.NetNS {
	for i := len(all); i < count; i++ {
		pod, ns := fmt.Sprint("live-", i), testbed.NewNetNS(b)
		v4 := netip.AddrFrom4([4]byte{10, 4, byte(128 + i>>8), byte(i)}).String()
		v6 := fmt.Sprintf("fd00:4::1:%x", i)
		ns.Plug(v4, v6)
		for _, n := range networks {
			if n.Write(b, v4, testbed.Owned(pod)); n.IPAM == bothFamilies {
				n.Write(b, v6, testbed.Owned(pod))
			}
		}
		all = append(all, ns)
	}
	return all
}

// inTurn returns the median time of a pair on each network. They alternate, so that all meet the same machine.
func (b *bench) inTurn(rounds int, networks ...testbed.Network) (medians []time.Duration) {
	times := make([][]time.Duration, len(networks))
	order := rand.New(rand.NewPCG(1, 1)) // a call is quicker or slower by what ran just before it
	for range rounds {
		for _, i := range order.Perm(len(networks)) {
			times[i] = append(times[i], b.pair(networks[i]))
		}
	}
	for _, each := range times {
		medians = append(medians, median(each))
	}
	return medians
}

// contest is one row of the comparison with host-local. It returns the calls to make at once, and what undoes them.
type contest func(plugin testbed.Binary) (calls []*exec.Cmd, undo func())

// againstStock alternates the two plugins, and prints the medians of wall or CPU time.
func (b *bench) againstStock(name, measure string, turns int, target float64, c contest) {
	var times [2][]time.Duration
	for turn := range 2 * turns {
		i := (turn + turn/2) % 2 // each goes first as often as the other
		calls, undo := c([]testbed.Binary{testbed.Plugin, testbed.HostLocal}[i])
		start := time.Now()
		took := b.cpu(calls...)
		if measure == "wall" {
			took = time.Since(start)
		}
		times[i] = append(times[i], took)
		undo()
	}
	ours, theirs := median(times[0]), median(times[1])
	fmt.Printf("| %s | %s | %.1f | %.1f | %.2f%s | %g |\n",
		name, measure, ms(ours), ms(theirs), ratio(ours, theirs), b.target(ratio(ours, theirs) <= target), target)
}

// crowded compares whole calls with host-local's, beside 250 pods and 4,000 tasks.
func (b *bench) crowded() {
	networks := map[testbed.Binary]testbed.Network{
		testbed.Plugin:    testbed.NewNetwork(b, ipv4Only).WithTop(onABridge),
		testbed.HostLocal: testbed.NewNetwork(b, ipv4Only).WithTop(onABridge).Using(testbed.HostLocal),
	}
	all := b.liveSandboxes(nil, busyNamespaces, networks[testbed.Plugin], networks[testbed.HostLocal])
	b.addBallast(1, busyTasks)
	b.pair(networks[testbed.Plugin])
	fmt.Println("| Case | Time | ipam-local ms | host-local ms | Ratio | Target |\n|---|---|---|---|---|---|")

	// adds makes each pod's ADD through main, in a new netns. change adapts the call of pod number i.
	adds := func(count int, main testbed.Binary, change func(c *testbed.Call, i int)) contest {
		return func(plugin testbed.Binary) (calls []*exec.Cmd, undo func()) {
			n, dels, made := networks[plugin], []*exec.Cmd{}, []*testbed.NetNS{}
			for i := range count {
				ns := testbed.NewNetNS(b)
				call := n.Call(testbed.Add, fmt.Sprint("pod-", pods.Add(1)), ns)
				if change(&call, i); main == "" {
					ns.Plug()
				} else {
					call.Binary = main
				}
				calls, made = append(calls, call.Command()), append(made, ns)
				call.Verb, call.Binary = testbed.Del, plugin
				dels = append(dels, call.Command())
			}
			return calls, func() { testbed.DestroyAll(made); b.cpu(dels...) }
		}
	}
	plain := func(*testbed.Call, int) {}
	asking := func(c *testbed.Call, i int) { c.Args += fmt.Sprint(";IP=10.4.64.", i+1) }
	b.againstStock("A whole `bridge` ADD", "wall", 101, 1, adds(1, testbed.Bridge, plain))
	b.againstStock("30 of them at once", "wall", 15, 1, adds(30, testbed.Bridge, plain))
	b.againstStock("An ADD that asks for an address", "CPU", 101, 1.3, adds(1, "", asking))
	b.againstStock("50 of them at once", "wall", 9, 2.5, adds(50, "", asking))
	b.againstStock("Two `macvlan` networks that split a subnet", "CPU", 101, 1.3, b.splitSubnet())
	b.endBallast()
	testbed.DestroyAll(all)
}

// splitSubnet is one ADD on each of two networks that share a parent and a data directory, and have a pod each.
func (b *bench) splitSubnet() contest {
	top, halves := `"type":"macvlan","master":"`+testbed.MacvlanParent()+`"`, map[testbed.Binary][]testbed.Network{}
	for third, plugin := range []testbed.Binary{testbed.Plugin, testbed.HostLocal} {
		n := testbed.NewNetwork(b, "").WithTop(top).Using(plugin)
		for i := range 2 {
			n.Name = fmt.Sprint("half", i)
			n.IPAM = fmt.Sprintf(
				`"subnet":"10.5.%[1]d.0/24","rangeStart":"10.5.%[1]d.%[2]d","rangeEnd":"10.5.%[1]d.%[3]d"`,
				third, 2+120*i, 121+120*i)
			ns := testbed.NewNetNS(b)
			ns.PlugMacvlan()
			testbed.Must(b, ns.TryAssign(n.Add(b, n.Name, ns)))
			halves[plugin] = append(halves[plugin], n)
		}
	}
	return func(plugin testbed.Binary) (calls []*exec.Cmd, undo func()) {
		var dels []*exec.Cmd
		var made []*testbed.NetNS
		for _, n := range halves[plugin] {
			pod, ns := fmt.Sprint("pod-", pods.Add(1)), testbed.NewNetNS(b)
			ns.PlugMacvlan()
			calls, made = append(calls, n.Call(testbed.Add, pod, ns).Command()), append(made, ns)
			dels = append(dels, n.Call(testbed.Del, pod, nil).Command())
		}
		return calls, func() { testbed.DestroyAll(made); b.cpu(dels...) }
	}
}
