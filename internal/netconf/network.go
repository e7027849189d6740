package netconf

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/platform"
)

const (
	// maxPlugins and maxNesting are far beyond any real config.
	maxPlugins = 1024
	maxNesting = 8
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
	// Certain is whether DataDir is more than a guess. A plugin that we do not
	// know may give its IPAM a dataDir that the config does not show.
	Certain bool
	// Main is the type of the plugin that calls the IPAM.
	Main string
	// Key leads from the top of the file to that plugin, as in "plugins[0].".
	Key string
	// CNIVersion is the network's.
	CNIVersion string

	plugin pluginKeys
	ipam   ipamKeys
	// wantsOthers makes a search return the plugins that it would otherwise leave out.
	wantsOthers bool
}

// passesIPAMOn reports whether a main plugin is known to leave ipam.dataDir as it is.
func passesIPAMOn(main string) bool {
	return slices.Contains([]string{"bridge", "ptp", "macvlan", "ipvlan", "vlan", "host-device", "tap", "dummy",
		"flannel", "calico", "sriov"}, main)
}

// Uses finds the users of host-local's files in a .conf or a .conflist, those nested
// under "delegate" or "delegates" included.
func Uses(data []byte) ([]Usage, error) { return UsesAs("", data) }

// UsesAs is [Uses] for a config that may leave its name, and so its network's, to
// something else: a NetworkAttachmentDefinition, or the list that it is a plugin of.
func UsesAs(name ident.Network, data []byte) ([]Usage, error) {
	top, err := asPlugin("network config", data)
	if err != nil {
		return nil, err
	}
	return usesInNetwork(top, Usage{Network: name}, 0)
}

// Others returns the plugins of a config that name another IPAM, or none.
func Others(data []byte) []Usage {
	top, _ := asPlugin("network config", data)
	others, _ := usesInNetwork(top, Usage{wantsOthers: true}, 0)
	return others
}

// NameOf returns the name of the network that a config is for, or "".
func NameOf(data []byte) ident.Network {
	top, _ := asPlugin("network config", data)
	return ident.Network(top.Name.text())
}

func usesInNetwork(top pluginKeys, outer Usage, depth int) ([]Usage, error) {
	name, err := asString(outer.Key+"name", top.Name)
	if err != nil {
		return nil, err
	}
	outer.Network = cmp.Or(ident.Network(name), outer.Network)
	outer.CNIVersion = cmp.Or(top.CNIVersion.text(), outer.CNIVersion)
	uses, err := usesInList("plugins", top.Plugins, outer,
		func(plugin pluginKeys, inner Usage) ([]Usage, error) { return usesInPlugin(plugin, inner, depth) })
	if err != nil {
		return nil, err
	}
	own, err := usesInPlugin(top, outer, depth)
	return append(uses, own...), err
}

func usesInList(
	key string, v value, outer Usage, find func(pluginKeys, Usage) ([]Usage, error),
) (uses []Usage, err error) {
	list, err := asList(outer.Key+key, v, maxPlugins)
	if err != nil {
		return nil, err
	}
	for i, raw := range list {
		inner := outer
		inner.Key += key + "[" + strconv.Itoa(i) + "]."
		item, err := asPlugin(strings.TrimSuffix(inner.Key, "."), raw)
		if err != nil {
			return nil, err
		}
		found, err := find(item, inner)
		if err != nil {
			return nil, err
		}
		uses = append(uses, found...)
	}
	return uses, nil
}

func usesInPlugin(plugin pluginKeys, use Usage, depth int) (uses []Usage, err error) {
	if depth < maxNesting {
		// Each of Multus's delegates is a network of its own.
		uses, err = usesInList("delegates", plugin.Delegates, use,
			func(network pluginKeys, inner Usage) ([]Usage, error) { return usesInNetwork(network, inner, depth+1) })
		if err != nil {
			return nil, err
		}
		if delegate, _ := asPlugin("delegate", plugin.Delegate); delegate.IPAM.value != nil {
			use.Key += "delegate."
			found, err := usesInPlugin(delegate, use, depth+1)
			return append(uses, found...), err
		}
	}
	ipam, err := asObject[ipamKeys](use.Key+"ipam", plugin.IPAM.value)
	if err != nil {
		return nil, err
	}
	kind, err := asString(use.Key+"ipam.type", ipam.Type)
	if err != nil {
		return nil, err
	}
	use.plugin, use.ipam, use.Main = plugin, ipam, plugin.Type.text()
	if use.Main == "flannel" && kind == "" {
		kind = "host-local"
	}
	use.Ours, use.Named = kind == "ipam-local", kind != ""
	isOther := (plugin.IPAM.value == nil && !use.Named) || (use.Named && !use.Ours && kind != "host-local")
	if isOther != use.wantsOthers {
		return uses, nil
	}
	if use.DataDir, err = dataDir(ipam); err != nil {
		return nil, err
	}
	use.Certain = use.Named && (ipam.DataDir.text() != "" || passesIPAMOn(use.Main))
	if use.Main == "antrea" && ipam.DataDir.text() == "" {
		use.DataDir, use.Certain = platform.AntreaDataDir, true
	}
	return append(uses, use), nil
}

// FlannelFiles returns where a flannel plugin reads its subnet and saves each ADD's config.
func (u Usage) FlannelFiles() (subnetFile, savedDir string) {
	return cmp.Or(u.plugin.SubnetFile.text(), platform.FlannelSubnetFile),
		cmp.Or(u.plugin.DataDir.text(), platform.FlannelSavedDir)
}

// FlannelDelegate returns the type of the plugin that a flannel plugin runs.
func (u Usage) FlannelDelegate() string {
	return cmp.Or(keysOf[pluginKeys](u.plugin.Delegate).Type.text(), "bridge")
}

// MultusCacheDir returns where a Multus config keeps its delegates' cache, if it says.
func MultusCacheDir(data []byte) string {
	top, _ := asPlugin("network config", data)
	return top.CNIDir.text()
}

// MultusBinDir returns where a Multus config looks for plugins before the runtime's directories, or "".
func MultusBinDir(data []byte) string {
	top, _ := asPlugin("network config", data)
	plugins, _ := asList("", top.Plugins, maxPlugins)
	for _, raw := range append(plugins, data) {
		if plugin := keysOf[pluginKeys](raw); strings.HasPrefix(plugin.Type.text(), "multus") {
			return cmp.Or(plugin.BinDir.text(), platform.BinDir)
		}
	}
	return ""
}
