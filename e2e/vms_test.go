//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// virt is a light cluster in which the test writes the objects that KubeVirt would. No guest runs.
type virt struct {
	*light
	nodes []*host
}

func TestVirtualMachines(t *testing.T) {
	current := &stepT{t, t}
	l := newLight(current, lastRelease())
	for _, kind := range []string{"VirtualMachine", "VirtualMachineInstance", "VirtualMachineInstanceMigration"} {
		l.sh(fmt.Sprintf(`kind=%s; kubectl create -f - <<EOF
{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"${kind,,}s.kubevirt.io"},
"spec":{"group":"kubevirt.io","scope":"Namespaced","names":{"kind":"$kind","plural":"${kind,,}s"},"versions":[{"name":"v1",
"served":true,"storage":true,"schema":{"openAPIV3Schema":{"type":"object","x-kubernetes-preserve-unknown-fields":true}}}]}}
EOF`, kind))
	}
	l.sh("kubectl wait --for condition=established crds --all")
	v := virt{l, []*host{l.addHost("n1"), l.addHost("n2"), l.addHost("n3")}}
	for _, h := range v.nodes {
		h.sh("ip link add br-vm type bridge; ip link set eth2 master br-vm; ip link set br-vm up")
	}
	current.runCases([]step{
		{"one that runs at the upgrade", v.upgrade},
		{"ten migrations", v.migrate},
		{"hotplug, and a zone that lacks the subnet", v.hotplugAndZones},
		{"a silent node", v.silentNode},
		{"one that is made again", v.makeAgain},
		{"one that has migrated under whereabouts", v.adoptGuest},
		{"the VMI cannot be read", v.unreadable},
		{"a stop and a start", v.stopAndStart},
		{"pods that pretend", v.pretend},
		{"the admission policy", v.policy},
	})
}

const kubevirt = "/apis/kubevirt.io/v1/namespaces/default/"

func (v virt) create(plural, kind, name, more string) (uid string) {
	return uidIn(v.must("POST", kubevirt+plural, `{"apiVersion":"kubevirt.io/v1","kind":"`+kind+`","metadata":{"name":"`+name+`"}`+more+`}`))
}

// boot returns the first pod of a new run. The virtual machine has its range's name.
func (v virt) boot(name string) workload {
	_, _ = v.request("DELETE", kubevirt+"virtualmachineinstances/"+name, "") // the first run has none before it
	uid := v.create("virtualmachineinstances", "VirtualMachineInstance", name,
		`,"spec":{"networks":[{"name":"second","multus":{"networkName":"`+name+`"}}]}`)
	owner := `"ownerReferences":[{"apiVersion":"kubevirt.io/v1","kind":"VirtualMachineInstance","name":"` + name + `","uid":"` + uid + `","controller":true}],`
	return workload{name: "virt-launcher-" + generatedName(), network: name, metadata: owner, guest: uid,
		link: "eth2", main: `"type":"bridge","bridge":"br-vm"`}
}

// target returns the pod of a new migration of the run that launcher is the first pod of.
func (v virt) target(launcher workload, source *host, migration string) workload {
	v.must("PATCH", kubevirt+"virtualmachineinstances/"+launcher.network, `{"status":{"nodeName":"`+source.name+`"}}`)
	uid := v.create("virtualmachineinstancemigrations", "VirtualMachineInstanceMigration", migration, `,"spec":{"vmiName":"`+launcher.network+`"}`)
	launcher.name = "virt-launcher-" + generatedName()
	launcher.metadata += `"labels":{"kubevirt.io/migrationJobUID":"` + uid + `"},"annotations":{"kubevirt.io/migrationJobName":"` + migration + `"},`
	return launcher
}

func (v virt) finish(migration, phase string) {
	v.must("PATCH", kubevirt+"virtualmachineinstancemigrations/"+migration, `{"status":{"phase":"`+phase+`"}}`)
}

func (v virt) upgrade() {
	v.makeRange("older", first(9, 9))
	v.create("virtualmachines", "VirtualMachine", "older", "")
	launcher := v.boot("older")
	source := v.nodes[0].run(launcher)
	v.stopMonitor()
	v.install(thisRelease())
	v.startMonitor()
	for _, h := range v.nodes {
		h.restartPod(thisRelease())
	}
	Equal(v.t, "its address on the target", v.nodes[1].run(v.target(launcher, source.host, "first")).addrs, source.addrs)
}

