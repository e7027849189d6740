// Package resource reads and writes custom resources as plain structs. It decodes only the fields that those
// have, and links none of client-go's typed clients, which keeps 50,000 objects and the leaser's binary small.
package resource

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// Meta is the part of an object's metadata that we use.
type Meta struct {
	Name            string    `json:"name,omitempty"`
	Namespace       string    `json:"namespace,omitempty"`
	UID             types.UID `json:"uid,omitempty"`
	ResourceVersion string    `json:"resourceVersion,omitempty"`
	Generation      int64     `json:"generation,omitempty"`
	Created         time.Time `json:"creationTimestamp,omitzero"`
	Deleted         time.Time `json:"deletionTimestamp,omitzero"`
	Finalizers      []string  `json:"finalizers,omitempty"`
}

// Metadata makes a struct that embeds a Meta an [Object].
func (m *Meta) Metadata() *Meta { return m }

// Object is a pointer to a struct that has a [Meta].
type Object interface{ Metadata() *Meta }

// Kind says where a resource is served.
type Kind struct{ APIVersion, Name, Plural string }

// timeout is for one request, other than a watch.
const timeout = 30 * time.Second

// NewClient returns one with no rate limit of its own. Callers limit how many requests they make at once.
func NewClient(cluster *rest.Config) (rest.Interface, error) {
	cluster = rest.CopyConfig(cluster)
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	cluster.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	cluster.ContentType, cluster.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	cluster.QPS = -1
	return rest.UnversionedRESTClientFor(cluster)
}

// Collection is the objects of one kind.
type Collection[T Object] struct {
	Kind
	Client rest.Interface
	// Namespace is empty for a kind that has none, and to list all namespaces.
	Namespace string
	// Fields is a field selector for lists and watches.
	Fields string
	// listVersion is "0" if the API server may answer a list from its cache.
	listVersion string
}

// In returns the collection of one namespace.
func (c Collection[T]) In(namespace string) Collection[T] {
	c.Namespace = namespace
	return c
}

// Where returns the objects whose field has this value.
func (c Collection[T]) Where(field, value string) Collection[T] {
	c.Fields = field + "=" + value
	return c
}

// FromCache returns a collection whose lists may be out of date. A list that must be current can make the API server
// read every object from etcd, however few of them it selects.
func (c Collection[T]) FromCache() Collection[T] {
	c.listVersion = "0"
	return c
}

func (c Collection[T]) request(verb string, names ...string) *rest.Request {
	prefix := path.Join("/apis", c.APIVersion)
	if c.APIVersion == "v1" {
		prefix = "/api/v1"
	}
	r := c.Client.Verb(verb).AbsPath(prefix).NamespaceIfScoped(c.Namespace, c.Namespace != "").Resource(c.Plural).
		SetHeader("Accept", runtime.ContentTypeJSON).SetHeader("Content-Type", runtime.ContentTypeJSON)
	if len(names) > 0 {
		r = r.Name(names[0]).SubResource(names[1:]...)
	}
	return r
}

func send[T Object](ctx context.Context, r *rest.Request) (object T, _ error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	result := r.Do(ctx)
	if err := result.Error(); err != nil {
		return object, err
	}
	body, _ := result.Raw()
	err := json.Unmarshal(body, &object)
	return object, err
}

// Get reads an object as it is now.
func (c Collection[T]) Get(ctx context.Context, name string) (T, error) {
	return send[T](ctx, c.request("GET", name))
}

// Encode returns the object's JSON, with its kind.
func (c Collection[T]) Encode(object T) ([]byte, error) {
	body, err := json.Marshal(object)
	if err != nil {
		return nil, err
	}
	return append(fmt.Appendf(nil, `{"apiVersion":%q,"kind":%q,`, c.APIVersion, c.Name), body[1:]...), nil
}

func (c Collection[T]) write(ctx context.Context, r *rest.Request, object T) (written T, _ error) {
	body, err := c.Encode(object)
	if err != nil {
		return written, err
	}
	return send[T](ctx, r.Body(body))
}

