package kernel

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// nsid is the number by which one netns knows another.
type nsid int32

// noNSID is the answer for a netns that has none. As a target, it is the socket's own netns.
const noNSID nsid = -1

// allowTargets makes the kernel honour the target netns of a request for addresses.
func (h *Host) allowTargets(c *rtnlConn) error {
	for _, broken := range [...]string{"6.9.0", "6.9.1", "6.9.2", "6.9.3"} {
		rest, isPrefix := strings.CutPrefix(h.release(), broken)
		if isPrefix && strings.TrimLeft(rest, "0123456789") == rest {
			return fmt.Errorf("%w: Linux %s answers for the host when it is asked about another netns, until 6.9.4",
				errors.ErrUnsupported, broken)
		}
	}
	if err := unix.SetsockoptInt(c.fd, unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return fmt.Errorf("ask for a netns by its ID, which takes Linux 5.0: %w", err)
	}
	return nil
}

func nsidRequest(kind, flags uint16, a attributes) request {
	const paddedRtgenmsg = 4
	return request{kind, flags, message{make([]byte, paddedRtgenmsg), a}}
}

// nsidBy asks for the ID of the netns that a descriptor, a thread or an ID leads to.
func (c *rtnlConn) nsidBy(attribute uint16, value int32) (nsid, error) {
	id := noNSID
	ask := nsidRequest(unix.RTM_GETNSID, 0, attributes{}.withNumber(attribute, value))
	err := c.ask(ask, func(m message) { id = nsid(m.number(unix.NETNSA_NSID)) })
	return id, err
}

func (c *rtnlConn) nsidOf(ns handle) (nsid, error) { return c.nsidBy(unix.NETNSA_FD, int32(ns.fd)) }

// nsidOfHost returns the ID that the socket's netns has for this process's. The host has
// one for itself if another program, or an earlier release, caused that.
func (c *rtnlConn) nsidOfHost() (nsid, error) { return c.nsidBy(unix.NETNSA_PID, int32(unix.Gettid())) }

// died reports whether err came of target's netns having been destroyed. EINVAL alone
// could also mean a request that this kernel does not understand.
func (c *rtnlConn) died(target nsid, err error) bool {
	if target == noNSID || !errors.Is(err, unix.EINVAL) {
		return false
	}
	_, err = c.nsidBy(unix.NETNSA_NSID, int32(target))
	return errors.Is(err, unix.ENOENT)
}

// uniqueNSID returns the ID that ADD gives the netns with a cookie. No other netns of this boot has
// that cookie. Before Linux 5.14 there is none, and a random ID is as good as unique.
func uniqueNSID(cookie uint64) nsid {
	if cookie == 0 {
		cookie = rand.Uint64()
	}
	return nsid(MinUniqueNSID + cookie%(math.MaxInt32-MinUniqueNSID))
}

// findNSID is nsidOf for one of many. The kernel searches all IDs for a netns's, so the one that ADD
// would have given it is tried first. listed is in order.
func (c *rtnlConn) findNSID(ns handle, listed []nsid) (nsid, error) {
	likely := uniqueNSID(ns.id().Cookie)
	if _, isListed := slices.BinarySearch(listed, likely); isListed {
		return likely, nil
	}
	if _, err := c.addresses(likely, unix.AF_INET, func(netip.Addr) bool { return false }); err == nil {
		return likely, nil
	}
	return c.nsidOf(ns)
}

// ensureNSID gives the netns a unique ID, unless it has one.
func (c *rtnlConn) ensureNSID(ns handle, cookie uint64) (nsid, error) {
	id, err := c.nsidOf(ns)
	if err != nil || id != noNSID {
		return id, err
	}
	id = uniqueNSID(cookie)
	both := attributes{}.withNumber(unix.NETNSA_FD, int32(ns.fd)).withNumber(unix.NETNSA_NSID, int32(id))
	err = c.ask(nsidRequest(unix.RTM_NEWNSID, unix.NLM_F_ACK, both), nil)
	if errors.Is(err, unix.EEXIST) { // another attachment's ADD came first
		return c.nsidOf(ns)
	}
	return id, err
}

const (
	// listedIDSize is what one ID takes up in the list.
	listedIDSize = 28
	// bufferOverhead is more than the kernel keeps for itself of a socket buffer's size.
	bufferOverhead = 1536
)

// listNSIDs returns the IDs in the socket's netns, and whether those are surely all. Only a list
// that left room in the kernel's first buffer is whole: Linux 7.3 ends the list there with no error,
// and 6.1 goes on by position, which skips an ID if another has gone meanwhile.
func (c *rtnlConn) listNSIDs() (ids []nsid, whole bool, err error) {
	// The buffer has 4 KiB on a socket that has yet to be read from, or while memory is short.
	for range 3 {
		list := nsidRequest(unix.RTM_GETNSID, unix.NLM_F_DUMP, nil)
		if err := c.send(list); err != nil {
			return nil, false, err
		}
		// The option's first field is the memory that the waiting reply takes up.
		buffer, _ := unix.GetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_MEMINFO)
		ids = ids[:0]
		err = c.readReplies(list, func(m message) { ids = append(ids, nsid(m.number(unix.NETNSA_NSID))) })
		whole = len(ids)*listedIDSize+bufferOverhead < max(buffer, 4<<10)
		if err != nil || whole || buffer >= largestReply {
			break
		}
	}
	return ids, whole, err
}
