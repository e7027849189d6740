//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// pair is a light cluster with two nodes.
type pair struct {
	*light
	a, b *host
}

func newPair(t *testing.T) (*stepT, pair) {
	current := &stepT{t, t}
	l := newLight(current, chosenRelease())
	return current, pair{l, l.addHost("n1"), l.addHost("n2")}
}

// TestBooks has what the cluster's own objects show, with the link left unasked.
func TestBooks(t *testing.T) {
	current, p := newPair(t)
	current.runCases([]step{
		{"a range is renamed", p.renameRange},
		{"one subnet on two links", p.twoLinks},
		{"Nodes and routers", p.nodesAndRouters},
		{"running pods and pools", p.podsAndPools},
		{"a wider mask", p.widerMask},
		{"two tenants' networks with one name", p.oneName},
		{"what check finds", p.checkFinds},
	})
}

func (p pair) renameRange() {
	spec := first(6, 1) + `,"cooldown":0` + withoutProbe(p.release)
	p.makeRange("storage", spec)
	old := p.a.runMany(3, workload{network: "storage", isHidden: true})
	p.makeRange("storage-v2", spec)
	p.b.runMany(1, workload{network: "storage", sharedRange: "storage-v2"})
	old = append(old, p.b.runMany(1, workload{network: "storage", isHidden: true})...)
	p.awaitIn(ours+"ipamranges/storage", `"reason":"SharesAddresses"`, "spec.link")
	p.sh("kubectl delete ipamrange storage --wait=false")
	p.b.runMany(1, workload{network: "storage", sharedRange: "storage-v2"})
	p.b.refuses(workload{name: "late", network: "storage", sharedRange: "storage-v2"}, "6 used")
	checked := p.ipam("check")
	Contains(p.t, checked, "warning: the IPAMRange storage is being deleted")
	Equal(p.t, "it advises an edit", strings.Contains(checked, "kubectl edit"), false)
	end(old...)
	p.a.runMany(4, workload{network: "storage", sharedRange: "storage-v2"})
	p.awaitGone(ours+"ipamranges", `"name":"storage"`)
}

// twoLinks begins as a cluster of the last release may be: with running pods of both ranges on one address.
func (p pair) twoLinks() {
	spec := first(5, 2) + `,"cooldown":0` + withoutProbe(p.release)
	p.makeRange("red", spec+`,"link":"vlan-10"`)
	p.makeRange("blue", spec+`,"link":"vlan-20"`)
	p.a.runMany(5, workload{network: "red", isHidden: true})
	end(p.a.runMany(5, workload{network: "blue", link: "eth2", isHidden: true})...)
	p.b.runMany(5, workload{network: "blue", link: "eth2", isHidden: true})

	p.makeRange("red", spec)
	p.makeRange("blue", spec)
	p.awaitRow("blue", "5 +5 .* true +10.2.0.1 is leased in the IPAMRange red too; .* give each a spec.link")
	p.lacks("kubectl get ipamranges red blue; kubectl get ipamleases", "delete", "Conflict")
}

func (p pair) nodesAndRouters() {
	p.makeRange("lan", `"ranges":[[{"subnet":"10.77.0.0/24","rangeStart":"10.77.0.11","rangeEnd":"10.77.0.15"}]],"cooldown":0`+withoutProbe(p.release))
	routed := workload{network: "lan", ipam: `"routes":[{"dst":"192.168.0.0/16","gw":"10.77.0.13"}],`}
	Equal(p.t, "the pods' addresses", addressesOf(append(p.a.runMany(1, routed), p.b.runMany(1, workload{network: "lan"})...)), "10.77.0.14 10.77.0.15")
	p.b.refuses(workload{name: "late", network: "lan"}, "5 used")
	p.b.refuses(workload{name: "thief", network: "lan", args: ";IP=10.77.0.11"}, "in use by the Node n1")
	p.b.run(workload{name: "router", network: "lan", args: ";IP=10.77.0.13"})
}

// foreignPod is one that has its address from another IPAM, on no interface.
func (h *host) foreignPod(name, network, addr string) *workload {
	l := h.l
	w := &workload{name: name, namespace: "default", network: network, link: "eth1", ifName: "net1", host: h, addrs: addr, sandbox: "none"}
	w.uid = uidIn(l.must("POST", "/api/v1/namespaces/default/pods", `{"metadata":{"name":"`+name+`"},"spec":{"nodeName":"`+h.name+`","containers":[{"name":"a","image":"a"}]}}`))
	l.annotate(w)
	l.hold(w)
	return w
}

const ippools = "/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/kube-system/ippools"

func (l *light) installMultus(crds string) {
	l.sh(`kubectl apply -f - <<<'` + crds + `'; kubectl wait --for condition=established crds --all`)
}

