//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// planned has what admins and autoscalers do to nodes. n1 stays, and each case adds the others that it needs.
type planned struct {
	*light
	n1 *host
}

func newPlanned(t *testing.T) (*stepT, planned) {
	current := &stepT{t, t}
	l := newLight(current, chosenRelease())
	return current, planned{l, l.addHost("n1")}
}

func TestPlannedChanges(t *testing.T) {
	current, p := newPlanned(t)
	current.runCases([]step{
		{"a scale-down", p.scaleDown},
		{"a sticky pod's node shuts down", p.shutDown},
		{"a reboot", p.reboot},
		{"a machine is replaced under its name", p.replace},
		{"boards with one firmware UUID", p.lookAlike},
		{"a node is renamed", p.rename},
		{"spot nodes", p.spot},
		{"a running node's Node is deleted", p.deleteRunning},
		{"a dead node's IP address goes to another", p.reuseAddress},
		{"a leaser is out of touch", p.outOfTouch},
	})
}

func TestControlPlaneChanges(t *testing.T) {
	current, p := newPlanned(t)
	current.runCases([]step{
		{"the API server restarts while an agent is down", p.restartBesideADeadAgent},
		{"etcd is restored", p.restore},
		{"the chart is installed again", p.installAgain},
		{"a backup is restored", p.restoreBackup},
		{"the API server is slow", p.slow},
		{"labels of others stay", p.othersLabels},
		{"a stopped monitor is not Ready", p.stoppedMonitor},
		{"the uninstall", p.uninstall},
	})
}

// retire ends a host that a case is done with.
func (h *host) retire() {
	h.powerOff()
	_, _ = h.l.request("DELETE", "/api/v1/nodes/"+h.name, "") // it may have gone
}

func (p planned) scaleDown() {
	p.makeRange("scaled", first(13, 1)+`,"cooldown":"12s"`)
	gone := p.addHost("scaled-down")
	pods := gone.runMany(8, workload{network: "scaled"})
	gone.patchNode(`{"spec":{"taints":[{"key":"ToBeDeletedByClusterAutoscaler","effect":"NoSchedule"}]}}`)
	ended := time.Now()
	end(pods...)
	time.Sleep(2 * time.Second)
	gone.retire()
	p.n1.runMany(13, workload{network: "scaled"})
	Equal(p.t, "the cluster has kept the cooldown", time.Since(ended) >= 12*time.Second, true)
}

// shutDown is a plain poweroff, in which the leaser gets only its SIGTERM.
func (p planned) shutDown() {
	p.makeRange("db", first(9, 2)+`,"sticky":"7d"`)
	gone := p.addHost("shut-down")
	db := gone.run(workload{name: "db-0", network: "db"})
	end(db)
	gone.stop(gone.leaser)
	gone.retire()
	Equal(p.t, "its address elsewhere", p.n1.run(workload{name: "db-0", network: "db"}).addrs, db.addrs)
}

func (p planned) reboot() {
	p.makeRange("rebooted", first(2, 3))
	h := p.addHost("rebooted")
	pods := h.runMany(2, workload{network: "rebooted"})
	h.powerOff()
	h.powerOn()
	pods[0].deletePod()
	p.n1.runMany(2, workload{network: "rebooted"})
	p.awaitIn(ours+"ipamfences", `"reason":"Rebooted"`)
	h.retire()
}

func (p planned) replace() {
	p.makeRange("replaced", first(3, 4)+`,"sticky":"1h"`)
	old := p.addHost("n3")
	db := old.run(workload{name: "db-1", network: "replaced"})
	old.powerOff()
	n3 := p.addHost("n3")
	live := n3.run(workload{name: generatedName(), network: "replaced"})
	n3.kill(n3.agent)
	p.awaitIn(ours+"ipamranges/replaced", "node n3 has been replaced")
	waiting := n3.attempt(workload{name: "db-1", network: "replaced"})
	Contains(p.t, waiting.answer, "node n3 has been replaced", "leaves the new one alone")
	Equal(p.t, "it is told to taint the new node", strings.Contains(waiting.answer, "taint"), false)

	dryRun := p.ipam("fence n3 --dry-run")
	Contains(p.t, dryRun, "default/db-1", "1 lease of the machine that node n3 has replaced")
	Contains(p.t, p.ipam("fence n3 --yes"), "they are free", "exit 0")
	p.awaitIn(leasesOf("replaced"), live.addrs)
	Equal(p.t, "its address on the new machine", n3.run(workload{name: "db-1", network: "replaced"}).addrs, db.addrs)
	Contains(p.t, p.ipam("fence n3 --yes"), "is Ready", "exit 1")
	n3.retire()
}

