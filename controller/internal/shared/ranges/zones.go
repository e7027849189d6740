package ranges

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Zone is the ranges of one range set that have one nodeSelector.
type Zone struct {
	// Name is the selector as text. It is "" for the ranges that select every node.
	Name     string
	Selector v1alpha1.Labels
	iprange.Set
}

// zonesOf groups a range set's ranges, which are in the order in which they were written.
func zonesOf(set iprange.Set, written v1alpha1.RangeSet) (zones []Zone) {
	for i, r := range set.Ranges {
		wanted := labels.Set{}
		for key, value := range written[i].NodeSelector {
			wanted[key] = string(value)
		}
		name := wanted.String()
		at := slices.IndexFunc(zones, func(z Zone) bool { return z.Name == name })
		if at < 0 {
			at = len(zones)
			zones = append(zones, Zone{name, written[i].NodeSelector, iprange.Set{Exclude: set.Exclude, RequestOnly: set.RequestOnly}})
		}
		zones[at].Ranges = append(zones[at].Ranges, r)
	}
	return zones
}

// Selects reports whether a node with these labels draws on the zone.
func (z Zone) Selects(has map[string]string) bool { return selects(z.Selector, has) }

func selects(selector v1alpha1.Labels, has map[string]string) bool {
	for key, wanted := range selector {
		if value, found := has[key]; !found || value != string(wanted) {
			return false
		}
	}
	return true
}

// Gives reports whether a set gives addr, in turn or on request.
func Gives(set iprange.Set, addr netip.Addr) bool { return set.Usable(addr) || set.OnRequest(addr) }

// HasZones reports whether any of its ranges has a nodeSelector.
func (r *Range) HasZones() bool {
	return slices.ContainsFunc(r.Zones, func(zones []Zone) bool { return len(zones) > 1 || zones[0].Name != "" })
}

// ZoneOf returns the indexes in Zones of the one that gives addr, in turn or on request.
func (r *Range) ZoneOf(addr netip.Addr) (set, zone int, found bool) {
	if set = r.SetOf(addr); set < 0 {
		return 0, 0, false
	}
	zone = slices.IndexFunc(r.Zones[set], func(z Zone) bool { return z.InRange(addr) })
	if zone < 0 {
		zone = slices.IndexFunc(r.Zones[set], func(z Zone) bool { return Gives(z.Set, addr) })
	}
	return set, zone, zone >= 0
}

// Share is the part of a range that one node draws on. It has one zone for each range set, made of all that select the node.
type Share []Zone

// SetOf returns the index of the range set that gives addr to the node, or -1.
func (s Share) SetOf(addr netip.Addr) int {
	return slices.IndexFunc(s, func(z Zone) bool { return Gives(z.Set, addr) })
}

// GivesInTurn reports whether addr can go to a pod of the node that asks for no particular address.
func (s Share) GivesInTurn(addr netip.Addr) bool {
	return slices.ContainsFunc(s, func(z Zone) bool { return z.Usable(addr) })
}

// ShareOf returns what a node draws on. If some range set has nothing for it, the share is nil, and why names the labels that it would need.
func (r *Range) ShareOf(name string, node foreign.NodeFacts) (share Share, why string) {
	if r.HasZones() && (node.AwaitsLabels || !node.Exists()) {
		return nil, fmt.Sprintf("the IPAMRange %s selects nodes by their labels, and node %s has yet to get its own", r.Name(), name)
	}
	for _, zones := range r.Zones {
		var joined Zone
		for _, z := range zones {
			if z.Selects(node.Labels) {
				joined.Name += z.Name + ";"
				joined.Set = iprange.Set{Ranges: slices.Concat(joined.Ranges, z.Ranges), Exclude: z.Exclude, RequestOnly: z.RequestOnly}
			}
		}
		if joined.Name == "" {
			return nil, fmt.Sprintf("no range of the IPAMRange %s selects node %s, which would need the labels of one of these: %s",
				r.Name(), name, namesOf(zones))
		}
		share = append(share, joined)
	}
	return share, ""
}

func namesOf(zones []Zone) string {
	names := make([]string, len(zones))
	for i, z := range zones {
		names[i] = "{" + z.Name + "}"
	}
	return table.SomeOf(names)
}

// SpecFor returns the spec that a node's plugin reads. It has only the ranges that select the node, so no ADD can give another zone's address.
func (r *Range) SpecFor(node foreign.NodeFacts) []byte {
	spec := r.Object.Spec
	if r.HasZones() {
		spec.Ranges = nil
		var subnets []netip.Prefix
		for i, set := range r.Object.Spec.Ranges {
			var own v1alpha1.RangeSet
			for j, written := range set {
				if selects(written.NodeSelector, node.Labels) {
					own, subnets = append(own, written), append(subnets, r.Sets[i].Ranges[j].Subnet)
				}
			}
			spec.Ranges = append(spec.Ranges, own)
		}
		spec.RequestOnly = partsIn(subnets, spec.RequestOnly)
	}
	text, _ := json.Marshal(spec) // it is plain data
	return text
}

// partsIn cuts requestOnly down to some subnets, since the plugin refuses an entry that lies outside all of its own.
func partsIn(subnets []netip.Prefix, entries []v1alpha1.AddressOrCIDR) (parts []v1alpha1.AddressOrCIDR) {
	for _, entry := range entries {
		for _, subnet := range subnets {
			switch block := blockOf(entry); {
			case !block.Overlaps(subnet):
			case block.Bits() < subnet.Bits():
				parts = append(parts, v1alpha1.AddressOrCIDR(subnet.String()))
			default:
				parts = append(parts, entry)
			}
		}
	}
	return slices.Compact(parts)
}

// blockOf takes an entry that has been parsed once.
func blockOf(entry v1alpha1.AddressOrCIDR) netip.Prefix {
	if strings.Contains(string(entry), "/") {
		block, _ := netip.ParsePrefix(string(entry))
		return block
	}
	addr, _ := netip.ParseAddr(string(entry))
	return netip.PrefixFrom(addr, addr.BitLen())
}
