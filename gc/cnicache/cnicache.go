// Package cnicache reads libcni's cache of ADD results, for a [gc.Collector]. Other programs may rely on [Read].
package cnicache

import (
	"cmp"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/store"
)

// Read returns the entries in the directory "results" of each of dirs. With none, it
// reads those of all the runtimes that it knows, and Multus's. It passes over torn
// entries, which are common after a power cut, and fails only if it may not read.
func Read(dirs ...string) (entries []gc.CacheEntry, err error) {
	if len(dirs) == 0 {
		dirs = platform.CacheDirs()
	}
	ipams := map[string]ipam{} // by network and config, which nearly all entries share
	for _, dir := range dirs {
		results := filepath.Join(dir, "results")
		files, listErr := os.ReadDir(results)
		if !errors.Is(listErr, fs.ErrNotExist) {
			err = cmp.Or(err, listErr)
		}
		for _, file := range files {
			if !file.Type().IsRegular() {
				continue
			}
			path := filepath.Join(results, file.Name())
			f, readErr := cachefile.Read(path)
			if errors.Is(readErr, fs.ErrPermission) {
				err = readErr
			}
			if readErr != nil {
				continue
			}
			key := string(f.Network) + "/" + string(f.Config)
			if _, known := ipams[key]; !known {
				ipams[key] = ipamOf(f)
			}
			entries = append(entries, entryOf(f, path, ipams[key]))
		}
	}
	return entries, err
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
	e := gc.CacheEntry{
		File: path, Network: f.Network, Owner: store.Owner{ID: f.ContainerID, IfName: f.IfName},
		NetNS: f.NetNS, DataDir: of.dataDir, KeepsNoFiles: of.keepsNoFiles, HasPortMappings: f.HasPortMappings(),
	}
	for _, arg := range f.Args {
		netconf.SetPodArg(&e.Pod, arg[0], arg[1])
	}
	prefixes := []netip.Prefix{f.Result.IP4.IP, f.Result.IP6.IP}
	for _, ip := range f.Result.IPs {
		prefixes = append(prefixes, ip.Address)
	}
	for _, p := range prefixes {
		if p.IsValid() {
			e.Addrs = append(e.Addrs, p.Addr().Unmap())
		}
	}
	return e
}
