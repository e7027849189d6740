package clusterplan

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// In each of these stories, one thing other than the range's own lease shows an address.

var firstAddress = netip.MustParseAddr("10.0.0.1")

// runUnchecked is run for a story in which the model would see an address twice, and that is no fault.
func (s *story) runUnchecked(node int, w wish) string {
	s.world = s.after(move{do: func(in *world) {
		m := in.editMachine(node)
		m.pods = append(m.pods, in.newPod(m, w))
	}}).rest(nil)
	return s.last(node)
}

func twoRanges(ofFirst, ofSecond string) map[ident.RangeName]*ranges.Range {
	all := specOf(2, noCooldown, ofFirst)
	all["r2"] = namedRange("r2", `{"ranges":[[{"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.2","gateway":"none"}]]`+ofSecond+`}`)
	return all
}

func TestRangesOnOneLinkPassOverEachOthersLeases(t *testing.T) {
	for links, want := range map[[2]string]string{
		{"", ""}: "[10.0.0.2]", {`,"link":"a"`, ""}: "[10.0.0.2]", {`,"link":"a"`, `,"link":"a"`}: "[10.0.0.2]", {`,"link":"a"`, `,"link":"b"`}: "[10.0.0.1]",
	} {
		s := tell(t, twoRanges(links[0], links[1]), 0)
		s.run(0, wish{})
		s.want(fmt.Sprint(links, s.runUnchecked(1, wish{in: "r2"})), want)
	}
}

func TestNoPodGetsANodesAddress(t *testing.T) {
	s := tell(t, specOf(2), 0)
	s.do(func(w *world) {
		node := w.api.nodes["c"]
		node.Addresses = []netip.Addr{firstAddress}
		w.editAPI().nodes["c"] = node
	})
	s.want(s.run(0, wish{}), "[10.0.0.2]")
	s.want(s.run(1, wish{address: "10.0.0.1"}), "in use by the Node c")
}

func TestNoPodGetsAnotherRangesGateway(t *testing.T) {
	all := specOf(2)
	all["r2"] = namedRange("r2", `{"ranges":[[{"subnet":"10.0.0.0/24","rangeStart":"10.0.0.100"}]]}`)
	tell(t, all, 0).wantNext("[10.0.0.2]")
}

func (s *story) wantNext(addrs string) { s.Helper(); s.want(s.run(1, wish{}), addrs) }

func TestRouterGoesOnlyToAPodThatAsks(t *testing.T) {
	s := tell(t, specOf(2), 0)
	s.do(func(w *world) {
		w.cutOff(2) // or its leaser would write its own list again
		request := w.api.requests["c"].DeepCopy()
		request.Spec.Networks = []v1alpha1.NetworkList{{Network: networkOf(rangeName), NextHops: []v1alpha1.Address{{Addr: firstAddress}}}}
		w.editAPI().requests["c"] = request
	})
	s.wantNext("[10.0.0.2]")
	s.want(s.run(0, wish{address: "10.0.0.1"}), "[10.0.0.1]")
}

func besideAForeignPod(t *testing.T, all map[ident.RangeName]*ranges.Range) *story {
	s := scenario{ranges: all, nodes: []string{"a", "b"}, leaders: 1, mostRequests: 1 << 30, foreign: &wish{on: "a", address: "10.0.0.1"}}
	return &story{t, s.start()}
}

func TestWhatARunningPodShowsIsTaken(t *testing.T) {
	s := besideAForeignPod(t, specOf(1, noCooldown))
	s.wantNext("Full")
	s.do(func(w *world) { clear(w.editAPI().leases) })
	s.want(s.last(1), "Full")
	s.end(0)
	s.want(s.last(1), "[10.0.0.1]")
}

// The pod's author can write the annotation.
func TestPodThatARangeDoesNotAdmitTakesNothing(t *testing.T) {
	s := besideAForeignPod(t, specOf(1, `,"namespaceSelector":{"matchLabels":{"team":"blue"}}`))
	s.want(s.runUnchecked(1, wish{}), "[10.0.0.1]")
}

func TestAdoptedPodDoesNotWaitForItsOwnAnnotation(t *testing.T) {
	s := besideAForeignPod(t, specOf(1, noCooldown))
	s.do(func(w *world) { w.endSandbox(0, 0) })
	s.want(s.last(0), "[10.0.0.1]")
}

