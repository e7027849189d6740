// Package cnicache reads libcni's cache of ADD results without linking libcni,
// whose imports would slow the plugin's start.
package cnicache

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/store"
)

const (
	// DefaultDir holds the directory "results".
	DefaultDir = "/var/lib/cni"
	// maxEntry is far above a config with its arguments and result.
	maxEntry = 4 << 20
)

// File is one entry as libcni wrote it.
type File struct {
	Kind           string                     `json:"kind"`
	ContainerID    store.ContainerID          `json:"containerId"`
	IfName         store.IfName               `json:"ifName"`
	Network        store.Network              `json:"networkName"`
	Config         []byte                     `json:"config"`
	NetNS          string                     `json:"netns"`
	Args           [][2]string                `json:"cniArgs"`
	CapabilityArgs map[string]json.RawMessage `json:"capabilityArgs"`
	Result         result                     `json:"result"`
}

// result has the fields of every spec version that name an address or a netns.
type result struct {
	Interfaces []struct{ Sandbox string }
	IPs        []struct{ Address netip.Prefix }
	IP4, IP6   struct{ IP netip.Prefix }
}

// Read reads one entry. Where an old libcni left out the netns, it is taken from
// the result.
func Read(path string) (*File, error) {
	data, err := textfile.Read(path, maxEntry)
	if err != nil {
		return nil, err
	}
	f, err := parse(filepath.Base(path), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

func parse(name string, data []byte) (*File, error) {
	f := new(File)
	if err := json.Unmarshal(data, f); err != nil {
		return nil, err
	}
	// The name's check also keeps a slash out of any path that is made of these.
	if f.Kind != "cniCacheV1" || !f.Network.Valid() || f.ContainerID == "" || name != fmt.Sprintf("%s-%s-%s", f.Network, f.ContainerID, f.IfName) {
		return nil, errors.New("not an entry of libcni's cache")
	}
	for _, i := range f.Result.Interfaces {
		if filepath.IsAbs(i.Sandbox) {
			f.NetNS = cmp.Or(f.NetNS, i.Sandbox)
		}
	}
	return f, nil
}

// ReadAll reads the entries in dir/results. It passes over torn ones, which are
// common after a power cut, and fails only if it may not read.
func ReadAll(dir string) ([]gc.CacheEntry, error) {
	results := filepath.Join(dir, "results")
	files, err := os.ReadDir(results)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var entries []gc.CacheEntry
	dataDirs := map[string]string{} // by config, which nearly all entries share
	for _, file := range files {
		if !file.Type().IsRegular() {
			continue
		}
		path := filepath.Join(results, file.Name())
		f, bad := Read(path)
		if errors.Is(bad, fs.ErrPermission) {
			err = bad
		}
		if bad != nil {
			continue
		}
		if _, known := dataDirs[string(f.Config)]; !known {
			dataDirs[string(f.Config)] = dataDirIn(f.Config)
		}
		entry := f.entry(path)
		entry.DataDir = dataDirs[string(f.Config)]
		entries = append(entries, entry)
	}
	return entries, err
}

func dataDirIn(config []byte) string {
	uses, _ := netconf.Uses(config)
	for _, use := range uses {
		if use.Named {
			return use.DataDir
		}
	}
	return ""
}

func (f *File) entry(path string) gc.CacheEntry {
	e := gc.CacheEntry{File: path, Network: f.Network, Owner: store.Owner{ID: f.ContainerID, IfName: f.IfName}, NetNS: f.NetNS}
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
