package netconf

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// value is a key's JSON, which is decoded only when it is needed. So DEL never trips over a range,
// and each error can name its key. It is nil for a key that is absent or null.
type value []byte

// UnmarshalJSON makes no copy, since nobody changes a config's bytes and a config may have 16 MiB.
func (v *value) UnmarshalJSON(data []byte) error {
	if string(data) != null {
		*v = data
	}
	return nil
}

// text returns "" for anything but a string.
func (v value) text() string {
	text, _ := asString("", v)
	return text
}

func (v value) isTrue() bool { return string(v) == "true" }

// These are the keys that we read. encoding/json ignores their case, for us as for host-local.
type (
	// pluginKeys are those of a network config, or of one plugin in its list.
	pluginKeys struct {
		Name, CNIVersion, Type, Capabilities value
		Plugins, Delegate, Delegates         value
		IPAM, Args                           merged
		RuntimeConfig                        alwaysMerged
		// These are of bridge, of macvlan and its like, and of flannel and Multus.
		Bridge, VLAN, IsGateway, IsDefaultGateway, ForceAddress value
		Master, VLANID, LinkInContainer                         value
		SubnetFile, DataDir, BinDir, CNIDir                     value

		whole value
	}
	ipamKeys struct {
		rangeKeys
		tuningKeys
		Type, DataDir, ResolvConf                              value
		Ranges                                                 merged
		Routes                                                 replaced
		Exclude, RequestOnly, StatusFailsWhenFull, SharedRange optional
	}
	rangeKeys struct {
		Subnet                        value
		RangeStart, RangeEnd, Gateway replaced
	}
	tuningKeys struct{ Cooldown, CooldownPolicy, Sticky, History, Reclaim, LockTimeout optional }
	// callKeys are those of runtimeConfig, capabilities, args and args.cni.
	callKeys struct {
		IPRanges, CNI merged
		IPs           replaced
	}
	routeKeys struct{ Dst, GW, Scope value }

	// anyKeys is for a reader that wants the keys that we do not know too.
	anyKeys map[string]value
)

type object interface {
	pluginKeys | ipamKeys | rangeKeys | tuningKeys | callKeys | routeKeys | gcKeys | anyKeys
}

type list interface {
	[]value | []json.RawMessage | []skipped | []*types.Route
}

// skipped is a list item that takes no memory.
type skipped struct{}

func (*skipped) UnmarshalJSON([]byte) error { return nil }

// decode returns the zero value for an absent key. want says what would be right.
func decode[T object | list | string | bool](key string, v value, want string) (T, error) {
	var decoded T
	if v == nil {
		return decoded, nil
	}
	err := json.Unmarshal(v, &decoded)
	if _, isWrongType := errors.AsType[*json.UnmarshalTypeError](err); isWrongType {
		return decoded, invalid(key, v, want)
	}
	if err != nil {
		return decoded, invalid(key, v, clip(err.Error()))
	}
	return decoded, nil
}

func asString(key string, v value) (string, error) { return decode[string](key, v, "want a string") }

func asObject[T object](key string, v value) (T, error) { return decode[T](key, v, "want an object") }

// keysOf is asObject for a reader that takes anything else for an empty object.
func keysOf[T object](v value) T {
	keys, _ := asObject[T]("", v)
	return keys
}

func asPlugin(key string, v value) (pluginKeys, error) {
	plugin, err := asObject[pluginKeys](key, v)
	plugin.whole = v
	return plugin, err
}

func asList(key string, v value, limit int) ([]value, error) {
	if err := checkLength(key, v, limit); err != nil {
		return nil, err
	}
	return decode[[]value](key, v, "want a list")
}

// checkLength refuses a list of more than limit items, without storing them.
func checkLength(key string, v value, limit int) error {
	if items, _ := decode[[]skipped](key, v, ""); len(items) > limit {
		return refuse(key, fmt.Sprintf("%s has %d entries; the limit is %d", key, len(items), limit), "")
	}
	return nil
}

// clip keeps a value that is quoted in a message to one short line.
func clip[T string | value](text T) string {
	const most = 200
	s := string(text[:min(len(text), most)])
	if len(text) > most {
		s = strings.ToValidUTF8(s, "") + "..."
	}
	return strings.Join(strings.Fields(s), " ")
}
