package gc

import (
	"context"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// holder is an interface that has an address.
type holder struct {
	ns *kernel.Namespace
	*kernel.Interface
	// relation is that of its link to the network in question.
	relation link.Relation
}

// relationTo answers "may this interface be on this network's link?", for ADD, the collector
// and release alike. The answer is Apart only if something shows that.
func (o *observations) relationTo(n *NetworkReport, addr netip.Addr, h holder) link.Relation {
	relation := link.Closest(n.onHost, h.Link)
	if h.ns.Host {
		// The host answers for each of its addresses on every link that it routes for, and an
		// address on an idle interface is there for just that.
		if h.Idle || relation == link.Unsure || link.Closest(n.onHost, link.Link{Kind: link.Routed}) == link.Same {
			return link.Same
		}
		return relation
	}
	if relation != link.Unsure {
		return relation
	}
	for _, other := range o.reservationsOf(addr) {
		if n.isApartFrom(other.network) && o.netnsOf(other.network, other.Reservation).found == h.ns {
			return link.Apart
		}
	}
	return link.Unsure
}

// isApartFrom reports whether another network is on another link. It may be n under an earlier name, unless their configs differ.
func (n *NetworkReport) isApartFrom(other *NetworkReport) bool {
	if other.Store.Dir() == n.Store.Dir() {
		return false
	}
	ours := n.onHost[0]
	mayBeOurs := func(theirs link.Link) bool {
		return !ours.Known() || !theirs.Known() || link.Closest(n.onHost, theirs) == link.Same
	}
	return ours.Kind == link.Unknown || !slices.ContainsFunc(other.onHost, mayBeOurs)
}

// usersOnLink returns the interfaces that have addr, and the READY sandboxes that report it, less
// those that are shown to be on another link. The owner and its netns count wherever they are.
func (o *observations) usersOnLink(
	n *NetworkReport, addr netip.Addr, owner store.ContainerID, own *kernel.Namespace,
) (holders []holder, reporters []*Sandbox) {
	podsElsewhere, othersHere := 0, 0
	for _, h := range o.holders[addr] {
		h.relation = link.Same
		if h.ns != own {
			h.relation = o.relationTo(n, addr, h)
		}
		if h.relation != link.Apart {
			holders = append(holders, h)
		}
		switch {
		case h.ns == own || h.ns.Host || h.Link.Kind == link.Nowhere:
		case h.relation == link.Apart:
			podsElsewhere++
		default:
			othersHere++
		}
	}
	// The runtime does not say which link a pod is on, so the kernel or the pod's own file must account for it.
	for _, s := range o.reporters[addr] {
		isItsFileElsewhere := func(other findingInNetwork) bool { return other.Owner.ID == s.ID && n.isApartFrom(other.network) }
		if s.ID == owner || othersHere > 0 || (podsElsewhere == 0 && !slices.ContainsFunc(o.reservationsOf(addr), isItsFileElsewhere)) {
			reporters = append(reporters, s)
		}
	}
	return holders, reporters
}

// sandboxesWithAddress returns the namespaces among the holders that are sandboxes of the node's, and
// counts those that are surely on the network's link. A netns that is nested in a pod is none.
func (f *facts) sandboxesWithAddress() (sandboxes []*kernel.Namespace, onOneLink int) {
	for _, h := range f.holders {
		if h.ns.Host || slices.Contains(sandboxes, h.ns) || (h.relation != link.Same && len(h.ns.HostLinks) == 0) {
			continue
		}
		sandboxes = append(sandboxes, h.ns)
		if h.relation == link.Same {
			onOneLink++
		}
	}
	return sandboxes, onOneLink
}

// provenHolder returns an interface that is proof of the address's use, or nil.
func (f *facts) provenHolder() *holder {
	for i, h := range f.holders {
		// A netns that only a socket keeps can never be opened. It has an ID here because it is, or was, a sandbox.
		cannotBeOpened := h.ns.Path == "" && h.ns.Err == nil && f.lookErr == nil
		if h.ns.Host || h.Given || cannotBeOpened {
			return &f.holders[i]
		}
	}
	return nil
}

// hidesItsLink reports whether only a look from inside h's netns can tell if h is on the network's link.
// That goes for lo too, since the sandbox may bridge the host's interface inward.
func (h holder) hidesItsLink() bool {
	unknown := h.relation == link.Unsure && h.Link.Kind == link.Unknown
	return !h.ns.Host && h.ns.Path == "" && (unknown || h.Link.Kind == link.Nowhere)
}

// onAParent reports whether the network's sandboxes leave no trace among the host's interfaces.
func (f *facts) onAParent() bool {
	return slices.ContainsFunc(f.links, func(l link.Link) bool { return l.Kind == link.Parent })
}

func (o *observations) findNetworksLinks() {
	for _, n := range o.allNetworks() {
		o.findLinksOnHost(n)
	}
}

// findLinksOnHost sets n.onHost. It gives each link the name that the host's interfaces lead to,
// as the kernel does for a sandbox's, so that the two can be compared.
func (o *observations) findLinksOnHost(n *NetworkReport) {
	n.onHost = make([]link.Link, max(len(n.Links), 1))
	for i, configured := range n.Links {
		actual, exists := o.hostLinks[configured.Name]
		switch {
		case configured.Kind == link.Parent && !exists:
			actual = link.Link{Kind: link.Parent}
		case configured.Kind == link.Other || !exists:
			actual = configured
		case configured.VLAN != 0 && (configured.Kind == link.Parent || actual.VLAN != 0):
			actual.VLAN = configured.VLAN
		}
		if actual.Kind != link.Unknown {
			actual.Kind, actual.HostRoutes = configured.Kind, actual.HostRoutes || configured.HostRoutes
		}
		n.onHost[i] = actual
	}
	// A main plugin that we do not know may have put the new sandbox on a bridge already.
	if kind := n.onHost[0].Kind; o.newNetNS != "" && (kind == link.Unknown || kind == link.Other) {
		n.onHost = append(n.onHost, o.bridgesOf(o.newNetNS)...)
	}
	n.onHost = link.Reach(n.onHost, o.view.Joins)
}

func (o *observations) bridgesOf(path string) (bridges []link.Link) {
	for _, ns := range o.view.Namespaces {
		for _, iface := range ns.Interfaces {
			if ns.Path == path && iface.Link.Kind == link.Bridge {
				bridges = append(bridges, iface.Link)
			}
		}
	}
	return bridges
}

// reservationsOf returns addr's in every network that shares a data directory with a target.
func (o *observations) reservationsOf(addr netip.Addr) []findingInNetwork {
	o.wantNeighbours = true
	if o.reservations == nil {
		o.reservations = map[netip.Addr][]findingInNetwork{}
		for _, n := range o.allNetworks() {
			for i := range n.Findings {
				if f := &n.Findings[i]; f.Reserved() && len(o.holders[f.Addr])+len(o.reporters[f.Addr]) > 0 {
					o.reservations[f.Addr] = append(o.reservations[f.Addr], findingInNetwork{f, n})
				}
			}
		}
	}
	return o.reservations[addr]
}

// readNeighbours passes over what it cannot read, which then shows nothing to be on another link.
func (o *observations) readNeighbours() *Report {
	neighbours, known := new(Report), map[string]bool{}
	for _, n := range o.report.Networks {
		known[n.Store.Dir()] = true
	}
	for _, n := range o.report.Networks {
		if known[n.Store.DataDir()] {
			continue
		}
		known[n.Store.DataDir()] = true
		for _, s := range n.Store.Neighbours() {
			if !known[s.Dir()] {
				snap, err := s.Snapshot(context.Background())
				neighbours.Networks = append(neighbours.Networks, newNetworkReport(Target{Store: s}, snap, err))
			}
		}
	}
	return neighbours
}
