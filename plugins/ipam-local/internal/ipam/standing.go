package ipam

import (
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// standing is what the evidence says of an address. Every address is given on its standing, whatever led to it.
type standing uint8

const (
	// standingClear means that nothing has it or names it. It is given in turn.
	standingClear standing = iota
	// standingDoubtful means that something has it or names it, which proves nothing. It is given on request, or last.
	standingDoubtful
	// standingInUse has a file, or proof of its use. It is never given.
	standingInUse
	// standingUnjudged means that something has it or names it which no healing has judged yet.
	standingUnjudged
)

// candidate is an address with its standing.
type candidate struct {
	addr     netip.Addr
	standing standing
	// proof says who is using an address that has no file.
	proof string
	// isRecorded is whether a record of this network names it.
	isRecorded bool
}

// mayBeAskedFor reports whether a pod that has a reason to want this very address gets it.
func (c candidate) mayBeAskedFor() bool {
	return c.standing == standingClear || c.standing == standingDoubtful
}

// examine checks the lease, the files, the kernel's answer and the records. own is the attachment's dead reservations.
func (c *chooser) examine(addr netip.Addr, own ...store.Reservation) (candidate, error) {
	found := candidate{addr: addr, standing: standingInUse}
	if !c.leases.allow(addr) { // another node may have it
		return found, nil
	}
	file, taken, err := c.tx.Get(addr)
	if err != nil || (taken && !slices.ContainsFunc(own, file.Same)) {
		return found, err
	}
	holders := c.holders[addr]
	records := c.recordsNaming(addr)
	neighbours, hasNeighbourFile := c.neighboursNaming(addr)
	found.isRecorded = len(records) > 0
	records = append(records, neighbours...)
	if len(holders)+len(records) == 0 && !hasNeighbourFile {
		found.standing = standingClear
	} else {
		found.standing, found.proof = c.healed.standingOf(addr, holders, records)
	}
	return found, nil
}

// recordsNaming leaves out the records that are of no sandbox or of one that has ended, and the one of this very attachment.
func (c *chooser) recordsNaming(addr netip.Addr) []*store.Record {
	return slices.DeleteFunc(c.tx.RecordsNaming(addr), func(r *store.Record) bool {
		isOwn := r.Owner == c.add.attachment && r.NetNS == c.add.netns
		return !r.NetNS.Identified() || includes(c.healed.Ended, r) || isOwn
	})
}

// neighboursNaming reports whether another network on this link has a file for addr, and returns their records.
func (c *chooser) neighboursNaming(addr netip.Addr) (records []*store.Record, hasFile bool) {
	for _, other := range c.tx.NeighboursWith(addr) {
		if !isOnLink(other, c.add.conf.Link) {
			continue
		}
		hasFile = true
		if file, _ := other.Get(addr); file.Record != nil {
			records = append(records, file.Record)
		}
	}
	return records, hasFile
}

// isOnLink goes by the settings that the network's last ADD has saved.
func isOnLink(network *store.Store, on link.Link) bool {
	saved := netconf.SavedLinks(network.Settings())
	asSaved := on
	asSaved.HostRoutes = false
	return slices.Contains(saved, asSaved) || link.Closest(saved, on) == link.Same
}
