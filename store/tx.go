package store

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// Tx is a network under its lock. It is valid only inside [Store.Update]. After
// that its methods change nothing, and fail if they can return an error.
type Tx struct {
	dir  *dir
	side *side
	now  Instant

	// queued is how long it waited for the lock.
	queued     time.Duration
	neighbours neighbours

	loaded   *index
	created  []Reservation
	renewed  []Reservation
	released []Reservation

	// These are written to the side state when the transaction ends.
	stamps, events, sticky []byte
	counts                 map[eventlog.Counter]uint64
	stickyIsStale          bool
	// gained is what was granted or restored. It is logged only if it is not rolled back.
	gained []eventlog.Event
}

// Now returns the time at which the lock was taken.
func (tx *Tx) Now() Instant { return tx.now }

// SetOptions replaces the store's for the rest of the transaction.
func (tx *Tx) SetOptions(options Options) { tx.side.store = tx.side.store.With(options) }

// loadIndex reads the index on first use, which is before any change of ours.
func (tx *Tx) loadIndex() *index {
	if tx.loaded == nil {
		tx.loaded = readIndex(tx)
	}
	return tx.loaded
}

// Get reads one reservation with its record.
func (tx *Tx) Get(addr netip.Addr) (r Reservation, found bool, err error) {
	r, found, err = readReservation(tx.dir, addr)
	if r.Owner.ID != "" {
		r.bind(tx.side.readRecord(recordIDOf(r.Owner)))
	}
	return r, found, err
}

// Owned returns the reservations that cover owner, with their records. With an
// error it still returns those that it could read.
func (tx *Tx) Owned(owner Owner) ([]Reservation, error) {
	if listed, ok := tx.listed(owner.ID); ok {
		return tx.covering(listed, owner), nil
	}
	return tx.scan(owner, false)
}

// Search is [Tx.Owned] for a caller that expects to find something: it reads
// every file before it answers that there is nothing, and fails if a file that it
// cannot read may be the owner's.
func (tx *Tx) Search(owner Owner) ([]Reservation, error) {
	if listed, ok := tx.listed(owner.ID); ok && slices.ContainsFunc(listed, coveredBy(owner)) {
		return tx.covering(listed, owner), nil
	}
	return tx.scan(owner, true)
}

// OfContainer returns the reservations of id on all its interfaces, without their records.
func (tx *Tx) OfContainer(id ContainerID) ([]Reservation, error) {
	if listed, ok := tx.listed(id); ok {
		return listed, nil
	}
	addrs, err := listAddresses(tx.dir)
	all, _ := readEach(context.Background(), tx.dir, addrs) // a file that cannot be read is nobody's
	return slices.DeleteFunc(all, func(r Reservation) bool { return r.Owner.ID != id }), err
}

func coveredBy(owner Owner) func(Reservation) bool {
	return func(r Reservation) bool { return r.Owner.Covers(owner) }
}

// listed reads the files that the index has for id, and fails if one disagrees.
func (tx *Tx) listed(id ContainerID) ([]Reservation, bool) {
	addrs, ok := tx.loadIndex().lookup(ownerKey(id))
	listed := make([]Reservation, len(addrs))
	for i, addr := range addrs {
		listed[i], _, _ = readReservation(tx.dir, addrIn(addr[:]))
		if listed[i].Owner.ID != id {
			tx.loaded.valid = false
			return nil, false
		}
	}
	return listed, ok
}

// scan reads every file, and builds the index anew if that may be wrong.
func (tx *Tx) scan(owner Owner, expectsFiles bool) ([]Reservation, error) {
	x := tx.loadIndex()
	addrs, err := listAddresses(tx.dir)
	if err != nil {
		return nil, err
	}
	all, _ := readEach(context.Background(), tx.dir, addrs) // each error is also in a Junk
	owned := tx.covering(all, owner)
	if slices.ContainsFunc(all, Reservation.unreadable) {
		x.valid = false
		return owned, tx.unreadableFilesOf(owner, all, expectsFiles)
	}
	if !x.valid || len(owned) > 0 {
		tx.side.trimRecords(all)
		x.rebuild(all)
	}
	return owned, nil
}

// unreadableFilesOf returns the errors of the files that are owner's by its record. If
// it has no record and expectsFiles is set, it returns those of the files that no record
// gives to another. So an unreadable file stays taken, and fails few calls.
func (tx *Tx) unreadableFilesOf(owner Owner, all []Reservation, expectsFiles bool) error {
	own := tx.side.readRecord(recordIDOf(owner))
	recorded := map[netip.Addr]bool{}
	if own == nil && expectsFiles {
		_ = tx.side.eachRecord(context.Background(), func(record *Record) { // any other file may be owner's
			for _, a := range record.Addresses() {
				recorded[a] = true
			}
		})
	}
	var errs []error
	for _, r := range all {
		mayBeOwn := expectsFiles && !recorded[r.Addr]
		if own != nil {
			mayBeOwn = slices.Contains(own.Addresses(), r.Addr)
		}
		if r.unreadable() && mayBeOwn {
			errs = append(errs, r.Junk)
		}
	}
	return errors.Join(errs...)
}

func (tx *Tx) covering(all []Reservation, owner Owner) []Reservation {
	var owned []Reservation
	for _, r := range all {
		if r.Owner.Covers(owner) {
			owned = append(owned, r)
		}
	}
	if len(owned) > 0 {
		record := tx.side.readRecord(recordIDOf(owner))
		for i := range owned {
			owned[i].bind(record)
		}
	}
	return owned
}

