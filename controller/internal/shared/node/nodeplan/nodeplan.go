// Package nodeplan decides what one node does about shared ranges: which leases it asks for, takes, gives up and returns.
// It reads and writes nothing. Package leaser gathers a [Node], calls [Node.Next], and carries the [Step] out.
package nodeplan

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// Trace is what a node shows of an address.
type Trace uint8

const (
	// Unknown is for an address that could not be looked for. It keeps the lease, as Reserved does.
	Unknown Trace = iota
	// Reserved means that a file or a record has the address, and OnInterface that only an interface does.
	Reserved
	OnInterface
	// Cooling means that nothing has it, and that it is cooling.
	Cooling
	// Cooled means that nothing has it, and that it has cooled.
	Cooled
)

// IsFree reports whether nothing on the node has the address.
func (t Trace) IsFree() bool { return t == Cooling || t == Cooled }

// Readiness is whether ADD may give a held lease's address.
type Readiness uint8

const (
	// Unconfirmed lasts until the leaser has seen that the IPAMLease outlasted its taking, and has asked the link.
	Unconfirmed Readiness = iota
	// Usable is the only state in which ADD gives it.
	Usable
	// Occupied is for as long as something on the link answers for it.
	Occupied
	// Vacated follows that, once the link has been silent for a cooldown.
	Vacated
	// Rebuilt stands for a reservation whose lease's file was lost. The node vouches for the address, and never gives it again.
	Rebuilt
)

// WaiterID names an ADD that asks. They sort by age.
type WaiterID string

// Held is a lease that the node has taken.
type Held struct {
	v1alpha1.Key
	Network   lease.Network
	Request   lease.RequestID
	Readiness Readiness
	// Owner is the pod's name or the virtual machine that it is kept for, and VMI that machine's present run.
	Owner lease.Owner
	VMI   types.UID
	// Waiter is the ADD that asked for it, and Pod the last that was given the address. WasUsed is whether any was, and UsedAt at what uptime.
	Waiter  WaiterID
	Pod     lease.Pod
	WasUsed bool
	UsedAt  time.Duration
	// Mask is the length of the one that the pod got, or 0 if that is unknown.
	Mask int
	// Occupant is the MAC address of something else that has answered for the address.
	Occupant string
	// EchoUntil is for how long the link is not asked about it. NeedsProbe is whether that is overdue.
	EchoUntil  time.Time
	NeedsProbe bool
}

// Open is a request that is open, with the ADD that it is for. A spare's has none.
type Open struct {
	v1alpha1.Ask
	Waiter WaiterID
}

// Node is all that a leaser knows.
type Node struct {
	Name string
	lease.Identity
	Now   time.Time
	NewID func() lease.RequestID
	// IsStopping is set for the leaser's last step, after it has been told to end.
	IsStopping bool

	// These are from the API server, and may be stale. InTouch is whether the watches are running.
	InTouch bool
	Facts   foreign.NodeFacts
	Ranges  map[ident.RangeName]*ranges.Range
	Leases  map[v1alpha1.Key]*v1alpha1.IPAMLease
	// RollCalls are the names of those that are for this node, in order.
	RollCalls []string
	// Written is the node's IPAMRequest. An earlier boot, or another machine with this name, may have written it.
	Written v1alpha1.IPAMRequest

	// These are from the node itself. EarlierNames are those that it has had during this boot.
	EarlierNames []string
	Held         map[v1alpha1.Key]Held
	Traces       map[v1alpha1.Key]Trace
	Waiters      map[WaiterID]lease.Need
	// CooledAt has a time for each address that is Cooling. Released has those that pods have had within the hour.
	CooledAt map[v1alpha1.Key]time.Time
	Released map[v1alpha1.Key]time.Time
	Wirings  map[lease.Network]lease.Wiring
	// Unprobed says why a network's link cannot be asked.
	Unprobed map[lease.Network]string
	// Spares is how many each network should have. See [SparesFor].
	Spares map[lease.Network]int

	// WasOpen is what the last step left open. It is not stored, so a restart closes every request.
	WasOpen []Open
}

