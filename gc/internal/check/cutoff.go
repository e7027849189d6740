package check

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// This file finds the running pods that a change to their bridge has left behind.

func (r *Result) cutOffPods() {
	type attachment struct {
		network store.Network
		owner   store.Owner
	}
	netnsOf := map[attachment]string{}
	for _, entry := range r.facts.Cache {
		netnsOf[attachment{entry.Network, entry.Owner}] = entry.NetNS
	}
	links := map[store.Network]link.Link{}
	for _, n := range r.facts.Networks {
		links[n.Store.Network()] = n.Link
	}
	named := map[store.ContainerID]bool{}
	for n, f := range r.facts.Report.Findings() {
		name := n.Store.Network()
		isRunning := f.Verdict == gc.Live || (f.Verdict == gc.Held && !f.Orphan)
		if !isRunning || links[name].Kind != link.Bridge || named[f.Owner.ID] {
			continue
		}
		path := netnsOf[attachment{name, f.Owner}]
		if path == "" && f.Record != nil {
			path = f.Record.NetNS.Path
		}
		end, found := findVeth(path, f.Owner.IfName, f.Addr)
		if !found {
			r.skip(fmt.Sprintf("whether every pod of network %s is on its bridge: the veth of at least one could not be found", name))
			continue
		}
		if why := r.facts.Host.whyCutOff(end, links[name]); why != "" {
			named[f.Owner.ID] = true
			message := fmt.Sprintf("%s has %s of network %s, and is cut off: %s", nameOf(f), f.Addr, name, why)
			r.fail(onNode(CutOff, message, r.restart(f)))
		}
	}
}

func nameOf(f *gc.Finding) string { return cmp.Or(ident.FullName(f.Pod), string(f.Owner.ID)) }

// restart is the remedy that gives a sandbox a new ADD.
func (r *Result) restart(f *gc.Finding) string {
	if f.Pod.Namespace == "" {
		return "restart the container " + ident.ShellWord(nameOf(f)) + ", so that it gets a new address"
	}
	return "run: " + r.reader.NewSandbox(f.Owner.ID, f.Pod) + "\nthe pod then starts again, with a new address"
}

// vethEnd is a sandbox's end of a veth.
type vethEnd struct {
	addr netip.Prefix
	// hostIndex is that of the other end.
	hostIndex int
}

// findVeth finds nothing if the sandbox has ended meanwhile, or the path now leads to another.
func findVeth(path string, name store.IfName, addr netip.Addr) (vethEnd, bool) {
	sandbox, err := netns.GetFromPath(path)
	if err != nil {
		return vethEnd{}, false
	}
	defer sandbox.Close()
	inside, err := netlink.NewHandleAt(sandbox, unix.NETLINK_ROUTE)
	if err != nil {
		return vethEnd{}, false
	}
	defer inside.Close()
	veth, err := inside.LinkByName(string(name))
	if err != nil || veth.Type() != "veth" {
		return vethEnd{}, false
	}
	addrs, _ := inside.AddrList(veth, netlink.FAMILY_ALL)
	for _, a := range addrs {
		if p := prefixOf(a.IPNet); p.Addr() == addr {
			return vethEnd{p, veth.Attrs().ParentIndex}, true
		}
	}
	return vethEnd{}, false
}

// whyCutOff returns "" for a sandbox that is on a bridge, and shares a subnet with its gateway if it should have one.
func (h *Host) whyCutOff(end vethEnd, on link.Link) string {
	veth, exists := h.links[h.names[end.hostIndex]]
	if !exists {
		return ""
	}
	bridge := h.names[veth.Attrs().MasterIndex]
	isNeighbour := func(p netip.Prefix) bool { return p.Contains(end.addr.Addr()) && end.addr.Contains(p.Addr()) }
	isGlobal := func(p netip.Prefix) bool { return p.Addr().IsGlobalUnicast() }
	switch {
	case bridge == "" && !slices.ContainsFunc(h.addrs[veth.Attrs().Name], isGlobal): // else it is from a time of ptp
		return "its veth " + veth.Attrs().Name + " is on no bridge"
	case bridge != "" && on.HostRoutes && on.VLAN == 0 && !slices.ContainsFunc(h.addrs[bridge], isNeighbour):
		return "bridge " + bridge + " no longer has its gateway"
	}
	return ""
}
