//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// admins does what admins and operators do, in a random order, to addresses that are nearly all in use. Pods come and go meanwhile.
// The light cluster fails a test in which two pods have one address, and the range is filled after each action, so none may be lost.
type admins struct {
	*light
	rng   *rand.Rand
	nodes []*host
	pods  []*workload
	// ranges are the names of those that are not being deleted. All have the same addresses.
	ranges []string
	// probes is whether the link is asked. devices counts the addresses after the first few, each of which a device has.
	probes  bool
	devices int
	// names counts those that have been given to nodes and ranges.
	names int
}

const addressesForPods = 8

func (a *admins) newName(prefix string) string {
	a.names++
	return fmt.Sprint(prefix, a.names)
}

func (a *admins) spec() string {
	return first(addressesForPods+a.devices, 1) + fmt.Sprintf(`,"cooldown":0,"probe":%v`, a.probes)
}

func (a *admins) applyRanges(more string) {
	for _, name := range a.ranges {
		a.makeRange(name, a.spec()+more)
	}
}

func (a *admins) anyPod() workload {
	return workload{network: "net", sharedRange: a.ranges[a.rng.IntN(len(a.ranges))], isHidden: a.rng.IntN(2) == 0}
}

func (a *admins) anyNode() *host { return a.nodes[a.rng.IntN(len(a.nodes))] }

func (a *admins) fill() {
	for len(a.pods) < addressesForPods {
		a.pods = append(a.pods, a.anyNode().runMany(1, a.anyPod())...)
	}
}

// forget takes some pods off the list, and does something to each.
func (a *admins) forget(isChosen func(*workload) bool, do func(*workload)) {
	a.pods = slices.DeleteFunc(a.pods, func(w *workload) bool {
		if !isChosen(w) {
			return false
		}
		do(w)
		return true
	})
}

func (a *admins) endSome(count int) {
	a.rng.Shuffle(len(a.pods), func(i, j int) { a.pods[i], a.pods[j] = a.pods[j], a.pods[i] })
	end(a.pods[:count]...)
	a.pods = a.pods[count:]
}

func (h *host) has(w *workload) bool { return w.host == h }

// deleteEndedPods is for the Pod objects that a restore has brought back, or whose deletion found the API server down.
func (a *admins) deleteEndedPods() {
	for name := range strings.FieldsSeq(a.await("kubectl get pods -o jsonpath='{.items[*].metadata.name}'")) {
		if !slices.ContainsFunc(a.pods, func(w *workload) bool { return w.name == name }) {
			(&workload{host: a.nodes[0], namespace: "default", name: name}).deletePod()
		}
	}
}

// underChurn has pods come and go on every node but one, for as long as an action takes.
func (a *admins) underChurn(but *host, action func()) {
	others := slices.DeleteFunc(slices.Clone(a.nodes), func(h *host) bool { return h == but })
	defer churn(a.t, others, a.anyPod())()
	action()
}

func (a *admins) addRange() {
	name := a.newName("r")
	a.makeRange(name, a.spec())
	a.ranges = append(a.ranges, name)
}

func (a *admins) renameRange() {
	old := a.ranges
	a.ranges = nil
	a.addRange()
	a.sh("kubectl delete ipamrange --wait=false " + strings.Join(old, " "))
}

func (a *admins) remakeRange() {
	name := a.ranges[0]
	a.await("kubectl delete ipamrange --wait=false --ignore-not-found " + name + "; kubectl patch ipamrange " + name +
		` --type merge -p '{"metadata":{"finalizers":null}}' || true; ! kubectl get ipamrange ` + name)
	a.applyRanges("")
}

func (a *admins) shrinkAndWiden() {
	a.makeRange(a.ranges[0], first(2, 1)+fmt.Sprintf(`,"cooldown":"1s","probe":%v`, a.probes))
	time.Sleep(time.Second)
	a.applyRanges("")
}

// scaleDown is an autoscaler's: a taint, a drain, and the power a few seconds after the last pod.
func (a *admins) scaleDown(h *host) {
	h.patchNode(`{"spec":{"taints":[{"key":"ToBeDeletedByClusterAutoscaler","effect":"NoSchedule"}]}}`)
	a.forget(h.has, func(w *workload) { end(w) })
	time.Sleep(5 * time.Second)
	h.retire()
}

func (a *admins) replace(h *host, name string) { a.nodes[slices.Index(a.nodes, h)] = a.addHost(name) }

func (a *admins) crash(h *host) {
	h.powerOff()
	a.forget(h.has, (*workload).deletePod)
}

// crashAndReplace is not clean, so it needs the admin's fence.
func (a *admins) crashAndReplace(h *host) {
	a.crash(h)
	a.replace(h, h.name)
	if strings.Contains(a.must("GET", leasesOn(h.name), ""), h.bootID) {
		Contains(a.t, a.ipam("fence --yes "+h.name), "exit 0")
	}
}

// renameNode leaves the sandboxes, as kubelet does for a while. Their Pods go with the Node.
func (a *admins) renameNode(h *host) {
	h.rename(a.newName("n"))
	for _, w := range a.pods {
		if h.has(w) {
			w.deletePod()
		}
	}
}

func (a *admins) restore(h *host) {
	a.saveEtcd()
	a.forget(h.has, func(w *workload) { end(w) })
	a.pods = append(a.pods, h.runMany(1, a.anyPod())...)
	a.restoreEtcd()
}

