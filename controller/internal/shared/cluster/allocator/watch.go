package allocator

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// This file feeds the view from the API server.

// follow starts the watches.
func (a *Allocator) follow(ctx context.Context) {
	v := a.view
	a.mu.Lock() // no list may count as the last before all the watches have begun
	defer a.mu.Unlock()
	needed(ctx, a, a.api.Ranges, v.ReplaceRanges, always(v.PutRange), always(v.RemoveRange))
	needed(ctx, a, a.api.Requests, v.ReplaceRequests, always(v.PutRequest), always(v.RemoveRequest))
	needed(ctx, a, a.api.Leases, v.ReplaceLeases, always(v.PutLease), always(func(l *v1alpha1.IPAMLease) { v.RemoveLease(l) }))
	needed(ctx, a, a.api.Sticky, v.ReplaceSticky, always(v.PutSticky), always(v.RemoveSticky))
	needed(ctx, a, a.api.Fences, v.ReplaceFences, always(v.PutFence), always(v.RemoveFence))
	needed(ctx, a, a.api.RollCalls, v.ReplaceCalls, always(v.PutCall), always(v.RemoveCall))
	needed(ctx, a, a.api.Nodes, a.replaceNodes,
		func(n *foreign.Node) bool { return v.PutNode(n.Name, n.Facts()) },
		func(n *foreign.Node) bool { return v.PutNode(n.Name, foreign.NodeFacts{}) })
	a.running.Go(func() { a.followAgents(ctx) })
	a.running.Go(func() { a.followPools(ctx) })
	a.running.Go(func() { a.followDefinitions(ctx) })
}

// always is for a kind of which every event is news.
func always[T resource.Object](change func(T)) func(T) bool {
	return func(object T) bool { change(object); return true }
}

// needed follows a kind that no lease is made without. It is called with a.mu held, and so are the functions that it is given.
func needed[T resource.Object](ctx context.Context, a *Allocator, c resource.Collection[T], replace func([]T), put, remove func(T) bool) {
	a.broken[c.Name] = true
	lastErr := ""
	watcher := resource.Watcher[T]{
		Listed: func(all []T) {
			lastErr = ""
			a.update(func() {
				replace(all)
				if delete(a.broken, c.Name); len(a.broken) == 0 {
					log.FromContext(ctx).Info("listed the objects of shared ranges")
					a.view.Listed()
				}
			})
		},
		Changed: func(object T) { a.updateIf(func() bool { return put(object) }) },
		Gone:    func(object T) { a.updateIf(func() bool { return remove(object) }) },
		Broken: func(err error) {
			if err.Error() != lastErr {
				log.FromContext(ctx).Error(err, "no lease is made until the objects are listed again")
			}
			lastErr = err.Error()
			a.update(func() { a.broken[c.Name] = true; a.view.Broken() })
		},
		IsInAHurry: func() bool { return true }, // every pod that must ask waits for this
	}
	a.running.Go(func() { c.Follow(ctx, watcher) })
}

// showBrokenWatches keeps the ranges from being shown as Ready while one kind cannot be listed, as when its definition has gone.
func (a *Allocator) showBrokenWatches(ctx context.Context, now time.Time) {
	// That is longer than a list of 50,000 leases takes.
	const patience = 20 * time.Second
	// If the ranges cannot be watched either, no status could be written.
	if len(a.broken) == 0 || a.broken[a.api.Ranges.Name] {
		a.brokenSince = time.Time{}
		return
	}
	a.brokenSince = cmp.Or(a.brokenSince, now)
	if now.Sub(a.brokenSince) < patience {
		return
	}
	message := "no lease is made and the counts are stale, since the monitor has yet to list each " + slices.Min(slices.Collect(maps.Keys(a.broken))) + "; see its log"
	a.start(ctx, a.view.ShowNotReady(v1alpha1.Listing, message, now))
}

func (a *Allocator) replaceNodes(all []*foreign.Node) {
	facts := make(map[string]foreign.NodeFacts, len(all))
	for _, n := range all {
		facts[n.Name] = n.Facts()
	}
	a.view.ReplaceNodes(facts)
	a.nodeCount = len(all)
}

