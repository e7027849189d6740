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

// Follower is told what becomes of a collection, one call at a time.
type Follower[T Object] struct {
	// Listed has all the objects. It comes first, and again after each Broken.
	Listed        func([]T)
	Changed, Gone func(T)
	// Broken means that the objects may be out of date until the next Listed.
	Broken func(error)
}

// Follow returns when ctx ends.
func (c Collection[T]) Follow(ctx context.Context, f Follower[T]) {
	const firstPause, longestPause = 100 * time.Millisecond, 4 * time.Second
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		began := time.Now()
		all, version, err := c.list(ctx)
		if err == nil {
			f.Listed(all)
			err = c.watch(ctx, version, f)
		}
		if ctx.Err() != nil {
			return
		}
		f.Broken(err)
		if time.Since(began) > time.Minute {
			pause = firstPause
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause + rand.N(pause)): // a thousand nodes must not all list at once
		}
	}
}

// watch always ends with an error.
func (c Collection[T]) watch(ctx context.Context, version string, f Follower[T]) error {
	const day = 24 * 60 * 60
	stream, err := c.selected(map[string]string{
		"watch": "true", "resourceVersion": version, "allowWatchBookmarks": "true", "timeoutSeconds": fmt.Sprint(day + rand.N(day)),
	}).Stream(ctx)
	if err != nil {
		return fmt.Errorf("watch the %ss: %w", c.Name, err)
	}
	defer stream.Close()
	for events := json.NewDecoder(stream); err == nil; {
		var e event
		if err = events.Decode(&e); err == nil {
			err = f.tell(e)
		}
	}
	return fmt.Errorf("watch the %ss: %w", c.Name, err)
}

type event struct {
	Type   watch.EventType
	Object json.RawMessage
}

func (f Follower[T]) tell(e event) error {
	if e.Type == watch.Error {
		var status metav1.Status
		_ = json.Unmarshal(e.Object, &status) // it is an error either way
		return &apierrors.StatusError{ErrStatus: status}
	}
	var object T
	if err := json.Unmarshal(e.Object, &object); err != nil || e.Type == watch.Bookmark {
		return err
	}
	if e.Type == watch.Deleted {
		f.Gone(object)
	} else {
		f.Changed(object)
	}
	return nil
}

// IsOlder reports whether a is an earlier version than b, of an object of the same kind.
func IsOlder(a, b Object) bool {
	order, err := resourceversion.CompareResourceVersion(a.Metadata().ResourceVersion, b.Metadata().ResourceVersion)
	return err == nil && order < 0
}
