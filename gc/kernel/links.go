package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
)

// A dump is repeated when the list changes during it. An interrupted dump can skip an
// entry, so what several of them showed is joined.
const (
	hostLinkTries = 20
	otherTries    = 2
)

// idleTunnels appear in every netns once their module is loaded.
var idleTunnels = [...]string{"tunl0", "sit0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip6gre0", "ip_vti0", "ip6_vti0"}

type link struct {
	gc.HostLink
	name string
	// real is false for loopback and the idle tunnels.
	real bool
	// peer is the netns that has the link's other end, and peerIndex is that end.
	peer      nsid
	peerIndex int32
}

func parseLink(m message) link {
	name, flags := unix.ByteSliceToString(m.value(unix.IFLA_IFNAME)), nl.DeserializeIfInfomsg(m.header).Flags
	idle := flags&unix.IFF_UP == 0 && slices.Contains(idleTunnels[:], name)
	return link{
		HostLink: gc.HostLink{Index: m.index(), Bridge: max(m.number(unix.IFLA_MASTER), 0)},
		name:     name, real: flags&unix.IFF_LOOPBACK == 0 && !idle, peer: nsid(m.number(unix.IFLA_LINK_NETNSID)), peerIndex: m.number(unix.IFLA_LINK),
	}
}

// linkRequest is about the link with an index in the netns target. The index may be 0.
func linkRequest(kind, flags int, target nsid, index int32) request {
	const skipStats = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	r := request{kind, flags, make([]byte, unix.SizeofIfInfomsg), []*nl.RtAttr{numberAttr(unix.IFLA_EXT_MASK, skipStats)}}
	binary.NativeEndian.PutUint32(r.header[4:], uint32(index))
	if target != noNSID {
		r.attributes = append(r.attributes, numberAttr(unix.IFLA_TARGET_NETNSID, int32(target)))
	}
	return r
}

func (c *rtnlConn) dump(r request, tries int, receive func(message)) (err error) {
	for range tries {
		if err = c.ask(r, receive); !errors.Is(err, nl.ErrDumpInterrupted) {
			break
		}
	}
	return err
}

func (c *rtnlConn) links(target nsid, tries int) (links []link, err error) {
	listed := map[int32]bool{}
	err = c.dump(linkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP, target, 0), tries, func(m message) {
		if !listed[m.index()] {
			listed[m.index()], links = true, append(links, parseLink(m))
		}
	})
	return links, err
}

// hostEndOf returns the index of our end of the veth that is called name in the netns
// target, or 0 if there is no such veth.
func (c *rtnlConn) hostEndOf(target nsid, name string) int32 {
	var inner, outer link
	byName := linkRequest(unix.RTM_GETLINK, 0, target, 0)
	byName.attributes = append(byName.attributes, nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)))
	if c.ask(byName, func(m message) { inner = parseLink(m) }) != nil || inner.peerIndex <= 0 {
		return 0
	}
	// A macvlan names its parent in the same way, and that does not lead back.
	if c.ask(linkRequest(unix.RTM_GETLINK, 0, noNSID, inner.peerIndex), func(m message) { outer = parseLink(m) }) != nil || outer.peer != target {
		return 0
	}
	return outer.Index
}

// eachAddress passes on the addresses of the netns target, some perhaps twice.
func (c *rtnlConn) eachAddress(target nsid, receive func(addr netip.Addr, link int32)) error {
	r := request{unix.RTM_GETADDR, unix.NLM_F_DUMP, make([]byte, unix.SizeofIfAddrmsg), nil}
	if target != noNSID {
		r.attributes = append(r.attributes, numberAttr(unix.IFA_TARGET_NETNSID, int32(target)))
	}
	return c.dump(r, otherTries, func(m message) {
		// Other families ignore the target and answer for the socket's netns.
		if target != noNSID && nsid(m.number(unix.IFA_TARGET_NETNSID)) != target {
			return
		}
		local := m.value(unix.IFA_LOCAL) // where it is set, IFA_ADDRESS is the peer's
		if local == nil {
			local = m.value(unix.IFA_ADDRESS)
		}
		if a, ok := netip.AddrFromSlice(local); ok {
			receive(a, m.index())
		}
	})
}

// inspect fills in the addresses of the netns target, and its link if that is not known.
func (c *rtnlConn) inspect(target nsid, ns *gc.Namespace) error {
	err := c.eachAddress(target, func(a netip.Addr, _ int32) { ns.Addrs = append(ns.Addrs, a) })
	if ns.Partial = errors.Is(err, nl.ErrDumpInterrupted); err != nil && !ns.Partial {
		return fmt.Errorf("list addresses: %w", err)
	}
	if ns.Link != "" {
		return nil
	}
	links, err := c.links(target, otherTries)
	if i := slices.IndexFunc(links, func(l link) bool { return l.real }); i >= 0 {
		ns.Link = links[i].name
	} else if errors.Is(err, nl.ErrDumpInterrupted) {
		ns.Partial = true
	} else if err != nil {
		return fmt.Errorf("list links: %w", err)
	}
	return nil
}

// dialIn opens a socket inside a netns, which it keeps alive until it is closed.
func dialIn(opened handle) (conn *rtnlConn, err error) {
	err = opened.enter(func() (err error) { conn, err = dial(); return err })
	return conn, err
}

// Unplug implements [gc.Inspector].
func (*Host) Unplug(ns gc.Namespace, addr netip.Addr) error {
	conn, target, err := dialFor(ns)
	if err != nil {
		return fmt.Errorf("reach %s: %w", ns.Where, err)
	}
	defer conn.close()
	var indexes []int32
	err = conn.eachAddress(target, func(a netip.Addr, link int32) {
		if a == addr {
			indexes = append(indexes, link)
		}
	})
	if err != nil && !conn.died(target, err) {
		return fmt.Errorf("list the addresses of %s: %w", ns.Where, err)
	}
	for _, index := range indexes {
		if err := conn.ask(linkRequest(unix.RTM_DELLINK, unix.NLM_F_ACK, target, index), nil); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete the link with %s in %s: %w", addr, ns.Where, err)
		}
	}
	return nil
}

// dialFor returns a socket, and the target by which it reaches ns.
func dialFor(ns gc.Namespace) (*rtnlConn, nsid, error) {
	if ns.HasNSID {
		conn, err := dial()
		if err == nil {
			if err = conn.checkStrictly(); err != nil {
				conn.close()
			}
		}
		return conn, nsid(ns.NSID), err
	}
	opened, err := openNetNS(ns.Path)
	if err != nil {
		return nil, noNSID, err
	}
	defer opened.close()
	if opened.id() != ns.ID {
		return nil, noNSID, errors.New("another netns is at its path now")
	}
	conn, err := dialIn(opened)
	return conn, noNSID, err
}

// died reports whether err came of target's netns having been destroyed. EINVAL alone
// could also mean a request that this kernel does not understand.
func (c *rtnlConn) died(target nsid, err error) bool {
	if target == noNSID || !errors.Is(err, unix.EINVAL) {
		return false
	}
	known, err := c.knows(target)
	return err == nil && !known
}
