package clusterplan

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// These stories are of pods that have their addresses from another IPAM.

// definition returns the one that the model's pods are on.
func definition(ipam string) *foreign.Definition {
	d := new(foreign.Definition)
	d.Namespace, d.Name, d.Spec.Config = "default", "net", `{"cniVersion":"1.0.0","type":"macvlan","ipam":{`+ipam+`}}`
	return d
}

// runForeign starts a pod with the first address, and has the monitor read the Pods.
func (s *story) runForeign(node int, name string) {
	s.world = s.after(move{do: func(w *world) {
		m := w.editMachine(node)
		p := w.newPod(m, wish{name: name})
		p.addrs, p.isForeign = []netip.Addr{firstAddress}, true
		m.pods = append(m.pods, p)
		w.writePod(m, p)
		clear(w.editMonitor(0).read)
	}}).rest(nil)
}

func TestRangeWithALinkCountsItsOwnDefinitionsPods(t *testing.T) {
	linked := func() map[ident.RangeName]*ranges.Range { return specOf(2, noCooldown, `,"link":"a"`) }
	adopting := linked()
	adopting[rangeName].Object.Annotations = map[string]string{v1alpha1.BeforeAnnotation: `{"default/net":"{}"}`}
	besideAForeignPod(t, adopting).wantNext("[10.0.0.2]")

	own, ours := definition(`"type":"host-local","subnet":"10.0.0.0/24"`), definition(`"type":"ipam-local","sharedRange":"r"`)
	s := besideAForeignPod(t, linked())
	s.do(func(w *world) { w.editMonitor(0).PutDefinition(own) })
	s.want(fmt.Sprint(len(s.api.leases), " leases"), "0 leases")
	s.world = s.after(move{do: func(w *world) {
		w.editMonitor(0).PutDefinition(ours)
		m := w.editMachine(1)
		m.pods = append(m.pods, w.newPod(m, wish{}))
	}}).rest([]string{"reads the Pods"})
	s.want(s.last(1), "until the monitor has read")
	s.rest()
	s.want(s.last(1), "[10.0.0.2]")
	// The change is reverted, and the first pod runs on.
	s.do(func(w *world) { w.editMonitor(0).PutDefinition(own) })
	s.wantNext("Full")
}

// An upgrade adopts the pods of another link before the admin can name the range's own.
func TestNamingTheLinkFreesWhatOtherLinksPodsHave(t *testing.T) {
	for ipam, want := range map[string]string{
		`"type":"whereabouts","range":"10.0.0.0/24"`:  "[10.0.0.1]",
		`"type":"ipam-local","sharedRange":"renamed"`: "Full",
		`"type":"whereabouts",`:                       "Full",
	} {
		s := tell(t, specOf(1, sticky), 0)
		s.do(func(w *world) { w.editMonitor(0).PutDefinition(definition(ipam)) })
		s.runForeign(0, "db-0")
		s.want(fmt.Sprint(len(s.api.leases), " lease and ", len(s.api.sticky)), "1 lease and 1")
		s.ranges[rangeName] = specOf(1, sticky, `,"link":"a"`)[rangeName]
		s.world = s.after(move{do: func(w *world) { w.editMonitor(0) }}).rest(nil)
		s.want(fmt.Sprint(len(s.api.sticky) == len(s.api.leases), s.runUnchecked(1, wish{})), "true", want)
	}
}

func TestDuplicateEndsWithOneOfItsPods(t *testing.T) {
	s := tell(t, specOf(2, sticky), 0)
	s.runForeign(0, "db-0")
	s.runForeign(1, "web")
	s.want(s.condition(v1alpha1.HasConflict), "default/web")
	s.end(0)
	if conflict := s.condition(v1alpha1.HasConflict); conflict != "" {
		t.Fatal(conflict)
	}
	s.want(s.run(2, wish{name: "db-0"}), "[10.0.0.2]")
}

func TestStaticPodDoesNotWaitForItsOwnAnnotation(t *testing.T) {
	s := besideAForeignPod(t, specOf(1, noCooldown))
	s.do(func(w *world) {
		w.endSandbox(0, 0)
		w.machines[0].pods[0].need.For.UID = "the hash of its manifest"
	})
	s.want(s.last(0), "[10.0.0.1]")
}

func TestAdoptedLeaseEndsOnANodeWithNoLeaser(t *testing.T) {
	s := tell(t, specOf(1, noCooldown), 0)
	bare := newMachine("bare", "bare")
	var p pod
	s.do(func(w *world) {
		w.register(bare)
		p = w.newPod(bare, wish{})
		p.addrs = []netip.Addr{firstAddress}
		w.writePod(bare, p)
		clear(w.editMonitor(0).read)
	})
	s.wantNext("Full")
	s.do(func(w *world) { w.deletePod(p) })
	s.want(s.last(1), "Full") // its leaser may only be late
	s.do(func(w *world) {
		w.editMonitor(0).WantsLeaser = func(name string, _ foreign.NodeFacts) bool { return name != bare.name }
	})
	s.want(s.last(1), "[10.0.0.1]")
}

// The pod has yet to start again, and its annotation shows an address that has gone to another node.
func TestStaleAnnotationCostsALiveNodeNoRequest(t *testing.T) {
	s := tell(t, specOf(1, noCooldown), 0)
	s.run(1, wish{})
	s.world = s.after(move{do: func(w *world) {
		p := w.newPod(w.machines[0], wish{})
		p.addrs = []netip.Addr{firstAddress}
		w.writePod(w.machines[0], p)
		clear(w.editMonitor(0).read)
		w.readPods(0)
	}})
	if plans[DropRequest](s.monitors[0]) {
		t.Fatal("the monitor would delete the node's IPAMRequest")
	}
}

func TestStickyPodDoesNotWaitForANodesAddress(t *testing.T) {
	s := tell(t, specOf(2, sticky), 0)
	s.want(s.run(0, wish{name: "db-0"}), "[10.0.0.1]")
	s.do(func(w *world) {
		w.endPod(0, 0)
		node := w.api.nodes["c"]
		node.Addresses = []netip.Addr{firstAddress}
		w.editAPI().nodes["c"] = node
	})
	s.want(s.run(1, wish{name: "db-0"}), "[10.0.0.2]")
}

func TestStickyPodDoesNotWaitForItsRouter(t *testing.T) {
	s := tell(t, specOf(2, sticky), 0)
	s.runForeign(0, "db-0")
	s.do(func(w *world) {
		w.endPod(0, 0)
		w.editMonitor(0).PutDefinition(definition(`"type":"ipam-local","sharedRange":"r","routes":[{"dst":"0.0.0.0/0","gw":"10.0.0.1"}]`))
	})
	s.want(s.run(1, wish{name: "db-0"}), "[10.0.0.2]")
}

func TestStickyPodIsToldHowToLeaveAnOccupiedAddress(t *testing.T) {
	s := tell(t, specOf(2, sticky), 0)
	s.probes = true
	s.run(0, wish{name: "db-0"})
	s.do(func(w *world) { w.powerOff(0); w.fence(w.machines[0].boot()) })
	s.ofDevices = []netip.Addr{firstAddress}
	_, name, _ := strings.Cut(s.run(1, wish{name: "db-0"}), "kubectl delete ipamstickyaddress ")
	s.do(func(w *world) { delete(w.editAPI().sticky, strings.TrimRight(name, "}]")) })
	s.want(s.last(1), "[10.0.0.2]")
}
