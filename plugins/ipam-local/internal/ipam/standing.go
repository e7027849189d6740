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

// standingOf checks the lease, the files, the kernel's answer and the records. own is the attachment's dead reservations.
func (p *picker) standingOf(addr netip.Addr, own ...store.Reservation) (standing, error) {
	if !p.leases.allow(addr) { // another node may have it
		return standingInUse, nil
	}
	file, taken, err := p.tx.Get(addr)
	if err != nil || (taken && !slices.ContainsFunc(own, file.Same)) {
		return standingInUse, err
	}
	holders := p.holders[addr]
	neighbours, hasNeighbourFile := p.neighboursNaming(addr)
	records := append(p.recordsNaming(addr), neighbours...)
	if len(holders)+len(records) == 0 && !hasNeighbourFile {
		return standingClear, nil
	}
	p.metDoubt = true
	switch {
	case p.healed == nil:
		return standingUnjudged, nil
	case p.healed.InUse[addr] != "":
		p.inUse[addr] = p.healed.InUse[addr]
		return standingInUse, nil
	}
	// The healing found no proof. But it cannot have judged a record or a holder that has appeared since.
	hasNewRecord := slices.ContainsFunc(records, func(r *store.Record) bool { return !includes(p.healed.Records, r) })
	isNews := hasNewRecord || hasNewHolder(p.healed.holders[addr], holders)
	switch {
	case isNews && !p.healed.final:
		p.metUnjudged = true
		return standingUnjudged, nil
	case hasNewRecord: // no further healing will come, and only an ADD of a moment ago leaves a new record
		p.inUse[addr] = "another sandbox has just been given it"
		return standingInUse, nil
	}
	return standingDoubtful, nil
}

// recordsNaming leaves out the records that are of no sandbox or of one that has ended, and the one of this very attachment.
func (p *picker) recordsNaming(addr netip.Addr) []*store.Record {
	return slices.DeleteFunc(p.tx.RecordsNaming(addr), func(r *store.Record) bool {
		hasEnded := p.healed != nil && includes(p.healed.Ended, r)
		return !r.NetNS.Identified() || hasEnded || (r.Owner == p.add.owner && r.NetNS == p.add.netns)
	})
}

// neighboursNaming reports whether another network on this link has a file for addr, and returns their records.
func (p *picker) neighboursNaming(addr netip.Addr) (records []*store.Record, hasFile bool) {
	ours := p.add.conf.Link
	ours.HostRoutes = false // the saved links do not have it
	for _, other := range p.tx.NeighboursWith(addr) {
		links := netconf.SavedLinks(other.Settings())
		if !slices.Contains(links, ours) && link.Closest(links, p.add.conf.Link) != link.Same {
			continue
		}
		hasFile = true
		if file, _ := other.Get(addr); file.Record != nil {
			records = append(records, file.Record)
		}
	}
	p.neighbourRecords = append(p.neighbourRecords, records...)
	return records, hasFile
}
