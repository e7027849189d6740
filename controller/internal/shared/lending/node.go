package lending

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file is a leaser's step.

// Trace is what a node shows of an address.
type Trace uint8

const (
	// Unknown is for an address that could not be looked for, and counts as Present.
	Unknown Trace = iota
	// Present means that a file or a record has it, and OnInterface that only an interface does.
	Present
	OnInterface
	// Warm means that nothing has it, and that it is cooling.
	Warm
	// Absent means that nothing has it, and that it has cooled.
	Absent
)

// WaiterID names an ADD that asks. They sort by age.
type WaiterID string

// Holding is a lease that the node has taken.
type Holding struct {
	Key
	Network  lease.Network
	Request  lease.RequestID
	Follower ident.Follower
	// Unconfirmed is set until the leaser has seen that the IPAMLease outlasted its taking.
	Unconfirmed bool
	// Waiter is the ADD that asked for it. WasUsed is whether any ADD has given the address.
	Waiter  WaiterID
	WasUsed bool
}

// Open is a request that is open, with the ADD that it is for. A spare's has none.
type Open struct {
	Ask
	Waiter WaiterID
}

// Node is all that a leaser knows.
type Node struct {
	Name string
	lease.Identity
	Now   time.Time
	NewID func() lease.RequestID

	// Ranges, Leases and Answers are from the API server, and may be stale. InTouch is whether its watches are running.
	Ranges  map[ident.RangeName]*Range
	Leases  map[Key]*IPAMLease
	Answers []Answer
	InTouch bool

	Held    map[Key]Holding
	Traces  map[Key]Trace
	Waiters map[WaiterID]lease.Need
	// Open is what the last step left open. It is not stored, so a restart closes every request.
	Open []Open
	// Spares is how many each network should have. See [SparesFor].
	Spares map[lease.Network]int
}

// NodeStep is what a leaser does next.
type NodeStep struct {
	Open []Open
	// Take are to be written as unconfirmed. Their requests are no longer in Open.
	Take []Taking
	// GiveUp are to be removed under the network's lock, if there is still no trace of them.
	GiveUp []Holding
	// Replies are for the ADDs.
	Replies map[WaiterID]lease.Answer
	// Request is to be written only if there is nothing to take or to give up. Otherwise the next step has it.
	Request RequestSpec
}

// Taking is a lease that answers an open request.
type Taking struct {
	Lease  *IPAMLease
	Waiter WaiterID
}

// SparesFor returns how many a network should have. recent is how many pods have started on it in the last minute.
func SparesFor(recent int, isInUse bool) int {
	const fewest, most = 2, 8
	if recent == 0 && !isInUse {
		return 0
	}
	return min(max(recent, fewest), most)
}

// Next changes nothing.
func (n Node) Next() NodeStep {
	step := NodeStep{Replies: map[WaiterID]lease.Answer{}}
	leases := inKeyOrder(n.Leases)
	n.takeAnswers(&step, leases)
	n.serveWaiters(&step)
	n.keepSpares(&step)

	step.Request = RequestSpec{Identity: n.Identity, Returns: n.returns(leases, step.Open), Idle: n.idle()}
	for _, o := range step.Open {
		step.Request.Open = append(step.Request.Open, o.Ask)
	}
	for _, name := range slices.Sorted(maps.Keys(n.Ranges)) {
		if n.isOpen(name) {
			step.Request.Ranges = append(step.Request.Ranges, name)
		}
	}
	return step
}

func (n Node) isOpen(name ident.RangeName) bool { return WhyClosed(name, n.Ranges[name]) == "" }

func (n Node) isWaiting(w WaiterID) bool {
	_, found := n.Waiters[w]
	return found
}

// takeAnswers closes each request that is answered in full, or that nobody needs, and leaves the others open.
func (n Node) takeAnswers(step *NodeStep, leases []*IPAMLease) {
	answering := map[lease.RequestID][]*IPAMLease{}
	for _, l := range leases {
		if l.Spec.Node == n.Name && l.Spec.Boot == n.Boot {
			answering[l.Spec.Request] = append(answering[l.Spec.Request], l)
		}
	}
	// A recalled answer goes back, since an older request needs it. A new request then takes this one's place.
	isSpoilt := func(l *IPAMLease) bool { return l.isRecalled() || n.holds(l.Key()) }
	for _, o := range n.Open {
		answers := answering[o.ID]
		if (!o.Spare && !n.isWaiting(o.Waiter)) || !n.isOpen(o.Range) || slices.ContainsFunc(answers, isSpoilt) {
			continue
		}
		whole := oneFromEachSet(n.Ranges[o.Range], answers)
		if whole == nil {
			step.Open = append(step.Open, o)
		}
		for _, l := range whole {
			step.Take = append(step.Take, Taking{l, o.Waiter})
		}
	}
}

