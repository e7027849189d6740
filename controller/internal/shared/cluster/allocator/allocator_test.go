package allocator

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/apitest"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/simulated"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// These tests run the real allocator and the real leaser's loop. The API server is in memory, so that it can have faults on demand.

// rig ends all that it has started with the test.
type rig struct {
	*testing.T
	server  *apitest.Server
	api     objects.API
	ctx     context.Context
	running sync.WaitGroup
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{T: t, server: apitest.New(t), ctx: log.IntoContext(t.Context(), logr.Discard())}
	t.Cleanup(r.running.Wait)
	client, _ := r.server.Client(nil)
	r.api = objects.New(client)
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) await(what string, isSo func() bool) {
	r.Helper()
	for began := time.Now(); !isSo(); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			r.Fatal("waited in vain for ", what)
		}
	}
}

// addRange makes the range r, with so many addresses.
func (r *rig) addRange(addresses int) {
	object := &v1alpha1.IPAMRange{ObjectMeta: metav1.ObjectMeta{Name: "r"}}
	spec := fmt.Sprintf(`{"ranges":[[{"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.%d","gateway":"none"}]],"cooldown":0}`, addresses)
	r.must(json.Unmarshal([]byte(spec), &object.Spec))
	_, err := r.api.Ranges.Create(r.ctx, object)
	r.must(err)
}

func (r *rig) addNode(uses ident.RangeName, name string, meddle apitest.Meddler) (_ *simulated.Node, disconnect func()) {
	n := simulated.New(name, uses)
	n.RetryPause = 20 * time.Millisecond
	node := &foreign.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	node.Status.NodeInfo.BootID, node.Status.Conditions = n.Identity().Boot, []foreign.NodeCondition{{Type: "Ready", Status: metav1.ConditionTrue}}
	_, err := r.api.Nodes.Create(r.ctx, node)
	r.must(err)
	client, disconnect := r.server.Client(meddle)
	r.running.Go(func() { n.Run(r.ctx, objects.New(client)) })
	return n, disconnect
}

func leadsAlways() bool { return true }

func (r *rig) addAllocator(leads func() bool, meddle apitest.Meddler) (disconnect func()) {
	client, disconnect := r.server.Client(meddle)
	a := New(Options{Client: client, Namespace: "kube-system", Leads: leads, Events: new(events.FakeRecorder)})
	r.running.Go(func() { _ = a.Run(r.ctx) })
	return disconnect
}

// startPod returns the zero Key if the pod has no address in time.
func (r *rig) startPod(n *simulated.Node, patience time.Duration) v1alpha1.Key {
	ctx, stop := context.WithTimeout(r.ctx, patience)
	defer stop()
	return n.StartPod(ctx)
}

func (r *rig) leaseCount() int {
	all, err := r.api.Leases.List(r.ctx)
	r.must(err)
	return len(all)
}

func TestTwoAllocatorsAndLostRepliesGiveNoAddressTwice(t *testing.T) {
	const addresses, nodes, podsAtOnce, turns = 5, 3, 3, 8
	r := newRig(t)
	var (
		mu                  sync.Mutex
		rng                 = rand.New(rand.NewPCG(1, 2))
		holders             = map[v1alpha1.Key]string{}
		disconnects         []func()
		isCalm, hasLostSome atomic.Bool
	)
	draw := func(n int) int { mu.Lock(); defer mu.Unlock(); return rng.IntN(n) }
	loseReplies := func(w http.ResponseWriter, request *http.Request, server http.Handler) {
		if request.Method != http.MethodGet && !isCalm.Load() && draw(20) == 0 {
			server.ServeHTTP(httptest.NewRecorder(), request)
			hasLostSome.Store(true)
			panic(http.ErrAbortHandler)
		}
		server.ServeHTTP(w, request)
	}
	start := func(n *simulated.Node) v1alpha1.Key {
		key := r.startPod(n, 2*time.Minute)
		mu.Lock()
		defer mu.Unlock()
		if other, isTaken := holders[key]; isTaken || !key.Addr().IsValid() {
			t.Errorf("a pod of %s has got %s, and one of %q has that", n.Name, key.Addr(), other)
		}
		holders[key] = n.Name
		return key
	}
	r.addRange(addresses)
	var all []*simulated.Node
	for i := range nodes {
		n, disconnect := r.addNode("r", fmt.Sprint("n", i), loseReplies)
		all, disconnects = append(all, n), append(disconnects, disconnect)
	}
	disconnects = append(disconnects, r.addAllocator(leadsAlways, loseReplies), r.addAllocator(leadsAlways, loseReplies))

	var pods sync.WaitGroup
	for i := range nodes * podsAtOnce {
		pods.Go(func() {
			for turn := 0; turn < turns && !t.Failed(); turn++ {
				key := start(all[i%nodes])
				if draw(8) == 0 {
					disconnects[draw(len(disconnects))]()
				}
				time.Sleep(time.Duration(draw(50)) * time.Millisecond)
				mu.Lock()
				delete(holders, key)
				mu.Unlock()
				all[i%nodes].EndPod(key)
			}
		})
	}
	pods.Wait()
	isCalm.Store(true)
	for range addresses { // none is lost
		start(all[0])
	}
	if !hasLostSome.Load() {
		t.Error("no reply was lost")
	}
}