func TestNewRangeWaitsUntilThePodsAreRead(t *testing.T) {
	s := besideAForeignPod(t, specOf(1, noCooldown))
	s.world = s.after(move{do: func(w *world) {
		clear(w.editAPI().leases)
		w.monitors[0] = w.newMonitor("next", 0)
		w.relist(0)
		m := w.editMachine(1)
		m.pods = append(m.pods, w.newPod(m, wish{}))
	}}).rest([]string{"reads the Pods"})
	s.want(s.last(1), "until the monitor has read")
}

func TestPoolThatTheRangeDoesNotNameCounts(t *testing.T) {
	s := tell(t, specOf(2), 0)
	s.do((*world).startUnderWhereabouts)
	s.wantNext("[10.0.0.2]")
}

func TestClusterKeepsTheCooldownOfANodeThatLeaves(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.end(0)
	s.do(func(w *world) {
		node := w.api.nodes["a"]
		node.IsLeaving = true
		w.editAPI().nodes["a"] = node
	})
	s.do(func(w *world) { w.powerOff(0) })
	s.wantNext("Cooling 0 used, 1 cooling")
	s.do((*world).passTime)
	s.want(s.last(1), "[10.0.0.1]")
}

func TestLeaserThatIsStoppedReturnsWhatIsCooling(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.end(0)
	s.want(fmt.Sprint(len(s.after(move{do: func(w *world) { w.think(0, anyNumber, true) }}).machines[0].giveUps), " given up"), "1 given up")
}

// A leaser may be down on a node whose pods run.
func TestFenceFreesNothingOfABootThatAReadyNodeNames(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	a, boot := s.monitors[0].clone(), s.machines[0].boot()
	a.PutFence(v1alpha1.NewFence(boot, v1alpha1.ByAdmin))
	a.doubts[boot] = doubt{call{"unanswered", epoch}, true}
	if plans[Release](a) {
		t.Fatal("the monitor would free its lease")
	}
}

// The taint may be left over from the machine that had the name before.
func TestTaintFencesOnlyTheBootThatItsNodeNames(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) {
		w.cutOff(0)
		w.editAPI().nodes["a"] = foreign.NodeFacts{UID: w.api.nodes["a"].UID, Boot: "another", IsOutOfService: true}
	})
	s.wantNext("Full")
}

func TestLinkIsNotAskedAboutWhatAPodHasJustGivenUp(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.probes = true
	s.run(0, wish{})
	s.end(0)
	s.do(func(w *world) { w.think(0, anyNumber, true) })
	s.do((*world).passTime)
	s.ofDevices = []netip.Addr{firstAddress} // a switch answers from its cache
	s.want(s.runUnchecked(1, wish{}), "[10.0.0.1]")
}

func TestLinkIsAskedAfterAFence(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.probes = true
	s.run(0, wish{})
	s.do(func(w *world) {
		w.editMonitor(0).noteEcho(firstAddress, epoch)
		w.cutOff(0)
		w.fence(w.machines[0].boot())
	})
	s.wantNext("1 occupied")
}

func TestPodGetsOnlyItsZonesAddresses(t *testing.T) {
	s := tell(t, rangeOf(twoZones+"}"), 0)
	s.wantNext("[10.0.2.2]")
	s.want(s.run(2, wish{}), "[]")
	if slices.ContainsFunc(byName(s.api.leases), func(l *v1alpha1.IPAMLease) bool { return l.Spec.Node == "c" }) {
		t.Fatal("a node that no range selects has a lease")
	}
}

// The node dies before it has written that its request is closed.
func TestFencedBootsRequestIsNotAnsweredAgain(t *testing.T) {
	s := tell(t, specOf(1, sticky), 0)
	s.world = s.after(move{do: func(w *world) {
		m := w.editMachine(0)
		m.pods = append(m.pods, w.newPod(m, wish{name: "db-0"}))
		w.think(0, anyNumber, false)
		w.publish(0)
		w.powerOff(0)
	}})
	s.rest()
	s.do(func(w *world) { w.fence(w.machines[0].boot()) })
	s.want(s.run(1, wish{name: "db-0"}), "[10.0.0.1]")
}

func TestAdoptedPodThatAsksForItsAddressIsNotRefused(t *testing.T) {
	s := besideAForeignPod(t, specOf(2, noCooldown))
	s.world = s.after(move{do: func(w *world) {
		w.endSandbox(0, 0)
		w.machines[0].pods[0].need.Addresses = []netip.Addr{firstAddress}
		w.think(0, anyNumber, false)
		w.publish(0)
	}})
	if plans[SetAnswers](s.monitors[0]) {
		t.Fatal("the monitor would refuse it")
	}
	s.rest()
	s.want(s.last(0), "[10.0.0.1]")
}
