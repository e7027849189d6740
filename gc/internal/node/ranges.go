package node

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/cnicache"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/store"
)

// Ranges is a network's settings and where they were found. Without a Source,
// nothing is known.
type Ranges struct {
	netconf.Settings
	Source string
}

// config is a user of host-local's files in a CNI config file.
type config struct {
	netconf.Usage
	file string
}

// readConfigs reads what libcni would. One broken file does not hide the others.
func readConfigs(dir string) (configs []config, warnings []error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		warnings = append(warnings, err)
	}
	for _, entry := range entries {
		if entry.IsDir() || !slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(entry.Name())) {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		data, err := textfile.Read(path, netconf.MaxSize)
		var uses []netconf.Usage
		if err == nil {
			uses, err = netconf.Uses(data)
		}
		if err != nil {
			warnings = append(warnings, fmt.Errorf("passing over %s: %w", path, err))
		}
		for _, use := range uses {
			configs = append(configs, config{use, path})
		}
	}
	return configs, warnings
}

// lastAdd returns what our last ADD noted, if anything.
func lastAdd(s *store.Store) Ranges {
	saved, ok := netconf.DecodeSettings(s.Settings())
	if !ok {
		return Ranges{Settings: saved}
	}
	return Ranges{saved, "the last ADD"}
}

// findRanges prefers what the last ADD used. host-local leaves no such note, so while
// it serves a network, the ranges come from the config.
func findRanges(s *store.Store, last Ranges, configs []config, cache []gc.CacheEntry) Ranges {
	if last.Source == "" {
		return configuredRanges(s, configs, cache)
	}
	if s.LastAddUnrecorded() {
		if configured := configuredRanges(s, configs, cache); configured.Source != "" {
			return configured
		}
	}
	return last
}

func configuredRanges(s *store.Store, configs []config, cache []gc.CacheEntry) Ranges {
	for _, c := range configs {
		if c.Network == s.Network() && sameDir(c.DataDir, s.DataDir()) {
			if ranges, ok := rangesOf(c.Usage, nil, c.file); ok {
				return ranges
			}
		}
	}
	// Only the cache has ranges that the runtime passes with each call.
	if i := slices.IndexFunc(cache, func(e gc.CacheEntry) bool { return e.Network == s.Network() && e.DataDir != "" }); i >= 0 {
		if f, err := cnicache.Read(cache[i].File); err == nil {
			uses, _ := netconf.Uses(f.Config)
			for _, use := range uses {
				if ranges, ok := rangesOf(use, f.CapabilityArgs["ipRanges"], "libcni's cache"); ok {
					return ranges
				}
			}
		}
	}
	return Ranges{}
}

func rangesOf(use netconf.Usage, ipRanges []byte, source string) (Ranges, bool) {
	settings, err := use.Settings(ipRanges)
	if !use.Ours { // host-local knows none of these keys
		settings.Cooldown, settings.Policy = 0, ""
		for i := range settings.Sets {
			settings.Sets[i].Exclude = nil
		}
	}
	return Ranges{settings, source}, err == nil && len(settings.Sets) > 0
}
