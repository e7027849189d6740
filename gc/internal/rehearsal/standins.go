package rehearsal

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"
)

// This file imitates the host's interfaces in the scratch netns.

// standIn is one of the host's interfaces, as far as a plugin can tell it from another.
type standIn struct {
	Name                 string
	MTU                  int
	IsBridge, IsUp       bool
	Addrs                []string
	HasDefaultRoute      bool
	FiltersVLANs, IsPort bool
}

// standInsFor describes the host's interfaces that the script's plugins would use. One that the host lacks gets none.
func standInsFor(script Script) (all []standIn, _ error) {
	for _, step := range script.Steps {
		var name string
		isDefault := false
		switch step.Config.text("type") {
		case "bridge":
			name = cmp.Or(step.Config.text("bridge"), "cni0")
		case "macvlan", "ipvlan", "vlan":
			name = step.Config.text("master")
			isDefault = name == ""
			if isDefault {
				name = defaultLink()
			}
		}
		link, err := netlink.LinkByName(name)
		isListed := slices.ContainsFunc(all, func(s standIn) bool { return s.Name == name })
		if name == "" || name == "lo" || err != nil || isListed {
			continue
		}
		if link.Attrs().EncapType != "ether" {
			return nil, fmt.Errorf("there is no stand-in for %s, which is no Ethernet interface", name)
		}
		s := describe(link, name)
		s.HasDefaultRoute = isDefault
		if script.HasSampleRanges { // a bridge's real address would clash with the sample's
			s.Addrs = nil
		}
		all = append(all, s)
	}
	return all, nil
}

// defaultLink is where macvlan and ipvlan attach pods if their config names no master.
func defaultLink() string {
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_ALL) // an interrupted list will do
	for _, route := range routes {
		if bits, _ := route.Dst.Mask.Size(); bits > 0 {
			continue
		}
		if link, err := netlink.LinkByIndex(route.LinkIndex); err == nil {
			return link.Attrs().Name
		}
	}
	return ""
}

func describe(link netlink.Link, name string) standIn {
	attrs := link.Attrs()
	s := standIn{Name: name, MTU: attrs.MTU, IsUp: attrs.Flags&net.FlagUp != 0}
	if master, err := netlink.LinkByIndex(attrs.MasterIndex); err == nil {
		s.IsPort = master.Type() != "vrf" // a bond's or a switch's port can have no macvlan either
	}
	// Only the plugin bridge looks at the addresses of the host's interface.
	bridge, isBridge := link.(*netlink.Bridge)
	if !isBridge {
		return s
	}
	s.IsBridge, s.FiltersVLANs = true, bridge.VlanFiltering != nil && *bridge.VlanFiltering
	addrs, _ := netlink.AddrList(link, netlink.FAMILY_ALL) // an interrupted list will do
	for _, a := range addrs {
		if a.IP.IsGlobalUnicast() {
			s.Addrs = append(s.Addrs, a.IPNet.String())
		}
	}
	return s
}

// make uses only bridges and veths. The module for dummy interfaces would add one to the host as it loads.
func (s standIn) make(number int) error {
	other := "stand-in" + strconv.Itoa(number)
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = s.Name, s.MTU
	if s.IsUp {
		attrs.Flags = net.FlagUp
	}
	if s.IsPort {
		master := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: other + "br"}}
		if err := netlink.LinkAdd(master); err != nil {
			return err
		}
		attrs.MasterIndex = master.Index
	}
	var link netlink.Link = &netlink.Veth{LinkAttrs: attrs, PeerName: other, PeerTxQLen: -1}
	if s.FiltersVLANs {
		link = &netlink.Bridge{LinkAttrs: attrs, VlanFiltering: &s.FiltersVLANs}
	} else if s.IsBridge {
		link = &netlink.Bridge{LinkAttrs: attrs}
	}
	if err := netlink.LinkAdd(link); err != nil {
		return err
	}
	var errs []error
	if !s.IsBridge {
		errs = append(errs, netlink.LinkSetUp(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: other}}))
	}
	for _, cidr := range s.Addrs {
		addr, _ := netlink.ParseAddr(cidr) // describe has printed it
		errs = append(errs, netlink.AddrAdd(link, addr))
	}
	if s.HasDefaultRoute {
		everywhere := &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
		errs = append(errs, netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: everywhere}))
	}
	return errors.Join(errs...)
}
