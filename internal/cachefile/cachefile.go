// Package cachefile parses one entry of libcni's cache without linking libcni, whose
// imports would slow the plugin's start.
package cachefile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// maxEntry is far above a config with its arguments and result.
const maxEntry = 4 << 20

// File is one entry as libcni wrote it.
type File struct {
	Kind           string                     `json:"kind"`
	ContainerID    ident.ContainerID          `json:"containerId"`
	IfName         ident.IfName               `json:"ifName"`
	Network        ident.Network              `json:"networkName"`
	Config         []byte                     `json:"config"`
	NetNS          string                     `json:"netns"`
	Args           [][2]string                `json:"cniArgs"`
	CapabilityArgs map[string]json.RawMessage `json:"capabilityArgs"`
	Result         json.RawMessage            `json:"result"`

	// CNIVersion and Addrs are the result's.
	CNIVersion string       `json:"-"`
	Addrs      []netip.Addr `json:"-"`
}

// result has the fields of every spec version that name an address or a netns.
type result struct {
	CNIVersion string
	Interfaces []struct{ Sandbox string }
	IPs        []struct{ Address netip.Prefix }
	IP4, IP6   struct{ IP netip.Prefix }
}

// HasPortMappings reports whether the runtime asked for a host port, which leaves a rule that only a DEL removes.
func (f *File) HasPortMappings() bool {
	var mappings []json.RawMessage
	return json.Unmarshal(f.CapabilityArgs["portMappings"], &mappings) == nil && len(mappings) > 0
}

// Read reads one entry. Where an old libcni left out the netns, it is taken from
// the result.
func Read(path string) (*File, error) {
	data, err := textfile.Read(path, maxEntry)
	if err != nil {
		return nil, err
	}
	f, err := Parse(filepath.Base(path), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

// Parse is [Read] for the content of a file with this name.
func Parse(name string, data []byte) (*File, error) {
	f := new(File)
	if err := json.Unmarshal(data, f); err != nil {
		return nil, err
	}
	// The name's check also keeps a slash out of any path that is made of these.
	if f.Kind != "cniCacheV1" || !f.Network.Valid() || f.ContainerID == "" || name != fmt.Sprintf("%s-%s-%s", f.Network, f.ContainerID, f.IfName) {
		return nil, errors.New("not an entry of libcni's cache")
	}
	if f.Result == nil {
		return f, nil
	}
	return f, f.readResult()
}

func (f *File) readResult() error {
	var r result
	if err := json.Unmarshal(f.Result, &r); err != nil {
		return err
	}
	f.CNIVersion = r.CNIVersion
	for _, i := range r.Interfaces {
		if filepath.IsAbs(i.Sandbox) {
			f.NetNS = cmp.Or(f.NetNS, i.Sandbox)
		}
	}
	prefixes := []netip.Prefix{r.IP4.IP, r.IP6.IP}
	for _, ip := range r.IPs {
		prefixes = append(prefixes, ip.Address)
	}
	for _, p := range prefixes {
		if p.IsValid() {
			f.Addrs = append(f.Addrs, p.Addr().Unmap())
		}
	}
	return nil
}
