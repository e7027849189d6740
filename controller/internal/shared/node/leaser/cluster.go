package leaser

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// cluster is what a leaser sees of the API server. It watches the ranges and the roll calls, and only this node's Node, leases and request.
type cluster struct {
	node string
	api  objects.API
	// changed wakes the leaser, and due the writer of the request.
	changed, due chan struct{}

	// mu guards the rest.
	mu     sync.Mutex
	facts  foreign.NodeFacts
	ranges map[ident.RangeName]*ranges.Range
	calls  map[string]bool
	// leases name this node as their holder. migrating have targets, of which this node may be one.
	leases, migrating map[v1alpha1.Key]*v1alpha1.IPAMLease
	// namespaces has the labels of each. It is nil until they have been listed.
	namespaces map[string]map[string]string
	// version counts the changes to what the plugin must be told.
	version int
	// errs says why each watch that the leaser needs is not running. troubledSince is when the trouble began.
	errs          map[string]error
	troubledSince time.Time
	// The last two watches begin only when they are needed.
	followsNamespaces, followsMigrations bool
	// hasWaitingADD makes a broken watch try again sooner.
	hasWaitingADD bool
	writer
}

func newCluster(node string, api objects.API) *cluster {
	return &cluster{
		node: node, api: api, changed: make(chan struct{}, 1), due: make(chan struct{}, 1), version: 1, errs: map[string]error{},
		ranges: map[ident.RangeName]*ranges.Range{}, calls: map[string]bool{},
		leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{}, migrating: map[v1alpha1.Key]*v1alpha1.IPAMLease{},
	}
}

func wake(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default: // it is awake already
	}
}

// update changes what is known, and wakes the leaser.
func (c *cluster) update(change func()) {
	c.updateIf(func() bool { change(); return true })
}

// updateIf is update for a change that reports whether it matters.
func (c *cluster) updateIf(change func() bool) {
	c.mu.Lock()
	matters := change()
	c.mu.Unlock()
	if matters {
		wake(c.changed)
	}
}

// kind says how the objects of one are kept. Its functions are called with the lock held, and put reports whether the object matters.
type kind[T resource.Object] struct {
	resource.Collection[T]
	// isNeeded is whether the leaser is out of touch without this watch.
	isNeeded bool
	reset    func()
	put      func(T) bool
	remove   func(T)
}

// follow is called with the lock held, or before any other goroutine has begun.
func follow[T resource.Object](ctx context.Context, c *cluster, running *sync.WaitGroup, k kind[T]) {
	if k.isNeeded {
		c.errs[k.Name] = errors.New("the leaser has only just begun")
	}
	lastErr := ""
	watcher := resource.Watcher[T]{
		Listed: func(all []T) {
			lastErr = ""
			c.update(func() {
				k.reset()
				for _, object := range all {
					k.put(object)
				}
				if k.isNeeded {
					delete(c.errs, k.Name)
				}
			})
		},
		Changed: func(object T) { c.updateIf(func() bool { return k.put(object) }) },
		Gone:    func(object T) { c.update(func() { k.remove(object) }) },
		Broken: func(err error) {
			if err.Error() != lastErr {
				slog.Warn("out of touch with the API server", "error", err)
			}
			if lastErr = err.Error(); k.isNeeded {
				c.update(func() { c.errs[k.Name] = err })
			}
		},
		IsInAHurry: func() bool { c.mu.Lock(); defer c.mu.Unlock(); return c.hasWaitingADD },
	}
	running.Go(func() { k.Follow(ctx, watcher) })
}

func (c *cluster) start(ctx context.Context, running *sync.WaitGroup) {
	c.mu.Lock()
	defer c.mu.Unlock()
	own := "metadata.name=" + c.node
	follow(ctx, c, running, kind[*v1alpha1.IPAMRange]{
		c.api.Ranges, true, func() { clear(c.ranges); c.version++ }, c.putRange,
		func(r *v1alpha1.IPAMRange) { delete(c.ranges, ident.RangeName(r.Name)); c.version++ },
	})
	// Every node lists when the API server comes back. An old view is safe, since each lease is confirmed before use.
	follow(ctx, c, running, leasesIn(c.leases, c.api.Leases.Where("spec.node="+c.node).NotOlderThan("0"), true))
	follow(ctx, c, running, kind[*v1alpha1.IPAMRequest]{
		c.api.Requests.Where(own), true, func() { c.request = nil }, c.putRequest, func(*v1alpha1.IPAMRequest) { c.request = nil },
	})
	follow(ctx, c, running, kind[*v1alpha1.IPAMRollCall]{
		c.api.RollCalls, true, func() { clear(c.calls) }, c.putCall, func(call *v1alpha1.IPAMRollCall) { delete(c.calls, call.Name) },
	})
	forgetNode := func() { c.putFacts(foreign.NodeFacts{}) }
	follow(ctx, c, running, kind[*foreign.Node]{
		c.api.Nodes.Where(own), true, forgetNode, func(n *foreign.Node) bool { return c.putFacts(n.Facts()) }, func(*foreign.Node) { forgetNode() },
	})
	running.Go(func() { c.keepWriting(ctx) })
}

