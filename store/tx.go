package store

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"time"
)

// Tx is a network under its lock. It is valid only inside [Store.Update].
type Tx struct {
	dir  *dir
	side *side
	now  Instant

	loaded   *index
	created  []Reservation
	renewed  []Reservation
	released []Reservation
	stamps   []byte
}

func begin(s *Store, d *dir) *Tx { return &Tx{dir: d, side: s.side(), now: s.clock()} }

// index loads the index on first use, which is before any change of ours.
func (tx *Tx) index() *index {
	if tx.loaded == nil {
		tx.loaded = loadIndex(tx)
	}
	return tx.loaded
}

// Get reads one reservation with its record.
func (tx *Tx) Get(addr netip.Addr) (r Reservation, found bool, err error) {
	if r, found, err = readReservation(tx.dir, addr); r.Owner.ID != "" {
		r.bind(tx.side.readRecord(recordName(r.Owner)))
	}
	return r, found, err
}

// Owned returns the reservations that cover owner, with their records. With an
// error it still returns those that it could read.
func (tx *Tx) Owned(owner Owner) ([]Reservation, error) {
	if listed, ok := tx.listed(owner.ID); ok {
		return tx.covering(listed, owner), nil
	}
	return tx.scan(owner)
}

// Search is [Tx.Owned] for a caller that expects to find something: it reads
// every file before it answers that there is nothing.
func (tx *Tx) Search(owner Owner) ([]Reservation, error) {
	if listed, ok := tx.listed(owner.ID); ok {
		if owned := tx.covering(listed, owner); len(owned) > 0 {
			return owned, nil
		}
	}
	return tx.scan(owner)
}

// listed reads the files that the index has for id, and fails if one disagrees.
func (tx *Tx) listed(id ContainerID) ([]Reservation, bool) {
	addrs, ok := tx.index().lookup(id)
	listed := make([]Reservation, len(addrs))
	for i, addr := range addrs {
		if listed[i], _, _ = readReservation(tx.dir, addr); listed[i].Owner.ID != id {
			return nil, false
		}
	}
	return listed, ok
}

func (tx *Tx) scan(owner Owner) ([]Reservation, error) {
	x := tx.index()
	x.valid = false
	addrs, err := listAddresses(tx.dir)
	if err != nil {
		return nil, err
	}
	all, err := readEach(context.Background(), tx.dir, addrs)
	if err == nil {
		x.rebuild(all)
		tx.side.trimRecords(all)
		return tx.covering(all, owner), nil
	}
	// A file that cannot be read stays taken, and fails only its own owner's calls.
	var errs []error
	if record := tx.side.readRecord(recordName(owner)); record != nil {
		for _, r := range all {
			if slices.Contains(record.Addresses(), r.Addr) {
				errs = append(errs, r.Junk)
			}
		}
	}
	return tx.covering(all, owner), errors.Join(errs...)
}

