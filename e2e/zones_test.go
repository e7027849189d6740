//go:build e2e

package e2e

import (
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// racks is a light cluster with a node in each of two.
type racks struct {
	*light
	a, b *host
}

func TestRacksAndTenants(t *testing.T) {
	current := &stepT{t, t}
	l := newLight(current, thisRelease())
	r := racks{l, l.addHost("n1", `"labels":{"rack":"a"}`), l.addHost("n2", `"labels":{"rack":"b"}`)}
	current.runCases([]step{
		{"each rack has its subnet", r.ownSubnets},
		{"a router joins them", r.routed},
		{"a node is moved", r.relabel},
		{"a sticky pod goes to another rack and back", r.sticky},
		{"only some namespaces are admitted", r.tenants},
	})
}

func rackSpec(n string) string {
	return `"cooldown":0,"ranges":[[{"subnet":"10.` + n + `.1.0/24","rangeEnd":"10.` + n + `.1.3","nodeSelector":{"rack":"a"}},
		{"subnet":"10.` + n + `.2.0/24","rangeEnd":"10.` + n + `.2.9","nodeSelector":{"rack":"b"}}]]`
}

func (r racks) ownSubnets() {
	r.makeRange("racks", rackSpec("1"))
	Contains(r.t, r.a.runMany(2, workload{network: "racks"})[1].answer, "10.1.1.3/24", `"10.1.1.1"`)
	r.a.refuses(workload{name: "late", network: "racks"}, "no IP addresses available")
	Contains(r.t, r.b.runMany(1, workload{network: "racks"})[0].answer, "10.1.2.2/24", `"10.1.2.1"`)
	r.awaitIn(ours+"ipamranges/racks", "it is full for the nodes with the labels {rack=a}")
	r.b.refuses(workload{name: "asks", network: "racks", args: ";IP=10.1.1.2"}, "10.1.1.2")
	r.await("busybox wget -qO- http://127.0.0.1:10383/metrics | grep 'zone=\"rack=b\"'")

	unlabelled := r.addHost("n3")
	unlabelled.refuses(workload{name: "nowhere", network: "racks"}, "selects node n3", "rack=a")
	unlabelled.retire()
}

// routed has the API server's machine as the router. One config serves both racks, and each node's "rack" is on its own link.
func (r racks) routed() {
	r.makeRange("routed", rackSpec("5"))
	r.sh("ip addr add 10.5.1.1/24 dev eth1; ip addr add 10.5.2.1/24 dev eth2; echo 1 >/proc/sys/net/ipv4/ip_forward")
	r.a.sh("ip link property add dev eth1 altname rack")
	r.b.sh("ip link property add dev eth2 altname rack")
	pod := workload{network: "routed", main: `"type":"macvlan","master":"rack"`, ipam: `"routes":[{"dst":"10.5.0.0/16"}],`}
	inA, inB := r.a.runMany(1, pod)[0], r.b.runMany(1, pod)[0]
	r.a.await("ip netns exec " + inA.sandbox + " busybox ping -c1 -W1 " + inB.addrs)
	r.b.await("ip netns exec " + inB.sandbox + " busybox ping -c1 -W1 " + inA.addrs)
	r.t.Log(r.sh("kubectl get ipamleases --field-selector spec.range=routed; kubectl get ipamrange routed -o jsonpath='{.status.zones}'"))
}

func (r racks) relabel() {
	r.makeRange("moved", rackSpec("2"))
	h := r.addHost("moved", `"labels":{"rack":"b"}`)
	old := h.runMany(1, workload{network: "moved"})[0]
	r.awaitIn(leasesOn("moved"), `"Spare"`)
	h.patchNode(`{"metadata":{"labels":{"rack":"a"}}}`)
	r.awaitGone(leasesOn("moved"), "10.2.2.3")
	Contains(r.t, h.runMany(1, workload{network: "moved"})[0].addrs, "10.2.1.")
	r.awaitIn(leasesOn("moved"), old.addrs)
	end(old)
	r.awaitGone(leasesOn("moved"), "10.2.2.")
	h.retire()
}

func (r racks) sticky() {
	r.makeRange("db", rackSpec("3")+`,"sticky":"1h"`)
	db := workload{name: "db-0", network: "db"}
	r.b.runMany(1, workload{network: "db"})
	home := r.b.run(db)
	end(home)
	away := r.a.run(db)
	Contains(r.t, away.addrs, "10.3.1.")
	end(away)
	Equal(r.t, "its address in its first rack", r.b.run(db).addrs, home.addrs)
}

func (r racks) tenants() {
	r.addNamespace("blue", `"team":"blue"`)
	r.addNamespace("red", `"team":"red"`)
	r.makeRange("blue", first(20, 4)+`,"sticky":"1h","namespaceSelector":{"matchLabels":{"team":"blue"}}`)
	running := r.a.runMany(1, workload{network: "blue", namespace: "blue"})[0]
	r.awaitIn(leasesOf("blue"), `"Spare"`)
	intruder := workload{name: "intruder", network: "blue", namespace: "red"}
	r.a.refuses(intruder, "blue", "red")
	r.t.Log(r.a.attempt(intruder).answer)
	r.a.refuses(workload{name: "asks", network: "blue", namespace: "red", args: ";IP=10.4.0.19"}, "blue", "red")
	// A pod can write its own args.cni, and the runtime's word still counts.
	intruder.top = `"args":{"cni":{"K8S_POD_NAMESPACE":"blue"}},`
	r.a.refuses(intruder, "blue", "red")

	r.must("PATCH", "/api/v1/namespaces/red", `{"metadata":{"labels":{"team":"blue"}}}`)
	r.a.run(intruder)
	r.must("PATCH", "/api/v1/namespaces/blue", `{"metadata":{"labels":{"team":"gone"}}}`)
	r.a.await("! find /run/ipam-local/namespaces -type f -name blue | grep .")
	r.a.refuses(workload{name: "late", network: "blue", namespace: "blue"}, "namespace")
	Equal(r.t, "the running pod has its lease", strings.Contains(r.must("GET", leasesOf("blue"), ""), `"`+running.addrs+`"`), true)
}
