package kernel

import (
	"errors"
	"math"
	"math/rand/v2"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
)

// nsid is the number by which one netns knows another. Never list them all: the
// kernel can end that list early, with no error.
type nsid int32

// noNSID is the answer for a netns that has none. As a target, it is the socket's own netns.
const noNSID nsid = -1

func nsidRequest(kind, flags int, attributes ...*nl.RtAttr) request {
	const paddedRtgenmsg = 4
	return request{kind, flags, make([]byte, paddedRtgenmsg), attributes}
}

func (c *rtnlConn) nsidOf(ns handle) (nsid, error) {
	id := noNSID
	err := c.ask(nsidRequest(unix.RTM_GETNSID, 0, numberAttr(unix.NETNSA_FD, int32(ns.fd))), func(m message) { id = nsid(m.number(unix.NETNSA_NSID)) })
	return id, err
}

// knows reports whether a netns has the ID.
func (c *rtnlConn) knows(id nsid) (bool, error) {
	err := c.ask(nsidRequest(unix.RTM_GETNSID, 0, numberAttr(unix.NETNSA_NSID, int32(id))), nil)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return true, err
}

// ensureNSID gives the netns a random ID, unless it has one.
func (c *rtnlConn) ensureNSID(ns handle) (nsid, error) {
	id, err := c.nsidOf(ns)
	if err != nil || id != noNSID {
		return id, err
	}
	id = nsid(gc.MinUniqueNSID + rand.Int32N(math.MaxInt32-gc.MinUniqueNSID))
	err = c.ask(nsidRequest(unix.RTM_NEWNSID, unix.NLM_F_ACK, numberAttr(unix.NETNSA_FD, int32(ns.fd)), numberAttr(unix.NETNSA_NSID, int32(id))), nil)
	if errors.Is(err, unix.EEXIST) { // another attachment's ADD came first
		return c.nsidOf(ns)
	}
	return id, err
}
