package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// Fencing is what `kubectl ipam fence` frees. The fields are documented output.
type Fencing struct {
	Node   string   `json:"node"`
	Boots  []string `json:"boots"`
	DryRun bool     `json:"dryRun"`
	Leases []Lease  `json:"leases"`
	// IsReplaced is whether another boot has the node's name now. That one is left alone.
	IsReplaced bool `json:"replaced"`
}

// leasesByBoot returns those that a node holds, also as a migration's target.
func (a Admin) leasesByBoot(ctx context.Context, node string) (map[string][]Lease, error) {
	own, ownErr := a.api.Leases.Where("spec.node=" + node).List(ctx)
	migrating, migratingErr := a.api.Leases.Where("spec.node!=" + node).Labelled(v1alpha1.MigratingLabel).List(ctx)
	byBoot := map[string][]Lease{}
	for _, l := range slices.Concat(own, migrating) {
		for _, h := range l.Holders() {
			if h.Node == node {
				byBoot[h.Boot] = append(byBoot[h.Boot], rowOf(l, h))
			}
		}
	}
	return byBoot, cmp.Or(ownErr, migratingErr)
}

// PlanFence changes nothing. boot is the one that the admin has named, or nil. Without it, a node that has been
// replaced has only its earlier boots fenced, and no boot ever is that a Ready Node names.
func (a Admin) PlanFence(ctx context.Context, node string, boot *string) (Fencing, error) {
	f := Fencing{Node: node, Leases: []Lease{}}
	if len(validation.IsDNS1123Subdomain(node)) > 0 {
		return f, fmt.Errorf("%q is no name of a node", node)
	}
	byBoot, err := a.leasesByBoot(ctx, node)
	switch {
	case apierrors.IsNotFound(err):
		return f, errors.New("the cluster has no shared ranges, so there is nothing to fence")
	case err != nil:
		return f, err
	case len(byBoot) == 0:
		return f, fmt.Errorf("no lease names a node %q; run: kubectl get ipamleases", node)
	}
	facts, latest, err := a.latestBoot(ctx, node)
	if err != nil {
		return f, err
	}
	f.Boots = slices.Sorted(maps.Keys(byBoot))
	earlier := slices.DeleteFunc(slices.Clone(f.Boots), func(id string) bool { return id == latest })
	switch {
	case boot != nil && byBoot[*boot] == nil:
		return f, fmt.Errorf("no lease of node %s is of the boot %q; they are of %q", node, *boot, f.Boots)
	case boot != nil:
		f.Boots = []string{*boot}
	case len(earlier) > 0:
		f.Boots = earlier
	}
	if slices.ContainsFunc(f.Boots, facts.Runs) {
		return f, fmt.Errorf("node %s is Ready, and has answered as the boot that has these leases, so its pods may be running; "+
			"drain it, or power it off and wait until it is NotReady", node)
	}
	f.IsReplaced = latest != "" && !slices.Contains(f.Boots, latest)
	for _, id := range f.Boots {
		f.Leases = append(f.Leases, byBoot[id]...)
	}
	return f, nil
}

// latestBoot goes by a Ready Node, or else by the node's leaser, or else by whatever Node there is.
func (a Admin) latestBoot(ctx context.Context, name string) (facts foreign.NodeFacts, boot string, _ error) {
	nodes, err := a.api.Nodes.Where("metadata.name=" + name).List(ctx)
	if err != nil {
		return facts, "", err
	}
	if len(nodes) > 0 {
		facts = nodes[0].Facts()
	}
	request, err := a.api.Requests.Get(ctx, name)
	if err == nil && !facts.IsReady {
		return facts, request.Spec.Boot, nil
	}
	return facts, facts.Boot, resource.UnlessNotFound(err)
}

// Fence stores the fences, and waits until the monitor has called the node. It reports whether the leases have been freed by then.
func (a Admin) Fence(ctx context.Context, f Fencing) (isDone bool, _ error) {
	const patience = 30 * time.Second
	var names []string
	for _, id := range f.Boots {
		fence := v1alpha1.NewFence(v1alpha1.Boot{Node: f.Node, ID: id}, v1alpha1.ByAdmin)
		if _, err := a.api.Fences.Create(ctx, fence); err != nil && !apierrors.IsAlreadyExists(err) {
			return false, fmt.Errorf("store the fence: %w", err)
		}
		names = append(names, fence.Name)
	}
	if !installed.PulseOf(ctx, a.fleet.API, a.fleet.Namespace).IsRunning {
		return false, nil
	}
	for start := time.Now(); time.Since(start) < patience; time.Sleep(time.Second) {
		for _, name := range names {
			if _, err := a.api.Fences.Get(ctx, name); apierrors.IsNotFound(err) {
				return false, fmt.Errorf("node %s has answered, so its pods may be running, and the monitor has withdrawn the fence", f.Node)
			}
		}
		byBoot, err := a.leasesByBoot(ctx, f.Node)
		if err == nil && !slices.ContainsFunc(f.Boots, func(id string) bool { return byBoot[id] != nil }) {
			return true, nil
		}
	}
	return false, nil
}
