package store

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// This file has the start and the end of a holding: what is recorded and logged
// when an attachment gains or loses an address.

// Record describes the sandbox that owner has just been given reservations for.
func (tx *Tx) Record(owner Owner, netns NetNS, pod Pod, reservations []Reservation) {
	record := &Record{Owner: owner, Boot: tx.now.Boot, Uptime: tx.now.Uptime, NetNS: netns, Pod: pod}
	for _, r := range reservations {
		record.bindings = append(record.bindings, binding{r.Addr, r.mtime})
		tx.gained = append(tx.gained, eventlog.Event{Kind: eventlog.Granted, By: eventlog.ByAdd, Addr: r.Addr, Owner: owner, Pod: pod})
	}
	tx.side.writeRecord(record)
	// finish must not remove the new record along with what owner has released.
	tx.released = slices.DeleteFunc(tx.released, func(r Reservation) bool { return r.Owner == owner })
}

// Adopt writes a record for a file that has none, so that the death of its sandbox
// can be proved later. It leaves the file as it is, and reports false if that has
// changed since it was read. For this module's commands only.
func (tx *Tx) Adopt(r Reservation, netns NetNS, pod Pod) bool {
	current, found, _ := tx.Get(r.Addr)
	if !found || !current.Same(r) || current.Record != nil {
		return false
	}
	record := &Record{Owner: r.Owner, Boot: tx.now.Boot, Uptime: max(tx.now.Uptime-r.Age(tx.now), 0), NetNS: netns, Pod: pod, Adopted: true}
	if old := tx.side.readRecord(recordName(r.Owner)); old != nil && tx.stillBound(old) {
		// The attachment's other address has a record, and it has room for only one netns.
		if old.Boot != tx.now.Boot || !old.NetNS.HasNSID || old.NetNS.NSID != netns.NSID {
			return false
		}
		record = old
	}
	record.bindings = append(slices.DeleteFunc(record.bindings, func(b binding) bool { return b.addr == r.Addr }), binding{r.Addr, r.mtime})
	tx.side.writeRecord(record)
	return true
}

// Restore is [Tx.Reserve] for a file that was removed under a running sandbox.
// If the attachment's record names addr, it is bound to the new file.
func (tx *Tx) Restore(addr netip.Addr, owner Owner) error {
	return tx.RestoreAs(eventlog.ByAdmin, addr, owner, Pod{})
}

// RestoreAs is [Tx.Restore] with what the history should say. For this module's commands only.
func (tx *Tx) RestoreAs(by eventlog.Actor, addr netip.Addr, owner Owner, pod Pod) error {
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
	tx.gained = append(tx.gained, eventlog.Event{Kind: eventlog.Restored, By: by, Addr: addr, Owner: owner, Pod: pod, Why: "its file was gone"})
	return nil
}

// HasRecord reports whether owner has a record. For this module's commands only.
func (tx *Tx) HasRecord(owner Owner) bool { return tx.side.readRecord(recordName(owner)) != nil }

// ReleasedWithin reports whether this package released addr from the container id
// within the last period. For this module's commands only.
func (s *Store) ReleasedWithin(period time.Duration, addr netip.Addr, id ContainerID) bool {
	return slices.Contains(s.Cooling(period).LastHeldBy(id, ""), addr)
}

// Ending says who releases a reservation, and why. For this module's commands only.
type Ending struct {
	By  eventlog.Actor
	Why string
	// Pod may reuse the address during the cooldown. The record's pod, if it names
	// one, takes precedence.
	Pod Pod
	// SkipCooldown is for an address that no sandbox has had in this boot.
	SkipCooldown bool
}

// Release removes r if its file is still the one that was read, and reports
// whether it did. The address cools, unless r is from an earlier boot. pod may reuse
// the address during the cooldown. The record's pod UID, if any, takes precedence.
func (tx *Tx) Release(r Reservation, pod PodUID) (bool, error) {
	return tx.ReleaseAs(Ending{By: eventlog.ByAdmin, Pod: Pod{UID: pod}}, r)
}

// ReleaseAs is [Tx.Release] with what the history should say. For this module's commands only.
func (tx *Tx) ReleaseAs(end Ending, r Reservation) (bool, error) {
	current, found, err := readReservation(tx.dir, r.Addr)
	if err == nil && current.unreadable() {
		err = current.Junk
	}
	if err != nil || !found || !current.Same(r) {
		return false, err
	}
	if err := tx.remove(r); isAbsent(err) {
		return false, nil
	} else if err != nil {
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
	tx.Log(eventlog.Event{Kind: eventlog.Released, By: end.By, Addr: r.Addr, Owner: r.Owner, Pod: pod, Held: r.Age(tx.now), Why: end.Why})
	return true, nil
}

// CountLostDEL counts an attachment that outlived its sandbox, and that by has dealt
// with. For this module's commands only.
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
	name := recordName(owner)
	if record := tx.side.readRecord(name); record == nil || !tx.stillBound(record) {
		tx.side.removeRecord(name)
	}
}

// stillBound reports whether one of the record's files is there, or may be.
func (tx *Tx) stillBound(record *Record) bool {
	return slices.ContainsFunc(record.bindings, func(b binding) bool {
		st, err := tx.dir.stat(b.addr.String())
		return !isAbsent(err) && (err != nil || st.Mtim.Nano() == b.mtime)
	})
}