// lookAlike has a machine that is only cut off, and another with its name and its firmware's UUID.
func (p planned) lookAlike() {
	p.makeRange("twins", first(1, 5)+`,"probe":false`)
	withOneBoard := func() *host {
		h := p.newHost("twin")
		h.sh("mount -t tmpfs tmpfs /sys/class; mkdir -p /sys/class/dmi/id; echo 03000200-0400-0500-0006-000700080009 >/sys/class/dmi/id/product_uuid")
		h.stop(h.agent)
		h.sh("rm /run/ipam-local/identity")
		h.startAgent()
		h.register()
		h.startLeaser()
		return h
	}
	old := withOneBoard()
	old.runMany(1, workload{network: "twins"})
	old.cutOff()
	twin := withOneBoard()
	p.awaitIn(ours+"ipamrequests/twin", twin.bootID, "03000200")
	time.Sleep(12 * time.Second) // a reboot's fence would have taken effect
	p.n1.refuses(workload{name: "late", network: "twins"}, "1 stranded")
	old.powerOff()
	twin.retire()
}

func (h *host) rename(name string) {
	h.stop(h.leaser)
	h.stop(h.agent)
	h.deleteNode()
	delete(h.l.hosts, h.name)
	h.name, h.l.hosts[name] = name, h
	h.startAgent()
	h.register()
	h.startLeaser()
}

func (p planned) rename() {
	p.makeRange("renamed", first(9, 6)+`,"cooldown":0`)
	h := p.addHost("before")
	kept := h.runMany(1, workload{network: "renamed", isHidden: true})[0]
	p.awaitRow("renamed", "9 +1 +2 ")
	h.rename("after")
	p.awaitGone(leasesOn("before"), `"address"`)
	p.awaitIn(leasesOn("after"), kept.addrs)
	p.n1.runMany(8, workload{network: "renamed"})
	p.n1.refuses(workload{name: "late", network: "renamed"}, "9 used")
	h.retire()
}

func (p planned) spot() {
	p.makeRange("spot", first(4, 7))
	managed, other := p.addHost("karpenter", `"finalizers":["karpenter.sh/termination"]`), p.addHost("unmanaged")
	managed.runMany(2, workload{network: "spot"})
	other.runMany(2, workload{network: "spot"})
	managed.retire()
	other.retire()
	time.Sleep(time.Second)
	managed.patchNode(`{"metadata":{"finalizers":null}}`)
	p.n1.runMany(2, workload{network: "spot"})
	p.awaitIn(ours+"ipamranges/spot", "stranded on unmanaged;", "set spec.fenceDeletedNodes")
	p.awaitIn("/api/v1/namespaces/default/events", "stranded on")

	// The dead node's list and its Pods are still there, and must bring nothing back.
	p.restartMonitor()
	p.makeRange("spot", first(4, 7)+`,"fenceDeletedNodes":true`)
	p.n1.runMany(2, workload{network: "spot"})
	p.awaitRow("spot", "4 +4 +0 +0 +0 +0 +0 +true +0 +0 +0 ")
}

func (p planned) deleteRunning() {
	p.makeRange("deleted", first(1, 8)+`,"fenceDeletedNodes":true`+withoutProbe(p.release))
	h := p.addHost("deleted")
	h.runMany(1, workload{network: "deleted"})
	h.deleteNode()
	time.Sleep(12 * time.Second)
	p.n1.refuses(workload{name: "late", network: "deleted"}, "no IP addresses available")
	Contains(p.t, p.ipam("fence deleted --yes"), "has answered", "withdrawn", "exit 1")
	h.powerOff()
	p.n1.run(workload{name: "late", network: "deleted"})
}

// withoutProbe lets a case show what the last release does, which knows no such key.
func withoutProbe(r release) string {
	if r == lastRelease() {
		return ""
	}
	return `,"probe":false`
}

func (p planned) reuseAddress() {
	p.makeRange("reused", first(30, 9))
	dead := p.addHost("dead")
	p.awaitIn(ours+"ipamnodes/dead", "Answering")
	dead.powerOff()
	p.machines--
	heir := p.addHost("heir")
	Equal(p.t, "its address", heir.address, dead.address)
	heir.runMany(3, workload{network: "reused"})
	p.awaitIn(ours+"ipamnodes/dead", "is now the address of node heir")
	p.awaitRow("reused", "30 +3 +[0-9] +0 +[0-9]+ +0 +0 +true +0 +0 +0 ")
	dead.retire()
	heir.retire()
}

