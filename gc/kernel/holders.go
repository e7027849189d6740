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
// If some can never be asked, the error is [ErrCannotAsk], and the others' answers come with it.
func (h *Host) Holders(ctx context.Context, q Question) (Holders, error) {
	var errs errorList
	ids, err := h.otherNSIDs(ctx, q)
	errs.add(err)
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
	errs.add(err)
	errs.add(otherErr)
	for addr, more := range others {
		holders[addr] = append(holders[addr], more...)
	}
	return holders, errs.err()
}

func (h *Host) askEach(ids []nsid, ranges iprange.Sets) (Holders, error) {
	holders, family := make(Holders, len(ids)), familyOf(ranges)
	conn, err := dialWith(addressReply)
	if err != nil {
		return holders, classify(err)
	}
	defer conn.close()
	var errs errorList
	if err := h.allowTargets(conn); err != nil {
		errs.add(err)
		ids = slices.DeleteFunc(ids, func(id nsid) bool { return id != noNSID })
	}
	for _, id := range ids {
		found, err := conn.addresses(id, family, ranges.Contains)
		for _, p := range found {
			holders[p.addr] = append(holders[p.addr], Holder{int32(id), p.index})
		}
		if err != nil && !errors.Is(err, errDied) && (id == noNSID || !conn.isUplink(err)) {
			errs.add(fmt.Errorf("list the addresses of the netns with ID %d: %w", id, err))
		}
	}
	return holders, errs.err()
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
func (h *Host) otherNSIDs(ctx context.Context, q Question) ([]nsid, error) {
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
		more, err = h.nsidsOnLink(ctx, conn, q.Link)
		ids = append(ids, more...)
	}
	slices.Sort(ids) // Linux 6.1 repeats the last ID if one is added while it sends the list
	return slices.DeleteFunc(slices.Compact(ids), func(id nsid) bool {
		return id == noNSID || id == own || (q.Sandbox.HasNSID && id == nsid(q.Sandbox.NSID))
	}), err
}

// nsidsOnLink finds in another way the IDs that matter, where there are too many for one list.
// The sandboxes on a bridge or a routed link are behind the host's veths. Any others take a walk.
func (h *Host) nsidsOnLink(ctx context.Context, conn *rtnlConn, on link.Link) (ids []nsid, _ error) {
	if on.Kind == link.Bridge || on.Kind == link.Routed {
		peers, err := listInterfaces(conn, func(m message) nsid { return nsid(m.number(unix.IFLA_LINK_NETNSID)) })
		if err != nil {
			err = fmt.Errorf("list the host's interfaces: %w", err)
		}
		return slices.Collect(maps.Values(peers)), err
	}
	view, err := h.Look(ctx, Query{Depth: Tasks})
	for _, ns := range view.Namespaces {
		if ns.HasNSID {
			ids = append(ids, nsid(ns.NSID))
		}
	}
	return ids, err
}

// CanAsk returns an [ErrCannotAsk] if [Host.Holders] can never be answered in this process, and otherwise nil.
func (h *Host) CanAsk() error {
	if _, err := h.askEach([]nsid{noNSID}, nil); errors.Is(err, ErrCannotAsk) {
		return err
	}
	return nil
}