// Create fails if the name is taken.
func (c Collection[T]) Create(ctx context.Context, object T) (T, error) {
	return c.write(ctx, c.request("POST"), object)
}

// Update replaces an object, unless it has changed since its ResourceVersion.
func (c Collection[T]) Update(ctx context.Context, object T) (T, error) {
	return c.write(ctx, c.request("PUT", object.Metadata().Name), object)
}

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

// IsFailedTest reports whether a patch was refused for what it required. Unlike an invalid object's, that error names no field.
func IsFailedTest(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && apierrors.IsInvalid(err) && (status.ErrStatus.Details == nil || len(status.ErrStatus.Details.Causes) == 0)
}

// Remove returns the change that takes path away.
func Remove(path string) Change { return Change{Op: "remove", Path: path} }

func change[V any](op, path string, value V) Change {
	text, _ := json.Marshal(value) // callers pass only plain data
	return Change{op, path, text}
}

// Patch changes this very object, and fails if another has taken its name.
func (c Collection[T]) Patch(ctx context.Context, object T, changes ...Change) (T, error) {
	return c.patch(ctx, c.request("PATCH", object.Metadata().Name), object, changes)
}

// PatchStatus is [Collection.Patch] for a kind whose status is a subresource.
func (c Collection[T]) PatchStatus(ctx context.Context, object T, changes ...Change) (T, error) {
	return c.patch(ctx, c.request("PATCH", object.Metadata().Name, "status"), object, changes)
}

func (c Collection[T]) patch(ctx context.Context, r *rest.Request, object T, changes []Change) (T, error) {
	body, _ := json.Marshal(append([]Change{Require("/metadata/uid", object.Metadata().UID)}, changes...))
	return send[T](ctx, r.SetHeader("Content-Type", string(types.JSONPatchType)).Body(body))
}

// Delete removes the object of this name and UID, and succeeds if that has gone already.
func (c Collection[T]) Delete(ctx context.Context, object T) error {
	err := c.delete(ctx, object, metav1.Preconditions{UID: &object.Metadata().UID})
	if apierrors.IsConflict(err) {
		return nil
	}
	return err
}

// DeleteUnchanged is [Collection.Delete] that fails if the object has changed since it was read.
func (c Collection[T]) DeleteUnchanged(ctx context.Context, object T) error {
	meta := object.Metadata()
	return c.delete(ctx, object, metav1.Preconditions{UID: &meta.UID, ResourceVersion: &meta.ResourceVersion})
}

func (c Collection[T]) delete(ctx context.Context, object T, only metav1.Preconditions) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	body, _ := json.Marshal(metav1.DeleteOptions{Preconditions: &only})
	err := c.request("DELETE", object.Metadata().Name).Body(body).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

type page[T Object] struct {
	List  metav1.ListMeta `json:"metadata"`
	Items []T             `json:"items"`
}

func (*page[T]) Metadata() *Meta { return nil }

// List reads them all as they are now, a page at a time.
func (c Collection[T]) List(ctx context.Context) ([]T, error) {
	all, _, err := c.list(ctx)
	return all, err
}

func (c Collection[T]) list(ctx context.Context) (all []T, version string, _ error) {
	query := map[string]string{"limit": "1000", "resourceVersion": c.listVersion}
	for {
		got, err := send[*page[T]](ctx, c.selected(query))
		if err != nil {
			return nil, "", fmt.Errorf("list the %ss: %w", c.Name, err)
		}
		all = append(all, got.Items...)
		if got.List.Continue == "" {
			return all, got.List.ResourceVersion, nil
		}
		query["continue"], query["resourceVersion"] = got.List.Continue, ""
	}
}

func (c Collection[T]) selected(params map[string]string) *rest.Request {
	r := c.request("GET")
	params["fieldSelector"] = c.Fields
	for key, value := range params {
		if value != "" {
			r = r.Param(key, value)
		}
	}
	return r
}
