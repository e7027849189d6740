package ipam

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// chooser picks an address from one range set, and changes nothing.
type chooser struct {
	*request
	tx      *store.Tx
	cooling *store.Cooling
}

func fresh(addr netip.Addr, inTurn bool) grant {
	return grant{Reservation: store.Reservation{Addr: addr}, inTurn: inTurn}
}

func notAvailable(addr netip.Addr, set iprange.Set) string {
	return fmt.Sprintf("requested IP address %s is not available in range set %s", addr, set)
}

// requested grants an address that the caller named, cooling or not.
func (c chooser) requested(set iprange.Set, addr netip.Addr) (grant, error) {
	if r, _ := set.RangeOf(addr); r.Gateway == addr {
		return grant{}, &refusal{cause: badRequest, msg: fmt.Sprintf("requested ip %s is subnet's gateway", addr)}
	}
	if !set.Usable(addr) {
		return grant{}, &refusal{cause: badRequest, msg: notAvailable(addr, set), details: "ipam.exclude covers it"}
	}
	holder, taken, err := c.tx.Get(addr)
	if err != nil || !taken {
		return fresh(addr, true), err
	}
	return grant{}, &refusal{
		cause: unavailable, msg: notAvailable(addr, set), obstacles: []store.Reservation{holder},
		details: fmt.Sprintf("it is reserved for %.64q; to see whether that is alive, run: ipam-gc list %s", holder.Owner.ID, addr),
	}
}

// next grants the pod's own cooling address, else the next free one in turn.
func (c chooser) next(i int, set iprange.Set) (grant, error) {
	for _, addr := range c.cooling.LastHeldBy(c.owner.ID, c.pod.UID) {
		if set.Usable(addr) {
			if _, taken, err := c.tx.Get(addr); err != nil || !taken {
				return fresh(addr, false), err
			}
		}
	}

	search := func() (netip.Addr, error) {
		return set.Next(c.tx.Cursor(i), func(a netip.Addr) (netip.Addr, error) {
			if through := c.cooling.Through(a); through.IsValid() {
				return through, nil
			}
			return c.tx.TakenThrough(a)
		})
	}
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

// lastResort applies cooldownPolicy to a range set with nothing free.
func (c chooser) lastResort(set iprange.Set, taken []netip.Addr) (grant, error) {
	cooling := slices.DeleteFunc(c.cooling.Stamps(), func(s store.Stamp) bool {
		_, reserved := slices.BinarySearchFunc(taken, s.Addr, netip.Addr.Compare)
		return reserved || !set.Usable(s.Addr)
	})
	if len(cooling) > 0 && c.conf.Policy == netconf.BestEffort {
		return fresh(cooling[0].Addr, true), nil
	}
	used := len(slices.DeleteFunc(taken, func(a netip.Addr) bool { return !set.Contains(a) }))
	refused := &refusal{cause: full, msg: noAddresses(set)}
	wait := "waiting will not help until a pod ends"
	if used == 0 {
		wait = "the gateway and ipam.exclude leave no address to give"
	}
	if len(cooling) > 0 {
		refused.cause = onlyCooling
		wait = "the next is free in " + (cooling[0].Left + time.Second - 1).Truncate(time.Second).String()
	}
	refused.details = fmt.Sprintf("%d used, %d cooling; %s; %s", used, len(cooling), wait, advice(c.conf))
	return grant{}, refused
}
