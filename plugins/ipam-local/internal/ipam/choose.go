package ipam

import (
	"fmt"
	"net/netip"
	"slices"
	"sort"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/store"
)

// chooser is the evidence of one round. Its methods only read, and return what the ADD should do.
type chooser struct {
	add     *add
	tx      *store.Tx
	holders kernel.Holders
	leases  *leases
	healed  *healings
	cooling *store.Cooling
	// sticky is oldest first. setAside has the pod's name for each of them that has been released.
	sticky   []store.StickyAddress
	setAside map[netip.Addr]string
}

func newChooser(a *add, tx *store.Tx, holders kernel.Holders, leased *leases) *chooser {
	c := &chooser{
		add: a, tx: tx, holders: holders, leases: leased, healed: &a.healed,
		cooling: tx.Cooling(a.conf.Cooldown), sticky: tx.StickyAddresses(), setAside: map[netip.Addr]string{},
	}
	for _, s := range c.sticky {
		if s.Released {
			c.setAside[s.Addr] = s.Pod
		}
	}
	return c
}

// choose picks every address before any is reserved, so a refusal has nothing to undo. owned is
// what the attachment holds already.
func (c *chooser) choose(owned []store.Reservation) (decision, error) {
	if len(owned) > 0 && !c.healed.hasJudged {
		return heal{purpose: toJudge}, nil // its earlier sandbox may be dead
	}
	live, dead := c.healed.split(owned)
	wanted, unassigned := c.add.assignRequests()
	if refused := c.add.refuseRepeat(live, wanted); refused != nil {
		return c.refuseOrWait(refused), nil
	}
	var picks []pick
	for i := range c.add.conf.Sets {
		next, err := c.pickFrom(i, wanted[i], dead)
		switch next := next.(type) {
		case pick:
			picks = append(picks, next)
			continue
		case *refusal:
			next.earlierPicks = picks
			return c.refuseOrWait(next.inSet(i)), err
		}
		return next, err
	}
	if len(unassigned) > 0 {
		return &refusal{
			cause: badRequest, msg: "failed to allocate all requested IPs: " + strings.Join(unassigned, " "),
			details:      "a requested address must lie in a range set, and each range set gives one",
			earlierPicks: picks,
		}, nil
	}
	return c.grantOf(picks, dead), nil
}

func (c *chooser) grantOf(picks []pick, dead []store.Reservation) grant {
	conf := c.add.conf
	granted := grant{picks: picks}
	// Where a host port points to a dead one, it stays until the container's DEL has removed the rule.
	if !c.healed.OwnHasHostPort {
		granted.toRelease = dead
	}
	for i, set := range conf.Sets {
		size := c.leases.sizeOf(set)
		granted.sizes = append(granted.sizes, size)
		unavailable := c.tx.CountAtMost(picks[i].Addr) + c.cooling.Len() + 1
		if conf.Reclaim && conf.Cooldown > 0 && isCrowded(size, unavailable) {
			granted.mayBeCrowded = true
		}
	}
	return granted
}

// refuseOrWait returns the refusal, unless the policy "wait" asks for another try.
func (c *chooser) refuseOrWait(refused *refusal) decision {
	if pause, waits := c.add.waiting.pauseAfter(c.add.conf, refused, c.tx.Now().Uptime); waits {
		return wait{refused, pause}
	}
	if c.healed.Err != nil && refused.cause != badRequest {
		refused.details += "; the healing failed in part: " + oneLine(c.healed.Err)
	}
	return refused
}

// toFree returns the healing that could still free one of the needed addresses, or nil.
// Plain leaks go first, since the removal of a host port runs another plugin.
func (c *chooser) toFree(needs func(netip.Addr) bool) decision {
	if !c.healed.hasReclaimed {
		return heal{purpose: toReclaim}
	}
	if c.add.conf.Reclaim && !c.healed.hasJudged { // another ADD has done the reclaiming, and only it knows what is left
		return heal{purpose: toJudge}
	}
	mapped := slices.DeleteFunc(slices.Clone(c.healed.Mapped), func(a netip.Addr) bool {
		return !needs(a) || slices.Contains(c.add.triedPorts, a)
	})
	if len(mapped) > 0 && c.add.conf.Reclaim {
		return heal{purpose: toRemovePorts, mapped: mapped}
	}
	return nil
}

// toHave returns the healing that must come before a pod gets, or is refused, the one address that it wants. That may be nil.
func (c *chooser) toHave(wanted candidate) decision {
	switch wanted.standing {
	case standingClear:
		return nil
	case standingUnjudged:
		return heal{purpose: toJudge}
	default:
		return c.toFree(func(a netip.Addr) bool { return a == wanted.addr })
	}
}

// ownSticky returns the addresses that the pod's name has had, newest first.
func (c *chooser) ownSticky() (addrs []netip.Addr) {
	for _, s := range slices.Backward(c.sticky) {
		if s.Pod == ident.FullName(c.add.pod) {
			addrs = append(addrs, s.Addr)
		}
	}
	return addrs
}

// assignRequests gives each range set the first requested address that lies in it.
func (a *add) assignRequests() (wanted []netip.Addr, unassigned []string) {
	wanted = make([]netip.Addr, len(a.conf.Sets))
	for _, addr := range a.conf.Requested {
		i := slices.IndexFunc(a.conf.Sets, func(s iprange.Set) bool { return s.InRange(addr) })
		if i < 0 {
			i = slices.IndexFunc(a.conf.Sets, func(s iprange.Set) bool { return s.Contains(addr) })
		}
		if i >= 0 && (!wanted[i].IsValid() || wanted[i] == addr) {
			wanted[i] = addr
		} else if !slices.Contains(unassigned, addr.String()) {
			unassigned = append(unassigned, addr.String())
		}
	}
	return wanted, unassigned
}

// refuseRepeat refuses an attachment that has an address for a sandbox that may be alive. Were it to
// succeed, the main plugin would fail and send a DEL, and that would free the running pod's address.
func (a *add) refuseRepeat(live []store.Reservation, wanted []netip.Addr) *refusal {
	// host-local names the first in the order of file names.
	sort.Slice(live, func(i, j int) bool { return live[i].Addr.String() < live[j].Addr.String() })
	for i, set := range a.conf.Sets {
		at := slices.IndexFunc(live, func(r store.Reservation) bool { return set.Contains(r.Addr) })
		if at < 0 {
			continue
		}
		msg := fmt.Sprintf("%s has been allocated to %s, duplicate allocation is not allowed",
			live[at].Addr, a.attachment.ID)
		if wanted[i] == live[at].Addr {
			msg = notAvailable(wanted[i], set)
		}
		refused := &refusal{cause: repeated, msg: msg,
			details: "this container ID and interface hold the address, " +
				"and their earlier sandbox is not provably dead; send a DEL first"}
		return refused.inSet(i)
	}
	return nil
}
