package assigner

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"go4.org/netipx"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/leader"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
)

// hostile is a cluster that does at random what a real one cannot be made to do on
// demand: its cache lags, and patches fail, lose their replies or arrive late.
type hostile struct {
	*rand.Rand
	live, cached map[string]nodes.Node
	late         []func() bool
	version      int
	calm         bool
}

var errLost = errors.New("the connection broke")

func (h *hostile) unlucky() bool { return !h.calm && h.IntN(4) == 0 }

func (h *hostile) store(node nodes.Node) nodes.Node {
	h.version++
	node.ResourceVersion = fmt.Sprint(h.version)
	h.live[node.Name] = node
	return node
}

func (h *hostile) Cached(_ context.Context, name string) (nodes.Node, error) {
	return h.cached[name], nil
}

func (h *hostile) Live(_ context.Context, name string) (nodes.Node, error) {
	if h.unlucky() {
		return nodes.Node{}, errLost
	}
	return h.live[name], nil
}

func (h *hostile) List(context.Context) (all []nodes.Node, _ error) {
	for _, name := range slices.Sorted(maps.Keys(h.live)) {
		all = append(all, h.live[name])
	}
	return all, nil
}

func (h *hostile) Assign(_ context.Context, node nodes.Node, cidrs []netip.Prefix) error {
	apply := func() bool {
		unchanged := h.live[node.Name].ResourceVersion == node.ResourceVersion
		if node.CIDRs = cidrs; unchanged {
			h.store(node)
		}
		return unchanged
	}
	if h.unlucky() {
		h.late = append(h.late, apply)
		return errLost
	} else if h.unlucky() || !apply() {
		return nodes.ErrRefused
	} else if h.unlucky() {
		return errLost
	}
	return nil
}

func (h *hostile) Fence(_ context.Context, node nodes.Node) (nodes.Node, error) {
	return h.store(h.live[node.Name]), nil
}

func (h *hostile) Tell(nodes.Node, nodes.Reason, string) {}

// sharedLease is one process's access to a Lease in memory.
type sharedLease struct {
	resourcelock.Interface
	identity string
	record   *resourcelock.LeaderElectionRecord
}

func (l sharedLease) Identity() string { return l.identity }

func (l sharedLease) Get(context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	return l.record, nil, nil
}

func (l sharedLease) Update(_ context.Context, record resourcelock.LeaderElectionRecord) error {
	*l.record = record
	return nil
}

// take does what the elector does with a Lease that is empty or has expired.
func take(ctx context.Context, lock *leader.Lock) bool {
	_, _, _ = lock.Get(ctx)
	return lock.Update(ctx, resourcelock.LeaderElectionRecord{HolderIdentity: lock.Identity()}) == nil
}

func rangeOf(cidr string, bits int) cidrpool.Range {
	return cidrpool.Range{CIDR: netip.MustParsePrefix(cidr), Bits: bits}
}

// somePools returns up to three that overlap each other and the services, with mixed sizes.
func somePools(r *rand.Rand) Plan {
	plan := Plan{Services: []netip.Prefix{netip.MustParsePrefix("10.0.1.64/26")}}
	for i := range 1 + r.IntN(3) {
		p := cidrpool.Pool{Name: fmt.Sprint(i), Ranges: []cidrpool.Range{
			rangeOf([]string{"10.0.0.0/22", "10.0.0.0/23", "10.0.2.0/23"}[r.IntN(3)], []int{cidrpool.Auto, 24, 26}[r.IntN(3)]),
			rangeOf("fd00::/61", 64),
		}}
		if r.IntN(2) == 0 {
			p.Selector = map[string]string{"tier": fmt.Sprint(r.IntN(2))}
		}
		plan.Pools = append(plan.Pools, p)
	}
	cidrpool.MarkMixed(plan.Pools)
	return plan
}

// hasRoom tries every aligned block of the size that the Node would get.
func hasRoom(r cidrpool.Range, node nodes.Node, held []netip.Prefix) bool {
	r = r.For(node.MaxPods)
	for at := r.CIDR.Addr(); r.CIDR.Contains(at); at = netipx.PrefixLastIP(netip.PrefixFrom(at, r.Bits)).Next() {
		if !slices.ContainsFunc(held, netip.PrefixFrom(at, r.Bits).Overlaps) {
			return true
		}
	}
	return false
}

func TestNoOverlapAndNoLeak(t *testing.T) {
	// The second family runs out first.
	fixed := Plan{Pools: []cidrpool.Pool{{Ranges: []cidrpool.Range{rangeOf("10.0.0.0/21", 24), rangeOf("fd00::/62", 64)}}}}
	synctest.Test(t, func(t *testing.T) { runModel(t, func(*rand.Rand) Plan { return fixed }) })
	synctest.Test(t, func(t *testing.T) { runModel(t, somePools) })
}

