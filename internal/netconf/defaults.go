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
	top      tuningKeys
	networks map[ident.Network]tuningKeys
	hasKeys  bool
}

// IsEmpty reports whether it sets nothing.
func (d Defaults) IsEmpty() bool { return !d.hasKeys }

// get returns the value of the tunable at a place, or nil if the file has none.
func (d Defaults) get(network ident.Network, at int) (value, Origin) {
	if v := d.networks[network].inOrder()[at]; v != nil {
		return v, FromNetwork
	}
	if v := d.top.inOrder()[at]; v != nil {
		return v, FromDefaults
	}
	return nil, BuiltIn
}

// DefaultsError is one thing that is wrong with a defaults file.
type DefaultsError struct {
	*Fault
	// Line is 0 if it is unknown, or if the whole file is at fault.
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
	}
	if err != nil {
		return Defaults{}, []DefaultsError{{Fault: &Fault{What: err.Error(), Want: "make it a file that can be read"}}}
	}
	return ParseDefaults(text)
}

// ParseDefaults is [ReadDefaults] for a file's text.
func ParseDefaults(text []byte) (Defaults, []DefaultsError) {
	if len(bytes.TrimSpace(text)) == 0 {
		return Defaults{}, nil
	}
	file := defaultsFile{text: text}
	if bad, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(skipped))); ok {
		fault := &Fault{What: bad.Error(), Want: "mend the JSON"}
		return Defaults{}, []DefaultsError{{Fault: fault, Line: file.lineAt(int(bad.Offset))}}
	}
	d := Defaults{top: file.readSettings("", text, "networks"), networks: map[ident.Network]tuningKeys{}}
	for key, v := range keysOf[anyKeys](text) {
		d.hasKeys = true
		if !strings.EqualFold(key, "networks") {
			continue
		}
		networks, err := asObject[anyKeys]("networks", v)
		file.note("networks", v, err)
		for _, name := range slices.Sorted(maps.Keys(networks)) {
			d.networks[ident.Network(name)] = file.readSettings("networks."+clip(name)+".", networks[name])
		}
	}
	if len(file.errs) > 0 {
		return Defaults{}, file.errs
	}
	return d, nil
}

// defaultsFile gathers what is wrong with one.
type defaultsFile struct {
	text []byte
	errs []DefaultsError
}

// readSettings checks one object of the file. prefix leads to its keys.
func (f *defaultsFile) readSettings(prefix string, object value, otherKeys ...string) tuningKeys {
	fields, err := asObject[anyKeys]("", object)
	f.note(strings.TrimSuffix(prefix, "."), object, err)
	known := append(TuningKeys(), otherKeys...)
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		v := fields[name]
		at := slices.IndexFunc(tunables[:], func(t tunable) bool { return strings.EqualFold(t.key, name) })
		switch {
		case at >= 0:
			f.note(prefix+name, v, tunables[at].read(new(Tuning), v))
		case !containsFold(known, name):
			fault := &Fault{prefix + clip(name), "there is no such key", "write only " + strings.Join(known, ", ")}
			f.errs = append(f.errs, DefaultsError{fault, f.lineOf(v), name, known})
		}
	}
	return keysOf[tuningKeys](object)
}

// note ignores a nil error.
func (f *defaultsFile) note(key string, v value, err error) {
	if e, ok := errors.AsType[*Error](err); ok {
		f.errs = append(f.errs, DefaultsError{Fault: &Fault{key, e.What, e.Want}, Line: f.lineOf(v)})
	}
}

// lineOf returns 0 for a null. Any other value is a part of the text, so its capacity tells where it starts.
func (f *defaultsFile) lineOf(v value) int {
	if v == nil {
		return 0
	}
	return f.lineAt(cap(f.text) - cap(v) + 1)
}

func (f *defaultsFile) lineAt(offset int) int {
	before := bytes.TrimRight(f.text[:min(max(offset, 0), len(f.text))], "\n")
	return 1 + bytes.Count(before, []byte("\n"))
}

// For returns the settings of a network whose config sets none.
func (d Defaults) For(network ident.Network) Tuning {
	t, _ := readTuning(tuningKeys{}, d, network)
	return t
}
