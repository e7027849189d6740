package netconf

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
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

	plugin object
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
func Uses(data []byte) ([]Usage, error) {
	top, err := asObject("network config", data)
	if err != nil {
		return nil, err
	}
	return usesInNetwork(top, Usage{}, 0)
}

// UsesAs is [Uses] for a config that may leave its name, and so its network's, to
// something else: a NetworkAttachmentDefinition, or the list that it is a plugin of.
func UsesAs(name ident.Network, data []byte) ([]Usage, error) {
	top, err := asObject("network config", data)
	if err != nil {
		return nil, err
	}
	return usesInNetwork(top, Usage{Network: name}, 0)
}

// Others returns the plugins of a config that name another IPAM, or none.
func Others(data []byte) []Usage {
	top, _ := asObject("network config", data)
	others, _ := usesInNetwork(top, Usage{wantsOthers: true}, 0)
	return others
}

// NameOf returns the name of the network that a config is for, or "".
func NameOf(data []byte) ident.Network {
	top, _ := asObject("network config", data)
	return ident.Network(top.text("name"))
}

func usesInNetwork(top object, outer Usage, depth int) ([]Usage, error) {
	name, err := asString(outer.Key+"name", top.get("name"))
	if err != nil {
		return nil, err
	}
	outer.Network = cmp.Or(ident.Network(name), outer.Network)
	outer.CNIVersion = cmp.Or(top.text("cniVersion"), outer.CNIVersion)
	uses, err := usesInList(top, "plugins", outer,
		func(plugin object, inner Usage) ([]Usage, error) { return usesInPlugin(plugin, inner, depth) })
	if err != nil {
		return nil, err
	}
	own, err := usesInPlugin(top, outer, depth)
	return append(uses, own...), err
}

