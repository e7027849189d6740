package lending

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// Tidy returns the steps that no pod is waiting for just now. It reads every lease once. It also
// returns the status of each range.
func (v *View) Tidy(now time.Time) ([]Step, map[ident.RangeName]RangeStatus) {
	if v.AwaitsAgents(now) {
		return nil, nil
	}
	p := v.newPlan(now)
	tallies := map[ident.RangeName]*tally{}
	for name, r := range p.Ranges {
		tallies[name] = newTally(r)
	}
	nodesWithLeases := map[string]bool{}
	for _, l := range p.leases {
		nodesWithLeases[l.Spec.Node] = true
		p.tidyLease(l, tallies[l.Spec.Range])
	}
	p.tidyClaims(tallies)
	p.tidySticky()
	statuses := map[ident.RangeName]RangeStatus{}
	for name, t := range tallies {
		t.countUnleased(p)
		p.shrinkSpares(t)
		statuses[name] = p.tidyRange(t)
	}
	p.grantSpares(tallies)

	// A leaser that still runs would only write it again.
	const keptFor = 10 * time.Minute
	for node, request := range p.Requests {
		if p.Nodes[node].UID == "" && !nodesWithLeases[node] && now.Sub(request.Created) > keptFor {
			p.add(DropRequest{request})
		}
	}
	return p.steps, statuses
}

// tidyLease counts l in t, which is nil if its range has gone.
func (p *plan) tidyLease(l *IPAMLease, t *tally) {
	if fence := p.fenceOf(l); fence != NotFenced {
		p.remove(l, fence)
	} else if l.Spec.Fenced {
		p.add(Unfence{l})
	}
	state := p.stateOf(l)
	t.count(l, state, p.isLeaving(l))
	if p.isLeaving(l) {
		return
	}
	rival := p.rivalOf(l, t)
	// Both a node's spare and what it keeps for a pod's name are of no use to a node that is about to go.
	if (state == Spare || state == SetAside) && (p.Nodes[l.Spec.Node].IsLeaving || rival != "") {
		p.add(p.recall(l, false)...)
	}
	if rival != "" {
		state = Conflict
		t.noteConflict(fmt.Sprintf("%s is leased to node %s, and %s has it too", l.Spec.Address, l.Spec.Node, rival))
	}
	if state != l.Status.State {
		p.add(SetState{l, state})
	}
	if t == nil {
		return
	}
	missing := p.missingPlaceholders(t.Range, l)
	for _, placeholder := range missing {
		if placeholder.Pool.Fault == "" {
			p.add(Hold{placeholder})
		}
	}
	if len(missing) > 0 || !p.hasPoolFor(t.Range, l.Spec.Address) {
		t.unguarded++
	}
}

// rivalOf names who else has l's address, or returns "".
func (p *plan) rivalOf(l *IPAMLease, t *tally) string {
	for _, claim := range p.claims[l.Key()] {
		if claim.Spec.Node != l.Spec.Node || claim.Spec.Network != l.Spec.Network {
			return "node " + claim.Spec.Node
		}
	}
	if len(l.Spec.Adopted) > 0 || t == nil {
		return ""
	}
	if pod := p.whereaboutsHolder(t.Range, l.Spec.Address); pod != "" {
		return fmt.Sprintf("whereabouts' pod %.300q", pod)
	}
	return ""
}

// tidyClaims makes a lease again for each address that an agent has and the API server has lost.
func (p *plan) tidyClaims(tallies map[ident.RangeName]*tally) {
	for key, claims := range p.claims {
		l := p.leases[key]
		for i, claim := range claims {
			switch {
			case l != nil && l.isSameLoan(claim):
			case p.fenceOf(claim) != NotFenced:
				p.add(Void{claim, p.fenceOf(claim)})
			case l == nil && i == 0:
				again := NewLease(claim.Spec, Used)
				again.Spec.NodeUID, again.Spec.Fenced = p.Nodes[claim.Spec.Node].UID, false
				p.add(Grant{Lease: again})
				tallies[key.Range].count(again, Used, false)
			}
		}
	}
}

// shrinkSpares recalls some when a range set has more of them than free addresses.
func (p *plan) shrinkSpares(t *tally) {
	for i := range t.sets {
		set := &t.sets[i]
		slices.SortFunc(set.recallable, func(a, b *IPAMLease) int { return compareKeys(a.Key(), b.Key()) })
		free := set.freeAtMost() + set.states[Spare] - len(set.recallable) // the others are on their way back
		for left := len(set.recallable); left > free; left-- {
			p.add(p.recall(set.recallable[left-1], false)...)
			free++
		}
	}
}

