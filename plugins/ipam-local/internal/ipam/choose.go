package ipam

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// chooser picks an address from one range set, and changes nothing.
type chooser struct {
	*request
	tx      *store.Tx
	cooling *store.Cooling
	// sticky is oldest first. setAside has those of it that have been released.
	sticky   []store.StickyAddress
	setAside map[netip.Addr]bool
	// occupied has the addresses that a sandbox uses, or lately used, without a file.
	occupied map[netip.Addr]bool
}

func newChooser(q *request, tx *store.Tx) chooser {
	c := chooser{
		request: q, tx: tx, cooling: tx.PruneCooling(q.conf.Cooldown), sticky: tx.StickyAddresses(),
		setAside: map[netip.Addr]bool{}, occupied: map[netip.Addr]bool{},
	}
	for _, s := range c.sticky {
		c.setAside[s.Addr] = s.Released
	}
	for _, o := range q.occupants {
		c.occupied[o.Addr] = true
	}
	if !q.hasLooked {
		for _, a := range tx.Occupied() {
			c.occupied[a] = true
		}
	}
	return c
}

func fresh(addr netip.Addr, movesCursor bool) grant {
	return grant{Reservation: store.Reservation{Addr: addr}, movesCursor: movesCursor}
}

func notAvailable(addr netip.Addr, set iprange.Set) string {
	return fmt.Sprintf("requested IP address %s is not available in range set %s", addr, set)
}

// requested grants an address that the caller named, even if it is cooling or set aside.
func (c chooser) requested(set iprange.Set, addr netip.Addr) (grant, error) {
	if r, _ := set.RangeOf(addr); r.Gateway == addr {
		return grant{}, &refusal{cause: badRequest, msg: fmt.Sprintf("requested ip %s is subnet's gateway", addr)}
	}
	if !set.Usable(addr) {
		return grant{}, &refusal{cause: badRequest, msg: notAvailable(addr, set), details: "ipam.exclude covers it"}
	}
	holder, taken, err := c.tx.Get(addr)
	switch {
	case err != nil:
		return grant{}, err
	case taken:
		return grant{}, &refusal{
			cause: unavailable, msg: notAvailable(addr, set), obstacles: []store.Reservation{holder},
			details: fmt.Sprintf("it is reserved for %.64q; to see whether that is alive, run: %s", holder.Owner.ID, command(c.conf, "list "+addr.String())),
		}
	case c.occupied[addr] && !c.mayShare(addr):
		return grant{}, &refusal{cause: unavailable, msg: notAvailable(addr, set), details: "it has no file, but another sandbox has it on an interface"}
	}
	return fresh(addr, true), nil
}

// isOccupied fails if this ADD has yet to see for itself whether addr is still in use.
func (c chooser) isOccupied(addr netip.Addr) (bool, error) {
	if c.occupied[addr] && !c.hasLooked {
		return true, &needsRecovery{}
	}
	return c.occupied[addr], nil
}

// firstFree returns the first of addrs that can be given, or the zero Addr.
func (c chooser) firstFree(set iprange.Set, addrs []netip.Addr) (netip.Addr, error) {
	for _, addr := range addrs {
		if !set.Usable(addr) {
			continue
		}
		_, taken, err := c.tx.Get(addr)
		if err == nil && !taken {
			taken, err = c.isOccupied(addr)
		}
		if err != nil || !taken {
			return addr, err
		}
	}
	return netip.Addr{}, nil
}

// next grants an address that the pod had before, else the next free one in turn.
func (c chooser) next(i int, set iprange.Set) (grant, error) {
	if addr, err := c.formerAddress(set); err != nil || addr.IsValid() {
		return fresh(addr, false), err
	}
	search := func() (netip.Addr, error) { return set.Next(c.tx.Cursor(i), c.obstacle) }
	if addr, err := search(); err != nil || addr.IsValid() {
		return fresh(addr, true), err
	}
	if c.mayReclaim {
		return grant{}, &refusal{cause: full}
	}
	// The index may say where to look, but never that the range is full.
	taken, err := c.tx.Addresses()
	if err != nil {
		return grant{}, err
	}
	if addr, err := search(); err != nil || addr.IsValid() {
		return fresh(addr, true), err
	}
	return c.lastResort(set, taken)
}

