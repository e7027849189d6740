package kernel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/errlist"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// Holder is an interface that has an address. The host's have the NSID -1.
type Holder struct{ NSID, Index int32 }

// Holders is the interfaces that have each address.
type Holders map[netip.Addr][]Holder

// Question is what ADD asks before it grants an address.
type Question struct {
	// Ranges have the addresses that matter. Only their families are asked about.
	Ranges iprange.Sets
	// Sandbox is the new one, whose own addresses do not count.
	Sandbox store.NetNS
	// Link is the network's.
	Link link.Link
	// Brief allows the answer to leave out the end of a long list of the host's IPv4 addresses.
	// kube-proxy's IPVS mode puts every Service's there, and listing 10,000 takes longer than a whole ADD.
	Brief bool
	// Notebook may be nil.
	Notebook Notebook
}

// Answer is what the kernel has said to a [Question].
type Answer struct {
	Holders Holders
	// HostCutShort is whether the host may have more. [Host.MayHave] then answers for one address.
	HostCutShort bool
}

// briefList is how many of the host's addresses a brief question reads.
const briefList = 256

// Holders asks the host, and each netns that has an ID here, which of the ranges' addresses it has.
// With an error it returns the answers that it did get.
func (h *Host) Holders(ctx context.Context, q Question) (answer Answer, err error) {
	err = askAgain(ctx, func() error {
		earlier := answer.Holders
		answer, err = h.askAll(q)
		answer.Holders.add(earlier)
		return err
	})
	return answer, err
}

// MayHave reports false if the host's routes show that an IPv4 address is not its own.
func (h *Host) MayHave(addr netip.Addr) bool {
	conn, err := dialWith(addressReply)
	if err != nil {
		return true
	}
	defer conn.close()
	const typeAt = 7 // rtm_type
	header := []byte{unix.AF_INET, 32, unix.SizeofRtMsg - 1: 0}
	isLocal := false
	err = conn.ask(request{unix.RTM_GETROUTE, 0, message{header, attributes{}.with(unix.RTA_DST, addr.AsSlice())}},
		func(m message) { isLocal = m.header[typeAt] == unix.RTN_LOCAL })
	// These are the answers for no route, and for one of the types unreachable, prohibit and blackhole.
	noRoute := []error{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES, unix.EINVAL}
	return isLocal || (err != nil && !slices.Contains(noRoute, err))
}

// add joins another answer to this one.
func (all Holders) add(other Holders) {
	for addr, more := range other {
		for _, holder := range more {
			if !slices.Contains(all[addr], holder) {
				all[addr] = append(all[addr], holder)
			}
		}
	}
}

func (h *Host) askAll(q Question) (Answer, error) {
	ids, listErr := h.otherNSIDs(q)

	// A socket runs one question at a time, so on a busy node a second one asks half of them.
	const worthASecond = 64
	var (
		others   = Holders{}
		otherErr error
		done     sync.WaitGroup
	)
	if half := len(ids) / 2; len(ids) >= worthASecond {
		theirs := ids[:half]
		ids = ids[half:]
		done.Go(func() {
			otherErr = onNewSocket(func(conn *rtnlConn) error { return h.askSandboxes(conn, theirs, q.Ranges, others) })
		})
	}
	answer := Answer{Holders: make(Holders, len(ids))}
	err := onNewSocket(func(conn *rtnlConn) error {
		return errors.Join(h.askSandboxes(conn, ids, q.Ranges, answer.Holders), askHost(conn, q, &answer))
	})
	done.Wait()
	answer.Holders.add(others)
	return answer, errors.Join(listErr, err, otherErr)
}

func onNewSocket(ask func(*rtnlConn) error) error {
	conn, err := dialWith(addressReply)
	if err != nil {
		return err
	}
	defer conn.close()
	return ask(conn)
}

func (all Holders) note(id nsid, found []assigned) {
	for _, p := range found {
		all[p.addr] = append(all[p.addr], Holder{int32(id), p.index})
	}
}

