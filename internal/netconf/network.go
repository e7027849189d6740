package netconf

import (
	"encoding/json"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Usage is a plugin of a network config that keeps its addresses in host-local's files.
type Usage struct {
	Network ident.Network
	DataDir string
	// Ours is whether the config names ipam-local. Under the name host-local,
	// it cannot tell which of the two is installed.
	Ours bool
	// Named is false if the ipam object has no type, and the plugin's default is unknown.
	Named bool

	plugin object
}

// Uses finds the users of host-local's files in a .conf or a .conflist.
func Uses(data []byte) ([]Usage, error) {
	top, err := asObject("network config", data)
	if err != nil {
		return nil, err
	}
	name, err := asString("name", top.get("name"))
	if err != nil {
		return nil, err
	}
	listed, err := asList("plugins", top.get("plugins"))
	if err != nil {
		return nil, err
	}
	var uses []Usage
	for _, raw := range append(listed, data) {
		plugin, err := asObject("plugins", raw)
		if err != nil {
			return nil, err
		}
		ipam, err := asObject("ipam", plugin.get("ipam"))
		if err != nil {
			return nil, err
		}
		kind, err := asString("ipam.type", ipam.get("type"))
		if err != nil {
			return nil, err
		}
		if main, _ := asString("type", plugin.get("type")); main == "flannel" && kind == "" {
			kind = "host-local"
		}
		use := Usage{Network: ident.Network(name), Ours: kind == "ipam-local", Named: kind != "", plugin: plugin}
		if (ipam == nil && !use.Named) || (use.Named && !use.Ours && kind != "host-local") {
			continue
		}
		if use.DataDir, err = dataDir(ipam); err != nil {
			return nil, err
		}
		uses = append(uses, use)
	}
	return uses, nil
}

// Settings reads the plugin's ranges, with those that the runtime passed, if any.
func (u Usage) Settings(ipRanges json.RawMessage) (Settings, error) {
	ipam, err := asObject("ipam", u.plugin.get("ipam"))
	if err != nil {
		return Settings{}, err
	}
	var c Config
	if c.Sets, err = rangeSets(ipam, object{"ipRanges": ipRanges}, "1.0.0"); err != nil {
		return Settings{}, err
	}
	err = c.readOptions(ipam)
	return c.Settings, err
}
