package check

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// This file compares the networks with the host's interfaces and routes.

// Host is the node's own network.
type Host struct {
	links   map[string]netlink.Link
	names   map[int]string
	addrs   map[string][]netip.Prefix
	ports   map[int]int
	routes  []route
	nextHop map[netip.Addr]route
	// defaults has the default route of each interface that has one.
	defaults map[string]route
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
	h.ports, h.nextHop, h.defaults = map[int]int{}, map[netip.Addr]route{}, map[string]route{}
	links, linksErr := netlink.LinkList()
	for _, l := range links {
		h.links[l.Attrs().Name], h.names[l.Attrs().Index] = l, l.Attrs().Name
		h.ports[l.Attrs().MasterIndex]++
	}
	addrs, addrsErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range addrs {
		name, p := h.names[a.LinkIndex], prefixOf(a.IPNet)
		// An interface that is down has no route yet.
		if h.addrs[name] = append(h.addrs[name], p); !p.IsSingleIP() && p.Addr().IsGlobalUnicast() {
			h.routes = append(h.routes, route{to: p.Masked(), dev: name})
		}
	}
	routes, routesErr := netlink.RouteList(nil, netlink.FAMILY_ALL)
	for _, r := range routes {
		via, _ := netip.AddrFromSlice(r.Gw)
		found := route{prefixOf(r.Dst), via.Unmap(), h.names[r.LinkIndex]}
		if h.nextHop[found.via] = found; found.to.Bits() <= 0 {
			h.defaults[found.dev] = found
		} else if r.Type == unix.RTN_UNICAST && !found.to.IsSingleIP() {
			h.routes = append(h.routes, found)
		}
	}
	err := errors.Join(linksErr, addrsErr, routesErr)
	if errors.Is(err, netlink.ErrDumpInterrupted) { // pods come and go, and what matters here does not
		err = nil
	}
	return h, err
}

func (r *Result) hostAddresses(l link.Link) []netip.Prefix {
	if r.facts == nil {
		return nil
	}
	return r.facts.Host.addrs[l.GatewayLink()]
}

func (r *Result) links() {
	clashes := newClashFinder(r.facts.Host, r.networks)
	for i := range r.networks {
		n := &r.networks[i]
		if n.spare {
			continue
		}
		before := r.found
		if r.masterExists(n); n.Routed {
			r.subnetClash(n, clashes)
			r.ipv6IsOn(n)
		}
		if r.found == before && !n.displaced {
			r.bridgeAddress(n)
		}
	}
}

func (r *Result) masterExists(n *network) {
	const mostPorts = 1023
	master, exists := r.facts.Host.links[n.Link.Name]
	switch {
	case n.Link.Kind == link.Parent && n.Link.Name != "" && !exists:
		r.fail(n.problem(NoLink, "master", "this node has no interface "+n.Link.Name+", so no pod can start",
			"name one that ip link lists"))
	case n.Link.Kind != link.Bridge || !exists:
	case master.Type() != "bridge":
		r.fail(n.problem(NoLink, "bridge", fmt.Sprintf("%s is a %s interface and no bridge, so no pod can start",
			n.Link.Name, master.Type()), "give the bridge another name"))
	case r.facts.Host.ports[master.Attrs().Index] >= mostPorts:
		r.fail(n.problem(BridgeFull, "bridge", fmt.Sprintf("bridge %s has %d ports, and Linux allows no more",
			n.Link.Name, mostPorts), "use ptp, or fewer pods; if some are orphans,").
			then(r.reader.Step("--teardown-orphans")))
	}
}

// ipv6IsOn reports a host that cannot take the IPv6 gateway of a network which it routes.
func (r *Result) ipv6IsOn(n *network) {
	if !slices.ContainsFunc(n.subnets(), func(p netip.Prefix) bool { return p.Addr().Is6() }) {
		return
	}
	dev := n.Link.GatewayLink()
	if r.facts.Host.links[dev] == nil { // a new interface starts with these
		dev = "default"
	}
	setting := "net/ipv6/conf/" + dev + "/disable_ipv6"
	value, _ := os.ReadFile("/proc/sys/" + setting)
	_, v4Err := os.Stat("/proc/sys/net/ipv4")
	_, v6Err := os.Stat("/proc/sys/net/ipv6")
	message := fmt.Sprintf("network %s has an IPv6 range, and IPv6 is off on this node, so every ADD fails", n.Network)
	if v4Err == nil && v6Err != nil {
		r.fail(n.problem(NoIPv6, "ipam", message, "remove the range, or boot without ipv6.disable=1"))
	} else if string(value) == "1\n" {
		r.fail(n.problem(NoIPv6, "ipam", message, "remove the range, or take the setting out of /etc/sysctl.d and").
			then(advice.Step{"sysctl", "-w", setting + "=0"}))
	}
}

// bridgeAddress does as the bridge plugin does, which stops at the first address that is its own or in its way.
func (r *Result) bridgeAddress(n *network) {
	present, dev := r.hostAddresses(n.Link), n.Link.GatewayLink()
	for _, g := range n.gateways() {
		var steps []advice.Step
		stale := slices.IndexFunc(present, func(p netip.Prefix) bool { return isInTheWay(p, g.Prefix) })
		if own := slices.Index(present, g.Prefix); stale < 0 || (own >= 0 && own < stale) || n.ForcesAddress {
			continue
		}
		for _, p := range slices.Backward(present) { // the first takes the others of its subnet with it
			if isInTheWay(p, g.Prefix) {
				steps = append(steps, advice.Step{"ip", "addr", "del", p.String(), "dev", dev})
			}
		}
		p := n.problem(BridgeAddress, "ipam",
			fmt.Sprintf("bridge %s has the address %s, and network %s needs it to have %s, "+
				"so every ADD fails", dev, present[stale], n.Network, g.Prefix), "")
		if present[stale].Addr() != g.Addr() {
			p.Remedy = "restart any pods in " + present[stale].Masked().String() +
				" afterwards, as they lose their gateway;"
		}
		// A bridge that leads to a router is the machine's way out, and its address the machine's.
		if out, found := r.facts.Host.defaults[dev]; found {
			p.Remedy = fmt.Sprintf(
				`%s needs that address; remove "isGateway", or give the network a bridge of its own`, out)
			r.fail(p)
			continue
		}
		r.fail(p.then(append(steps, advice.Step{"ip", "addr", "replace", g.String(), "dev", dev})...))
	}
}

