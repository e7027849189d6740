package assigner

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
)

const (
	// workers is enough to reach the client's rate limit.
	workers     = 16
	firstWait   = 100 * time.Millisecond
	longestWait = 30 * time.Second
)

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

func requestFor(name string) reconcile.Request {
	return reconcile.Request{NamespacedName: client.ObjectKey{Name: name}}
}

// count records every Node's CIDRs. An earlier leader's last patches may still be on
// their way, with blocks that look free here, so Nodes without CIDRs are fenced.
func (a *Assigner) count(ctx context.Context) error {
	all, err := a.cluster.List(ctx)
	if err != nil {
		return err
	}
	slices.SortStableFunc(all, func(x, y nodes.Node) int { return x.Created.Compare(y.Created) })
	for _, node := range all {
		ctx := log.IntoContext(ctx, log.FromContext(ctx, "node", node.Name))
		if len(node.CIDRs) == 0 && a.term.Inherited() {
			node, err = a.cluster.Fence(ctx, node)
			if errors.Is(err, nodes.ErrRefused) {
				log.FromContext(ctx).Error(err, "going on without a fence")
			} else if err != nil {
				return err
			}
		}
		if len(node.CIDRs) > 0 {
			a.record(ctx, node)
		}
	}
	return nil
}

// Run counts the Nodes, and then follows them until ctx ends. Only a leader calls it.
func (a *Assigner) Run(ctx context.Context, watched cache.Cache) error {
	// The watch lists every Node too, and may do so during the count.
	if _, err := watched.GetInformer(ctx, &corev1.Node{}, cache.BlockUntilSynced(false)); err != nil {
		log.FromContext(ctx).Error(err, "the watch starts after the count")
	}
	for wait := firstWait; ; wait = min(2*wait, longestWait) {
		err := a.count(ctx)
		if err == nil {
			break
		}
		log.FromContext(ctx).Error(err, "cannot count the existing Nodes; nothing is assigned until then")
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(wait):
		}
	}
	c, err := controller.NewUnmanaged("node", controller.Options{
		Reconciler: a,
		LogConstructor: func(request *reconcile.Request) logr.Logger {
			if request == nil {
				return log.FromContext(ctx)
			}
			return log.FromContext(ctx, "node", request.Name)
		},
		MaxConcurrentReconciles: workers,
		UsePriorityQueue:        new(true),
		RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](
			firstWait, longestWait),
	})
	if err != nil {
		return err
	}
	// A Node that went between the count and the watch brings no event.
	counted := source.Func(func(_ context.Context, q queue) error {
		a.enqueue = func(name string) { q.Add(requestFor(name)) }
		for name := range a.holdings {
			a.enqueue(name)
		}
		return nil
	})
	if err := errors.Join(c.Watch(counted), c.Watch(source.Kind(watched, &corev1.Node{}, enqueuer()))); err != nil {
		return err
	}
	return c.Start(ctx)
}

// enqueuer puts Nodes that have CIDRs first, so that a block set by hand is counted
// before a backlog can take it. It ignores heartbeats, which would defeat the backoff.
func enqueuer() handler.TypedEventHandler[*corev1.Node, reconcile.Request] {
	add := func(q queue, n *corev1.Node) {
		priority := min(len(n.Spec.PodCIDRs), 1)
		queue := q.(priorityqueue.PriorityQueue[reconcile.Request])
		queue.AddWithOpts(priorityqueue.AddOpts{Priority: &priority}, requestFor(n.Name))
	}
	return handler.TypedFuncs[*corev1.Node, reconcile.Request]{
		CreateFunc: func(_ context.Context, e event.TypedCreateEvent[*corev1.Node], q queue) { add(q, e.Object) },
		DeleteFunc: func(_ context.Context, e event.TypedDeleteEvent[*corev1.Node], q queue) { add(q, e.Object) },
		UpdateFunc: func(_ context.Context, e event.TypedUpdateEvent[*corev1.Node], q queue) {
			was, is := nodes.Of(e.ObjectOld), nodes.Of(e.ObjectNew)
			was.ResourceVersion = is.ResourceVersion
			if !reflect.DeepEqual(was, is) {
				add(q, e.ObjectNew)
			}
		},
	}
}
