package resource

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"
)

// An informer hides a broken watch, and goes on from its last version. After etcd has been restored that shows a
// cluster that no longer exists. Here every break is told, and is followed by a whole list.

// Watcher is told what becomes of a collection, one call at a time.
type Watcher[T Object] struct {
	// Listed has all the objects. It comes first, and again after each Broken.
	Listed        func([]T)
	Changed, Gone func(T)
	// Broken means that the objects may be out of date until the next Listed.
	Broken func(error)
	// IsInAHurry, if it is set, reports whether a pod waits. Then the pause before the next list is cut short.
	IsInAHurry func() bool
}

// Follow lists and watches until ctx ends.
func (c Collection[T]) Follow(ctx context.Context, w Watcher[T]) {
	const firstPause, longestPause, notServedPause = 100 * time.Millisecond, 3 * time.Second, 10 * time.Second
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		began := time.Now()
		all, version, err := c.list(ctx)
		if err == nil {
			w.Listed(all)
			err = c.watch(ctx, version, w)
		}
		if ctx.Err() != nil {
			return
		}
		w.Broken(err)
		if time.Since(began) > time.Minute {
			pause = firstPause
		}
		if apierrors.IsNotFound(err) {
			pause = notServedPause
		}
		w.pause(ctx, pause+rand.N(pause)) // a thousand nodes must not all list at once
	}
}

func (w Watcher[T]) pause(ctx context.Context, length time.Duration) {
	const slice = 300 * time.Millisecond
	for end := time.Now().Add(length); time.Now().Before(end); {
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(slice, time.Until(end))):
		}
		if w.IsInAHurry != nil && w.IsInAHurry() {
			return
		}
	}
}

// watch always ends with an error.
func (c Collection[T]) watch(ctx context.Context, version string, w Watcher[T]) error {
	const day int64 = 24 * 60 * 60
	options := metav1.ListOptions{
		FieldSelector: c.selection.FieldSelector, LabelSelector: c.selection.LabelSelector,
		Watch: true, ResourceVersion: version, TimeoutSeconds: new(day + rand.N(day)),
	}
	stream, err := c.selected(options, "PartialObjectMetadata").Stream(ctx)
	if err != nil {
		return fmt.Errorf("watch the %s objects: %w", c.Name, err)
	}
	defer stream.Close()
	for events := json.NewDecoder(stream); err == nil; {
		var e event
		if err = events.Decode(&e); err == nil {
			err = c.tell(w, e)
		}
	}
	return fmt.Errorf("watch the %s objects: %w", c.Name, err)
}

type event struct {
	Type   watch.EventType
	Object json.RawMessage
}

func (c Collection[T]) tell(w Watcher[T], e event) error {
	if e.Type == watch.Error {
		var status metav1.Status
		_ = json.Unmarshal(e.Object, &status) // it is an error either way
		return &apierrors.StatusError{ErrStatus: status}
	}
	var object T
	if err := json.Unmarshal(e.Object, &object); err != nil {
		return err
	}
	c.trim(object)
	if e.Type == watch.Deleted {
		w.Gone(object)
	} else {
		w.Changed(object)
	}
	return nil
}

// IsOlder reports whether a is an earlier version than b, of an object of the same kind.
func IsOlder(a, b metav1.Object) bool {
	order, err := resourceversion.CompareResourceVersion(a.GetResourceVersion(), b.GetResourceVersion())
	return err == nil && order < 0
}
