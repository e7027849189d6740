//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// virt is a light cluster in which the test writes the objects that KubeVirt would. No guest runs.
type virt struct {
	*light
	nodes []*host
}

func TestVirtualMachines(t *testing.T) {
	current := &stepT{t, t}
	l := newLight(current, thisRelease())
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
		{"ten migrations", v.migrate},
		{"a stop and a start", v.stopAndStart},
		{"pods that pretend", v.pretend},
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

func (v virt) migrate() {
	v.makeRange("moving", `"ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd00:1::/64"}]]`)
	v.create("virtualmachines", "VirtualMachine", "moving", "")
	v.sh("ip addr add 10.1.0.1/24 dev eth2")
	launcher := v.boot("moving")
	launcher.args = ";MAC=02:00:00:00:00:99" // KubeVirt gives both pods the guest's
	source := v.nodes[0].run(launcher)
	for i := 1; i <= 10; i++ {
		migration := fmt.Sprint("move-", i)
		target := v.nodes[i%3].run(v.target(launcher, source.host, migration))
		Equal(v.t, "the addresses after "+migration, target.addrs, source.addrs)
		if i == 1 {
			v.awaitIn(leasesOf("moving"), "VM default/moving on n1 and n2")
			v.t.Log(v.sh("kubectl get ipamleases"))
			Contains(v.t, target.host.sh("ip -n "+target.sandbox+" link show net1"), "NOARP")
			Equal(v.t, "the target's link-local address", target.host.sh("ip -n "+target.sandbox+" -6 addr show dev net1 scope link"), "")
		}
		// One frame from the target would teach the switches that the guest has moved.
		address, _, _ := strings.Cut(source.addrs, " ")
		Contains(v.t, v.sh("busybox ping -c 5 -i 0.05 -W 2 "+address), " 0% packet loss")
		other := target.host.runMany(1, workload{network: "moving", link: launcher.link, main: launcher.main})[0]

		v.finish(migration, "Succeeded")
		end(source, other)
		target.host.sh("ip -n " + target.sandbox + " link set net1 arp on; ip netns exec " + target.sandbox + " busybox ping -c1 -W5 10.1.0.1")
		source = target
	}
	failed := v.nodes[0].run(v.target(launcher, source.host, "failed"))
	v.finish("failed", "Failed")
	end(failed)
	v.awaitGone(leasesOf("moving"), `"targets"`)
	v.awaitRow("moving", "253 +1 ")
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