// Step is what a leaser does next.
type Step struct {
	// Open are the requests that stay open.
	Open []Open
	// Take are to be written as unconfirmed. Their requests are no longer in Open.
	Take []Taking
	// GiveUp are to be removed under the network's lock, if there is still no trace of them.
	GiveUp []Held
	// Replies are for the ADDs.
	Replies map[WaiterID]lease.Answer
	// Request is to be written only if there is nothing to take. It would otherwise return what is about to be taken.
	Request v1alpha1.RequestSpec
}

// Taking is a lease that answers an open request.
type Taking struct {
	Lease  *v1alpha1.IPAMLease
	Holder v1alpha1.Holder
	Waiter WaiterID
}

// Held returns the lease as the node holds it once it has been taken.
func (t Taking) Held() Held {
	return Held{
		Key: t.Lease.Key(), Network: t.Lease.NetworkOf(t.Holder), Request: t.Holder.Request,
		Owner: t.Lease.Spec.Owner, VMI: t.Lease.Spec.VMI, Waiter: t.Waiter, EchoUntil: t.Lease.Spec.EchoUntil.Time,
	}
}

// planner is one call of Next.
type planner struct {
	Node
	Step
	// held and leases are in the order of their keys.
	held   []Held
	leases []*v1alpha1.IPAMLease
	// shares has what the node draws on of each open range, and refusals why it draws on nothing of one.
	shares   map[ident.RangeName]ranges.Share
	refusals map[ident.RangeName]string
}

// Next returns what the leaser should do now. It only reads n, so the model can call it.
func (n Node) Next() Step {
	p := &planner{
		Node: n, Step: Step{Replies: map[WaiterID]lease.Answer{}}, held: InKeyOrder(n.Held), leases: InKeyOrder(n.Leases),
		shares: map[ident.RangeName]ranges.Share{}, refusals: map[ident.RangeName]string{},
	}
	for name, r := range n.Ranges {
		if r.IsOpen() {
			p.shares[name], p.refusals[name] = r.ShareOf(n.Name, n.Facts)
		}
	}
	// Leases are taken first, so that an ADD whose lease has come opens no second request.
	p.takeLeases()
	p.serveWaiters()
	p.giveUp()
	// Spares are asked for only while no ADD waits, so every request that is then open is a spare's.
	p.askForSpares()
	// The IPAMRequest comes last, since it lists what the other steps have left open.
	p.buildRequest()
	return p.Step
}

func (p *planner) holds(key v1alpha1.Key) bool {
	_, found := p.Held[key]
	return found
}

func (p *planner) isWaiting(w WaiterID) bool {
	_, found := p.Waiters[w]
	return found
}

// InKeyOrder returns the values, so that the same facts always give the same step.
func InKeyOrder[V Held | *v1alpha1.IPAMLease](all map[v1alpha1.Key]V) []V {
	values := make([]V, 0, len(all))
	for _, key := range slices.SortedFunc(maps.Keys(all), v1alpha1.Key.Compare) {
		values = append(values, all[key])
	}
	return values
}

// IsConfirmedBy reports whether ADD may be given h. live are the leases of h's address, in every range,
// as the API server has them after h was written.
//
// One must be h's own. From then on any monitor finds either that lease or, after a restore of etcd, the node's list.
// No other may be on its link. Of two leases that two monitors have made, the later one's node sees both, and drops its own.
func (n Node) IsConfirmedBy(h Held, live []*v1alpha1.IPAMLease) bool {
	isOwn := func(l *v1alpha1.IPAMLease) bool {
		_, isHolder := l.HolderFor(n.Name, h.Request)
		return l.Key() == h.Key && isHolder
	}
	isRival := func(l *v1alpha1.IPAMLease) bool {
		return l.Addr() == h.Addr() && l.Spec.Range != h.Range && ranges.OnOneLink(n.Ranges[h.Range], n.Ranges[l.Spec.Range])
	}
	return slices.ContainsFunc(live, isOwn) && !slices.ContainsFunc(live, isRival)
}