func (n Node) holds(key Key) bool {
	_, found := n.Held[key]
	return found
}

// oneFromEachSet returns nil if a range set has none. Two allocators may both have answered, and the rest go back.
func oneFromEachSet(r *Range, answers []*IPAMLease) []*IPAMLease {
	whole := make([]*IPAMLease, len(r.Sets))
	for _, l := range answers {
		if i := r.SetOf(l.Spec.Address); i >= 0 && whole[i] == nil {
			whole[i] = l
		}
	}
	if slices.Contains(whole, nil) {
		return nil
	}
	return whole
}

// serveWaiters opens a request for each ADD that has none, and tells the ADDs what has come of theirs.
func (n Node) serveWaiters(step *NodeStep) {
	// An ADD is in here once leases have been taken for it. The value is whether they are all confirmed.
	served := map[WaiterID]bool{}
	for _, h := range n.Held {
		isConfirmed, isKnown := served[h.Waiter]
		served[h.Waiter] = (isConfirmed || !isKnown) && !h.Unconfirmed
	}
	for _, t := range step.Take {
		served[t.Waiter] = false
	}
	for _, w := range slices.Sorted(maps.Keys(n.Waiters)) {
		need := n.Waiters[w]
		isConfirmed, isServed := served[w]
		isFor := func(o Open) bool { return o.Waiter == w }
		switch at := slices.IndexFunc(step.Open, isFor); {
		case isConfirmed:
			step.Replies[w] = lease.Answer{Outcome: lease.Granted}
		case isServed || !n.InTouch:
		case !n.isOpen(need.Range):
			step.Replies[w] = lease.Answer{Outcome: lease.Invalid, Message: WhyClosed(need.Range, n.Ranges[need.Range])}
		case at < 0:
			since := n.Now
			if earlier := slices.IndexFunc(n.Open, isFor); earlier >= 0 { // it keeps its place in the queue
				since = n.Open[earlier].Since
			}
			step.Open = append(step.Open, Open{Ask{ID: n.NewID(), Need: need, Since: since}, w})
		default:
			if i := slices.IndexFunc(n.Answers, func(a Answer) bool { return a.ID == step.Open[at].ID }); i >= 0 {
				step.Replies[w] = n.Answers[i].Answer
			}
		}
	}
}

// isFree reports whether the node may give h up.
func (n Node) isFree(h Holding) bool {
	return !n.isWaiting(h.Waiter) && MayReturn(n.Traces[h.Key], n.Leases[h.Key])
}

// MayReturn reports whether an address with this trace may go back to the cluster. l may be nil.
func MayReturn(trace Trace, l *IPAMLease) bool {
	return trace == Absent || (trace == Warm && l != nil && l.Status.Recall.EvenIfCooling)
}

// isUnwanted reports whether h should go back as soon as it is free, however few spares there are.
func (n Node) isUnwanted(h Holding) bool {
	l, r := n.Leases[h.Key], n.Ranges[h.Range]
	if l == nil || l.Spec.Request != h.Request || l.isRecalled() || r == nil || r.isDeleted() {
		return true
	}
	// A slip in the spec is no reason to give spares away.
	return r.Err == nil && (!r.GivesInTurn(h.Addr) || (h.Follower != "" && r.Sticky == 0))
}

