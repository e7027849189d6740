package clusterplan

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// Report is what Tidy has counted of a range.
type Report struct {
	Status v1alpha1.RangeStatus
	// ByNamespace counts the leases that each namespace's pods have.
	ByNamespace map[string]int
}

// Tidy returns the steps that no pod is waiting for just now, and a report on each range. It reads every
// lease once. Unlike Serve, it changes the view: it drops what is settled, and marks the nodes
// that have missed a roll call, whose requests Serve then skips.
func (v *View) Tidy(now time.Time) ([]Step, map[ident.RangeName]Report) {
	p := v.newPlan(now)
	if !v.IsServing() {
		p.showWait()
		return p.steps, nil
	}
	v.noteLateNodes(now)
	v.forgetSettled()
	maps.DeleteFunc(v.echoes, func(_ netip.Addr, until time.Time) bool { return !until.After(now) })

	tallies := p.countAddresses()
	for _, l := range p.leases {
		p.tidyLease(l, tallies[l.Spec.Range])
	}
	p.remakeLeases(tallies)
	for _, s := range p.sticky {
		p.tidySticky(s)
	}
	p.tidyFences()
	p.tidyRequests()
	p.tidyCalls()
	placeholders := p.tidyPlaceholders()
	reports := map[ident.RangeName]Report{}
	for name, t := range tallies {
		p.shrinkSpares(t)
		p.tidyFinalizers(t.Range, t.leases+placeholders[name] > 0)
		reports[name] = Report{p.tidyStatus(t), t.byNamespace}
	}
	p.grantSpares(tallies)

	v.forgetEndedBoots(p)
	v.forgetGuests()
	return p.steps, reports
}

// tidyLease notes l in t, which is nil if its range has gone. Its steps have one subject, so the most urgent come first.
func (p *plan) tidyLease(l *v1alpha1.IPAMLease, t *tally) {
	for _, h := range l.Holders() {
		p.noteHolder(l.Key(), h)
		p.leasedBoots[v1alpha1.BootOf(h)], p.leasedNodes[h.Node] = true, true
	}
	if l.Spec.Fenced {
		p.add(MoveFence{l})
	}
	state, listed := p.stateOf(l), p.listingOf(l.Key(), l.Spec.Holder)
	t.noteLease(p, l, state)
	if p.isLeaving(l) {
		p.add(p.release(l, false)...)
		if state == v1alpha1.Cooling {
			p.show(l, state)
		}
		return
	}
	if p.isOfAnotherLink(l) {
		p.add(p.dropStranger(l))
		return
	}
	if isDuplicate(l) {
		p.add(EndDuplicate{l, p.adoptedOnLink(l)})
	}
	rival := p.rivalOf(l, listed)
	if p.mustGoBack(l, state, rival) {
		p.add(p.recall(l, l.Spec.Owner.Kind == lease.VM)...)
	}
	if p.needsOwner(l, listed) {
		p.add(Identify{request: requestOf(l.Spec.Holder), lease: l, pod: listed.Pod})
	}
	p.rememberOwner(l, state, listed)
	if rival.name != "" && state == v1alpha1.Used {
		state = t.noteRival(l, rival)
	}
	p.show(l, state)
	// This comes last, since an adopted lease's is tried in vain for as long as its pod runs, and would keep the others from their turn.
	p.add(p.release(l, false)...)
	if t != nil {
		p.guard(t.Range, l)
	}
}

// mustGoBack reports whether a node should not keep a lease that no pod has, and may not know that.
func (p *plan) mustGoBack(l *v1alpha1.IPAMLease, state v1alpha1.State, rival rival) bool {
	r, node := p.ranges[l.Spec.Range], p.nodes[l.Spec.Node]
	isIdle := state != v1alpha1.Used && state != v1alpha1.Stranded
	if isIdle && r != nil && (rival.name != "" || p.isNextHop(r, l.Addr())) {
		return true
	}
	// A leaser of release 1.1 does not watch its Node, and knows no selectors and no virtual machines.
	isLimited := r != nil && (r.HasZones() || r.SelectsNamespaces)
	return p.hasEarlierLeaser(l.Spec.Node) && (l.Spec.Owner.Kind == lease.VM || (isIdle && (node.IsLeaving || isLimited)))
}