// grantSpares answers the requests for them while a range has twice as many free addresses as spares.
// The gap between that and [plan.shrinkSpares] keeps a spare from going back and forth.
func (p *plan) grantSpares(tallies map[ident.RangeName]*tally) {
	hasWaiters := map[ident.RangeName]bool{}
	for key, ask := range p.open {
		if !ask.Spare && len(p.answering[key]) == 0 {
			hasWaiters[ask.Range] = true
		}
	}
	for _, key := range p.inTurn(true) {
		name, node := p.open[key].Range, p.Nodes[key.node]
		isWelcome := node.UID != "" && !node.IsLeaving && !node.IsSilent && !node.IsOutOfService
		if !isWelcome || hasWaiters[name] || p.whyNoLeases(name) != "" || len(p.missingPools(p.Ranges[name])) > 0 {
			continue
		}
		t, sources := tallies[name], map[int]source{}
		lacking := p.setsLacking(t.Range, key)
		for _, i := range lacking {
			if set := &t.sets[i]; set.freeAtMost()-1 >= 2*(set.states[Spare]+1) {
				addr := p.nextFree(t.Range, i)
				sources[i] = source{addr: addr, isFree: addr.IsValid(), inTurn: true}
			}
		}
		if len(sources) < len(lacking) {
			continue
		}
		p.draw(key, sources)
		for _, i := range lacking {
			t.sets[i].states[Spare]++
		}
	}
}

func (p *plan) tidyRange(t *tally) RangeStatus {
	placeholders := p.tidyPlaceholders(t.Range)
	status := t.status()
	status.Message = p.whyNoLeases(t.Name())
	if status.Message == "" {
		status.Message = p.makePools(t.Range)
	}
	status.Ready = status.Message == ""
	status.Warnings = p.warnings(t, status)
	if status.Ready && len(status.Warnings) > 0 {
		status.Message = status.Warnings[0]
	}
	if !reflect.DeepEqual(status, t.Object.Status) {
		p.add(SetStatus{t.Object, status})
	}

	others := slices.DeleteFunc(slices.Clone(t.Object.Finalizers), func(name string) bool { return name == Finalizer })
	isKept, isNeeded := len(others) < len(t.Object.Finalizers), t.leases+placeholders > 0
	if isNeeded && !isKept && !t.isDeleted() {
		p.add(SetFinalizers{t.Object, append(others, Finalizer)})
	} else if !isNeeded && isKept && t.isDeleted() {
		p.add(SetFinalizers{t.Object, others})
	}
	return status
}

func (p *plan) warnings(t *tally, status RangeStatus) (all []string) {
	if status.Conflicts > 0 {
		all = append(all, t.firstConflict+"; delete both pods")
	}
	if status.Stranded > 0 {
		all = append(all, "leases are stranded on "+someOf(slices.Sorted(maps.Keys(t.strandedOn)))+
			"; once a node is surely powered off, run: kubectl ipam fence NODE")
	}
	for _, name := range slices.Sorted(maps.Keys(p.Ranges)) {
		if span, overlaps := overlapOf(t.Range, p.Ranges[name]); overlaps {
			all = append(all, fmt.Sprintf("it overlaps the IPAMRange %s in %s, so on one link two pods can get one address", name, span))
		}
	}
	if t.Whereabouts != nil && p.PoolsErr != nil && status.Ready {
		all = append(all, p.PoolsErr.Error())
	}
	return all
}

func someOf(names []string) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

func overlapOf(a, b *Range) (iprange.Span, bool) {
	if a == b {
		return iprange.Span{}, false
	}
	for _, theirs := range b.Sets {
		spans := theirs.UsableSpans()
		for _, ours := range a.Sets {
			for _, span := range ours.UsableSpans() {
				if other, found := spans.Overlapping(span); found {
					return iprange.Span{
						First: slices.MaxFunc([]netip.Addr{span.First, other.First}, netip.Addr.Compare),
						Last:  slices.MinFunc([]netip.Addr{span.Last, other.Last}, netip.Addr.Compare),
					}, true
				}
			}
		}
	}
	return iprange.Span{}, false
}
