package rehearsal

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// object is a JSON object whose values stay as they were written, right or wrong.
// Like the plugins, it ignores the case of a key.
type object map[string]json.RawMessage

// objectOf returns nil for anything but an object.
func objectOf(data []byte) (o object) {
	_ = json.Unmarshal(data, &o)
	return o
}

// spellings returns the keys that a plugin would take for key.
func (o object) spellings(key string) []string {
	isOther := func(other string) bool { return !strings.EqualFold(other, key) }
	return slices.DeleteFunc(slices.Sorted(maps.Keys(o)), isOther)
}

// get returns nil for a key that is absent or null.
func (o object) get(key string) (value json.RawMessage) {
	for _, spelling := range o.spellings(key) {
		if string(o[spelling]) != "null" {
			value = o[spelling]
		}
	}
	return value
}

// text returns "" for anything but a string.
func (o object) text(key string) (text string) {
	_ = json.Unmarshal(o.get(key), &text)
	return text
}

// without returns a copy, which is never nil.
func (o object) without(key string) object {
	rest := object{}
	maps.Copy(rest, o)
	for _, spelling := range o.spellings(key) {
		delete(rest, spelling)
	}
	return rest
}

// with returns a copy.
func (o object) with(key string, value json.RawMessage) object {
	changed := o.without(key)
	changed[key] = value
	return changed
}

// orElse returns a copy that has the value, unless o has the key.
func (o object) orElse(key string, value json.RawMessage) object {
	if o.get(key) != nil {
		return o
	}
	return o.with(key, value)
}

// withPath returns a copy in which key is path. It leaves a value that is no string, which the plugin will refuse.
func (o object) withPath(key, path string) object {
	if value := o.get(key); value != nil && value[0] != '"' {
		return o
	}
	return o.with(key, quoted(path))
}

func (o object) encode() json.RawMessage {
	data, _ := json.Marshal(o) // its values were decoded from JSON
	return data
}

// quoted is for our own words and paths, which need no escapes.
func quoted(text string) json.RawMessage { return json.RawMessage(strconv.Quote(text)) }
