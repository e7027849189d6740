// Package apitest is an API server in memory, for tests that need races and faults which a real one cannot be made to have.
// It has lists, watches and conditional writes for any kind. It knows no schemas, no finalizers and no namespaces.
package apitest

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	jsonpatch "github.com/evanphx/json-patch/v5"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
)

type object = unstructured.Unstructured

type event struct {
	Type   watch.EventType `json:"type"`
	Object *object         `json:"object"`
	plural string
}

// Server starts empty.
type Server struct {
	t         *testing.T
	listeners []*httptest.Server

	mu sync.Mutex
	// objects are by plural and name. An object's version is the length of history after its last write.
	objects map[string]map[string]*object
	history []event
	// changed is closed and replaced at each write.
	changed chan struct{}
}

// New returns one that lasts as long as the test.
func New(t *testing.T) *Server {
	s := &Server{t: t, objects: map[string]map[string]*object{}, changed: make(chan struct{})}
	t.Cleanup(func() {
		for _, listener := range s.listeners {
			listener.Close()
		}
	})
	return s
}

// Meddler stands between one client and the server, and may break, delay or change a request.
type Meddler func(w http.ResponseWriter, r *http.Request, server http.Handler)

// Client returns a new one, and a function that breaks its connections. meddle may be nil.
func (s *Server) Client(meddle Meddler) (client rest.Interface, disconnect func()) {
	var handler http.Handler = s
	if meddle != nil {
		handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { meddle(w, r, s) })
	}
	listener := httptest.NewServer(handler)
	s.listeners = append(s.listeners, listener)
	client, err := resource.NewClient(&rest.Config{Host: listener.URL})
	if err != nil {
		s.t.Fatal(err)
	}
	return client, listener.CloseClientConnections
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, path, _ := strings.Cut(strings.Replace(r.URL.Path, "/v1alpha1/", "/v1/", 1), "/v1/")
	parts := strings.Split(path, "/")
	if len(parts) > 2 && parts[0] == "namespaces" {
		parts = parts[2:]
	}
	parts = append(parts, "", "")
	plural, name, isStatus := parts[0], parts[1], parts[2] == "status"
	w.Header().Set("Content-Type", "application/json")
	switch {
	case r.URL.Query().Has("watch"):
		s.watch(w, r, plural)
	case r.Method == http.MethodGet && name == "":
		s.list(w, r, plural)
	default:
		body, _ := io.ReadAll(r.Body) // a part of one is no JSON
		got, refusal := s.serveOne(r, plural, name, isStatus, body)
		if refusal != "" {
			w.WriteHeader(codes[refusal])
			fmt.Fprintf(w, `{"apiVersion":"v1","kind":"Status","status":"Failure","reason":%q,"code":%d}`, refusal, codes[refusal])
			return
		}
		_ = json.NewEncoder(w).Encode(got) // the client may have gone
	}
}

var codes = map[metav1.StatusReason]int{
	metav1.StatusReasonNotFound: http.StatusNotFound, metav1.StatusReasonInvalid: http.StatusUnprocessableEntity,
	metav1.StatusReasonConflict: http.StatusConflict, metav1.StatusReasonAlreadyExists: http.StatusConflict,
}

func selects(r *http.Request, o *object) bool {
	byLabel, _ := labels.Parse(r.URL.Query().Get("labelSelector"))
	byField := fields.ParseSelectorOrDie(r.URL.Query().Get("fieldSelector"))
	has := fields.Set{}
	for _, wanted := range byField.Requirements() {
		has[wanted.Field], _, _ = unstructured.NestedString(o.Object, strings.Split(wanted.Field, ".")...)
	}
	return byLabel.Matches(labels.Set(o.GetLabels())) && byField.Matches(has)
}

func (s *Server) list(w http.ResponseWriter, r *http.Request, plural string) {
	var page struct {
		Metadata metav1.ListMeta `json:"metadata"`
		Items    []*object       `json:"items"`
	}
	limit, _ := strconv.Atoi(r.URL.Query().Get("limit")) // 0 is none
	s.mu.Lock()
	for _, name := range slices.Sorted(maps.Keys(s.objects[plural])) {
		o := s.objects[plural][name]
		if name < r.URL.Query().Get("continue") || !selects(r, o) {
			continue
		}
		if limit > 0 && len(page.Items) == limit {
			page.Metadata.Continue = name
			break
		}
		page.Items = append(page.Items, o)
	}
	page.Metadata.ResourceVersion = strconv.Itoa(len(s.history))
	s.mu.Unlock()
	_ = json.NewEncoder(w).Encode(page) // the client may have gone
}

