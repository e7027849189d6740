package main

import (
	"context"
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/admin"
)

// ranges is what the hooks do about shared ranges.
func (f hook) ranges() admin.Admin {
	return admin.New(remote.Fleet{API: f.API, Namespace: f.Namespace})
}

// explain posts a refusal as an Event too, since Helm shows only the name of the hook that has failed.
func (f hook) explain(ctx context.Context, err error) error {
	inUse, isRefusal := errors.AsType[admin.InUse](err)
	if !isRefusal {
		return err
	}
	about := corev1.ObjectReference{APIVersion: v1alpha1.APIVersion, Kind: "IPAMRange", Name: string(slices.Min(slices.Collect(maps.Keys(inUse))))}
	return errors.Join(err, f.post(ctx, about, err.Error()))
}
