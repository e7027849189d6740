package clusterplan

import (
	"context"
	"errors"
	"maps"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// apiServer is the model's [Cluster], so that each step is taken by the code that the monitor runs.
type apiServer struct {
	*world
	mishap mishap
}

// mishap is how a step's requests go wrong.
type mishap uint8

const (
	noMishap mishap = iota
	// repliesAreLost makes the writes, and tells the monitor nothing.
	repliesAreLost
	// onlyPoolsAreWritten is a monitor that is cut off between a placeholder and its lease.
	onlyPoolsAreWritten
)

var (
	errNotFound = apierrors.NewNotFound(schema.GroupResource{}, "")
	errExists   = apierrors.NewAlreadyExists(schema.GroupResource{}, "")
	errConflict = apierrors.NewConflict(schema.GroupResource{}, "", errors.New("it has changed"))
	errNoReply  = errors.New("no reply")
)

func (s apiServer) reply() error {
	if s.mishap == repliesAreLost {
		return errNoReply
	}
	return nil
}

func found[T any](object *T) (*T, error) {
	if object == nil {
		return nil, errNotFound
	}
	return object, nil
}

func (s apiServer) GetLease(_ context.Context, key v1alpha1.Key) (*v1alpha1.IPAMLease, error) {
	return found(s.api.leases[key.ObjectName()])
}

func (s apiServer) store(l *v1alpha1.IPAMLease) (*v1alpha1.IPAMLease, error) {
	l.ResourceVersion = leaseText(l)
	s.editAPI().leases[l.Name] = l
	return l, s.reply()
}

func (s apiServer) CreateLease(_ context.Context, l *v1alpha1.IPAMLease) (*v1alpha1.IPAMLease, error) {
	if s.api.leases[l.Name] != nil || s.mishap == onlyPoolsAreWritten {
		return nil, errExists
	}
	made := new(*l)
	made.UID = s.newUID(l)
	return s.store(made)
}

func (s apiServer) isUnchanged(l *v1alpha1.IPAMLease) bool {
	return s.api.leases[l.Name] != nil && s.api.leases[l.Name].ResourceVersion == l.ResourceVersion
}

func (s apiServer) UpdateLease(_ context.Context, l *v1alpha1.IPAMLease) (*v1alpha1.IPAMLease, error) {
	if !s.isUnchanged(l) {
		return nil, errConflict
	}
	return s.store(new(*l))
}

func (s apiServer) DeleteLease(_ context.Context, l *v1alpha1.IPAMLease) error {
	if s.api.leases[l.Name] != nil && !s.isUnchanged(l) {
		return errConflict
	}
	delete(s.editAPI().leases, l.Name)
	return s.reply()
}

func (s apiServer) GetRequest(_ context.Context, node string) (*v1alpha1.IPAMRequest, error) {
	return found(s.api.requests[node])
}

func (s apiServer) SetAnswers(_ context.Context, r *v1alpha1.IPAMRequest, answers []v1alpha1.Answer) (*v1alpha1.IPAMRequest, error) {
	if s.api.requests[r.Name] == nil {
		return nil, errNotFound
	}
	answered := new(*s.api.requests[r.Name])
	answered.Status.Answers = answers
	s.editAPI().requests[r.Name] = answered
	return answered, s.reply()
}

func (s apiServer) DeleteRequest(_ context.Context, r *v1alpha1.IPAMRequest) error {
	if stored := s.api.requests[r.Name]; stored != nil && requestText(stored) != requestText(r) {
		return errConflict
	}
	delete(s.editAPI().requests, r.Name)
	return s.reply()
}

func (s apiServer) WriteSticky(_ context.Context, sticky *v1alpha1.IPAMStickyAddress) (*v1alpha1.IPAMStickyAddress, error) {
	written := new(*sticky)
	written.UID, written.CreationTimestamp = "sticky", metav1.NewTime(epoch)
	s.editAPI().sticky[sticky.Name] = written
	return written, s.reply()
}

func (s apiServer) DeleteSticky(_ context.Context, sticky *v1alpha1.IPAMStickyAddress) error {
	delete(s.editAPI().sticky, sticky.Name)
	return s.reply()
}

func (s apiServer) CreateFence(_ context.Context, f *v1alpha1.IPAMFence) (*v1alpha1.IPAMFence, error) {
	if s.api.fences[f.Name] != nil {
		return nil, errExists
	}
	f.CreationTimestamp = metav1.NewTime(epoch)
	s.editAPI().fences[f.Name] = f
	return f, s.reply()
}

func (s apiServer) DeleteFence(_ context.Context, f *v1alpha1.IPAMFence) error {
	delete(s.editAPI().fences, f.Name)
	return s.reply()
}

func (s apiServer) CreateCall(_ context.Context, c *v1alpha1.IPAMRollCall) error {
	c.CreationTimestamp = metav1.NewTime(epoch)
	s.editAPI().calls[c.Name] = c
	return s.reply()
}

func (s apiServer) DeleteCall(_ context.Context, c *v1alpha1.IPAMRollCall) error {
	delete(s.editAPI().calls, c.Name)
	return s.reply()
}

func (apiServer) SetStatus(context.Context, *v1alpha1.IPAMRange, v1alpha1.RangeStatus) (*v1alpha1.IPAMRange, error) {
	panic("the model takes no step that only shows people something")
}

func (s apiServer) SetFinalizers(ctx context.Context, r *v1alpha1.IPAMRange, _ []string) (*v1alpha1.IPAMRange, error) {
	return s.SetStatus(ctx, r, r.Status)
}

func (s apiServer) CreatePool(_ context.Context, pool *foreign.IPPool) (*foreign.IPPool, error) {
	if s.api.pool != nil {
		return nil, errExists
	}
	s.editAPI().pool = pool
	return pool, s.reply()
}

func (s apiServer) AddEntry(_ context.Context, e pools.Entry) (*foreign.IPPool, error) {
	return s.swapEntry(e, foreign.Allocation{}, e.Allocation)
}

func (s apiServer) RemoveEntry(_ context.Context, e pools.Entry) (*foreign.IPPool, error) {
	return s.swapEntry(e, e.Allocation, foreign.Allocation{})
}

// swapEntry takes the zero Allocation for no entry.
func (s apiServer) swapEntry(e pools.Entry, from, to foreign.Allocation) (*foreign.IPPool, error) {
	offset, _ := pools.Offset(e.Pool.Subnet, e.Addr)
	if s.api.pool == nil || s.api.pool.Spec.Allocations[offset] != from {
		return nil, errConflict
	}
	pool := new(*s.api.pool)
	pool.Spec.Allocations = maps.Clone(pool.Spec.Allocations)
	if pool.Spec.Allocations[offset] = to; to == (foreign.Allocation{}) {
		delete(pool.Spec.Allocations, offset)
	}
	s.editAPI().pool = pool
	return pool, nil
}

func (s apiServer) GetNode(_ context.Context, name string) (foreign.NodeFacts, error) {
	return s.api.nodes[name], nil
}

func (s apiServer) GetPod(_ context.Context, _, name string) (*foreign.Pod, error) {
	return found(s.api.pods[name])
}

func (s apiServer) GetVMI(_ context.Context, namespace, name string) (*foreign.VMI, error) {
	vmi := &foreign.VMI{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: s.vmi}}
	for _, m := range s.machines {
		if slices.ContainsFunc(m.pods, func(p pod) bool { return p.vmi == s.vmi && p.addrs != nil }) {
			vmi.Status.NodeName = m.name
		}
	}
	return vmi, nil
}

func (s apiServer) GetMigration(_ context.Context, _, name string) (*foreign.Migration, error) {
	m := &foreign.Migration{ObjectMeta: metav1.ObjectMeta{UID: types.UID(name)}, Spec: foreign.MigrationSpec{VMIName: vmName}}
	if name != s.migration {
		m.Status.Phase = "Failed"
	}
	return m, nil
}
