// Package v1alpha1 has the objects that ipam-local keeps in a cluster. `make generate` makes the chart's
// CustomResourceDefinitions and the deep copies from these types, so each field's comment is also what `kubectl explain` shows.
//
// An admin writes an [IPAMRange], and `kubectl ipam fence` an [IPAMFence]. A node's leaser writes its [IPAMRequest].
// The monitor writes the rest.
//
// +groupName=ipam-local.dev
// +kubebuilder:object:generate=true
package v1alpha1

import (
	"net/netip"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Group is the API group of all our objects, and APIVersion what their manifests say.
const (
	Group      = "ipam-local.dev"
	APIVersion = Group + "/v1alpha1"
)

// Kind returns the full name of one of our kinds.
func Kind(name string) schema.GroupVersionKind { return schema.FromAPIVersionAndKind(APIVersion, name) }

// NoBackupLabel is on the objects that the nodes and the monitor make again by themselves.
// A backup's copy of one would only be out of date.
const NoBackupLabel = "velero.io/exclude-from-backup"

// Address is an IPv4 or IPv6 address. The API server refuses text that a reader could not parse,
// since one such object would keep the monitor from listing any.
//
// +kubebuilder:validation:Type=string
// +kubebuilder:validation:MaxLength=45
// +kubebuilder:validation:Pattern=`^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$`
// +kubebuilder:object:generate=false
type Address struct{ netip.Addr }

// DeepCopyInto copies a, which shares nothing that can change.
func (a *Address) DeepCopyInto(out *Address) { *out = *a }

// UnmarshalText reads text that is no address as the zero Address, which names nothing in any range.
func (a *Address) UnmarshalText(text []byte) error {
	a.Addr, _ = netip.ParseAddr(string(text))
	return nil
}

// Instant is a time in UTC. Unlike metav1.Time it keeps fractions of a second.
//
// +kubebuilder:validation:Type=string
// +kubebuilder:validation:Format=date-time
// +kubebuilder:validation:Pattern=`^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?Z$`
// +kubebuilder:object:generate=false
type Instant struct{ time.Time }

// At returns t as an Instant.
func At(t time.Time) Instant { return Instant{t.UTC()} }

// DeepCopyInto copies i, which shares nothing that can change.
func (i *Instant) DeepCopyInto(out *Instant) { *out = *i }

// Key names an address of a range.
type Key struct {
	// Range is the name of the IPAMRange.
	Range ident.RangeName `json:"range"`
	// Address is one of that range's.
	Address Address `json:"address"`
}

// KeyOf returns the key of an address in a range.
func KeyOf(name ident.RangeName, addr netip.Addr) Key { return Key{name, Address{addr}} }

// Addr returns the address.
func (k Key) Addr() netip.Addr { return k.Address.Addr }

// ObjectName is the name of the address's lease, so the API server refuses a second one in the range.
func (k Key) ObjectName() string { return string(k.Range) + "." + AddressText(k.Addr()) }

// Compare orders keys by range, and then by address.
func (k Key) Compare(other Key) int {
	if k.Range != other.Range {
		return strings.Compare(string(k.Range), string(other.Range))
	}
	return k.Addr().Compare(other.Addr())
}

// AddressText writes an address so that it can be part of an object's name, or a label's value.
func AddressText(addr netip.Addr) string { return strings.ReplaceAll(addr.StringExpanded(), ":", "-") }
