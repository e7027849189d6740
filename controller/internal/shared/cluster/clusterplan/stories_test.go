package clusterplan

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// These tests tell a story in the model's world, and look at more than its safety.

type story struct {
	*testing.T
	*world
}

func tell(t *testing.T, all map[ident.RangeName]*ranges.Range, spares int) *story {
	s := scenario{ranges: all, nodes: []string{"a", "b", "c"}, leaders: 1, spares: spares, mostRequests: 1 << 30}
	return &story{t, s.start()}
}

// rest lets everyone take turns for a good while. Time stands still, and a dead node stays so.
func (s *story) rest() {
	s.world = s.world.rest([]string{"cools", "boots", "is tainted", "is fenced", "is in touch again"})
	if err := s.checkSafe(); err != nil {
		s.Fatal(err)
	}
}

func (s *story) do(change func(*world)) {
	s.world = s.after(move{do: change})
	s.rest()
}

// run starts a pod on a node, and returns its addresses, or what its ADD is told.
func (s *story) run(node int, w wish) string {
	s.do(func(in *world) {
		m := in.editMachine(node)
		m.pods = append(m.pods, in.newPod(m, w))
	})
	return s.last(node)
}

func (s *story) last(node int) string {
	m := s.machines[node]
	if addrs := m.pods[len(m.pods)-1].addrs; addrs != nil {
		return fmt.Sprint(addrs)
	}
	return fmt.Sprint(s.api.requests[m.name].Status.Answers)
}

func (s *story) end(node int) { s.do(func(w *world) { w.endPod(node, len(w.machines[node].pods)-1) }) }

func (s *story) status() v1alpha1.RangeStatus {
	_, reports := s.monitors[0].clone().Tidy(epoch)
	return reports[rangeName].Status
}

// condition returns the reason and the message of one that is true, or else "".
func (s *story) condition(kind string) string {
	if c := meta.FindStatusCondition(s.status().Conditions, kind); c != nil && c.Status == metav1.ConditionTrue {
		return c.Reason + ": " + c.Message
	}
	return ""
}

func plans[S Step](a *monitor) bool {
	return slices.ContainsFunc(a.plan(), func(step Step) bool { _, is := step.(S); return is })
}

func (s *story) want(got string, parts ...string) {
	s.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			s.Fatalf("got %s, want %q in it", got, part)
		}
	}
}

func (s *story) counts() string {
	status := s.status()
	return fmt.Sprintf("%d used, %d spare, %s free, %d stranded", status.Used, status.Spare, status.Free, status.Stranded)
}

func TestSparesShrinkToNoneAsTheRangeTightens(t *testing.T) {
	s := tell(t, specOf(12, noCooldown), 2)
	s.run(0, wish{})
	s.want(s.counts(), "1 used, 2 spare, 9 free")
	for range 10 {
		s.want(s.run(1, wish{}), "[10.0.0.")
	}
	s.want(s.counts(), "11 used, 0 spare, 1 free")
	s.want(s.run(2, wish{}), "[10.0.0.")
	s.want(s.run(2, wish{}), "Full 12 used, 0 cooling")
}

func TestLeavingNodeReturnsItsSpares(t *testing.T) {
	s := tell(t, specOf(50), 2)
	s.run(0, wish{})
	s.do(func(w *world) {
		node := w.api.nodes["a"]
		node.IsLeaving = true
		w.editAPI().nodes["a"] = node
	})
	s.want(s.counts(), "1 used, 0 spare")
}

func TestLateAnswerThatCannotGoBackCountsAsASpare(t *testing.T) {
	network, key := networkOf(rangeName), v1alpha1.KeyOf(rangeName, netip.MustParseAddr("10.0.0.1"))
	late := v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: v1alpha1.Holder{Node: "a", Network: network.Name, Request: "closed"}}, v1alpha1.LeaseStatus{})
	for trace, want := range map[nodeplan.Trace]int{nodeplan.OnInterface: 1, nodeplan.Cooled: 2, nodeplan.Reserved: 2} {
		n := nodeplan.Node{
			Name: "a", InTouch: true, NewID: func() lease.RequestID { return "new" }, Facts: foreign.NodeFacts{UID: "a"},
			Ranges: specOf(50), Spares: map[lease.Network]int{network: 2},
			Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{key: late}, Traces: map[v1alpha1.Key]nodeplan.Trace{key: trace},
		}
		if got := len(n.Next().Open); got != want {
			t.Errorf("with the trace %d the node asks for %d spares, want %d", trace, got, want)
		}
	}
}

func TestCooldownHoldsAcrossNodes(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.end(0)
	s.want(s.run(1, wish{}), "Cooling 0 used, 1 cooling")
	s.do(func(w *world) { w.editMachine(0).warm = nil })
	s.want(s.last(1), "[10.0.0.1]")
}

