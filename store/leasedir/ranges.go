package leasedir

import (
	"errors"
	"os"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// This file has what the leaser tells the plugin of each IPAMRange: its spec, and the namespaces that may use it.

// Spec returns the JSON of an IPAMRange's spec as the leaser last saw it, with only the ranges that select this node.
func (d Dir) Spec(name ident.RangeName) ([]byte, error) {
	return readFile(d.path(rangesName, string(name)))
}

// SetSpec makes a range known to the plugin.
func (d Dir) SetSpec(name ident.RangeName, spec []byte) error {
	return replace(d.path(rangesName, string(name)), spec)
}

// RemoveSpec stops new pods from getting the range's addresses.
func (d Dir) RemoveSpec(name ident.RangeName) error {
	return errors.Join(os.Remove(d.path(rangesName, string(name))), os.RemoveAll(d.path(namespacesName, string(name))))
}

// Ranges returns the names of those that have a spec.
func (d Dir) Ranges() (ranges []ident.RangeName, _ error) {
	names, err := namesIn(d.path(rangesName))
	for _, name := range names {
		ranges = append(ranges, ident.RangeName(name))
	}
	return ranges, err
}

// Admits reports whether the leaser has seen that a range's namespaceSelector selects the namespace.
func (d Dir) Admits(name ident.RangeName, namespace string) bool {
	if !ident.IsDNSLabel(namespace) { // it comes from the call, and is about to be part of a path
		return false
	}
	_, err := os.Lstat(d.path(namespacesName, string(name), namespace))
	return err == nil
}

// SetAdmitted makes these the only namespaces that a range admits.
func (d Dir) SetAdmitted(name ident.RangeName, namespaces map[string]bool) error {
	before, err := namesIn(d.path(namespacesName, string(name)))
	isThere := map[string]bool{}
	for _, namespace := range before {
		isThere[namespace] = true
		if !namespaces[namespace] {
			err = errors.Join(err, os.Remove(d.path(namespacesName, string(name), namespace)))
		}
	}
	for namespace := range namespaces {
		if !isThere[namespace] {
			err = errors.Join(err, replace(d.path(namespacesName, string(name), namespace), nil))
		}
	}
	return err
}
