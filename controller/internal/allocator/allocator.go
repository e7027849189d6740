// Package allocator gives each Node one block from each source. The Nodes are the
// only state: all that is kept here is rebuilt from them at start.
package allocator

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/ipamlocal/ipam-local/controller/internal/nodes"
	"github.com/ipamlocal/ipam-local/controller/internal/pool"
)

// Source reserves one family's block for a Node in the ledger.
type Source func(context.Context, *pool.Ledger, nodes.Node) (netip.Prefix, error)

// FromPool returns the Source that cuts blocks from p.
func FromPool(p pool.Pool) Source {
	return func(_ context.Context, ledger *pool.Ledger, node nodes.Node) (netip.Prefix, error) {
		return ledger.Take(p, pool.Owner(node.Name))
	}
}

// A Source wraps these.
var (
	ErrNotYet = errors.New("waiting")
	ErrNever  = errors.New("skipped")
)

// Cluster is the part of nodes.API that is used here.
type Cluster interface {
	Cached(ctx context.Context, name string) (nodes.Node, error)
	Live(ctx context.Context, name string) (nodes.Node, error)
	List(ctx context.Context) ([]nodes.Node, error)
	Assign(ctx context.Context, node nodes.Node, cidrs []netip.Prefix) error
	Fence(ctx context.Context, node nodes.Node) (nodes.Node, error)
	Tell(node nodes.Node, reason nodes.Reason, note string)
}

// Term is this process's time as the leader.
type Term interface {
	// Inherited reports whether another leader came before.
	Inherited() bool
	// Current reports whether no other leader can have begun.
	Current() bool
}

// holding is what the ledger has under one Node's name.
type holding struct {
	uid   types.UID
	cidrs []netip.Prefix
	// inDoubtAt is the resourceVersion that guards a patch of unknown outcome. It is
	// empty once the Node is known to have the CIDRs.
	inDoubtAt string
}

// Allocator reconciles Nodes, each in one worker at a time.
type Allocator struct {
	cluster Cluster
	term    Term
	sources []Source
	ledger  pool.Ledger
	enqueue func(name string)

	mu       sync.Mutex
	holdings map[string]holding
	waiting  map[string]nodes.Reason

	assignments, releases atomic.Uint64
}

// New returns an Allocator. The first source is that of the primary family.
func New(cluster Cluster, term Term, sources []Source, services []netip.Prefix) *Allocator {
	a := &Allocator{cluster: cluster, term: term, sources: sources, holdings: map[string]holding{}, waiting: map[string]nodes.Reason{}}
	a.ledger.Record(pool.Services, services)
	return a
}

// Reconcile brings one Node and the ledger into line.
func (a *Allocator) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, err error) {
	name := request.Name
	node, err := a.cluster.Cached(ctx, name)
	if err != nil {
		return result, err
	}
	a.mu.Lock()
	held, holds := a.holdings[name]
	delete(a.waiting, name)
	a.mu.Unlock()

	// The cache may be behind, so nothing is freed on its word.
	if cached := node; holds && (node.UID != held.uid || held.inDoubtAt != "") {
		if node, err = a.cluster.Live(ctx, name); err != nil {
			return result, err
		}
		if node.UID != "" && node.UID != cached.UID {
			result.RequeueAfter = longestWait // a watch that never sees this Node will not see it go
		}
		// A patch can still arrive for as long as the Node is unchanged.
		neverApplied := held.inDoubtAt != "" && node.ResourceVersion != held.inDoubtAt && len(node.CIDRs) == 0
		if node.UID != held.uid || neverApplied {
			a.release(ctx, name, held)
			held, holds = holding{}, false
		}
	}

	switch {
	case node.UID == "" || (holds && held.inDoubtAt == ""):
	case len(node.CIDRs) > 0:
		a.record(ctx, node)
	case !node.Deleting:
		if err := a.assign(ctx, node, held); err != nil {
			return reconcile.Result{}, a.explain(ctx, node, err)
		}
	}
	return result, nil
}

// assign sends the blocks that are in doubt again, or else takes new ones.
func (a *Allocator) assign(ctx context.Context, node nodes.Node, held holding) error {
	cidrs, owner := held.cidrs, pool.Owner(node.Name)
	// Since the Node was read before this check, the next leader will fence it.
	if !a.term.Current() {
		return errors.New("the leader's lease has not been renewed in time")
	}
	for _, take := range a.sources[len(cidrs):] {
		block, err := take(ctx, &a.ledger, node)
		if err != nil {
			a.ledger.Release(owner)
			return err
		}
		cidrs = append(cidrs, block)
	}
	err := a.cluster.Assign(ctx, node, cidrs)
	switch {
	case err == nil:
		node.CIDRs = cidrs
		a.record(ctx, node)
		a.assignments.Add(1)
		log.FromContext(ctx).Info("assigned", "cidrs", cidrs)
		a.cluster.Tell(node, nodes.Assigned, fmt.Sprint("pod CIDRs ", cidrs))
	case errors.Is(err, nodes.ErrRefused) && held.inDoubtAt == "":
		a.ledger.Release(owner)
	default:
		a.hold(node.Name, holding{node.UID, cidrs, node.ResourceVersion})
	}
	return err
}

func (a *Allocator) hold(name string, h holding) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.holdings[name] = h
}

// record notes the CIDRs that a Node has, whoever set them.
func (a *Allocator) record(ctx context.Context, node nodes.Node) {
	a.hold(node.Name, holding{uid: node.UID, cidrs: node.CIDRs})
	if others := a.ledger.Record(pool.Owner(node.Name), node.CIDRs); len(others) > 0 {
		note := fmt.Sprintf("pod CIDRs %v overlap those of %v; they cannot be changed, so drain and delete a Node", node.CIDRs, others)
		log.FromContext(ctx).Error(nil, note)
		a.cluster.Tell(node, nodes.Overlap, note)
	}
}

// release frees a Node's blocks, and wakes the Nodes that found the pool empty.
func (a *Allocator) release(ctx context.Context, name string, held holding) {
	a.ledger.Release(pool.Owner(name))
	a.releases.Add(1)
	log.FromContext(ctx).Info("released", "cidrs", held.cidrs)
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.holdings, name)
	for waiter, reason := range a.waiting {
		if reason == nodes.Exhausted {
			a.enqueue(waiter)
		}
	}
}

// explain tells the Node why it has no CIDRs, and returns err if a retry may help.
func (a *Allocator) explain(ctx context.Context, node nodes.Node, err error) error {
	reason := nodes.Failed
	switch {
	case errors.Is(err, ErrNever):
		log.FromContext(ctx).Info(err.Error())
		a.cluster.Tell(node, nodes.Skipped, err.Error())
		return nil
	case errors.Is(err, ErrNotYet):
		reason = nodes.Waiting
	case errors.Is(err, pool.ErrExhausted):
		reason = nodes.Exhausted
	}
	a.mu.Lock()
	a.waiting[node.Name] = reason
	a.mu.Unlock()
	if !apierrors.IsConflict(err) { // routine while a kubelet registers
		a.cluster.Tell(node, reason, err.Error())
	}
	return err
}
