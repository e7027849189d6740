package clusterplan

import (
	"context"
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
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
