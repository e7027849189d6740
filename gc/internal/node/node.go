// Package node finds a node's networks and plugins, and what is known of their ranges.
package node

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/cnicache"
	"github.com/ipamlocal/ipam-local/gc/cri"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/store"
)

// Search says where to look. A field that is set overrides what the runtime, the
// configs and the table of platforms would say.
type Search struct {
	DataDirs, BinDirs []string
	ConfDir, CacheDir string
	// Networks, if there are any, are the only ones wanted.
	Networks []store.Network
	// SharedRange, if it is set, leaves only the networks whose ADDs have used that IPAMRange.
	SharedRange ident.RangeName
	// Runtime is what the runtime said of itself, if it was asked.
	Runtime cri.Info
	Clock   store.Clock
}

// Node is what a search found.
type Node struct {
	Networks []Network
	Configs  []Config
	// ConfFiles are all the config files that were read, and ConfDirs where they were sought.
	ConfFiles []File
	ConfDirs  []string
	// Cache is what was in CacheDirs.
	Cache     []gc.CacheEntry
	CacheDirs []string
	// Plugins is where they are sought, as far as is known.
	Plugins swap.SearchPath
	// EveryBinDir adds those of the node's other engines, such as podman's beside a CRI runtime.
	EveryBinDir []string
	// PluginsAreCertain is whether the runtime or the admin has named those directories.
	PluginsAreCertain bool
	// Defaults are empty if the file has any of DefaultsErrors.
	Defaults       netconf.Defaults
	DefaultsErrors []netconf.DefaultsError
	Runtime        cri.Info
	// Warnings are about config files that were passed over.
	Warnings []error
}

// Network is a target, with its ranges if they could be found.
type Network struct {
	gc.Target
	Ranges
	// InConfig is whether a config file on the node names it.
	InConfig bool
	// others are the addresses of other shared ranges in its directory, if only one range is asked about.
	others iprange.Spans
}

// Shows reports false for an address that belongs to another range than the one which is asked about.
func (n Network) Shows(addr netip.Addr) bool {
	_, isOthers := n.others.Find(addr)
	return !isOthers
}

// narrowTo leaves the networks whose ADDs have used a shared range, each with that range's addresses.
// Two tenants' networks may have one name, and so one directory.
func narrowTo(name ident.RangeName, all []Network) (narrowed []Network) {
	for _, n := range all {
		isUsed := n.SharedRange == name
		var others []iprange.Span
		for _, saved := range netconf.DecodeSaved(n.Store.Settings()) {
			if saved.SharedRange == name {
				n.Settings, isUsed = saved, true
				continue
			}
			for _, set := range saved.Sets {
				others = slices.Concat(others, set.UsableSpans(), set.RequestOnly)
			}
		}
		if n.others = iprange.Merge(others); isUsed {
			narrowed = append(narrowed, n)
		}
	}
	return narrowed
}

// Targets returns the networks as a collector takes them.
func (n *Node) Targets() []gc.Target {
	targets := make([]gc.Target, len(n.Networks))
	for i, network := range n.Networks {
		targets[i] = network.Target
	}
	return targets
}

// networkDir is a network in a data directory.
type networkDir struct {
	dataDir string
	network store.Network
}

// discovery is what the configs and the cache say of each network.
type discovery struct {
	Search
	dirs    directories
	configs map[networkDir][]Config
	// cached has one entry for each network. One whose data directory is a guess is
	// under the directory "".
	cached map[networkDir]*gc.CacheEntry
	// unmade has, for each data directory, the networks that belong in it for certain.
	unmade map[string][]store.Network
	// enabled is whether ipam-local is in host-local's place.
	enabled  bool
	defaults netconf.Defaults
}

// Discover returns all that it could find along with any error.
func Discover(search Search) (*Node, error) {
	node := &Node{Runtime: search.Runtime}
	node.CacheDirs = node.readConfigs(search)
	node.Plugins.Runtime = findBinDirs(search, node.Configs)
	node.EveryBinDir = node.Plugins.All()
	if len(search.BinDirs) == 0 {
		node.EveryBinDir = distinct(append(node.EveryBinDir, platform.BinDirs()...))
	}
	node.PluginsAreCertain = len(search.BinDirs)+len(search.Runtime.BinDirs) > 0
	node.Defaults, node.DefaultsErrors = netconf.ReadDefaults()
	var err error
	node.Cache, err = cnicache.Read(node.CacheDirs...)
	errs := []error{err}

	d := discovery{Search: search, dirs: directories{}, configs: map[networkDir][]Config{},
		cached: map[networkDir]*gc.CacheEntry{}, unmade: map[string][]store.Network{}}
	d.enabled, d.defaults = node.Plugins.Enabled(), node.Defaults
	dataDirs := d.index(node)
	var known []store.Network
	for _, dir := range dataDirs {
		names, err := d.networksIn(dir)
		known, errs = append(known, names...), append(errs, err)
		for _, name := range names {
			if s, err := store.Open(dir, name, search.Clock); err == nil &&
				(len(search.Networks) == 0 || slices.Contains(search.Networks, name)) {
				node.Networks = append(node.Networks, d.describe(s))
			}
		}
	}
	if search.SharedRange != "" {
		node.Networks = narrowTo(search.SharedRange, node.Networks)
	}
	for _, name := range search.Networks {
		if !slices.Contains(known, name) {
			errs = append(errs, fmt.Errorf("--network %s: there is no such network; found: %s", name, joinNames(known)))
		}
	}
	return node, errors.Join(errs...)
}

