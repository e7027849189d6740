package resource

import (
	"context"
	"encoding/json"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// Change is one operation of a JSON patch.
type Change struct {
	Op    string          `json:"op"`
	Path  string          `json:"path"`
	Value json.RawMessage `json:"value,omitempty"`
}

// Set returns the change that gives path a value.
func Set[V any](path string, value V) Change { return change("add", path, value) }

// Require returns the change that fails the whole patch unless path has a value. nil stands for a path that is absent.
func Require[V any](path string, value V) Change { return change("test", path, value) }

// Remove returns the change that takes path away.
func Remove(path string) Change { return Change{Op: "remove", Path: path} }

func change[V any](op, path string, value V) Change {
	text, _ := json.Marshal(value) // callers pass only plain data
	return Change{op, path, text}
}

// IsFailedTest reports whether a patch was refused for what it required. Unlike an invalid object's, that error names no field.
func IsFailedTest(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && apierrors.IsInvalid(err) && (status.ErrStatus.Details == nil || len(status.ErrStatus.Details.Causes) == 0)
}

// IsLostRace reports whether a write has failed because another writer came first, which a watch is about to show.
func IsLostRace(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) || IsFailedTest(err)
}

// Patch changes this very object, and fails if another has taken its name.
func (c Collection[T]) Patch(ctx context.Context, object T, changes ...Change) (T, error) {
	return c.patch(ctx, c.request("PATCH", object.GetName()), object, changes)
}

// PatchStatus is [Collection.Patch] for a kind whose status is a subresource.
func (c Collection[T]) PatchStatus(ctx context.Context, object T, changes ...Change) (T, error) {
	return c.patch(ctx, c.request("PATCH", object.GetName(), "status"), object, changes)
}

func (c Collection[T]) patch(ctx context.Context, r *rest.Request, object T, changes []Change) (T, error) {
	body, _ := json.Marshal(append([]Change{Require("/metadata/uid", object.GetUID())}, changes...))
	return c.send(ctx, r.SetHeader("Content-Type", string(types.JSONPatchType)).Body(body))
}

// Annotate gives one annotation a value, or with nil removes it. It leaves the others as they are.
func (c Collection[T]) Annotate(ctx context.Context, name, key string, value *string) (T, error) {
	body, _ := json.Marshal(map[string]map[string]map[string]*string{"metadata": {"annotations": {key: value}}})
	return c.send(ctx, c.request("PATCH", name).SetHeader("Content-Type", string(types.MergePatchType)).Body(body))
}