func (v virt) migrate() {
	v.makeRange("moving", `"ranges":[[{"subnet":"10.1.0.0/24","rangeEnd":"10.1.0.6"}],[{"subnet":"fd00:1::/64"}]],"cooldown":0`)
	v.create("virtualmachines", "VirtualMachine", "moving", "")
	v.sh("ip addr add 10.1.0.1/24 dev eth2; ip addr add fd00:1::1/64 nodad dev eth2")
	launcher := v.boot("moving")
	launcher.args = ";MAC=" + guestMAC // KubeVirt gives both pods the guest's
	source := v.nodes[0].run(launcher)
	g := newGuest(v.t, source)
	stopChurn := churn(v.t, v.nodes, workload{network: "moving", link: launcher.link, main: launcher.main})
	defer stopChurn()
	for i := 1; i <= 10; i++ {
		migration := fmt.Sprint("move-", i)
		pinged := v.keepAsking(source.addrs)
		target := v.nodes[i%3].run(v.target(launcher, source.host, migration))
		Equal(v.t, "the addresses after "+migration, target.addrs, source.addrs)
		if i == 1 {
			v.awaitIn(leasesOf("moving"), "VM default/moving on n1 and n2")
			Contains(v.t, v.ipam("list --range moving"), "VM default/moving on n1 and n2")
			v.awaitRow("moving", ".* true +0 +0 ")
		}
		time.Sleep(2 * time.Second) // an interface that has just come up speaks for about that long
		pinged()
		g.moveTo(target)
		v.finish(migration, "Succeeded")
		end(source)
		source = target
	}
	stopChurn()
	failed := v.nodes[0].run(v.target(launcher, source.host, "failed"))
	v.finish("failed", "Failed")
	end(failed)
	v.awaitGone(leasesOf("moving"), `"targets"`)
	v.awaitRow("moving", "5 +1 ")
}

func (v virt) stopAndStart() {
	v.makeRange("stopped", first(2, 2)+`,"cooldown":0`)
	v.create("virtualmachines", "VirtualMachine", "stopped", "")
	before := v.nodes[0].run(v.boot("stopped"))
	v.awaitIn(ours+"ipamstickyaddresses", "stopped."+before.addrs)
	end(before)
	v.nodes[1].runMany(1, workload{network: "stopped"})
	v.nodes[1].refuses(workload{name: "late", network: "stopped"}, "no IP addresses available")
	v.nodes[1].refuses(workload{name: "asks", network: "stopped", args: ";IP=" + before.addrs}, "the virtual machine default/stopped")
	after := v.nodes[2].run(v.boot("stopped"))
	Equal(v.t, "its address after a start elsewhere", after.addrs, before.addrs)

	end(after)
	v.must("DELETE", kubevirt+"virtualmachineinstances/stopped", "")
	v.must("DELETE", kubevirt+"virtualmachines/stopped", "")
	Equal(v.t, "the address of a deleted VM", v.nodes[1].run(workload{name: "late", network: "stopped"}).addrs, before.addrs)
}

func (v virt) pretend() {
	v.makeRange("victim", first(20, 3))
	v.create("virtualmachines", "VirtualMachine", "victim", "")
	launcher := v.boot("victim")
	guest := v.nodes[0].run(launcher)
	labelled := v.target(workload{network: "victim"}, guest.host, "real")
	Equal(v.t, "a pod with a target's name and labels has the address", v.nodes[1].run(labelled).addrs == guest.addrs, false)

	owned := v.target(launcher, guest.host, "over")
	owned.guest = ""
	v.finish("over", "Succeeded")
	v.nodes[2].refuses(owned, guest.addrs, "n1")
}

func (v virt) hotplugAndZones() {
	v.nodes[2].patchNode(`{"metadata":{"labels":{"rack":"b"}}}`)
	v.nodes[1].patchNode(`{"metadata":{"labels":{"rack":"a"}}}`)
	v.nodes[0].patchNode(`{"metadata":{"labels":{"rack":"a"}}}`)
	v.makeRange("plugged", rackSpec("4"))
	v.create("virtualmachines", "VirtualMachine", "plugged", "")
	launcher := v.boot("plugged")
	source := v.nodes[0].run(launcher)
	v.nodes[2].refuses(v.target(launcher, source.host, "far"), "the virtual machine has "+source.addrs, "selects node n3")
	v.finish("far", "Failed")
	target := v.nodes[1].run(v.target(launcher, source.host, "near"))
	Equal(v.t, "the address that its source has", target.addrs, source.addrs)
	second := *target
	second.ifName = "net2"
	Equal(v.t, "that of a new interface", v.nodes[1].run(second).addrs, "10.4.1.3")
}

