package check

import (
	"bytes"
	"cmp"
	"fmt"
	"hash/crc32"
	"maps"
	"net/netip"
	"regexp"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// This file has what is wrong between two networks. Its cost is linear in their number, but for sorting.

// piece is addresses that one network hands out.
type piece struct {
	iprange.Span
	*network
}

// overlaps reports the networks that could give one address to two pods. That is
// certain to do harm on one link, and the host routes for all of its links as one.
func (r *Result) overlaps() {
	var all []piece
	byLink := map[link.Link][]piece{}
	for i := range r.networks {
		n := &r.networks[i]
		on := n.Link
		if n.Routed || on.Kind == link.Unknown {
			on = link.Link{Kind: link.Routed}
		}
		for _, set := range n.sets {
			for _, span := range slices.Concat(set.RequestOnly, set.UsableSpans()) {
				all = append(all, piece{span, n})
				if !n.spare {
					byLink[on] = append(byLink[on], piece{span, n})
				}
			}
		}
	}
	reported := map[*network]bool{}
	find := func(pieces []piece, certain bool) {
		slices.SortStableFunc(pieces, func(a, b piece) int { return a.First.Compare(b.First) })
		var widest piece
		for _, p := range pieces {
			if widest.network != nil && widest.Overlaps(p.Span) && !widest.sharesStore(p.network) &&
				!reported[p.network] {
				reported[p.network] = true
				r.report(certain, p.problem(Overlap, "ipam",
					fmt.Sprintf("network %s's range %s overlaps network %s's range %s in %s",
						p.Network, p.Span, widest.Network, widest.Span, widest.file),
					"give each network addresses of its own, unless they are isolated from each other"))
			}
			if widest.network == nil || widest.Last.Less(p.Last) {
				widest = p
			}
		}
	}
	inOrder := func(a, b link.Link) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Name, b.Name), cmp.Compare(a.VLAN, b.VLAN))
	}
	for _, on := range slices.SortedFunc(maps.Keys(byLink), inOrder) {
		find(byLink[on], true)
	}
	r.subnetOnTwoBridges(reported)
	find(slices.DeleteFunc(all, func(p piece) bool { return p.spare }), false)
}

// subnetOnTwoBridges reports, unless they have been, networks whose routes would each take the other's pods.
func (r *Result) subnetOnTwoBridges(reported map[*network]bool) {
	var all []gateway
	for i := range r.networks {
		if n := &r.networks[i]; !n.spare && n.kind != configMap {
			all = append(all, n.gateways()...)
		}
	}
	slices.SortStableFunc(all, func(a, b gateway) int { return a.Masked().Compare(b.Masked()) })
	var widest gateway
	for _, g := range all {
		if widest.network == nil || !widest.Overlaps(g.Prefix) {
			widest = g
		} else if widest.Link != g.Link && !reported[g.network] && !reported[widest.network] {
			reported[g.network] = true
			r.fail(g.problem(SubnetClash, "ipam",
				fmt.Sprintf("the host would route %s to bridge %s, and %s of network %s to %s, so some pods "+
					"cannot be reached", g.Masked(), g.Link.Name, widest.Masked(), widest.Network, widest.Link.Name),
				"give each bridge a subnet of its own"))
		}
	}
}

// sharesStore reports whether the two have one directory or one shared range, and so one owner for each address.
func (n *network) sharesStore(other *network) bool {
	isOneRange := n.SharedRange() != "" && n.SharedRange() == other.SharedRange()
	return isOneRange || (n.Network == other.Network && n.DataDir == other.DataDir)
}

// gateway is an address that the bridge plugin puts on its bridge for a network.
type gateway struct {
	netip.Prefix
	*network
}

func (n *network) gateways() (all []gateway) {
	for _, set := range n.sets {
		for _, r := range set.Ranges {
			if n.Link.Kind == link.Bridge && n.Routed && r.Gateway.IsValid() {
				all = append(all, gateway{netip.PrefixFrom(r.Gateway, r.Subnet.Bits()), n})
			}
		}
	}
	return all
}

// isInTheWay reports whether the bridge plugin refuses to add wanted to a bridge that has present.
func isInTheWay(present, wanted netip.Prefix) bool {
	return present != wanted && present.Addr().Is4() == wanted.Addr().Is4() &&
		(wanted.Addr().Is4() || present.Overlaps(wanted))
}

// sharedBridges reports the subnets that cannot both have their gateway on one bridge.
func (r *Result) sharedBridges() {
	type slot struct {
		link.Link
		is4 bool
	}
	first := map[slot]gateway{}
	for i := range r.networks {
		for _, g := range r.networks[i].gateways() {
			at := slot{g.Link, g.Addr().Is4()}
			switch other, taken := first[at]; {
			case g.spare:
			case !taken:
				first[at] = g
			case !isInTheWay(other.Prefix, g.Prefix):
			case other.network == g.network:
				r.fail(g.problem(BridgeShared, "ipam",
					fmt.Sprintf("bridge %s cannot have both %s and %s, so ADD fails once it reaches the second subnet",
						g.Link.Name, other.Prefix, g.Prefix),
					"use one larger subnet"))
			case other.kind == "" || g.kind == "" || other.kind == networkAttachment:
				// Two ConfigMaps may be for two clusters.
				other.displaced, g.displaced = true, true
				r.fail(g.problem(BridgeShared, "bridge",
					fmt.Sprintf("network %s needs bridge %s to have %s, and network %s in %s "+
						"needs it to have %s, so one of them starts no pod",
						g.Network, g.Link.Name, g.Prefix, other.Network, other.file, other.Prefix),
					"").withOwnBridge(g.network, r.hostAddresses(g.Link)))
			}
		}
	}
}

// withOwnBridge moves n to a bridge of its own. Where the file does not spell the name out, the admin must add it.
func (p Problem) withOwnBridge(n *network, present []netip.Prefix) Problem {
	const longestName = 15
	own := "br-" + string(n.Network)
	if len(own) > longestName || own == n.Link.Name { // names that are cut short could be the same
		own = fmt.Sprintf("br-%08x", crc32.ChecksumIEEE([]byte(n.Network)))
	}
	p.Remedy = fmt.Sprintf(`give network %s a bridge of its own, such as "bridge": %q`, n.Network, own)
	old := `"` + n.Link.Name + `"`
	if n.kind != "" || bytes.Count(n.text, []byte(old)) != 1 || own == n.Link.Name {
		return p
	}
	p.Remedy = fmt.Sprintf("that gives network %s a bridge of its own\nthen restart its pods", n.Network)
	p.Steps = []advice.Step{replaceIn(n.file, old, `"`+own+`"`)}
	for _, g := range n.gateways() {
		if slices.Contains(present, g.Prefix) {
			p.Steps = append(p.Steps, advice.Step{"ip", "addr", "del", g.String(), "dev", n.Link.Name})
		}
	}
	return p
}

var specialToSed = regexp.MustCompile(`[][\\.*^$|&]`)

// replaceIn is the command that replaces text in a file.
func replaceIn(file, old, replacement string) advice.Step {
	quote := func(text string) string { return specialToSed.ReplaceAllString(text, `\$0`) }
	return advice.Step{"sed", "-i", "s|" + quote(old) + "|" + quote(replacement) + "|", file}
}
