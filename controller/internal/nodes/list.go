package nodes

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
)

// pageSize keeps a list of real Nodes, with their images, to a few MiB at a time.
const pageSize = 500

// slim drops what is most of a Node's size.
func slim(n *corev1.Node) {
	n.Status, n.ManagedFields, n.Labels, n.Annotations, n.Spec.Taints = corev1.NodeStatus{}, nil, nil, nil, nil
}

// listSlim reads every Node as it is now, holding one page of whole Nodes at a time.
func listSlim(ctx context.Context, client typedv1.CoreV1Interface) (*corev1.NodeList, error) {
	var all corev1.NodeList
	for options := (metav1.ListOptions{Limit: pageSize, TimeoutSeconds: new(int64(timeout.Seconds()))}); ; {
		page, err := client.Nodes().List(ctx, options)
		if err != nil {
			return nil, err
		}
		for i := range page.Items {
			slim(&page.Items[i])
		}
		all.Items, all.ResourceVersion = append(all.Items, page.Items...), page.ResourceVersion
		if options.Continue = page.Continue; page.Continue == "" {
			return &all, nil
		}
	}
}

// List reads every Node as it is now.
func (a API) List(ctx context.Context) ([]Node, error) {
	list, err := listSlim(ctx, a.Client)
	if err != nil {
		return nil, err
	}
	all := make([]Node, len(list.Items))
	for i := range list.Items {
		all[i], _ = from(&list.Items[i], nil)
	}
	return all, nil
}

// CacheOptions is for a cache of Nodes alone. Where the API server cannot stream a
// list, the stock informer fetches it in one piece, which for 5,000 Nodes takes over 100 MiB.
func CacheOptions(client typedv1.CoreV1Interface) cache.Options {
	return cache.Options{
		DefaultTransform: func(object any) (any, error) { // client-go's type
			if n, ok := object.(*corev1.Node); ok {
				slim(n)
			}
			return object, nil
		},
		NewInformer: func(stock toolscache.ListerWatcher, kind runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
			return toolscache.NewSharedIndexInformer(&toolscache.ListWatch{
				ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
					return listSlim(ctx, client)
				},
				WatchFuncWithContext: toolscache.ToListerWatcherWithContext(stock).WatchWithContext,
			}, kind, resync, indexers)
		},
	}
}
