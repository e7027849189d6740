package boot

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
)

// pageSize keeps a list of real Nodes, with their images, to a few MiB at a time.
const pageSize = 500

// SlimCache is for a cache in which slim has cut each object down. Where the API server cannot stream a
// list, the stock informer fetches it in one piece, which for 5,000 Nodes takes over 100 MiB.
func SlimCache(slim func(runtime.Object)) cache.Options {
	return cache.Options{
		DefaultTransform: func(object any) (any, error) { // client-go's type
			if o, ok := object.(runtime.Object); ok {
				slim(o)
			}
			return object, nil
		},
		NewInformer: func(
			stock toolscache.ListerWatcher, kind runtime.Object, resync time.Duration, indexers toolscache.Indexers,
		) toolscache.SharedIndexInformer {
			source := toolscache.ToListerWatcherWithContext(stock)
			return toolscache.NewSharedIndexInformer(&toolscache.ListWatch{
				// The informer's pager asks for the next page for as long as one names it.
				ListWithContextFunc: func(ctx context.Context, asked metav1.ListOptions) (runtime.Object, error) {
					page, err := source.ListWithContext(ctx, metav1.ListOptions{Limit: pageSize, Continue: asked.Continue})
					if err != nil {
						return nil, err
					}
					return page, meta.EachListItem(page, func(o runtime.Object) error { slim(o); return nil })
				},
				WatchFuncWithContext: source.WatchWithContext,
			}, kind, resync, indexers)
		},
	}
}