func (p planned) outOfTouch() {
	p.makeRange("touch", first(5, 10)+`,"cooldown":0`)
	h := p.addHost("unheard")
	pods := h.runMany(5, workload{network: "touch"})
	h.sh("ip route del " + clusterIP + "; ip route add unreachable " + clusterIP)
	h.kill(h.leaser)
	h.startLeaser()
	end(pods...)
	p.n1.refuses(workload{name: "late", network: "touch"}, "5 stranded")
	p.awaitIn(ours+"ipamranges/touch", "the leaser of node unheard is out of touch", `"reason":"LeaserOutOfTouch"`)
	h.await("grep . /run/ipam-local/trouble")
	h.sh("ip route replace " + clusterIP + " dev uplink")
	p.n1.runMany(5, workload{network: "touch"})
	h.retire()
}

func (p planned) restartBesideADeadAgent() {
	p.makeRange("served", first(9, 1))
	down := p.addHost("down")
	down.runMany(1, workload{network: "served"})
	down.kill(down.leaser, down.agent)
	p.restartAPIServer("true")
	back := time.Now()
	p.n1.run(workload{name: "asks", network: "served", args: ";IP=10.1.0.9"})
	Equal(p.t, fmt.Sprint("it has not waited for the other node, in ", time.Since(back)), time.Since(back) < 25*time.Second, true)
	down.startLeaser()
	down.retire()
}

// restore has the agents' port blocked, a node that has lost /run, and a monitor that remembers nothing.
func (p planned) restore() {
	p.makeRange("restored", first(4, 2)+withoutProbe(p.release))
	blocked, forgetful := p.addHost("blocked"), p.addHost("forgetful")
	blocked.sh("iptables -A INPUT -p tcp --dport 10382 -j REJECT")
	p.saveEtcd()
	blocked.runMany(1, workload{network: "restored", isHidden: true})
	kept := forgetful.runMany(1, workload{network: "restored", isHidden: true})[0]
	forgetful.sh("rm -r /run/ipam-local")
	forgetful.restartAfterLosingRun()
	p.stopMonitor()
	p.restoreEtcd()
	p.n1.runMany(2, workload{network: "restored"})
	p.n1.refuses(workload{name: "late", network: "restored"}, "4 used")
	end(kept)
	p.makeRange("restored", first(4, 2)+`,"cooldown":0`)
	p.n1.run(workload{name: "late", network: "restored"})
	blocked.retire()
	forgetful.retire()
}

// installAgain loses every object and /run together, and one node's agent has no pod for a while.
func (p planned) installAgain() {
	spec := first(2, 3) + withoutProbe(p.release)
	p.makeRange("again", spec)
	late := p.addHost("late")
	late.runMany(1, workload{network: "again", isHidden: true})
	p.stopMonitor()
	late.kill(late.leaser, late.agent)
	late.sh("rm -r /run/ipam-local")
	p.sh(`kubectl -n kube-system delete pod agent-late --force; kubectl delete ipamleases,ipamrequests --all
		kubectl patch ipamrange again --type merge -p '{"metadata":{"finalizers":null}}'; kubectl delete ipamrange again`)
	p.sh(applyRange("again", spec))
	p.startMonitor()
	started := make(chan *workload)
	go func() { started <- p.n1.attempt(workload{name: "early", network: "again"}) }()
	p.awaitIn(ours+"ipamranges/again", "waits up to 30s for the leaser of late")
	late.startAgent()
	late.register()
	late.startLeaser()
	Equal(p.t, "the address that is left", (<-started).addrs, "10.3.0.2")
	late.retire()
}

// asRestored keeps only the name and the spec of each object in a list.
func asRestored(t T, list string) string {
	var kept struct {
		APIVersion string `json:"apiVersion"`
		Kind       string `json:"kind"`
		Items      []struct {
			APIVersion string `json:"apiVersion"`
			Kind       string `json:"kind"`
			Metadata   struct {
				Name string `json:"name"`
			} `json:"metadata"`
			Spec json.RawMessage `json:"spec"`
		} `json:"items"`
	}
	Must(t, json.Unmarshal([]byte(list), &kept))
	text, err := json.Marshal(kept)
	Must(t, err)
	return string(text)
}