// runModel gives each new leader the pools that plan returns.
func runModel(t *testing.T, plan func(*rand.Rand) Plan) {
	ctx := log.IntoContext(t.Context(), logr.New(log.NullLogSink{}))
	names := []string{"a", "b", "c", "d", "e", "f"}
	for seed := range uint64(500) {
		h := &hostile{Rand: rand.New(rand.NewPCG(seed, 0)), live: map[string]nodes.Node{}, cached: map[string]nodes.Node{}}
		record, elections := new(resourcelock.LeaderElectionRecord), 0
		elect := func() *Assigner {
			elections++
			lock := &leader.Lock{Interface: sharedLease{identity: fmt.Sprint(elections), record: record}}
			take(ctx, lock)
			a := New(h, lock, plan(h.Rand))
			a.enqueue = func(string) {}
			if err := a.count(ctx); err != nil {
				t.Fatal(err)
			}
			return a
		}
		check := func() (held []netip.Prefix) {
			for _, node := range h.live {
				for _, cidr := range node.CIDRs {
					if slices.ContainsFunc(held, cidr.Overlaps) || len(node.CIDRs) != 2 {
						t.Fatalf("seed %d: %v", seed, h.live)
					}
					held = append(held, cidr)
				}
			}
			return held
		}
		label := func(node nodes.Node) nodes.Node {
			if node.AwaitsLabels {
				node.Labels, node.AwaitsLabels = map[string]string{"tier": fmt.Sprint(h.IntN(2))}, false
				node.MaxPods = []int64{30, 110, 250}[h.IntN(3)]
			}
			return node
		}
		acting := elect()
		deposed, standbyCache := acting, h.cached
		for range 300 {
			name := names[h.IntN(len(names))]
			node, exists := h.live[name]
			switch action := h.IntN(40); {
			case action < 6 && !exists:
				h.store(nodes.Node{Name: name, UID: types.UID(fmt.Sprint(h.version)), AwaitsLabels: true})
			case action < 2:
				delete(h.live, name)
			case action < 4:
				h.store(label(node)) // a heartbeat; the first brings the labels and the capacity
			case action == 6:
				time.Sleep(leader.Duration) // the leader is frozen
				deposed, acting = acting, elect()
				h.cached, standbyCache = standbyCache, h.cached
			case action == 7 && deposed != acting:
				// The leader exits cleanly, and the one before it wakes to an empty Lease.
				_ = acting.term.(*leader.Lock).Update(ctx, resourcelock.LeaderElectionRecord{})
				if take(ctx, deposed.term.(*leader.Lock)) {
					acting = deposed
				} else {
					acting = elect()
				}
				h.cached, standbyCache = standbyCache, h.cached
			case action < 10 && len(h.late) > 0:
				h.late[h.IntN(len(h.late))]()
			case action < 16:
				h.cached = maps.Clone(h.live)
			case action < 20:
				_, _ = deposed.Reconcile(ctx, requestFor(name))
			default:
				_, _ = acting.Reconcile(ctx, requestFor(name))
			}
			check()
		}

		h.calm = true
		for _, name := range names {
			if node, exists := h.live[name]; exists {
				h.store(label(node))
			}
		}
		for range 3 {
			h.cached = maps.Clone(h.live)
			for _, name := range names {
				_, _ = acting.Reconcile(ctx, requestFor(name))
			}
		}
		held := append(check(), acting.Services...)
		var truth cidrpool.Ledger
		truth.Record("all", held)
		for _, all := range []cidrpool.Range{rangeOf("10.0.0.0/8", 32), rangeOf("fd00::/48", 64)} {
			if acting.ledger.Used(all) != truth.Used(all) {
				t.Fatalf("seed %d: %v of %s are reserved for %v", seed, acting.ledger.Used(all), all.CIDR, h.live)
			}
		}
		for _, node := range h.live {
			for _, p := range acting.Pools {
				if len(node.CIDRs) == 0 && p.Selects(node.Labels) && hasRoom(p.Ranges[0], node, held) && hasRoom(p.Ranges[1], node, held) {
					t.Fatalf("seed %d: %s waits, though %v has room beside %v", seed, node.Name, p, held)
				}
			}
		}
	}
}

func TestNodeWaitsForWhatCouldChangeItsPool(t *testing.T) {
	a := New(nil, nil, Plan{Pools: []cidrpool.Pool{
		{Name: "edge", Selector: map[string]string{"tier": "edge"}, Ranges: []cidrpool.Range{rangeOf("10.0.0.0/26", cidrpool.Auto)}},
	}})
	edge := map[string]string{"tier": "edge"}
	for want, node := range map[nodes.Reason]nodes.Node{
		nodes.AwaitingLabels:   {AwaitsLabels: true, MaxPods: 30},
		nodes.AwaitingCapacity: {Labels: edge},
		nodes.NoPool:           {MaxPods: 30},
		nodes.Exhausted:        {Labels: edge, MaxPods: 110},
	} {
		if _, err := a.take(t.Context(), node); reasonFor(err) != want {
			t.Errorf("want %s, got %v", want, err)
		}
	}
}