// rollBack goes to the last release and forward again. That release keeps no two ranges apart, so all but one go first.
func (a *admins) rollBack() {
	for _, name := range a.ranges[1:] {
		a.sh("kubectl delete ipamrange --wait=false " + name)
	}
	a.ranges = a.ranges[:1]
	a.forget(func(w *workload) bool { return w.sharedRange != a.ranges[0] }, func(w *workload) { end(w) })
	a.await("test $(kubectl get ipamranges -o name | wc -l) = 1")
	// Nor does it ask the link.
	a.makeRange(a.ranges[0], first(addressesForPods, 1)+`,"cooldown":0`)
	for _, r := range []release{lastRelease(), thisRelease()} {
		a.stopMonitor()
		a.install(r)
		a.startMonitor()
		for _, h := range a.nodes {
			h.restartPod(r)
		}
		for _, h := range a.nodes {
			if len(a.pods) == addressesForPods {
				a.endSome(1)
			}
			a.pods = append(a.pods, h.runMany(1, a.anyPod())...)
		}
	}
	a.logChecked = len(a.monitorLog()) // each release's monitor has run under the other's roles for a moment
	a.applyRanges("")
}

// fenceUntruly is of a node that has lost only the control plane.
func (a *admins) fenceUntruly(h *host) {
	a.pods = append(a.pods, h.runMany(1, a.anyPod())...)
	h.cutOff()
	a.await(a.release.cluster + "/kubectl-ipam fence --yes " + h.name)
	time.Sleep(3 * time.Second)
	h.reconnect()
	a.awaitGone(ours+"ipamfences", h.bootID)
}

// plugIn gives a device the next address, and widens the ranges over that.
func (a *admins) plugIn() {
	a.devices++
	device := &workload{name: "a device", link: "eth1", addrs: fmt.Sprint("10.1.0.", addressesForPods+a.devices)}
	a.sh("ip addr add " + device.addrs + "/32 dev eth1")
	a.hold(device)
	a.applyRanges("")
}

// action is done to a node, if it needs one.
type action struct {
	name string
	do   func(*host)
}

func (a *admins) actions() []action {
	kubectl := func(args string) func(*host) { return func(*host) { a.sh("kubectl " + args) } }
	all := []action{
		{"makes a range that overlaps", func(*host) { a.addRange() }},
		{"renames the ranges", func(*host) { a.renameRange() }},
		{"deletes a range by force, and makes it again", func(*host) { a.remakeRange() }},
		{"shrinks a range, and widens it again", func(*host) { a.shrinkAndWiden() }},
		{"deletes the leases", kubectl("delete ipamleases --all --wait=false")},
		{"deletes the requests and roll calls", kubectl("delete ipamrequests,ipamrollcalls --all --wait=false")},
		{"restarts the monitor", func(*host) { a.restartMonitor() }},
		{"restarts the API server", func(*host) { a.restartAPIServer("true") }},
		{"restores etcd", a.restore},
		{"restarts the agent", func(h *host) { h.restartPod(thisRelease()) }},
		{"cordons a node", func(h *host) { h.patchNode(`{"spec":{"unschedulable":true}}`) }},
		{"deletes a Node, which joins again", func(h *host) { h.deleteNode(); h.register() }},
		{"renames a node", a.renameNode},
		{"reboots a node", func(h *host) { a.crash(h); h.powerOn() }},
		{"scales down and up", func(h *host) { a.scaleDown(h); a.replace(h, a.newName("n")) }},
		{"replaces a drained machine under its name", func(h *host) { a.scaleDown(h); a.replace(h, h.name) }},
		{"replaces a machine that has crashed", a.crashAndReplace},
		{"rolls back and upgrades", nil},
	}
	if a.probes {
		all = append(all, action{"fences a node that runs", a.fenceUntruly}, action{"plugs in a device", func(*host) { a.plugIn() }})
	}
	return all
}

// actAtRandom does each action once in every round.
func actAtRandom(t *testing.T, seed uint64, probes bool) {
	a := &admins{light: newLight(t, thisRelease()), rng: rand.New(rand.NewPCG(seed, uint64(Scale(1)))), probes: probes}
	for range 3 {
		a.nodes = append(a.nodes, a.addHost(a.newName("n")))
	}
	a.addRange()
	a.fill()
	all := slices.Repeat(a.actions(), Scale(1))
	a.rng.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	for _, next := range all {
		h, began := a.anyNode(), time.Now()
		a.endSome(2)
		if next.do == nil { // it starts pods on every node itself
			a.rollBack()
		} else {
			a.underChurn(h, func() { next.do(h) })
		}
		t.Logf("an admin %s (%s, %.0f s)", next.name, h.name, time.Since(began).Seconds())
		a.keepMonitorRunning()
		a.deleteEndedPods()
		a.fill()
	}
	end(a.pods...)
	a.sh("kubectl delete ipamranges --all --timeout 2m")
	a.awaitGone(ours+"ipamleases", "10.1.0.")
}

// The link is not asked, so only the books keep pods apart.
func TestAdminsAtRandom(t *testing.T) { actAtRandom(t, 1, false) }

func TestAdminsAtRandomBesideDevices(t *testing.T) { actAtRandom(t, 2, true) }