// index sorts the configs and cache entries by network, and returns the data directories.
func (d discovery) index(node *Node) (dataDirs []string) {
	listed := map[string]bool{}
	list := func(dir string) {
		if !listed[dir] {
			listed[dir], dataDirs = true, append(dataDirs, dir)
		}
	}
	for _, dir := range d.DataDirs {
		if abs, err := filepath.Abs(dir); err == nil {
			dir = abs
		}
		list(d.dirs.canonical(dir))
	}
	if len(d.DataDirs) > 0 {
		list = func(string) {}
	}
	list(d.dirs.canonical(store.DefaultDataDir))
	for _, c := range node.Configs {
		at := networkDir{d.dirs.canonical(c.DataDir), c.Network}
		list(at.dataDir)
		d.configs[at] = append(d.configs[at], c)
		if c.Active && c.Certain {
			d.unmade[at.dataDir] = append(d.unmade[at.dataDir], c.Network)
		}
	}
	for i := range node.Cache {
		entry := &node.Cache[i]
		if entry.DataDir != "" {
			entry.DataDir = d.dirs.canonical(entry.DataDir)
			list(entry.DataDir)
		}
		if at := (networkDir{entry.DataDir, entry.Network}); d.cached[at] == nil {
			// A directory that was removed under running pods lives on in the cache.
			d.cached[at], d.unmade[at.dataDir] = entry, append(d.unmade[at.dataDir], entry.Network)
		}
		if entry.DataDir != "" && !listed[entry.DataDir] && d.dirs[entry.DataDir].info != nil {
			entry.Addrs = nil // its files belong in a directory that was not asked for
		}
	}
	for _, dir := range platform.DataDirs() {
		if holdsNetworks(dir) {
			list(d.dirs.canonical(dir))
		}
	}
	return dataDirs
}

// networksIn lists a data directory, and explains the usual slips in --data-dir.
func (d discovery) networksIn(dir string) ([]store.Network, error) {
	names, err := store.Networks(dir)
	absent := errors.Is(err, fs.ErrNotExist)
	byHand := len(d.DataDirs) > 0
	ofAnAgent := dir == platform.AntreaDataDir // it is mounted into a pod, so a new one would go unread
	if !absent || !ofAnAgent {
		names = append(names, d.unmade[dir]...)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	switch {
	case absent && byHand && len(names) == 0:
		return nil, fmt.Errorf("--data-dir %s does not exist", dir)
	case absent:
		return names, nil
	case err == nil && byHand && len(names) == 0 && isNetworkDir(dir):
		return nil, fmt.Errorf("--data-dir %s is one network's directory; pass --data-dir %s --network %s", dir,
			filepath.Dir(dir), filepath.Base(dir))
	case err == nil && byHand && slices.Contains(names, "networks") && holdsNetworks(filepath.Join(dir, "networks")):
		names = slices.DeleteFunc(names,
			func(n store.Network) bool { return !isNetworkDir(filepath.Join(dir, string(n))) })
		return names, fmt.Errorf("--data-dir %s is one level too high; pass --data-dir %s", dir,
			filepath.Join(dir, "networks"))
	}
	return names, err
}

func (d discovery) describe(s *store.Store) Network {
	at := networkDir{s.DataDir(), s.Network()}
	configs := d.configs[at]
	cached := cmp.Or(d.cached[at], d.cached[networkDir{"", at.network}])
	last := d.lastADDs(s, configs)
	ranges := d.findRanges(s, last, configs, cached)
	tuning := ranges.Tuning
	if ranges.Source == "" {
		tuning = d.defaults.For(at.network)
		tuning.Sticky = 0
	}
	options := store.Options(tuning.KeepingHistory(s.Settings()).Keeping)
	target := gc.Target{
		Store: s.With(options), Named: slices.Contains(d.Networks, at.network),
		Configured: slices.ContainsFunc(configs, func(c Config) bool { return c.Active }),
		Cooldown:   max(ranges.Cooldown, last.Cooldown, netconf.DefaultCooldown),
	}
	target.Links = linksOf(s, configs, ranges)
	if len(ranges.Sets) > 0 {
		target.HandsOut = iprange.Sets(ranges.Sets)
	}
	return Network{Target: target, Ranges: ranges, InConfig: len(configs) > 0}
}

// linksOf returns every link that a network's pods may be on: by its configs, and by its last ADDs.
func linksOf(s *store.Store, configs []Config, ranges Ranges) []link.Link {
	links := netconf.SavedLinks(s.Settings())
	for _, c := range configs {
		links = append(links, c.Attachment().Link)
	}
	if ranges.Source != "" {
		links = append(links, ranges.Link)
	}
	return links
}

// directories gives all the paths of one directory one name: the first that was seen.
type directories map[string]struct {
	name string
	info fs.FileInfo
}

func (ds directories) canonical(path string) string {
	if known, ok := ds[path]; ok {
		return known.name
	}
	dir := ds[path]
	dir.name = filepath.Join("/", path) // runtimes run in /
	dir.info, _ = os.Stat(dir.name)
	for other := range maps.Values(ds) {
		if dir.info != nil && other.info != nil && os.SameFile(dir.info, other.info) {
			dir.name = other.name
		}
	}
	ds[path], ds[dir.name] = dir, dir
	return dir.name
}

func isNetworkDir(dir string) bool {
	info, err := os.Lstat(filepath.Join(dir, "lock"))
	return err == nil && info.Mode().IsRegular()
}

func holdsNetworks(dir string) bool {
	names, _ := store.Networks(dir)
	return !isNetworkDir(dir) &&
		slices.ContainsFunc(names, func(n store.Network) bool { return isNetworkDir(filepath.Join(dir, string(n))) })
}

func joinNames(networks []store.Network) string {
	const most = 20
	var names []string
	for _, n := range networks[:min(len(networks), most)] {
		names = append(names, ident.ShellWord(string(n)))
	}
	if len(networks) > most {
		names = append(names, "...")
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}
