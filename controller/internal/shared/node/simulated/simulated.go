// Package simulated has a node for tests and benchmarks. It runs the real leaser's loop and watches, and has its disk and its pods in memory.
package simulated

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/leaser"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// Node is a [leaser.Host] and a [leaser.Link], whose methods it has. It knows one range set.
type Node struct {
	Name string
	// UID is its Node's.
	UID types.UID
	// RetryPause follows a refusal.
	RetryPause time.Duration

	network lease.Network
	changed chan struct{}

	mu      sync.Mutex
	held    map[v1alpha1.Key]nodeplan.Held
	inUse   map[v1alpha1.Key]bool
	waiters map[nodeplan.WaiterID]chan lease.Answer
	started int
	spares  int
}

// New returns one whose pods use a range.
func New(name string, uses ident.RangeName) *Node {
	return &Node{
		Name: name, RetryPause: time.Second, network: lease.Network{Range: uses, Name: "storage", DataDir: ident.DefaultDataDir}, changed: make(chan struct{}, 1),
		held: map[v1alpha1.Key]nodeplan.Held{}, inUse: map[v1alpha1.Key]bool{}, waiters: map[nodeplan.WaiterID]chan lease.Answer{},
	}
}

// Run is its leaser, until ctx ends.
func (n *Node) Run(ctx context.Context, api objects.API) { _ = leaser.New(n.Name, api, n, n).Run(ctx) } // only a real disk makes it fail

// Identity has its boot.
func (n *Node) Identity() lease.Identity { return lease.Identity{Boot: "boot-of-" + n.Name} }

func (n *Node) change(do func()) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
	select {
	case n.changed <- struct{}{}:
	default:
	}
	return nil
}

func (n *Node) Changed() <-chan struct{} { return n.changed }

func (n *Node) Observe(_ context.Context, node *nodeplan.Node) (leaser.Observed, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	node.Identity, node.Held, node.Spares = n.Identity(), maps.Clone(n.held), map[lease.Network]int{n.network: n.spares}
	node.Traces, node.Waiters = map[v1alpha1.Key]nodeplan.Trace{}, map[nodeplan.WaiterID]lease.Need{}
	for _, key := range slices.AppendSeq(slices.Collect(maps.Keys(n.held)), maps.Keys(node.Leases)) {
		node.Traces[key] = map[bool]nodeplan.Trace{true: nodeplan.Reserved, false: nodeplan.Cooled}[n.inUse[key]]
	}
	for w := range n.waiters {
		node.Waiters[w] = lease.Need{Network: n.network}
	}
	return leaser.Observed{}, nil
}

func (n *Node) Take(_ context.Context, t nodeplan.Taking) error {
	return n.change(func() { n.held[t.Lease.Key()] = t.Held() })
}

func (n *Node) Confirm(_ context.Context, h nodeplan.Held, _ probe.Answer) error {
	return n.change(func() {
		h = n.held[h.Key]
		h.Readiness = nodeplan.Usable
		n.held[h.Key] = h
	})
}

func (n *Node) Drop(_ context.Context, h nodeplan.Held) error {
	return n.change(func() { delete(n.held, h.Key) })
}

func (n *Node) GiveUp(_ context.Context, all []nodeplan.Held) (gaveUp bool, _ error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, h := range all {
		if !n.inUse[h.Key] {
			delete(n.held, h.Key)
			gaveUp = true
		}
	}
	return gaveUp, nil
}

func (n *Node) Reply(w nodeplan.WaiterID, answer lease.Answer) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if answers := n.waiters[w]; answers != nil && answer.Outcome != lease.Waiting && len(answers) == 0 {
		answers <- answer
	}
}

// Nothing but the leaser reads a simulated node's disk, and it has no link.

func (*Node) Show(map[ident.RangeName]*leaser.ShownRange) error       { return nil }
func (*Node) Mark(context.Context, nodeplan.Held, probe.Answer) error { return nil }
func (*Node) SetTrouble(string)                                       {}
func (*Node) Ask(context.Context, probe.Question) probe.Answer        { return probe.Answer{} }

// StartPod tries again after a refusal, as kubelet does, until it has an address or ctx ends.
func (n *Node) StartPod(ctx context.Context) (got v1alpha1.Key) {
	var w nodeplan.WaiterID
	defer func() { _ = n.change(func() { delete(n.waiters, w) }) }()
	for ctx.Err() == nil {
		answers := make(chan lease.Answer, 1)
		_ = n.change(func() {
			delete(n.waiters, w)
			for key, h := range n.held {
				if !n.inUse[key] && h.Readiness == nodeplan.Usable && n.waiters[h.Waiter] == nil {
					h.WasUsed, got = true, key
					n.held[key], n.inUse[key], n.spares = h, true, nodeplan.SparesFor(n.started, true)
					return
				}
			}
			n.started++
			w = nodeplan.WaiterID(fmt.Sprintf("%08d", n.started))
			n.waiters[w] = answers
		})
		if got.Addr().IsValid() {
			break
		}
		select {
		case answer := <-answers:
			if answer.Outcome != lease.Granted {
				time.Sleep(n.RetryPause)
			}
		case <-ctx.Done():
		}
	}
	return got
}

// EndPod ends the one that has an address.
func (n *Node) EndPod(key v1alpha1.Key) { _ = n.change(func() { delete(n.inUse, key) }) }

// Hold gives the node a running pod, and returns its lease. vmi is "" unless the pod is that of the virtual machine owner.
func (n *Node) Hold(addr netip.Addr, pod lease.Pod, owner lease.Owner, vmi types.UID) *v1alpha1.IPAMLease {
	n.mu.Lock()
	defer n.mu.Unlock()
	key, id := v1alpha1.KeyOf(n.network.Range, addr), lease.RequestID(fmt.Sprintf("%026x", addr.As4()))
	n.held[key] = nodeplan.Held{Key: key, Network: n.network, Request: id, Readiness: nodeplan.Usable, Pod: pod, Owner: owner, VMI: vmi, WasUsed: true}
	n.inUse[key] = true
	holder := v1alpha1.Holder{Node: n.Name, NodeUID: n.UID, Identity: n.Identity(), Network: n.network.Name, DataDir: n.network.DataDir, Request: id}
	status := v1alpha1.LeaseStatus{State: v1alpha1.Used, UsedBy: pod.FullName()}
	return v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: holder, Owner: owner, VMI: vmi}, status)
}
