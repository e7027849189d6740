package resource_test

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/apitest"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
)

type thing = *metav1.PartialObjectMetadata

func newThings(t *testing.T, meddle apitest.Meddler) (_ resource.Collection[thing], disconnect func()) {
	client, disconnect := apitest.New(t).Client(meddle)
	return resource.Collection[thing]{Kind: resource.Kind{APIVersion: "example.com/v1", Name: "Thing", Plural: "things"}, Client: client}, disconnect
}

func create(t *testing.T, things resource.Collection[thing], name string) thing {
	t.Helper()
	made, err := things.Create(t.Context(), &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name}})
	if err != nil {
		t.Fatal(err)
	}
	return made
}

func TestListIsReadInPages(t *testing.T) {
	var pages atomic.Int32
	things, _ := newThings(t, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method == http.MethodGet {
			pages.Add(1)
		}
		server.ServeHTTP(w, r)
	})
	for i := range 1001 {
		create(t, things, fmt.Sprint(i))
	}
	if all, err := things.List(t.Context()); len(all) != 1001 || pages.Load() != 2 || err != nil {
		t.Fatalf("got %d objects in %d pages (%v), want 1001 in 2", len(all), pages.Load(), err)
	}
}

// A watch that went on from its last version would hide a restore of etcd.
func TestBrokenWatchIsToldAndListedAgain(t *testing.T) {
	things, disconnect := newThings(t, nil)
	first, told := create(t, things, "first"), make(chan string, 10)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go things.Follow(ctx, resource.Watcher[thing]{
		Listed:  func(all []thing) { told <- fmt.Sprint("listed ", len(all)) },
		Changed: func(o thing) { told <- "changed " + o.Name },
		Gone:    func(o thing) { told <- "gone " + o.Name },
		Broken:  func(error) { told <- "broken" },
	})
	expect := func(want string) {
		t.Helper()
		if got := <-told; got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
	expect("listed 1")
	create(t, things, "second")
	expect("changed second")
	if err := things.Delete(ctx, first); err != nil {
		t.Fatal(err)
	}
	expect("gone first")
	disconnect()
	expect("broken")
	expect("listed 1")
}

func TestWritesSpareAnObjectThatHasTakenTheName(t *testing.T) {
	things, _ := newThings(t, nil)
	ctx, old := t.Context(), create(t, things, "a")
	if err := things.Delete(ctx, old); err != nil {
		t.Fatal(err)
	}
	create(t, things, "a")
	if _, err := things.Patch(ctx, old, resource.Set("/metadata/labels", map[string]string{"a": "b"})); !resource.IsFailedTest(err) {
		t.Errorf("got %v for a patch, want a failed test", err)
	}
	if _, err := things.Update(ctx, old); !resource.IsLostRace(err) {
		t.Errorf("got %v for an update, want a lost race", err)
	}
	if err := things.Delete(ctx, old); err != nil {
		t.Errorf("got %v for the deletion of what has gone, want nil", err)
	}
	if _, err := things.Get(ctx, "a"); err != nil {
		t.Errorf("the new object has gone: %v", err)
	}
}

func TestDeleteUnchangedSparesAChangedObject(t *testing.T) {
	things, _ := newThings(t, nil)
	read := create(t, things, "a")
	if _, err := things.Annotate(t.Context(), "a", "note", new("text")); err != nil {
		t.Fatal(err)
	}
	if err := things.DeleteUnchanged(t.Context(), read); !apierrors.IsConflict(err) {
		t.Fatalf("got %v, want a conflict", err)
	}
}