// rival is what else has a lease's address. otherRange is set if that is a lease of another range.
type rival struct {
	name       string
	otherRange ident.RangeName
}

// rivalOf returns the zero rival if nothing else has l's address. listed is what l's node says of it, and may be nil.
func (p *plan) rivalOf(l *v1alpha1.IPAMLease, listed *v1alpha1.ListedLease) rival {
	r, place := p.ranges[l.Spec.Range], p.at(l.Addr())
	for _, other := range place.listings {
		// A node's own second word for an address is a lease that it has rebuilt, or holds under its earlier name.
		isSameBoot := other.list.boot.ID == l.Spec.Boot && other.network.Name == l.Spec.Network && (other.list.boot.Node == l.Spec.Node || other.Request == l.Spec.Request)
		isSameGuest := other.VMI != "" && other.VMI == l.Spec.VMI
		if p.isOnLink(r, other.network.Range) && !isSameBoot && !isSameGuest && p.isUnleased(other) {
			return rival{name: "node " + other.list.boot.Node}
		}
	}
	for _, key := range place.others {
		for _, m := range p.missing[key] {
			if m.isChecked && p.isOnLink(r, key.Range) {
				return rival{name: "the pod " + m.Spec.Adopted[0].FullName()}
			}
		}
	}
	for _, other := range place.leases {
		if other != l && p.isOnLink(r, other.Spec.Range) && !p.isLeaving(other) {
			return rival{"node " + other.Spec.Node, other.Spec.Range}
		}
	}
	switch {
	case listed != nil && listed.Occupant != "" && listed.State == v1alpha1.Used:
		return rival{name: listed.Occupant + " on the link"}
	case isDuplicate(l):
		return rival{name: "the pod " + l.Spec.Adopted[1].FullName()}
	case r == nil:
		return rival{}
	}
	if pod := p.beside(r).Holder(l.Addr()); pod != "" && len(l.Spec.Adopted) == 0 {
		return rival{name: fmt.Sprintf("whereabouts' pod %.300q", pod)}
	}
	return rival{name: p.fixedHolder(r, l.Addr())}
}

// show keeps a lease's status and labels up to date, and what it says of its holder's machine and Node.
func (p *plan) show(l *v1alpha1.IPAMLease, state v1alpha1.State) {
	status, h := l.Status, p.amendedHolder(l.Spec.Holder)
	status.State, status.UsedBy = state, p.usedBy(l)
	adopted := p.withSandboxes(l)
	hasLabels := l.Labels[v1alpha1.NoBackupLabel] != "" && l.Labels[v1alpha1.AddressLabel] != ""
	if status == l.Status && h == l.Spec.Holder && slices.Equal(adopted, l.Spec.Adopted) && hasLabels {
		return
	}
	shown := l.DeepCopy()
	shown.Status, shown.Spec.Holder, shown.Spec.Adopted = status, h, adopted
	shown.SetOurLabels()
	p.add(Show{Update{shown}})
}

// amendedHolder goes by what is known of a boot while that runs. Afterwards only the lease can tell whether a later boot or a deletion ends it.
func (p *plan) amendedHolder(h v1alpha1.Holder) v1alpha1.Holder {
	if p.isCurrent(v1alpha1.BootOf(h)) {
		h.Machine = p.requests[h.Node].Spec.Machine
	}
	if node := p.nodes[h.Node]; node.Runs(h.Boot) && !node.IsDeleted {
		h.NodeUID, h.GoesWithNode = node.UID, node.GoesWithMachine
	}
	return h
}

// withSandboxes fills in whereabouts' container IDs, which release 1.1 did not note.
func (p *plan) withSandboxes(l *v1alpha1.IPAMLease) []v1alpha1.AdoptedPod {
	adopted, r := slices.Clone(l.Spec.Adopted), p.ranges[l.Spec.Range]
	for i, pod := range adopted {
		if pod.Interface != "" || pod.Sandbox != "" || r == nil {
			continue
		}
		for _, e := range p.beside(r).Entries(l.Addr()) {
			if e.Pod == pod.FullName() {
				adopted[i].Sandbox = e.ID
			}
		}
	}
	return adopted
}

