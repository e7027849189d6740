package allocator

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file keeps the view up to date with the API server and the agents. A write's own result goes
// into the view before the watch brings it, so an event may be older than what the view has.

// kind says how the objects of one go into the view. Its functions are called with the lock held.
type kind[T resource.Object] struct {
	// replace takes a whole list.
	replace     func([]T)
	put, remove func(T)
}

func watch[T resource.Object](ctx context.Context, l *Lender, running *sync.WaitGroup, c resource.Collection[T], k kind[T]) {
	l.update(func() { l.broken[c.Name] = true })
	running.Go(func() {
		c.Follow(ctx, resource.Follower[T]{
			Listed: func(all []T) {
				l.update(func() {
					k.replace(all)
					delete(l.broken, c.Name)
					if len(l.broken) == 0 {
						l.view.ListedAt = time.Now()
					}
				})
			},
			Changed: func(object T) { l.update(func() { k.put(object) }) },
			Gone:    func(object T) { l.update(func() { k.remove(object) }) },
			Broken: func(err error) {
				log.FromContext(ctx).Error(err, "no lease is made until the objects are listed again, and the agents heard")
				l.update(func() { l.broken[c.Name], l.view.ListedAt = true, time.Time{} })
			},
		})
	})
}

// refilling returns the replace of a kind whose objects simply come and go.
func refilling[T resource.Object](empty func(), put func(T)) func([]T) {
	return func(all []T) {
		empty()
		for _, object := range all {
			put(object)
		}
	}
}

func (l *Lender) follow(ctx context.Context, running *sync.WaitGroup) {
	v := l.view
	l.followPools = sync.OnceFunc(func() { running.Go(func() { l.watchPools(ctx) }) })
	// No list may count as the last before all the watches have begun.
	l.update(func() { l.broken[l.api.Leases.Name] = true })
	watch(ctx, l, running, l.api.Ranges, kind[*lending.IPAMRange]{
		refilling(func() { clear(v.Ranges) }, l.putRange), l.putRange,
		func(r *lending.IPAMRange) { delete(v.Ranges, ident.RangeName(r.Name)) },
	})
	watch(ctx, l, running, l.api.Requests, kind[*lending.IPAMRequest]{
		refilling(func() { clear(v.Requests) }, l.putRequest), l.putRequest,
		func(r *lending.IPAMRequest) { delete(v.Requests, r.Name) },
	})
	forgetAll := func() {
		for _, key := range slices.Collect(maps.Keys(v.Sticky())) {
			v.RemoveSticky(key)
		}
	}
	watch(ctx, l, running, l.api.Sticky, kind[*lending.IPAMStickyAddress]{refilling(forgetAll, l.putSticky), l.putSticky, l.removeSticky})
	watch(ctx, l, running, l.api.Leases, kind[*lending.IPAMLease]{l.replaceLeases, l.putLease, l.leaseIsGone})
}

func (l *Lender) putRange(r *lending.IPAMRange) {
	name := ident.RangeName(r.Name)
	if old := l.view.Ranges[name]; old == nil || !resource.IsOlder(r, old.Object) {
		l.view.Ranges[name] = lending.NewRange(r)
	}
	if l.view.Ranges[name].Whereabouts != nil {
		l.followPools()
	}
}

func (l *Lender) putRequest(r *lending.IPAMRequest) {
	if old := l.view.Requests[r.Name]; old == nil || !resource.IsOlder(r, old) {
		l.view.Requests[r.Name] = r
	}
}

func (l *Lender) putSticky(s *lending.IPAMStickyAddress) {
	if old := l.view.Sticky()[lending.Key(s.Spec.Address)]; old == nil || !resource.IsOlder(s, old) {
		l.view.PutSticky(s)
	}
}

func (l *Lender) removeSticky(s *lending.IPAMStickyAddress) {
	if old := l.view.Sticky()[lending.Key(s.Spec.Address)]; old != nil && old.UID == s.UID {
		l.view.RemoveSticky(lending.Key(s.Spec.Address))
	}
}

func (l *Lender) putLease(object *lending.IPAMLease) {
	old := l.view.Leases()[object.Key()]
	if l.endings[object.UID].at.IsZero() && (old == nil || !resource.IsOlder(object, old)) {
		l.view.PutLease(object)
	}
}

