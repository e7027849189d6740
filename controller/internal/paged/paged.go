// Package paged lists the objects of a large cluster in little memory.
package paged

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// pageSize keeps a list of real Nodes, with their images, to a few MiB at a time.
const pageSize = 500

// List reads every object as it is now, holding one page of whole ones at a time. slim cuts each down.
func List[L runtime.Object](
	ctx context.Context, list func(context.Context, metav1.ListOptions) (L, error), slim func(runtime.Object),
) (L, error) {
	var all []runtime.Object
	for options := (metav1.ListOptions{Limit: pageSize, TimeoutSeconds: new(int64(30))}); ; {
		page, err := list(ctx, options)
		if err != nil {
			return page, err
		}
		items, err := meta.ExtractList(page)
		for _, item := range items {
			slim(item)
		}
		head, headErr := meta.ListAccessor(page)
		if err := errors.Join(err, headErr); err != nil {
			return page, err
		}
		if all, options.Continue = append(all, items...), head.GetContinue(); options.Continue == "" {
			return page, meta.SetList(page, all)
		}
	}
}
