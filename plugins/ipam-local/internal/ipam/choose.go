package ipam

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/store"
)

// choice is the addresses that one try has picked.
type choice struct {
	// grants has one for each range set.
	grants []grant
	// dead is what the attachment holds for an earlier sandbox, which is provably dead.
	dead []store.Reservation
	room room
	// at is the uptime at which the lock was taken.
	at time.Duration
}

// room is whether an early reclaim is worth a closer look.
type room uint8

const (
	ample room = iota
	mayBeCrowded
)

// grant is the address chosen from one range set.
type grant struct {
	store.Reservation
	origin origin
}

// origin is how an address came to be chosen.
type origin uint8

const (
	inTurn    origin = iota // the cursor moves to it
	outOfTurn               // it was kept for a pod, so the cursor must not go back to it
	inherited               // its file is the attachment's already
)

func granting(addr netip.Addr, origin origin) grant {
	return grant{store.Reservation{Addr: addr}, origin}
}

// choose picks every address before any is reserved, so a refusal has nothing to undo.
func (a *add) choose(tx *store.Tx, seen answer) (choice, error) {
	chosen := choice{at: tx.Now().Uptime}
	// Even if it is refused: later ADDs then need not walk /proc, and DELs keep the history at its newest size.
	a.saveSettings(tx)
	owned, err := tx.Owned(a.owner)
	if err != nil {
		return chosen, err
	}
	p := newPicker(a, tx, seen)
	wanted, unplaced := a.placeRequests()
	if suspects := p.suspects(owned, wanted); a.examined == nil && len(suspects) > 0 {
		return chosen, &needsExamination{suspects}
	}
	isLive := func(r store.Reservation) bool { return !slices.ContainsFunc(a.examined.Dead, r.Same) }
	chosen.dead = slices.DeleteFunc(slices.Clone(owned), isLive)
	live := slices.DeleteFunc(owned, func(r store.Reservation) bool { return !isLive(r) })
	if err := a.refuseRepeat(live, wanted); err != nil {
		return chosen, err
	}
	for i, set := range a.conf.Sets {
		var g grant
		if g, err = p.pick(i, wanted[i], chosen.dead); err != nil {
			err = inSet(i, err)
			break
		}
		chosen.grants = append(chosen.grants, g)
		if a.conf.Reclaim && a.conf.Cooldown > 0 && isCrowded(set, tx.CountAtMost(g.Addr)+p.cooling.Len()+1) {
			chosen.room = mayBeCrowded
		}
	}
	if err == nil && len(unplaced) > 0 {
		err = &refusal{
			cause: badRequest, msg: "failed to allocate all requested IPs: " + strings.Join(unplaced, " "),
			details: "a requested address must lie in a range set, and each range set gives one",
		}
	}
	if refused, ok := errors.AsType[*refusal](err); ok && refused.cause != onlyCooling {
		moveCursors(tx, chosen.grants) // as host-local does, so the next pod gets the same addresses from either
	}
	return chosen, err
}

// suspects returns the reservations that this ADD would take over if their sandboxes were dead: its
// attachment's own, those of the requested addresses, and those of earlier pods of its name.
func (p *picker) suspects(owned []store.Reservation, wanted []netip.Addr) []store.Reservation {
	if !p.conf.Reclaim {
		return owned
	}
	suspects, addrs := slices.Clone(owned), slices.Clone(wanted)
	for _, s := range p.sticky {
		if s.Pod == ident.FullName(p.pod) && !s.Released {
			addrs = append(addrs, s.Addr)
		}
	}
	for _, addr := range slices.DeleteFunc(addrs, func(a netip.Addr) bool { return !a.IsValid() }) {
		if r, taken, _ := p.tx.Get(addr); taken { // an error comes up again when the address is checked
			suspects = append(suspects, r)
		}
	}
	return suspects
}

// placeRequests gives each range set the first requested address that lies in it.
func (a *add) placeRequests() (wanted []netip.Addr, unplaced []string) {
	wanted = make([]netip.Addr, len(a.conf.Sets))
	for _, addr := range a.conf.Requested {
		i := slices.IndexFunc(a.conf.Sets, func(s iprange.Set) bool { return s.InRange(addr) })
		if i < 0 {
			i = slices.IndexFunc(a.conf.Sets, func(s iprange.Set) bool { return s.Contains(addr) })
		}
		if i >= 0 && (!wanted[i].IsValid() || wanted[i] == addr) {
			wanted[i] = addr
		} else if !slices.Contains(unplaced, addr.String()) {
			unplaced = append(unplaced, addr.String())
		}
	}
	return wanted, unplaced
}

// refuseRepeat refuses an attachment that has an address for a sandbox that may be alive. Were it to
// succeed, the main plugin would fail and send a DEL, and that would free the running pod's address.
func (a *add) refuseRepeat(live []store.Reservation, wanted []netip.Addr) error {
	// host-local names the first in the order of file names.
	slices.SortFunc(live, func(x, y store.Reservation) int { return strings.Compare(x.Addr.String(), y.Addr.String()) })
	for i, set := range a.conf.Sets {
		at := slices.IndexFunc(live, func(r store.Reservation) bool { return set.Contains(r.Addr) })
		if at < 0 {
			continue
		}
		msg := fmt.Sprintf("%s has been allocated to %s, duplicate allocation is not allowed",
			live[at].Addr, a.owner.ID)
		if wanted[i] == live[at].Addr {
			msg = notAvailable(wanted[i], set)
		}
		return inSet(i, &refusal{cause: repeated, msg: msg,
			details: "this container ID and interface hold the address, " +
				"and their earlier sandbox is not provably dead; send a DEL first"})
	}
	return nil
}

// inSet names the range set in a refusal, as host-local does.
func inSet(i int, err error) error {
	if refused, ok := errors.AsType[*refusal](err); ok {
		refused.msg = fmt.Sprintf("failed to allocate for range %d: %s", i, refused.msg)
	}
	return err
}
