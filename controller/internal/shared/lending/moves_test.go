package lending

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file is all that can happen in the model when nothing goes wrong. Every decision is made by Node.Next,
// View.Serve or View.Tidy. Each write is a move of its own, so anything can come between two.

// move changes a copy of the world.
type move struct {
	actor, what string
	do          func(*world)
}

func (w *world) after(m move) *world {
	next := w.clone()
	m.do(next)
	if next.api != w.api {
		for i := range next.allocators {
			next.catchUp(i)
		}
	}
	return next
}

func (w *world) moves() (all []move) {
	for i, m := range w.machines {
		if m.isOn {
			all = slices.Concat(all, w.podMoves(i), w.leaserMoves(i))
		}
	}
	for i := range w.allocators {
		all = append(all, w.allocatorMoves(i)...)
	}
	return slices.Concat(all, w.whereaboutsMoves(), w.recoveries(), w.faultMoves())
}

// trace is what the node shows. A lease's mark stands in for a file that was lost.
func (m *machine) trace(key Key) Trace {
	shows := func(p pod) bool { return slices.Contains(p.addrs, key.Addr) && (p.hasFile || m.held[key].WasUsed) }
	switch {
	case slices.ContainsFunc(m.pods, shows):
		return Present
	case slices.Contains(m.warm, key):
		return Warm
	}
	return Absent
}

func (m *machine) isWaiting(name WaiterID) bool {
	return slices.ContainsFunc(m.pods, func(p pod) bool { return p.name == name && p.addrs == nil })
}

// choose is the plugin's ADD. It returns nil unless the node has a lease from every range set.
func (w *world) choose(m *machine, p pod) (addrs []netip.Addr) {
	for i := range w.r.Sets {
		requested := slices.IndexFunc(p.need.Addresses, func(addr netip.Addr) bool { return w.r.SetOf(addr) == i })
		held := inKeyOrder(m.held)
		at := slices.IndexFunc(held, func(h Holding) bool {
			fits, isOwn := h.Follower == p.need.Follower, p.need.Follower != ""
			if requested >= 0 {
				fits, isOwn = fits && h.Addr == p.need.Addresses[requested], true
			}
			trace := m.trace(h.Key)
			return fits && w.r.SetOf(h.Addr) == i && !h.Unconfirmed && (h.Waiter == p.name || !m.isWaiting(h.Waiter)) &&
				(trace == Absent || (trace == Warm && isOwn))
		})
		if at < 0 {
			return nil
		}
		addrs = append(addrs, held[at].Addr)
	}
	return addrs
}

func (w *world) tryPod(i, at int) {
	m := w.editMachine(i)
	m.pods[at].addrs, m.pods[at].hasFile = w.choose(m, m.pods[at]), true
	for _, addr := range m.pods[at].addrs {
		key := Key{rangeName, addr}
		h := m.held[key]
		h.WasUsed, h.Waiter = true, ""
		m.held[key] = h
		// The ADD's mark tells the leaser that what it saw is out of date.
		m.giveUps = slices.DeleteFunc(slices.Clone(m.giveUps), func(h Holding) bool { return h.Key == key })
		m.warm = slices.DeleteFunc(m.warm, func(other Key) bool { return other == key })
	}
}

func (w *world) podMoves(i int) (all []move) {
	m := w.machines[i]
	if w.started < len(w.pods) && w.pods[w.started].on == m.name {
		all = append(all, move{m.name, "starts a pod", func(w *world) {
			m := w.editMachine(i)
			m.pods = append(m.pods, pod{name: WaiterID("pod" + strconv.Itoa(w.started)), need: w.pods[w.started].need()})
			w.started++
			w.tryPod(i, len(m.pods)-1)
		}})
	}
	for at, p := range m.pods {
		if p.addrs == nil && w.choose(m, p) != nil {
			all = append(all, move{m.name, "gives a pod its addresses", func(w *world) { w.tryPod(i, at) }})
		}
		if w.ended < w.mayEnd {
			all = append(all, move{m.name, "ends a pod, or its ADD gives up", func(w *world) { w.endPod(i, at) }})
		}
	}
	if len(m.warm) > 0 {
		all = append(all, move{m.name, "cools", func(w *world) { w.editMachine(i).warm = nil }})
	}
	return all
}

