package ipam

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/store"
)

// This file chooses from one range set. Each step returns a pick, another decision, or nil to go on to the next step.
// It returns an error only if the files cannot be read.

// pickFrom chooses from the range set i. wanted is the requested address, if there is one.
func (c *chooser) pickFrom(i int, wanted netip.Addr, dead []store.Reservation) (decision, error) {
	set := c.add.conf.Sets[i]
	if next, err := c.inherit(set, wanted, dead); next != nil || err != nil {
		return next, err
	}
	if wanted.IsValid() {
		return c.pickRequested(set, wanted)
	}
	if c.leases.needsKeptAddress() {
		return c.pickOwned(set)
	}
	if next, err := c.pickFormer(i); next != nil || err != nil {
		return next, err
	}
	found, err := c.search(set, c.tx.Cursor(i))
	if next := found.decision(); next != nil || err != nil {
		return next, err
	}
	if c.add.shared.mayAsk() {
		return pickBeforeAsking(found.passedOver), nil
	}
	return c.pickFromFull(i, found.passedOver)
}

// inherit takes over an address that the attachment's earlier sandbox had, if one fits.
func (c *chooser) inherit(set iprange.Set, wanted netip.Addr, dead []store.Reservation) (decision, error) {
	for _, r := range dead {
		fits := set.Usable(r.Addr)
		if wanted.IsValid() {
			fits = wanted == r.Addr && mayAskFor(set, wanted)
		}
		if !fits {
			continue
		}
		switch own, err := c.examine(r.Addr, r); {
		case err != nil:
			return nil, err
		case own.standing == standingUnjudged:
			return heal{purpose: toJudge}, nil
		case own.mayBeAskedFor():
			return pick{r, inherited}, nil
		}
	}
	return nil, nil
}

func notAvailable(addr netip.Addr, set iprange.Set) string {
	return fmt.Sprintf("requested IP address %s is not available in range set %s", addr, set)
}

func mayAskFor(set iprange.Set, addr netip.Addr) bool { return set.Usable(addr) || set.OnRequest(addr) }

// pickRequested allows an address that the caller named, even if it is doubtful, cooling or set aside.
func (c *chooser) pickRequested(set iprange.Set, addr netip.Addr) (decision, error) {
	if r, _ := set.RangeOf(addr); r.Gateway == addr {
		return &refusal{cause: badRequest, msg: fmt.Sprintf("requested ip %s is subnet's gateway", addr)}, nil
	}
	if !mayAskFor(set, addr) {
		return &refusal{cause: badRequest, msg: notAvailable(addr, set), details: "ipam.exclude covers it"}, nil
	}
	if !c.leases.allow(addr) {
		return c.lackLease(), nil
	}
	wanted, err := c.examine(addr)
	if err != nil {
		return nil, err
	}
	switch next := c.toHave(wanted); {
	case next != nil:
		return next, nil
	case wanted.mayBeAskedFor() && set.OnRequest(addr):
		return picking(addr, outOfTurn), nil
	case wanted.mayBeAskedFor():
		return picking(addr, inTurn), nil
	}
	details := "it has no file, but " + wanted.proof
	if file, taken, _ := c.tx.Get(addr); taken {
		details = fmt.Sprintf("it is reserved for %.64q; to see whether that is alive, run: %s",
			file.Owner.ID, command(c.add.conf, "list", addr.String()))
	}
	return &refusal{cause: unavailable, msg: notAvailable(addr, set), details: details}, nil
}

