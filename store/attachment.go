package store

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// This file has what is recorded and logged when an attachment gains or loses an address.

// SaveRecord describes the sandbox that owner has just been given reservations for. If
// another ipam object of the network gave that sandbox an address, it stays in the record.
func (tx *Tx) SaveRecord(owner Owner, netns NetNS, pod Pod, reservations []Reservation) {
	tx.bindRecord(owner, netns, pod, reservations)
	for _, r := range reservations {
		tx.gained = append(tx.gained,
			eventlog.Event{Kind: eventlog.Granted, By: eventlog.ByAdd, Addr: r.Addr, Owner: owner, Pod: pod})
	}
	// finish must not remove the new record along with what owner has released.
	tx.released = slices.DeleteFunc(tx.released, func(r Reservation) bool { return r.Owner == owner })
}

func (tx *Tx) bindRecord(owner Owner, netns NetNS, pod Pod, reservations []Reservation) {
	record := &Record{Owner: owner, Boot: tx.now.Boot, Uptime: tx.now.Uptime, NetNS: netns, Pod: pod}
	old := tx.side.readRecord(recordIDOf(owner))
	if old != nil && old.Boot == record.Boot && old.NetNS == netns {
		record.bindings = slices.Clone(old.bindings)
	}
	for _, r := range reservations {
		record.bind(r)
	}
	tx.writeRecord(old, record)
}

// bind ties the record to r's file, in place of any earlier file of that address.
func (record *Record) bind(r Reservation) {
	others := slices.DeleteFunc(slices.Clone(record.bindings), func(b binding) bool { return b.addr == r.Addr })
	record.bindings = append(others, binding{r.Addr, r.mtime})
}

// Adopt writes a record for a file that has none, so that the death of its sandbox
// can be proved later. It leaves the file as it is, and reports false if that has
// changed since it was read.
func (tx *Tx) Adopt(r Reservation, netns NetNS, pod Pod) bool {
	current, found, _ := tx.Get(r.Addr)
	if !found || !current.Same(r) || current.Record != nil {
		return false
	}
	made := max(tx.now.Uptime-r.Age(tx.now), 0)
	record := Record{Owner: r.Owner, Boot: tx.now.Boot, Uptime: made, NetNS: netns, Pod: pod, Adopted: true}
	old := tx.side.readRecord(recordIDOf(r.Owner))
	if old != nil && tx.stillBound(old) {
		// The attachment's other address has a record, and it has room for only one netns.
		if old.Boot != tx.now.Boot || !old.NetNS.HasNSID || old.NetNS.NSID != netns.NSID {
			return false
		}
		record = *old
	}
	record.bind(r)
	tx.writeRecord(old, &record)
	return true
}

// Restore is [Tx.Reserve] for a file that was removed under a running sandbox.
// If the attachment's record names addr, it is bound to the new file.
func (tx *Tx) Restore(by eventlog.Actor, addr netip.Addr, owner Owner, pod Pod) error {
	r, err := tx.Reserve(addr, owner)
	if err != nil {
		return err
	}
	if old := tx.RecordOf(owner); old != nil && old.Boot == tx.now.Boot && slices.Contains(old.Addresses(), addr) {
		record := *old
		record.bind(r)
		tx.writeRecord(old, &record)
	}
	tx.gained = append(tx.gained,
		eventlog.Event{Kind: eventlog.Restored, By: by, Addr: addr, Owner: owner, Pod: pod, Why: "its file was gone"})
	return nil
}

// RecordOf returns owner's record, or nil.
func (tx *Tx) RecordOf(owner Owner) *Record {
	if record := tx.side.readRecord(recordIDOf(owner)); record != nil && record.Owner == owner {
		return record
	}
	return nil
}

// ReleasedWithin reports whether this package released addr from the container id
// within the last period.
func (s *Store) ReleasedWithin(period time.Duration, addr netip.Addr, id ContainerID) bool {
	return slices.Contains(s.Cooling(period).LastHeldBy(id, ""), addr)
}

// Ending says who releases a reservation, and why.
type Ending struct {
	By  eventlog.Actor
	Why string
	// Pod may reuse the address during the cooldown. The record's pod, if it names
	// one, takes precedence.
	Pod Pod
	// SkipCooldown is for an address that no sandbox has had in this boot.
	SkipCooldown bool
}

// Release removes r if its file is still the one that was read, and reports whether it did. The address
// cools, unless r is from an earlier boot. The pod with that UID may have it back during the cooldown.
func (tx *Tx) Release(r Reservation, pod PodUID) (bool, error) {
	return tx.ReleaseAs(Ending{By: eventlog.ByAdmin, Pod: Pod{UID: pod}}, r)
}

// ReleaseAs is [Tx.Release], and tells the history who released r and why.
func (tx *Tx) ReleaseAs(end Ending, r Reservation) (bool, error) {
	current, found, err := readReservation(tx.dir, r.Addr)
	if err == nil && current.unreadable() {
		err = current.Junk
	}
	if err != nil || !found || !current.Same(r) {
		return false, err
	}
	err = tx.remove(r)
	if isAbsent(err) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	tx.released = append(tx.released, r)
	pod := end.Pod
	if r.Record != nil && r.Record.Pod.Name != "" {
		pod.Namespace, pod.Name = r.Record.Pod.Namespace, r.Record.Pod.Name
	}
	if r.Record != nil {
		pod.UID = cmp.Or(r.Record.Pod.UID, pod.UID)
	}
	if !r.EarlierBoot(tx.now) && !end.SkipCooldown {
		tx.stamps = append(tx.stamps, newStamp(r.Addr, tx.now, r.Owner.ID, pod)...)
	}
	tx.noteSticky(r.Addr, pod, true)
	tx.Log(eventlog.Event{
		Kind: eventlog.Released, By: end.By, Addr: r.Addr, Owner: r.Owner, Pod: pod, Held: r.Age(tx.now), Why: end.Why,
	})
	return true, nil
}

// CountLostDEL counts an attachment that outlived its sandbox, and that by has dealt
// with.
func (tx *Tx) CountLostDEL(by eventlog.Actor) {
	if tx.counts == nil {
		tx.counts = map[eventlog.Counter]uint64{}
	}
	tx.counts[eventlog.LostDELs]++
	if by == eventlog.ByReclaim {
		tx.counts[eventlog.Reclaims]++
	}
}

// Forget removes owner's record, unless one of its reservations is still there.
func (tx *Tx) Forget(owner Owner) {
	// A record that is torn goes too.
	if record := cmp.Or(tx.RecordOf(owner), &Record{Owner: owner}); !tx.stillBound(record) {
		tx.removeRecord(record)
	}
}

// stillBound reports whether one of the record's files is there, or may be.
func (tx *Tx) stillBound(record *Record) bool {
	return slices.ContainsFunc(record.bindings, func(b binding) bool {
		st, err := tx.dir.stat(b.addr.String())
		return !isAbsent(err) && (err != nil || st.Mtim.Nano() == b.mtime)
	})
}
