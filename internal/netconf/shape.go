package netconf

import (
	"cmp"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Shape is what a config is at its top, whatever IPAM it uses.
type Shape struct {
	Name    ident.Network
	Version string
	// IsList and IsPlugin are whether it has the key plugins, and the key type.
	IsList, IsPlugin bool
	// Plugins are the types that the runtime runs, and Main is the first of them.
	Plugins []string
	Main    string
}

// ShapeOf returns the zero Shape for what is no JSON object.
func ShapeOf(data []byte) Shape {
	top, _ := asObject("network config", data)
	s := Shape{
		Name: ident.Network(top.text("name")), Version: top.text("cniVersion"),
		IsList: top.get("plugins") != nil, IsPlugin: top.text("type") != "",
	}
	plugins, _ := asList("", top.get("plugins"), maxPlugins)
	for _, raw := range append(plugins, data) {
		if plugin, _ := asObject("", raw); plugin.text("type") != "" {
			s.Plugins, s.Main = append(s.Plugins, plugin.text("type")), cmp.Or(s.Main, plugin.text("type"))
		}
	}
	return s
}

// LooksLikeDefaults tells a defaults file from a network config.
func LooksLikeDefaults(data []byte) bool {
	top, _ := asObject("", data)
	has := func(key string) bool { return top.get(key) != nil }
	return slices.ContainsFunc(append(TuningKeys(), "networks"), has) &&
		!slices.ContainsFunc([]string{"cniVersion", "name", "type", "plugins", "ipam", "kind"}, has)
}
