package resource

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
)

// page is part of a list, in the form that client-go's pager takes.
type page[T Object] struct {
	metav1.TypeMeta
	metav1.ListMeta `json:"metadata"`
	Items           []T `json:"items"`
}

// DeepCopyObject shares the items, which the pager never changes.
func (p *page[T]) DeepCopyObject() runtime.Object {
	return &page[T]{p.TypeMeta, *p.DeepCopy(), slices.Clone(p.Items)}
}

// List reads them all, a page at a time.
func (c Collection[T]) List(ctx context.Context) ([]T, error) {
	all, _, err := c.list(ctx)
	return all, err
}

// ListIfServed takes a resource that the cluster lacks for an empty one.
func (c Collection[T]) ListIfServed(ctx context.Context) ([]T, error) {
	all, err := c.List(ctx)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return all, err
}

func (c Collection[T]) list(ctx context.Context) (all []T, version string, _ error) {
	version, err := c.each(ctx, func(object T) { all = append(all, object) })
	return all, version, err
}

// Each visits them all, and keeps no more than a few pages in memory.
func (c Collection[T]) Each(ctx context.Context, visit func(T)) error {
	_, err := c.each(ctx, visit)
	return err
}

// each also returns the version of the list.
func (c Collection[T]) each(ctx context.Context, visit func(T)) (version string, _ error) {
	versions := make(chan string, 1) // the pager fetches from a goroutine of its own
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		body, err := fetch(ctx, c.selected(options, "PartialObjectMetadataList"))
		if err != nil {
			return nil, err
		}
		got := new(page[T])
		if err := json.Unmarshal(body, got); err != nil {
			return nil, err
		}
		if got.Continue == "" {
			versions <- got.ResourceVersion
		}
		return got, nil
	})
	pages.PageSize, pages.PageBufferSize = 1000, 1
	if c.selection.ResourceVersion != "" { // with a limit, the API server would not answer from its cache
		pages.PageSize = 0
	}
	err := pages.EachListItem(ctx, c.selection, func(item runtime.Object) error {
		object := item.(T)
		c.trim(object)
		visit(object)
		return nil
	})
	if err != nil {
		return "", fmt.Errorf("list the %s objects: %w", c.Name, err)
	}
	return <-versions, nil
}

// selected returns the request for a list or a watch. partialKind is what it asks for if it needs only metadata.
func (c Collection[T]) selected(options metav1.ListOptions, partialKind string) *rest.Request {
	r := c.request("GET").SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
	if c.IsMetadataOnly {
		r = r.SetHeader("Accept", runtime.ContentTypeJSON+";as="+partialKind+";g=meta.k8s.io;v=v1")
	}
	return r
}
