// Package cnicache reads libcni's cache of ADD results, for a [gc.Collector]. Other programs may rely on [Read].
package cnicache

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/store"
)

// Read returns the entries in the directory "results" of each of dirs. With none, it
// reads those of all the runtimes that it knows, and Multus's. It passes over torn
// entries, which are common after a power cut, and fails only if it cannot read.
func Read(dirs ...string) ([]gc.CacheEntry, error) { return Reader(dirs...)(nil) }

// Reader returns what does as [Read] for some containers. It opens no other's file.
func Reader(dirs ...string) gc.CacheReader {
	return func(wanted gc.Containers) ([]gc.CacheEntry, error) {
		r := reading{wanted: wanted, dirs: dirs, ipams: map[string]ipam{}}
		if len(dirs) == 0 {
			r.dirs, r.followsMultus = platform.CacheDirs(), true
		}
		for i := 0; i < len(r.dirs); i++ { // reading one may add another
			r.readDir(filepath.Join(r.dirs[i], "results"))
		}
		return r.entries, r.err
	}
}

// reading is one call of a Reader.
type reading struct {
	wanted gc.Containers
	dirs   []string
	// followsMultus is whether to read the directory too in which a cached Multus config keeps its delegates' entries.
	followsMultus bool
	// ipams is by network and config, which nearly all entries share.
	ipams   map[string]ipam
	entries []gc.CacheEntry
	err     error
}

func (r *reading) readDir(results string) {
	dir, err := os.Open(results)
	if err != nil {
		r.noteError(err)
		return
	}
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	r.noteError(err)
	if r.wanted != nil {
		names = slices.DeleteFunc(names, func(name string) bool { return !mayBeOf(r.wanted, name) })
	}
	slices.Sort(names)
	for _, name := range names {
		r.readFile(filepath.Join(results, name))
	}
}

// mayBeOf reports whether a file's name, which is NETWORK-ID-IFNAME, may have one of the IDs. All three may have dashes.
func mayBeOf(ids gc.Containers, name string) bool {
	for _, rest, found := strings.Cut(name, "-"); found; _, rest, found = strings.Cut(rest, "-") {
		for end := strings.LastIndexByte(rest, '-'); end > 0; end = strings.LastIndexByte(rest[:end], '-') {
			if ids[store.ContainerID(rest[:end])] {
				return true
			}
		}
	}
	return false
}

func (r *reading) readFile(path string) {
	f, err := cachefile.Read(path)
	if err != nil {
		r.noteError(err)
		return
	}
	key := string(f.Network) + "/" + string(f.Config)
	if _, known := r.ipams[key]; !known {
		r.ipams[key] = ipamOf(f)
		r.followMultus(netconf.MultusCacheDir(f.Config))
	}
	if r.wanted == nil || r.wanted[f.ContainerID] {
		entry := entryOf(f, path, r.ipams[key])
		if info, err := os.Stat(path); err == nil { // else its DEL has just removed it
			entry.Written = info.ModTime()
		}
		r.entries = append(r.entries, entry)
	}
}

func (r *reading) followMultus(dir string) {
	if r.followsMultus && dir != "" && !slices.Contains(r.dirs, filepath.Clean(dir)) {
		r.dirs = append(r.dirs, filepath.Clean(dir))
	}
}

// noteError keeps the first error that may hide an entry. A file that is absent, torn or no file at all hides none.
func (r *reading) noteError(err error) {
	errno, isOfSystem := errors.AsType[unix.Errno](err)
	noEntry := []unix.Errno{unix.ENOENT, unix.ENOTDIR, unix.EISDIR, unix.ELOOP, unix.ENXIO}
	if isOfSystem && !slices.Contains(noEntry, errno) {
		r.err = cmp.Or(r.err, err)
	}
}

// ipam is what a cached config shows of the IPAM that gave the addresses. An unknown one may call host-local.
type ipam struct {
	dataDir      string
	keepsNoFiles bool
}

func ipamOf(f *cachefile.File) ipam {
	uses, _ := netconf.UsesAs(f.Network, f.Config)
	for _, use := range uses {
		if use.Certain && use.Network == f.Network {
			return ipam{dataDir: use.DataDir}
		}
	}
	keepsNoFiles := func(use netconf.Usage) bool {
		return slices.Contains([]string{"whereabouts", "static", "dhcp"}, use.IPAMType())
	}
	return ipam{keepsNoFiles: len(uses) == 0 && slices.ContainsFunc(netconf.Others(f.Config), keepsNoFiles)}
}

func entryOf(f *cachefile.File, path string, of ipam) gc.CacheEntry {
	return gc.CacheEntry{
		File: path, Network: f.Network, Owner: store.Owner{ID: f.ContainerID, IfName: f.IfName},
		Pod: netconf.PodInPairs(f.Args), NetNS: f.NetNS, Addrs: f.Addrs,
		DataDir: of.dataDir, KeepsNoFiles: of.keepsNoFiles, HasPortMappings: f.HasPortMappings(),
	}
}
