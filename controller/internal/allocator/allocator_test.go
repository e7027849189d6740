package allocator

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
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/internal/lease"
	"github.com/ipamlocal/ipam-local/controller/internal/nodes"
	"github.com/ipamlocal/ipam-local/controller/internal/pool"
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
func take(ctx context.Context, lock *lease.Lock) bool {
	_, _, _ = lock.Get(ctx)
	return lock.Update(ctx, resourcelock.LeaderElectionRecord{HolderIdentity: lock.Identity()}) == nil
}

func TestNoOverlapAndNoLeak(t *testing.T) { synctest.Test(t, runModel) }

func runModel(t *testing.T) {
	ctx := log.IntoContext(t.Context(), logr.New(log.NullLogSink{}))
	// The second family runs out first.
	v4, v6 := pool.Pool{CIDR: netip.MustParsePrefix("10.0.0.0/21"), Bits: 24}, pool.Pool{CIDR: netip.MustParsePrefix("fd00::/62"), Bits: 64}
	names := []string{"a", "b", "c", "d", "e", "f"}
	for seed := range uint64(500) {
		h := &hostile{Rand: rand.New(rand.NewPCG(seed, 0)), live: map[string]nodes.Node{}, cached: map[string]nodes.Node{}}
		record, elections := new(resourcelock.LeaderElectionRecord), 0
		elect := func() *Allocator {
			elections++
			lock := &lease.Lock{Interface: sharedLease{identity: fmt.Sprint(elections), record: record}}
			take(ctx, lock)
			a := New(h, lock, []Source{FromPool(v4), FromPool(v6)}, nil)
			a.enqueue = func(string) {}
			if err := a.count(ctx); err != nil {
				t.Fatal(err)
			}
			return a
		}
		check := func() (assigned int) {
			owners := map[netip.Prefix]string{}
			for name, node := range h.live {
				for _, cidr := range node.CIDRs {
					if owners[cidr] != "" || len(node.CIDRs) != 2 {
						t.Fatalf("seed %d: %v", seed, h.live)
					}
					owners[cidr] = name
				}
			}
			return len(owners) / 2
		}
		leader := elect()
		deposed, standbyCache := leader, h.cached
		for range 300 {
			name := names[h.IntN(len(names))]
			node, exists := h.live[name]
			switch action := h.IntN(40); {
			case action < 6 && !exists:
				h.store(nodes.Node{Name: name, UID: types.UID(fmt.Sprint(h.version))})
			case action < 2:
				delete(h.live, name)
			case action < 4:
				h.store(node) // a heartbeat
			case action == 6:
				time.Sleep(lease.Duration) // the leader is frozen
				deposed, leader = leader, elect()
				h.cached, standbyCache = standbyCache, h.cached
			case action == 7 && deposed != leader:
				// The leader exits cleanly, and the one before it wakes to an empty Lease.
				_ = leader.term.(*lease.Lock).Update(ctx, resourcelock.LeaderElectionRecord{})
				if take(ctx, deposed.term.(*lease.Lock)) {
					leader = deposed
				} else {
					leader = elect()
				}
				h.cached, standbyCache = standbyCache, h.cached
			case action < 10 && len(h.late) > 0:
				h.late[h.IntN(len(h.late))]()
			case action < 16:
				h.cached = maps.Clone(h.live)
			case action < 20:
				_, _ = deposed.Reconcile(ctx, requestFor(name))
			default:
				_, _ = leader.Reconcile(ctx, requestFor(name))
			}
			check()
		}

		h.calm = true
		for range 3 {
			h.cached = maps.Clone(h.live)
			for _, name := range names {
				_, _ = leader.Reconcile(ctx, requestFor(name))
			}
		}
		want := min(len(h.live), 4)
		if check() != want || leader.ledger.Used(v4) != float64(want) || leader.ledger.Used(v6) != float64(want) {
			t.Fatalf("seed %d: %v and %v blocks are reserved for %v", seed, leader.ledger.Used(v4), leader.ledger.Used(v6), h.live)
		}
	}
}
