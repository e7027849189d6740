// Package node finds a node's networks, and what is known of their ranges.
package node

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/cnicache"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// Search says where to look.
type Search struct {
	// DataDirs, if there are any, replace the default and those in the configs.
	DataDirs []string
	// Networks, if there are any, are the only ones wanted.
	Networks          []store.Network
	ConfDir, CacheDir string
	Clock             store.Clock
}

// Node is what a search found.
type Node struct {
	Networks []Network
	Cache    []gc.CacheEntry
	// Warnings are about config files that were passed over.
	Warnings []error
}

// Network is a target, with its ranges if they could be found.
type Network struct {
	gc.Target
	Ranges
}

// Targets returns the networks as a collector takes them.
func (n *Node) Targets() []gc.Target {
	targets := make([]gc.Target, len(n.Networks))
	for i, network := range n.Networks {
		targets[i] = network.Target
	}
	return targets
}

// Discover returns all that it could find along with any error.
func Discover(search Search) (*Node, error) {
	node := new(Node)
	var configs []config
	configs, node.Warnings = readConfigs(search.ConfDir)
	cache, err := cnicache.ReadAll(search.CacheDir)
	node.Cache = cache
	errs := []error{err}

	var known []store.Network
	for _, dir := range dataDirs(search, configs) {
		names, err := store.Networks(dir)
		// A directory that was removed under running pods lives on in the cache.
		homes := map[string]bool{"": false}
		for _, entry := range cache {
			if _, seen := homes[entry.DataDir]; !seen {
				homes[entry.DataDir] = sameDir(entry.DataDir, dir)
			}
			if homes[entry.DataDir] && !slices.Contains(names, entry.Network) {
				names = append(names, entry.Network)
			}
		}
		switch absent := errors.Is(err, fs.ErrNotExist); {
		case absent && len(search.DataDirs) > 0 && len(names) == 0:
			errs = append(errs, fmt.Errorf("--data-dir %s does not exist", dir))
		case err != nil && !absent:
			errs = append(errs, err)
		case len(search.DataDirs) > 0 && len(names) == 0 && isNetworkDir(dir):
			errs = append(errs, fmt.Errorf("--data-dir %s is one network's directory; pass --data-dir %s --network %s", dir, filepath.Dir(dir), filepath.Base(dir)))
		case len(search.DataDirs) > 0 && slices.Contains(names, "networks") && holdsNetworks(filepath.Join(dir, "networks")):
			errs = append(errs, fmt.Errorf("--data-dir %s is one level too high; pass --data-dir %s", dir, filepath.Join(dir, "networks")))
			names = slices.DeleteFunc(names, func(n store.Network) bool { return !isNetworkDir(filepath.Join(dir, string(n))) })
		}
		slices.Sort(names)
		known = append(known, names...)
		for _, name := range names {
			named := slices.Contains(search.Networks, name)
			s, err := store.Open(dir, name, search.Clock)
			if err != nil || (len(search.Networks) > 0 && !named) {
				continue
			}
			last := lastAdd(s)
			ranges := findRanges(s, last, configs, cache)
			target := gc.Target{Store: s, Named: named, Cooldown: max(ranges.Cooldown, last.Cooldown, netconf.DefaultCooldown)}
			node.Networks = append(node.Networks, Network{target, ranges})
		}
	}
	for _, name := range search.Networks {
		if !slices.Contains(known, name) {
			errs = append(errs, fmt.Errorf("--network %s: there is no such network; found: %s", name, joinNames(known)))
		}
	}
	return node, errors.Join(errs...)
}

func isNetworkDir(dir string) bool {
	info, err := os.Lstat(filepath.Join(dir, "lock"))
	return err == nil && info.Mode().IsRegular()
}

func holdsNetworks(dir string) bool {
	names, _ := store.Networks(dir)
	return !isNetworkDir(dir) && slices.ContainsFunc(names, func(n store.Network) bool { return isNetworkDir(filepath.Join(dir, string(n))) })
}

func joinNames(networks []store.Network) string {
	names := make([]string, len(networks))
	for i, n := range networks {
		names[i] = string(n)
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}

func dataDirs(search Search, configs []config) []string {
	var all []string
	for _, dir := range search.DataDirs {
		if abs, err := filepath.Abs(dir); err == nil {
			dir = abs
		}
		all = append(all, dir)
	}
	if len(all) == 0 {
		all = []string{store.DefaultDataDir}
		for _, c := range configs {
			all = append(all, filepath.Join("/", c.DataDir)) // runtimes run in /
		}
	}
	var distinct []string
	for _, dir := range all {
		if !slices.ContainsFunc(distinct, func(d string) bool { return sameDir(d, dir) }) {
			distinct = append(distinct, dir)
		}
	}
	return distinct
}

func sameDir(a, b string) bool {
	if filepath.Join("/", a) == filepath.Join("/", b) {
		return true
	}
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
