package allocator

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// postEvents tells of each condition that has begun to need an admin's eye, has changed its message, or is in order again.
func (a *Allocator) postEvents(r *v1alpha1.IPAMRange, status v1alpha1.RangeStatus) {
	about := &corev1.ObjectReference{APIVersion: v1alpha1.APIVersion, Kind: "IPAMRange", Name: r.Name, UID: r.UID}
	for _, now := range status.Conditions {
		before := meta.FindStatusCondition(r.Status.Conditions, now.Type)
		wasBad := before != nil && isBad(*before)
		// The action keeps Events of one reason apart, which client-go would otherwise merge.
		switch {
		case isBad(now) && (!wasBad || before.Message != now.Message):
			a.Events.Eventf(about, nil, corev1.EventTypeWarning, eventReason(now), now.Reason, "%s", nodestate.Clip(now.Message))
		case wasBad && !isBad(now):
			a.Events.Eventf(about, nil, corev1.EventTypeNormal, "Resolved", now.Type, "this is no longer so: %s", nodestate.Clip(before.Message))
		}
	}
}

// isBad leaves out what the spec has asked for, and the moment in which a new range's pods are read.
func isBad(c metav1.Condition) bool {
	if c.Type == v1alpha1.Ready || c.Type == v1alpha1.LinkProbed {
		return c.Status == metav1.ConditionFalse && c.Reason != v1alpha1.TurnedOff && c.Reason != v1alpha1.ReadingPods && c.Reason != v1alpha1.MonitorStopped
	}
	return c.Status == metav1.ConditionTrue
}

func eventReason(c metav1.Condition) string {
	switch c.Type {
	case v1alpha1.Ready:
		return "NotReady"
	case v1alpha1.LinkProbed:
		return "LinkNotProbed"
	default:
		return c.Type
	}
}
