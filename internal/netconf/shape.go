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
	top, _ := asPlugin("network config", data)
	s := Shape{
		Name: ident.Network(top.Name.text()), Version: top.CNIVersion.text(),
		IsList: top.Plugins != nil, IsPlugin: top.Type.text() != "",
	}
	plugins, _ := asList("", top.Plugins, maxPlugins)
	for _, raw := range append(plugins, data) {
		if plugin := keysOf[pluginKeys](raw); plugin.Type.text() != "" {
			s.Plugins, s.Main = append(s.Plugins, plugin.Type.text()), cmp.Or(s.Main, plugin.Type.text())
		}
	}
	return s
}

// LooksLikeDefaults tells a defaults file from a network config.
func LooksLikeDefaults(data []byte) bool {
	names := namesIn(data)
	has := func(key string) bool { return containsFold(names, key) }
	return slices.ContainsFunc(append(TuningKeys(), "networks"), has) &&
		!slices.ContainsFunc([]string{"cniVersion", "name", "type", "plugins", "ipam", "kind"}, has)
}
