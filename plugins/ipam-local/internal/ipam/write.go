package ipam

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// write makes the new reservations first: until they all stand, a failure is
// rolled back and leaves what the attachment had untouched.
func (a *add) write(tx *store.Tx, leased *leases, got outcome) (err error) {
	if got.state == refused && got.refusal.cause != onlyCooling {
		moveCursors(tx, got.grants) // as host-local does, so the next pod gets the same addresses from either
	}
	if got.state != granted {
		return nil
	}
	if err := leased.markUsed(a, got.grants); err != nil {
		return err
	}
	for i, g := range got.grants {
		if g.origin != inherited {
			if got.grants[i].Reservation, err = tx.Reserve(g.Addr, a.owner); err != nil {
				return err
			}
		}
	}
	var given []store.Reservation
	for i, g := range got.grants {
		if g.origin == inherited {
			if got.grants[i].Reservation, err = tx.Renew(g.Reservation); err != nil {
				return err
			}
		}
		given = append(given, got.grants[i].Reservation)
	}
	end := store.Ending{By: eventlog.ByReclaim, Pod: a.pod, Why: "its container started again, and got another address"}
	for _, r := range got.toRelease {
		if !slices.ContainsFunc(given, func(g store.Reservation) bool { return g.Addr == r.Addr }) {
			_, _ = tx.ReleaseAs(end, r) // if this fails, the attachment's DEL frees the address
		}
	}
	if len(got.toRelease) > 0 {
		tx.CountLostDEL(eventlog.ByReclaim)
	}
	moveCursors(tx, got.grants)
	tx.SaveRecord(a.owner, a.netns, a.pod, given)
	return nil
}

func moveCursors(tx *store.Tx, grants []grant) {
	for i, g := range grants {
		if g.origin == inTurn {
			tx.SetCursor(i, g.Addr)
		}
	}
}

// saveSettings also keeps the history at its saved size, if this ADD's config sets none.
func (a *add) saveSettings(tx *store.Tx) {
	saved := tx.Settings()
	a.conf.Tuning = a.conf.KeepingHistory(saved)
	a.store = a.store.With(store.Options(a.conf.Keeping))
	tx.SetOptions(store.Options(a.conf.Keeping))
	if settings := a.conf.Save(saved); !bytes.Equal(settings, saved) {
		tx.SaveSettings(settings)
	}
}

// undo releases what was granted, of which nobody has learnt. An inherited file goes too: its earlier
// sandbox is dead, and with no record it would look like a live one to the next try.
func (a *add) undo(ctx context.Context, got outcome, why string) error {
	return a.store.Update(ctx, a.conf.LockTimeout, func(tx *store.Tx) error {
		var errs []error
		for _, g := range got.grants {
			_, err := tx.ReleaseAs(store.Ending{By: eventlog.ByAdd, Pod: a.pod, Why: why}, g.Reservation)
			errs = append(errs, err)
		}
		tx.Forget(a.owner)
		return errors.Join(errs...)
	})
}
