package probe

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/link"
)

// This file finds where the host meets a network's link.

// port is an interface of the host's. vlan is the tag that frames have there, or 0.
type port struct {
	net.Interface
	vlan uint16
}

func portOn(l netlink.Link, vlan int) port {
	attrs := l.Attrs()
	return port{net.Interface{Index: attrs.Index, MTU: attrs.MTU, Name: attrs.Name, HardwareAddr: attrs.HardwareAddr}, uint16(vlan)}
}

// portsOf fails with words for the range's condition.
func portsOf(network link.Link) ([]port, error) {
	if network.Kind != link.Parent && network.Kind != link.Bridge {
		return nil, errors.New("the host cannot reach the link, since the network is none of macvlan, ipvlan, vlan and bridge")
	}
	l, err := find(network.Name)
	if err != nil {
		return nil, fmt.Errorf("the interface %.20q is missing: %w", network.Name, err)
	}
	const ethernet = 6
	switch attrs := l.Attrs(); {
	case attrs.RawFlags&unix.IFF_LOWER_UP == 0:
		return nil, fmt.Errorf("the interface %s is down", attrs.Name)
	case len(attrs.HardwareAddr) != ethernet:
		return nil, fmt.Errorf("the interface %s is not Ethernet", attrs.Name)
	case network.Kind == link.Bridge && network.VLAN != 0:
		return trunksOf(l, network.VLAN)
	}
	return []port{portOn(l, network.VLAN)}, nil
}

// find takes the interface of the default route if there is no name, as macvlan and ipvlan do.
func find(name string) (netlink.Link, error) {
	if name != "" {
		return netlink.LinkByName(name)
	}
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	for _, route := range routes {
		if route.Dst == nil || route.Dst.IP.IsUnspecified() {
			return netlink.LinkByIndex(route.LinkIndex)
		}
	}
	return nil, errors.Join(err, errors.New("there is no default route"))
}

// trunksOf returns the bridge's ports that lead off the host in a VLAN. The bridge
// itself is seldom a member of that VLAN, so it would drop a frame that the host sent on it.
func trunksOf(bridge netlink.Link, vlan int) (ports []port, _ error) {
	links, err := netlink.LinkList()
	vlans, vlansErr := netlink.BridgeVlanList()
	if err := errors.Join(err, vlansErr); err != nil {
		return nil, fmt.Errorf("list the ports of %s: %w", bridge.Attrs().Name, err)
	}
	for _, l := range links {
		if l.Attrs().MasterIndex != bridge.Attrs().Index || l.Attrs().RawFlags&unix.IFF_LOWER_UP == 0 {
			continue
		}
		for _, member := range vlans[int32(l.Attrs().Index)] {
			switch {
			case int(member.Vid) != vlan:
			case !member.EngressUntag():
				ports = append(ports, portOn(l, vlan))
			case l.Type() != "veth": // such a veth is a pod's
				ports = append(ports, portOn(l, 0))
			}
		}
	}
	if len(ports) == 0 {
		return nil, fmt.Errorf("no port of %s leads off the host in VLAN %d", bridge.Attrs().Name, vlan)
	}
	return ports, nil
}

// withoutOwn leaves out the MACs of the host's interfaces, and of the macvlans on them. A switch may send the host's own frames back.
func withoutOwn(heard []mac) []mac {
	own := map[mac]bool{}
	links, _ := netlink.LinkList() // a list that is cut short has the most of them
	for _, l := range links {
		own[mac(l.Attrs().HardwareAddr.String())] = true
	}
	entries, _ := netlink.NeighList(0, unix.AF_BRIDGE)
	for _, e := range entries {
		if e.State&netlink.NUD_PERMANENT != 0 && e.Flags&netlink.NTF_SELF != 0 {
			own[mac(e.HardwareAddr.String())] = true
		}
	}
	return slices.DeleteFunc(heard, func(m mac) bool { return own[m] })
}
