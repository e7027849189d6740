package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
)

// dumpTries is how often a dump is repeated when links come and go during it.
const dumpTries = 20

// nsid is the number by which one netns knows another.
type nsid int32

const noNSID nsid = -1

// idleTunnels appear in every netns once their module is loaded.
var idleTunnels = [...]string{"tunl0", "sit0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip6gre0", "ip_vti0", "ip6_vti0"}

// route is a netlink socket. It stays in the netns where it was made.
type route struct{ nl.SocketHandle }

func dial() (*route, error) {
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	r := &route{nl.SocketHandle{Socket: socket}}
	return r, socket.SetReceiveTimeout(&nl.SocketTimeoutTv)
}

type attributes map[uint16]syscall.NetlinkRouteAttr

func (a attributes) nsid(kind uint16) nsid {
	if value := a[kind].Value; len(value) == 4 {
		return nsid(binary.NativeEndian.Uint32(value))
	}
	return noNSID
}

// message is a reply: a fixed header, then attributes.
type message struct {
	header []byte
	attributes
}

func (r *route) ask(kind, flags, headerSize int, attrs ...*nl.RtAttr) ([]message, error) {
	req := nl.NewNetlinkRequest(kind, flags)
	req.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: &r.SocketHandle}
	req.AddRawData(make([]byte, headerSize)) // all families, no filter
	for _, attr := range attrs {
		req.AddRawData(attr.Serialize())
	}
	replies, err := req.Execute(unix.NETLINK_ROUTE, 0)
	for try := 1; try < dumpTries && errors.Is(err, nl.ErrDumpInterrupted); try++ {
		replies, err = req.Execute(unix.NETLINK_ROUTE, 0)
	}
	if err != nil {
		return nil, err
	}
	messages := make([]message, len(replies))
	for i, reply := range replies {
		if len(reply) < headerSize {
			return nil, errors.New("short netlink reply")
		}
		messages[i].header = reply[:headerSize]
		if messages[i].attributes, err = nl.ParseRouteAttrAsMap(reply[headerSize:]); err != nil {
			return nil, err
		}
	}
	return messages, nil
}

type link struct {
	name string
	real bool
	peer nsid
}

func (r *route) links() ([]link, error) {
	const skipStats = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	messages, err := r.ask(unix.RTM_GETLINK, unix.NLM_F_DUMP, unix.SizeofIfInfomsg, nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStats)))
	if err != nil {
		return nil, fmt.Errorf("list links: %w", err)
	}
	links := make([]link, len(messages))
	for i, m := range messages {
		name, flags := strings.TrimRight(string(m.attributes[unix.IFLA_IFNAME].Value), "\x00"), nl.DeserializeIfInfomsg(m.header).Flags
		idle := flags&unix.IFF_UP == 0 && slices.Contains(idleTunnels[:], name)
		links[i] = link{name, flags&unix.IFF_LOOPBACK == 0 && !idle, m.nsid(unix.IFLA_LINK_NETNSID)}
	}
	return links, nil
}

// addresses lists those of the socket's netns, or of the one it knows as target.
func (r *route) addresses(target nsid) ([]netip.Addr, error) {
	var attrs []*nl.RtAttr
	if target != noNSID {
		attrs = append(attrs, nl.NewRtAttr(unix.IFA_TARGET_NETNSID, nl.Uint32Attr(uint32(target))))
	}
	messages, err := r.ask(unix.RTM_GETADDR, unix.NLM_F_DUMP, unix.SizeofIfAddrmsg, attrs...)
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	var addrs []netip.Addr
	for _, m := range messages {
		// Other families ignore the target and answer for the socket's netns.
		if target != noNSID && m.nsid(unix.IFA_TARGET_NETNSID) != target {
			continue
		}
		local, ok := m.attributes[unix.IFA_LOCAL] // where it is set, IFA_ADDRESS is the peer's
		if !ok {
			local = m.attributes[unix.IFA_ADDRESS]
		}
		if a, ok := netip.AddrFromSlice(local.Value); ok {
			addrs = append(addrs, a)
		}
	}
	return addrs, nil
}

func (r *route) nsidOf(ns handle) (nsid, error) {
	const paddedRtgenmsg = 4
	messages, err := r.ask(unix.RTM_GETNSID, 0, paddedRtgenmsg, nl.NewRtAttr(unix.NETNSA_FD, nl.Uint32Attr(uint32(ns.fd))))
	if err != nil || len(messages) == 0 {
		return noNSID, err
	}
	return messages[0].nsid(unix.NETNSA_NSID), nil
}

// administered reports whether we have CAP_NET_ADMIN over the socket's own netns.
// The capability alone could be that of a user namespace beneath its owner's.
func (r *route) administered() bool {
	return capable(unix.CAP_NET_ADMIN) && unix.SetsockoptInt(r.Socket.GetFd(), unix.SOL_SOCKET, unix.SO_MARK, 0) == nil
}

// inspect fills in the link and the addresses of ns.
func inspect(opened handle, ns *gc.Namespace) error {
	var r *route
	open := func() (err error) { r, err = dial(); return err }
	var err error
	if ns.Host {
		err = open()
	} else {
		err = opened.visit(open)
	}
	if r != nil {
		defer r.Close()
	}
	if err != nil {
		return err
	}
	links, err := r.links()
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(links, func(l link) bool { return l.real }); i >= 0 {
		ns.Link = links[i].name
	}
	ns.Addrs, err = r.addresses(noNSID)
	return err
}

// inspectPeers reaches each netns behind a link of ours that is not among known.
// It has no path and no process, and still answers on its addresses.
func inspectPeers(known []handle) ([]gc.Namespace, error) {
	r, err := dial()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	links, err := r.links()
	if err != nil {
		return nil, err
	}
	done := map[nsid]bool{noNSID: true}
	for _, opened := range known {
		id, err := r.nsidOf(opened)
		if err != nil {
			return nil, fmt.Errorf("ask for a netns's ID: %w", err)
		}
		done[id] = true
	}
	var peers []gc.Namespace
	for _, l := range links {
		if done[l.peer] {
			continue
		}
		done[l.peer] = true
		// Without strict checking the kernel ignores the target.
		if err := unix.SetsockoptInt(r.Socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
			return peers, fmt.Errorf("%s: this takes Linux 4.20: %w", l.name, err)
		}
		addrs, err := r.addresses(l.peer)
		if errors.Is(err, unix.EINVAL) {
			continue // the netns is being destroyed
		} else if errors.Is(err, unix.EACCES) && r.administered() {
			continue // the uplink of a node in a user namespace, and so none of its sandboxes
		} else if err != nil {
			return peers, fmt.Errorf("%s: %w", l.name, err)
		}
		peers = append(peers, gc.Namespace{Where: "the netns behind host link " + l.name, Link: l.name, Addrs: addrs})
	}
	return peers, nil
}
