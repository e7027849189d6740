//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// TestAdoption has what a team meets on its way from whereabouts. The test writes that's pools.
func TestAdoption(t *testing.T) {
	current, p := newPair(t)
	p.installMultus(definitionsAndPools)
	p.write(p.dir+"/whereabouts.conf", "{}")
	current.runCases([]step{
		{"an adopted pod's sandbox is made again", p.restartAdopted},
		{"an adopted pod's node is fenced", p.fenceAdopted},
		{"there, back and there again", p.adoptTwice},
		{"a network that has no pool yet", p.noPoolYet},
		{"ranges that cannot be adopted", p.unadoptable},
		{"an operator's definition", p.operated},
		{"two links with one subnet", p.twoNetworkNames},
		{"a pod that asks for an excluded address", p.excludedRequest},
		{"whereabouts before 0.8", p.oldSchema},
	})
}

func theirs(ipam string) string {
	return `{"cniVersion":"1.0.0","type":"macvlan","master":"eth1","ipam":{"type":"whereabouts",` + ipam + `}}`
}

// adopt runs the command. With no kubelet it cannot read the flat file from a node.
func (l *light) adopt(args string) string {
	return Run(l.t, l.command("bash", "-c", l.release.cluster+"/kubectl-ipam adopt --flat-file $NODE/whereabouts.conf default/"+args)).String()
}

func poolOf(n int) string { return fmt.Sprintf("%s/10.%d.0.0-24", ippools, n) }

// allocate does what whereabouts would for a pod that has 10.N.0.LAST.
func (h *host) allocate(name, network string, n, last int) *workload {
	h.l.must("PATCH", poolOf(n), fmt.Sprintf(`{"spec":{"allocations":{"%d":{"id":"%[2]s-%[1]d","podref":"default/%[2]s"}}}}`, last, name))
	return h.foreignPod(name, network, fmt.Sprintf("10.%d.0.%d", n, last))
}

// adoptOne defines a network on 10.N.0.0/24, and adopts it while a pod of its name has the address 5.
func (h *host) adoptOne(network string, n int) *workload {
	l, subnet := h.l, fmt.Sprintf("10.%d.0.0/24", n)
	l.define(network, theirs(`"range":"`+subnet+`"`))
	l.makePool(subnet, "")
	pod := h.allocate(network+"-0", network, n, 5)
	Contains(l.t, l.adopt(network+" --sticky 1h"), "to their nodes: 1", "exit 0")
	return pod
}

// deallocate is whereabouts' DEL. The Pod keeps its annotation.
func (w *workload) deallocate(n int) {
	w.endSandbox()
	w.host.l.must("PATCH", poolOf(n), `{"spec":{"allocations":{"`+w.addrs[strings.LastIndex(w.addrs, ".")+1:]+`":null}}}`)
}

func (p pair) restartAdopted() {
	pod := p.a.adoptOne("again", 1)
	pod.deallocate(1)
	Equal(p.t, "the address of its next sandbox", p.a.run(*pod).addrs, pod.addrs)
}

func (p pair) fenceAdopted() {
	dead := p.addHost("dead")
	pod := dead.adoptOne("fenced", 2)
	dead.powerOff()
	Contains(p.t, p.ipam("fence dead --yes"), "exit 0")
	Equal(p.t, "its address on another node", p.b.run(workload{name: pod.name, network: "fenced"}).addrs, pod.addrs)
	dead.retire()
}

func (p pair) adoptTwice() {
	pod := p.a.adoptOne("twice", 3)
	Contains(p.t, p.adopt("twice --undo"), "exit 0")
	pod.deallocate(3)
	pod.deletePod()
	pod = p.b.allocate(pod.name, "twice", 3, 9)
	Contains(p.t, p.adopt("twice --sticky 1h"), "exit 0")
	pod.deallocate(3)
	pod.deletePod()
	Equal(p.t, "the address that it had last", p.a.run(workload{name: pod.name, network: "twice"}).addrs, "10.3.0.9")
}

