package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// This file is the chart's hooks. Nothing else removes the ranges, or their CustomResourceDefinitions.

// InUse counts, for each range, the addresses that a pod may have. As an error it is a hook's refusal.
type InUse map[ident.RangeName]int

func (u InUse) Error() string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(u)) {
		parts = append(parts, fmt.Sprintf("%d of %s", u[name], name))
	}
	return "nothing was removed, since pods have addresses of shared ranges (" + strings.Join(parts, ", ") +
		"); end those pods, and fence any node that is gone; to see them, run: kubectl get ipamleases"
}

// usage is one look at the nodes' own words. A lease's state would be stale if the monitor has stopped.
type usage struct {
	inUse InUse
	// couldBeGiven are the spares of nodes whose plugin still knows the range.
	couldBeGiven InUse
}

func (a Admin) look(ctx context.Context) (usage, error) {
	leases, leasesErr := a.api.Leases.ListIfServed(ctx)
	requests, requestsErr := a.api.Requests.ListIfServed(ctx)
	type hold struct {
		v1alpha1.Key
		node string
	}
	u, isIdle, knows := usage{InUse{}, InUse{}}, map[hold]bool{}, map[string][]ident.RangeName{}
	isLeased := map[v1alpha1.Key]bool{}
	for _, l := range leases {
		isLeased[l.Key()] = true
	}
	for _, r := range requests {
		knows[r.Name] = r.Spec.Ranges
		for _, returned := range r.Spec.Returns {
			isIdle[hold{returned.Key, r.Name}] = true
		}
		for _, idle := range r.Spec.Idle {
			isIdle[hold{idle.Key, r.Name}] = true
		}
		for _, network := range r.Spec.Networks {
			for _, listed := range network.Leases {
				key := v1alpha1.Key{Range: network.Range, Address: listed.Address}
				if isIdle[hold{key, r.Name}] = listed.State != v1alpha1.Used; listed.State == v1alpha1.Used && !isLeased[key] {
					u.inUse[key.Range]++
				}
			}
		}
	}
	for _, l := range leases {
		switch {
		case !isIdle[hold{l.Key(), l.Spec.Node}] || l.Status.State == v1alpha1.Stranded || len(l.Spec.Adopted)+len(l.Spec.Targets) > 0:
			u.inUse[l.Spec.Range]++
		case slices.Contains(knows[l.Spec.Node], l.Spec.Range):
			u.couldBeGiven[l.Spec.Range]++
		}
	}
	return u, cmp.Or(leasesErr, requestsErr)
}

// RefuseIfInUse fails with [InUse] if a pod may have an address of a shared range.
func (a Admin) RefuseIfInUse(ctx context.Context) error {
	u, err := a.look(ctx)
	if err == nil && len(u.inUse) > 0 {
		return u.inUse
	}
	return err
}

// RemoveRanges comes first in an uninstall, while the monitor and the leasers still run. If it fails with [InUse], all is as it was.
//
// A pod could take a spare just after a look. So it closes the ranges, waits until each node has seen that, and only then takes the look that counts.
func (a Admin) RemoveRanges(ctx context.Context) error {
	if err := a.RefuseIfInUse(ctx); err != nil {
		return err
	}
	all, err := a.api.Ranges.ListIfServed(ctx)
	if err != nil || len(all) == 0 {
		return err
	}
	if err := cmp.Or(a.setClosed(ctx, all, new("true")), a.awaitClosure(ctx)); err != nil {
		return errors.Join(err, a.setClosed(ctx, all, nil))
	}
	return a.deleteRanges(ctx)
}

func (a Admin) setClosed(ctx context.Context, all []*v1alpha1.IPAMRange, value *string) (errs error) {
	for _, r := range all {
		_, err := a.api.Ranges.Annotate(ctx, r.Name, v1alpha1.ClosedAnnotation, value)
		errs = errors.Join(errs, resource.UnlessNotFound(err))
	}
	return errs
}

func (a Admin) awaitClosure(ctx context.Context) error {
	const patience = 45 * time.Second
	for start := time.Now(); ; {
		time.Sleep(time.Second)
		switch u, err := a.look(ctx); {
		case err != nil:
			return err
		case len(u.inUse) > 0:
			return u.inUse
		case len(u.couldBeGiven) == 0:
			return nil
		case time.Since(start) > patience:
			return fmt.Errorf("some leaser has not seen that the ranges are closed, so it could still give its spares: %w", u.couldBeGiven)
		}
	}
}

// deleteRanges gives the monitor time to take our placeholders out of whereabouts' pools. If that has stopped, it takes our finalizer off, and no other.
func (a Admin) deleteRanges(ctx context.Context) error {
	const patience = 20 * time.Second
	for start := time.Now(); ; time.Sleep(time.Second) {
		all, err := a.api.Ranges.List(ctx)
		isWaiting := false
		for _, r := range all {
			err = errors.Join(err, a.api.Ranges.Delete(ctx, r))
			at := slices.Index(r.Finalizers, v1alpha1.Finalizer)
			if isWaiting = isWaiting || at >= 0; at >= 0 && time.Since(start) > patience {
				path := fmt.Sprint("/metadata/finalizers/", at)
				if _, patchErr := a.api.Ranges.Patch(ctx, r, resource.Require(path, v1alpha1.Finalizer), resource.Remove(path)); !resource.IsLostRace(patchErr) {
					err = errors.Join(err, patchErr)
				}
			}
		}
		if err != nil || !isWaiting {
			return err
		}
	}
}

// RemoveKept comes last. It deletes what the chart has told Helm to keep, so that no rollback or prune could take it from a range in use.
func (a Admin) RemoveKept(ctx context.Context) error {
	client := a.fleet.API.CoreV1()
	errs := resource.UnlessNotFound(client.ServiceAccounts(a.fleet.Namespace).Delete(ctx, installed.Leaser, metav1.DeleteOptions{}))
	api := a.api
	for _, plural := range []string{api.Ranges.Plural, api.Leases.Plural, api.Requests.Plural, api.Sticky.Plural, api.Fences.Plural, api.RollCalls.Plural} {
		deleted := client.RESTClient().Delete().AbsPath("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", plural+"."+v1alpha1.Group).Do(ctx)
		if !apierrors.IsNotFound(deleted.Error()) {
			errs = errors.Join(errs, deleted.Error())
		}
	}
	return errs
}
