package ipam

import (
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// decision is what an ADD does next: [grant], [heal], [ask], [wait] or a [*refusal].
// The choice from one range set ends in a [pick] in place of a grant.
type decision interface{ isDecision() }

// pick is the address chosen from one range set.
type pick struct {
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

func picking(addr netip.Addr, origin origin) pick { return pick{store.Reservation{Addr: addr}, origin} }

// grant gives the attachment its addresses.
type grant struct {
	// picks has one for each range set.
	picks []pick
	// toRelease is what the attachment holds for an earlier sandbox. It keeps those that are among the picks.
	toRelease []store.Reservation
	// sizes has, for each range set, how many addresses this node can give from it.
	sizes []float64
	// mayBeCrowded is whether a range set may have under a quarter of those left.
	mayBeCrowded bool
}

// heal is slow work that must come before the choice, and that runs outside the lock.
type heal struct {
	purpose purpose
	// scan is the reading of the directory that calls for a catching up.
	scan store.Scan
	// mapped are the addresses whose host ports are to go.
	mapped []netip.Addr
}

// purpose is what a healing is for.
type purpose uint8

const (
	// toCatchUp follows a reboot or another writer, who may have started sandboxes that no look can see yet.
	toCatchUp purpose = iota
	// toJudge tells whether an address that something has or names is in use.
	toJudge
	// toReclaim frees dead sandboxes' addresses. Another ADD's healing may serve for it.
	toReclaim
	// toRemovePorts also frees those that a host port points to.
	toRemovePorts
)

// ask has the leaser get what the node lacks from a shared range.
type ask struct{}

// wait gives the node time to change.
type wait struct {
	// after is the refusal that may pass, and pause how long to sleep. If after is nil, the ADD
	// waits until nobody is removing the host ports of its container's earlier sandbox.
	after *refusal
	pause time.Duration
}

func (pick) isDecision()     {}
func (grant) isDecision()    {}
func (heal) isDecision()     {}
func (ask) isDecision()      {}
func (wait) isDecision()     {}
func (*refusal) isDecision() {}