func (p pair) noPoolYet() {
	p.define("wide", theirs(`"range":"10.4.0.0/23"`))
	p.a.adoptOne("narrow", 4)
	ours := p.b.runMany(1, workload{network: "narrow"})[0]
	p.awaitIn(ippools+"/10.4.0.0-23", `"`+strings.TrimPrefix(ours.addrs, "10.4.0.")+`":{"id":"ipam-local`)
}

func (p pair) unadoptable() {
	p.define("upper", theirs(`"range":"fd05::/64","range_start":"fd05::8000:0:0:1"`))
	Contains(p.t, p.adopt("upper"), "only the first /65", "nothing was changed", "exit 1")
	p.define("excluded", theirs(`"range":"10.5.0.0/24","exclude":["10.5.0.0/24"]`))
	Contains(p.t, p.adopt("excluded"), "exclude", "nothing was changed", "exit 1")
}

// operated has a definition that an operator writes whole, so that no annotation of ours stays on it.
func (p pair) operated() {
	write := func(config string) {
		p.sh(fmt.Sprintf(`kubectl apply -f - <<<'{"apiVersion":"k8s.cni.cncf.io/v1","kind":"NetworkAttachmentDefinition","metadata":{"name":"operated",
			"ownerReferences":[{"apiVersion":"example.com/v1","kind":"Network","name":"a","uid":"1","controller":true}]},"spec":{"config":%q}}'`, config))
	}
	write(theirs(`"range":"10.6.0.0/24"`))
	p.makePool("10.6.0.0/24", "")
	p.makeRange("operated", `"ranges":[[{"subnet":"10.6.0.0/24","gateway":"none"}]],"whereabouts":{"namespace":"kube-system"}`)
	Contains(p.t, p.adopt("operated"), "now change the definition through", "exit 0")
	p.a.allocate("meanwhile", "operated", 6, 7)
	write(`{"cniVersion":"1.0.0","type":"macvlan","master":"eth1","ipam":{"type":"ipam-local","sharedRange":"operated"}}`)
	Contains(p.t, p.adopt("operated"), "exit 0")
	p.awaitIn(leasesOf("operated"), "default/meanwhile")
	Contains(p.t, p.adopt("operated --undo"), `its ipam must be {"type":"whereabouts","range":"10.6.0.0/24"} again`, "exit 1")
}

func (p pair) twoNetworkNames() {
	p.define("red", theirs(`"range":"10.21.0.0/24","network_name":"red"`))
	p.define("blue", theirs(`"range":"10.21.0.0/24","network_name":"blue"`))
	p.a.foreignPod("red-0", "red", "10.21.0.1")
	p.b.foreignPod("blue-0", "blue", "10.21.0.9")
	Contains(p.t, p.adopt("red"), "on another link", "to their nodes: 1", "exit 0")
	p.awaitIn(leasesOf("red"), "default/red-0")
}

func (p pair) excludedRequest() {
	p.define("fixed", theirs(`"range":"10.22.0.0/24","exclude":["10.22.0.8/30"]`))
	pod := p.a.foreignPod("fixed-0", "fixed", "10.22.0.9")
	Contains(p.t, p.adopt("fixed"), "moves from exclude to requestOnly", "to their nodes: 1", "exit 0")
	pod.endSandbox()
	pod.args = ";IP=" + pod.addrs
	Equal(p.t, "the address of its next sandbox", p.a.run(*pod).addrs, "10.22.0.9")
}

func (p pair) oldSchema() {
	p.installMultus(definitionsAndOldPools)
	p.makePool("10.7.0.0/24", "")
	p.makeRange("old", first(1, 7)+`,"cooldown":0,"whereabouts":{"namespace":"kube-system"}`)
	for _, h := range []*host{p.a, p.b, p.a} {
		pod := h.runMany(1, workload{network: "old"})[0]
		p.awaitIn(poolOf(7), `"1":{"id":"ipam-local`)
		end(pod)
	}
	p.sh("kubectl delete ipamrange old --timeout 1m")
	p.awaitGone(poolOf(7), "ipam-local")
}