func usesInList(
	parent object, key string, outer Usage, find func(object, Usage) ([]Usage, error),
) (uses []Usage, err error) {
	list, err := asList(outer.Key+key, parent.get(key), maxPlugins)
	if err != nil {
		return nil, err
	}
	for i, raw := range list {
		inner := outer
		inner.Key += key + "[" + strconv.Itoa(i) + "]."
		item, err := asObject(strings.TrimSuffix(inner.Key, "."), raw)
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

func usesInPlugin(plugin object, use Usage, depth int) (uses []Usage, err error) {
	if depth < maxNesting {
		// Each of Multus's delegates is a network of its own.
		uses, err = usesInList(plugin, "delegates", use,
			func(network object, inner Usage) ([]Usage, error) { return usesInNetwork(network, inner, depth+1) })
		if err != nil {
			return nil, err
		}
		if delegate, _ := asObject("delegate", plugin.get("delegate")); delegate.get("ipam") != nil {
			use.Key += "delegate."
			found, err := usesInPlugin(delegate, use, depth+1)
			return append(uses, found...), err
		}
	}
	ipam, err := asObject(use.Key+"ipam", plugin.get("ipam"))
	if err != nil {
		return nil, err
	}
	kind, err := asString(use.Key+"ipam.type", ipam.get("type"))
	if err != nil {
		return nil, err
	}
	if use.Main = plugin.text("type"); use.Main == "flannel" && kind == "" {
		kind = "host-local"
	}
	use.Ours, use.Named, use.plugin = kind == "ipam-local", kind != "", plugin
	isOther := (ipam == nil && !use.Named) || (use.Named && !use.Ours && kind != "host-local")
	if isOther != use.wantsOthers {
		return uses, nil
	}
	if use.DataDir, err = dataDir(ipam); err != nil {
		return nil, err
	}
	use.Certain = use.Named && (ipam.text("dataDir") != "" || passesIPAMOn(use.Main))
	if use.Main == "antrea" && ipam.text("dataDir") == "" {
		use.DataDir, use.Certain = platform.AntreaDataDir, true
	}
	return append(uses, use), nil
}

// FlannelFiles returns where a flannel plugin reads its subnet and saves each ADD's config.
func (u Usage) FlannelFiles() (subnetFile, savedDir string) {
	return cmp.Or(u.plugin.text("subnetFile"), platform.FlannelSubnetFile),
		cmp.Or(u.plugin.text("dataDir"), platform.FlannelSavedDir)
}

// MultusCacheDir returns where a Multus config keeps its delegates' cache, if it says.
func MultusCacheDir(data []byte) string {
	top, _ := asObject("network config", data)
	return top.text("cniDir")
}

// MultusBinDir returns where a Multus config looks for plugins before the runtime's directories, or "".
func MultusBinDir(data []byte) string {
	top, _ := asObject("network config", data)
	plugins, _ := asList("", top.get("plugins"), maxPlugins)
	for _, raw := range append(plugins, data) {
		if plugin, _ := asObject("", raw); strings.HasPrefix(plugin.text("type"), "multus") {
			return cmp.Or(plugin.text("binDir"), platform.BinDir)
		}
	}
	return ""
}

// The subnets that Calico replaces by the node's pod CIDRs, in any case of letters.
const (
	podCIDRv4 = `"usepodcidr"`
	podCIDRv6 = `"usepodcidripv6"`
)

// NeedsPodCIDRs reports whether the ranges are filled in only as each call is made.
func (u Usage) NeedsPodCIDRs() bool {
	ipam := bytes.ToLower(u.plugin.get("ipam"))
	return u.Main == "flannel" || bytes.Contains(ipam, []byte(podCIDRv4)) || bytes.Contains(ipam, []byte(podCIDRv6))
}

// ipamWith returns the ipam object as the main plugin would pass it on.
func (u Usage) ipamWith(podCIDRs []netip.Prefix) (object, error) {
	ipam, err := asObject("ipam", u.plugin.get("ipam"))
	if err != nil || len(podCIDRs) == 0 {
		return ipam, err
	}
	if ipam == nil {
		ipam = object{}
	}
	var sets []string
	for _, cidr := range podCIDRs {
		placeholder := podCIDRv6
		if cidr.Addr().Is4() {
			placeholder = podCIDRv4
		}
		for key, value := range ipam {
			ipam[key] = replaceFold(value, placeholder, strconv.Quote(cidr.String()))
		}
		sets = append(sets, `[{"subnet":"`+cidr.String()+`"}]`)
	}
	if u.Main == "flannel" {
		ipam["ranges"] = rawJSON("[" + strings.Join(sets, ",") + "]")
	}
	return ipam, nil
}

func replaceFold(text rawJSON, old, replacement string) (replaced rawJSON) {
	for i := 0; i < len(text); i++ {
		if end := i + len(old); text[i] == '"' && end <= len(text) && bytes.EqualFold(text[i:end], []byte(old)) {
			replaced, i = append(replaced, replacement...), end-1
		} else {
			replaced = append(replaced, text[i])
		}
	}
	return replaced
}

// Settings reads the plugin's ranges. ipRanges are those that the runtime passed, and
// podCIDRs those that flannel or Calico would fill in. Either may be nil.
func (u Usage) Settings(ipRanges []byte, podCIDRs []netip.Prefix, defaults Defaults) (Settings, error) {
	ipam, err := u.ipamWith(podCIDRs)
	if err != nil {
		return Settings{}, err
	}
	c := Config{Location: Location{Network: u.Network}, Settings: Settings{Link: u.Attachment().Link}}
	if c.Sets, err = rangeSets(ipam, object{"ipRanges": ipRanges}, "1.0.0"); err != nil {
		return Settings{}, err
	}
	if err := firstError(c.readOurKeys(ipam, defaults)); err != nil && u.Ours { // host-local ignores them
		return Settings{}, err
	}
	return c.Settings, nil
}

// AsCalled returns the config that the IPAM plugin would get, but with another data directory.
// Documentation prefixes stand in for ranges that only a real call brings.
func (u Usage) AsCalled(dataDir string, podCIDRs []netip.Prefix) []byte {
	if len(podCIDRs) == 0 {
		podCIDRs = samplePodCIDRs()
	}
	ipam, _ := u.ipamWith(podCIDRs)
	call, fields := maps.Clone(u.plugin), maps.Clone(ipam)
	if fields == nil {
		fields = object{}
	}
	maps.DeleteFunc(fields, func(key string, _ rawJSON) bool { return strings.EqualFold(key, "dataDir") })
	maps.DeleteFunc(call, func(key string, _ rawJSON) bool {
		return containsFold([]string{"ipam", "name", "cniVersion"}, key)
	})
	text := func(s string) rawJSON { quoted, _ := json.Marshal(s); return quoted }
	fields["dataDir"], fields["type"] = text(dataDir), text("host-local")
	call["name"], call["cniVersion"], call["ipam"] = text(string(u.Network)), text(u.CNIVersion), fields.encode()
	if u.takesRuntimeRanges() {
		call["runtimeConfig"] = rawJSON(`{"ipRanges":[[{"subnet":"192.0.2.0/24"}]]}`)
	}
	return call.encode()
}

func samplePodCIDRs() []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/64")}
}