// TakenThrough returns the zero Addr if addr is free. Otherwise it returns an
// address, addr or a later one, up to which all seem to be taken. Before calling
// a range full, call [Tx.Addresses] and look again.
func (tx *Tx) TakenThrough(addr netip.Addr) (netip.Addr, error) {
	x := tx.loadIndex()
	if run, ok := x.runs.Find(addr); ok {
		return run.Last, nil
	}
	_, err := tx.dir.stat(addr.String())
	if errors.Is(err, fs.ErrNotExist) {
		return netip.Addr{}, nil
	}
	if err != nil { // one damaged inode must not stop every search that meets it
		if listed, _ := listAddresses(tx.dir); !slices.Contains(listed, addr) {
			return netip.Addr{}, err
		}
	}
	x.markTaken(addr)
	return addr, nil
}

// Addresses lists the taken addresses in order, and makes [Tx.TakenThrough] exact.
func (tx *Tx) Addresses() ([]netip.Addr, error) {
	addrs, err := listAddresses(tx.dir)
	if x := tx.loadIndex(); err == nil {
		x.runs = nil
		for _, a := range addrs {
			x.markTaken(a)
		}
	}
	return addrs, err
}

// CountAtMost returns a number that the reservations of addr's family do not exceed,
// without listing the directory. Call [Tx.Owned] first.
func (tx *Tx) CountAtMost(addr netip.Addr) int { return int(*tx.loadIndex().countOf(addr)) }

// Reserve gives addr to owner. It fails with fs.ErrExist if addr is taken.
func (tx *Tx) Reserve(addr netip.Addr, owner Owner) (Reservation, error) {
	r, x := Reservation{Addr: addr, Owner: owner}, tx.loadIndex()
	x.markDirty()
	err := tx.side.store.makingRoom(tx.side.store.spareState, func() error {
		err := tx.publish(addr.String(), encodeOwner(owner))
		if isFull(err) {
			tx.letGo()
		}
		return err
	})
	if err != nil {
		x.valid = false // someone wrote without the lock, or debris may be left
		return r, err
	}
	tx.created = append(tx.created, r)
	x.markTaken(addr)
	x.add(fileEntry(r))
	*x.countOf(addr)++
	// We set the mtime ourselves, because the kernel can give the same one to files
	// made milliseconds apart. If the filesystem refuses, the kernel's stays.
	_ = tx.dir.touch(addr.String(), tx.now.Wall.UnixNano())
	return tx.restat(r)
}

// Renew gives r a new mtime, so that it no longer is the reservation that a
// record describes or that a collector has judged.
func (tx *Tx) Renew(r Reservation) (renewed Reservation, err error) {
	tx.renewed = append(tx.renewed, r)
	// The second try is for a filesystem that rounds to seconds.
	for _, at := range []time.Time{tx.now.Wall, tx.now.Wall.Add(2 * time.Second)} {
		if err := tx.dir.touch(r.Addr.String(), at.UnixNano()); err != nil {
			return r, err
		}
		renewed, err = tx.restat(r)
		if err != nil || renewed.mtime != r.mtime {
			return renewed, err
		}
	}
	return r, tx.dir.wrap("set the time of", r.Addr.String(), errors.ErrUnsupported)
}

// restat reads back a time that the filesystem may have rounded.
func (tx *Tx) restat(r Reservation) (Reservation, error) {
	st, err := tx.dir.stat(r.Addr.String())
	r.mtime, r.Record = st.Mtim.Nano(), nil
	return r, err
}

func (tx *Tx) remove(r Reservation) error {
	x := tx.loadIndex()
	x.markDirty()
	err := tx.dir.remove(r.Addr.String())
	if err == nil {
		x.runs = x.runs.Without(r.Addr)
		x.drop(fileEntry(r))
		*x.countOf(r.Addr)--
	}
	return err
}

// rollBack removes what this transaction reserved, and only that. What it renewed
// is bound to its old record again.
func (tx *Tx) rollBack() error {
	for _, r := range tx.renewed {
		_ = tx.dir.touch(r.Addr.String(), r.mtime) // else it merely has no record
	}
	tx.gained = nil
	var errs []error
	for _, r := range tx.created {
		errs = append(errs, tx.remove(r))
	}
	return errors.Join(errs...)
}

// finish brings the side state up to date. Removals go first, to make room on a
// full disk.
func (tx *Tx) finish() {
	var last *Record
	for _, r := range tx.released {
		if r.Record != nil && r.Record != last && (len(r.Record.bindings) == 1 || !tx.stillBound(r.Record)) {
			tx.removeRecord(r.Record)
		}
		last = r.Record
	}
	if len(tx.stamps) > 0 {
		tx.side.appendStamps(tx.now.Boot, tx.stamps)
	}
	for _, e := range tx.gained {
		tx.Log(e)
		tx.noteSticky(e.Addr, e.Pod, false)
	}
	tx.saveSticky()
	if tx.loaded != nil {
		tx.loaded.save()
		tx.loaded.close()
		tx.loaded = nil
	}
	tx.side.addCounts(tx.counts)
	tx.side.appendHistory(tx.events)
	tx.side.close()
}
