package allocator

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
)

// cluster is the real [clusterplan.Cluster], which says what each method promises. Each is one request to the API server.
type cluster struct{ api objects.API }

func (c cluster) GetLease(ctx context.Context, key v1alpha1.Key) (*v1alpha1.IPAMLease, error) {
	return c.api.Leases.Get(ctx, key.ObjectName())
}

func (c cluster) CreateLease(ctx context.Context, l *v1alpha1.IPAMLease) (*v1alpha1.IPAMLease, error) {
	return c.api.Leases.Create(ctx, l)
}

func (c cluster) UpdateLease(ctx context.Context, l *v1alpha1.IPAMLease) (*v1alpha1.IPAMLease, error) {
	return c.api.Leases.Update(ctx, l)
}

func (c cluster) DeleteLease(ctx context.Context, l *v1alpha1.IPAMLease) error {
	return c.api.Leases.DeleteUnchanged(ctx, l)
}

func (c cluster) GetRequest(ctx context.Context, node string) (*v1alpha1.IPAMRequest, error) {
	return c.api.Requests.Get(ctx, node)
}

func (c cluster) SetAnswers(ctx context.Context, r *v1alpha1.IPAMRequest, answers []v1alpha1.Answer) (*v1alpha1.IPAMRequest, error) {
	return c.api.Requests.PatchStatus(ctx, r, resource.Set("/status", v1alpha1.RequestStatus{Answers: answers}))
}

func (c cluster) DeleteRequest(ctx context.Context, r *v1alpha1.IPAMRequest) error {
	return c.api.Requests.DeleteUnchanged(ctx, r)
}

func (c cluster) WriteSticky(ctx context.Context, s *v1alpha1.IPAMStickyAddress) (*v1alpha1.IPAMStickyAddress, error) {
	if s.UID == "" {
		return c.api.Sticky.Create(ctx, s)
	}
	return c.api.Sticky.Update(ctx, s)
}

func (c cluster) DeleteSticky(ctx context.Context, s *v1alpha1.IPAMStickyAddress) error {
	return c.api.Sticky.DeleteUnchanged(ctx, s)
}

func (c cluster) CreateFence(ctx context.Context, f *v1alpha1.IPAMFence) (*v1alpha1.IPAMFence, error) {
	return c.api.Fences.Create(ctx, f)
}

func (c cluster) DeleteFence(ctx context.Context, f *v1alpha1.IPAMFence) error {
	return c.api.Fences.Delete(ctx, f)
}

func (c cluster) CreateCall(ctx context.Context, call *v1alpha1.IPAMRollCall) error {
	_, err := c.api.RollCalls.Create(ctx, call)
	return err
}

func (c cluster) DeleteCall(ctx context.Context, call *v1alpha1.IPAMRollCall) error {
	return c.api.RollCalls.Delete(ctx, call)
}

func (c cluster) SetStatus(ctx context.Context, r *v1alpha1.IPAMRange, status v1alpha1.RangeStatus) (*v1alpha1.IPAMRange, error) {
	return c.api.Ranges.PatchStatus(ctx, r, resource.Set("/status", status))
}

func (c cluster) SetFinalizers(ctx context.Context, r *v1alpha1.IPAMRange, finalizers []string) (*v1alpha1.IPAMRange, error) {
	unchanged := resource.Require("/metadata/resourceVersion", r.ResourceVersion)
	return c.api.Ranges.Patch(ctx, r, unchanged, resource.Set("/metadata/finalizers", finalizers))
}

func (c cluster) CreatePool(ctx context.Context, pool *foreign.IPPool) (*foreign.IPPool, error) {
	return c.api.Pools.In(pool.Namespace).Create(ctx, pool)
}

func (c cluster) AddEntry(ctx context.Context, e pools.Entry) (*foreign.IPPool, error) {
	isAbsent := resource.Require[*foreign.Allocation](e.Path(), nil)
	return c.api.Pools.In(e.Pool.Object.Namespace).Patch(ctx, e.Pool.Object, isAbsent, resource.Set(e.Path(), e.Allocation))
}

// RemoveEntry tests only the ID, since whereabouts' releases differ in which empty fields they write.
func (c cluster) RemoveEntry(ctx context.Context, e pools.Entry) (*foreign.IPPool, error) {
	return c.api.Pools.In(e.Pool.Object.Namespace).Patch(ctx, e.Pool.Object, resource.Require(e.Path()+"/id", e.ID), resource.Remove(e.Path()))
}

func (c cluster) GetNode(ctx context.Context, name string) (foreign.NodeFacts, error) {
	node, err := c.api.Nodes.Get(ctx, name)
	if apierrors.IsNotFound(err) {
		return foreign.NodeFacts{}, nil
	}
	if err != nil {
		return foreign.NodeFacts{}, err
	}
	return node.Facts(), nil
}

func (c cluster) GetPod(ctx context.Context, namespace, name string) (*foreign.Pod, error) {
	return c.api.Pods.In(namespace).Get(ctx, name)
}

func (c cluster) GetVMI(ctx context.Context, namespace, name string) (*foreign.VMI, error) {
	return c.api.VMIs.In(namespace).Get(ctx, name)
}

func (c cluster) GetMigration(ctx context.Context, namespace, name string) (*foreign.Migration, error) {
	return c.api.Migrations.In(namespace).Get(ctx, name)
}
