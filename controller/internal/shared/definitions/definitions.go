// Package definitions reads the CNI config in a NetworkAttachmentDefinition.
package definitions

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// SoleUsage returns the one plugin of a config that has an IPAM. name is the network's, if the config has none.
func SoleUsage(name ident.Network, config []byte) (netconf.Usage, error) {
	if len(bytes.TrimSpace(config)) == 0 {
		return netconf.Usage{}, errors.New("it has no spec.config, so Multus reads a file on each node; edit that")
	}
	var syntax json.RawMessage
	if err := json.Unmarshal(config, &syntax); err != nil {
		return netconf.Usage{}, fmt.Errorf("its spec.config is not JSON: %w", err)
	}
	all, err := netconf.UsesAs(name, config)
	if err != nil {
		return netconf.Usage{}, err
	}
	for _, other := range netconf.Others(config) {
		other.Network = cmp.Or(other.Network, name)
		all = append(all, other)
	}
	all = slices.DeleteFunc(all, func(use netconf.Usage) bool { return !use.Named })
	switch len(all) {
	case 0:
		return netconf.Usage{}, errors.New("its config has no IPAM, and so no range")
	case 1:
		return all[0], nil
	}
	return netconf.Usage{}, fmt.Errorf("its config has %d networks with an IPAM each; give each a definition of its own", len(all))
}

// Summary is what a definition says of addresses.
type Summary struct {
	// Network has no Range unless the definition uses a shared one.
	lease.Network
	// HasOwnRange is whether each node hands out the addresses by itself.
	HasOwnRange bool
	// NextHops are the routers that its routes name.
	NextHops []netip.Addr
	// Whereabouts has no ranges unless the definition uses that IPAM.
	Whereabouts whereabouts.Config
}

// Summarise returns the zero Summary for a definition whose config cannot be read.
func Summarise(d *foreign.Definition) (s Summary) {
	use, err := SoleUsage(ident.Network(d.Name), []byte(d.Spec.Config))
	if err != nil {
		return s
	}
	s.Network = lease.Network{Range: use.SharedRange(), Name: use.Network, DataDir: use.DataDir}
	s.HasOwnRange = s.Range == "" && (use.IPAMType() == "host-local" || use.IPAMType() == "ipam-local")
	var ipam struct{ Routes []struct{ GW string } }
	_ = json.Unmarshal(use.IPAM(), &ipam) // the plugin refuses routes that are not of this form
	for _, route := range ipam.Routes {
		if hop, err := netip.ParseAddr(route.GW); err == nil {
			s.NextHops = append(s.NextHops, hop.Unmap())
		}
	}
	if use.IPAMType() == whereabouts.Type {
		keys, _ := whereabouts.Read(use.IPAM()) // it has been read as an object
		s.Whereabouts, _ = keys.Translate()     // the ranges come even with a key that we have no equal of
	}
	return s
}
