package check

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// This file finds the running pods that a change to the host's interfaces or routes has left behind.

// runningPod is one address of a sandbox that is alive.
type runningPod struct {
	*gc.Finding
	network *store.Store
	on      link.Link
	netns   string
}

// halfDone is how long a plugin may take between two steps of an ADD or a DEL, in which a pod looks cut off.
const halfDone = 500 * time.Millisecond

func (r *Result) cutOffPods() {
	suspects := slices.DeleteFunc(r.runningPods(), func(pod runningPod) bool {
		cut, isSeen := r.facts.Host.examine(pod)
		if !isSeen && pod.on.Known() {
			r.skip(fmt.Sprintf("whether every pod of network %s can be reached: the interface of at least one could not be found",
				pod.network.Network()))
		}
		return cut.why == ""
	})
	if len(suspects) == 0 || gc.Sleep(r.facts.Context, halfDone) != nil {
		return
	}
	host, _ := ReadHost() // the first reading has reported any error
	named := map[store.ContainerID]bool{}
	for _, pod := range suspects {
		cut, _ := host.examine(pod)
		if cut.why == "" || named[pod.Owner.ID] || !pod.network.Has(pod.Addr) {
			continue
		}
		named[pod.Owner.ID] = true
		message := fmt.Sprintf("%s has %s of network %s, and is cut off: %s", nameOf(pod.Finding), pod.Addr, pod.network.Network(), cut.why)
		if cut.mend != nil {
			r.fail(onNode(CutOff, message, "").then(cut.mend))
		} else {
			r.fail(onNode(CutOff, message, r.restart(pod.Finding)))
		}
	}
}

func (r *Result) runningPods() (pods []runningPod) {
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
	// Only a config says whether the host is meant to route a bridge.
	for _, n := range r.networks {
		if saved, isKnown := links[n.Network]; isKnown && !n.spare && link.Compare(saved, n.Link) == link.Same {
			saved.HostRoutes = n.Routed
			links[n.Network] = saved
		}
	}
	for n, f := range r.facts.Report.Findings() {
		name := n.Store.Network()
		isRunning := f.Verdict == gc.Live || (f.Verdict == gc.Held && !f.Orphan)
		if !isRunning || links[name].Kind == link.Unknown {
			continue
		}
		path := netnsOf[attachment{name, f.Owner}]
		if path == "" && f.Record != nil {
			path = f.Record.NetNS.Path
		}
		pods = append(pods, runningPod{f, n.Store, links[name], path})
	}
	return pods
}

func nameOf(f *gc.Finding) string { return cmp.Or(ident.FullName(f.Pod), string(f.Owner.ID)) }

// restart is the remedy that gives a sandbox a new ADD.
func (r *Result) restart(f *gc.Finding) string {
	if f.Pod.Namespace == "" {
		return "restart the container " + ident.ShellWord(nameOf(f)) + ", so that it gets a new address"
	}
	return "run: " + r.reader.NewSandbox(f.Owner.ID, f.Pod) + "\nthe pod then starts again, with a new address"
}

// cutOff says why a pod cannot be reached. The zero value is for one that can.
type cutOff struct {
	why string
	// mend is a command that spares the pod a restart, or nil.
	mend advice.Step
}

// examine reports false if it cannot find the pod's interface. The sandbox may have ended meanwhile, or have
// moved its address, as gVisor and KubeVirt do.
func (h *Host) examine(pod runningPod) (cut cutOff, isSeen bool) {
	sandbox, err := netns.GetFromPath(pod.netns)
	if err != nil {
		return cutOff{}, false
	}
	defer sandbox.Close()
	inside, err := netlink.NewHandleAt(sandbox, unix.NETLINK_ROUTE)
	if err != nil {
		return cutOff{}, false
	}
	defer inside.Close()
	device, err := inside.LinkByName(string(pod.Owner.IfName))
	if err != nil {
		return interfaceIsGone(inside, pod)
	}
	addrs, _ := inside.AddrList(device, netlink.FAMILY_ALL) // an interrupted list will do
	at := slices.IndexFunc(addrs, func(a netlink.Addr) bool { return prefixOf(a.IPNet).Addr() == pod.Addr })
	if at < 0 {
		return cutOff{}, false
	}
	end := podEnd{prefixOf(addrs[at].IPNet), device.Attrs().ParentIndex}
	switch {
	case device.Type() == "veth" && (pod.on.Kind == link.Bridge || pod.on.Kind == link.Routed):
		if why := h.whyOffItsBridge(end, pod.on); why != "" {
			return cutOff{why: why}, true
		}
		return h.checkWayTo(end, pod.on), true
	case pod.on.Kind == link.Parent:
		return h.checkIsUp(h.names[end.hostIndex]), true
	}
	return cutOff{}, true
}

