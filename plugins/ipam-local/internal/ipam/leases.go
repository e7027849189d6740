package ipam

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// leases is the network's lease files. ADD gives an address of a shared range only if [leases.allow] passes it.
// It is valid under the network's lock, and is nil for a node's own range, where every address passes.
type leases struct {
	shared    *shared
	folder    *leasedir.Locked
	addrs     []netip.Addr
	now       store.Instant
	recordsID store.RecordsID
	read      map[netip.Addr]leasedir.Lease
}

func (a *add) lockLeases(ctx context.Context, tx *store.Tx) (*leases, error) {
	if a.shared == nil {
		return nil, nil
	}
	folder, err := a.shared.dir.Folder(a.shared.need.Network).Lock(ctx, a.conf.LockTimeout)
	if err != nil {
		return nil, err
	}
	l := &leases{shared: a.shared, folder: folder, now: tx.Now(), recordsID: tx.RecordsID(), read: map[netip.Addr]leasedir.Lease{}}
	l.addrs, _ = folder.Addresses() // one that is not listed is not given
	return l, nil
}

func (l *leases) unlock() {
	if l != nil {
		l.folder.Unlock()
	}
}

// get returns the zero Lease if addr has none that can be read.
func (l *leases) get(addr netip.Addr) leasedir.Lease {
	held, isRead := l.read[addr]
	if !isRead {
		held, _ = l.folder.Get(addr)
		l.read[addr] = held
	}
	return held
}

// allow reports whether this ADD may give addr, as far as its lease goes.
func (l *leases) allow(addr netip.Addr) bool {
	if l == nil {
		return true
	}
	held, s := l.get(addr), l.shared
	if !held.Serves(s.need.Network, l.now.Boot) || held.RecordsWereLost(l.recordsID) {
		return false
	}
	isForThisADD := s.asking != nil && s.asking.Waiter == held.Waiter
	// Only the monitor knows whose a virtual machine's pod is, and whether its guest still has an address that the pod has had.
	lastPod := lease.PodOf(held.Use.Record.Decode().Pod, "")
	if s.need.For.MayBeVM() || held.Owner.Kind == lease.VM || lastPod.MayBeVM() {
		return isForThisADD
	}
	isForAnotherADD := !isForThisADD && s.dir.IsWaiting(held.Waiter)
	isForAnotherPod := held.Owner.Kind != lease.Nobody && held.Owner != s.need.Owner
	isRouter := slices.Contains(s.need.NextHops, addr) && !slices.Contains(s.need.Addresses, addr)
	return !isForAnotherADD && !isForAnotherPod && !isRouter
}

// gapThrough returns the zero Addr if addr is leased. Otherwise it returns the last address before the next that is.
func (l *leases) gapThrough(addr netip.Addr) netip.Addr {
	if l == nil {
		return netip.Addr{}
	}
	switch i, found := slices.BinarySearchFunc(l.addrs, addr, netip.Addr.Compare); {
	case found:
		return netip.Addr{}
	case i < len(l.addrs) && l.addrs[i].Is4() == addr.Is4():
		return l.addrs[i].Prev()
	}
	return iprange.SpanOf(netip.PrefixFrom(addr, 0)).Last
}

// needsKeptAddress reports whether the pod must have the address that the cluster keeps for it, and so takes no spare.
func (l *leases) needsKeptAddress() bool {
	return l != nil && (l.shared.need.Owner.Kind != lease.Nobody || l.shared.need.For.MayBeVM())
}

// markUsed comes before the reservation files, so that no address is given without it.
func (l *leases) markUsed(a *add, picks []pick) error {
	if l == nil {
		return nil
	}
	for i, p := range picks {
		held := l.get(p.Addr)
		r, _ := a.conf.Sets[i].RangeOf(p.Addr)
		held.Use = leasedir.Use{Record: store.NewRecordCopy(a.attachment, a.netns, a.pod), Uptime: l.now.Uptime, RecordsID: l.recordsID, Mask: r.Subnet.Bits()}
		held.Wiring = l.shared.need.Wiring
		l.shared.isTarget = l.shared.isTarget || held.IsTarget
		if err := l.folder.Put(held); err != nil {
			return err
		}
	}
	return nil
}

// sizeOf returns how many addresses the node can give from a range set: its leases, or all if the range is its own.
func (l *leases) sizeOf(set iprange.Set) float64 {
	if l == nil {
		return set.Capacity()
	}
	return float64(count(l.addrs, set.Usable))
}

// lackLease is for an ADD that the node's leases cannot serve. It asks, and then goes by the cluster's answer.
func (c *chooser) lackLease() decision {
	if c.add.shared.mayAsk() {
		return ask{}
	}
	// A leak on this node may be what the cluster lacks. This pod's next try could then have it.
	if !c.healed.hasReclaimed {
		return heal{purpose: toReclaim}
	}
	denial := *c.add.shared.denial
	return &denial
}

// pickOwned gives a pod the address that is leased for its name or its virtual machine, even if that is cooling.
func (c *chooser) pickOwned(set iprange.Set) (decision, error) {
	need := c.add.shared.need
	for _, addr := range c.leases.addrs {
		isOwned := set.Usable(addr) && c.leases.get(addr).Owner == need.Owner
		if need.For.MayBeVM() { // the monitor has chosen for it, and its address may have been put in requestOnly since
			isOwned = mayAskFor(set, addr)
		}
		if !isOwned || !c.leases.allow(addr) {
			continue
		}
		own, err := c.examine(addr)
		if err != nil {
			return nil, err
		}
		if next := c.toHave(own); next != nil {
			return next, nil
		}
		if own.mayBeAskedFor() {
			return picking(addr, outOfTurn), nil
		}
		return &refusal{
			cause: noLease, msg: fmt.Sprintf("%s follows this pod, and its earlier sandbox on this node may still have it", addr),
			details: "to see whether that is alive, run: " + command(c.add.conf, "list", addr.String()),
		}, nil
	}
	return c.lackLease(), nil
}

// pickBeforeAsking takes a leased address that only an interface which proves nothing has. The leaser cannot return
// such an address, so a pod that put the range on a tun of its own would otherwise draw all of it to this node.
func pickBeforeAsking(passedOver []candidate) decision {
	for _, c := range passedOver {
		if isUnjudged(c) {
			return heal{purpose: toJudge}
		}
		if c.standing == standingDoubtful && !c.isRecorded {
			return picking(c.addr, inTurn)
		}
	}
	return ask{}
}
