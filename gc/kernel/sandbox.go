package kernel

import (
	"maps"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/link"
)

// sandboxLinks works out the links of the interfaces in a netns other than the host's.
//
// The host gives a sandbox veths, interfaces whose parent is the host's, and hardware. Whatever else is there,
// the netns or another has made. That leads nowhere, so a pod cannot take addresses by putting them on it.
type sandboxLinks struct {
	host   hostLinks
	inside devices
	// hostID is the ID that this netns has for the host's.
	hostID nsid
	// nested is whether a pod has made the netns.
	nested bool
}

// origin is where an interface leads, and whether the host gave it.
type origin struct {
	link  link.Link
	given bool
}

var selfMade = origin{link: link.Link{Kind: link.Nowhere}}

// describe fills in the link of each interface.
func (s sandboxLinks) describe(interfaces []Interface) {
	// KubeVirt bridges the pod's veth to a virtual machine, and parks the machine's address on a dummy.
	bridged := s.originOfPorts(func(master device) bool { return master.driver == "bridge" }, mostStacked)
	// If nothing here is from our host, an interface may lead to another host, such as a rootless engine's.
	isOurs := s.nested || slices.ContainsFunc(slices.Collect(maps.Values(s.inside)), s.leadsToHost)
	for i := range interfaces {
		d := s.inside[interfaces[i].Index]
		found := s.originOf(d.index, mostStacked)
		switch {
		case found != selfMade:
		case bridged != selfMade:
			found = bridged
		case d.crosses && (d.driver == "veth" || d.driver.stacks()) && !isOurs:
			found = origin{}
		}
		interfaces[i].Link, interfaces[i].Given = found.link, found.given
	}
}

func (s sandboxLinks) leadsToHost(d device) bool {
	return d.crosses && d.peer == s.hostID && s.hostID != noNSID
}

// sharesParentWithHost is for a node that is itself a container, and has a macvlan or an ipvlan for its uplink.
// The kernel puts an interface that the node stacks on that directly on the machine's.
func (s sandboxLinks) sharesParentWithHost(d device) bool {
	isStackedOutside := func(d device) bool { return d.driver.stacks() && d.crosses }
	for _, uplink := range s.host.devices {
		if isStackedOutside(d) && isStackedOutside(uplink) && uplink.lower == d.lower {
			return true
		}
	}
	return false
}

func (s sandboxLinks) originOf(index int32, steps int) origin {
	d, known := s.inside[index]
	switch {
	case !known || steps == 0:
		return origin{}
	case s.leadsToHost(d) && d.driver == "veth" && s.host.devices[d.lower].driver == "veth":
		return origin{s.host.behind(s.host.devices[d.lower]), true}
	case s.leadsToHost(d) && d.driver.stacks():
		return origin{s.host.withRoutes(d.onTopOf(s.host.follow(d.lower, mostStacked))), true}
	case s.leadsToHost(d), d.isHardware(), s.sharesParentWithHost(d):
		return origin{given: true}
	case d.driver.stacks() && !d.crosses:
		below := s.originOf(d.lower, steps-1)
		if below == selfMade {
			return selfMade
		}
		return origin{d.onTopOf(below.link), below.given}
	case d.driver.hasPorts():
		return s.originOfPorts(func(master device) bool { return master.index == index }, steps-1)
	}
	return selfMade
}

// originOfPorts returns where the ports of the chosen masters lead. If they lead to several links, it is unknown which.
func (s sandboxLinks) originOfPorts(chosen func(master device) bool, steps int) origin {
	all := selfMade
	for _, port := range s.inside {
		if port.master == 0 || !chosen(s.inside[port.master]) {
			continue
		}
		switch one := s.originOf(port.index, steps); {
		case one == selfMade, one == all:
		case all == selfMade:
			all = one
		default:
			all = origin{given: all.given || one.given}
		}
	}
	return all
}
