package clusterplan

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file turns a range's tally into its status and its conditions.

// linkAdvice follows every message about two ranges that overlap.
const linkAdvice = "if they are on different links, give each a spec.link of its own"

// finding is a condition that needs an admin's eye. The zero finding is none.
type finding struct{ reason, message string }

// tidyStatus returns the range's status, and adds the steps that write it and that make its pools.
func (p *plan) tidyStatus(t *tally) v1alpha1.RangeStatus {
	old := t.Object.Status
	status := v1alpha1.RangeStatus{
		ObservedGeneration: t.Object.Generation, Counts: v1alpha1.Counts{Capacity: "0", Free: "0"}, Conditions: slices.Clone(old.Conditions),
		Unguarded: t.unguarded, Outside: t.outside, Conflicts: len(t.conflicts), VMs: t.vms, PodsRead: p.podsRead(t.Range), Echoes: p.echoesOf(t.Range),
		GoneNodes: p.goneNodes(t.Range),
	}
	zones := t.fullestZones()
	if len(zones) > 0 {
		status.Counts = slices.MinFunc(zones, func(a, b *zoneTally) int { return a.free().Cmp(b.free()) }).counts()
	}
	for _, z := range zones {
		if t.HasZones() {
			status.Zones = append(status.Zones, v1alpha1.Zone{Name: z.name, Counts: z.counts()})
		}
	}
	inEachSet := make([]int, len(t.Sets)+1) // whereabouts may go only when it has none in any
	for addr := range p.beside(t.Range).Allocated() {
		inEachSet[t.SetOf(addr)]++
	}
	status.Whereabouts = slices.Max(inEachSet)
	if t.IsOpen() {
		for _, pool := range p.beside(t.Range).MissingPools() {
			p.add(MakePool{pool})
		}
	}
	p.setConditions(&status, t)

	// Echoes that have only run out are not worth a write.
	old.Echoes = slices.DeleteFunc(slices.Clone(old.Echoes), func(e v1alpha1.Echoes) bool { return !e.Until.After(p.now) })
	if !isSameStatus(old, status) {
		p.add(SetStatus{t.Object, status})
	}
	return status
}

func isSameStatus(a, b v1alpha1.RangeStatus) bool {
	x, _ := json.Marshal(a) // they are plain data
	y, _ := json.Marshal(b)
	return bytes.Equal(x, y)
}

// podsRead tells `kubectl ipam adopt` that the reading which it has asked for is done, once every address that it found has its lease.
func (p *plan) podsRead(r *ranges.Range) string {
	for key, all := range p.missing {
		if key.Range == r.Name() && slices.ContainsFunc(all, func(m *missingLease) bool { return len(m.Spec.Adopted) > 0 && !m.isChecked }) {
			return r.Object.Status.PodsRead
		}
	}
	return cmp.Or(askedReading(p.read[r.Name()]), r.Object.Status.PodsRead)
}

func (p *plan) setConditions(status *v1alpha1.RangeStatus, t *tally) {
	set := func(kind string, isTrue bool, f finding) { setCondition(status, t.Object, kind, isTrue, f, p.now) }
	if o := p.obstacleOf(t.Name()); o.message != "" {
		status.Message = o.message
		set(v1alpha1.Ready, false, finding{o.reason, o.message})
	} else {
		status.Ready = true
		set(v1alpha1.Ready, true, finding{reason: v1alpha1.Serving})
	}
	unguardedReason, unguarded := p.beside(t.Range).Warning()
	for _, c := range []struct {
		kind string
		finding
	}{
		{v1alpha1.HasConflict, t.conflict()}, {v1alpha1.HasStranded, t.strandedNodes()}, {v1alpha1.IsFull, t.fullZones()},
		{v1alpha1.HasOverlap, p.overlap(t)}, {v1alpha1.HasOccupied, t.occupied()}, {v1alpha1.HasUnguarded, finding{unguardedReason, unguarded}},
		{v1alpha1.HasOldMask, t.oldMask()},
	} {
		set(c.kind, c.reason != "", finding{cmp.Or(c.reason, "None"), c.message})
		// The counts show a full range. They do not show which zone it is.
		if c.reason != "" && (c.kind != v1alpha1.IsFull || t.HasZones()) {
			status.Warnings = append(status.Warnings, c.message)
		}
	}
	probe := p.probeFinding(t.Range)
	set(v1alpha1.LinkProbed, probe.reason == "", finding{cmp.Or(probe.reason, "Probing"), probe.message})
	status.Message = cmp.Or(status.Message, cmp.Or(status.Warnings...))
}

func setCondition(status *v1alpha1.RangeStatus, r *v1alpha1.IPAMRange, kind string, isTrue bool, f finding, now time.Time) {
	const longestMessage = 2000
	c := metav1.Condition{
		Type: kind, Status: metav1.ConditionFalse, Reason: f.reason, Message: strings.ToValidUTF8(f.message[:min(len(f.message), longestMessage)], ""),
		ObservedGeneration: r.Generation, LastTransitionTime: metav1.NewTime(now.Truncate(time.Second)),
	}
	if isTrue {
		c.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&status.Conditions, c)
}

