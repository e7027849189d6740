package adopt

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file finds who has the range's addresses today.

// holder is a running pod's interface.
type holder struct {
	lease.Pod
	Node string
}

// census is one reading of the pods and the leases.
type census struct {
	r       *ranges.Range
	sharing map[string]network
	holders map[netip.Addr][]holder
	// outside are the addresses that pods have on the range's networks, and that the range does not give. Pods have asked for those.
	outside map[netip.Addr][]holder
	leases  map[netip.Addr]*v1alpha1.IPAMLease
	// launchers has the pods of each VMI, and guests a line for each address that a guest has and its pod has not.
	launchers map[types.UID][]*foreign.Pod
	guests    map[string]bool
}

func (p *plan) newCensus() census {
	return census{
		r: ranges.Parse(p.object), sharing: p.sharing, holders: map[netip.Addr][]holder{}, outside: map[netip.Addr][]holder{},
		leases: map[netip.Addr]*v1alpha1.IPAMLease{}, launchers: map[types.UID][]*foreign.Pod{}, guests: map[string]bool{},
	}
}

// interfacesOf returns those of a pod that are on the range's networks.
func (c census) interfacesOf(pod *foreign.Pod) []foreign.PodInterface {
	return slices.DeleteFunc(pod.Interfaces(), func(i foreign.PodInterface) bool { _, isSharing := c.sharing[i.Definition]; return !isSharing })
}

func (c census) addPod(pod *foreign.Pod) {
	interfaces := c.interfacesOf(pod)
	for _, i := range interfaces {
		for _, addr := range i.Addresses() {
			found := c.holders
			if c.r.SetOf(addr) < 0 {
				found = c.outside
			}
			found[addr] = append(found[addr], holder{pod.With(i.Name), pod.Spec.NodeName})
		}
	}
	if vmi := pod.ControllingVMI(); vmi != nil && len(interfaces) > 0 {
		c.launchers[vmi.UID] = append(c.launchers[vmi.UID], pod)
	}
}

// addVMI finds a guest that has kept its address through a migration, in which its pod got another.
func (c census) addVMI(vmi *foreign.VMI) {
	for _, pod := range c.launchers[vmi.UID] {
		for _, i := range c.interfacesOf(pod) {
			for _, addr := range vmi.GuestAddresses(i.Name) {
				if c.r.SetOf(addr) >= 0 && !slices.Contains(i.Addresses(), addr) {
					c.guests[fmt.Sprintf("guest: the virtual machine %s/%s has %s, and its pod has %s; it keeps the guest's",
						vmi.Namespace, vmi.Name, addr, strings.Join(i.IPs, " and "))] = true
				}
			}
		}
	}
}

// requested sorts the addresses outside the range into those that requestOnly can take, and a line for each of the others.
func (c census) requested() (addrs []netip.Addr, lines []string) {
	for _, addr := range slices.SortedFunc(maps.Keys(c.outside), netip.Addr.Compare) {
		isHost := func(set iprange.Set) bool {
			return slices.ContainsFunc(set.Ranges, func(r iprange.Range) bool { return iprange.HostsOf(r.Subnet).Contains(addr) && addr != r.Gateway })
		}
		pod := c.outside[addr][0].FullName()
		if slices.ContainsFunc(c.r.Sets, isHost) {
			addrs = append(addrs, addr)
			lines = append(lines, fmt.Sprintf("note: %s has %s, which is outside the range, so that goes into requestOnly", pod, addr))
		} else {
			lines = append(lines, fmt.Sprintf("outside: %s has %s, which no subnet of the range gives; if it asks for that, it cannot restart", pod, addr))
		}
	}
	return addrs, lines
}

// adopted counts the leases that the monitor has made for running pods.
func (c census) adopted() (count int) {
	for _, l := range c.leases {
		if len(l.Spec.Adopted) > 0 {
			count++
		}
	}
	return count
}

// isOurs reports whether h has its address from the shared range.
func (c census) isOurs(addr netip.Addr, h holder) bool {
	l := c.leases[addr]
	return l != nil && len(l.Spec.Adopted) == 0 && slices.ContainsFunc(l.Holders(), func(held v1alpha1.Holder) bool { return held.Node == h.Node })
}

// clashes lists the pods that have an address from the other IPAM which we have leased to another node.
func (c census) clashes() (lines []string) {
	for addr, l := range c.leases {
		for _, h := range c.holders[addr] {
			if len(l.Spec.Adopted) == 0 && !c.isOurs(addr, h) {
				lines = append(lines, fmt.Sprintf("%s is on %s, and is leased to node %s; delete that pod", addr, h.FullName(), l.Spec.Node))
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
		if c.r.Object.Spec.Whereabouts == nil || !f.includes(*c.r.Object.Spec.Whereabouts, pool) {
			continue
		}
		for addr, entry := range pool.Entries {
			if _, isPlaceholder := pools.MarkOf(entry); !isPlaceholder && c.r.SetOf(addr) >= 0 && !slices.Contains(recorded[addr], entry.Pod) {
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
			pods = append(pods, h.FullName()+" on "+h.Node)
			if c.r.Object.Spec.Whereabouts != nil && !slices.Contains(recorded[addr], h.FullName()) && !c.isOurs(addr, h) {
				unrecorded++
				lines = append(lines, fmt.Sprintf("unrecorded: %s is on %s, and whereabouts has no record of that", addr, h.FullName()))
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
	if c.r.Object.Spec.Whereabouts != nil {
		summary += fmt.Sprintf(" and %d unrecorded; whereabouts has %d more that no running pod shows", unrecorded, stale)
	}
	return append(slices.Concat(lines, slices.Sorted(maps.Keys(c.guests))), summary)
}