func leasesIn(kept map[v1alpha1.Key]*v1alpha1.IPAMLease, from resource.Collection[*v1alpha1.IPAMLease], isNeeded bool) kind[*v1alpha1.IPAMLease] {
	put := func(l *v1alpha1.IPAMLease) bool {
		old := kept[l.Key()]
		kept[l.Key()] = l
		// The rest of the status is for people.
		return old == nil || old.UID != l.UID || old.Status.Recall != l.Status.Recall || !reflect.DeepEqual(old.Spec, l.Spec)
	}
	return kind[*v1alpha1.IPAMLease]{from, isNeeded, func() { clear(kept) }, put, func(l *v1alpha1.IPAMLease) { delete(kept, l.Key()) }}
}

// putRange takes a change of the counts for no news.
func (c *cluster) putRange(object *v1alpha1.IPAMRange) bool {
	name := ident.RangeName(object.Name)
	old := c.ranges[name]
	c.ranges[name] = old.Updated(object)
	if !old.HasSpecOf(object) || old.IsGoing() != c.ranges[name].IsGoing() {
		c.version++
		return true
	}
	return object.Status.VMs > 0 && !c.followsMigrations
}

func (c *cluster) putCall(call *v1alpha1.IPAMRollCall) bool {
	isOurs := call.Spec.Node == "" || call.Spec.Node == c.node
	if isOurs {
		c.calls[call.Name] = true
	}
	return isOurs
}

func (c *cluster) putFacts(facts foreign.NodeFacts) bool {
	if reflect.DeepEqual(facts, c.facts) {
		return false
	}
	c.facts = facts
	c.version++
	return true
}

func (c *cluster) putNamespace(n *metav1.PartialObjectMetadata) bool {
	if old, isKnown := c.namespaces[n.Name]; c.namespaces == nil || (isKnown && maps.Equal(old, n.Labels)) {
		return false
	}
	c.namespaces[n.Name] = n.Labels
	c.version++
	return true
}

// noteDemand tells the watches whether an ADD waits, and begins those that have become needed.
func (c *cluster) noteDemand(ctx context.Context, running *sync.WaitGroup, n nodeplan.Node, hasNewcomers bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.hasWaitingADD = hasNewcomers || len(n.Waiters) > 0
	hasSelector, hasVMs := false, false
	for _, r := range n.Ranges {
		hasSelector, hasVMs = hasSelector || r.SelectsNamespaces, hasVMs || r.Object.Status.VMs > 0
	}
	for _, need := range n.Waiters {
		hasVMs = hasVMs || need.For.MayBeVM()
	}
	if hasSelector && !c.followsNamespaces {
		c.followsNamespaces = true
		follow(ctx, c, running, kind[*metav1.PartialObjectMetadata]{
			c.api.Namespaces.NotOlderThan("0"), false, func() { c.namespaces = map[string]map[string]string{}; c.version++ }, c.putNamespace,
			func(n *metav1.PartialObjectMetadata) { delete(c.namespaces, n.Name); c.version++ },
		})
	}
	if hasVMs && !c.followsMigrations {
		c.followsMigrations = true
		follow(ctx, c, running, leasesIn(c.migrating, c.api.Leases.Labelled(v1alpha1.MigratingLabel).NotOlderThan("0"), false))
	}
}

// snapshot returns the cluster's part of the node's facts, and the version of its ranges.
func (c *cluster) snapshot() (nodeplan.Node, int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := nodeplan.Node{
		Name: c.node, InTouch: len(c.errs) == 0, Facts: c.facts, Ranges: maps.Clone(c.ranges), Leases: maps.Clone(c.leases),
		RollCalls: slices.Sorted(maps.Keys(c.calls)),
	}
	for key, l := range c.migrating {
		isTarget := slices.ContainsFunc(l.Spec.Targets, func(h v1alpha1.Holder) bool { return h.Node == c.node })
		if own := n.Leases[key]; isTarget && (own == nil || resource.IsOlder(own, l)) {
			n.Leases[key] = l
		}
	}
	if c.request != nil {
		n.Written = *c.request
	}
	return n, c.version
}

// isShownBy reports whether the plugin has been told all there is, if it has been told of a version.
func (c *cluster) isShownBy(version int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.version == version
}

// namespacesOf returns those that a range admits, or nil if they are not known, or it admits all.
func (c *cluster) namespacesOf(r *ranges.Range) map[string]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.namespaces == nil || !r.SelectsNamespaces {
		return nil
	}
	admitted := map[string]bool{}
	for name, has := range c.namespaces {
		if r.Namespaces.Matches(labels.Set(has)) {
			admitted[name] = true
		}
	}
	return admitted
}

// labelsOf returns those of a namespace. isListed is false while the namespaces have yet to be listed.
func (c *cluster) labelsOf(namespace string) (has map[string]string, exists, isListed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	has, exists = c.namespaces[namespace]
	return has, exists, c.namespaces != nil
}

// trouble returns why the leaser is out of touch, or nil.
func (c *cluster) trouble() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(c.errs)) {
		return c.errs[name]
	}
	return c.writeErr
}

// lastingTrouble leaves out a restart of the API server.
func (c *cluster) lastingTrouble() string {
	const patience = 15 * time.Second
	err := c.trouble()
	if err == nil {
		c.troubledSince = time.Time{}
		return ""
	}
	if c.troubledSince = cmp.Or(c.troubledSince, time.Now()); time.Since(c.troubledSince) < patience {
		return ""
	}
	return err.Error()
}
