package ipam

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sort"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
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

// picker chooses the addresses of one try. It writes nothing.
type picker struct {
	add     *add
	tx      *store.Tx
	holders kernel.Holders
	leases  *leases
	// healed is nil in the first try.
	healed  *healing
	cooling *store.Cooling
	// sticky is oldest first. setAside has the pod's name for each of them that has been released.
	sticky   []store.StickyAddress
	setAside map[netip.Addr]string

	// The rest is what it has met so far. passedOver has the addresses with no file that were not clear,
	// and inUse the proof for those that are in use.
	passedOver       []netip.Addr
	inUse            map[netip.Addr]string
	neighbourRecords []*store.Record
	// wantsHealing is whether healing could change the choice. metDoubt is whether an address with no
	// file was not clear, and metUnjudged whether that was news since the healing.
	wantsHealing, metDoubt, metUnjudged bool
}

func newPicker(ctx context.Context, a *add, tx *store.Tx, holders kernel.Holders, healed *healing) *picker {
	if a.conf.Link.Kind != link.Unknown {
		tx.LockNeighbours(ctx)
	}
	p := &picker{
		add: a, tx: tx, holders: holders, healed: healed, cooling: tx.Cooling(a.conf.Cooldown),
		sticky: tx.StickyAddresses(), setAside: map[netip.Addr]string{}, inUse: map[netip.Addr]string{},
	}
	for _, s := range p.sticky {
		if s.Released {
			p.setAside[s.Addr] = s.Pod
		}
	}
	return p
}

// choose picks every address before any is reserved, so a refusal has nothing to undo. owned is
// what the attachment holds already.
func (p *picker) choose(owned []store.Reservation) (got outcome, err error) {
	conf := p.add.conf
	live, dead := p.healed.split(owned)
	// Where a host port points to a dead one, only the container's DEL may free it, since that removes the rule.
	if len(dead) > 0 && !p.healed.OwnHasHostPort {
		got.toRelease = dead
	}
	wanted, unassigned := p.add.assignRequests()
	got.refusal = p.add.refuseRepeat(live, wanted)
	for i := 0; i < len(conf.Sets) && got.refusal == nil; i++ {
		g, refused, err := p.pick(i, wanted[i], dead)
		if err != nil {
			return got, err
		}
		if refused != nil {
			got.refusal = refused.inSet(i)
			break
		}
		got.grants = append(got.grants, g)
		if conf.Reclaim && conf.Cooldown > 0 && isCrowded(conf.Sets[i], p.tx.CountAtMost(g.Addr)+p.cooling.Len()+1) {
			got.mayBeCrowded = true
		}
	}
	if got.refusal == nil && len(unassigned) > 0 {
		got.refusal = &refusal{
			cause: badRequest, msg: "failed to allocate all requested IPs: " + strings.Join(unassigned, " "),
			details: "a requested address must lie in a range set, and each range set gives one",
		}
	}
	got.state = p.stateOf(got.refusal, len(live) > 0)
	got.needsJudging = p.metDoubt || len(live) > 0
	got.neighbourRecords = p.neighbourRecords
	if got.state == refused && p.healed != nil && p.healed.Err != nil {
		got.refusal.details += "; could not look for dead sandboxes: " + oneLine(p.healed.Err)
	}
	return got, nil
}

// stateOf says how the try has ended. ownsFiles is whether the attachment has a reservation that may be alive.
func (p *picker) stateOf(r *refusal, ownsFiles bool) state {
	healingMayHelp := p.wantsHealing || ownsFiles || p.namesakeHasFile() ||
		(r != nil && r.cause != badRequest && r.cause != mustAsk)
	switch {
	case p.healed == nil && healingMayHelp:
		return needsHealing
	case r == nil:
		return granted
	case r.cause == mustAsk:
		return needsLease
	case p.metUnjudged:
		return outdated
	}
	return refused
}

// namesakeHasFile reports whether an earlier pod of this name, which may be dead, has its sticky address.
func (p *picker) namesakeHasFile() bool {
	return p.add.conf.Reclaim && slices.ContainsFunc(p.sticky, func(s store.StickyAddress) bool {
		if s.Released || s.Pod != ident.FullName(p.add.pod) {
			return false
		}
		_, taken, _ := p.tx.Get(s.Addr) // an error comes up again when the address is checked
		return taken
	})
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
			live[at].Addr, a.owner.ID)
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