// podOf returns the pod that has a lease's address, or the zero Pod.
func (p *plan) podOf(l *v1alpha1.IPAMLease) lease.Pod {
	if ask := p.open[requestOf(l.Spec.Holder)]; ask != nil {
		return ask.For
	}
	if len(l.Spec.Adopted) > 0 {
		return l.Spec.Adopted[0].Pod
	}
	if listed := p.listingOf(l.Key(), l.Spec.Holder); listed != nil {
		return listed.Pod
	}
	return lease.Pod{}
}

func (p *plan) occupantOf(l *v1alpha1.IPAMLease) string {
	if listed := p.listingOf(l.Key(), l.Spec.Holder); listed != nil && listed.State == v1alpha1.Occupied {
		return listed.Occupant
	}
	return ""
}

// usedBy names what has a lease's address. If its node's list has gone, what the lease last said stays.
func (p *plan) usedBy(l *v1alpha1.IPAMLease) string {
	if owner := l.Spec.Owner; owner.Kind == lease.VM {
		text := "VM " + owner.FullName()
		if len(l.Spec.Targets) > 0 {
			var nodes []string
			for _, h := range l.Holders() {
				nodes = append(nodes, h.Node)
			}
			text += " on " + strings.Join(nodes, " and ")
		}
		return text
	}
	text := cmp.Or(p.occupantOf(l), p.podOf(l).FullName())
	if text == "" && p.listingOf(l.Key(), l.Spec.Holder) == nil && !p.isLeaving(l) {
		return l.Status.UsedBy
	}
	return text
}

// remakeLeases makes a lease again for each address that a node lists, a Pod shows or the monitor remembers, and the API server lacks.
// A node's own list comes first, since it is the latest word.
func (p *plan) remakeLeases(tallies map[ident.RangeName]*tally) {
	for _, place := range p.places {
		for _, listed := range place.listings {
			key := listed.key()
			if l := p.leases[key]; l != nil && l.Spec.Request == listed.Request && l.Spec.Node == listed.list.boot.Node {
				continue
			}
			h := p.holderOf(listed)
			if p.noteHolder(key, h); !p.isUnleased(listed) {
				continue
			}
			tallies[key.Range].noteUnleased()
			if l := p.leases[key]; l == nil {
				p.remake(v1alpha1.LeaseSpec{Key: key, Holder: h, Owner: listed.Owner, VMI: listed.VMI})
			} else if listed.VMI != "" && listed.VMI == l.Spec.VMI && !p.isLeaving(l) && p.fences[listed.list.boot] == nil {
				h.IsTarget = true
				p.add(withHolder(l, h))
			}
		}
	}
	for key, all := range p.missing {
		tallies[key.Range].noteUnleased()
		for _, m := range all {
			for _, h := range m.Holders() {
				p.noteHolder(key, h)
			}
			if len(m.Spec.Adopted) > 0 {
				p.adopt(m)
			} else if p.leases[key] == nil {
				p.remake(m.Spec)
			}
		}
	}
}

// remake grants a lease for an address that its holder may have already. If it does not, it returns the lease.
func (p *plan) remake(spec v1alpha1.LeaseSpec) {
	addr := spec.Addr()
	// A stored fence is about to take effect, or to be withdrawn.
	if p.fences[v1alpha1.BootOf(spec.Holder)] != nil || slices.Contains(p.promised[addr], spec.Range) || !addr.IsValid() {
		return
	}
	p.promised[addr] = append(p.promised[addr], spec.Range)
	l := v1alpha1.NewLease(spec, v1alpha1.LeaseStatus{State: v1alpha1.Used})
	l.Status.UsedBy = p.usedBy(l)
	p.add(Grant{Lease: l})
}

func (p *plan) tidyFinalizers(r *ranges.Range, isNeeded bool) {
	others := without(slices.Clone(r.Object.Finalizers), v1alpha1.Finalizer)
	isKept, isDeleted := len(others) < len(r.Object.Finalizers), r.Object.DeletionTimestamp != nil
	if isNeeded && !isKept && !isDeleted {
		p.add(SetFinalizers{r.Object, append(others, v1alpha1.Finalizer)})
	} else if !isNeeded && isKept && isDeleted {
		p.add(SetFinalizers{r.Object, others})
	}
}
