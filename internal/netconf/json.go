package netconf

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// rawJSON is a value that has not been decoded. Unlike json.RawMessage it shares the
// config's bytes, which nobody changes. A copy at each level of a huge config would
// take many times its size.
type rawJSON []byte

func (r *rawJSON) UnmarshalJSON(data []byte) error { *r = data; return nil }

// object is a JSON object whose values are decoded only when they are asked
// for. So DEL never trips over a range, and each error can name its key.
type object map[string]rawJSON

// get ignores the case of key, as host-local's decoder does. Null is absent.
func (o object) get(key string) rawJSON {
	value, ok := o[key]
	if !ok {
		best := ""
		for k, v := range o {
			if strings.EqualFold(k, key) && k > best {
				best, value = k, v
			}
		}
	}
	if string(value) == "null" {
		return nil
	}
	return value
}

// text returns the value of key if it is a string, and otherwise "".
func (o object) text(key string) string {
	text, _ := asString(key, o.get(key))
	return text
}

func (o object) isTrue(key string) bool { return string(o.get(key)) == "true" }

func (o object) encode() rawJSON {
	fields := make(map[string]json.RawMessage, len(o))
	for key, value := range o {
		fields[key] = json.RawMessage(value)
	}
	text, _ := json.Marshal(fields) // each value was decoded from valid JSON
	return text
}

// clip keeps a value that is quoted in a message to one short line.
func clip[T string | rawJSON](value T) string {
	const most = 200
	s := string(value[:min(len(value), most)])
	if len(value) > most {
		s = strings.ToValidUTF8(s, "") + "..."
	}
	return strings.Join(strings.Fields(s), " ")
}

// skipped is a list item that takes no memory.
type skipped struct{}

func (*skipped) UnmarshalJSON([]byte) error { return nil }

type decodable interface {
	object | []rawJSON | []skipped | string | bool | []*types.Route
}

// decode returns the zero value for an absent key.
func decode[T decodable](key string, raw rawJSON, want string) (T, error) {
	var value T
	if raw == nil {
		return value, nil
	}
	if err := json.Unmarshal(raw, &value); err != nil {
		if mismatch := new(*json.UnmarshalTypeError); !errors.As(err, mismatch) {
			want = clip(err.Error())
		}
		return value, invalid(key, raw, want)
	}
	return value, nil
}

func asObject(key string, raw rawJSON) (object, error) {
	return decode[object](key, raw, "want an object")
}

// checkLength refuses a list of more than limit items, without storing them.
func checkLength(key string, raw rawJSON, limit int) error {
	if len(raw) <= 2*limit { // each item takes a byte and a comma
		return nil
	}
	if items, _ := decode[[]skipped](key, raw, ""); len(items) > limit {
		return refuse(key, fmt.Sprintf("%s has %d entries; the limit is %d", key, len(items), limit), "")
	}
	return nil
}

func asList(key string, raw rawJSON, limit int) ([]rawJSON, error) {
	if err := checkLength(key, raw, limit); err != nil {
		return nil, err
	}
	return decode[[]rawJSON](key, raw, "want a list")
}

func asString(key string, raw rawJSON) (string, error) {
	// Most strings have no escapes, and the decoder costs a microsecond a call.
	if n := len(raw); n >= 2 && raw[0] == '"' &&
		!strings.ContainsFunc(string(raw[1:n-1]), func(r rune) bool { return r == '\\' || r > '~' }) {
		return string(raw[1 : n-1]), nil
	}
	return decode[string](key, raw, "want a string")
}