func (w *world) endPod(i, at int) {
	m := w.editMachine(i)
	for _, addr := range m.pods[at].addrs {
		if w.r.Cooldown > 0 {
			m.warm = append(m.warm, Key{rangeName, addr})
		}
	}
	m.pods = slices.Delete(m.pods, at, at+1)
	w.ended++
}

func (w *world) leaserMoves(i int) []move {
	m := w.machines[i]
	var all []move
	if len(m.giveUps) > 0 {
		all = append(all, move{m.name, "gives a lease up", func(w *world) {
			m := w.editMachine(i)
			delete(m.held, m.giveUps[0].Key)
			m.giveUps = m.giveUps[1:]
		}})
	} else if m.ids < w.mostRequests {
		all = append(all, move{m.name, "takes a step", func(w *world) { w.think(i, len(w.r.Sets)*len(m.open)) }})
	}
	if m.isCutOff {
		return all
	}
	if m.wanted != nil {
		all = append(all, move{m.name, "writes its request", func(w *world) { w.publish(i) }})
	}
	for _, h := range inKeyOrder(m.held) {
		if h.Unconfirmed {
			return append(all, move{m.name, "confirms a lease", func(w *world) { w.confirm(i, h) }})
		}
	}
	return all
}

// think takes at most so many leases, since the leaser can crash between two.
func (w *world) think(i, mostTaken int) {
	m := w.editMachine(i)
	seen := w.api
	if m.stale != nil {
		seen = m.stale
	}
	n := Node{
		Name: m.name, Identity: m.Identity, Now: epoch, Ranges: w.ranges(), InTouch: true, Held: m.held, Open: m.open,
		Leases: map[Key]*IPAMLease{}, Traces: map[Key]Trace{}, Waiters: map[WaiterID]lease.Need{}, Spares: map[lease.Network]int{},
		NewID: func() lease.RequestID { m.ids++; return lease.RequestID(m.Boot + "-" + strconv.Itoa(m.ids)) },
	}
	for _, l := range seen.leases {
		if l.Spec.Node == m.name {
			n.Leases[l.Key()], n.Traces[l.Key()] = l, m.trace(l.Key())
		}
	}
	for key := range m.held {
		n.Traces[key] = m.trace(key)
	}
	for _, p := range m.pods {
		if p.addrs == nil {
			n.Waiters[p.name] = p.need
		}
		n.Spares[network] = w.spares
	}
	if request := seen.requests[m.name]; request != nil {
		n.Answers = request.Status.Answers
	}
	step := n.Next()
	m.open, m.giveUps = step.Open, step.GiveUp
	for _, t := range step.Take[:min(len(step.Take), mostTaken)] {
		spec := t.Lease.Spec
		m.held[t.Lease.Key()] = Holding{t.Lease.Key(), spec.Network, spec.Request, spec.Follower, true, t.Waiter, false}
	}
	if len(step.Take)+len(step.GiveUp) == 0 {
		m.wanted = &step.Request
		if old := seen.requests[m.name]; old != nil && specText(old.Spec) == specText(step.Request) {
			m.wanted = nil
		}
	}
	// An ADD that is refused, or that cannot use its answer, ends. kubelet sends another.
	for at, p := range m.pods {
		if reply := step.Replies[p.name]; isFinal(reply) && w.choose(m, p) == nil {
			m.pods[at].name += "'"
		}
	}
}

func (w *world) publish(i int) {
	m, api := w.editMachine(i), w.editAPI()
	request := &IPAMRequest{Spec: *m.wanted}
	request.Name, request.Created = m.name, epoch
	if old := api.requests[m.name]; old != nil {
		request.Status = old.Status
	}
	api.requests[m.name], m.wanted = request, nil
}

func (w *world) confirm(i int, h Holding) {
	m := w.editMachine(i)
	var live *IPAMLease
	for _, l := range w.api.leases {
		if l.Key() == h.Key && (live == nil || l.Spec.Node == m.name) {
			live = l
		}
	}
	delete(m.held, h.Key)
	if h.IsConfirmedBy(live, m.name) {
		h.Unconfirmed = false
		m.held[h.Key] = h
	}
}

