package store

import "github.com/ipamlocal/ipam-local/internal/ident"

// DefaultDataDir is where host-local keeps its networks.
const DefaultDataDir = ident.DefaultDataDir

type (
	// Network is the name of a CNI network. Its method Valid reports whether it
	// can name a directory.
	Network = ident.Network
	// ContainerID is a runtime's name for a sandbox. Read from a file, it is any text.
	ContainerID = ident.ContainerID
	// IfName is the name of an interface inside a sandbox.
	IfName = ident.IfName
	// Owner is the attachment that a reservation belongs to, with the fields ID
	// and IfName. Old files have no IfName, and an empty file has no ID either.
	Owner = ident.Owner
	// PodUID is a pod's Kubernetes UID. It outlasts the pod's sandboxes.
	PodUID = ident.PodUID
	// Pod names the pod of a sandbox, with the fields Namespace, Name and UID.
	Pod = ident.Pod
)
