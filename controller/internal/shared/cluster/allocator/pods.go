package allocator

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/clusterplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// This file reads the cluster's Pods when the view asks for that. There is no watch on them, since a large cluster has 150,000.

// startReading is called with a.mu held.
func (a *Allocator) startReading(ctx context.Context) {
	if a.isReading {
		return
	}
	reading := a.view.NewReading()
	if reading == nil {
		return
	}
	a.isReading = true
	a.running.Go(func() {
		began := time.Now()
		err := a.read(ctx, reading)
		a.update(func() { a.view.SeePods(reading, err) })
		if err == nil {
			log.FromContext(ctx).Info("read the Pods", "took", time.Since(began))
		} else if ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "will read the Pods again")
			sleep(ctx, tick)
		}
		a.update(func() { a.isReading = false })
	})
}

func (a *Allocator) read(ctx context.Context, reading *clusterplan.Reading) error {
	if err := a.api.Pods.Where(foreign.NotEnded).Each(ctx, reading.AddPod); err != nil {
		return err
	}
	if reading.NeedsVMIs() {
		vmis := map[types.UID]*foreign.VMI{}
		err := a.api.VMIs.Each(ctx, func(vmi *foreign.VMI) {
			vmi.Labels, vmi.Annotations, vmi.Status.Conditions = nil, nil, nil
			vmis[vmi.UID] = vmi
		})
		if resource.UnlessNotFound(err) != nil {
			return err
		}
		reading.AddVMIs(vmis)
	}
	if reading.NeedsNamespaces() {
		reading.Namespaces = map[string]map[string]string{}
		err := a.api.Namespaces.Each(ctx, func(n *metav1.PartialObjectMetadata) { reading.Namespaces[n.Name] = n.Labels })
		if err != nil {
			return err
		}
	}
	return a.listOptionalKinds(ctx)
}

// listOptionalKinds is for Multus or whereabouts having been installed since their watches were last tried.
func (a *Allocator) listOptionalKinds(ctx context.Context) error {
	a.mu.Lock()
	watches := a.optional
	a.mu.Unlock()
	if !watches.definitions.isRunning {
		all, err := a.api.Definitions.List(ctx)
		if resource.UnlessNotFound(err) != nil {
			return err
		}
		a.update(func() {
			if !a.definitions.isRunning {
				a.view.ReplaceDefinitions(all)
				a.definitions.isDue = err == nil
			}
		})
	}
	if watches.pools.isRunning {
		return nil
	}
	all, err := a.api.Pools.List(ctx)
	a.update(func() {
		if !a.pools.isRunning {
			a.view.ReplacePools(all, err)
			a.pools.isDue = err == nil
		}
	})
	return resource.UnlessNotFound(err)
}
