package ipam

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// request is one ADD, across its tries.
type request struct {
	conf  *netconf.Config
	owner store.Owner
	pod   store.Pod
	netns store.NetNS
	store *store.Store

	// The remedies that are left.
	mayCheckEarlierSandbox, mayReclaim, mayReclaimPredecessor bool
	mayWait                                                   time.Duration

	// noticedChange is whether an outside change to the directory has been dealt with.
	// hasLooked is whether this very ADD has looked for addresses that have no file.
	noticedChange, hasLooked bool
	// occupants is what it found, and reservedElsewhere counts other networks' files.
	occupants         []gc.Occupant
	reservedElsewhere map[netip.Addr]int

	// mayBeCrowded is whether an early reclaim is worth a closer look.
	mayBeCrowded bool
	// dead is what the attachment holds for a sandbox that is provably dead.
	dead []store.Reservation
	// grants is the outcome of the last try, one for each range set.
	grants []grant
}

// grant is the address chosen from one range set.
type grant struct {
	store.Reservation
	// kept is whether the attachment had the address before.
	kept bool
	// movesCursor is false, so that the cursor does not go back, for an
	// address that its pod had before.
	movesCursor bool
}

func (q *request) granted() []netip.Addr {
	addrs := make([]netip.Addr, len(q.grants))
	for i, g := range q.grants {
		addrs[i] = g.Addr
	}
	return addrs
}

func (q *request) hasRemedy(r *refusal) bool {
	switch r.cause {
	case repeated:
		return q.mayCheckEarlierSandbox
	case predecessor:
		return q.mayReclaimPredecessor
	case unavailable, full:
		return q.mayReclaim
	case onlyCooling:
		return q.mayReclaim || r.wait <= q.mayWait
	default:
		return false
	}
}

// try chooses every address before it reserves any, so a refusal has nothing to undo.
func (q *request) try(tx *store.Tx) error {
	owned, err := tx.Owned(q.owner)
	if err != nil {
		return err
	}
	if len(q.conf.Requested) > 0 && !q.hasLooked {
		return &needsRecovery{}
	} else if !q.noticedChange && (tx.OutsideChange() != 0 || tx.AnotherServed(q.wire())) {
		return &needsRecovery{outsideChange: true}
	}
	wanted, unplaced := q.placeRequests()
	if err := q.refuseRepeat(owned, wanted); err != nil {
		return err
	}
	if len(owned) > 0 && q.mayCheckEarlierSandbox {
		// The attachment has addresses only in ranges that were since removed. Check whether
		// its sandbox is dead, because this ADD overwrites the record that could prove it.
		return &refusal{cause: repeated, obstacles: owned}
	}
	inherited := slices.DeleteFunc(owned, func(r store.Reservation) bool { return !slices.ContainsFunc(q.dead, r.Same) })

	err = q.choose(tx, wanted, inherited)
	if err == nil && len(unplaced) > 0 {
		err = &refusal{
			cause: badRequest, msg: "failed to allocate all requested IPs: " + strings.Join(unplaced, " "),
			details: "a requested address must lie in a range set, and each range set gives one",
		}
	}
	if refused, ok := errors.AsType[*refusal](err); ok && !q.hasRemedy(refused) && refused.cause != onlyCooling {
		q.moveCursors(tx) // as host-local does, so the next pod gets the same addresses from either
	}
	if err != nil {
		return err
	}
	return q.commit(tx, inherited)
}

// placeRequests gives each range set the first requested address that lies in it.
func (q *request) placeRequests() (wanted []netip.Addr, unplaced []string) {
	wanted = make([]netip.Addr, len(q.conf.Sets))
	for _, addr := range q.conf.Requested {
		i := slices.IndexFunc(q.conf.Sets, func(s iprange.Set) bool { return s.Contains(addr) })
		if i >= 0 && (!wanted[i].IsValid() || wanted[i] == addr) {
			wanted[i] = addr
		} else if !slices.Contains(unplaced, addr.String()) {
			unplaced = append(unplaced, addr.String())
		}
	}
	return wanted, unplaced
}

