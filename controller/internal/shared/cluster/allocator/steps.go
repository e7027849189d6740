package allocator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// errNotYet is a step whose condition the API server does not bear out.
var errNotYet = errors.New("not yet")

// isLostRace reports whether another writer came first, which the watch is about to show.
func isLostRace(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) || resource.IsFailedTest(err)
}

// prepare is called with the lock held, and reports whether the step can be taken. A lease that is being
// created stands in the view with no UID, so that no later plan gives its address or answers its request again.
func (l *Lender) prepare(step lending.Step) bool {
	switch s := step.(type) {
	case lending.Grant:
		if l.view.Leases()[s.Lease.Key()] != nil {
			return false
		}
		l.view.PutLease(s.Lease)
		if s.Set != nil {
			l.view.Cursors[*s.Set] = s.Lease.Spec.Address
		}
	case lending.Delete:
		if s.Lease.UID == "" {
			return false
		}
		l.endings[s.Lease.UID] = ending{lease: s.Lease}
	case lending.SetRecall:
		return s.Lease.UID != ""
	case lending.SetState:
		return s.Lease.UID != ""
	case lending.Hold:
		name, _, _ := s.Owner()
		return !l.busy[lending.Grant{Lease: l.view.Leases()[lending.Key{Range: name, Addr: s.Addr}]}.Subject()]
	}
	return true
}

// takeBack undoes prepare for a step that has failed. If the write went through after all, the watch shows it.
func (l *Lender) takeBack(step lending.Step) {
	switch s := step.(type) {
	case lending.Grant:
		if l.view.Leases()[s.Lease.Key()] == s.Lease {
			l.view.RemoveLease(s.Lease.Key())
		}
	case lending.Delete:
		if l.endings[s.Lease.UID].at.IsZero() {
			delete(l.endings, s.Lease.UID)
		}
	}
}

// take makes a step's write. It returns what puts the result in the view, to be called with the lock held.
// That must not bring back an object whose deletion the watch has shown meanwhile.
func (l *Lender) take(ctx context.Context, step lending.Step) (apply func(), err error) {
	switch s := step.(type) {
	case lending.Grant:
		return l.grant(ctx, s)
	case lending.Delete:
		return func() { l.end(s.Lease) }, l.delete(ctx, s)
	case lending.Void:
		return func() { l.view.Void(s.Claim); delete(l.reports, s.Claim.Spec.Node) }, l.checkFence(ctx, s.Claim, s.Fence)
	case lending.Unfence:
		return l.patchLease(ctx, s.Lease, resource.Set("/spec/fenced", false))
	case lending.SetRecall:
		return l.patchLease(ctx, s.Lease, resource.Set("/status/recall", s.Recall))
	case lending.SetState:
		return l.patchLease(ctx, s.Lease, resource.Set("/status/state", s.State))
	case lending.SetAnswers:
		written, err := l.api.Requests.PatchStatus(ctx, s.Request, resource.Set("/status", lending.RequestStatus{Answers: s.Answers}))
		return func() {
			if l.view.Requests[written.Name] != nil {
				l.putRequest(written)
			}
		}, err
	case lending.DropRequest:
		return func() {}, l.api.Requests.DeleteUnchanged(ctx, s.Request)
	case lending.Remember:
		return l.remember(ctx, s.Sticky)
	case lending.Forget:
		return func() { l.removeSticky(s.Sticky) }, l.api.Sticky.DeleteUnchanged(ctx, s.Sticky)
	case lending.SetStatus:
		written, err := l.api.Ranges.PatchStatus(ctx, s.Range, resource.Set("/status", s.Status))
		return func() { l.putKnownRange(written) }, err
	case lending.SetFinalizers:
		written, err := l.api.Ranges.Patch(ctx, s.Range,
			resource.Require("/metadata/resourceVersion", s.Range.ResourceVersion), resource.Set("/metadata/finalizers", s.Finalizers))
		return func() { l.putKnownRange(written) }, err
	case lending.MakePool:
		written, err := l.api.Pools.In(s.Pool.Namespace).Create(ctx, s.Pool)
		if apierrors.IsNotFound(err) { // the range's status says that the namespace must exist
			err = errNotYet
		}
		return func() { l.putPool(written) }, err
	case lending.Hold:
		return func() {}, l.hold(ctx, s.Placeholder)
	case lending.Unhold:
		return func() {}, l.unhold(ctx, s.Placeholder)
	}
	return nil, fmt.Errorf("no such step: %T", step)
}

