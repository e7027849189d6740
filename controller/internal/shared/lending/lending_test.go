package lending

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// These tests tell a story in the model's world, and look at more than its safety.

type story struct {
	*testing.T
	*world
}

func tell(t *testing.T, r *Range, spares int) *story {
	s := scenario{r: r, nodes: []string{"a", "b", "c"}, leaders: 1, spares: spares, mostRequests: 1 << 30}
	return &story{t, s.start()}
}

// rest lets everyone take turns for a good while. Time stands still, and a dead node stays so.
func (s *story) rest() {
	for range 12 {
		done := map[string]bool{}
		isNext := func(m move) bool {
			return !done[m.actor+m.what] && !slices.Contains([]string{"cools", "boots", "is tainted", "is fenced", "is in touch again"}, m.what)
		}
		for moves := s.moves(); slices.ContainsFunc(moves, isNext); moves = s.moves() {
			m := moves[slices.IndexFunc(moves, isNext)]
			done[m.actor+m.what], s.world = true, s.after(m)
		}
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
		in.started++
		m.pods = append(m.pods, pod{name: WaiterID(fmt.Sprint("pod", in.started)), need: w.need()})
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

func (s *story) status() RangeStatus {
	_, statuses := s.allocators[0].Tidy(epoch)
	return statuses[rangeName]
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
	network := wish{}.need().Network
	late := NewLease(LeaseSpec{Network: network, Address: netip.MustParseAddr("10.0.0.1"), Node: "a", Request: "closed"}, Spare)
	for trace, want := range map[Trace]int{OnInterface: 1, Absent: 2, Present: 2} {
		n := Node{
			Name: "a", InTouch: true, NewID: func() lease.RequestID { return "new" },
			Ranges: map[ident.RangeName]*Range{rangeName: specOf(50)}, Spares: map[lease.Network]int{network: 2},
			Leases: map[Key]*IPAMLease{late.Key(): late}, Traces: map[Key]Trace{late.Key(): trace},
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

const db0 ident.Follower = "default/db-0/net1"

func TestAddressFollowsItsPod(t *testing.T) {
	s := tell(t, specOf(3, sticky), 0)
	s.run(2, wish{})
	s.want(s.run(0, wish{follower: db0}), "[10.0.0.2]")
	s.end(2)
	s.do(func(w *world) { w.editMachine(2).warm = nil })
	s.want(s.run(1, wish{follower: db0}), "Waiting 10.0.0.2 follows this pod", "on node a", "kubectl ipam fence a")
	s.end(0)
	s.want(s.last(1), "[10.0.0.2]")

	s.do(func(w *world) { w.powerOff(1) })
	s.want(s.run(0, wish{follower: db0}), "on node b")
	s.want(s.counts(), "1 stranded")
	s.do(func(w *world) {
		node := w.api.nodes["b"]
		node.IsOutOfService = true
		w.editAPI().nodes["b"] = node
	})
	s.want(s.last(0), "[10.0.0.2]")
}

func TestSetAsideAddressGoesLast(t *testing.T) {
	s := tell(t, specOf(2, sticky, noCooldown), 0)
	s.want(s.run(0, wish{follower: db0}), "[10.0.0.1]")
	s.end(0)
	s.want(s.run(1, wish{}), "[10.0.0.2]")
	s.want(s.run(1, wish{}), "[10.0.0.1]")
	s.end(1)
	s.want(fmt.Sprint(len(s.api.sticky), " remembered"), "0 remembered")
}

func TestSetAsideAddressIsLetGoInTime(t *testing.T) {
	s := tell(t, specOf(2, sticky, noCooldown), 0)
	s.run(0, wish{follower: db0})
	s.end(0)
	recalls := func(after time.Duration) bool {
		steps, _ := s.allocators[0].Tidy(epoch.Add(after))
		return slices.ContainsFunc(steps, func(step Step) bool { _, is := step.(SetRecall); return is })
	}
	s.want(fmt.Sprint(recalls(59*time.Minute), recalls(61*time.Minute)), "false true")
}

func TestRequestedAddress(t *testing.T) {
	s := tell(t, specOf(20), 2)
	s.run(0, wish{})
	s.want(s.run(1, wish{address: "10.0.0.2"}), "[10.0.0.2]") // it was a's spare
	s.want(s.run(2, wish{address: "10.0.0.1"}), "InUse requested IP address 10.0.0.1 is in use on node a")
}

func TestAnsweringAgentOverrulesAFence(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) {
		for name, l := range w.editAPI().leases {
			fenced := *l
			fenced.Spec.Fenced = true
			w.api.leases[name] = &fenced
		}
	})
	s.want(s.run(1, wish{}), "Full")
	s.do(func(w *world) { w.cutOff(0) })
	s.want(s.run(2, wish{}), "Full", "1 stranded")
}

func TestLeaseThatIsDeletedByHandIsMadeAgain(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) {
		w.cutOff(0)
		w.editAllocator(0).Hear("a", lease.Report{Identity: w.machines[0].Identity}, epoch) // it was last heard before its ADD
		clear(w.editAPI().leases)
	})
	s.want(s.run(1, wish{}), "Full", "1 stranded")
}

func TestConflictIsReported(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	s.do(func(w *world) {
		m, key := w.editMachine(1), Key{rangeName, netip.MustParseAddr("10.0.0.1")}
		m.held[key] = Holding{Key: key, Network: network, Request: "lost", WasUsed: true}
		m.pods = []pod{{name: "old", addrs: []netip.Addr{key.Addr}, hasFile: true}}
	})
	s.want(s.status().Message, "10.0.0.1 is leased to node a, and node b has it too")
}

func TestNodeCannotReturnAnothersLease(t *testing.T) {
	s := tell(t, specOf(1), 0)
	s.run(0, wish{})
	l, a := s.api.leases["r.10.0.0.1"], s.allocators[0].clone()
	a.Requests = map[string]*IPAMRequest{"b": {Spec: RequestSpec{Returns: []Return{{Address(l.Key()), l.UID}}}}}
	if steps := a.Serve(epoch); len(steps) > 0 {
		t.Fatalf("got the step %+v, want none", steps[0])
	}
}

func TestFaultyPoolStopsLeases(t *testing.T) {
	huge := map[string]Allocation{}
	for i := range 9000 {
		huge[fmt.Sprint(i)] = Allocation{ID: strings.Repeat("f", 64), Pod: "default/" + strings.Repeat("p", 50), IfName: "net1"}
	}
	for want, allocations := range map[string]map[string]Allocation{
		`has the offset "65536", which is outside`: {"65536": {}}, `the offset "-1"`: {"-1": {}}, `the offset "x\n"`: {"x\n": {}},
		"is too large to take a placeholder": huge,
	} {
		s := tell(t, specOf(4, withWhereabouts), 0)
		pool := new(IPPool)
		pool.Namespace, pool.Name, pool.Spec.Range, pool.Spec.Allocations = "kube-system", "10.0.0.0-16", "10.0.0.0/16", allocations
		s.world = s.after(move{do: func(w *world) { w.editAPI().pool = NewPool(pool) }})
		s.want(s.run(0, wish{}), "Invalid", "kube-system/10.0.0.0-16", want)
		s.want(fmt.Sprint(s.status().Ready), "false")
	}
}

func TestScopeTellsNetworksApart(t *testing.T) {
	for name, want := range map[string]string{"10.0.0.0-24": "", "n1-10.0.0.0-24": "", "blue-10.0.0.0-24": "blue", "blue-n1-10.0.0.0-24": "blue"} {
		pool := new(IPPool)
		pool.Name, pool.Spec.Range = name, "10.0.0.0/24"
		for _, networkName := range []string{"", "blue", "red"} {
			if got := (Scope{NetworkName: networkName}).Includes(NewPool(pool), func(node string) bool { return node == "n1" }); got != (networkName == want) {
				t.Errorf("the pool %s is of the network %q: got %v", name, networkName, got)
			}
		}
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
	steps, _ := s.allocators[0].Tidy(epoch)
	if slices.ContainsFunc(steps, func(step Step) bool { _, is := step.(Unhold); return is }) {
		t.Fatal("the allocator would remove the placeholder of a running pod")
	}
	s.do((*world).startUnderWhereabouts)
	s.want(fmt.Sprint(s.ofWhereabouts, s.status().Whereabouts, " ", s.counts()), "[10.0.0.2] 1 2 used, 0 spare, 0 free")
	s.end(0)
	s.want(poolText(s.api.pool), "{2default/theirs}")
}

func TestRangeSaysThatItAwaitsAPool(t *testing.T) {
	s := tell(t, specOf(2, withWhereabouts), 0)
	a := s.allocators[0].clone()
	a.Pools = nil
	_, statuses := a.Tidy(epoch)
	s.want(fmt.Sprint(statuses[rangeName].Ready, statuses[rangeName].Message), "false", "can be made in the namespace kube-system")
}