func (l *Lender) leaseIsGone(object *lending.IPAMLease) {
	old := l.view.Leases()[object.Key()]
	if old == nil || old.UID != object.UID {
		return
	}
	if _, isOurDoing := l.endings[object.UID]; isOurDoing {
		l.end(old)
		return
	}
	l.view.LoseLease(object.Key())
	delete(l.reports, old.Spec.Node)
}

func (l *Lender) replaceLeases(all []*lending.IPAMLease) {
	listed := make(map[types.UID]bool, len(all))
	for _, object := range all {
		listed[object.UID] = true
	}
	for _, old := range slices.Collect(maps.Values(l.view.Leases())) {
		if !listed[old.UID] && old.UID != "" {
			l.leaseIsGone(old)
		}
	}
	for _, object := range all {
		delete(l.endings, object.UID) // a restore has brought it back
		l.view.PutLease(object)
	}
}

// watchPools stops no other range when it breaks. A stale pool is safe, since each write to one tests its entry.
func (l *Lender) watchPools(ctx context.Context) {
	v := l.view
	replace := refilling(func() { clear(v.Pools) }, l.putPool)
	l.api.Pools.Follow(ctx, resource.Follower[*lending.IPPool]{
		Listed:  func(all []*lending.IPPool) { l.update(func() { replace(all); v.PoolsErr = nil }) },
		Changed: func(p *lending.IPPool) { l.update(func() { l.putPool(p) }) },
		Gone:    func(p *lending.IPPool) { l.update(func() { delete(v.Pools, p.Namespace+"/"+p.Name) }) },
		Broken: func(err error) {
			l.update(func() {
				v.PoolsErr = err
				if apierrors.IsNotFound(err) {
					v.PoolsErr = lending.ErrNoWhereabouts
					clear(v.Pools)
				}
			})
		},
	})
}

func (l *Lender) putPool(object *lending.IPPool) {
	if old := l.view.Pools[object.Namespace+"/"+object.Name]; old == nil || resource.IsOlder(old.Object, object) {
		pool := lending.NewPool(object)
		l.view.Pools[pool.Key()] = pool
	}
}

// ending is a lease that this allocator is deleting. at is when that was done, or zero before.
type ending struct {
	lease *lending.IPAMLease
	at    time.Time
}

// endings outlast every event and every poll that was on its way at the time.
type endings map[types.UID]ending

func (e endings) prune(now time.Time) {
	const keptFor = 30 * time.Second
	maps.DeleteFunc(e, func(_ types.UID, old ending) bool { return !old.at.IsZero() && now.Sub(old.at) > keptFor })
}

// end notes that a lease which was returned or fenced has been deleted.
func (l *Lender) end(object *lending.IPAMLease) {
	if old := l.view.Leases()[object.Key()]; old != nil && old.UID == object.UID {
		l.view.RemoveLease(object.Key())
	}
	l.view.Void(object)
	l.endings[object.UID] = ending{object, time.Now()}
	delete(l.reports, object.Spec.Node)
}

// SeeNodes takes the cluster's Nodes, before each round of polls.
func (l *Lender) SeeNodes(nodes map[string]lending.NodeFacts) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name := range l.view.Nodes {
		if _, exists := nodes[name]; !exists { // nobody polls its agent any more
			l.view.HearNoNews(name, false, time.Now())
			l.view.ForgetNode(name)
			delete(l.reports, name)
		}
	}
	l.isDirty = l.isDirty || !maps.Equal(nodes, l.view.Nodes)
	l.view.Nodes, l.view.NodesAt = nodes, time.Now()
	l.poke()
}

// Hear takes the answer to a poll that began at a time. report is nil if there was none, and is
// the same pointer as before if nothing has changed.
func (l *Lender) Hear(node string, report *lease.Report, askedAt time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	isNews, wasWaiting := report != l.reports[node], l.view.WaitsFor(node, time.Now())
	l.reports[node] = report
	if report == nil || !isNews {
		l.view.HearNoNews(node, report != nil, askedAt)
	} else {
		l.view.Hear(node, *report, askedAt)
		for _, e := range l.endings {
			if e.lease.Spec.Node == node && askedAt.Before(e.at) { // the agent spoke before the lease had ended
				l.view.Void(e.lease)
				delete(l.reports, node)
			}
		}
	}
	if _, exists := l.view.Nodes[node]; !exists { // its Node went during the poll, and no later poll will find it silent
		l.view.HearNoNews(node, false, askedAt)
	}
	if isNews || wasWaiting {
		l.isDirty = true
		l.poke()
	}
}