func TestNoLeaseIsMadeWhileAWatchIsBroken(t *testing.T) {
	r := newRig(t)
	var refusals atomic.Int32
	var isBroken atomic.Bool
	watchOfLeases := make(chan context.CancelFunc, 100)
	r.addRange(2)
	n, _ := r.addNode("r", "n", nil)
	r.addAllocator(leadsAlways, func(w http.ResponseWriter, request *http.Request, server http.Handler) {
		ctx, stop := context.WithCancel(request.Context())
		defer stop()
		if request.Method == http.MethodGet && strings.HasSuffix(request.URL.Path, "/ipamleases") {
			if isBroken.Load() {
				refusals.Add(1)
				http.Error(w, "", http.StatusBadGateway)
				return
			}
			if request.URL.Query().Has("watch") {
				watchOfLeases <- stop
			}
		}
		server.ServeHTTP(w, request.WithContext(ctx))
	})
	r.startPod(n, time.Minute)
	isBroken.Store(true)
	(<-watchOfLeases)()
	r.await("the next list", func() bool { return refusals.Load() > 0 })
	if key := r.startPod(n, 2*time.Second); key.Addr().IsValid() {
		t.Fatal("a pod has got ", key.Addr())
	}
	isBroken.Store(false)
	if !r.startPod(n, time.Minute).Addr().IsValid() {
		t.Fatal("no pod starts after the new list")
	}
}

func TestOnlyALeaderMakesLeases(t *testing.T) {
	r := newRig(t)
	var leads atomic.Bool
	r.addRange(1)
	n, _ := r.addNode("r", "n", nil)
	r.addAllocator(leads.Load, nil)
	if r.startPod(n, 2*time.Second); r.leaseCount() > 0 {
		t.Fatal("a monitor that does not lead has made a lease")
	}
	leads.Store(true)
	if !r.startPod(n, time.Minute).Addr().IsValid() {
		t.Fatal("the leader serves no pod")
	}
}

// The watch and the API server's cache show a lease that a restore has taken out of etcd.
func TestLeaserUsesNoLeaseThatEtcdLacks(t *testing.T) {
	r := newRig(t)
	var reads atomic.Int32
	r.addRange(1)
	n, _ := r.addNode("r", "n", func(w http.ResponseWriter, request *http.Request, server http.Handler) {
		if strings.Contains(request.URL.Path, "/ipamleases/") {
			reads.Add(1)
			request.URL.Path += "-lost"
		}
		server.ServeHTTP(w, request)
	})
	r.addAllocator(leadsAlways, nil)
	r.await("the leaser to read its lease", func() bool {
		if key := r.startPod(n, time.Second); key.Addr().IsValid() {
			t.Fatal("a pod has got ", key.Addr())
		}
		return reads.Load() > 1
	})
}

func TestLeaseThatHasGainedAHolderIsNotDeleted(t *testing.T) {
	r := newRig(t)
	c := cluster{r.api}
	read, err := c.CreateLease(r.ctx, simulated.New("source", "r").Hold(netip.MustParseAddr("10.0.0.1"), lease.Pod{}, lease.Owner{}, ""))
	r.must(err)
	joined := read.DeepCopy()
	joined.Spec.Targets = []v1alpha1.Holder{{Node: "target"}}
	_, err = c.UpdateLease(r.ctx, joined)
	r.must(err)
	if err := c.DeleteLease(r.ctx, read); !apierrors.IsConflict(err) {
		t.Fatalf("got %v, want a conflict", err)
	}
}

func TestRangeIsNotReadyWhileAKindCannotBeListed(t *testing.T) {
	r := newRig(t)
	r.addRange(1)
	var isMended atomic.Bool
	r.addAllocator(leadsAlways, func(w http.ResponseWriter, request *http.Request, server http.Handler) {
		if strings.HasSuffix(request.URL.Path, "/ipamfences") && !isMended.Load() {
			panic(http.ErrAbortHandler)
		}
		server.ServeHTTP(w, request)
	})
	status := func() v1alpha1.RangeStatus {
		object, err := r.api.Ranges.Get(r.ctx, "r")
		r.must(err)
		return object.Status
	}
	r.await("the message", func() bool { return strings.Contains(status().Message, "has yet to list each IPAMFence") })
	isMended.Store(true)
	r.await("a range that is ready", func() bool { return status().Ready })
}
