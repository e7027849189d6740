//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The last release makes the objects and the leases' files, and this one must open them all.
func TestUpgradeOfSharedRanges(t *testing.T) {
	l := newLight(t, lastRelease())
	a, b := l.addHost("n1"), l.addHost("n2")
	l.makeRange("kept", first(7, 1)+`,"sticky":"1h","cooldown":0`)
	web := workload{network: "kept"}
	running := slices.Concat(a.runMany(2, web), b.runMany(1, web))
	db := a.run(workload{name: "db-0", network: "kept"})
	end(db)
	l.awaitIn(ours+"ipamstickyaddresses", "db-0")

	l.install(thisRelease())
	l.restartMonitor()
	b.restartPod(thisRelease())
	a.runMany(1, web) // its leaser is still the old one
	b.runMany(1, web)
	a.restartPod(thisRelease())
	Equal(t, "the sticky address", b.run(workload{name: "db-0", network: "kept"}).addrs, db.addrs)
	b.runMany(1, web)
	a.refuses(workload{name: "late", network: "kept"}, "7 used")

	end(running[0])
	Equal(t, "an address that the last release gave", b.run(workload{name: "late", network: "kept"}).addrs, running[0].addrs)
	l.awaitRow("kept", "7 +7 +0 +0 +0 +0 +0 +true")
}

// admins does what those do, in any order, to a range that is nearly full. The link is not asked, so only the books keep pods apart.
type admins struct {
	*light
	rng     *rand.Rand
	nodes   []*host
	pods    []*workload
	renames int
}

const randomAddresses = 8

func (a *admins) rangeName() string { return fmt.Sprint("r", a.renames) }

func (a *admins) makeNextRange() {
	a.renames++
	a.makeRange(a.rangeName(), first(randomAddresses, 1)+`,"cooldown":0,"probe":false`)
}

func (a *admins) startPod(h *host) {
	a.pods = append(a.pods, h.runMany(1, workload{network: "net", sharedRange: a.rangeName()})...)
}

func (a *admins) endPod() {
	at := a.rng.IntN(len(a.pods))
	end(a.pods[at])
	a.pods = slices.Delete(a.pods, at, at+1)
}

func (a *admins) reboot(h *host) {
	h.powerOff()
	a.pods = slices.DeleteFunc(a.pods, func(w *workload) bool {
		if w.host == h {
			w.deletePod()
		}
		return w.host == h
	})
	h.powerOn()
}

func (a *admins) rename() {
	old := a.rangeName()
	a.makeNextRange()
	a.sh("kubectl delete ipamrange --wait=false " + old)
}

func (a *admins) act(h *host) {
	actions := []step{
		{"renames the range", a.rename},
		{"restarts the monitor", a.restartMonitor},
		{"deletes every lease", func() { a.sh("kubectl delete ipamleases --all") }},
		{"deletes every request", func() { a.sh("kubectl delete ipamrequests --all") }},
		{"reboots " + h.name, func() { a.reboot(h) }},
		{"restarts the agent of " + h.name, func() { h.restartPod(thisRelease()) }},
		{"deletes the Node " + h.name, func() { h.deleteNode(); h.register() }},
		{"cordons " + h.name, func() { h.patchNode(`{"spec":{"unschedulable":true}}`) }},
	}
	action := actions[a.rng.IntN(len(actions))]
	a.t.Log("an admin ", action.name)
	action.run()
}

// The light cluster fails any test in which two pods have one address.
func TestAdminsAtRandom(t *testing.T) {
	l := newLight(t, thisRelease())
	a := &admins{light: l, rng: rand.New(rand.NewPCG(1, 32)), nodes: []*host{l.addHost("n1"), l.addHost("n2"), l.addHost("n3")}}
	anyNode := func() *host { return a.nodes[a.rng.IntN(len(a.nodes))] }
	a.makeNextRange()
	for range 20 {
		// No address is lost, or the range could not be filled again.
		for len(a.pods) < randomAddresses {
			a.startPod(anyNode())
		}
		a.act(anyNode())
		if len(a.pods) > 0 {
			a.endPod()
		}
	}
	end(a.pods...)
	a.sh("kubectl delete ipamranges --all --timeout 2m")
	a.awaitGone(ours+"ipamleases", "10.1.0.")
}
