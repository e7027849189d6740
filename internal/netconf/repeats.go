package netconf

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
)

// A config may have one key twice, as when a template writes "ipam" beside an admin's "IPAM". What host-local
// then reads depends on the Go type of its field. The types here read the same, so that both plugins
// use one data directory and one range. A plain [value] is for its strings, on which null has no effect.

const null = "null"

// mostRepeats keeps a config from making us merge without end.
const mostRepeats = 16

// replaced is a key whose last value counts, even if that is null.
type replaced struct{ value }

func (r *replaced) UnmarshalJSON(data []byte) error {
	r.value = nil
	return r.value.UnmarshalJSON(data)
}

// optional is one of the keys that host-local lacks. An empty string, as a template leaves it, is no value.
type optional struct{ value }

func (o *optional) UnmarshalJSON(data []byte) error {
	o.value = nil
	if string(data) == `""` {
		return nil
	}
	return o.value.UnmarshalJSON(data)
}

// merged is a key whose later values are laid over the earlier ones. null removes them all.
type merged struct {
	value
	repeats int
}

func (m *merged) UnmarshalJSON(data []byte) error {
	m.repeats++
	switch {
	case m.repeats > mostRepeats:
		return fmt.Errorf("it has one key more than %d times", mostRepeats)
	case string(data) == null:
		m.value = nil
	default:
		m.value = overlay(m.value, data, listsInRanges)
	}
	return nil
}

// alwaysMerged is a merged key on which null has no effect.
type alwaysMerged struct{ merged }

func (m *alwaysMerged) UnmarshalJSON(data []byte) error {
	if string(data) == null {
		return nil
	}
	return m.merged.UnmarshalJSON(data)
}

// listsInRanges is how deep the lists of the key ranges are nested.
const listsInRanges = 2

// overlay returns JSON that decodes as if earlier and then later were decoded into one variable.
// It merges two objects, and two lists item by item, down to the given depth of lists.
func overlay(earlier, later value, lists int) value {
	switch {
	case len(earlier) == 0 || earlier[0] != later[0]:
		return later
	case later[0] == '{':
		return joinObjects(earlier, later)
	case later[0] == '[' && lists > 0:
		return overlayLists(earlier, later, lists-1)
	}
	return later
}

// joinObjects leaves a key that both have in twice, for that key's own type to merge.
func joinObjects(earlier, later value) value {
	var members [][]byte
	for _, object := range []value{earlier, later} {
		if inside := bytes.TrimSpace(object[1 : len(object)-1]); len(inside) > 0 {
			members = append(members, inside)
		}
	}
	return slices.Concat([]byte("{"), bytes.Join(members, []byte(",")), []byte("}"))
}

func overlayLists(earlier, later value, lists int) value {
	if checkLength("", earlier, MaxRanges) != nil || checkLength("", later, MaxRanges) != nil {
		return later
	}
	below, _ := decode[[]json.RawMessage]("", earlier, "") // both have been scanned as lists
	above, _ := decode[[]json.RawMessage]("", later, "")
	items := make([][]byte, len(above))
	for i, item := range above {
		items[i] = item
		if i < len(below) {
			items[i] = overlay(value(below[i]), value(item), lists)
		}
	}
	return slices.Concat([]byte("["), bytes.Join(items, []byte(",")), []byte("]"))
}