// followAgents tells the view which nodes should have a leaser. With no DaemonSet to go by, every node should.
func (a *Allocator) followAgents(ctx context.Context) {
	kind := resource.Kind{APIVersion: "apps/v1", Name: "DaemonSet", Plural: "daemonsets"}
	agents := resource.Collection[*appsv1.DaemonSet]{Kind: kind, Client: a.Client}.In(a.Namespace).Labelled(installed.AgentLabel)
	placements := map[string]nodeaffinity.RequiredNodeAffinity{}
	put := func(set *appsv1.DaemonSet) {
		placements[set.Name] = nodeaffinity.GetRequiredNodeAffinity(&corev1.Pod{Spec: set.Spec.Template.Spec})
	}
	tell := func() {
		all := slices.Collect(maps.Values(placements))
		a.update(func() {
			a.view.WantsLeaser = func(name string, facts foreign.NodeFacts) bool {
				node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: facts.Labels}}
				return len(all) == 0 || slices.ContainsFunc(all, func(p nodeaffinity.RequiredNodeAffinity) bool {
					matches, err := p.Match(node)
					return matches || err != nil
				})
			}
		})
	}
	agents.Follow(ctx, resource.Watcher[*appsv1.DaemonSet]{
		Listed: func(all []*appsv1.DaemonSet) {
			clear(placements)
			for _, set := range all {
				put(set)
			}
			tell()
		},
		Changed: func(set *appsv1.DaemonSet) { put(set); tell() },
		Gone:    func(set *appsv1.DaemonSet) { delete(placements, set.Name); tell() },
		Broken:  func(error) {},
	})
}

// optional is the state of what a cluster may not have installed, and of the reading of Pods.
type optional struct {
	pools, definitions optionalWatch
	followsVMs         bool
	isReading          bool
}

// optionalWatch is seldom tried while its kind is not installed. isDue is set once a reading has found that it is.
type optionalWatch struct{ isRunning, isDue bool }

func (a *Allocator) hurries(w *optionalWatch) func() bool {
	return func() bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		return w.isDue
	}
}

// followPools stops only the ranges that name them when it breaks.
func (a *Allocator) followPools(ctx context.Context) {
	v := a.view
	a.api.Pools.Follow(ctx, resource.Watcher[*foreign.IPPool]{
		Listed: func(all []*foreign.IPPool) {
			a.update(func() { v.ReplacePools(all, nil); a.pools = optionalWatch{true, true} })
		},
		Changed: func(p *foreign.IPPool) { a.update(func() { v.PutPool(p) }) },
		Gone:    func(p *foreign.IPPool) { a.update(func() { v.RemovePool(p) }) },
		Broken: func(err error) {
			a.updateIf(func() bool {
				v.ReplacePools(nil, err)
				wasInstalled := a.pools.isDue
				a.pools = optionalWatch{isDue: wasInstalled && !apierrors.IsNotFound(err)}
				return wasInstalled
			})
		},
		IsInAHurry: a.hurries(&a.pools),
	})
}

func (a *Allocator) followDefinitions(ctx context.Context) {
	v := a.view
	a.api.Definitions.Follow(ctx, resource.Watcher[*foreign.Definition]{
		Listed: func(all []*foreign.Definition) {
			a.update(func() { v.ReplaceDefinitions(all); a.definitions = optionalWatch{isRunning: true} })
		},
		Changed:    func(d *foreign.Definition) { a.update(func() { v.PutDefinition(d) }) },
		Gone:       func(d *foreign.Definition) { a.update(func() { v.RemoveDefinition(d) }) },
		Broken:     func(error) { a.updateIf(func() bool { a.definitions = optionalWatch{}; return false }) },
		IsInAHurry: a.hurries(&a.definitions),
	})
}

// followVMs begins once an address has a virtual machine as its owner, so a cluster with none pays nothing. It is called with a.mu held.
func (a *Allocator) followVMs(ctx context.Context) {
	if a.followsVMs || !a.view.HasVMs() {
		return
	}
	a.followsVMs = true
	type vm = *metav1.PartialObjectMetadata
	nameOf := func(m vm) string { return m.Namespace + "/" + m.Name }
	watcher := resource.Watcher[vm]{
		Listed: func(all []vm) {
			names := make([]string, len(all))
			for i, m := range all {
				names[i] = nameOf(m)
			}
			a.update(func() { a.view.ReplaceVMs(names) })
		},
		Changed: func(m vm) { a.updateIf(func() bool { return a.view.PutVM(nameOf(m), true) }) },
		Gone:    func(m vm) { a.updateIf(func() bool { return a.view.PutVM(nameOf(m), false) }) },
		Broken: func(err error) {
			if apierrors.IsNotFound(err) { // KubeVirt has been removed, with its VMs
				a.update(func() { a.view.ReplaceVMs(nil) })
			}
		},
	}
	a.running.Go(func() { a.api.VMs.Follow(ctx, watcher) })
}