// catchUp is what an allocator's watches bring.
func (w *world) catchUp(i int) {
	a := w.editAllocator(i)
	if a.lag&leasesLag == 0 {
		for key, old := range a.leases {
			if now := w.api.leases[old.Name]; now == nil || now.UID != old.UID {
				a.LoseLease(key)
			}
		}
		for _, name := range slices.Sorted(maps.Keys(w.api.leases)) {
			a.PutLease(w.api.leases[name])
		}
	}
	if a.lag&othersLag != 0 {
		return
	}
	a.Requests, a.Nodes, a.Pools = w.api.requests, w.api.nodes, nil
	if w.api.pool != nil {
		a.Pools = map[string]*Pool{w.api.pool.Key(): w.api.pool}
	}
	for key := range a.sticky {
		a.RemoveSticky(key)
	}
	for _, s := range w.api.sticky {
		a.PutSticky(s)
	}
}

// plan leaves out the steps that only show people something.
func (a *allocator) plan() []Step {
	if !a.planned {
		tidying, _ := a.Tidy(epoch)
		a.steps = slices.DeleteFunc(append(a.Serve(epoch), tidying...), func(step Step) bool {
			switch step.(type) {
			case SetState, SetStatus, SetFinalizers:
				return true
			}
			return false
		})
		slices.SortStableFunc(a.steps, func(x, y Step) int { return strings.Compare(x.Subject(), y.Subject()) })
		a.planned = true
	}
	return a.steps
}

func (w *world) allocatorMoves(i int) (all []move) {
	a, name := w.allocators[i], "allocator "+strconv.Itoa(i)
	for _, step := range a.plan() {
		if grant, isGrant := step.(Grant); !isGrant || w.made[string(grant.Lease.Spec.Request)+"@"+grant.Lease.Name] < w.mostRequests {
			all = append(all, move{name, fmt.Sprintf("%T %s", step, step.Subject()), func(w *world) { w.take(i, step, true) }})
		}
	}
	for _, node := range slices.Sorted(maps.Keys(a.Nodes)) {
		all = append(all, move{name, "polls " + node, func(w *world) { w.poll(i, node) }})
	}
	return all
}

// poll reaches the newest machine of that name.
func (w *world) poll(i int, node string) {
	a := w.editAllocator(i)
	for _, m := range slices.Backward(w.machines) {
		if m.name != node || !m.isOn || m.isCutOff {
			continue
		}
		report := lease.Report{Identity: m.Identity}
		for _, h := range inKeyOrder(m.held) {
			report.Held = append(report.Held, lease.Claim{Network: h.Network, Address: h.Addr, Request: h.Request, Follows: h.Follower != ""})
		}
		a.Hear(node, report, epoch)
		return
	}
	a.HearNoNews(node, false, epoch)
}

// take makes a step's write as the API server would. With no reply, the allocator does not learn how that went.
func (w *world) take(i int, step Step, hasReply bool) {
	api, a := w.editAPI(), w.editAllocator(i)
	isThere := func(l *IPAMLease) bool { return api.leases[l.Name] != nil && api.leases[l.Name].UID == l.UID }
	isFenced := func(l *IPAMLease, fence Fence) bool {
		return fence != NodeDeleted || HasOutlivedNode(l, api.nodes[l.Spec.Node])
	}
	switch s := step.(type) {
	case Grant:
		if !w.hold(s.Placeholders...) || api.leases[s.Lease.Name] != nil {
			return
		}
		made := *s.Lease
		made.UID = w.newUID(s.Lease)
		api.leases[made.Name] = &made
		if hasReply {
			a.PutLease(&made)
		}
	case Delete:
		if !isFenced(s.Lease, s.Fence) {
			return
		}
		if isThere(s.Lease) {
			delete(api.leases, s.Lease.Name)
		}
		if hasReply {
			a.RemoveLease(s.Lease.Key())
			a.Void(s.Lease)
		}
	case Void:
		if isFenced(s.Claim, s.Fence) {
			a.Void(s.Claim)
		}
	case Unfence:
		if isThere(s.Lease) {
			changed := *api.leases[s.Lease.Name]
			changed.Spec.Fenced = false
			api.leases[changed.Name] = &changed
		}
	case SetRecall:
		if isThere(s.Lease) {
			changed := *api.leases[s.Lease.Name]
			changed.Status.Recall = s.Recall
			api.leases[changed.Name] = &changed
		}
	case SetAnswers:
		if old := api.requests[s.Request.Name]; old != nil {
			api.requests[old.Name] = &IPAMRequest{old.Meta, old.Spec, RequestStatus{s.Answers}}
		}
	case Remember:
		api.sticky[s.Sticky.Name] = s.Sticky
	case Forget:
		delete(api.sticky, s.Sticky.Name)
	case MakePool:
		if api.pool == nil {
			api.pool = NewPool(s.Pool)
		}
	case Hold:
		w.hold(s.Placeholder)
	case Unhold:
		w.unhold(s.Placeholder)
	default:
		panic(fmt.Sprintf("the model lacks the step %T", step))
	}
}

