package check

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/link"
)

// Host is the node's own network.
type Host struct {
	links   map[string]netlink.Link
	names   map[int]string
	addrs   map[string][]netip.Prefix
	ports   map[int]int
	routes  []route
	nextHop map[netip.Addr]route
	// leadsOut says what makes an interface one of the machine's ways out: a router, or a port that is no pod's.
	leadsOut map[string]string
	// routers are the next hops, and own the host's addresses. Both are in order.
	routers, own []netip.Addr
	// defaultLink is where macvlan and ipvlan attach pods if their config names no master.
	defaultLink string
}

// route is one of the main table that leads out of an interface.
type route struct {
	to  netip.Prefix
	via netip.Addr
	dev string
}

func (r route) String() string {
	if r.via.IsValid() {
		return fmt.Sprintf("the route to %s via %s on %s", r.to, r.via, r.dev)
	}
	return fmt.Sprintf("%s on %s", r.to, r.dev)
}

func prefixOf(n *net.IPNet) netip.Prefix {
	p, _ := netip.ParsePrefix(n.String())
	return p
}

// ReadHost returns what it could read along with any error.
func ReadHost() (*Host, error) {
	h := &Host{links: map[string]netlink.Link{}, names: map[int]string{}, addrs: map[string][]netip.Prefix{}}
	h.ports, h.nextHop, h.leadsOut = map[int]int{}, map[netip.Addr]route{}, map[string]string{}
	links, linksErr := netlink.LinkList()
	for _, l := range links {
		h.links[l.Attrs().Name], h.names[l.Attrs().Index] = l, l.Attrs().Name
		h.ports[l.Attrs().MasterIndex]++
	}
	for _, l := range links {
		if master := l.Attrs().MasterIndex; master != 0 && l.Type() != "veth" && l.Type() != "tuntap" {
			h.leadsOut[h.names[master]] = "its port " + l.Attrs().Name
		}
	}
	addrs, addrsErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range addrs {
		name, p := h.names[a.LinkIndex], prefixOf(a.IPNet)
		h.own = append(h.own, p.Addr())
		// An interface that is down has no route yet.
		h.addrs[name] = append(h.addrs[name], p)
		if !p.IsSingleIP() && p.Addr().IsGlobalUnicast() {
			h.routes = append(h.routes, route{to: p.Masked(), dev: name})
		}
	}
	routes, routesErr := netlink.RouteList(nil, netlink.FAMILY_ALL)
	for _, r := range routes {
		via, _ := netip.AddrFromSlice(r.Gw)
		found := route{prefixOf(r.Dst), via.Unmap(), h.names[r.LinkIndex]}
		if found.via.IsValid() {
			h.nextHop[found.via], h.leadsOut[found.dev] = found, found.String()
		}
		if found.to.Bits() <= 0 {
			h.defaultLink = cmp.Or(h.defaultLink, found.dev)
			h.leadsOut[found.dev] = found.String()
		} else if r.Type == unix.RTN_UNICAST && !found.to.IsSingleIP() {
			h.routes = append(h.routes, found)
		}
	}
	h.routers = slices.SortedFunc(maps.Keys(h.nextHop), netip.Addr.Compare)
	slices.SortFunc(h.own, netip.Addr.Compare)
	err := errors.Join(linksErr, addrsErr, routesErr)
	if errors.Is(err, netlink.ErrDumpInterrupted) { // pods come and go, and what matters here does not
		err = nil
	}
	return h, err
}

// StaysInside reports whether a link is known to reach no other machine.
func (h *Host) StaysInside(l link.Link) bool {
	return l.Kind == link.Routed || (l.Kind == link.Bridge && h.leadsOut[l.Name] == "")
}
