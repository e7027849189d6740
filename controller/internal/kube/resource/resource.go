// Package resource reads and writes the objects of one kind. It links none of client-go's typed clients,
// which keeps the leaser's binary small, and it decodes only the fields that the caller's type has.
package resource

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
)

// Object is a pointer to a Kubernetes object.
type Object interface {
	metav1.Object
	runtime.Object
}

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

// Collection is the objects of one kind. Its methods that return a Collection change only a copy.
type Collection[T Object] struct {
	Kind
	Client rest.Interface
	// KeepsManagers keeps each object's managedFields, which are larger than most of our objects.
	KeepsManagers bool
	// IsMetadataOnly has the API server leave all else out of lists and watches.
	IsMetadataOnly bool

	// namespace is empty for a kind that has none, and to list all namespaces.
	namespace string
	selection metav1.ListOptions
}

// In returns the collection of one namespace.
func (c Collection[T]) In(namespace string) Collection[T] {
	c.namespace = namespace
	return c
}

// Where returns the objects that a field selector selects.
func (c Collection[T]) Where(fields string) Collection[T] {
	c.selection.FieldSelector = fields
	return c
}

// Labelled returns the objects that a label selector selects.
func (c Collection[T]) Labelled(labels string) Collection[T] {
	c.selection.LabelSelector = labels
	return c
}

// NotOlderThan returns a collection whose lists may come from the API server's cache, once that has reached a version.
// With "0" they may be of any age. A list that must be current can make the API server read every object from etcd.
func (c Collection[T]) NotOlderThan(version string) Collection[T] {
	c.selection.ResourceVersion, c.selection.ResourceVersionMatch = version, metav1.ResourceVersionMatchNotOlderThan
	return c
}

func (c Collection[T]) request(verb string, names ...string) *rest.Request {
	prefix := path.Join("/apis", c.APIVersion)
	if c.APIVersion == "v1" {
		prefix = "/api/v1"
	}
	r := c.Client.Verb(verb).AbsPath(prefix).NamespaceIfScoped(c.namespace, c.namespace != "").Resource(c.Plural).
		SetHeader("Accept", runtime.ContentTypeJSON).SetHeader("Content-Type", runtime.ContentTypeJSON)
	if len(names) > 0 {
		r = r.Name(names[0]).SubResource(names[1:]...)
	}
	return r
}

// fetch returns the body of a request that has succeeded.
func fetch(ctx context.Context, r *rest.Request) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	result := r.Do(ctx)
	if err := result.Error(); err != nil {
		return nil, err
	}
	return result.Raw()
}

func (c Collection[T]) send(ctx context.Context, r *rest.Request) (object T, _ error) {
	body, err := fetch(ctx, r)
	if err != nil {
		return object, err
	}
	if err := json.Unmarshal(body, &object); err != nil {
		return object, err
	}
	c.trim(object)
	return object, nil
}

// trim drops what no caller reads. An update that has no managedFields leaves those on the server as they are.
func (c Collection[T]) trim(object T) {
	object.GetObjectKind().SetGroupVersionKind(schema.GroupVersionKind{})
	if !c.KeepsManagers {
		object.SetManagedFields(nil)
	}
}

// Get reads an object as it is now.
func (c Collection[T]) Get(ctx context.Context, name string) (T, error) {
	return c.send(ctx, c.request("GET", name))
}

// Encode returns the object's JSON, with its kind.
func (c Collection[T]) Encode(object T) ([]byte, error) {
	copied := object.DeepCopyObject()
	copied.GetObjectKind().SetGroupVersionKind(schema.FromAPIVersionAndKind(c.APIVersion, c.Name))
	return json.Marshal(copied)
}

func (c Collection[T]) write(ctx context.Context, r *rest.Request, object T) (written T, _ error) {
	body, err := c.Encode(object)
	if err != nil {
		return written, fmt.Errorf("encode the %s %s: %w", c.Name, object.GetName(), err)
	}
	return c.send(ctx, r.Body(body))
}

// Create fails if the name is taken.
func (c Collection[T]) Create(ctx context.Context, object T) (T, error) {
	return c.write(ctx, c.request("POST"), object)
}

// Update replaces an object, unless it has changed since its ResourceVersion. To keep the labels and
// annotations that others have set, pass a changed copy of the object that was read.
func (c Collection[T]) Update(ctx context.Context, object T) (T, error) {
	return c.write(ctx, c.request("PUT", object.GetName()), object)
}

// Delete removes the object of this name and UID, and succeeds if that has gone already.
func (c Collection[T]) Delete(ctx context.Context, object T) error {
	err := c.delete(ctx, object, metav1.Preconditions{UID: new(object.GetUID())})
	if apierrors.IsConflict(err) {
		return nil
	}
	return err
}

// DeleteUnchanged is [Collection.Delete] that fails if the object has changed since it was read.
func (c Collection[T]) DeleteUnchanged(ctx context.Context, object T) error {
	return c.delete(ctx, object, metav1.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())})
}

func (c Collection[T]) delete(ctx context.Context, object T, only metav1.Preconditions) error {
	body, _ := json.Marshal(metav1.DeleteOptions{Preconditions: &only}) // it is plain data
	_, err := fetch(ctx, c.request("DELETE", object.GetName()).Body(body))
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// UnlessNotFound returns nil for an object or a resource that does not exist, and otherwise err.
func UnlessNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