// clashFinder finds the routes that overlap a subnet, without trying each in turn.
type clashFinder struct {
	host *Host
	// equal has the routes by their destination, and inside by each wider prefix of a length that some subnet has.
	equal, inside map[netip.Prefix][]route
}

func newClashFinder(h *Host, networks []network) clashFinder {
	f, lengths := clashFinder{h, map[netip.Prefix][]route{}, map[netip.Prefix][]route{}}, map[int]bool{}
	for _, n := range networks {
		for _, subnet := range n.subnets() {
			lengths[subnet.Bits()] = true
		}
	}
	for _, r := range h.routes {
		f.equal[r.to] = append(f.equal[r.to], r)
		for bits := range lengths {
			if wider, err := r.to.Addr().Prefix(bits); err == nil && bits <= r.to.Bits() {
				f.inside[wider] = append(f.inside[wider], r)
			}
		}
	}
	return f
}

// find returns a route on another interface than own that takes a part of subnet, or that subnet takes a part of.
func (f clashFinder) find(subnet netip.Prefix, own string) (route, bool) {
	if i := slices.IndexFunc(f.inside[subnet], func(r route) bool { return r.dev != own }); i >= 0 {
		return f.inside[subnet][i], true
	}
	// A wider route through a router or a tunnel is how a pod network reaches the other nodes.
	tunnels := []string{"tuntap", "vxlan", "geneve", "ipip", "wireguard", "gre", "dummy"}
	isLAN := func(r route) bool {
		l, exists := f.host.links[r.dev]
		return exists && !r.via.IsValid() && r.dev != own && !slices.Contains(tunnels, l.Type()) &&
			slices.ContainsFunc(f.host.addrs[r.dev], func(p netip.Prefix) bool { return p.Masked() == r.to })
	}
	for bits := subnet.Bits() - 1; bits > 0; bits-- {
		wider, _ := subnet.Addr().Prefix(bits)
		if i := slices.IndexFunc(f.equal[wider], isLAN); i >= 0 {
			return f.equal[wider][i], true
		}
	}
	return route{}, false
}

func (n *network) subnets() (all []netip.Prefix) {
	for _, set := range n.sets {
		for _, r := range set.Ranges {
			all = append(all, r.Subnet)
		}
	}
	return all
}

func (r *Result) subnetClash(n *network, clashes clashFinder) {
	own := n.Link.GatewayLink()
	for _, set := range n.sets {
		for _, pods := range set.Ranges {
			clash, found := clashes.find(pods.Subnet, own)
			message := fmt.Sprintf("network %s's subnet %s clashes with %s", n.Network, pods.Subnet, clash)
			if hop, isRouter := r.facts.Host.nextHop[pods.Gateway]; isRouter && pods.Gateway.IsValid() {
				found, message = true, fmt.Sprintf(
					"network %s gives this node the address %s, which is the router of %s",
					n.Network, pods.Gateway, hop)
			}
			if found {
				p := n.problem(SubnetClash, "ipam", message+", so pods or that network cannot be reached",
					"give the pods a subnet that nothing else uses")
				r.fail(r.withFreeSubnet(p, n, pods, clashes))
			}
		}
	}
}

// withFreeSubnet adds the commands that move the network, if its file has nothing else from the subnet.
func (r *Result) withFreeSubnet(p Problem, n *network, pods iprange.Range, clashes clashFinder) Problem {
	old := `"` + pods.Subnet.String() + `"`
	namesMore := slices.ContainsFunc(quotedAddress.FindAllSubmatch(n.text, -1), func(match [][]byte) bool {
		a, _ := netip.ParseAddr(string(match[1]))
		return pods.Subnet.Contains(a)
	})
	if bytes.Count(n.text, []byte(old)) != 1 || namesMore {
		return p
	}
	const tries = 8
	for range tries {
		r.offered++
		base := netip.AddrFrom4([4]byte{10, byte(200 + r.offered%40)})
		if pods.First.Is6() {
			base = netip.AddrFrom16([16]byte{0xfd, 0x10, 0x02, byte(r.offered)})
		}
		free := netip.PrefixFrom(base, pods.Subnet.Bits())
		if _, taken := clashes.find(free, ""); taken || free != free.Masked() {
			continue
		}
		p.Remedy += ", and then restart them; if no other node or router knows " + free.String() + ","
		p.Steps = []advice.Step{replaceIn(n.file, old, `"`+free.String()+`"`)}
		gateway := netip.PrefixFrom(pods.Gateway, pods.Subnet.Bits())
		if slices.Contains(r.hostAddresses(n.Link), gateway) {
			p.Steps = append(p.Steps, advice.Step{"ip", "addr", "del", gateway.String(), "dev", n.Link.GatewayLink()})
		}
		break
	}
	return p
}

var quotedAddress = regexp.MustCompile(`"([[:xdigit:].:]+)"`)
