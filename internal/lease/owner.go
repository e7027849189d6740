package lease

import (
	"strings"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Owner is whose an address is, from one sandbox to the next and on any node. The zero Owner is nobody.
// As text it is NAMESPACE/NAME/INTERFACE, with "vm:" before it for a virtual machine.
type Owner struct {
	Kind            OwnerKind
	Namespace, Name string
	Interface       ident.IfName
}

// OwnerKind says what the name is of.
type OwnerKind uint8

// The kinds.
const (
	Nobody OwnerKind = iota
	// PodName is any pod of that name, for as long as a sticky range remembers it.
	PodName
	// VM is a KubeVirt virtual machine, for as long as that exists.
	VM
)

// No namespace has a colon in its name, so no pod's name reads as a VM's.
const vmPrefix = "vm:"

// OwnerOf returns a pod's name as an owner. It returns nobody for a name that will not come back,
// for a container outside Kubernetes, and for a pod that may be a VM's.
func OwnerOf(pod Pod) Owner {
	if pod.Namespace == "" || pod.MayBeVM() || ident.ChanceOfReturn(pod.FullName()) == 0 {
		return Owner{}
	}
	return Owner{PodName, pod.Namespace, pod.Name, pod.Interface}
}

// FullName is NAMESPACE/NAME.
func (o Owner) FullName() string { return o.Namespace + "/" + o.Name }

func (o Owner) String() string {
	text := o.FullName() + "/" + string(o.Interface)
	switch o.Kind {
	case PodName:
		return text
	case VM:
		return vmPrefix + text
	default:
		return ""
	}
}

// MarshalText never fails.
func (o Owner) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// UnmarshalText takes any text, so that one odd object cannot keep a whole list from being read.
func (o *Owner) UnmarshalText(text []byte) error {
	*o = Owner{}
	if len(text) == 0 {
		return nil
	}
	rest, isVM := strings.CutPrefix(string(text), vmPrefix)
	namespace, rest, _ := strings.Cut(rest, "/")
	name, ifName, _ := strings.Cut(rest, "/")
	*o = Owner{PodName, namespace, name, ident.IfName(ifName)}
	if isVM {
		o.Kind = VM
	}
	return nil
}
