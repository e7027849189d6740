//go:build e2e

package e2e

import (
	"net/netip"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// TestLink has what only the link shows. The tests of package probe have each kind of link, and answers that are malformed or flood.
func TestLink(t *testing.T) {
	current, p := newPair(t)
	current.runCases([]step{
		{"a device has an address", p.device},
		{"a gateway answers for everything", p.gateway},
		{"a switch answers for pods that have ended", p.echo},
		{"a node is fenced by mistake", p.untrueFence},
		{"the socket is denied", p.denied},
		{"a device comes after the spare", p.lateDevice},
	})
}

func (p pair) device() {
	mac := p.sh("cat /sys/class/net/eth1/address")
	p.sh("ip addr add 10.1.0.1/32 dev eth1; ip addr add fd01::2/128 dev eth1 nodad")
	p.makeRange("printer", `"ranges":[[{"subnet":"10.1.0.0/24","rangeEnd":"10.1.0.3","gateway":"none"}],
		[{"subnet":"fd01::/64","rangeEnd":"fd01::3","gateway":"none"}]],"cooldown":"1s"`)
	got := addressesOf(append(p.a.runMany(1, workload{network: "printer"}), p.b.runMany(1, workload{network: "printer"})...))
	Equal(p.t, got+" has a device's", strings.Contains(got, "10.1.0.1") || strings.Contains(got, "fd01::2"), false)
	p.b.refuses(workload{name: "late", network: "printer"}, "1 occupied on the link (10.1.0.1 by "+mac, "probe: false")
	p.b.refuses(workload{name: "asks", network: "printer", args: ";IP=10.1.0.1"}, "in use by "+mac)
	p.await("kubectl get ipamleases | grep -c 'Occupied .*" + mac + "' | grep -x 2")
	p.awaitIn("/api/v1/namespaces/default/events", `"reason":"Occupied"`, mac)
	Contains(p.t, p.ipam("check"), "occupied on the link", mac)
	Contains(p.t, p.metrics(), `ipam_monitor_shared_addresses{range="printer",state="occupied",zone=""} 1`)
	p.lacks("ip -4 neigh show dev eth1", "lladdr")

	// A new leaser asks at once, and not only after a minute.
	p.sh("ip addr del 10.1.0.1/32 dev eth1; ip addr del fd01::2/128 dev eth1")
	for _, h := range []*host{p.a, p.b} {
		h.kill(h.leaser)
		h.startLeaser()
	}
	Equal(p.t, "once the device has gone", p.b.run(workload{name: "late", network: "printer"}).addrs, "10.1.0.1 fd01::2")
}

func (p pair) gateway() {
	p.sh("ip route add local 10.2.0.0/24 dev eth1")
	p.makeRange("proxied", first(4, 2))
	for range 4 {
		Contains(p.t, p.a.attempt(workload{name: generatedName(), network: "proxied"}).addrs, "10.2.0.")
	}
	p.awaitIn(ours+"ipamranges/proxied", "as a proxy does", `"reason":"InDoubt"`)
}

func (p pair) echo() {
	p.makeRange("echoed", first(2, 3)+`,"cooldown":0,"sticky":"1h"`)
	db, web := p.a.run(workload{name: "db-0", network: "echoed"}), p.a.runMany(1, workload{network: "echoed"})[0]
	end(db, web)
	p.sh("ip addr add 10.3.0.1/32 dev eth1; ip addr add 10.3.0.2/32 dev eth1")
	p.a.patchNode(`{"spec":{"unschedulable":true}}`)
	defer p.a.patchNode(`{"spec":{"unschedulable":false}}`)
	p.awaitIn(ours+"ipamranges/echoed", "10.3.0.1-10.3.0.2")
	p.restartMonitor()
	Equal(p.t, "the sticky pod's address", p.b.run(workload{name: "db-0", network: "echoed"}).addrs, db.addrs)
	Equal(p.t, "the other", addressesOf(p.b.runMany(1, workload{network: "echoed"})), web.addrs)
}

func (p pair) untrueFence() {
	p.makeRange("fenced", first(3, 4)+`,"cooldown":0`)
	alive := p.addHost("alive")
	pods := alive.runMany(2, workload{network: "fenced"})
	alive.cutOff()
	Contains(p.t, p.await(p.release.cluster+"/kubectl-ipam fence alive --yes"), "fenced 2 leases")
	p.awaitGone(leasesOn("alive"), `"address"`)
	p.a.runMany(1, workload{network: "fenced"})
	p.a.refuses(workload{name: "late", network: "fenced"}, "2 occupied")

	alive.reconnect()
	p.awaitIn(leasesOn("alive"), pods[0].addrs, pods[1].addrs)
	p.awaitGone(ours+"ipamfences", "alive")
	p.awaitRow("fenced", "3 +3 +0 +0 +0 +0 +0 +true +0 +0 +0 +0 ")
}

func (p pair) denied() {
	p.makeRange("denied", first(9, 5))
	p.b.kill(p.b.leaser)
	p.b.leaser = p.b.daemon("leaser", "setpriv --bounding-set -all,+net_admin "+p.release.cluster+"/ipam-leaser --in-container --node n2")
	p.b.runMany(1, workload{network: "denied"})
	p.awaitIn(ours+"ipamranges/denied", "on n2 ask on eth1", "operation not permitted")

	// These are the two that the chart gives it.
	p.b.kill(p.b.leaser)
	p.b.leaser = p.b.daemon("leaser", "setpriv --bounding-set -all,+net_admin,+net_raw "+p.release.cluster+"/ipam-leaser --in-container --node n2")
	p.sh("ip addr add 10.5.0.9/32 dev eth1")
	p.b.refuses(workload{name: "asks", network: "denied", args: ";IP=10.5.0.9"}, "on the link")
	p.awaitIn(ours+"ipamranges/denied", `"reason":"Probing"`)
}

// lateDevice also has a pod that got its address unasked, as one of many that start at once does.
func (p pair) lateDevice() {
	p.makeRange("later", first(20, 6))
	pod := p.a.runMany(1, workload{network: "later"})[0]
	p.awaitRow("later", "20 +1 +2 ")
	p.a.await("! grep -r unconfirmed /run/ipam-local/leases/later")
	p.a.kill(p.a.leaser)
	p.a.sh(`sed -i 's/^{/{"needsProbe":true,/' /run/ipam-local/leases/later/later/` + pod.addrs)
	p.sh("for i in 1 2 3; do ip addr add 10.6.0.$i/32 dev eth1; done")
	p.a.startLeaser()
	p.awaitRow("later", "20 +1 +2 .* true +10.6.0.1 is leased to node n1, and .* on the link has it too.* 1 +2 +0$")
	next := netip.MustParseAddr(p.a.runMany(1, workload{network: "later"})[0].addrs)
	Equal(p.t, next.String()+" is none of the device's", netip.MustParseAddr("10.6.0.3").Less(next), true)
}
