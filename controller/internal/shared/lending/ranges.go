package lending

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// Range is an IPAMRange whose spec has been read.
type Range struct {
	Object *IPAMRange
	netconf.SharedRange
	ClusterKeys
	// Err is what is wrong with the spec. There are then no range sets.
	Err error
}

// ClusterKeys are those of a spec that the plugin does not read.
type ClusterKeys struct {
	FenceDeletedNodes bool `json:"fenceDeletedNodes,omitempty"`
	// Whereabouts is nil unless that serves the range too.
	Whereabouts *Scope `json:"whereabouts,omitempty"`
}

// NewRange never fails. The result says what is wrong.
func NewRange(object *IPAMRange) *Range {
	r := &Range{Object: object}
	_ = json.Unmarshal(object.Spec, &r.ClusterKeys) // the API server has checked their types
	r.SharedRange, r.Err = netconf.ParseSharedRange(object.Spec)
	return r
}

// Name is the IPAMRange's.
func (r *Range) Name() ident.RangeName { return ident.RangeName(r.Object.Name) }

func (r *Range) isDeleted() bool { return !r.Object.Deleted.IsZero() }

// WhyClosed says why no new pod gets an address of the range of this name, or returns "". r may be nil.
func WhyClosed(name ident.RangeName, r *Range) string {
	switch {
	case r == nil:
		return fmt.Sprintf("there is no IPAMRange named %q", name)
	case r.isDeleted():
		return fmt.Sprintf("the IPAMRange %s is being deleted, and goes when no pod has an address of it", name)
	case r.Err != nil:
		return fmt.Sprintf("the IPAMRange %s is invalid: %s", name, describe(r.Err))
	}
	return ""
}

func describe(err error) string {
	if e, ok := errors.AsType[*netconf.Error](err); ok && !strings.Contains(e.Error(), e.Key) {
		return e.Key + ": " + e.Error()
	}
	return err.Error()
}
