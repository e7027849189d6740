package clusterplan

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
)

// This file has the steps that call the roll, and that store and withdraw fences.

// Call asks whether one boot is there, or with the zero Boot, who is.
type Call struct{ Boot v1alpha1.Boot }

// Subject implements [Step], as do the other methods of this name and those named Take.
func (s Call) Subject() string { return "call " + s.Boot.Node + " " + s.Boot.ID }

// Take does nothing, since [View.Begin] returns the call with its name in its place.
func (Call) Take(context.Context, Cluster) (Outcome, error) { return nil, nil }

type namedCall struct {
	Call
	name string
}

func (s namedCall) Take(ctx context.Context, c Cluster) (Outcome, error) {
	return nil, c.CreateCall(ctx, v1alpha1.NewRollCall(s.name, s.Boot.Node))
}

func (v *View) beginCall(s Call) Step {
	c := call{name: v.NewName()}
	v.ownCalls[c.name] = true
	if s.Boot.Node == "" {
		v.everyone, v.wantsCall = c, false
		v.callCount++
	} else {
		v.doubts[s.Boot] = doubt{call: c}
	}
	return namedCall{s, c.name}
}

// finishCall starts the clock only now, since no node could answer before the call was written.
func (v *View) finishCall(s namedCall, err error, now time.Time) {
	made := call{s.name, now}
	switch {
	case err != nil && v.everyone.name == s.name:
		v.everyone = call{}
	case err != nil && v.doubts[s.Boot].name == s.name:
		delete(v.doubts, s.Boot)
	case v.everyone.name == s.name:
		v.everyone = made
	case v.doubts[s.Boot].name == s.name:
		v.doubts[s.Boot] = doubt{call: made}
	}
}

// DropCall removes a roll call that nothing waits for.
type DropCall struct{ Call *v1alpha1.IPAMRollCall }

func (s DropCall) Subject() string { return "old call " + s.Call.Name }

func (s DropCall) Take(ctx context.Context, c Cluster) (Outcome, error) {
	return nil, c.DeleteCall(ctx, s.Call)
}

// StoreFence writes down that a holder's boot has ended. What showed that may pass, and the boot's list and its Pods would then bring its leases back.
type StoreFence struct {
	Holder v1alpha1.Holder
	Reason v1alpha1.FenceReason
}

func (s StoreFence) Subject() string { return "fence " + s.Holder.Node + " " + s.Holder.Boot }

func (s StoreFence) Take(ctx context.Context, c Cluster) (Outcome, error) {
	if s.Reason == v1alpha1.ByKarpenter { // the view may just not have a new Node yet
		if err := (&fenceToCheck{restsOnDeletion: true}).check(ctx, c, s.Holder); err != nil {
			return nil, err
		}
	}
	written, err := c.CreateFence(ctx, v1alpha1.NewFence(v1alpha1.BootOf(s.Holder), s.Reason))
	if err != nil {
		return nil, err
	}
	return func(v *View) { v.PutFence(written) }, nil
}

// DropFence withdraws a fence.
type DropFence struct{ Fence *v1alpha1.IPAMFence }

func (s DropFence) Subject() string { return "fence " + s.Fence.Spec.Node + " " + s.Fence.Spec.ID }

func (s DropFence) Take(ctx context.Context, c Cluster) (Outcome, error) {
	if err := c.DeleteFence(ctx, s.Fence); err != nil {
		return nil, err
	}
	return func(v *View) { v.RemoveFence(s.Fence) }, nil
}

// MoveFence takes the fence that release 1.1 stored on a lease, and stores it for the lease's boot.
type MoveFence struct{ Lease *v1alpha1.IPAMLease }

func (s MoveFence) Subject() string { return "lease " + s.Lease.Name }

func (s MoveFence) Take(ctx context.Context, c Cluster) (Outcome, error) {
	if _, err := (StoreFence{s.Lease.Spec.Holder, v1alpha1.ByAdmin}).Take(ctx, c); err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, err
	}
	moved := s.Lease.DeepCopy()
	moved.Spec.Fenced = false
	return Update{moved}.Take(ctx, c)
}
