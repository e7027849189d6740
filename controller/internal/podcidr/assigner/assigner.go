// Package assigner gives each Node one block of each family. The Nodes are the
// only state: all that is kept here is rebuilt from them at start.
package assigner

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

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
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
	// maxPods is the Node's, as it was when its blocks were last compared with it.
	maxPods int64
}

// Assigner reconciles Nodes, each in one worker at a time.
type Assigner struct {
	cluster Cluster
	term    Term
	Plan
	ledger  cidrpool.Ledger
	enqueue func(name string)

	mu       sync.Mutex
	holdings map[string]holding
	waiting  map[string]nodes.Reason

	assignments, releases atomic.Uint64
}

// New returns an Assigner that has counted no Node yet.
func New(cluster Cluster, term Term, plan Plan) *Assigner {
	a := &Assigner{
		cluster: cluster, term: term, Plan: plan,
		holdings: map[string]holding{}, waiting: map[string]nodes.Reason{},
	}
	a.ledger.Follow(plan.Pools)
	a.ledger.Record(cidrpool.Services, plan.Services)
	return a
}

// Wake has a Node looked at again. Only what [Assigner.Run] has called may call it.
func (a *Assigner) Wake(name string) { a.enqueue(name) }

// Reconcile brings one Node and the ledger into line.
func (a *Assigner) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, err error) {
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
	case node.UID == "" || (holds && held.inDoubtAt == "" && (held.maxPods == node.MaxPods || len(node.CIDRs) == 0)):
	case len(node.CIDRs) > 0:
		a.record(ctx, node)
	case !node.Deleting:
		if err := a.assign(ctx, node, held); err != nil {
			// Unlike a plain success, this keeps the wait between tries growing.
			asking := reconcile.Result{Requeue: errors.Is(err, ErrAsking)} //nolint:staticcheck
			return asking, a.explain(ctx, node, err)
		}
	}
	return result, nil
}

// assign sends the blocks that are in doubt again, or else takes new ones.
func (a *Assigner) assign(ctx context.Context, node nodes.Node, held holding) error {
	cidrs, owner := held.cidrs, cidrpool.Owner(node.Name)
	// Since the Node was read before this check, the next leader will fence it.
	if !a.term.Current() {
		return errors.New("the leader's lease has not been renewed in time")
	}
	var err error
	if len(cidrs) == 0 {
		if cidrs, err = a.take(ctx, node); err != nil {
			a.ledger.Release(owner)
			return err
		}
	}
	err = a.cluster.Assign(ctx, node, cidrs)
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
		a.hold(node.Name, holding{uid: node.UID, cidrs: cidrs, inDoubtAt: node.ResourceVersion})
	}
	return err
}

func (a *Assigner) hold(name string, h holding) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.holdings[name] = h
}

// record notes the CIDRs that a Node has, whoever set them.
func (a *Assigner) record(ctx context.Context, node nodes.Node) {
	a.hold(node.Name, holding{uid: node.UID, cidrs: node.CIDRs, maxPods: node.MaxPods})
	for _, cidr := range node.CIDRs {
		if room := cidrpool.Usable(cidr); room < float64(node.MaxPods) {
			note := fmt.Sprintf("pod CIDR %s has room for %.0f pods, and kubelet may start %d; lower its maxPods, "+
				"or delete the Node and let a pool with larger blocks serve it", cidr, room, node.MaxPods)
			a.cluster.Tell(node, nodes.TooSmall, note)
		}
	}
	if others := a.ledger.Record(cidrpool.Owner(node.Name), node.CIDRs); len(others) > 0 {
		note := fmt.Sprintf("pod CIDRs %v overlap those of %v; they cannot be changed, so drain and delete a Node",
			node.CIDRs, others)
		log.FromContext(ctx).Error(nil, note)
		a.cluster.Tell(node, nodes.Overlap, note)
	}
}

// release frees a Node's blocks, and wakes the Nodes that found the pool empty.
func (a *Assigner) release(ctx context.Context, name string, held holding) {
	a.ledger.Release(cidrpool.Owner(name))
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
func (a *Assigner) explain(ctx context.Context, node nodes.Node, err error) error {
	reason := reasonFor(err)
	if reason == nodes.Skipped {
		log.FromContext(ctx).Info(err.Error())
		a.cluster.Tell(node, reason, err.Error())
		return nil
	}
	a.mu.Lock()
	a.waiting[node.Name] = reason
	a.mu.Unlock()
	if errors.Is(err, ErrAsking) {
		return nil
	}
	if !apierrors.IsConflict(err) { // routine while a kubelet registers
		a.cluster.Tell(node, reason, err.Error())
	}
	return err
}