func (tx *Tx) covering(all []Reservation, owner Owner) []Reservation {
	var owned []Reservation
	for _, r := range all {
		if r.Owner.Covers(owner) {
			owned = append(owned, r)
		}
	}
	if len(owned) > 0 {
		record := tx.side.readRecord(recordName(owner))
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
	x := tx.index()
	if run, ok := x.runs.Find(addr); ok {
		return run.Last, nil
	}
	_, err := tx.dir.stat(addr.String())
	if errors.Is(err, fs.ErrNotExist) {
		return netip.Addr{}, nil
	} else if err != nil { // one damaged inode must not stop every search that meets it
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
	if err == nil {
		tx.index().setRuns(addrs)
	}
	return addrs, err
}

// Reserve gives addr to owner. It fails with fs.ErrExist if addr is taken.
func (tx *Tx) Reserve(addr netip.Addr, owner Owner) (Reservation, error) {
	r, x := Reservation{Addr: addr, Owner: owner}, tx.index()
	x.changed()
	if err := tx.publish(addr.String(), encodeOwner(owner)); err != nil {
		x.valid = false // someone wrote without the lock, or debris may be left
		return r, err
	}
	tx.created = append(tx.created, r)
	x.add(owner.ID, addr)
	// The time is our own because the kernel's can be the same for milliseconds.
	// Where a filesystem will not have that, the kernel's must do.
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
		if renewed, err = tx.restat(r); err != nil || renewed.mtime != r.mtime {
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

// Record describes the sandbox that owner has just been given reservations for.
func (tx *Tx) Record(owner Owner, netns NetNS, pod Pod, reservations []Reservation) {
	record := &Record{Owner: owner, Boot: tx.now.Boot, Uptime: tx.now.Uptime, NetNS: netns, Pod: pod}
	for _, r := range reservations {
		record.bindings = append(record.bindings, binding{r.Addr, r.mtime})
	}
	tx.side.writeRecord(record)
	tx.released = slices.DeleteFunc(tx.released, func(r Reservation) bool { return r.Owner == owner })
}

// Restore is [Tx.Reserve] for a file that was removed under a running sandbox.
// If the attachment's record names addr, it is bound to the new file.
func (tx *Tx) Restore(addr netip.Addr, owner Owner) error {
	r, err := tx.Reserve(addr, owner)
	if err != nil {
		return err
	}
	if record := tx.side.readRecord(recordName(owner)); record != nil && record.Owner == owner && record.Boot == tx.now.Boot {
		if i := slices.Index(record.Addresses(), addr); i >= 0 {
			record.bindings[i].mtime = r.mtime
			tx.side.writeRecord(record)
		}
	}
	return nil
}

// Release removes r if its file is still the one that was read, and reports
// whether it did. The address cools, unless r is from an earlier boot. The pod
// is who may take it back early, should the record not say.
func (tx *Tx) Release(r Reservation, pod PodUID) (bool, error) {
	current, found, err := readReservation(tx.dir, r.Addr)
	if err != nil || !found || !current.Same(r) {
		return false, err
	}
	if err := tx.remove(r); errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	tx.released = append(tx.released, r)
	if r.Record != nil && r.Record.Pod.UID != "" {
		pod = r.Record.Pod.UID
	}
	if !r.EarlierBoot(tx.now) {
		tx.stamps = append(tx.stamps, newStamp(r.Addr, tx.now, r.Owner.ID, pod)...)
	}
	return true, nil
}

func (tx *Tx) remove(r Reservation) error {
	x := tx.index()
	x.changed()
	err := tx.dir.remove(r.Addr.String())
	if err == nil {
		x.drop(r.Owner.ID, r.Addr)
	}
	return err
}

// Forget removes owner's record, unless one of its reservations is still there.
func (tx *Tx) Forget(owner Owner) {
	name := recordName(owner)
	if record := tx.side.readRecord(name); record == nil || !tx.stillBound(record) {
		tx.side.removeRecord(name)
	}
}

func (tx *Tx) stillBound(record *Record) bool {
	return slices.ContainsFunc(record.bindings, func(b binding) bool {
		st, err := tx.dir.stat(b.addr.String())
		return !errors.Is(err, fs.ErrNotExist) && (err != nil || st.Mtim.Nano() == b.mtime)
	})
}

// rollBack removes what this transaction reserved, and only that. What it renewed
// is bound to its old record again.
func (tx *Tx) rollBack() error {
	for _, r := range tx.renewed {
		_ = tx.dir.touch(r.Addr.String(), r.mtime) // else it merely has no record
	}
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
			tx.side.removeRecord(recordName(r.Owner))
		}
		last = r.Record
	}
	if len(tx.stamps) > 0 {
		tx.side.appendStamps(tx.now.Boot, tx.stamps)
	}
	if tx.loaded != nil {
		tx.loaded.save()
		tx.loaded.close()
	}
	tx.side.close()
}
