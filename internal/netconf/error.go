package netconf

import (
	"fmt"
	"strings"
)

// Error is a config that cannot be used. Msg and Details are for the runtime. Msg is
// host-local's message, where host-local has one.
type Error struct {
	Msg, Details string
	Fault
}

// Fault is an error in its parts, for ipam-gc check.
type Fault struct {
	// Key leads from the plugin to the value. What says what is wrong, and Want what to do.
	Key, What, Want string
}

func (e *Error) Error() string {
	if e.Details == "" {
		return e.Msg
	}
	return e.Msg + "; " + e.Details
}

// refuse is for a message that stands by itself.
func refuse(key, msg, remedy string) *Error { return &Error{msg, remedy, Fault{key, msg, remedy}} }

// invalid names a key, its value and what would be right.
func invalid(key string, v value, want string) *Error {
	what := fmt.Sprintf("invalid %s %s", key, clip(v))
	remedy := want
	if form, ok := strings.CutPrefix(want, "want "); ok {
		remedy = "write " + form
	}
	return &Error{Msg: what + ": " + want, Fault: Fault{key, what, remedy}}
}

// unparsable is for text of the wrong form, which host-local's message does not name the key of.
func unparsable(key, what, form string) *Error {
	return &Error{key + ": " + what, "want " + form, Fault{key, what, "write " + form}}
}

// errNoRanges lets check tell that a config has no range from other faults.
var errNoRanges = refuse("ipam", "no IP ranges specified",
	"set ipam.subnet or ipam.ranges, or have the runtime pass ipRanges")

// NoRanges is ADD's answer to a config that has none.
func NoRanges() *Error { return errNoRanges }
