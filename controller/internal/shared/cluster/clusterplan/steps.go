package clusterplan

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Step is one write that a monitor should make. Each is safe by itself, whenever it is made and whichever others fail.
//
// To take one, call [View.Begin], then Take, and then [View.Finish]. Only Take may run while the view is in use.
type Step interface {
	// Subject is the same for two steps that must not be under way at once.
	Subject() string
	// Take makes the write. It may have an outcome even if it fails.
	Take(context.Context, Cluster) (Outcome, error)
}

// Outcome puts what a step has done into the view, so that no plan waits for a watch to show it. It may be nil.
type Outcome func(*View)

// ErrNotYet is a step whose condition the API server does not bear out.
var ErrNotYet = errors.New("not yet")

// Cluster is the API server, as far as steps need it. A Get reads what is there now. An Update or a Delete
// of a lease, a sticky address or a request fails with a conflict if the object has changed since it was read.
type Cluster interface {
	GetLease(context.Context, v1alpha1.Key) (*v1alpha1.IPAMLease, error)
	CreateLease(context.Context, *v1alpha1.IPAMLease) (*v1alpha1.IPAMLease, error)
	UpdateLease(context.Context, *v1alpha1.IPAMLease) (*v1alpha1.IPAMLease, error)
	DeleteLease(context.Context, *v1alpha1.IPAMLease) error

	GetRequest(ctx context.Context, node string) (*v1alpha1.IPAMRequest, error)
	SetAnswers(context.Context, *v1alpha1.IPAMRequest, []v1alpha1.Answer) (*v1alpha1.IPAMRequest, error)
	DeleteRequest(context.Context, *v1alpha1.IPAMRequest) error

	// WriteSticky creates one that has no UID, and otherwise updates it.
	WriteSticky(context.Context, *v1alpha1.IPAMStickyAddress) (*v1alpha1.IPAMStickyAddress, error)
	DeleteSticky(context.Context, *v1alpha1.IPAMStickyAddress) error
	CreateFence(context.Context, *v1alpha1.IPAMFence) (*v1alpha1.IPAMFence, error)
	DeleteFence(context.Context, *v1alpha1.IPAMFence) error
	CreateCall(context.Context, *v1alpha1.IPAMRollCall) error
	DeleteCall(context.Context, *v1alpha1.IPAMRollCall) error
	SetStatus(context.Context, *v1alpha1.IPAMRange, v1alpha1.RangeStatus) (*v1alpha1.IPAMRange, error)
	SetFinalizers(context.Context, *v1alpha1.IPAMRange, []string) (*v1alpha1.IPAMRange, error)

	// AddEntry fails if the pool has any for the address, and RemoveEntry unless it has this very one.
	CreatePool(context.Context, *foreign.IPPool) (*foreign.IPPool, error)
	AddEntry(context.Context, pools.Entry) (*foreign.IPPool, error)
	RemoveEntry(context.Context, pools.Entry) (*foreign.IPPool, error)

	// GetNode returns the zero value if there is none.
	GetNode(ctx context.Context, name string) (foreign.NodeFacts, error)
	GetPod(ctx context.Context, namespace, name string) (*foreign.Pod, error)
	GetVMI(ctx context.Context, namespace, name string) (*foreign.VMI, error)
	GetMigration(ctx context.Context, namespace, name string) (*foreign.Migration, error)
}

// Begin notes that a step is under way, and returns the step to take. That is nil if it must wait for a later plan.
func (v *View) Begin(step Step) Step {
	switch s := step.(type) {
	case Grant:
		// The lease stands in the view with no UID, so that no later plan gives its address or answers its request again.
		if v.leases[s.Lease.Key()] != nil {
			return nil
		}
		v.setLease(s.Lease)
		if s.cursor != nil {
			v.cursors[*s.cursor] = s.Lease.Addr()
		}
	case Update:
		if s.Lease.UID == "" {
			return nil
		}
	case Show:
		if s.Lease.UID == "" {
			return nil
		}
	case EndDuplicate:
		if s.Lease.UID == "" {
			return nil
		}
	case Release:
		if s.Lease.UID == "" {
			return nil
		}
		if len(s.Lease.Spec.Targets) == 0 {
			v.deleted[s.Lease.UID] = time.Time{}
		}
	case Call:
		return v.beginCall(s)
	}
	return step
}

