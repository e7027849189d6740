package store

import (
	"context"
	"net/netip"
	"slices"
	"sort"
	"strconv"
)

const (
	recordsName = "records"
	// maxRecord holds the longest ID and pod name with every byte escaped.
	maxRecord = 2 << 20
	// spareRecords is how many records may outlive their reservations. They keep an
	// address from a second pod after its file was removed.
	spareRecords = 1024
)

// recordID names a record's file. It is a hash because an ID can be longer than a file
// name. If two owners ever shared one, the earlier would merely lose its record.
type recordID uint64

func recordIDOf(o Owner) recordID    { return recordID(digest(encodeOwner(o))) }
func (id recordID) fileName() string { return strconv.FormatUint(uint64(id), 16) }

func (s *side) recordsDir(create bool) *dir {
	if s.records == nil {
		s.records = s.top(create).sub(recordsName, create)
	}
	return s.records
}

func (s *side) readRecord(id recordID) *Record {
	d := s.recordsDir(false)
	if d == nil {
		return nil
	}
	data, _, _ := d.read(id.fileName(), maxRecord)
	return decodeRecord(data)
}

// eachRecord visits every whole record. It fails if some may be whole and could not be read.
func (s *side) eachRecord(ctx context.Context, visit func(*Record)) error {
	d := s.recordsDir(false)
	if d == nil {
		return nil
	}
	names, err := d.names()
	for _, name := range names {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		data, _, readErr := d.read(name, maxRecord)
		if record := decodeRecord(data); record != nil {
			visit(record)
		} else if mayHaveContent(readErr) {
			err = readErr
		}
	}
	return err
}

// RecordsNaming returns the records that have addr, whatever file addr has now.
func (tx *Tx) RecordsNaming(addr netip.Addr) (records []*Record) {
	keep := func(r *Record) {
		if r != nil && slices.Contains(r.Addresses(), addr) {
			records = append(records, r)
		}
	}
	listed, ok := tx.loadIndex().lookup(addressKey(addr))
	if !ok {
		_ = tx.side.eachRecord(context.Background(), keep) // side state never fails a call
	}
	for _, value := range listed {
		keep(tx.side.readRecord(recordID(le.Uint64(value[:]))))
	}
	return records
}

// writeRecord replaces old, which is the owner's record so far, or nil.
func (tx *Tx) writeRecord(old, record *Record) {
	x := tx.loadIndex()
	x.markDirty()
	if d := tx.side.recordsDir(true); d != nil {
		name := recordIDOf(record.Owner).fileName()
		text := recordKind.seal(record.encode())
		_ = tx.side.store.makingRoom(tx.side.store.spareHistory, func() error { return d.recreate(name, text) })
	}
	if old != nil {
		forEachEntry(old, x.drop)
	}
	forEachEntry(record, x.add)
}

func (tx *Tx) removeRecord(record *Record) {
	x := tx.loadIndex()
	if d := tx.side.recordsDir(false); d != nil && d.remove(recordIDOf(record.Owner).fileName()) == nil {
		x.markDirty()
		forEachEntry(record, x.drop)
	}
}

// trimRecords drops the oldest records that have no reservation, once there are
// too many. Only another writer or a crash leaves such records, and both lead
// to a scan, so calling this from the scan keeps them bounded.
func (s *side) trimRecords(all []Reservation) {
	d := s.recordsDir(false)
	if d == nil {
		return
	}
	needed := make(map[string]bool, len(all))
	for _, r := range all {
		needed[recordIDOf(r.Owner).fileName()] = true
	}
	spare, _ := d.names()
	spare = slices.DeleteFunc(spare, func(name string) bool { return needed[name] })
	if len(spare) <= spareRecords {
		return
	}
	written := make(map[string]int64, len(spare))
	for _, name := range spare {
		st, _ := d.stat(name)
		written[name] = st.Mtim.Nano()
	}
	sort.Slice(spare, func(i, j int) bool { return written[spare[i]] < written[spare[j]] })
	for _, name := range spare[:len(spare)-spareRecords] {
		_ = d.remove(name) // else the next scan tries again
	}
}