// interfaceIsGone is for a sandbox that has no interface of the attachment's name. Linux removes a pod's macvlan with its
// parent, and its veth with the host's end. One that was only renamed still has the address, or lies under a bridge.
func interfaceIsGone(inside *netlink.Handle, pod runningPod) (cut cutOff, isSeen bool) {
	links, linksErr := inside.LinkList()
	addrs, addrsErr := inside.AddrList(nil, netlink.FAMILY_ALL)
	isRenamed := slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return prefixOf(a.IPNet).Addr() == pod.Addr }) ||
		slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().MasterIndex != 0 })
	if linksErr != nil || addrsErr != nil || isRenamed || pod.Owner.IfName == "" || !pod.on.Known() {
		return cutOff{}, false
	}
	return cutOff{why: "its interface " + string(pod.Owner.IfName) + " is gone"}, true
}

// podEnd is a sandbox's interface.
type podEnd struct {
	addr netip.Prefix
	// hostIndex is that of a veth's other end, or of a macvlan's parent.
	hostIndex int
}

// whyOffItsBridge returns "" for a sandbox that needs no bridge, or is on one and shares a subnet with its gateway.
func (h *Host) whyOffItsBridge(end podEnd, on link.Link) string {
	veth, exists := h.links[h.names[end.hostIndex]]
	if !exists || on.Kind != link.Bridge {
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

func (h *Host) checkIsUp(name string) cutOff {
	if device, exists := h.links[name]; exists && device.Attrs().Flags&net.FlagUp == 0 {
		return cutOff{"the host's interface " + name + " is down", advice.Step{"ip", "link", "set", "dev", name, "up"}}
	}
	return cutOff{}
}

// checkWayTo follows the host's packets to a sandbox behind a veth.
func (h *Host) checkWayTo(end podEnd, on link.Link) cutOff {
	veth, exists := h.links[h.names[end.hostIndex]]
	if !exists {
		return cutOff{}
	}
	// The host has a route to each pod of ptp's, and one for all the pods on a bridge.
	way, to := veth, netip.PrefixFrom(end.addr.Addr(), end.addr.Addr().BitLen())
	if bridge, isBridged := h.links[h.names[veth.Attrs().MasterIndex]].(*netlink.Bridge); isBridged {
		way, to = bridge, end.addr.Masked()
	}
	for _, device := range []netlink.Link{veth, way} {
		if down := h.checkIsUp(device.Attrs().Name); down.why != "" {
			return down
		}
	}
	if on.VLAN != 0 {
		way, exists = h.links[on.GatewayLink()]
	}
	// An interface that has a master here is in a VRF or a switch, which have routes of their own.
	if !exists || way.Attrs().MasterIndex != 0 || (on.Kind != link.Routed && !on.HostRoutes) {
		return cutOff{}
	}
	addRoute := advice.Step{"ip", "route", "replace", to.String(), "dev", way.Attrs().Name}
	switch routes, err := netlink.RouteGet(end.addr.Addr().AsSlice()); {
	case err != nil || len(routes) == 0:
		return cutOff{"the host has no route to it", addRoute}
	case routes[0].Type == unix.RTN_LOCAL: // that is a conflict
	case routes[0].LinkIndex != way.Attrs().Index:
		return cutOff{"the host's route to it leads to " + h.names[routes[0].LinkIndex] + ", and not to " + way.Attrs().Name, addRoute}
	}
	return cutOff{}
}