func (v virt) silentNode() {
	v.makeRange("silent", first(9, 5))
	v.create("virtualmachines", "VirtualMachine", "silent", "")
	h := v.addHost("silent")
	old := h.run(v.boot("silent"))
	h.cutOff()
	next := v.boot("silent")
	v.nodes[0].refuses(next, old.addrs+" is this virtual machine's", "kubectl ipam fence silent")
	h.powerOff()
	Contains(v.t, v.ipam("fence silent --yes"), "exit 0")
	Equal(v.t, "its address after the fence", v.nodes[0].run(next).addrs, old.addrs)
	h.retire()
}

func (v virt) makeAgain() {
	v.makeRange("again", first(9, 6)+`,"sticky":"1h"`)
	v.create("virtualmachines", "VirtualMachine", "again", "")
	before := v.nodes[0].run(v.boot("again"))
	end(before)
	v.must("DELETE", kubevirt+"virtualmachines/again", "")
	v.awaitIn(ours+"ipamstickyaddresses/again."+before.addrs, "until")
	v.create("virtualmachines", "VirtualMachine", "again", "")
	Equal(v.t, "its address", v.nodes[1].run(v.boot("again")).addrs, before.addrs)
}

// adoptGuest has a guest that has kept its first address, while its pod has another.
func (v virt) adoptGuest() {
	v.installMultus(definitionsAndPools)
	v.write(v.dir+"/whereabouts.conf", "{}")
	v.define("guest", `{"cniVersion":"1.0.0","type":"bridge","bridge":"br-vm","ipam":{"type":"host-local","subnet":"10.7.0.0/24"}}`)
	v.create("virtualmachines", "VirtualMachine", "guest", "")
	launcher := v.boot("guest")
	v.must("PATCH", kubevirt+"virtualmachineinstances/guest",
		`{"status":{"interfaces":[{"name":"second","ipAddresses":["10.7.0.5"]}],"conditions":[{"type":"LiveMigratable","status":"True"}]}}`)
	source := v.nodes[0].foreignPod(launcher.name, "guest", "10.7.0.9")
	v.must("PATCH", source.path(), `{"metadata":{`+strings.TrimSuffix(launcher.metadata, ",")+`}}`)
	Contains(v.t, v.ipam("check"), "[vm-own-range]", "default/guest")

	v.define("guest", `{"cniVersion":"1.0.0","type":"bridge","bridge":"br-vm","ipam":{"type":"whereabouts","range":"10.7.0.0/24"}}`)
	Contains(v.t, v.adopt("guest"), "guest: ", "10.7.0.5", "exit 0")
	Equal(v.t, "the target's address", v.nodes[1].run(v.target(launcher, source.host, "adopted")).addrs, "10.7.0.5")
}

func (v virt) unreadable() {
	v.makeRange("unread", first(9, 8))
	launcher := v.boot("unread")
	v.sh("kubectl get clusterrole ipam-monitor -o json | sed s/virtualmachineinstances/none/ | kubectl replace -f -")
	defer v.install(thisRelease())
	v.await("! kubectl auth can-i get virtualmachineinstances --as system:serviceaccount:kube-system:ipam-monitor")
	v.nodes[0].refuses(launcher, `"code": 11`, "cannot tell which virtual machine")
}

func (v virt) policy() {
	v.sh(`kubectl apply -f "$TESTBED_ROOT"/deploy/kubevirt-policy.yaml
		kubectl create clusterrolebinding kubevirt --clusterrole cluster-admin --serviceaccount kubevirt:kubevirt-controller`)
	owner := strings.TrimSuffix(v.boot("guarded").metadata, ",")
	create := `kubectl create -f - <<<'{"apiVersion":"v1","kind":"Pod","metadata":{"name":"launcher",` + owner + `},"spec":{"containers":[{"name":"a","image":"a"}]}}' `
	const refused = " 2>&1 || true) | grep 'only KubeVirt may'"
	v.await("(" + create + "--dry-run=server" + refused)
	v.sh(create + "--as system:serviceaccount:kubevirt:kubevirt-controller; kubectl label pod launcher team=blue; kubectl run other --image a")
	v.sh(`(kubectl patch pod other -p '{"metadata":{` + owner + `}}'` + refused)
}
