package adopt

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file finds who has the range's addresses today.

// holder is a running pod's interface.
type holder struct {
	lending.PodRef
	ifName  ident.IfName
	network network
}

func (h holder) pod() string { return h.Namespace + "/" + h.Name }

// census is one reading of the pods and the leases.
type census struct {
	r       *lending.Range
	holders map[netip.Addr][]holder
	leases  map[netip.Addr]*lending.IPAMLease
}

func (p *plan) takeCensus(pods []*lending.Pod, leases []*lending.IPAMLease) census {
	c := census{lending.NewRange(p.object), map[netip.Addr][]holder{}, map[netip.Addr]*lending.IPAMLease{}}
	for _, l := range leases {
		c.leases[l.Spec.Address] = l
	}
	for _, pod := range pods {
		for _, iface := range pod.Interfaces() {
			name := iface.Network
			if !strings.Contains(name, "/") { // older releases of Multus leave out the pod's own namespace
				name = pod.Namespace + "/" + name
			}
			n, isSharing := p.sharing[name]
			ref := lending.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Node: pod.Spec.NodeName}
			for _, addr := range iface.Addresses() {
				if isSharing && c.r.SetOf(addr) >= 0 {
					c.holders[addr] = append(c.holders[addr], holder{ref, ident.IfName(iface.Name), n})
				}
			}
		}
	}
	return c
}

// isOurs reports whether h has its address from the shared range.
func (c census) isOurs(addr netip.Addr, h holder) bool {
	l := c.leases[addr]
	return l != nil && len(l.Spec.Adopted) == 0 && l.Spec.Node == h.Node
}

// clashes lists the pods that have an address from the other IPAM which we have leased to another node.
func (c census) clashes() (lines []string) {
	for addr, l := range c.leases {
		for _, h := range c.holders[addr] {
			if len(l.Spec.Adopted) == 0 && l.Spec.Node != h.Node {
				lines = append(lines, fmt.Sprintf("%s is on %s, and is leased to node %s; delete that pod", addr, h.pod(), l.Spec.Node))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

// findings lists the duplicates, and the addresses that whereabouts has no record of.
func (c census) findings(f facts) (lines []string) {
	recorded := map[netip.Addr][]string{}
	for _, pool := range f.pools {
		if c.r.Whereabouts == nil || !f.includes(*c.r.Whereabouts, pool) {
			continue
		}
		for addr, entry := range pool.Entries {
			if !entry.IsPlaceholder() && c.r.SetOf(addr) >= 0 && !slices.Contains(recorded[addr], entry.Pod) {
				recorded[addr] = append(recorded[addr], entry.Pod)
			}
		}
	}
	duplicates, unrecorded, stale := 0, 0, 0
	addrs := slices.AppendSeq(slices.Collect(maps.Keys(c.holders)), maps.Keys(recorded))
	slices.SortFunc(addrs, netip.Addr.Compare)
	for _, addr := range slices.Compact(addrs) {
		var pods []string
		for _, h := range c.holders[addr] {
			pods = append(pods, h.pod()+" on "+h.Node)
			if c.r.Whereabouts != nil && !slices.Contains(recorded[addr], h.pod()) && !c.isOurs(addr, h) {
				unrecorded++
				lines = append(lines, fmt.Sprintf("unrecorded: %s is on %s, and whereabouts has no record of that", addr, h.pod()))
			}
		}
		switch {
		case len(pods) > 1:
			duplicates++
			lines = append(lines, fmt.Sprintf("duplicate: %s is on %s; restart all but one afterwards", addr, strings.Join(pods, " and ")))
		case len(recorded[addr]) > 1:
			duplicates++
			lines = append(lines, fmt.Sprintf("duplicate: whereabouts' pools give %s to %q", addr, recorded[addr]))
		case len(pods) == 0:
			stale++
		}
	}
	summary := fmt.Sprintf("running pods have %d of the addresses, with %s", len(c.holders), table.Plural(duplicates, "duplicate"))
	if c.r.Whereabouts != nil {
		summary += fmt.Sprintf(" and %d unrecorded; whereabouts has %d more that no running pod shows", unrecorded, stale)
	}
	return append(lines, summary)
}

// leasesToWrite keeps each running pod's address taken, whatever becomes of whereabouts' record of it.
// A lease that has a UID exists, and needs its new list of pods.
func (c census) leasesToWrite(nodes map[string]*lending.NodeObject) (all []*lending.IPAMLease) {
	for _, addr := range slices.SortedFunc(maps.Keys(c.holders), netip.Addr.Compare) {
		l := c.leases[addr]
		if l != nil && len(l.Spec.Adopted) == 0 {
			continue
		}
		if l == nil {
			l = c.newLease(addr, c.holders[addr][0], nodes)
		}
		changed := *l
		changed.Spec.Adopted = slices.Clone(l.Spec.Adopted)
		for _, h := range c.holders[addr] {
			if !slices.Contains(changed.Spec.Adopted, h.PodRef) {
				changed.Spec.Adopted = append(changed.Spec.Adopted, h.PodRef)
			}
		}
		if len(changed.Spec.Adopted) > len(l.Spec.Adopted) {
			all = append(all, &changed)
		}
	}
	return all
}

func (c census) newLease(addr netip.Addr, h holder, nodes map[string]*lending.NodeObject) *lending.IPAMLease {
	spec := lending.LeaseSpec{
		Network: lease.Network{Range: c.r.Name(), Name: h.network.now.Network, DataDir: h.network.before.DataDir},
		Address: addr, Node: h.Node, Request: lease.RequestID("adopted-" + h.UID),
		Follower: ident.FollowerOf(ident.Pod{Namespace: h.Namespace, Name: h.Name}, h.ifName),
	}
	if node := nodes[h.Node]; node != nil {
		spec.NodeUID, spec.Boot = node.UID, node.Status.NodeInfo.BootID
	}
	return lending.NewLease(spec, lending.Used)
}