func TestAddressFollowsItsPod(t *testing.T) {
	s := tell(t, specOf(3, sticky), 0)
	s.run(2, wish{})
	s.want(s.run(0, wish{name: "db-0"}), "[10.0.0.2]")
	s.end(2)
	s.do(func(w *world) { w.editMachine(2).warm = nil })
	s.want(s.run(1, wish{name: "db-0"}), "Waiting 10.0.0.2 follows this pod", "on node a", "kubectl ipam fence a")
	s.end(0)
	s.want(s.last(1), "[10.0.0.2]")

	s.do(func(w *world) { w.powerOff(1) })
	s.want(s.run(0, wish{name: "db-0"}), "on node b")
	s.want(s.counts(), "1 stranded")
	s.do(func(w *world) {
		node := w.api.nodes["b"]
		node.IsOutOfService, node.IsReady = true, false
		w.editAPI().nodes["b"] = node
	})
	s.want(s.last(0), "[10.0.0.2]")
}

func TestSetAsideAddressGoesLast(t *testing.T) {
	s := tell(t, specOf(2, sticky, noCooldown), 0)
	s.want(s.run(0, wish{name: "db-0"}), "[10.0.0.1]")
	s.end(0)
	s.want(s.run(1, wish{}), "[10.0.0.2]")
	s.want(s.run(1, wish{}), "[10.0.0.1]")
	s.end(1)
	s.want(fmt.Sprint(len(s.api.sticky), " remembered"), "0 remembered")
}

func TestSetAsideAddressIsLetGoInTime(t *testing.T) {
	s := tell(t, specOf(2, sticky, noCooldown), 0)
	s.run(0, wish{name: "db-0"})
	s.end(0)
	recalls := func(after time.Duration) bool {
		steps, _ := s.monitors[0].clone().Tidy(epoch.Add(after))
		return slices.ContainsFunc(steps, func(step Step) bool {
			update, isUpdate := step.(Update)
			return isUpdate && update.Lease.IsRecalled()
		})
	}
	s.want(fmt.Sprint(recalls(59*time.Minute), recalls(61*time.Minute)), "false true")
}

func TestRequestedAddress(t *testing.T) {
	s := tell(t, specOf(20), 2)
	s.run(0, wish{})
	s.want(s.run(1, wish{address: "10.0.0.2"}), "[10.0.0.2]") // it was a's spare
	s.want(s.run(2, wish{address: "10.0.0.1"}), "InUse requested IP address 10.0.0.1 is in use on node a")
}

// A fence that stayed would take effect at the node's next silence.
func TestNodeThatAnswersOverrulesAFence(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) { w.markSilent(w.machines[0]); w.fence(w.machines[0].boot()) })
	s.want(s.run(1, wish{}), "Full")
	s.want(fmt.Sprint(len(s.api.fences), " fences"), "0 fences")
	s.do(func(w *world) { w.cutOff(0) })
	s.want(s.run(2, wish{}), "Full", "1 stranded")
}

func TestLeaseThatIsDeletedByHandIsMadeAgain(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) {
		w.cutOff(0)
		clear(w.editAPI().leases)
	})
	s.want(s.run(1, wish{}), "Full", "1 stranded")
}

// The monitor starts on an etcd that has lost all trace of a's pod, and b's pod is waiting.
func TestNewMonitorHearsTheNodesFirst(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.run(1, wish{})
	s.world = s.after(move{do: func(w *world) {
		clear(w.editAPI().leases)
		delete(w.api.requests, "a")
		w.api.requests["b"] = &v1alpha1.IPAMRequest{ObjectMeta: w.api.requests["b"].ObjectMeta, Spec: w.api.requests["b"].Spec}
		w.monitors[0] = w.newMonitor("next", 0)
		w.relist(0)
		w.readPods(0)
	}})
	if plans[Grant](s.monitors[0]) {
		t.Fatal("the monitor grants before the roll call")
	}
	s.rest()
	s.want(s.last(1), "Full 1 used")
}

func TestConflictIsReported(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	key := v1alpha1.KeyOf(rangeName, netip.MustParseAddr("10.0.0.1"))
	s.world = s.after(move{do: func(w *world) {
		m := w.editMachine(1)
		m.held[key] = nodeplan.Held{Key: key, Network: networkOf(rangeName), Request: "lost", Readiness: nodeplan.Usable, WasUsed: true}
		m.pods = []pod{{name: "old", need: wish{}.need("old"), addrs: []netip.Addr{key.Addr()}, hasFile: true}}
	}}).rest(nil)
	s.want(s.condition(v1alpha1.HasConflict), "10.0.0.1 is leased to node a, and node b has it too")
}

func TestNodeCannotReturnAnothersLease(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	l, a := s.api.leases["r.10.0.0.1"], s.monitors[0].clone()
	forged := s.api.requests["b"].DeepCopy()
	forged.Spec.Returns = []v1alpha1.Return{{Key: l.Key(), UID: l.UID, Request: l.Spec.Request}}
	a.PutRequest(forged)
	if a.isLeaving(l) || len(a.Serve(epoch)) > 0 {
		t.Fatal("the monitor takes the return")
	}
}