func (l *Lender) putKnownRange(r *lending.IPAMRange) {
	if l.view.Ranges[ident.RangeName(r.Name)] != nil {
		l.putRange(r)
	}
}

func (l *Lender) grant(ctx context.Context, s lending.Grant) (func(), error) {
	for _, placeholder := range s.Placeholders {
		if err := l.hold(ctx, placeholder); err != nil {
			return nil, err
		}
	}
	written, err := l.api.Leases.Create(ctx, s.Lease)
	return func() {
		if l.view.Leases()[s.Lease.Key()] == s.Lease {
			l.view.PutLease(written)
		}
	}, err
}

func (l *Lender) patchLease(ctx context.Context, object *lending.IPAMLease, change resource.Change) (func(), error) {
	written, err := l.api.Leases.Patch(ctx, object, change)
	return func() {
		if old := l.view.Leases()[object.Key()]; old != nil && old.UID == object.UID {
			l.putLease(written)
		}
	}, err
}

func (l *Lender) remember(ctx context.Context, s *lending.IPAMStickyAddress) (func(), error) {
	write := l.api.Sticky.Create
	if s.UID != "" {
		write = l.api.Sticky.Update
	}
	written, err := write(ctx, s)
	return func() { l.putSticky(written) }, err
}

// checkFence reads the Node as it is now, if the fence rests on its absence from a cache.
func (l *Lender) checkFence(ctx context.Context, object *lending.IPAMLease, fence lending.Fence) error {
	if fence != lending.NodeDeleted {
		return nil
	}
	var facts lending.NodeFacts
	node, err := l.api.Nodes.Get(ctx, object.Spec.Node)
	if err == nil {
		facts = lending.NodeFacts{UID: node.UID, Boot: node.Status.NodeInfo.BootID}
	}
	if !lending.HasOutlivedNode(object, facts) {
		return errNotYet
	}
	return client.IgnoreNotFound(err)
}

func (l *Lender) delete(ctx context.Context, s lending.Delete) error {
	if err := l.checkFence(ctx, s.Lease, s.Fence); err != nil {
		return err
	}
	for _, ref := range s.Unless {
		pod, err := l.api.Pods.In(ref.Namespace).Get(ctx, ref.Name)
		if err == nil && pod.UID == ref.UID && pod.Has(s.Lease.Spec.Address) {
			return errNotYet
		}
		if client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	if s.Fence != lending.NotFenced {
		log.FromContext(ctx).Info("freeing a fenced lease", "lease", s.Lease.Name, "node", s.Lease.Spec.Node, "fence", s.Fence)
	}
	if len(s.Lease.Spec.Adopted) > 0 { // another pod may have been added to it since
		return l.api.Leases.DeleteUnchanged(ctx, s.Lease)
	}
	return l.api.Leases.Delete(ctx, s.Lease)
}

// hold fails if the pool has any entry for the address.
func (l *Lender) hold(ctx context.Context, p lending.Placeholder) error {
	return l.patchPool(ctx, p, func(path string) []resource.Change {
		return []resource.Change{resource.Require[*lending.Allocation](path, nil), resource.Set(path, p.Allocation)}
	})
}

// unhold asks in this order because a closed request stays closed, and a node takes no lease that is made for one.
func (l *Lender) unhold(ctx context.Context, p lending.Placeholder) error {
	name, node, id := p.Owner()
	request, err := l.api.Requests.Get(ctx, node)
	if err == nil && slices.ContainsFunc(request.Spec.Open, func(ask lending.Ask) bool { return ask.ID == id }) {
		return errNotYet
	}
	if client.IgnoreNotFound(err) != nil {
		return err
	}
	if _, err := l.api.Leases.Get(ctx, lending.Key{Range: name, Addr: p.Addr}.ObjectName()); !apierrors.IsNotFound(err) {
		return cmp.Or(err, errNotYet)
	}
	return l.patchPool(ctx, p, func(path string) []resource.Change {
		return []resource.Change{resource.Require(path, p.Allocation), resource.Remove(path)}
	})
}

func (l *Lender) patchPool(ctx context.Context, p lending.Placeholder, changes func(path string) []resource.Change) error {
	offset, _ := p.Pool.OffsetOf(p.Addr)
	written, err := l.api.Pools.In(p.Pool.Object.Namespace).Patch(ctx, p.Pool.Object, changes("/spec/allocations/"+offset)...)
	if err == nil {
		l.update(func() {
			if l.view.Pools[p.Pool.Key()] != nil {
				l.putPool(written)
			}
		})
	}
	return err
}