func (s *Server) watch(w http.ResponseWriter, r *http.Request, plural string) {
	seen, _ := strconv.Atoi(r.URL.Query().Get("resourceVersion"))
	for r.Context().Err() == nil {
		s.mu.Lock()
		news, changed := s.history[seen:], s.changed
		s.mu.Unlock()
		for _, e := range news {
			if e.plural == plural && selects(r, e.Object) {
				_ = json.NewEncoder(w).Encode(e) // the context ends if the client has gone
			}
		}
		seen += len(news)
		_ = http.NewResponseController(w).Flush()
		select {
		case <-changed:
		case <-r.Context().Done():
		}
	}
}

// serveOne returns an object, or else why it refuses.
func (s *Server) serveOne(r *http.Request, plural, name string, isStatus bool, body []byte) (*object, metav1.StatusReason) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.objects[plural][name]
	switch {
	case r.Method == http.MethodPost:
		return s.create(plural, body)
	case old == nil:
		return nil, metav1.StatusReasonNotFound
	case r.Method == http.MethodGet:
		return old, ""
	case r.Method == http.MethodDelete:
		return s.delete(plural, old, body)
	}
	next, err := changed(r, old, body)
	if err != nil {
		return nil, metav1.StatusReasonInvalid
	}
	if next.GetResourceVersion() != old.GetResourceVersion() {
		return nil, metav1.StatusReasonConflict
	}
	if !isStatus && plural != "ipamleases" { // only a lease's status is no subresource
		next.Object["status"] = old.Object["status"]
	}
	return s.store(watch.Modified, plural, next), ""
}

// changed returns what a PUT or a PATCH makes of an object.
func changed(r *http.Request, old *object, body []byte) (_ *object, err error) {
	before, _ := old.MarshalJSON() // it came from JSON
	switch types.PatchType(r.Header.Get("Content-Type")) {
	case types.MergePatchType:
		body, err = jsonpatch.MergePatch(before, body)
	case types.JSONPatchType:
		var patch jsonpatch.Patch
		if patch, err = jsonpatch.DecodePatch(body); err == nil {
			body, err = patch.Apply(before)
		}
	}
	if err != nil {
		return nil, err
	}
	next := new(object)
	return next, next.UnmarshalJSON(body)
}

// create keeps a UID and a status that the object comes with, so that a test can load saved objects.
func (s *Server) create(plural string, body []byte) (*object, metav1.StatusReason) {
	o := new(object)
	if o.UnmarshalJSON(body) != nil {
		return nil, metav1.StatusReasonInvalid
	}
	if s.objects[plural][o.GetName()] != nil {
		return nil, metav1.StatusReasonAlreadyExists
	}
	if o.GetUID() == "" {
		o.SetUID(types.UID(fmt.Sprint("uid-", len(s.history))))
		o.SetGeneration(1)
	}
	o.SetCreationTimestamp(metav1.Now())
	return s.store(watch.Added, plural, o), ""
}

func (s *Server) delete(plural string, old *object, body []byte) (*object, metav1.StatusReason) {
	var options metav1.DeleteOptions
	if json.Unmarshal(body, &options) != nil || options.Preconditions == nil {
		return nil, metav1.StatusReasonInvalid
	}
	only := options.Preconditions
	if (only.UID != nil && *only.UID != old.GetUID()) || (only.ResourceVersion != nil && *only.ResourceVersion != old.GetResourceVersion()) {
		return nil, metav1.StatusReasonConflict
	}
	return s.store(watch.Deleted, plural, old.DeepCopy()), ""
}

// store is called with s.mu held. Nothing changes o afterwards.
func (s *Server) store(what watch.EventType, plural string, o *object) *object {
	s.history = append(s.history, event{what, o, plural})
	o.SetResourceVersion(strconv.Itoa(len(s.history)))
	if s.objects[plural] == nil {
		s.objects[plural] = map[string]*object{}
	}
	if s.objects[plural][o.GetName()] = o; what == watch.Deleted {
		delete(s.objects[plural], o.GetName())
	}
	close(s.changed)
	s.changed = make(chan struct{})
	return o
}
