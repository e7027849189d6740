package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/store"
)

// Config is a user of host-local's files in a CNI config file.
type Config struct {
	netconf.Usage
	File string
	// Active is whether the CRI runtime gives its pods this config.
	Active bool
}

// File is a config file as it was read.
type File struct {
	Path string
	// Raw has the bytes as they are, since a runtime refuses a byte order mark.
	Raw []byte
	Err error
}

// ReadFile returns the error inside the File.
func ReadFile(path string) File {
	raw, err := textfile.ReadRaw(path, netconf.MaxSize)
	return File{path, raw, err}
}

// readConfigs reads what the runtimes would, and returns the directories of libcni's
// cache. One broken file does not hide the others.
func (n *Node) readConfigs(search Search) (cacheDirs []string) {
	n.ConfDirs = distinct(append([]string{search.Runtime.ConfDir}, platform.ConfDirs()...))
	cacheDirs = platform.CacheDirs()
	if search.ConfDir != "" {
		n.ConfDirs = []string{search.ConfDir}
	}
	for _, dir := range n.ConfDirs {
		n.listConfigFiles(dir, true)
	}
	loaded := map[store.Network]bool{}
	for _, config := range search.Runtime.Configs {
		loaded[netconf.NameOf(config)] = true
	}
	for i, file := range n.ConfFiles {
		path := file.Path
		data := textfile.Normalise(file.Raw)
		err := file.Err
		var uses []netconf.Usage
		if err == nil {
			// A list may keep its plugins in a directory that has its name.
			uses, err = netconf.UsesAs(store.Network(filepath.Base(filepath.Dir(path))), data)
		}
		if err != nil {
			n.Warnings = append(n.Warnings, fmt.Errorf("passing over %s: %w", path, err))
		}
		for _, use := range uses {
			// A runtime that does not say which config it has loaded takes the first.
			active := loaded[netconf.NameOf(data)] || loaded[use.Network] ||
				(i == 0 && search.Runtime.Name != "" && search.Runtime.ConfDir == "")
			n.Configs = append(n.Configs, Config{use, path, active})
		}
		cacheDirs = append(cacheDirs, netconf.MultusCacheDir(data))
		if dir := netconf.MultusBinDir(data); dir != "" && len(search.BinDirs) == 0 {
			n.Plugins.Multus = append(n.Plugins.Multus, dir)
		}
	}
	if dir := search.CacheDir; dir != "" {
		return []string{dir, filepath.Join(dir, "cache"), filepath.Join(dir, "multus")}
	}
	return distinct(cacheDirs)
}

// listConfigFiles goes one level down too, where nerdctl keeps each namespace's configs.
func (n *Node) listConfigFiles(dir string, descend bool) {
	entries, err := os.ReadDir(dir)
	if err != nil && descend && !errors.Is(err, fs.ErrNotExist) {
		n.Warnings = append(n.Warnings, err)
	}
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(entry.Name())) {
			n.ConfFiles = append(n.ConfFiles, ReadFile(filepath.Join(dir, entry.Name())))
		}
	}
	for _, entry := range entries {
		// whereabouts.d, multus.d and their like have a daemon's settings, and no network.
		if entry.IsDir() && descend && filepath.Ext(entry.Name()) != ".d" {
			n.listConfigFiles(filepath.Join(dir, entry.Name()), false)
		}
	}
}

// distinct drops empty paths, and later names for one directory.
func distinct(paths []string) (kept []string) {
	dirs := directories{}
	for _, path := range paths {
		if path != "" && !slices.Contains(kept, dirs.canonical(path)) {
			kept = append(kept, dirs.canonical(path))
		}
	}
	return kept
}

// findBinDirs puts first, if it has to go by the table, the directories that have a
// main plugin which the configs name.
func findBinDirs(search Search, configs []Config) []string {
	if len(search.BinDirs) > 0 {
		return search.BinDirs
	}
	if len(search.Runtime.BinDirs) > 0 {
		return search.Runtime.BinDirs
	}
	var likely, others []string
	for _, dir := range platform.BinDirs() {
		if slices.ContainsFunc(configs,
			func(c Config) bool { return c.Main != "" && exists(filepath.Join(dir, c.Main)) }) {
			likely = append(likely, dir)
		} else if exists(dir) {
			others = append(others, dir)
		}
	}
	if len(likely)+len(others) == 0 {
		return []string{platform.BinDir}
	}
	return append(likely, others...)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// kubeletPods has a directory for each pod that kubelet has started.
const kubeletPods = "/var/lib/kubelet/pods"

// ShowsKubernetes reports whether anything on the node tells of a Kubernetes pod. A
// missing CRI socket is then a runtime that is down, and not a host without one.
func (n *Node) ShowsKubernetes(ctx context.Context) bool {
	if pods, _ := os.ReadDir(kubeletPods); len(pods) > 0 ||
		slices.ContainsFunc(n.Cache, func(e gc.CacheEntry) bool { return e.Pod.Namespace != "" }) {
		return true
	}
	return slices.ContainsFunc(n.Networks, func(network Network) bool {
		snap, _ := network.Store.Snapshot(ctx)
		return slices.ContainsFunc(snap.Records, func(r *store.Record) bool { return r.Pod.Namespace != "" })
	})
}
