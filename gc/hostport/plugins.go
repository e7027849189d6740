package hostport

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// This file picks the plugins that get the DEL, and writes their config.

// object is a JSON object whose values stay as they were written.
type object map[string]json.RawMessage

// plugin is one of a network's list.
type plugin struct {
	Type         string
	Capabilities struct{ PortMappings bool }

	keys object
}

// portPlugins returns the chained plugins that declare portMappings, in the order of the ADD.
//
// It never returns a list's first plugin, whose DEL undoes the whole attachment. Multus is such a plugin,
// and each of its delegates has a cache entry of its own.
func portPlugins(cached *cachefile.File, confDirs []string) (plugins []plugin) {
	var list struct {
		Type                   string
		Plugins                []json.RawMessage
		LoadOnlyInlinedPlugins bool
	}
	if json.Unmarshal(cached.Config, &list) != nil || (list.Type != "" && list.Plugins == nil) {
		return nil
	}
	if !list.LoadOnlyInlinedPlugins {
		list.Plugins = append(list.Plugins, pluginsBeside(string(cached.Network), confDirs)...)
	}
	for i, text := range list.Plugins {
		var p plugin
		isWhole := json.Unmarshal(text, &p) == nil && json.Unmarshal(text, &p.keys) == nil
		if i > 0 && isWhole && p.Capabilities.PortMappings {
			plugins = append(plugins, p)
		}
	}
	return plugins
}

// pluginsBeside returns those that libcni 1.3 adds to a list from CONFDIR/NETWORK, and leaves out of its cache.
func pluginsBeside(network string, confDirs []string) (plugins []json.RawMessage) {
	for _, dir := range confDirs {
		files, _ := os.ReadDir(filepath.Join(dir, network)) // most networks have no such directory
		files = slices.DeleteFunc(files, func(f os.DirEntry) bool { return filepath.Ext(f.Name()) != ".conf" })
		for _, file := range files {
			text, _ := textfile.Read(filepath.Join(dir, network, file.Name()), netconf.MaxSize) // libcni could not load it either
			plugins = append(plugins, text)
		}
		if len(plugins) > 0 {
			break
		}
	}
	return plugins
}

// configFor adds to the plugin's own keys what a runtime would. The version is the cached result's, since the
// plugin has taken that once. The config may list newer ones that it does not know.
func (p plugin) configFor(cached *cachefile.File) object {
	config := maps.Clone(p.keys)
	config["name"], _ = json.Marshal(cached.Network) // text always encodes
	config["cniVersion"], _ = json.Marshal(cached.CNIVersion)
	config["runtimeConfig"], _ = json.Marshal(object{"portMappings": cached.CapabilityArgs["portMappings"]})
	if cached.CNIVersion >= "0.4.0" { // earlier versions pass no result to a DEL
		config["prevResult"] = cached.Result
	}
	return config
}
