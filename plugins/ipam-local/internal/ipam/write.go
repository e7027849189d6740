package ipam

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// write makes the changes that a decision calls for.
func (a *add) write(tx *store.Tx, leased *leases, next decision) error {
	switch next := next.(type) {
	case grant:
		return a.writeGrant(tx, leased, next)
	case *refusal:
		if next.cause != onlyCooling {
			moveCursors(tx, next.earlierPicks) // as host-local does, so the next pod gets the same addresses from either
		}
	}
	return nil
}

// writeGrant makes the new reservations first: until they all stand, a failure is rolled back and leaves
// what the attachment had untouched. It puts each reservation in its pick, so that the grant can be undone.
func (a *add) writeGrant(tx *store.Tx, leased *leases, granted grant) (err error) {
	if err := leased.markUsed(a, granted.picks); err != nil {
		return err
	}
	for i, p := range granted.picks {
		if p.origin != inherited {
			if granted.picks[i].Reservation, err = tx.Reserve(p.Addr, a.attachment); err != nil {
				return err
			}
		}
	}
	var given []store.Reservation
	for i, p := range granted.picks {
		if p.origin == inherited {
			if granted.picks[i].Reservation, err = tx.Renew(p.Reservation); err != nil {
				return err
			}
		}
		given = append(given, granted.picks[i].Reservation)
	}
	end := store.Ending{By: eventlog.ByReclaim, Pod: a.pod, Why: "its container started again, and got another address"}
	for _, r := range granted.toRelease {
		if !slices.ContainsFunc(given, func(g store.Reservation) bool { return g.Addr == r.Addr }) {
			_, _ = tx.ReleaseAs(end, r) // if this fails, the attachment's DEL frees the address
		}
	}
	if len(granted.toRelease) > 0 {
		tx.CountLostDEL(eventlog.ByReclaim)
	}
	moveCursors(tx, granted.picks)
	tx.SaveRecord(a.attachment, a.netns, a.pod, given)
	return nil
}

func moveCursors(tx *store.Tx, picks []pick) {
	for i, p := range picks {
		if p.origin == inTurn {
			tx.SetCursor(i, p.Addr)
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
func (a *add) undo(ctx context.Context, granted grant, why string) error {
	return a.store.Update(ctx, a.conf.LockTimeout, func(tx *store.Tx) error {
		var errs []error
		for _, p := range granted.picks {
			_, err := tx.ReleaseAs(store.Ending{By: eventlog.ByAdd, Pod: a.pod, Why: why}, p.Reservation)
			errs = append(errs, err)
		}
		tx.Forget(a.attachment)
		return errors.Join(errs...)
	})
}