// restoreBackup does what Velero does: it leaves out what is labelled so, and makes the rest with new UIDs and no status.
func (p planned) restoreBackup() {
	p.makeRange("saved", first(9, 4)+`,"sticky":"1h"`)
	running, stopped := p.n1.run(workload{name: "db-0", network: "saved"}), p.n1.run(workload{name: "db-1", network: "saved"})
	end(stopped)
	p.awaitIn(ours+"ipamstickyaddresses", "db-0", "db-1", "until")
	const kinds = "ipamstickyaddresses,ipamranges,ipamleases,ipamrequests,ipamrollcalls"
	backup := p.sh("kubectl get " + kinds + " -l '!velero.io/exclude-from-backup' -o json")
	Equal(p.t, "the backup has what the nodes make again", strings.Contains(backup, `"kind": "IPAMLease"`) || strings.Contains(backup, `"kind": "IPAMRequest"`), false)
	lease := p.sh("kubectl get ipamleases --field-selector metadata.name=saved." + running.addrs + " -o json")

	p.stopMonitor()
	p.n1.kill(p.n1.leaser)
	p.sh(`for r in $(kubectl get ipamranges -o name); do kubectl patch $r --type merge -p '{"metadata":{"finalizers":null}}'; done; kubectl delete --all ` + kinds)
	p.startMonitor()
	for _, saved := range []string{lease, backup} { // an older backup has leases too
		p.sh("kubectl create -f - <<'END'\n" + asRestored(p.t, saved) + "\nEND")
	}
	p.n1.startLeaser()
	other := p.addHost("after-backup")
	Equal(p.t, "the sticky address", other.run(workload{name: "db-1", network: "saved"}).addrs, stopped.addrs)
	p.awaitRow("saved", "9 +2 ")
	p.sh("kubectl wait --for=condition=Ready ipamrange/saved")
	end(running)
	other.retire()
}

func (p planned) slow() {
	p.makeRange("slow", first(9, 5))
	p.delay.Store(int64(5500 * time.Millisecond))
	defer p.delay.Store(0)
	time.Sleep(12 * time.Second) // a monitor that cannot renew its Lease has ended by now
	p.n1.run(workload{name: "patient", network: "slow"})
}

func (p planned) othersLabels() {
	p.keepMonitorRunning()
	p.makeRange("labelled", first(9, 6)+`,"sticky":"1h"`)
	db := p.n1.run(workload{name: "db-0", network: "labelled"})
	objects := "ipamrange/labelled ipamrequest/n1 ipamlease/labelled." + db.addrs + " ipamstickyaddress/labelled." + db.addrs
	p.await("kubectl label --overwrite " + objects + " team=blue; kubectl annotate --overwrite " + objects + " note=kept")
	end(db)
	p.awaitIn(ours+"ipamstickyaddresses/labelled."+db.addrs, "until")
	p.awaitIn(leasesOf("labelled"), "Cooling")
	Equal(p.t, "what others have set", p.sh("kubectl get "+objects+" -o jsonpath='{range .items[*]}{.metadata.labels.team}{.metadata.annotations.note} {end}'"),
		"bluekept bluekept bluekept bluekept")
	Contains(p.t, p.await("kubectl explain ipamrange.spec.ranges.nodeSelector"), "labels of the nodes")
}

func (p planned) stoppedMonitor() {
	p.makeRange("counted", first(9, 7))
	p.stopMonitor()
	p.awaitRow("counted", ".* false +the monitor has stopped")
	p.startMonitor()
	p.sh("kubectl wait --for=condition=Ready ipamrange/counted --timeout 1m")
}

// uninstall has a pod take a spare after the hook's first look, on a node that is slow to see that the ranges are closed.
func (p planned) uninstall() {
	p.mu.Lock()
	running := slices.Collect(maps.Values(p.holders))
	p.mu.Unlock()
	end(running...)
	for name, h := range p.hosts {
		if h.initPID == 0 {
			p.ipam("fence --yes " + name)
		}
	}
	p.makeRange("last", first(9, 8))
	p.sh(`kubectl patch ipamrange last --type json -p '[{"op":"add","path":"/metadata/finalizers","value":["example.com/theirs"]}]'`)
	end(p.n1.runMany(1, workload{network: "last"})...)
	p.awaitGone(ours+"ipamleases", `"Used"`, `"Stranded"`)
	p.awaitIn(leasesOf("last"), "Spare")

	p.n1.sh("kill -STOP " + p.n1.leaser)
	hook := p.command(p.release.cluster+"/ipam-monitor", "clean", "--shared-ranges")
	var said strings.Builder
	hook.Stderr = &said
	Must(p.t, hook.Start())
	time.Sleep(2 * time.Second)
	pod := p.n1.runMany(1, workload{network: "last"})[0]
	p.n1.sh("kill -CONT " + p.n1.leaser)
	Equal(p.t, "the hook has refused", hook.Wait() != nil, true)
	Contains(p.t, said.String(), "nothing was removed", "1 of last")
	p.awaitRow("last", "9 +1 .* true")

	end(pod)
	p.await(p.release.cluster + "/ipam-monitor remove-ranges")
	Equal(p.t, "what is left", p.await("kubectl get ipamranges -o jsonpath='{.items[*].metadata.finalizers}'"), `["example.com/theirs"]`)
	p.stopMonitor()
}