// NotReady returns a range's status with counts that nobody keeps up, and a reason for that.
func NotReady(r *v1alpha1.IPAMRange, reason, message string, now time.Time) v1alpha1.RangeStatus {
	status := *r.Status.DeepCopy()
	status.Ready, status.Message = false, message
	if !wasReading(r) { // the next monitor must still see that
		setCondition(&status, r, v1alpha1.Ready, false, finding{reason, message}, now)
	}
	return status
}

// showWait says in each range which nodes the monitor waits for. Most roll calls are over before that is worth a write.
func (p *plan) showWait() {
	if !p.isListed || !p.everyone.isOlderThan(recallLasts, p.now) {
		return
	}
	p.add(p.ShowNotReady(v1alpha1.AwaitingNodes, p.describeWait(), p.now)...)
}

// ShowNotReady returns a step for each range whose status has yet to give this message.
func (v *View) ShowNotReady(reason, message string, now time.Time) (steps []Step) {
	for _, r := range v.ranges {
		if r.Object.Status.Message != message {
			steps = append(steps, SetStatus{r.Object, NotReady(r.Object, reason, message, now)})
		}
	}
	return steps
}

func (t *tally) conflict() finding {
	if len(t.conflicts) == 0 {
		return finding{}
	}
	// It is the same one each time, so that the status is not written again.
	return finding{"TwoHolders", slices.Min(t.conflicts) + "; delete the pods that have it"}
}

func (t *tally) strandedNodes() finding {
	if len(t.stranded) == 0 {
		return finding{}
	}
	nodes := slices.Sorted(maps.Keys(t.stranded))
	first := t.stranded[nodes[0]]
	return finding{string(first), "leases are stranded on " + table.SomeOf(nodes) + "; " + first.advice("node "+nodes[0], nodes[0])}
}

func (t *tally) fullZones() finding {
	var names []string
	for _, z := range slices.Concat(t.zones...) {
		if name := "{" + z.name + "}"; z.isFull() && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	switch {
	case len(names) == 0:
		return finding{}
	case t.HasZones():
		return finding{"NoAddressLeft", "it is full for the nodes with the labels " + table.SomeOf(names)}
	}
	return finding{"NoAddressLeft", "it is full"}
}

func (t *tally) occupied() finding {
	if len(t.occupants) == 0 {
		return finding{}
	}
	slices.Sort(t.occupants)
	return finding{"AnsweredOnLink", "addresses are occupied on the link, and no pod gets them: " + table.SomeOf(t.occupants) + "; put them in spec.exclude"}
}

func (t *tally) oldMask() finding {
	if len(t.oldMasks) == 0 {
		return finding{}
	}
	slices.Sort(t.oldMasks)
	return finding{"SubnetChanged", "these pods have the mask of an earlier subnet, so they cannot reach every new pod: " + table.SomeOf(t.oldMasks) + "; restart them"}
}

// goneNodes adds to those in a range's status. A node is forgotten here once that has been written.
func (p *plan) goneNodes(r *ranges.Range) []v1alpha1.GoneNode {
	const most = 10
	written := r.Object.Status.GoneNodes
	all := slices.Clone(written)
	for u := range p.users {
		switch {
		case u.name != r.Name() || p.nodes[u.node].Exists():
		case slices.ContainsFunc(written, func(gone v1alpha1.GoneNode) bool { return gone.Name == u.node }):
			delete(p.users, u)
		case !p.leasedNodes[u.node]: // until then it is named as stranded
			all = append(all, v1alpha1.GoneNode{Name: u.node, Since: metav1.NewTime(p.now.Truncate(time.Second))})
		}
	}
	return all[max(len(all)-most, 0):]
}

// overlap is worth a word only while it is unknown whether the two ranges are on one link.
func (p *plan) overlap(t *tally) finding {
	if len(t.twins) > 0 {
		return finding{"LeasedTwice", slices.Min(t.twins) + "; " + linkAdvice}
	}
	for _, other := range p.neighboursOf(t.Name()) {
		if span, overlaps := ranges.Overlap(t.Range, other); overlaps && (t.Link() == "" || other.Link() == "") {
			return finding{"SharesAddresses", fmt.Sprintf("it overlaps the IPAMRange %s in %s, so an address goes to one pod among both; %s",
				other.Name(), span, linkAdvice)}
		}
	}
	return finding{}
}

// probeFinding says why some node gives the range's addresses without asking the link.
func (p *plan) probeFinding(r *ranges.Range) finding {
	if !r.Probes() {
		return finding{v1alpha1.TurnedOff, "spec.probe is false"}
	}
	var nodes []string
	why := map[string]string{}
	for name, request := range p.requests {
		for _, network := range request.Spec.Networks {
			if network.Range == r.Name() && network.Unprobed != "" && why[name] == "" {
				nodes, why[name] = append(nodes, name), network.Unprobed
			}
		}
	}
	if slices.Sort(nodes); len(nodes) == 0 {
		return finding{}
	}
	return finding{v1alpha1.InDoubt, fmt.Sprintf("the link is not asked, or not believed, on %s; on %s %s", table.SomeOf(nodes), nodes[0], why[nodes[0]])}
}
