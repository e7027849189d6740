package kernel

import (
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/link"
)

// mostStacked is how deep Linux lets interfaces be stacked on each other.
const mostStacked = 8

// stacks reports whether such an interface sends through a parent.
func (d driver) stacks() bool {
	return slices.Contains([]driver{"macvlan", "macvtap", "ipvlan", "ipvtap", "vlan"}, d)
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

func newHostLinks(all devices, addrs []placed) hostLinks {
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
	case !known || steps == 0:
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

// interfaces describes the host's own.
func (h hostLinks) interfaces(addrs []placed) []Interface {
	all, hasPort := groupByInterface(addrs, h.devices), map[int32]bool{}
	for _, d := range h.devices {
		hasPort[d.master] = true
	}
	for i := range all {
		d := h.devices[all[i].Index]
		all[i].Link = h.withRoutes(h.follow(all[i].Index, mostStacked))
		all[i].Idle = d.index == loopbackIndex || d.driver == "dummy" || (d.driver == "bridge" && !hasPort[d.index])
	}
	return all
}

// inSandbox returns the link of an interface in a netns whose interfaces are inside.
// hostID is the ID that this netns has for the host's.
func (h hostLinks) inSandbox(inside devices, hostID nsid, index int32, steps int) link.Link {
	d, known := inside[index]
	fromHost := d.crosses && d.peer == hostID && hostID != noNSID
	switch {
	case !known || steps == 0:
		return link.Link{}
	case index == loopbackIndex || d.driver == "dummy":
		return link.Link{Kind: link.Nowhere}
	case d.driver == "veth" && fromHost && h.devices[d.lower].driver == "veth":
		return h.behind(h.devices[d.lower])
	case d.driver.stacks() && fromHost:
		return h.withRoutes(d.onTopOf(h.follow(d.lower, mostStacked)))
	case d.driver.stacks() && !d.crosses:
		return d.onTopOf(h.inSandbox(inside, hostID, d.lower, steps-1))
	case d.driver != "bridge":
		return link.Link{}
	}
	// A bridge in a pod, such as docker0, leads where its ports do. Those of its own containers lead nowhere.
	leads := link.Link{Kind: link.Nowhere}
	for _, port := range inside {
		inward := port.driver == "tun" || (port.driver == "veth" && port.crosses && port.peer != hostID)
		if port.master != index || inward {
			continue
		} else if leads.Kind != link.Nowhere {
			return link.Link{}
		}
		leads = h.inSandbox(inside, hostID, port.index, steps-1)
	}
	return leads
}

// groupByInterface returns the interfaces that have one of addrs or are among named, in
// the order of their indexes. Their links are left unknown, but for loopback's.
func groupByInterface(addrs []placed, named devices) []Interface {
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
		if index == loopbackIndex {
			all[len(all)-1].Link.Kind = link.Nowhere
		}
	}
	slices.SortFunc(all, func(a, b Interface) int { return int(a.Index - b.Index) })
	return all
}
