package main

import (
	"fmt"
	"net/netip"
	"os/exec"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ipamlocal/ipam-local/testbed"
)

// services returns as many addresses outside every range, as kube-proxy's IPVS mode puts on one interface.
func services(count int) (addrs []string) {
	for i := range count {
		addrs = append(addrs, netip.AddrFrom4([4]byte{172, 20, byte(i >> 8), byte(i)}).String())
	}
	return addrs
}

// addresses measures ADD where the kernel's lists are long.
func (b *bench) addresses() {
	fmt.Println("| Case | Time | ipam-local ms | host-local ms | Ratio | Target |\n|---|---|---|---|---|---|")
	networks := map[testbed.Binary]testbed.Network{}
	for _, plugin := range []testbed.Binary{testbed.Plugin, testbed.HostLocal} {
		networks[plugin] = testbed.NewNetwork(b, ipv4Only).WithTop(onABridge).Using(plugin)
		b.pair(networks[plugin])
	}
	oneADD := func(plugin testbed.Binary) ([]*exec.Cmd, func()) {
		n, pod := networks[plugin], fmt.Sprint("pod-", pods.Add(1))
		return []*exec.Cmd{n.Call(testbed.Add, pod, b.netns).Command()}, func() { n.Del(b, pod) }
	}

	ipvs := testbed.HostInterface(b, "kube-ipvs0")
	testbed.Must(b, testbed.PutOn(ipvs, services(10_000)...))
	b.againstStock("ADD with 10,000 addresses on the host", "CPU", 101, 2, oneADD)
	testbed.Must(b, netlink.LinkDel(ipvs))

	pod := testbed.NewNetNS(b)
	pod.Plug(services(12_000)...)
	b.againstStock("ADD beside a pod with 12,000 addresses", "CPU", 101, 5, oneADD)
	pod.Destroy()

	b.beyondTheIDList()
}

// beyondTheIDList compares a macvlan ADD on either side of the size at which the kernel cuts its list of IDs.
func (b *bench) beyondTheIDList() {
	n := testbed.NewNetwork(b, ipv4Only).WithTop(`"type":"macvlan","master":"` + testbed.MacvlanParent() + `"`)
	var all []*testbed.NetNS
	costAt := func(count int) time.Duration {
		for len(all) < count {
			ns := testbed.NewNetNS(b)
			ns.PlugMacvlan()
			testbed.Must(b, ns.TryAssign(n.Add(b, fmt.Sprint("pod-", pods.Add(1)), ns)))
			all = append(all, ns)
		}
		return b.medianCPU(31, func() []*exec.Cmd {
			return []*exec.Cmd{n.Call(testbed.Add, fmt.Sprint("pod-", pods.Add(1)), b.netns).Command()}
		})
	}
	within := costAt(1100)
	beyond := costAt(1200)
	fmt.Printf("\nA macvlan ADD takes %.1f ms of CPU at 1,100 netns IDs and %.1f at 1,200: %.2f times (target 4)%s\n",
		ms(within), ms(beyond), ratio(beyond, within), b.target(ratio(beyond, within) < 4))
	testbed.DestroyAll(all)
}
