package store

import (
	"fmt"
	"net/netip"
	"strconv"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// A release removes an address's file and its record, and so does the loss of the data directory. On a shared range
// the two must be told apart, since only a released address may go back to the cluster.

const recordsIDName = "witness"

// RecordsID is a text that lies among a network's records, and so is lost whenever they are. It is "" if none can be written.
type RecordsID string

// RecordsID returns the network's, and writes a new one if there is none.
func (tx *Tx) RecordsID() RecordsID {
	const longest = 64
	d := tx.side.recordsDir(true)
	if d == nil {
		return ""
	}
	if text, _, _ := d.read(recordsIDName, longest); len(text) > 0 {
		return RecordsID(text)
	}
	text := strconv.FormatInt(tx.now.Wall.UnixNano(), 16) + "-" + strconv.FormatInt(tx.now.Uptime.Nanoseconds(), 16)
	if d.recreate(recordsIDName, []byte(text)) != nil {
		return ""
	}
	return RecordsID(text)
}

// RecordCopy is a record as its file has it, to be kept outside the data directory.
type RecordCopy string

// NewRecordCopy returns what [Tx.Rebuild] needs of an attachment.
func NewRecordCopy(owner Owner, netns NetNS, pod Pod) RecordCopy {
	record := Record{Owner: owner, NetNS: netns, Pod: pod}
	return RecordCopy(recordKind.seal(record.encode()))
}

// Decode returns the record, which is zero if the copy is empty or damaged.
func (c RecordCopy) Decode() Record {
	if copied := decodeRecord([]byte(c)); copied != nil {
		return *copied
	}
	return Record{}
}

// Rebuild writes again whichever is lost of a reservation's file and its record. The collector can then judge it as any other.
func (tx *Tx) Rebuild(addr netip.Addr, from RecordCopy) error {
	copied := decodeRecord([]byte(from))
	if copied == nil {
		return fmt.Errorf("the copy of the record of %s is damaged", addr)
	}
	owner, netns, pod := copied.Owner, copied.NetNS, copied.Pod
	r, found, err := tx.Get(addr)
	if err == nil && !found {
		r, err = tx.Reserve(addr, owner)
		tx.gained = append(tx.gained, eventlog.Event{
			Kind: eventlog.Restored, By: eventlog.ByCollector, Addr: addr, Owner: owner, Pod: pod, Why: "its lease names it",
		})
	}
	if err == nil && r.Owner == owner && r.Record == nil {
		tx.bindRecord(owner, netns, pod, []Reservation{r})
	}
	return err
}
