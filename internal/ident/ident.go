// Package ident has the names of networks, attachments and pods. Both the store
// and the config parser need them, and neither may import the other.
package ident

import "strings"

// DefaultDataDir is where host-local keeps its networks.
const DefaultDataDir = "/var/lib/cni/networks"

// Network is the name of a CNI network.
//
// +kubebuilder:validation:MaxLength=4096
type Network string

// Valid reports whether n names a directory of its own inside a data directory.
func (n Network) Valid() bool {
	return n != "" && n[0] != '.' && !strings.ContainsAny(string(n), "/\x00")
}

// RangeName is the name of an IPAMRange.
//
// +kubebuilder:validation:MaxLength=63
// +kubebuilder:validation:Pattern=`^[a-z0-9]([a-z0-9-]*[a-z0-9])?$`
type RangeName string

const longestLabel = 63

// Valid reports whether r is a DNS label, as the API server demands.
func (r RangeName) Valid() bool { return IsDNSLabel(string(r)) }

// IsDNSLabel reports whether name could be that of an IPAMRange or a namespace.
func IsDNSLabel(name string) bool {
	const letters = "abcdefghijklmnopqrstuvwxyz0123456789-"
	return name != "" && len(name) <= longestLabel && strings.Trim(name, letters) == "" && strings.Trim(name, "-") == name
}

// RangeNameFor returns the name that is nearest to that of another Kubernetes object.
func RangeNameFor(object string) RangeName {
	name := strings.ToLower(strings.NewReplacer(".", "-", "_", "-").Replace(object))
	return RangeName(strings.Trim(name[:min(len(name), longestLabel)], "-"))
}

// ContainerID is a runtime's name for a sandbox. Read from a file, it is any text.
type ContainerID string

// IfName is the name of an interface inside a sandbox.
type IfName string

// Owner is the attachment that a reservation belongs to. Old files have no
// IfName, and an empty file has no ID either.
type Owner struct {
	ID     ContainerID
	IfName IfName
}

// Covers reports whether a reservation that names o belongs to attachment.
func (o Owner) Covers(attachment Owner) bool {
	return o.ID != "" && o.ID == attachment.ID && (o.IfName == "" || o.IfName == attachment.IfName)
}

// PodUID is a pod's Kubernetes UID. It outlasts the pod's sandboxes.
type PodUID string

// Pod names the pod of a sandbox. podman gives only a Name, and other runtimes
// outside Kubernetes give nothing.
type Pod struct {
	Namespace, Name string
	UID             PodUID
}

// WithoutFalseNamespace drops the namespace of a container of podman 3, which passes the name for that too, and no UID.
// A namespace makes us expect a CRI runtime, and a kubelet that tries again.
func WithoutFalseNamespace(p Pod) Pod {
	if p.Namespace == p.Name && p.UID == "" {
		p.Namespace = ""
	}
	return p
}

// FullName is NAMESPACE/NAME, or the name alone if the pod has no namespace.
func FullName(p Pod) string {
	if p.Namespace == "" || p.Name == "" {
		return p.Name
	}
	return p.Namespace + "/" + p.Name
}

// ParsePod undoes [FullName].
func ParsePod(fullName string) Pod {
	if namespace, name, ok := strings.Cut(fullName, "/"); ok {
		return Pod{Namespace: namespace, Name: name}
	}
	return Pod{Name: fullName}
}

// ChanceOfReturn ranks how likely it is that a later pod has this name. It is 0 for no name and for
// one that Kubernetes generated, as for a Job or a Deployment, 2 for a StatefulSet's, and otherwise 1.
func ChanceOfReturn(name string) int {
	const generatedLength, generatedLetters, longestName = 5, "bcdfghjklmnpqrstvwxz2456789", 63
	name = ParsePod(name).Name
	suffix := name[strings.LastIndexByte(name, '-')+1:]
	if len(name) == longestName { // a long prefix is cut short, with its dash
		suffix = suffix[max(len(suffix)-generatedLength, 0):]
	}
	switch {
	case name == "", suffix != name && len(suffix) == generatedLength && strings.Trim(suffix, generatedLetters) == "":
		return 0
	case suffix != name && len(suffix) < generatedLength && strings.Trim(suffix, "0123456789") == "":
		return 2
	}
	return 1
}

// IsCRI reports whether id has the form that CRI runtimes and podman use: 64 hex digits.
func IsCRI(id ContainerID) bool { return len(id) == 64 && isHex(string(id)) }

// IsNerdctl reports whether id is a containerd namespace, a dash and 64 hex digits.
func IsNerdctl(id ContainerID) bool {
	dash := len(id) - 65
	return dash > 0 && id[dash] == '-' && IsCRI(id[dash+1:])
}

// IsNomad reports whether id is a UUID, as a Nomad allocation's is.
func IsNomad(id ContainerID) bool {
	digits := strings.ReplaceAll(string(id), "-", "")
	return len(id) == 36 && len(digits) == 32 && isHex(digits) && id[8] == '-' && id[13] == '-' && id[18] == '-' &&
		id[23] == '-'
}

// FromRuntime reports whether id looks like one that a runtime made. Any other
// owner is probably a placeholder that an admin wrote.
func FromRuntime(id ContainerID) bool { return IsCRI(id) || IsNerdctl(id) || IsNomad(id) }

// IsCutShort reports whether a file holds only the start of a runtime's ID, as a power cut can leave it.
// It takes more digits than a MAC address or a date has, which an admin might write.
func IsCutShort(o Owner) bool {
	const fewestDigits = 16
	id := string(o.ID)
	digits := id[strings.LastIndexByte(id, '-')+1:]                                       // after nerdctl's namespace
	if len(id) < 36 && strings.IndexByte(id, '-') == 8 && len(id) > 13 && id[13] == '-' { // a UUID
		digits = strings.ReplaceAll(id, "-", "")
	}
	return o.IfName == "" && len(digits) >= fewestDigits && len(digits) < 64 && isHex(digits) && !IsNomad(o.ID)
}

func isHex(s string) bool { return strings.Trim(s, "0123456789abcdefABCDEF") == "" }

// ShellWord quotes a name or a path, if need be, for a command that a message suggests.
func ShellWord(s string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@"
	if s != "" && strings.Trim(s, plain) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