// pickFormer gives a pod its own cooling address, or the one that its name has had. That counts as one that it asks for.
func (c *chooser) pickFormer(i int) (decision, error) {
	set := c.add.conf.Sets[i]
	cooling := usableIn(set, c.cooling.LastHeldBy(c.add.attachment.ID, c.add.pod.UID))
	sticky := usableIn(set, c.ownSticky())
	// A pod that has two addresses cooling leaves no third, so one that fails on all of them cannot drain the range.
	if len(cooling) == 1 && len(sticky) == 0 && c.hasFailedTwice(cooling[0]) {
		if next, err := c.pickAnother(i); next != nil || err != nil {
			return next, err
		}
	}
	for _, addr := range slices.Concat(cooling, sticky) {
		former, err := c.examine(addr)
		if err != nil {
			return nil, err
		}
		// An earlier pod of this name, which may be dead, may have the file of a sticky address.
		if slices.Contains(sticky, addr) || former.standing == standingUnjudged {
			if next := c.toHave(former); next != nil {
				return next, nil
			}
		}
		if former.mayBeAskedFor() {
			return picking(addr, outOfTurn), nil
		}
	}
	return nil, nil
}

func usableIn(set iprange.Set, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(addrs, func(a netip.Addr) bool { return !set.Usable(a) })
}

// longestTry is how long a pod may have an address before it fails, as when duplicate detection times out.
const longestTry = time.Minute

// hasFailedTwice reports whether the pod has just given addr up for the second time in a row.
// A whole cooldown may have passed before each of its retries.
func (c *chooser) hasFailedTwice(addr netip.Addr) bool {
	lately := c.tx.Cooling(2*c.add.conf.Cooldown + longestTry)
	return lately.TimesInARow(addr, c.add.attachment.ID, c.add.pod.UID) >= 2
}

// pickAnother is for a pod that may be failing because of its address, which a device on the link may have.
// It leaves a range set's last clear address to other pods.
func (c *chooser) pickAnother(i int) (decision, error) {
	set := c.add.conf.Sets[i]
	first, err := c.search(set, c.tx.Cursor(i))
	switch {
	case err != nil:
		return nil, err
	case !first.clear.IsValid() && c.add.shared.mayAsk():
		return ask{}, nil
	case !first.clear.IsValid():
		return nil, nil
	case c.leases != nil: // the cluster has the rest of the range
		return first.decision(), nil
	}
	if second, err := c.search(set, first.clear); err != nil || second.clear == first.clear {
		return nil, err
	}
	return first.decision(), nil
}

// searched is what a search of a range set has found.
type searched struct {
	// clear is the next clear address in turn, or the zero Addr.
	clear netip.Addr
	// passedOver has the addresses before it that have no file, and are neither clear nor kept for a pod.
	passedOver []candidate
}

// search goes through a range set from the address after cursor.
func (c *chooser) search(set iprange.Set, cursor netip.Addr) (found searched, err error) {
	found.clear, err = set.Next(cursor, func(addr netip.Addr) (netip.Addr, error) {
		if through, err := c.unavailableThrough(addr); err != nil || through.IsValid() {
			return through, err
		}
		next, err := c.examine(addr)
		if err != nil || next.standing == standingClear {
			return netip.Addr{}, err
		}
		found.passedOver = append(found.passedOver, next)
		return addr, nil
	})
	return found, err
}

// unavailableThrough returns the zero Addr if addr is free, and is kept for no pod. Otherwise it returns an address,
// addr or a later one, up to which a search may skip.
func (c *chooser) unavailableThrough(addr netip.Addr) (netip.Addr, error) {
	if through := c.leases.gapThrough(addr); through.IsValid() {
		return through, nil
	}
	if through := c.cooling.Through(addr); through.IsValid() {
		return through, nil
	}
	if through, err := c.tx.TakenThrough(addr); err != nil || through.IsValid() {
		return through, err
	}
	if c.setAside[addr] != "" || !c.leases.allow(addr) {
		return addr, nil
	}
	return netip.Addr{}, nil
}

// decision returns nil if the search has found nothing to go by.
func (s searched) decision() decision {
	// A healing restores the file that a record has lost, or else drops the record.
	hasLostItsFile := func(c candidate) bool { return c.standing == standingUnjudged && c.isRecorded }
	switch {
	case slices.ContainsFunc(s.passedOver, hasLostItsFile):
		return heal{purpose: toJudge}
	case s.clear.IsValid():
		return picking(s.clear, inTurn)
	}
	return nil
}
