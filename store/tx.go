package store

import (
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/store"
)

// Tx is a network under its lock. It is valid only inside [Store.Update]. After
// that its methods change nothing, and fail if they can return an error.
type Tx store.Tx

func (tx *Tx) inner() *store.Tx { return (*store.Tx)(tx) }

// Get reads one reservation with its record.
func (tx *Tx) Get(addr netip.Addr) (r Reservation, found bool, err error) {
	return tx.inner().Get(addr)
}

// Owned returns the reservations that cover owner. With an error it still returns those that it could read.
func (tx *Tx) Owned(owner Owner) ([]Reservation, error) { return tx.inner().Owned(owner) }

// Search is [Tx.Owned], but reads every file before it answers that there is nothing.
func (tx *Tx) Search(owner Owner) ([]Reservation, error) { return tx.inner().Search(owner) }

// Addresses lists the taken addresses in order.
func (tx *Tx) Addresses() ([]netip.Addr, error) { return tx.inner().Addresses() }

// Reserve gives addr to owner. It fails with fs.ErrExist if addr is taken. It goes by
// the files alone, so the caller must know that no sandbox uses addr.
func (tx *Tx) Reserve(addr netip.Addr, owner Owner) (Reservation, error) {
	return tx.inner().Reserve(addr, owner)
}

// Restore is [Tx.Reserve] for a file that was removed under a running sandbox.
// If the attachment's record names addr, it is bound to the new file.
func (tx *Tx) Restore(addr netip.Addr, owner Owner) error {
	return tx.inner().Restore(eventlog.ByAdmin, addr, owner, Pod{})
}

// Renew gives r a new mtime, so that it no longer is the reservation that a
// record describes or that a collector has judged.
func (tx *Tx) Renew(r Reservation) (renewed Reservation, err error) { return tx.inner().Renew(r) }

// Release removes r if its file is still the one that was read, and reports
// whether it did. The address cools, unless r is from an earlier boot. pod may reuse
// the address during the cooldown. The record's pod UID, if any, takes precedence.
func (tx *Tx) Release(r Reservation, pod PodUID) (bool, error) {
	return tx.inner().Release(store.Ending{By: eventlog.ByAdmin, Pod: Pod{UID: pod}}, r)
}

// Record describes the sandbox that owner has just been given reservations for.
func (tx *Tx) Record(owner Owner, netns NetNS, pod Pod, reservations []Reservation) {
	tx.inner().Record(owner, netns, pod, reservations)
}

// Forget removes owner's record, unless one of its reservations is still there.
func (tx *Tx) Forget(owner Owner) { tx.inner().Forget(owner) }

// Cursor returns the address last reserved from a range set, or the zero Addr.
func (tx *Tx) Cursor(set int) netip.Addr { return tx.inner().Cursor(set) }

// SetCursor moves a range set's cursor.
func (tx *Tx) SetCursor(set int, addr netip.Addr) { tx.inner().SetCursor(set, addr) }

// PruneCooling returns the stamps that are newer than cooldown, and may drop older ones from the file.
func (tx *Tx) PruneCooling(cooldown time.Duration) *Cooling {
	return (*Cooling)(tx.inner().PruneCooling(cooldown))
}

// Cooling is [Tx.PruneCooling], whose name says that it writes.
func (tx *Tx) Cooling(cooldown time.Duration) *Cooling { return tx.PruneCooling(cooldown) }

// SaveSettings keeps the ranges and settings of an ADD, for reports.
func (tx *Tx) SaveSettings(settings []byte) { tx.inner().SaveSettings(settings) }
