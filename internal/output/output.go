// Package output declares the JSON documents that ipam-gc prints and kubectl ipam reads. docs/commands.md
// describes them. A later release may add fields, and never changes or removes one.
package output

import (
	"encoding/json"
	"io"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Outcome opens every document.
type Outcome struct {
	// Complete is false if the runtime or the kernel could not be asked, or the history cannot tell.
	Complete bool     `json:"complete"`
	Errors   []string `json:"errors"`
	// KernelOnly is set if no runtime was asked.
	KernelOnly bool `json:"kernelOnly,omitempty"`
}

// Document is the output of any command.
type Document interface {
	Outcome | Findings | Status | Check | Mend | Plugin | History | FlatFile
}

// Write indents the document, so that people can read it too.
func Write[D Document](w io.Writer, doc D) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(doc)
}

// Pod is null where the pod is unknown.
type Pod struct {
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	UID       ident.PodUID `json:"uid"`
}

// PodOf returns nil for no pod.
func PodOf(pod ident.Pod) *Pod {
	if pod == (ident.Pod{}) {
		return nil
	}
	return (*Pod)(&pod)
}

// FullName is NAMESPACE/NAME, or "" for no pod.
func (p *Pod) FullName() string {
	if p == nil {
		return ""
	}
	return ident.FullName(ident.Pod(*p))
}
