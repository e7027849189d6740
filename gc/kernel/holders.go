package kernel

import (
	"context"
	"errors"
	"fmt"
	"maps"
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
}

// Holders asks the host, and each netns that has an ID here, which of the ranges' addresses it has.
// With an error it returns the answers that it did get.
func (h *Host) Holders(ctx context.Context, q Question) (holders Holders, err error) {
	err = askAgain(ctx, func() error {
		earlier := holders
		holders, err = h.askAll(q)
		holders.add(earlier)
		return err
	})
	return holders, err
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

func (h *Host) askAll(q Question) (Holders, error) {
	ids, listErr := otherNSIDs(q)
	ids = append(ids, noNSID)

	// A socket runs one question at a time, so on a busy node a second one asks half of them.
	const worthASecond = 64
	var (
		others   Holders
		otherErr error
		done     sync.WaitGroup
	)
	if half := len(ids) / 2; len(ids) >= worthASecond {
		theirs := ids[:half]
		done.Go(func() { others, otherErr = h.askEach(theirs, q.Ranges) })
		ids = ids[half:]
	}
	holders, err := h.askEach(ids, q.Ranges)
	done.Wait()
	holders.add(others)
	return holders, errors.Join(listErr, err, otherErr)
}

func (h *Host) askEach(ids []nsid, ranges iprange.Sets) (Holders, error) {
	holders, family := make(Holders, len(ids)), familyOf(ranges)
	conn, err := dialWith(addressReply)
	if err != nil {
		return holders, err
	}
	defer conn.close()
	var errs errlist.List
	if err := h.allowTargets(conn); err != nil {
		errs.Add(err)
		ids = slices.DeleteFunc(ids, func(id nsid) bool { return id != noNSID })
	}
	for _, id := range ids {
		found, err := conn.addresses(id, family, ranges.Contains)
		for _, p := range found {
			holders[p.addr] = append(holders[p.addr], Holder{int32(id), p.index})
		}
		switch {
		case err == nil, errors.Is(err, errDied), errors.Is(err, errInterrupted):
		case id == noNSID:
			errs.Add(fmt.Errorf("list the host's addresses: %w", err))
		case !conn.isUplink(err):
			errs.Add(fmt.Errorf("list the addresses of the netns with ID %d: %w", id, err))
		}
	}
	return holders, errs.Err()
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
func otherNSIDs(q Question) ([]nsid, error) {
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
		more, err = nsidsOnLink(conn, q.Link)
		ids = append(ids, more...)
	}
	slices.Sort(ids) // Linux 6.1 repeats the last ID if one is added while it sends the list
	return slices.DeleteFunc(slices.Compact(ids), func(id nsid) bool {
		return id == noNSID || id == own || (q.Sandbox.HasNSID && id == nsid(q.Sandbox.NSID))
	}), err
}

// nsidsOnLink finds in another way the IDs that matter, where there are too many for one list. The sandboxes
// on a bridge or a routed link are behind the host's veths. Any others are found where their runtime mounts them.
func nsidsOnLink(conn *rtnlConn, on link.Link) ([]nsid, error) {
	if on.Kind != link.Bridge && on.Kind != link.Routed {
		return pinnedNSIDs(conn)
	}
	peers, err := listInterfaces(conn, func(m message) nsid { return nsid(m.number(unix.IFLA_LINK_NETNSID)) })
	if err != nil {
		err = fmt.Errorf("list the host's interfaces: %w", err)
	}
	return slices.Collect(maps.Values(peers)), err
}

func pinnedNSIDs(conn *rtnlConn) (ids []nsid, _ error) {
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
		id, err := conn.nsidOf(opened)
		opened.close()
		errs.Add(err)
		ids = append(ids, id)
	}
	return ids, errs.Err()
}

// CanAsk returns an error if [Host.Holders] can never be answered in this process.
func (h *Host) CanAsk() error {
	if _, err := h.askEach([]nsid{noNSID}, nil); isLasting(err) {
		return err
	}
	return nil
}
