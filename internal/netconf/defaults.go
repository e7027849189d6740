package netconf

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// DefaultsFile gives settings to the networks whose CNI config is written by something else.
const DefaultsFile = "/etc/cni/ipam-local/defaults.json"

// maxDefaults is far above a file with a thousand networks.
const maxDefaults = 1 << 20

// Defaults is a checked [DefaultsFile]. The zero value sets nothing.
type Defaults struct {
	top      object
	networks map[ident.Network]object
}

// IsEmpty reports whether it sets nothing.
func (d Defaults) IsEmpty() bool { return len(d.top) == 0 }

func (d Defaults) get(network ident.Network, key string) (rawJSON, Origin) {
	if raw := d.networks[network].get(key); raw != nil {
		return raw, FromNetwork
	} else if raw := d.top.get(key); raw != nil {
		return raw, FromDefaults
	}
	return nil, BuiltIn
}

// DefaultsError is one thing that is wrong with a defaults file.
type DefaultsError struct {
	*Fault
	// Line is 0 if the whole file is at fault.
	Line int
	// Unknown is set if the key is not one of Known.
	Unknown string
	Known   []string
}

func (e DefaultsError) Error() string {
	return fmt.Sprintf("line %d: %s", e.Line, strings.TrimPrefix(e.Key+": "+e.What, ": "))
}

// ReadDefaults reads the node's file, if there is one. With any error it returns none of it.
func ReadDefaults() (Defaults, []DefaultsError) {
	text, err := textfile.Read(DefaultsFile, maxDefaults)
	if os.IsNotExist(err) {
		return Defaults{}, nil
	} else if err != nil {
		return Defaults{}, []DefaultsError{{Fault: &Fault{What: err.Error(), Want: "make it a file that can be read"}}}
	}
	return ParseDefaults(text)
}

// ParseDefaults is [ReadDefaults] for a file's text.
func ParseDefaults(text []byte) (d Defaults, errs []DefaultsError) {
	if len(bytes.TrimSpace(text)) == 0 {
		return d, nil
	}
	lineAt := func(offset int) int { return 1 + bytes.Count(bytes.TrimRight(text[:offset], "\n"), []byte("\n")) }
	if bad, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(skipped))); ok {
		fault := &Fault{What: bad.Error(), Want: "mend the JSON"}
		return d, []DefaultsError{{Fault: fault, Line: lineAt(min(int(bad.Offset), len(text)))}}
	}
	// Each value shares text's bytes, so its capacity tells where it starts.
	lineOf := func(raw rawJSON) int { return lineAt(min(max(cap(text)-cap(raw), 0)+1, len(text))) }
	note := func(key string, raw rawJSON, err error) {
		if e, ok := errors.AsType[*Error](err); ok {
			errs = append(errs, DefaultsError{Fault: &Fault{key, e.What, e.Want}, Line: lineOf(raw)})
		}
	}
	settings := func(prefix string, raw rawJSON, otherKeys ...string) object {
		fields, err := asObject("", raw)
		note(strings.TrimSuffix(prefix, "."), raw, err)
		known := append(TuningKeys(), otherKeys...)
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			i := slices.IndexFunc(tunables[:], func(t tunable) bool { return strings.EqualFold(t.key, name) })
			if i >= 0 {
				note(prefix+name, fields[name], tunables[i].read(new(Tuning), fields.get(name)))
			} else if !containsFold(known, name) {
				fault := &Fault{prefix + clip(name), "there is no such key", "write only " + strings.Join(known, ", ")}
				errs = append(errs, DefaultsError{fault, lineOf(fields[name]), name, known})
			}
		}
		return fields
	}
	d.top, d.networks = settings("", text, "networks"), map[ident.Network]object{}
	networks, err := asObject("networks", d.top.get("networks"))
	note("networks", d.top.get("networks"), err)
	for _, name := range slices.Sorted(maps.Keys(networks)) {
		d.networks[ident.Network(name)] = settings("networks."+clip(name)+".", networks[name])
	}
	if len(errs) > 0 {
		return Defaults{}, errs
	}
	return d, nil
}

// For returns the settings of a network whose config sets none.
func (d Defaults) For(network ident.Network) Tuning {
	t, _ := readTuning(nil, d, network)
	return t
}