func TestRenamedNodeKeepsItsPodsAndStrandsNothing(t *testing.T) {
	s := tell(t, specOf(9, noCooldown), 2)
	s.run(0, wish{})
	s.do(func(w *world) { w.rename(0) })
	s.want(s.counts(), "1 used", "0 stranded")
	s.want(s.api.leases["r.10.0.0.1"].Spec.Node, "a2")
}

func TestRebootNeedsNoFence(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) {
		w.powerOff(0)
		m := w.machines[0]
		m.isOn, m.Boot = true, m.Boot+"+"
		w.register(m)
	})
	s.want(s.run(1, wish{}), "[10.0.0.1]")
}

func TestStrandedSaysWhatToDo(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) { w.cutOff(0) })
	s.want(s.condition(v1alpha1.HasStranded), "NodeSilent", "out-of-service")
	s.do(func(w *world) { delete(w.editAPI().nodes, "a") })
	s.want(s.condition(v1alpha1.HasStranded), "NodeDeleted", "kubectl ipam fence a", "fenceDeletedNodes")
	s.do(func(w *world) { w.addMachine(newMachine("a", "atwin")) })
	s.want(s.condition(v1alpha1.HasStranded), "NodeReplaced", "leaves the new one alone")
}

func TestEachZoneIsFullByItself(t *testing.T) {
	s := tell(t, rangeOf(twoZones+"}"), 0)
	s.want(s.run(0, wish{}), "[10.0.1.2]")
	s.want(s.run(0, wish{}), "Full")
	s.want(s.run(1, wish{}), "[10.0.2.2]")
}

func TestVMKeepsItsAddressWhereverItRuns(t *testing.T) {
	s := tell(t, specOf(2, noCooldown), 0)
	s.want(s.run(0, wish{vm: vmStarts}), "[10.0.0.1]")
	s.want(s.run(1, wish{vm: vmMigrates}), "[10.0.0.1]")
	s.end(0)
	s.want(s.api.leases["r.10.0.0.1"].Spec.Node, "b")
	s.end(1)
	s.want(s.run(0, wish{}), "[10.0.0.2]")
	s.want(s.run(0, wish{}), "Full")
	s.want(s.run(2, wish{vm: vmStarts}), "[10.0.0.1]")
}

func TestSecondRunOfAVMWaitsForTheFirstToEnd(t *testing.T) {
	s := tell(t, specOf(2, noCooldown), 0)
	s.run(0, wish{vm: vmStarts})
	s.want(s.run(1, wish{vm: vmStarts}), "Waiting", "on node a")
	s.end(0)
	s.want(s.last(1), "[10.0.0.1]")
}

func TestFaultyPoolStopsLeases(t *testing.T) {
	huge := map[string]foreign.Allocation{}
	for i := range 9000 {
		huge[fmt.Sprint(i)] = foreign.Allocation{ID: strings.Repeat("f", 64), Pod: "default/" + strings.Repeat("p", 50), IfName: "net1"}
	}
	for want, allocations := range map[string]map[string]foreign.Allocation{
		`has the offset "65536", which is outside`: {"65536": {}}, `the offset "-1"`: {"-1": {}}, `the offset "x\n"`: {"x\n": {}},
		"is too large to take a placeholder": huge,
	} {
		s := tell(t, specOf(4, withWhereabouts), 0)
		pool := new(foreign.IPPool)
		pool.Namespace, pool.Name, pool.Spec.Range, pool.Spec.Allocations = "kube-system", "10.0.0.0-16", "10.0.0.0/16", allocations
		s.world = s.after(move{do: func(w *world) { w.editAPI().pool = pool }})
		s.want(s.run(0, wish{}), "Invalid", "kube-system/10.0.0.0-16", want)
		s.want(fmt.Sprint(s.status().Ready), "false")
	}
}

func TestHugeRangeCostsNothingForItsSize(t *testing.T) {
	s := tell(t, rangeOf(`{"ranges":[[{"subnet":"fd00::/32"}]],"exclude":["fd00::/33"]}`), 2)
	s.want(s.run(0, wish{}), "[fd00:0:8000::]")
	s.want(s.status().Free, "39614081257132168796771975165")
}

func TestPlaceholderLastsAsLongAsItsLease(t *testing.T) {
	s := tell(t, specOf(2, withWhereabouts, noCooldown), 0)
	s.run(0, wish{})
	if plans[Unhold](s.monitors[0]) {
		t.Fatal("the monitor would remove the placeholder of a running pod")
	}
	s.do((*world).startUnderWhereabouts)
	s.want(fmt.Sprint(s.ofWhereabouts, s.status().Whereabouts, " ", s.counts()), "[10.0.0.2] 1 2 used, 0 spare, 0 free")
	s.end(0)
	s.want(poolText(s.api.pool), "{2default/theirssandbox}")
}

func TestRangeSaysThatItAwaitsAPool(t *testing.T) {
	s := tell(t, specOf(2, withWhereabouts), 0)
	a := s.monitors[0].clone()
	a.ReplacePools(nil, nil)
	_, reports := a.Tidy(epoch)
	status := reports[rangeName].Status
	s.want(fmt.Sprint(status.Ready, status.Message), "false", "can be made in the namespace kube-system")
}