func (h *Host) askSandboxes(conn *rtnlConn, ids []nsid, ranges iprange.Sets, holders Holders) error {
	if err := h.allowTargets(conn); err != nil {
		return err
	}
	var errs errlist.List
	family := familyOf(ranges)
	for _, id := range ids {
		found, err := conn.addresses(id, family, ranges.Contains)
		holders.note(id, found)
		if err != nil && !errors.Is(err, errDied) && !errors.Is(err, errInterrupted) && !conn.isUplink(err) {
			errs.Add(fmt.Errorf("list the addresses of the netns with ID %d: %w", id, err))
		}
	}
	return errs.Err()
}

// askHost must be the socket's last question, since it may leave a list unread.
func askHost(conn *rtnlConn, q Question, answer *Answer) error {
	wanted := familyOf(q.Ranges)
	for _, family := range [...]uint8{unix.AF_INET6, unix.AF_INET} {
		if wanted != family && wanted != unix.AF_UNSPEC {
			continue
		}
		if family == unix.AF_INET && q.Brief {
			conn.mostReplies = briefList
		}
		found, err := conn.addresses(noNSID, family, func(a netip.Addr) bool {
			return a.Is4() == (family == unix.AF_INET) && q.Ranges.Contains(a)
		})
		answer.Holders.note(noNSID, found)
		answer.HostCutShort = errors.Is(err, errCutShort)
		if err != nil && !answer.HostCutShort && !errors.Is(err, errInterrupted) {
			return fmt.Errorf("list the host's addresses: %w", err)
		}
	}
	return nil
}

func familyOf(sets iprange.Sets) uint8 {
	is4 := func(s iprange.Set) bool { return s.Ranges[0].First.Is4() }
	switch {
	case !slices.ContainsFunc(sets, is4):
		return unix.AF_INET6
	case slices.ContainsFunc(sets, func(s iprange.Set) bool { return !is4(s) }):
		return unix.AF_UNSPEC
	}
	return unix.AF_INET
}

// isUplink reports whether a netns denied a question only because it lies beyond our user
// namespace. That is the machine around a rootless node, and none of the node's sandboxes.
func (c *rtnlConn) isUplink(err error) bool { return errors.Is(err, unix.EACCES) && c.administered() }

// otherNSIDs returns the IDs of all namespaces but the host's and the new sandbox's.
func (h *Host) otherNSIDs(q Question) ([]nsid, error) {
	conn, err := dial()
	if err != nil {
		return nil, err
	}
	defer conn.close()
	ids, whole, err := conn.listNSIDs()
	own, ownErr := conn.nsidOfHost()
	if err := errors.Join(err, ownErr); err != nil {
		return nil, fmt.Errorf("list the netns IDs: %w", err)
	}
	if !whole {
		var more []nsid
		more, err = h.nsidsOnLink(conn, q, ids)
		ids = append(ids, more...)
	}
	slices.Sort(ids) // Linux 6.1 repeats the last ID if one is added while it sends the list
	return slices.DeleteFunc(slices.Compact(ids), func(id nsid) bool {
		return id == noNSID || id == own || (q.Sandbox.HasNSID && id == nsid(q.Sandbox.NSID))
	}), err
}

// nsidsOnLink finds in another way the IDs that matter, where there are too many for one list. The sandboxes
// on a bridge or a routed link are behind the host's veths. Any others are found where their runtime mounts them.
func (h *Host) nsidsOnLink(conn *rtnlConn, q Question, listed []nsid) ([]nsid, error) {
	if q.Link.Kind == link.Bridge || q.Link.Kind == link.Routed {
		return peerIDs(conn, q.Notebook)
	}
	return h.pinnedNSIDs(slices.Sorted(slices.Values(listed)))
}

func (h *Host) pinnedNSIDs(listed []nsid) (ids []nsid, _ error) {
	conn, err := dialWith(addressReply)
	if err != nil {
		return nil, err
	}
	defer conn.close()
	if err := h.allowTargets(conn); err != nil {
		return nil, err
	}
	pins, err := readPins(self)
	if err != nil {
		return nil, err
	}
	root, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open /: %w", err)
	}
	defer unix.Close(root)
	var errs errlist.List
	for _, p := range pins {
		opened, err := p.open(root, true)
		if err != nil {
			continue // its sandbox has just ended, or another mount covers it
		}
		id, err := conn.findNSID(opened, listed)
		opened.close()
		errs.Add(err)
		ids = append(ids, id)
	}
	return ids, errs.Err()
}