// refuseRepeat refuses an attachment that has an address, unless its sandbox is
// dead. Were it to succeed, the main plugin would fail and send a DEL, and that
// would free the address of the running pod.
func (q *request) refuseRepeat(owned []store.Reservation, wanted []netip.Addr) error {
	// host-local names the first in the order of file names.
	byName := slices.SortedFunc(slices.Values(owned), func(a, b store.Reservation) int { return strings.Compare(a.Addr.String(), b.Addr.String()) })
	for i, set := range q.conf.Sets {
		for _, r := range byName {
			if !set.Contains(r.Addr) || slices.ContainsFunc(q.dead, r.Same) {
				continue
			}
			msg := fmt.Sprintf("%s has been allocated to %s, duplicate allocation is not allowed", r.Addr, q.owner.ID)
			if wanted[i] == r.Addr {
				msg = notAvailable(r.Addr, set)
			}
			return inSet(i, &refusal{cause: repeated, msg: msg, obstacles: owned,
				details: "this container ID and interface hold the address, and their earlier sandbox is not provably dead; send a DEL first"})
		}
	}
	return nil
}

func inSet(i int, r *refusal) *refusal {
	r.msg = fmt.Sprintf("failed to allocate for range %d: %s", i, r.msg)
	return r
}

// choose fills q.grants, up to the first range set that has nothing to give.
func (q *request) choose(tx *store.Tx, wanted []netip.Addr, inherited []store.Reservation) error {
	q.grants = q.grants[:0]
	c := newChooser(q, tx)
	for i, set := range q.conf.Sets {
		var (
			g   grant
			err error
		)
		own := slices.IndexFunc(inherited, func(r store.Reservation) bool {
			return set.Usable(r.Addr) && (!wanted[i].IsValid() || wanted[i] == r.Addr)
		})
		switch {
		case own >= 0:
			g = grant{Reservation: inherited[own], kept: true}
		case wanted[i].IsValid():
			g, err = c.requested(set, wanted[i])
		default:
			g, err = c.next(i, set)
		}
		if refused, ok := errors.AsType[*refusal](err); ok {
			return inSet(i, refused)
		} else if err != nil {
			return err
		}
		q.grants = append(q.grants, g)
		if q.conf.Reclaim && q.conf.Cooldown > 0 && isCrowded(set, tx.CountAtMost(g.Addr)+c.cooling.Len()+1) {
			q.mayBeCrowded = true
		}
	}
	return nil
}

// commit makes the new reservations first: until they all stand, a failure is
// rolled back and leaves what the attachment had untouched.
func (q *request) commit(tx *store.Tx, inherited []store.Reservation) (err error) {
	for i, g := range q.grants {
		if !g.kept {
			if q.grants[i].Reservation, err = tx.Reserve(g.Addr, q.owner); err != nil {
				return err
			}
		}
	}
	held := make([]store.Reservation, len(q.grants))
	for i, g := range q.grants {
		if held[i] = g.Reservation; g.kept {
			if held[i], err = tx.Renew(g.Reservation); err != nil {
				return err
			}
		}
	}
	for _, r := range inherited {
		if !slices.Contains(q.granted(), r.Addr) {
			// If this fails, the attachment's DEL frees the address.
			_, _ = tx.ReleaseAs(store.Ending{By: eventlog.ByReclaim, Pod: q.pod, Why: "its container started again, and got another address"}, r)
		}
	}
	if len(inherited) > 0 {
		tx.CountLostDEL(eventlog.ByReclaim)
	}
	q.moveCursors(tx)
	tx.Record(q.owner, q.netns, q.pod, held)
	tx.SaveSettings(q.conf.Encode())
	return nil
}

func (q *request) moveCursors(tx *store.Tx) {
	for i, g := range q.grants {
		if g.movesCursor {
			tx.SetCursor(i, g.Addr)
		}
	}
}

// undo releases what the last try created.
func (q *request) undo(tx *store.Tx) error {
	var errs []error
	for _, g := range q.grants {
		if !g.kept {
			_, err := tx.ReleaseAs(store.Ending{By: eventlog.ByAdd, Pod: q.pod, Why: "the result could not be delivered"}, g.Reservation)
			errs = append(errs, err)
		}
	}
	tx.Forget(q.owner)
	return errors.Join(errs...)
}
