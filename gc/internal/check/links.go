package check

import (
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/ipamlocal/ipam-local/gc/advice"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// This file compares the networks with the host's interfaces.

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
		if r.found == before {
			r.addressesOfOthers(n)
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
		// The address of such a bridge is the machine's own, and deleting it would cut the machine off.
		if out, found := r.facts.Host.leadsOut[dev]; found {
			p.Remedy = fmt.Sprintf(
				`%s needs that address; remove "isGateway", or give the network a bridge of its own`, out)
			r.fail(p)
			continue
		}
		r.fail(p.then(append(steps, advice.Step{"ip", "addr", "replace", g.String(), "dev", dev})...))
	}
}
