package check

import (
	"bytes"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file finds the pods' addresses that the host, its routes or its routers use too.

// clashFinder finds the routes that overlap a subnet, without trying each in turn.
type clashFinder struct {
	host *Host
	// equal has the routes by their destination, and inside by each wider prefix of a length that some subnet has.
	equal, inside map[netip.Prefix][]route
	// configured has every network's subnets, since one that has yet to start a pod has no route.
	configured iprange.Spans
}

func newClashFinder(h *Host, networks []network) clashFinder {
	f := clashFinder{host: h, equal: map[netip.Prefix][]route{}, inside: map[netip.Prefix][]route{}}
	lengths := map[int]bool{}
	for _, n := range networks {
		for _, subnet := range n.subnets() {
			lengths[subnet.Bits()] = true
			f.configured = append(f.configured, iprange.SpanOf(subnet))
		}
	}
	f.configured = iprange.Merge(f.configured)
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
			if hop, isRouter := r.facts.Host.nextHop[pods.Gateway]; isRouter {
				found = true
				message = fmt.Sprintf(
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

const keepOutOfRange = "move rangeStart or rangeEnd past that address\nwith ipam-local, it can go in exclude instead"

// addressesOfOthers reports a range that would give a pod the address of a router on its link. Under stock
// host-local it also warns of the host's own addresses, which ipam-local passes over.
func (r *Result) addressesOfOthers(n *network) {
	host, dev := r.facts.Host, n.Link.GatewayLink()
	if n.Link.Kind == link.Parent && dev == "" {
		dev = host.defaultLink
	}
	isStock := !n.Ours && r.facts.Plugin.HostLocal.Kind == output.HostLocal
	for _, set := range n.sets {
		// On a network that the host routes, a next hop is one of the pods.
		for _, a := range usableAmong(set, host.routers) {
			if hop := host.nextHop[a]; !n.Routed && hop.dev == dev {
				r.fail(n.problem(AddressTaken, "ipam",
					fmt.Sprintf("network %s can give a pod %s, which is the router of %s", n.Network, a, hop), keepOutOfRange))
			}
		}
		for _, a := range usableAmong(set, host.own) {
			isOnLink := slices.ContainsFunc(host.addrs[dev], func(p netip.Prefix) bool { return p.Addr() == a })
			if isStock && (n.Routed || isOnLink) {
				r.warn(n.problem(AddressTaken, "ipam",
					fmt.Sprintf("network %s can give a pod %s, which this node has", n.Network, a), keepOutOfRange))
			}
		}
	}
}

// usableAmong returns those of the sorted addresses that set hands out.
func usableAmong(set iprange.Set, sorted []netip.Addr) (found []netip.Addr) {
	for _, span := range set.UsableSpans() {
		i, _ := slices.BinarySearchFunc(sorted, span.First, netip.Addr.Compare)
		for ; i < len(sorted) && span.Contains(sorted[i]); i++ {
			found = append(found, sorted[i])
		}
	}
	return found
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
		_, configured := clashes.configured.Overlapping(iprange.SpanOf(free))
		if _, routed := clashes.find(free, ""); routed || configured || free != free.Masked() {
			continue
		}
		p.Remedy = "that moves the pods to " + free.String() + ", which no other node or router may be using\n" +
			"then restart the network's pods"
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