// obstacle is an [iprange.Obstacle].
func (c chooser) obstacle(addr netip.Addr) (netip.Addr, error) {
	if through := c.cooling.Through(addr); through.IsValid() {
		return through, nil
	}
	if through, err := c.tx.TakenThrough(addr); err != nil || through.IsValid() {
		return through, err
	}
	if occupied, err := c.isOccupied(addr); occupied || c.setAside[addr] {
		return addr, err
	}
	return netip.Addr{}, nil
}

// formerAddress returns the pod's own cooling address, or the one that is set aside
// for its name, or the zero Addr.
func (c chooser) formerAddress(set iprange.Set) (netip.Addr, error) {
	former := c.cooling.LastHeldBy(c.owner.ID, c.pod.UID)
	var predecessors []store.Reservation
	for _, s := range slices.Backward(c.sticky) {
		if s.Pod != ident.FullName(c.pod) {
			continue
		}
		// Those of the other range sets too, since ADD asks only once whether the earlier pod is dead.
		former = append(former, s.Addr)
		if holder, taken, _ := c.tx.Get(s.Addr); taken && !s.Released {
			predecessors = append(predecessors, holder)
		}
	}
	if len(predecessors) > 0 && c.mayReclaimPredecessor {
		return netip.Addr{}, &refusal{cause: predecessor, obstacles: predecessors}
	}
	return c.firstFree(set, former)
}

// lastResort chooses from a range set that has nothing free.
func (c chooser) lastResort(set iprange.Set, taken []netip.Addr) (grant, error) {
	// First the cooling address of an earlier pod of this name, whose traffic was
	// meant for this one. Then those that are set aside for others, oldest first.
	candidates := c.cooling.LastHeldUnderName(c.pod)
	for _, s := range c.sticky {
		if s.Released && !c.cooling.Through(s.Addr).IsValid() {
			candidates = append(candidates, s.Addr)
		}
	}
	if addr, err := c.firstFree(set, candidates); err != nil || addr.IsValid() {
		return fresh(addr, false), err
	}

	unreserved := func(a netip.Addr) bool {
		_, reserved := slices.BinarySearchFunc(taken, a, netip.Addr.Compare)
		return !reserved && set.Usable(a)
	}
	cooling := slices.DeleteFunc(c.cooling.Stamps(), func(s store.Stamp) bool { return !unreserved(s.Addr) || c.occupied[s.Addr] })
	if len(cooling) > 0 && c.conf.Policy == netconf.BestEffort {
		return fresh(cooling[0].Addr, true), nil
	}
	occupants := slices.DeleteFunc(slices.Clone(c.occupants), func(o gc.Occupant) bool { return !unreserved(o.Addr) })
	for _, o := range occupants {
		if c.mayShare(o.Addr) && !c.cooling.Through(o.Addr).IsValid() {
			return fresh(o.Addr, true), nil
		}
	}
	used := len(slices.DeleteFunc(taken, func(a netip.Addr) bool { return !set.Contains(a) }))
	return grant{}, c.nothingFree(set, used, len(occupants), cooling)
}

// mayShare reports whether an occupied address belongs to another network that is
// isolated from ours. Such networks may share a subnet.
func (c chooser) mayShare(addr netip.Addr) bool {
	users := slices.DeleteFunc(slices.Clone(c.occupants), func(o gc.Occupant) bool { return o.Addr != addr })
	// On one bridge, or among the host's routes, the other network is only this one under an earlier name.
	sameWire := func(o gc.Occupant) bool { return o.SameBridge || (o.Routed && c.conf.Segment == netconf.Routed) }
	return !slices.ContainsFunc(users, sameWire) && c.reservedElsewhere[addr] >= len(users)
}

func (c chooser) nothingFree(set iprange.Set, used, occupied int, cooling []store.Stamp) *refusal {
	refused := &refusal{cause: full, msg: noAddresses(set)}
	outlook := "waiting will not help until a pod ends"
	switch {
	case len(cooling) > 0:
		refused.cause, refused.wait = onlyCooling, cooling[0].Left
		outlook = "the next is free in " + (refused.wait + time.Second - 1).Truncate(time.Second).String()
	case used+occupied == 0:
		outlook = "the gateway and ipam.exclude leave no address to give"
	}
	counts := fmt.Sprintf("%d used, %d cooling", used, len(cooling))
	if occupied > 0 {
		counts += fmt.Sprintf(", %d on a sandbox's interface with no file", occupied)
	}
	refused.details = counts + "; " + outlook + "; " + advice(c.conf)
	return refused
}
