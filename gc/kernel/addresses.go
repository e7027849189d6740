package kernel

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// addressTries is how often a list of addresses is asked for, if it changes while it is sent.
const addressTries = 5

// errDied means that the netns with an ID has been destroyed.
var errDied = errors.New("the netns has ended")

// assigned is an address and the index of the interface that has it.
type assigned struct {
	addr  netip.Addr
	index int32
}

// addresses lists those of the netns target that are of a family, and wanted. A list that changes
// as it is sent can skip an address of the interface that changed. So it is asked for again, until
// it is whole or shows no wanted address that the earlier ones lacked.
func (c *rtnlConn) addresses(target nsid, family uint8, wanted func(netip.Addr) bool) (found []assigned, err error) {
	r := request{unix.RTM_GETADDR, unix.NLM_F_DUMP, message{header: []byte{family, unix.SizeofIfAddrmsg - 1: 0}}}
	if target != noNSID {
		r.attributes = r.withNumber(unix.IFA_TARGET_NETNSID, int32(target))
	}
	var known map[assigned]bool
	receive := func(m message) {
		// Families other than IP ignore the target and answer for the socket's netns.
		if target != noNSID && nsid(m.number(unix.IFA_TARGET_NETNSID)) != target {
			return
		}
		local := m.value(unix.IFA_LOCAL) // where it is set, IFA_ADDRESS is the peer's
		if local == nil {
			local = m.value(unix.IFA_ADDRESS)
		}
		if a, ok := netip.AddrFromSlice(local); ok && wanted(a) && !known[assigned{a, m.index()}] {
			found = append(found, assigned{a, m.index()})
		}
	}
	for try := range addressTries {
		before := len(found)
		err = c.ask(r, receive)
		switch interrupted := errors.Is(err, errInterrupted); {
		case c.died(target, err):
			return nil, errDied
		case errors.Is(err, unix.EINVAL): // it may have died, and a new netns has its ID already
		case !interrupted:
			return found, err
		case try > 0 && len(found) == before:
			return found, nil
		}
		known = make(map[assigned]bool, len(found))
		for _, p := range found {
			known[p] = true
		}
	}
	return found, err
}

// Unplug deletes the interfaces of ns that have addr.
func (h *Host) Unplug(ns Namespace, addr netip.Addr) error {
	conn, target, err := h.dialFor(ns)
	if err != nil {
		return fmt.Errorf("reach %s: %w", ns.Where, err)
	}
	defer conn.close()
	found, err := conn.addresses(target, unix.AF_UNSPEC, func(a netip.Addr) bool { return a == addr })
	if err != nil && !errors.Is(err, errDied) {
		return fmt.Errorf("list the addresses of %s: %w", ns.Where, err)
	}
	for _, p := range found {
		remove := interfaceRequest(unix.RTM_DELLINK, unix.NLM_F_ACK, p.index)
		if target != noNSID {
			remove.attributes = remove.withNumber(unix.IFLA_TARGET_NETNSID, int32(target))
		}
		if err := conn.ask(remove, nil); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete the link with %s in %s: %w", addr, ns.Where, err)
		}
	}
	return nil
}

// dialFor returns a socket, and the target by which it reaches ns.
func (h *Host) dialFor(ns Namespace) (*rtnlConn, nsid, error) {
	if ns.HasNSID {
		conn, err := dial()
		if err == nil {
			if err = h.allowTargets(conn); err != nil {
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
