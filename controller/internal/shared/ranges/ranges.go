// Package ranges reads an IPAMRange's spec, for both the node's side and the cluster's: which addresses it has,
// which nodes and namespaces may have them, and which other ranges are on its link.
package ranges

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// Range is an IPAMRange whose spec has been read. It never changes.
type Range struct {
	Object *v1alpha1.IPAMRange
	netconf.SharedRange
	// Err is what is wrong with the spec. There are then no range sets.
	Err error
	// Addresses are all that it gives, in turn or on request.
	Addresses iprange.Spans
	// Zones has those of each range set.
	Zones [][]Zone
	// Namespaces selects those whose pods may use it.
	Namespaces labels.Selector
}

// Parse reads an IPAMRange with the plugin's own parser. If the spec is bad, Err says why.
func Parse(object *v1alpha1.IPAMRange) *Range {
	r := &Range{Object: object, Namespaces: labels.Nothing()}
	spec, _ := json.Marshal(object.Spec) // it is plain data
	shared, err := netconf.ParseSharedRange(spec)
	if err != nil {
		r.Err = err
		return r
	}
	namespaces, err := selectorOf(object.Spec.NamespaceSelector)
	if err != nil {
		r.Err = fmt.Errorf("spec.namespaceSelector: %w", err)
		return r
	}
	r.SharedRange, r.Namespaces = shared, namespaces
	var spans []iprange.Span
	for i, set := range r.Sets {
		r.Zones = append(r.Zones, zonesOf(set, object.Spec.Ranges[i]))
		spans = slices.Concat(spans, set.UsableSpans(), set.RequestOnly)
	}
	r.Addresses = iprange.Merge(spans)
	return r
}

// Updated returns the range of a new version of the object. It parses the spec only if that has changed. r may be nil.
func (r *Range) Updated(object *v1alpha1.IPAMRange) *Range {
	if !r.HasSpecOf(object) {
		return Parse(object)
	}
	updated := *r
	updated.Object = object
	return &updated
}

// HasSpecOf reports whether the object is the same range, with the same spec. r may be nil.
func (r *Range) HasSpecOf(object *v1alpha1.IPAMRange) bool {
	return r != nil && r.Object.UID == object.UID && reflect.DeepEqual(r.Object.Spec, object.Spec)
}

func selectorOf(written *v1alpha1.LabelSelector) (labels.Selector, error) {
	if written == nil {
		return labels.Everything(), nil
	}
	var selector metav1.LabelSelector
	text, _ := json.Marshal(written) // the two types differ only in their limits
	_ = json.Unmarshal(text, &selector)
	return metav1.LabelSelectorAsSelector(&selector)
}

// Name is the IPAMRange's.
func (r *Range) Name() ident.RangeName { return ident.RangeName(r.Object.Name) }

// IsGoing reports whether the range is gone, being deleted or closed for an uninstall. r may be nil.
func (r *Range) IsGoing() bool {
	return r == nil || r.Object.DeletionTimestamp != nil || r.Object.Annotations[v1alpha1.ClosedAnnotation] != ""
}

// IsOpen reports whether new pods may get its addresses. r may be nil.
func (r *Range) IsOpen() bool { return !r.IsGoing() && r.Err == nil }

// Probes reports whether the link is asked before a pod gets an address. r may be nil.
func (r *Range) Probes() bool {
	return r != nil && (r.Object.Spec.Probe == nil || *r.Object.Spec.Probe)
}

// WhyClosed says why no new pod gets an address of the range of this name, as a reason for
// the condition Ready and in words. Both are "" if the range is open. r may be nil.
func WhyClosed(name ident.RangeName, r *Range) (reason, message string) {
	switch {
	case r == nil:
		return v1alpha1.BeingDeleted, fmt.Sprintf("there is no IPAMRange named %q", name)
	case r.Object.DeletionTimestamp != nil:
		return v1alpha1.BeingDeleted, fmt.Sprintf("the IPAMRange %s is being deleted, and goes when no pod has an address of it", name)
	case r.IsGoing():
		return v1alpha1.BeingRemoved, fmt.Sprintf("the IPAMRange %[1]s is closed for an uninstall; if none is under way, run: kubectl annotate ipamrange %[1]s %s-",
			name, v1alpha1.ClosedAnnotation)
	case r.Err != nil:
		return v1alpha1.InvalidSpec, fmt.Sprintf("the IPAMRange %s is invalid: %s", name, describe(r.Err))
	}
	return "", ""
}

func describe(err error) string {
	if e, ok := errors.AsType[*netconf.Error](err); ok && !strings.Contains(e.Error(), e.Key) {
		return e.Key + ": " + e.Error()
	}
	return err.Error()
}

// Link returns the name of its link, or "". r may be nil.
func (r *Range) Link() string {
	if r == nil {
		return ""
	}
	return r.Object.Spec.Link
}

// OnOneLink reports whether an address must go to only one pod among both ranges. It does unless both name
// a link and the names differ, so a range that has gone, and is nil, is on every link.
func OnOneLink(a, b *Range) bool { return a.Link() == "" || b.Link() == "" || a.Link() == b.Link() }

// Overlap returns the first addresses that both ranges give.
func Overlap(a, b *Range) (iprange.Span, bool) {
	for _, ours := range a.Addresses {
		if theirs, found := b.Addresses.Overlapping(ours); found {
			return iprange.Span{
				First: slices.MaxFunc([]netip.Addr{ours.First, theirs.First}, netip.Addr.Compare),
				Last:  slices.MinFunc([]netip.Addr{ours.Last, theirs.Last}, netip.Addr.Compare),
			}, true
		}
	}
	return iprange.Span{}, false
}

// WhyNotFor says why the pods of a namespace with these labels may not use the range, or returns "".
func (r *Range) WhyNotFor(namespace string, has map[string]string) string {
	if r.Namespaces.Matches(labels.Set(has)) {
		return ""
	}
	return fmt.Sprintf("the namespace %.63s may not use the IPAMRange %s, which is for those with the labels %s", namespace, r.Name(), r.Namespaces)
}