// Finish notes how a step has ended. If a write went through though it seemed to fail, a watch shows it.
func (v *View) Finish(step Step, outcome Outcome, err error, now time.Time) {
	if outcome != nil {
		outcome(v)
	}
	switch s := step.(type) {
	case Grant:
		if v.leases[s.Lease.Key()] == s.Lease {
			v.unsetLease(s.Lease.Key())
		}
	case Release:
		v.finishRelease(s, err, now)
	case namedCall:
		v.finishCall(s, err, now)
	}
}

// Grant writes the placeholders, and only then creates the lease.
type Grant struct {
	Lease        *v1alpha1.IPAMLease
	Placeholders []pools.Entry
	// cursor moves to the address, if that was chosen in turn.
	cursor *shareKey
}

// Subject implements [Step], as do the other methods of this name and those named Take.
func (s Grant) Subject() string { return "lease " + s.Lease.Name }

func (s Grant) Take(ctx context.Context, c Cluster) (Outcome, error) {
	guarded, err := eachEntry(ctx, c.AddEntry, s.Placeholders)
	if err != nil {
		return guarded, err
	}
	written, err := c.CreateLease(ctx, s.Lease)
	return func(v *View) {
		guarded(v)
		switch isStillPending := v.leases[s.Lease.Key()] == s.Lease; {
		case isStillPending && err == nil:
			v.setLease(written)
		case isStillPending && !isRefusal(err): // the node may have it, and a restore of etcd could hide that from the watch
			v.miss(s.Lease)
		}
	}, err
}

// isRefusal reports whether the API server has said that it did not make a write.
func isRefusal(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && status.ErrStatus.Code < 500
}

// Update writes a changed copy of a lease, unless the lease has changed meanwhile.
type Update struct{ Lease *v1alpha1.IPAMLease }

func (s Update) Subject() string { return "lease " + s.Lease.Name }

func (s Update) Take(ctx context.Context, c Cluster) (Outcome, error) {
	written, err := c.UpdateLease(ctx, s.Lease)
	if err != nil {
		return nil, err
	}
	return func(v *View) {
		if old := v.leases[written.Key()]; old != nil && old.UID == written.UID { // else the watch has shown its deletion
			v.PutLease(written)
		}
	}, nil
}

// Show is an [Update] that no pod waits for.
type Show struct{ Update }

// Release takes a holder off a lease, and deletes the lease with its last.
type Release struct {
	Lease  *v1alpha1.IPAMLease
	Holder v1alpha1.Holder
	// Fence is nil unless the holder is fenced. LeavesEcho is then whether a pod had the address lately.
	Fence      *fenceToCheck
	LeavesEcho bool
	// Unless are pods that must first be seen not to have the address. Entries are whereabouts', and go first.
	Unless  []v1alpha1.AdoptedPod
	Entries []pools.Entry
}

// fenceToCheck is what a view has gone by, and the API server must bear out. call is the one that the boot has not answered.
type fenceToCheck struct {
	call            string
	restsOnDeletion bool
}

func (f *fenceToCheck) check(ctx context.Context, c Cluster, h v1alpha1.Holder) error {
	node, err := c.GetNode(ctx, h.Node)
	if err != nil {
		return err
	}
	if node.Runs(h.Boot) || (f.restsOnDeletion && !hasOutlivedNode(h, node)) {
		return ErrNotYet
	}
	request, err := c.GetRequest(ctx, h.Node)
	if err == nil && request.Spec.Boot == h.Boot && slices.Contains(request.Spec.RollCalls, f.call) {
		return ErrNotYet
	}
	return resource.UnlessNotFound(err)
}

func (s Release) Subject() string { return "lease " + s.Lease.Name }

func (s Release) Take(ctx context.Context, c Cluster) (Outcome, error) {
	if s.Fence != nil {
		if err := s.Fence.check(ctx, c, s.Holder); err != nil {
			return nil, err
		}
	}
	if isShown, err := anyPodHas(ctx, c, s.Unless, s.Lease.Addr()); isShown || err != nil {
		return nil, cmp.Or(err, ErrNotYet)
	}
	removed, err := eachEntry(ctx, c.RemoveEntry, s.Entries)
	if err != nil {
		return removed, err
	}
	if len(s.Lease.Spec.Targets) == 0 {
		// This fails if a target has been added since the lease was read.
		return removed, c.DeleteLease(ctx, s.Lease)
	}
	return Update{withoutHolder(s.Lease, s.Holder)}.Take(ctx, c)
}

