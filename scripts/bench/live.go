package main

import (
	"fmt"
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

// live measures what it costs to ask the kernel, which grows with the sandboxes and not with the files.
func (b *bench) live() {
	fmt.Println("| Live sandboxes | Families | Floor ms | ipam-local ms | Ratio | Target | host-local ms |")
	fmt.Println("|---|---|---|---|---|---|---|")
	var (
		all      []*testbed.NetNS
		networks []testbed.Network
		extra    = map[int]time.Duration{}
	)
	for _, ipam := range []string{ipv4Only, bothFamilies} {
		n := testbed.NewNetwork(b, ipam).WithTop(onABridge)
		networks = append(networks, n, testbed.NewNetwork(b, ipam).Using(testbed.HostLocal))
	}
	targets := map[int]float64{0: 1.3, 110: 1.45, 250: 1.75}
	for _, count := range []int{0, 110, 250, 1000, 2500} {
		all = b.liveSandboxes(all, count, networks...)
		for i, families := range []string{"IPv4", "both"} {
			n, stock := networks[2*i], networks[2*i+1]
			b.pair(n)
			b.settle(n)
			rounds := min(b.rounds, 50_000/max(count, 1))
			times := b.inTurn(rounds, n.Using(testbed.Floor), n, stock)
			floor, ours, theirs, target := times[0], times[1], times[2], ""
			if i == 0 {
				if extra[count] = ours - floor; targets[count] > 0 {
					target = fmt.Sprint(targets[count], b.target(ratio(ours, floor) <= targets[count]))
				}
			}
			fmt.Printf("| %d | %s | %.2f | %.2f | %.2f | %s | %.1f%s |\n", count, families, ms(floor), ms(ours),
				ratio(ours, floor), target, ms(theirs), b.target(ours <= theirs || i > 0))
		}
	}
	growth := ratio(extra[2500], extra[250])
	fmt.Printf("\nFrom 250 to 2,500 the cost over the floor grows %.1f times (linear is 10, and the target 15)%s\n",
		growth, b.target(growth <= 15))
	testbed.DestroyAll(all)
}

// inTurn returns the median time of a pair on each network. They alternate, so that all meet the same machine.
func (b *bench) inTurn(rounds int, networks ...testbed.Network) (medians []time.Duration) {
	times := make([][]time.Duration, len(networks))
	for range rounds {
		for i, n := range networks {
			times[i] = append(times[i], b.pair(n))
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
	fmt.Printf("| %s | %s | %.1f | %.1f | %.2f%s | %.0f |\n",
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
	b.againstStock("An ADD that asks for an address", "CPU", 51, 2, adds(1, "", asking))
	b.againstStock("50 of them at once", "wall", 9, 2, adds(50, "", asking))
	b.againstStock("Two `macvlan` networks that split a subnet", "CPU", 51, 2, b.splitSubnet())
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
