package clusterplan

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// midMigration has a virtual machine on a and on b, with the one address.
func midMigration(t *testing.T) *story {
	s := tell(t, specOf(1, noCooldown), 0)
	s.run(0, wish{vm: vmStarts})
	s.want(s.run(1, wish{vm: vmMigrates}), "[10.0.0.1]")
	return s
}

func (s *story) holders() (nodes []string) {
	for _, h := range s.api.leases["r.10.0.0.1"].Holders() {
		nodes = append(nodes, h.Node)
	}
	return nodes
}

// Of two leases, each monitor could miss the other's.
func TestMigrationHasOneLease(t *testing.T) {
	s := midMigration(t)
	s.want(fmt.Sprint(len(s.api.leases), s.holders()), "1 [a b]")
}

func TestFailedMigrationsTargetHoldsUpNoOther(t *testing.T) {
	s := tell(t, specOf(1, noCooldown), 0)
	s.run(0, wish{vm: vmStarts})
	s.do(func(w *world) {
		for _, node := range []int{1, 2} {
			m := w.editMachine(node)
			m.pods = append(m.pods, w.newPod(m, wish{vm: vmMigrates}))
		}
	})
	s.want(fmt.Sprint(s.holders()), "[a c]")
}

func TestOldReturnDropsNoNewHold(t *testing.T) {
	s := midMigration(t)
	l := s.api.leases["r.10.0.0.1"]
	old := v1alpha1.Return{Key: l.Key(), UID: l.UID, Request: l.Spec.Request}
	s.end(0)
	s.want(s.run(0, wish{vm: vmMigrates}), "[10.0.0.1]")
	a, late := s.monitors[0].clone(), s.api.requests["a"].DeepCopy()
	late.Spec.Returns = []v1alpha1.Return{old}
	if a.PutRequest(late); plans[Release](a) {
		t.Fatal("the monitor would take the node off the lease")
	}
}

func TestRestoreDuringAMigrationIsNoConflict(t *testing.T) {
	s := midMigration(t)
	s.do(func(w *world) {
		clear(w.editAPI().leases)
		w.monitors[0] = w.newMonitor("next", 0)
		w.relist(0)
	})
	s.want(fmt.Sprint(len(s.holders()), " holders, ", s.status().Conflicts, " conflicts"), "2 holders, 0 conflicts")
}

func TestEachSideOfAMigrationLeavesByItsOwnFence(t *testing.T) {
	for fenced, want := range []string{"[b]", "[a]"} {
		s := midMigration(t)
		s.do(func(w *world) { w.powerOff(fenced); w.fence(w.machines[fenced].boot()) })
		s.want(fmt.Sprint(s.holders()), want)
	}
}

func TestLeaserOfTheLastReleaseSharesNoLease(t *testing.T) {
	s := tell(t, specOf(1, noCooldown), 0)
	s.run(0, wish{vm: vmStarts})
	s.do(func(w *world) {
		w.cutOff(0) // or its leaser would write its own list again
		request := w.api.requests["a"].DeepCopy()
		request.Spec.ListsLeases = false
		w.editAPI().requests["a"] = request
	})
	s.want(s.run(1, wish{vm: vmMigrates}), "whose leaser must be upgraded")
}

func TestWhoseAPodIs(t *testing.T) {
	const ordinary, own, target = "ordinary", "the virtual machine's", "a target"
	for name, c := range map[string]struct {
		change func(*world, *foreign.Pod)
		want   string
	}{
		"as KubeVirt makes it":      {func(*world, *foreign.Pod) {}, target},
		"with labels and no owner":  {func(_ *world, p *foreign.Pod) { p.OwnerReferences = nil }, ordinary},
		"of an earlier run":         {func(_ *world, p *foreign.Pod) { p.OwnerReferences[0].UID = "earlier" }, ordinary},
		"on another node":           {func(_ *world, p *foreign.Pod) { p.Spec.NodeName = "c" }, ordinary},
		"a namesake of the asker":   {func(_ *world, p *foreign.Pod) { p.UID = types.UID("namesake") }, ordinary},
		"naming another migration":  {func(_ *world, p *foreign.Pod) { p.Labels[foreign.MigrationUIDLabel] = "another" }, own},
		"after its migration's end": {func(w *world, _ *foreign.Pod) { w.migration = "" }, own},
	} {
		w := tell(t, specOf(1), 0).clone()
		w.newPod(w.machines[0], wish{vm: vmStarts})
		asker := w.newPod(w.machines[1], wish{vm: vmMigrates}).need.For
		c.change(w, w.api.pods[asker.Name])
		g, err := findGuest(context.Background(), apiServer{world: w}, "b", asker)
		got := map[[2]bool]string{{false, false}: ordinary, {true, false}: own, {true, true}: target}[[2]bool{g.vmi != "", g.isTarget}]
		if got != c.want || err != nil {
			t.Errorf("a pod %s is %s (%v), want %s", name, got, err, c.want)
		}
	}
}