// withoutHolder makes the oldest target the holder, if it is the holder that leaves.
func withoutHolder(l *v1alpha1.IPAMLease, h v1alpha1.Holder) *v1alpha1.IPAMLease {
	left, holders := l.DeepCopy(), without(l.Holders(), h)
	if h == l.Spec.Holder {
		left.Spec.Adopted, left.Status.Recall = nil, v1alpha1.Recall{}
	}
	left.Spec.Holder, left.Spec.Targets = holders[0], holders[1:]
	left.SetOurLabels()
	return left
}

func (v *View) finishRelease(s Release, err error, now time.Time) {
	l := s.Lease
	switch {
	case len(l.Spec.Targets) > 0:
		return
	case err != nil:
		delete(v.deleted, l.UID)
		return
	case s.LeavesEcho:
		v.noteEcho(l.Addr(), now)
	case s.Fence != nil: // the fence may be untrue, so the link is asked
		delete(v.echoes, l.Addr())
	}
	v.RemoveLease(l)
	v.deleted[l.UID] = now
}

// SetAnswers tells a node why its requests are not served.
type SetAnswers struct {
	Request *v1alpha1.IPAMRequest
	Answers []v1alpha1.Answer
}

func (s SetAnswers) Subject() string { return "request " + s.Request.Name }

func (s SetAnswers) Take(ctx context.Context, c Cluster) (Outcome, error) {
	written, err := c.SetAnswers(ctx, s.Request, s.Answers)
	if err != nil {
		return nil, err
	}
	return func(v *View) {
		if v.requests[written.Name] != nil {
			v.PutRequest(written)
		}
	}, nil
}

// DropRequest removes the IPAMRequest of a node that has gone.
type DropRequest struct{ Request *v1alpha1.IPAMRequest }

func (s DropRequest) Subject() string { return "request " + s.Request.Name }

func (s DropRequest) Take(ctx context.Context, c Cluster) (Outcome, error) {
	return nil, c.DeleteRequest(ctx, s.Request)
}

// Remember creates an IPAMStickyAddress, or changes one.
type Remember struct{ Sticky *v1alpha1.IPAMStickyAddress }

func (s Remember) Subject() string { return "sticky " + s.Sticky.Name }

func (s Remember) Take(ctx context.Context, c Cluster) (Outcome, error) {
	written, err := c.WriteSticky(ctx, s.Sticky)
	if err != nil {
		return nil, err
	}
	return func(v *View) { v.PutSticky(written) }, nil
}

// Forget removes one.
type Forget struct{ Sticky *v1alpha1.IPAMStickyAddress }

func (s Forget) Subject() string { return "sticky " + s.Sticky.Name }

func (s Forget) Take(ctx context.Context, c Cluster) (Outcome, error) {
	if err := c.DeleteSticky(ctx, s.Sticky); err != nil {
		return nil, err
	}
	return func(v *View) { v.RemoveSticky(s.Sticky) }, nil
}

// SetStatus writes a range's.
type SetStatus struct {
	Range  *v1alpha1.IPAMRange
	Status v1alpha1.RangeStatus
}

func (s SetStatus) Subject() string { return "status " + s.Range.Name }

func (s SetStatus) Take(ctx context.Context, c Cluster) (Outcome, error) {
	return rangeOutcome(c.SetStatus(ctx, s.Range, s.Status))
}

// SetFinalizers keeps a range from going, or lets it go.
type SetFinalizers struct {
	Range      *v1alpha1.IPAMRange
	Finalizers []string
}

func (s SetFinalizers) Subject() string { return "finalizers " + s.Range.Name }

func (s SetFinalizers) Take(ctx context.Context, c Cluster) (Outcome, error) {
	return rangeOutcome(c.SetFinalizers(ctx, s.Range, s.Finalizers))
}

func rangeOutcome(written *v1alpha1.IPAMRange, err error) (Outcome, error) {
	if err != nil {
		return nil, err
	}
	return func(v *View) {
		if v.ranges[ident.RangeName(written.Name)] != nil { // else the watch has shown its deletion
			v.PutRange(written)
		}
	}, nil
}
