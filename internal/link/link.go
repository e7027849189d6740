// Package link says what an interface or a network is attached to. An address matters only
// on its own link, so isolated networks may share a subnet.
package link

import (
	"slices"
	"strconv"
)

// Kind is how a link joins its interfaces.
type Kind uint8

// The kinds.
const (
	// Unknown could be any link.
	Unknown Kind = iota
	// Nowhere is an interface that leads out of its netns to nothing, such as lo.
	Nowhere
	// Routed is all the veths that are on no bridge, since the host routes between them.
	Routed
	// Bridge is the ports of one of the host's bridges.
	Bridge
	// Parent is the macvlan, ipvlan or vlan interfaces on one of the host's.
	Parent
	// Other belongs to a main plugin that we do not know. Its name is a digest of the config.
	Other
)

// Link is one broadcast domain, as far as this machine shows it.
type Link struct {
	Kind Kind
	// Name is the bridge's or the parent's. It is empty if that is unknown.
	Name string
	VLAN int
	// HostRoutes is whether the host has an address on the link, and so routes to its pods.
	HostRoutes bool
}

// Relation is what is known of two links.
type Relation uint8

// The relations. Only Apart lets two sandboxes have one address.
const (
	Apart Relation = iota
	Unsure
	Same
)

// Compare says whether an address on a can clash with the same address on b.
func Compare(a, b Link) Relation {
	switch {
	case a.Kind == Nowhere || b.Kind == Nowhere:
		return Apart
	case a.Kind == Unknown || b.Kind == Unknown || (a.Kind == Other) != (b.Kind == Other):
		return Unsure
	case a.routed() && b.routed() && (a.Kind == Routed || b.Kind == Routed):
		return Same // the host's route to one pod would take the other's traffic
	case a.Name == "" || b.Name == "": // a veth that is on no bridge may yet be put on one
		return Unsure
	case a.Name == b.Name && a.VLAN == b.VLAN:
		return Same
	}
	return Apart
}

func (l Link) routed() bool { return l.Kind == Routed || l.HostRoutes }

// Known reports whether l says which link it is.
func (l Link) Known() bool { return l.Kind == Routed || l.Name != "" }

// GatewayLink is the interface on which the bridge plugin puts the gateway of a bridge or its VLAN.
func (l Link) GatewayLink() string {
	if l.VLAN != 0 {
		return l.Name + "." + strconv.Itoa(l.VLAN)
	}
	return l.Name
}

// Join is two links between which frames pass, as they do between two bridges that a veth joins.
type Join [2]Link

// Reach returns links, and all that joins lead to from them.
func Reach(links []Link, joins []Join) []Link {
	for i := 0; i < len(links); i++ {
		for _, join := range joins {
			for side, near := range join {
				far := join[1-side]
				if !near.Known() || near.Name != links[i].Name {
					continue
				}
				if near.VLAN != links[i].VLAN { // such frames pass with their tag, if at all
					far.VLAN = links[i].VLAN
				}
				if !slices.Contains(links, far) {
					links = append(links, far)
				}
			}
		}
	}
	return links
}

// Closest returns the relation of other to the nearest of links.
func Closest(links []Link, other Link) Relation {
	closest := Apart
	for _, l := range links {
		switch Compare(l, other) {
		case Same:
			return Same
		case Unsure:
			closest = Unsure
		case Apart:
		}
	}
	return closest
}