// setEntry removes it if it is the zero value.
func (e *etcd) setEntry(addr netip.Addr, entry Allocation) {
	object := *e.pool.Object
	object.Spec.Allocations = maps.Clone(object.Spec.Allocations)
	offset, _ := e.pool.OffsetOf(addr)
	object.Spec.Allocations[offset] = entry
	if entry == (Allocation{}) {
		delete(object.Spec.Allocations, offset)
	}
	e.pool = NewPool(&object)
}

func (w *world) hold(placeholders ...Placeholder) bool {
	for _, p := range placeholders {
		if w.api.pool == nil || w.api.pool.Entries[p.Addr] != (Allocation{}) {
			return false
		}
		w.api.setEntry(p.Addr, p.Allocation)
	}
	return true
}

func (w *world) unhold(p Placeholder) {
	_, node, id := p.Owner()
	request := w.api.requests[node]
	isOpen := request != nil && slices.ContainsFunc(request.Spec.Open, func(a Ask) bool { return a.ID == id })
	if !isOpen && w.api.leases[Key{rangeName, p.Addr}.ObjectName()] == nil && w.api.pool != nil && w.api.pool.Entries[p.Addr] == p.Allocation {
		w.api.setEntry(p.Addr, Allocation{})
	}
}

// whereaboutsMoves are atomic, since it writes a pool only if that is as it was read.
func (w *world) whereaboutsMoves() (all []move) {
	if w.started < len(w.pods) && w.pods[w.started].on == "whereabouts" {
		all = append(all, move{"whereabouts", "starts a pod", (*world).startUnderWhereabouts})
	}
	if len(w.ofWhereabouts) > 0 && w.ended < w.mayEnd {
		all = append(all, move{"whereabouts", "ends a pod", func(w *world) {
			w.editAPI().setEntry(w.ofWhereabouts[0], Allocation{})
			w.ofWhereabouts = w.ofWhereabouts[1:]
			w.ended++
		}})
	}
	return all
}

func (w *world) startUnderWhereabouts() {
	set := w.r.Sets[0]
	if w.api.pool == nil {
		pool := new(IPPool)
		pool.Namespace, pool.Name = "kube-system", whereabouts.PoolName("", set.Ranges[0].Subnet.String())
		pool.Spec.Range, pool.Spec.Allocations = set.Ranges[0].Subnet.String(), map[string]Allocation{}
		w.editAPI().pool = NewPool(pool)
	}
	w.started++
	for addr := set.Ranges[0].First; set.InRange(addr); addr = addr.Next() {
		if w.api.pool.Entries[addr] == (Allocation{}) {
			w.editAPI().setEntry(addr, Allocation{ID: "sandbox", Pod: "default/theirs"})
			w.ofWhereabouts = append(slices.Clone(w.ofWhereabouts), addr)
			return
		}
	}
}

func (w *world) newAllocator() *allocator {
	a := &allocator{View: NewView()}
	a.Ranges, a.ListedAt, a.NodesAt = w.ranges(), epoch, epoch
	return a
}

// relist is what follows a broken watch: all that the allocator has heard so far is from before it.
func (w *world) relist(i int) {
	a := w.editAllocator(i)
	a.lag = 0
	for _, h := range a.heard {
		h.askedAt = epoch.Add(-time.Second)
	}
	w.catchUp(i)
}

func (w *world) register(m *machine) {
	w.editAPI().nodes[m.name] = NodeFacts{UID: types.UID(m.Boot), Boot: m.Boot, IsReady: true, HasAgent: true}
}