func (l *light) makePool(subnet, allocations string) {
	l.must("POST", ippools, fmt.Sprintf(`{"apiVersion":"whereabouts.cni.cncf.io/v1alpha1","kind":"IPPool","metadata":{"name":%q},"spec":{"range":%q,"allocations":{%s}}}`,
		strings.NewReplacer("/", "-", ":", "-").Replace(subnet), subnet, allocations))
}

func (l *light) define(name, config string) {
	l.sh(fmt.Sprintf(`kubectl apply -f - <<<'{"apiVersion":"k8s.cni.cncf.io/v1","kind":"NetworkAttachmentDefinition","metadata":{"name":%q},"spec":{"config":%q}}'`, name, config))
}

func (p pair) podsAndPools() {
	p.installMultus(definitionsAndPools)
	p.makePool("10.3.0.0/24", `"2":{"id":"a","podref":"default/in-a-pool"}`)
	running := p.a.foreignPod("theirs", "other", "10.3.0.1")
	p.makeRange("covers", first(3, 3)+`,"cooldown":0`+withoutProbe(p.release))
	Equal(p.t, "the one that is left", addressesOf(p.b.runMany(1, workload{network: "covers"})), "10.3.0.3")
	p.awaitIn(ours+"ipamranges/covers", "whereabouts still serves these addresses")
	Contains(p.t, p.sh("kubectl get ipamleases"), "default/theirs")
	Contains(p.t, p.ipam("list --range covers"), "Whereabouts", "default/in-a-pool", `kubectl patch -n kube-system ippools`, "/spec/allocations/2")

	// Both the monitor that sees it and one that starts afterwards make the adopted lease again.
	for _, isSeen := range []bool{true, false} {
		if !isSeen {
			p.stopMonitor()
		}
		p.sh("kubectl delete ipamleases --all")
		p.keepMonitorRunning()
		p.b.refuses(workload{name: "late", network: "covers"}, "3 used")
		p.awaitIn(leasesOf("covers"), "adopted")
	}
	end(running)
	Equal(p.t, "once that pod has ended", p.b.run(workload{name: "late", network: "covers"}).addrs, "10.3.0.1")
}

func (p pair) widerMask() {
	p.makeRange("mask", `"ranges":[[{"subnet":"10.4.0.0/29","rangeEnd":"10.4.0.3"}]]`)
	old := p.a.run(workload{name: "narrow", network: "mask"})
	p.makeRange("mask", `"ranges":[[{"subnet":"10.4.0.0/24"}]]`)
	p.awaitRow("mask", ".*the mask of an earlier subnet.*default/narrow .10.4.0.2/29")
	Contains(p.t, p.ipam("check"), "default/narrow")
	end(old)
	p.awaitGone(ours+"ipamranges/mask", "default/narrow")
}

func (p pair) oneName() {
	p.makeRange("of-red", first(9, 5))
	p.makeRange("of-blue", first(9, 6))
	p.a.run(workload{name: "red", network: "data", sharedRange: "of-red"})
	p.a.run(workload{name: "blue", network: "data", sharedRange: "of-blue"})
	for own, other := range map[string]string{"red": "blue", "blue": "red"} {
		for _, command := range []string{"ipam-gc list --no-runtime --range of-", "ipam-gc history --range of-"} {
			Contains(p.t, p.a.sh(command+own), "default/"+own)
			p.a.lacks(command+own, "default/"+other)
		}
	}
	p.awaitRow("of-red", "9 +1 ")
	Contains(p.t, p.a.sh("ipam-gc status --no-runtime --range of-red"), "10.5.0.1-10.5.0.9")
	p.a.await("busybox wget -qO- http://127.0.0.1:10382/metrics >/dev/null")
}

func (p pair) checkFinds() {
	p.installMultus(definitionsAndPools)
	p.define("typo", `{"cniVersion":"1.0.0","type":"macvlan","ipam":{"type":"ipam-local","sharedRange":"storag"}}`)
	p.makeRange("empty", first(9, 7)+`,"exclude":["10.7.0.0/24"]`)
	p.awaitRow("empty", "0 .* false +the IPAMRange empty is invalid: spec.exclude .*leave no address")
	p.sh(`kubectl -n kube-system patch daemonset ipam-agent --type json -p '[{"op":"remove","path":"/spec/template/spec/containers/1"}]'`)
	time.Sleep(100 * time.Millisecond)
	Contains(p.t, p.ipam("check"), "default/typo uses the shared range storag, which does not exist", "[range-missing]",
		"leave no address", "kubectl edit ipamrange empty", "has no leaser", "[range-not-served]")
}
