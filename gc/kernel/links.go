package kernel

import (
	"net/netip"
	"slices"
	"sort"

	"github.com/ipamlocal/ipam-local/internal/link"
)

// mostStacked is how deep Linux lets interfaces be stacked on each other.
const mostStacked = 8

// stacks reports whether such an interface sends through a parent.
func (d driver) stacks() bool {
	return slices.Contains([]driver{"macvlan", "macvtap", "ipvlan", "ipvtap", "vlan", "macsec"}, d)
}

// hasPorts reports whether such an interface sends through the interfaces whose master it is.
func (d driver) hasPorts() bool { return d == "bridge" || d == "bond" || d == "team" }

// isHardware reports whether no netns can have made d for itself.
func (d device) isHardware() bool {
	return d.index != LoopbackIndex && (d.driver == "" || d.driver == "ipoib")
}

// onTopOf returns the link of d, whose parent is on below.
func (d device) onTopOf(below link.Link) link.Link {
	if d.driver == "vlan" {
		below.VLAN = d.vlan
	}
	if below.Kind == link.Bridge {
		below.Kind = link.Parent
	}
	return below
}

// hostLinks works out the links of the host's interfaces. It names each link for the bridge, bond
// or physical interface at the bottom, so that all the ways onto one link compare as the same.
type hostLinks struct {
	devices
	// routed has the links on which the host has an address.
	routed map[link.Link]bool
}

func newHostLinks(all devices, addrs []assigned) hostLinks {
	h := hostLinks{all, map[link.Link]bool{}}
	for _, p := range addrs {
		if p.addr.IsGlobalUnicast() {
			h.routed[h.follow(p.index, mostStacked)] = true
		}
	}
	return h
}

func (h hostLinks) withRoutes(l link.Link) link.Link {
	asBridge, asParent := l, l
	asBridge.Kind, asParent.Kind = link.Bridge, link.Parent
	l.HostRoutes = l.Name != "" && (h.routed[asBridge] || h.routed[asParent])
	return l
}

func (h hostLinks) follow(index int32, steps int) link.Link {
	d, known := h.devices[index]
	switch master := h.devices[d.master]; {
	case !known || steps == 0 || d.vlan == unknownVLAN:
		return link.Link{}
	case master.driver == "bridge":
		return link.Link{Kind: link.Bridge, Name: master.name, VLAN: d.vlan}
	case master.driver == "bond" || master.driver == "team":
		return h.follow(master.index, steps-1)
	case d.master != 0 && master.driver != "vrf": // such as Open vSwitch, whose flows we cannot read
		return link.Link{}
	case d.driver == "bridge":
		return link.Link{Kind: link.Bridge, Name: d.name, VLAN: d.vlan}
	case d.driver.stacks() && !d.crosses:
		return d.onTopOf(h.follow(d.lower, steps-1))
	}
	return link.Link{Kind: link.Parent, Name: d.name}
}

// behind returns the link of the sandbox's end of a veth, given the host's end.
func (h hostLinks) behind(veth device) link.Link {
	if veth.master == 0 || h.devices[veth.master].driver == "vrf" {
		return link.Link{Kind: link.Routed}
	}
	return h.withRoutes(h.follow(veth.index, mostStacked))
}

// joins returns the links that a veth of the host's joins, as it does two bridges.
func (h hostLinks) joins() (joins []link.Join) {
	for _, d := range h.devices {
		if d.driver == "veth" && !d.crosses && d.index < d.lower {
			joins = append(joins, link.Join{
				h.withRoutes(h.follow(d.index, mostStacked)), h.withRoutes(h.follow(d.lower, mostStacked)),
			})
		}
	}
	return joins
}

// interfaces describes the host's own.
func (h hostLinks) interfaces(addrs []assigned) []Interface {
	all := groupByInterface(addrs, h.devices)
	hasPort := map[int32]bool{}
	for _, d := range h.devices {
		hasPort[d.master] = true
	}
	for i := range all {
		d := h.devices[all[i].Index]
		all[i].Link = h.withRoutes(h.follow(all[i].Index, mostStacked))
		all[i].Idle = d.index == LoopbackIndex || d.driver == "dummy" || (d.driver == "bridge" && !hasPort[d.index])
	}
	return all
}

// groupByInterface returns the interfaces that have one of addrs or are among named, in
// the order of their indexes. Their links are left unknown, but for loopback's.
func groupByInterface(addrs []assigned, named devices) []Interface {
	byIndex := map[int32][]netip.Addr{}
	for index := range named {
		byIndex[index] = nil
	}
	for _, p := range addrs {
		byIndex[p.index] = append(byIndex[p.index], p.addr)
	}
	all := make([]Interface, 0, len(byIndex))
	for index, list := range byIndex {
		all = append(all, Interface{Index: index, Name: named[index].name, Addrs: list})
		if index == LoopbackIndex {
			all[len(all)-1].Link.Kind = link.Nowhere
		}
	}
	sort.Slice(all, func(i, j int) bool { return all[i].Index < all[j].Index })
	return all
}
