package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// removeRanges comes first in an uninstall. It changes nothing if a pod may have an address of a shared range. Otherwise it
// deletes the ranges while the monitor still runs, so that the nodes return their spares and whereabouts loses our placeholders.
func (f hook) removeRanges(ctx context.Context, out io.Writer) error {
	api := lending.NewAPI(f.API.CoreV1().RESTClient())
	inUse, err := rangesInUse(ctx, api)
	if err != nil {
		return client.IgnoreNotFound(err)
	}
	if len(inUse) > 0 {
		return f.refuse(ctx, inUse)
	}
	const patience = 45 * time.Second
	for start := time.Now(); ; time.Sleep(time.Second) {
		ranges, err := api.Ranges.List(ctx)
		for _, r := range ranges {
			err = errors.Join(err, api.Ranges.Delete(ctx, r))
			if time.Since(start) > patience {
				fmt.Fprintln(out, "not every node has returned its spares of", r.Name)
				_, patchErr := api.Ranges.Patch(ctx, r, resource.Set("/metadata/finalizers", []string{}))
				err = errors.Join(err, client.IgnoreNotFound(patchErr))
			}
		}
		if err != nil || len(ranges) == 0 {
			return err
		}
	}
}

// rangesInUse goes by what the nodes last said, and not by a lease's state, which a stopped monitor leaves stale.
func rangesInUse(ctx context.Context, api lending.API) (map[ident.RangeName]int, error) {
	leases, leasesErr := api.Leases.List(ctx)
	requests, requestsErr := api.Requests.List(ctx)
	idle := map[lending.Key]string{}
	for _, r := range requests {
		for _, i := range r.Spec.Idle {
			idle[lending.Key(i.Address)] = r.Name
		}
	}
	inUse := map[ident.RangeName]int{}
	for _, l := range leases {
		if idle[l.Key()] != l.Spec.Node || l.Status.State == lending.Stranded {
			inUse[l.Spec.Range]++
		}
	}
	return inUse, cmp.Or(leasesErr, requestsErr)
}

// refuse posts an Event too, since Helm shows only that the hook has failed.
func (f hook) refuse(ctx context.Context, inUse map[ident.RangeName]int) error {
	var parts []string
	names := slices.Sorted(maps.Keys(inUse))
	for _, name := range names {
		parts = append(parts, fmt.Sprintf("%d of %s", inUse[name], name))
	}
	text := nodestate.Clip("nothing was removed, since pods have addresses of shared ranges (" + strings.Join(parts, ", ") +
		"); end those pods, and fence any node that is gone; to see them, run: kubectl get ipamleases")
	_, err := f.API.EventsV1().Events(metav1.NamespaceDefault).Create(ctx, &eventsv1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "ipam-uninstall-"}, EventTime: metav1.NowMicro(),
		Regarding:           corev1.ObjectReference{APIVersion: "ipam-local.dev/v1alpha1", Kind: "IPAMRange", Name: string(names[0])},
		ReportingController: installed.Monitor, ReportingInstance: "uninstall", Action: "Uninstall",
		Type: corev1.EventTypeWarning, Reason: "IPAMLocalNotRemoved", Note: text,
	}, metav1.CreateOptions{})
	return errors.Join(errors.New(text), err)
}
