// Package netconf reads the IPAM part of a CNI network config and normalises it
// once, for the plugin and for ipam-gc's reports.
package netconf

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// Defaults of the keys that host-local lacks.
const (
	DefaultCooldown    = 30 * time.Second
	DefaultLockTimeout = 30 * time.Second
)

// Limits, far above any real config, so that a wrong one is refused quickly.
const (
	// MaxSize leaves room for a GC call that lists 100,000 attachments.
	MaxSize = 16 << 20
	// MaxRanges counts all range sets together. Overlaps are checked pairwise.
	MaxRanges = 1024
	// MaxExcludes bounds the settings that every ADD compares and stores.
	MaxExcludes = 65536
)

// Policy says what ADD does when only cooling addresses remain.
type Policy string

// The values of cooldownPolicy.
const (
	Strict     Policy = "strict"
	BestEffort Policy = "bestEffort"
)

// Location is all that DEL, CHECK and GC need: where the reservations are.
type Location struct {
	Network     ident.Network
	DataDir     string
	LockTimeout time.Duration
}

// Config is a checked network config.
type Config struct {
	Location
	Settings
	CNIVersion          string
	Routes              []*types.Route
	ResolvConf          string
	Requested           []netip.Addr
	Reclaim             bool
	StatusFailsWhenFull bool
}

// Settings is the part of a config that decides which addresses can be had.
type Settings struct {
	Sets     []iprange.Set
	Cooldown time.Duration
	Policy   Policy
}

// Error is a config that cannot be used. Msg is host-local's message, where
// host-local has one.
type Error struct{ Msg, Details string }

func (e *Error) Error() string {
	if e.Details == "" {
		return e.Msg
	}
	return e.Msg + "; " + e.Details
}

// invalid names a key, its value and what would be right.
func invalid(key string, value json.RawMessage, want string) *Error {
	return &Error{Msg: fmt.Sprintf("invalid %s %s: %s", key, clip(string(value)), want)}
}

// clip keeps a value that is quoted in a message to one short line.
func clip(s string) string {
	const most = 200
	if len(s) > most {
		s = strings.ToValidUTF8(s[:most], "") + "..."
	}
	return strings.Join(strings.Fields(s), " ")
}

// object is a JSON object whose values are decoded only when they are asked
// for. So DEL never trips over a range, and each error can name its key.
type object map[string]json.RawMessage

// get ignores the case of key, as host-local's decoder does. Null is absent.
func (o object) get(key string) json.RawMessage {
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

type decodable interface {
	object | []json.RawMessage | string | bool | []*types.Route
}

// decode returns the zero value for an absent key.
func decode[T decodable](key string, raw json.RawMessage, want string) (T, error) {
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

func asObject(key string, raw json.RawMessage) (object, error) {
	return decode[object](key, raw, "want an object")
}

func asList(key string, raw json.RawMessage) ([]json.RawMessage, error) {
	return decode[[]json.RawMessage](key, raw, "want a list")
}

func asString(key string, raw json.RawMessage) (string, error) {
	return decode[string](key, raw, "want a string")
}

// document is a config with its location read and the rest untouched.
type document struct {
	Location
	top, ipam object
}

func open(data []byte) (doc document, err error) {
	if doc.top, err = asObject("network config", data); err != nil {
		return doc, err
	}
	if doc.ipam, err = asObject("ipam", doc.top.get("ipam")); err != nil {
		return doc, err
	}
	if doc.ipam == nil {
		return doc, &Error{Msg: "IPAM config missing 'ipam' key"}
	}
	name, err := asString("name", doc.top.get("name"))
	if err != nil {
		return doc, err
	}
	doc.Network = ident.Network(name)
	doc.DataDir, err = dataDir(doc.ipam)
	return doc, err
}

func dataDir(ipam object) (string, error) {
	dir, err := asString("ipam.dataDir", ipam.get("dataDir"))
	return cmp.Or(dir, ident.DefaultDataDir), err
}

// Locate reads only where the reservations are. Nothing else in a config may
// stand in the way of a DEL, so a bad lockTimeout falls back to the default.
func Locate(data []byte) (Location, error) {
	doc, err := open(data)
	if err != nil {
		return Location{}, err
	}
	if doc.LockTimeout, err = duration(doc.ipam, "lockTimeout", DefaultLockTimeout); err != nil {
		doc.LockTimeout = DefaultLockTimeout
	}
	return doc.Location, nil
}

// Parse checks a whole config. It may have no ranges: only ADD needs them.
func Parse(data []byte) (*Config, error) {
	doc, err := open(data)
	if err != nil {
		return nil, err
	}
	c := &Config{Location: doc.Location}
	if c.CNIVersion, err = asString("cniVersion", doc.top.get("cniVersion")); err != nil {
		return nil, err
	}
	runtimeConfig, err := asObject("runtimeConfig", doc.top.get("runtimeConfig"))
	if err != nil {
		return nil, err
	}
	if c.Requested, err = requested(doc.top, runtimeConfig); err != nil {
		return nil, err
	}
	if c.Sets, err = rangeSets(doc.ipam, runtimeConfig, c.CNIVersion); err != nil {
		return nil, err
	}
	if err := c.readOptions(doc.ipam); err != nil {
		return nil, err
	}
	return c, nil
}