// keepSpares gives up what the node should not keep, and asks for what it lacks. While the API server
// cannot be reached it does neither, since the spares are then all that the node has. A lease that only an interface
// keeps here counts as a spare, or a pod that put the range on a link of its own would draw all of it to this node.
func (n Node) keepSpares(step *NodeStep) {
	if !n.InTouch {
		return
	}
	type slot struct {
		network lease.Network
		set     int
	}
	spares := map[slot]int{}
	for _, h := range inKeyOrder(n.Held) {
		isFree := n.isFree(h)
		switch {
		case n.isUnwanted(h):
		case h.Follower != "" || n.isWaiting(h.Waiter) || !n.isOpen(h.Range):
			continue
		case !isFree && h.WasUsed && n.Traces[h.Key] != OnInterface:
			continue
		default:
			at := slot{h.Network, n.Ranges[h.Range].SetOf(h.Addr)}
			spares[at]++
			// With this slack, a pod that comes and goes costs no write.
			if spares[at] <= 2*n.Spares[h.Network] {
				continue
			}
		}
		if isFree {
			step.GiveUp = append(step.GiveUp, h)
		}
	}
	// An answer that came after its request was closed cannot go back either, while an interface has its address.
	for key, l := range n.Leases {
		if !n.holds(key) && n.Traces[key] == OnInterface && len(l.Spec.Adopted) == 0 && n.isOpen(key.Range) {
			spares[slot{l.Spec.Network, n.Ranges[key.Range].SetOf(key.Addr)}]++
		}
	}

	lacking := map[lease.Network]int{}
	for network, wanted := range n.Spares {
		for i := 0; n.isOpen(network.Range) && i < len(n.Ranges[network.Range].Sets); i++ {
			lacking[network] = max(lacking[network], wanted-spares[slot{network, i}])
		}
	}
	n.askForSpares(step, lacking)
}

// askForSpares leaves so many requests open. The allocator answers them only while the range has room to spare.
func (n Node) askForSpares(step *NodeStep, lacking map[lease.Network]int) {
	if len(step.Take) > 0 || len(n.Waiters) > 0 { // the count is about to change
		return
	}
	step.Open = slices.DeleteFunc(step.Open, func(o Open) bool {
		lacking[o.Network]--
		return lacking[o.Network] < 0
	})
	inOrder := func(a, b lease.Network) int {
		return cmp.Or(cmp.Compare(a.Range, b.Range), cmp.Compare(a.Name, b.Name), cmp.Compare(a.DataDir, b.DataDir))
	}
	for _, network := range slices.SortedFunc(maps.Keys(lacking), inOrder) {
		for range lacking[network] {
			ask := Ask{ID: n.NewID(), Need: lease.Need{Network: network}, Since: n.Now, Spare: true}
			step.Open = append(step.Open, Open{Ask: ask})
		}
	}
}

// returns lists the node's leases that it does not have, and can never take since their requests are closed.
func (n Node) returns(leases []*IPAMLease, open []Open) (all []Return) {
	for _, l := range leases {
		isOpen := slices.ContainsFunc(open, func(o Open) bool { return o.ID == l.Spec.Request })
		if l.Spec.Node != n.Name || n.holds(l.Key()) || isOpen {
			continue
		}
		// Another machine that had this node's name may still be running.
		isOfEarlierBoot := l.Spec.Boot != n.Boot && l.Spec.Machine == n.Machine && n.Machine != ""
		if isOfEarlierBoot || (n.NeedsTrace(l) && MayReturn(n.Traces[l.Key()], l)) {
			all = append(all, Return{Address(l.Key()), l.UID})
		}
	}
	return all
}

// NeedsTrace reports whether a sandbox on this node could have the address of a lease that the node does not hold.
// The leaser's own directory may have been lost, or another IPAM may have given the address.
func (n Node) NeedsTrace(l *IPAMLease) bool { return l.Spec.Boot == n.Boot || len(l.Spec.Adopted) > 0 }

func (n Node) idle() (all []Idle) {
	for _, h := range inKeyOrder(n.Held) {
		switch trace := n.Traces[h.Key]; {
		case n.isWaiting(h.Waiter):
		case trace == Warm:
			all = append(all, Idle{Address(h.Key), Cooling})
		case trace == Absent && h.Follower != "":
			all = append(all, Idle{Address(h.Key), SetAside})
		case trace == Absent:
			all = append(all, Idle{Address(h.Key), Spare})
		}
	}
	return all
}

func compareKeys(a, b Key) int { return cmp.Or(cmp.Compare(a.Range, b.Range), a.Addr.Compare(b.Addr)) }

func inKeyOrder[V Holding | *IPAMLease](all map[Key]V) []V {
	values := make([]V, 0, len(all))
	for _, key := range slices.SortedFunc(maps.Keys(all), compareKeys) {
		values = append(values, all[key])
	}
	return values
}

// IsConfirmedBy reports whether l, as the API server has it after h was written, is h's lease. l may be nil.
// From then on any allocator finds either the lease, or after a restore of etcd the agent's word for it.
func (h Holding) IsConfirmedBy(l *IPAMLease, node string) bool {
	return l != nil && l.requestKey() == requestKey{node, h.Request}
}