// The guest would go on with its address, and that would go to a pod once the source had ended.
func TestTargetGetsNoOtherAddressThanItsGuests(t *testing.T) {
	s := tell(t, twoRanges("", ""), 0)
	s.run(0, wish{vm: vmStarts})
	s.want(s.run(1, wish{vm: vmMigrates, in: "r2"}), "Invalid", "has 10.0.0.1 from the IPAMRange r; restart it")

	s = tell(t, specOf(2), 0)
	s.run(0, wish{vm: vmStarts})
	s.changeRanges(specOf(2, `,"exclude":["10.0.0.1"]`))
	s.want(s.run(1, wish{vm: vmMigrates}), "Invalid", "has 10.0.0.1, and no range")
}

func (s *story) changeRanges(all map[ident.RangeName]*ranges.Range) {
	s.do(func(w *world) { w.ranges, w.editMonitor(0).ranges = all, all })
}

func TestVMKeepsItsAddressThroughARename(t *testing.T) {
	for _, isOldDeleted := range []bool{false, true} {
		all := twoRanges("", "")
		s := tell(t, all, 0)
		s.run(2, wish{})
		s.want(s.run(0, wish{vm: vmStarts}), "[10.0.0.2]")
		s.end(2)
		s.end(0)
		if isOldDeleted {
			going := all[rangeName].Object.DeepCopy()
			going.DeletionTimestamp = new(metav1.NewTime(epoch))
			s.changeRanges(map[ident.RangeName]*ranges.Range{rangeName: ranges.Parse(going), "r2": all["r2"]})
		}
		s.want(fmt.Sprint(isOldDeleted, s.run(1, wish{vm: vmStarts, in: "r2"})), "[10.0.0.2]")
	}
}

func TestOwnerWhoseFirstAddressIsOccupiedGetsAnother(t *testing.T) {
	for _, owner := range []wish{{vm: vmStarts}, {name: "db-0"}} {
		s := tell(t, specOf(2, sticky), 0)
		s.probes, s.ofDevices = true, []netip.Addr{firstAddress}
		// The node writes its list while the link is being asked.
		s.world = s.after(move{do: func(w *world) {
			m := w.editMachine(0)
			m.pods = append(m.pods, w.newPod(m, owner))
		}}).rest([]string{"confirms a lease"})
		s.rest()
		s.want(s.last(0), "[10.0.0.2]")
	}
}

// After an untrue fence, it is the machine's earlier run that answers.
func TestVMWaitsForItsAddressWhileThatIsOccupied(t *testing.T) {
	s := tell(t, specOf(2), 0)
	s.probes = true
	s.run(0, wish{vm: vmStarts})
	s.do(func(w *world) { w.cutOff(0); w.fence(w.machines[0].boot()) })
	s.want(s.run(1, wish{vm: vmStarts}), "Waiting", "a MAC on the link")
}

func TestTargetLeavesALeaseWhoseAdoptedSourceRuns(t *testing.T) {
	s := midMigration(t)
	a, l := s.monitors[0].clone(), s.api.leases["r.10.0.0.1"].DeepCopy()
	l.Spec.Adopted = []v1alpha1.AdoptedPod{{Node: "a", InGuest: true}}
	for _, h := range l.Holders() {
		request := s.api.requests[h.Node].DeepCopy()
		request.Spec.Returns = []v1alpha1.Return{{Key: l.Key(), UID: l.UID, Request: h.Request}}
		a.PutRequest(request)
	}
	s.want(a.newPlan(epoch).release(l, false)[0].(Release).Holder.Node, "b")
}

func TestWhichAddressIsTheVirtualMachines(t *testing.T) {
	addrs := func(lasts string) (all []netip.Addr) {
		for _, last := range lasts {
			all = append(all, netip.MustParseAddr("10.0.0."+string(last)))
		}
		return all
	}
	// The pod has 1.
	for ofGuest, want := range map[string]string{"": "1", "1": "1", "21": "1", "2": "2", "32": "3"} {
		got := slices.DeleteFunc(addrs("123"), func(addr netip.Addr) bool {
			isShown := addr == firstAddress || slices.Contains(addrs(ofGuest), addr)
			return !isShown || !isVirtualMachines(addr, addrs("1"), addrs(ofGuest))
		})
		if !slices.Equal(got, addrs(want)) {
			t.Errorf("got %s for a guest with %s, want %s", got, addrs(ofGuest), addrs(want))
		}
	}
}

// A target that was kept quiet could not route for its guest.
func TestPodThatRoutesForItsGuestKeepsItsOwnAddress(t *testing.T) {
	for binding, want := range map[string]bool{"bridge": true, "masquerade": false} {
		var vmi foreign.VMI
		text := `{"spec":{"networks":[{"name":"default","pod":{}}],"domain":{"devices":{"interfaces":[{"name":"default","` + binding + `":{}}]}}}}`
		if err := json.Unmarshal([]byte(text), &vmi); err != nil || vmi.GivesToGuest("eth0") != want || !vmi.GivesToGuest("net1") {
			t.Errorf("with %s the guest has eth0's address: %v (%v), want %v", binding, vmi.GivesToGuest("eth0"), err, want)
		}
	}
}
