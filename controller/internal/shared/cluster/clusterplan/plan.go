package clusterplan

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// plan is one call of Serve or Tidy.
type plan struct {
	*View
	now   time.Time
	steps []Step

	// promised are the addresses that this plan has found a use for, with the range that each is for.
	promised map[netip.Addr][]ident.RangeName
	moved    map[shareKey]netip.Addr
	supplies map[shareKey]*supply
	besides  map[ident.RangeName]*pools.Beside

	// The rest is Tidy's. holding are the boots that have a lease, a listing or a missing lease.
	holding, leasedBoots map[v1alpha1.Boot]bool
	leasedNodes          map[string]bool
	suspects             map[v1alpha1.Boot]suspect
}

func (v *View) newPlan(now time.Time) *plan {
	return &plan{
		View: v, now: now.UTC(), promised: map[netip.Addr][]ident.RangeName{}, moved: map[shareKey]netip.Addr{},
		supplies: map[shareKey]*supply{}, besides: map[ident.RangeName]*pools.Beside{},
		holding: map[v1alpha1.Boot]bool{}, leasedBoots: map[v1alpha1.Boot]bool{}, leasedNodes: map[string]bool{}, suspects: map[v1alpha1.Boot]suspect{},
	}
}

func (p *plan) add(steps ...Step) { p.steps = append(p.steps, steps...) }

// hasEnded reports whether a holder has returned the lease, is fenced, or has no leaser that could return an adopted one.
func (v *View) hasEnded(l *v1alpha1.IPAMLease, h v1alpha1.Holder) bool {
	isAdopted := len(l.Spec.Adopted) > 0 && h == l.Spec.Holder
	return v.returnOf(l, h) != nil || v.isFenced(l.Spec.Range, h) || (isAdopted && v.hasNoLeaser(h))
}

// isLeaving reports whether l is about to be deleted. An adopted one is not until its pods have been looked at.
func (v *View) isLeaving(l *v1alpha1.IPAMLease) bool {
	hasNotEnded := func(h v1alpha1.Holder) bool { return !v.hasEnded(l, h) }
	return len(l.Spec.Adopted) == 0 && v.hasEnded(l, l.Spec.Holder) && !slices.ContainsFunc(l.Spec.Targets, hasNotEnded)
}

// isCooling reports whether l has been returned before its cooldown was over. A time that
// no cooldown could end at is from a node whose clock is wrong, and holds nothing up.
func (p *plan) isCooling(l *v1alpha1.IPAMLease) bool {
	const clocksDifferBy = time.Minute
	returned, r := p.returnOf(l, l.Spec.Holder), p.ranges[l.Spec.Range]
	if returned == nil || r == nil || r.Object.Annotations[v1alpha1.ClosedAnnotation] != "" {
		return false
	}
	left := returned.CooledAt.Sub(p.now)
	return left > 0 && left < r.Cooldown+clocksDifferBy
}

// stateOf goes by what the lease's node last said. A lease that it has said nothing of counts as used.
func (p *plan) stateOf(l *v1alpha1.IPAMLease) v1alpha1.State {
	h := l.Spec.Holder
	ask := p.open[requestOf(h)]
	switch {
	case p.isLeaving(l) && p.isCooling(l):
		return v1alpha1.Cooling
	case p.isLeaving(l):
		return v1alpha1.Spare
	case p.absenceOf(h) != isPresent:
		return v1alpha1.Stranded
	case ask != nil && ask.Spare:
		return v1alpha1.Spare
	case ask != nil || len(l.Spec.Targets) > 0:
		return v1alpha1.Used
	}
	if listed := p.listingOf(l.Key(), h); listed != nil {
		return listed.State
	}
	if p.hasEarlierLeaser(h.Node) {
		for _, idle := range p.requests[h.Node].Spec.Idle {
			if idle.Key == l.Key() {
				return idle.State
			}
		}
	}
	return v1alpha1.Used
}

// recallLasts is how long a node may take to return a spare, before another is recalled in its place.
const recallLasts = 2 * time.Second

// recall returns the step that asks l's node to return it, unless that has been done.
func (p *plan) recall(l *v1alpha1.IPAMLease, evenIfCooling bool) []Step {
	if l.IsRecalled() && (l.Status.Recall.EvenIfCooling || !evenIfCooling) {
		return nil
	}
	recalled := l.DeepCopy()
	recalled.Status.Recall = v1alpha1.Recall{At: v1alpha1.At(p.now), EvenIfCooling: evenIfCooling}
	return []Step{Update{recalled}}
}

// isOverdue reports whether l's node has had time enough to return it.
func (p *plan) isOverdue(l *v1alpha1.IPAMLease) bool {
	return l.IsRecalled() && p.now.Sub(l.Status.Recall.At.Time) > recallLasts
}

// release returns the step that takes a holder which has ended off a lease, or none. The last holder takes the lease with it.
// That waits for the cooldown, unless a pod wants this very address.
func (p *plan) release(l *v1alpha1.IPAMLease, isWanted bool) []Step {
	// The targets go first, since the return of an adopted lease stands, and is tried in vain, for as long as its pod runs.
	holders := l.Holders()
	at := len(holders) - 1
	for at >= 0 && !p.hasEnded(l, holders[at]) {
		at--
	}
	if at < 0 {
		return nil
	}
	h := holders[at]
	step, returned := Release{Lease: l, Holder: h}, p.returnOf(l, h)
	if p.isFenced(l.Spec.Range, h) && (returned == nil || len(l.Spec.Adopted) > 0) {
		step.Fence = &fenceToCheck{call: p.doubts[v1alpha1.BootOf(h)].name, restsOnDeletion: p.fences[v1alpha1.BootOf(h)] == nil}
	} else if returned != nil && returned.WasUsed {
		// A guest may live on with an address that its pod never had.
		step.LeavesEcho = !slices.ContainsFunc(l.Spec.Adopted, func(pod v1alpha1.AdoptedPod) bool { return pod.InGuest })
	}
	if at == 0 {
		step.Unless, step.Entries = p.adoptedPodsToCheck(l, step.Fence != nil), p.entriesOfAdoptedPods(l)
	}
	switch {
	case len(holders) > 1:
	case p.mustRemember(l): // the lease is the only sign of whose address that is
		return []Step{p.remember(l.Key(), l.Spec.Owner, time.Time{})}
	case p.isCooling(l) && !isWanted:
		return nil
	}
	return []Step{step}
}
