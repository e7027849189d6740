package clusterplan

import (
	"maps"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// This file decides when a boot has ended. Silence, NotReady and a deleted Pod never show that. Something must say so,
// and the boot must then leave a call unanswered.

// PutFence adds one. An answer from before it does not overrule it, so the boot is called again.
func (v *View) PutFence(f *v1alpha1.IPAMFence) {
	boot := f.Spec.Boot
	if v.fences[boot] == nil && v.hasAnswered(boot, v.doubts[boot].call) {
		delete(v.doubts, boot)
	}
	v.fences[boot] = f
}

// RemoveFence forgets one.
func (v *View) RemoveFence(f *v1alpha1.IPAMFence) {
	if old := v.fences[f.Spec.Boot]; old != nil && old.UID == f.UID {
		delete(v.fences, f.Spec.Boot)
	}
}

// ReplaceFences takes a whole list.
func (v *View) ReplaceFences(all []*v1alpha1.IPAMFence) {
	clear(v.fences)
	for _, f := range all {
		v.PutFence(f)
	}
}

// isSilent reports whether a boot has been called and has not answered, and no Ready Node names it.
func (v *View) isSilent(boot v1alpha1.Boot) bool {
	d := v.doubts[boot]
	return d.isOverdue && !v.hasAnswered(boot, d.call) && !v.nodes[boot.Node].Runs(boot.ID)
}

// isFenced reports whether what a holder has of a range may go to others.
func (v *View) isFenced(name ident.RangeName, h v1alpha1.Holder) bool {
	boot := v1alpha1.BootOf(h)
	return v.isSilent(boot) && (v.fences[boot] != nil || v.isFencedByDeletion(name, h))
}

// isFencedByDeletion is the one fence that is not stored, since it holds for only one range.
func (v *View) isFencedByDeletion(name ident.RangeName, h v1alpha1.Holder) bool {
	r := v.ranges[name]
	return r != nil && r.Object.Spec.FenceDeletedNodes && hasOutlivedNode(h, v.nodes[h.Node])
}

// hasOutlivedNode reports whether the Node that a lease was made for is gone. node is the one that has its name now.
func hasOutlivedNode(h v1alpha1.Holder, node foreign.NodeFacts) bool {
	return !node.Exists() || (h.NodeUID != "" && node.UID != h.NodeUID && node.Boot != h.Boot)
}

// endOf returns what says that a holder's boot has ended, or "".
func (v *View) endOf(h v1alpha1.Holder) v1alpha1.FenceReason {
	node, request := v.nodes[h.Node], v.requests[h.Node]
	switch {
	// The taint speaks of the boot that the same version of the Node names. So it stays true however stale that version is.
	case node.IsOutOfService && node.Boot == h.Boot:
		return v1alpha1.OutOfService
	case h.GoesWithNode && hasOutlivedNode(h, node):
		return v1alpha1.ByKarpenter
	case request != nil && request.Spec.Boot != h.Boot && request.Spec.Machine == h.Machine && h.Machine != "":
		return v1alpha1.Rebooted
	case v.hasNewName(v1alpha1.BootOf(h)):
		return v1alpha1.Renamed
	}
	return ""
}

// hasNewName reports whether a boot says that it goes on under another name. What it still has, it then lists under that.
func (v *View) hasNewName(boot v1alpha1.Boot) bool {
	return slices.ContainsFunc(v.renamed[boot], v.isCurrent)
}

// suspect is a boot that holds something, and is said to have ended. reason is "" if there is no fence to store.
type suspect struct {
	holder v1alpha1.Holder
	reason v1alpha1.FenceReason
}

// noteHolder is told of everything that a boot holds, so that tidyFences knows whom to call.
func (p *plan) noteHolder(key v1alpha1.Key, h v1alpha1.Holder) {
	boot := v1alpha1.BootOf(h)
	p.holding[boot] = true
	if p.suspects[boot].reason != "" || p.nodes[h.Node].Runs(h.Boot) {
		return
	}
	if reason := p.endOf(h); reason != "" || p.fences[boot] != nil || p.isFencedByDeletion(key.Range, h) {
		p.suspects[boot] = suspect{h, reason}
	}
}

// tidyFences calls each suspect, stores the fence of one that stays silent, and withdraws that of a boot which is alive.
func (p *plan) tidyFences() {
	// A boot that has answered is asked again, since what is said of it may yet come true.
	const askAgainAfter, fenceKeptFor = 20 * time.Second, 7 * 24 * time.Hour
	for boot, s := range p.suspects {
		d, isCalled := p.doubts[boot]
		switch isStored := p.fences[boot] != nil; {
		case !isCalled, !isStored && p.hasAnswered(boot, d.call) && d.isOlderThan(askAgainAfter, p.now):
			p.add(Call{boot})
		case !isStored && s.reason != "" && p.isSilent(boot):
			p.add(StoreFence{s.holder, s.reason})
		}
	}
	for boot, f := range p.fences {
		// A fence that stayed would free a running boot's addresses at its next silence.
		isAlive := p.hasAnswered(boot, p.doubts[boot].call) || p.nodes[boot.Node].Runs(boot.ID)
		if isAlive || (!p.holding[boot] && p.now.Sub(f.CreationTimestamp.Time) > fenceKeptFor) {
			p.add(DropFence{f})
		}
	}
}

// tidyRequests deletes the request of a node that has gone, once no lease is left of it. What it has listed would otherwise stay taken.
func (p *plan) tidyRequests() {
	// A leaser that still runs would only write it again.
	const keptFor = 10 * time.Minute
	for name, request := range p.requests {
		boot := v1alpha1.Boot{Node: name, ID: request.Spec.Boot}
		isGone := !p.nodes[name].Exists() && !p.holding[boot] && p.now.Sub(request.CreationTimestamp.Time) > keptFor
		isFenced := p.isSilent(boot) && p.isWhollyFenced(p.lists[boot])
		if !p.leasedNodes[name] && (isGone || (p.holding[boot] && isFenced)) {
			p.add(DropRequest{request})
		}
	}
}

// isWhollyFenced reports whether nothing in a list keeps an address taken.
func (v *View) isWhollyFenced(l *list) bool {
	return l != nil && !slices.ContainsFunc(l.spec.Networks, func(n v1alpha1.NetworkList) bool {
		return len(n.Leases) > 0 && !v.isFenced(n.Range, v.holderOfList(l))
	})
}

// forgetEndedBoots frees the memory of boots of which nothing is left. It follows a plan that has seen every holder.
func (v *View) forgetEndedBoots(p *plan) {
	for boot, l := range v.lists {
		if !v.isCurrent(boot) && !p.leasedBoots[boot] && v.isWhollyFenced(l) {
			v.unsetList(boot)
		}
	}
	maps.DeleteFunc(v.doubts, func(boot v1alpha1.Boot, _ doubt) bool {
		_, isSuspect := p.suspects[boot]
		return !isSuspect
	})
}

// Absence says why a holder's node cannot return a lease just now.
type Absence string

// The absences. They are the reasons of the condition Stranded.
const (
	isPresent   Absence = ""
	NodeDeleted Absence = "NodeDeleted"
	// NodeReplaced is a node whose name another boot has taken. That one's pods are not the ones to end.
	NodeReplaced Absence = "NodeReplaced"
	NodeSilent   Absence = "NodeSilent"
	// OutOfTouch is a node that may well be Ready, and whose leaser has left a call unanswered.
	OutOfTouch Absence = "LeaserOutOfTouch"
)

func (v *View) absenceOf(h v1alpha1.Holder) Absence {
	node, request := v.nodes[h.Node], v.requests[h.Node]
	switch {
	case !node.Exists():
		return NodeDeleted
	case !node.Runs(h.Boot) && ((request != nil && request.Spec.Boot != h.Boot) || hasOutlivedNode(h, node)):
		return NodeReplaced
	case node.IsSilent:
		return NodeSilent
	case v.late[h.Node]:
		return OutOfTouch
	}
	return isPresent
}

// advice says what an admin can do about nodes that are absent in this way. nodes is their names, and one the first of them.
func (a Absence) advice(nodes, one string) string {
	fence := "run: kubectl ipam fence " + one
	switch a {
	case NodeDeleted:
		return nodes + " has no Node; once the machine is surely powered off, " + fence +
			"; if a Node is only ever deleted after its machine, set spec.fenceDeletedNodes"
	case NodeReplaced:
		return nodes + " has been replaced; once the earlier machine is surely powered off, " + fence + ", which leaves the new one alone"
	case OutOfTouch:
		return "the leaser of " + nodes + " is out of touch with the API server; see the log of the container leaser in its agent's pod"
	default:
		return "if " + nodes + " is powered off, give it the taint node.kubernetes.io/out-of-service, or " + fence
	}
}
