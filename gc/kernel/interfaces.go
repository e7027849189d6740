package kernel

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// interfaceTries is how often the interfaces are asked for, if they change while they are sent.
const interfaceTries = 5

// LoopbackIndex is that of lo, in every netns.
const LoopbackIndex = 1

// idleTunnels appear in every netns once their module is loaded.
var idleTunnels = [...]string{
	"tunl0", "sit0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip6gre0", "ip_vti0", "ip6_vti0",
}

// driver is the kind of a virtual interface, and empty for a physical one.
type driver string

// device is an interface as the kernel describes it.
type device struct {
	index  int32
	name   string
	driver driver
	// real is false for loopback and the idle tunnels.
	real bool
	// master is the index of its bridge or bond, or 0.
	master int32
	// lower is the index of a veth's other end or of a macvlan's parent, or -1.
	lower int32
	// crosses is whether lower is in another netns. peer is that one's ID, unless it is ending.
	crosses bool
	peer    nsid
	// vlan is that of a vlan interface, of a bridge that filters by VLAN, or of a port of one.
	vlan int
}

// unknownVLAN is that of a port whose bridge could not be asked.
const unknownVLAN = -1

func parseDevice(m message) device {
	info := m.value(unix.IFLA_LINKINFO)
	d := device{
		index: m.index(), name: m.text(unix.IFLA_IFNAME), driver: driver(info.text(unix.IFLA_INFO_KIND)),
		master: max(m.number(unix.IFLA_MASTER), 0), lower: m.number(unix.IFLA_LINK),
		crosses: m.value(unix.IFLA_LINK_NETNSID) != nil, peer: nsid(m.number(unix.IFLA_LINK_NETNSID)),
	}
	isUp := native.Uint32(m.header[8:])&unix.IFF_UP != 0
	d.real = d.index != LoopbackIndex && (isUp || !slices.Contains(idleTunnels[:], d.name))
	switch data := info.value(unix.IFLA_INFO_DATA); {
	case d.driver == "vlan":
		d.vlan = int(data.number(unix.IFLA_VLAN_ID))
	case d.driver == "bridge" && data.number(unix.IFLA_BR_VLAN_FILTERING) == 1:
		d.vlan = int(max(data.number(unix.IFLA_BR_VLAN_DEFAULT_PVID), 1))
	}
	return d
}

// interfaceRequest is about the interface with an index, which may be 0, in the socket's own netns.
// A question about those of another netns would give the host an ID for itself, for good, and
// older Open vSwitch then ignores the host's interfaces.
func interfaceRequest(kind, flags uint16, index int32) request {
	header := make([]byte, unix.SizeofIfInfomsg)
	native.PutUint32(header[4:], uint32(index))
	return request{kind, flags, message{header: header}}
}

// The values of IFLA_EXT_MASK.
const withVLANRanges, withoutStats = 1 << 2, 1 << 3

// device describes one interface, by its name if the index is 0.
func (c *rtnlConn) device(index int32, name string) (d device, err error) {
	r := interfaceRequest(unix.RTM_GETLINK, 0, index)
	r.attributes = r.withNumber(unix.IFLA_EXT_MASK, withoutStats)
	if index == 0 {
		r.attributes = r.with(unix.IFLA_IFNAME, append([]byte(name), 0))
	}
	err = c.ask(r, func(m message) { d = parseDevice(m) })
	return d, err
}

// devices is the interfaces of one netns, by index.
type devices map[int32]device

// devices joins what several lists show, if one was interrupted.
func (c *rtnlConn) devices() (devices, error) { return listInterfaces(c, interfaceList(), parseDevice) }

func interfaceList() request {
	r := interfaceRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP, 0)
	r.attributes = r.withNumber(unix.IFLA_EXT_MASK, withoutStats)
	return r
}

// listInterfaces returns what parse makes of each, by index. Interfaces that come and go are no
// failure: one that stays is in the union of a few lists.
func listInterfaces[T device | nsid](c *rtnlConn, r request, parse func(message) T) (map[int32]T, error) {
	all := map[int32]T{}
	for try := range interfaceTries {
		before := len(all)
		err := c.ask(r, func(m message) { all[m.index()] = parse(m) })
		if !errors.Is(err, errInterrupted) {
			return all, err
		}
		if try > 0 && len(all) == before {
			break
		}
	}
	return all, nil
}

// readPortVLANs notes the VLAN that each port's untagged frames are on, if its bridge filters by VLAN.
func (c *rtnlConn) readPortVLANs(all devices) error {
	const vlanInfo, isPVID = 2, 1 << 1 // IFLA_BRIDGE_VLAN_INFO and BRIDGE_VLAN_INFO_PVID
	for index, port := range all {
		if all[port.master].vlan != 0 {
			port.vlan = unknownVLAN
			all[index] = port
		}
	}
	r := interfaceRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP, 0)
	r.header[0], r.attributes = unix.AF_BRIDGE, r.withNumber(unix.IFLA_EXT_MASK, withVLANRanges)
	return c.ask(r, func(m message) {
		port, known := all[m.index()]
		if !known || all[port.master].vlan == 0 {
			return
		}
		port.vlan = 0
		for info, rest := m.value(unix.IFLA_AF_SPEC).find(vlanInfo); len(info) == 4; info, rest = rest.find(vlanInfo) {
			if native.Uint16(info)&isPVID != 0 {
				port.vlan = int(native.Uint16(info[2:]))
			}
		}
		all[port.index] = port
	})
}
