package check

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// This file compares the networks with the host's interfaces.

// hostAddresses returns those that a bridge has for its network.
func (r *Result) hostAddresses(l link.Link) []netip.Prefix {
	if r.facts == nil {
		return nil
	}
	// No remedy may take an address off an interface that only has the bridge's name.
	if _, isBridge := r.facts.Host.links[l.Name].(*netlink.Bridge); !isBridge {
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
		r.masterExists(n)
		r.bridgePorts(n)
		if n.Routed {
			r.subnetClash(n, clashes)
			r.ipv6IsOn(n)
		}
		if r.found == before && !n.displaced {
			r.bridgeAddress(n)
		}
		if r.found == before {
			r.addressesOfOthers(n)
		}
	}
}

// masterExists is left to no rehearsal, since the remedy can list the interfaces that the admin may have meant.
func (r *Result) masterExists(n *network) {
	const mostNamed = 8
	host := r.facts.Host
	if n.Link.Kind != link.Parent || n.Link.Name == "" {
		return
	}
	if _, err := netlink.LinkByName(n.Link.Name); err == nil { // it may be an alternative name
		return
	}
	isPods := func(name string) bool { return name == "lo" || host.links[name].Type() == "veth" }
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(host.links)), isPods)
	remedy := "name one that ip link lists"
	if len(names) > 0 {
		remedy += ", such as " + strings.Join(names[:min(len(names), mostNamed)], ", ")
	}
	r.fail(n.problem(NoLink, "master", "this node has no interface "+n.Link.Name+", so no pod can start", remedy))
}

func (r *Result) bridgePorts(n *network) {
	const mostPorts = 1023
	bridge, exists := r.facts.Host.links[n.Link.Name]
	if n.Link.Kind == link.Bridge && exists && r.facts.Host.ports[bridge.Attrs().Index] >= mostPorts {
		r.fail(n.problem(BridgeFull, "bridge",
			fmt.Sprintf("bridge %s has %d ports, and Linux allows no more", n.Link.Name, mostPorts),
			"that removes any orphans\nif it is still full, use ptp or fewer pods").then(advice.Own("--teardown-orphans")))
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
		r.fail(n.problem(NoIPv6, "ipam", message, "also take the setting out of /etc/sysctl.d\nor remove the IPv6 range instead").
			then(advice.Step{"sysctl", "-w", setting + "=0"}))
	}
}

// bridgeAddress does as the bridge plugin does, which stops at the first address that is its own or in its way.
func (r *Result) bridgeAddress(n *network) {
	present := r.hostAddresses(n.Link)
	dev := n.Link.GatewayLink()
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
			p.Remedy = "then restart any pods in " + present[stale].Masked().String() + ", as they lose their gateway"
		}
		// The address of such a bridge is the machine's own, and deleting it would cut the machine off.
		if out, found := r.facts.Host.leadsOut[dev]; found {
			p.Remedy = fmt.Sprintf(
				"remove \"isGateway\", or give the network a bridge of its own\nkeep that address: %s needs it", out)
			r.fail(p)
			continue
		}
		r.fail(p.then(append(steps, advice.Step{"ip", "addr", "replace", g.String(), "dev", dev})...))
	}
}
