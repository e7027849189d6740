package clusterplan

import (
	"maps"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
)

// This file is the roll call, which is the monitor's one way to ask who is there.

const (
	// longestWait is how long the monitor serves nobody while a Ready node has not answered.
	longestWait = 30 * time.Second
	// bootPatience is how long one boot has to answer, before a fence frees what it had.
	bootPatience = 8 * time.Second
	// callKeptFor is how long another monitor's call stays.
	callKeptFor = 2 * time.Minute
)

// call is one of this monitor's. at is when it was created, and is zero until it has been.
type call struct {
	name string
	at   time.Time
}

func (c call) isOlderThan(d time.Duration, now time.Time) bool {
	return !c.at.IsZero() && now.Sub(c.at) >= d
}

// roll is the part of a view that is about roll calls.
type roll struct {
	// isListed is whether every watch is running.
	isListed bool
	calls    map[string]*v1alpha1.IPAMRollCall
	// everyone is the last call to all nodes, and callCount how many there have been. wantsCall asks for another.
	everyone  call
	callCount int
	wantsCall bool
	// awaitsNodes is set while nobody is served until the nodes have answered that call.
	awaitsNodes bool
	// ownCalls are the names of this monitor's. hasRival is set once another has called since this one began.
	ownCalls map[string]bool
	hasRival bool
	// late are the nodes that have left a call to everyone unanswered.
	late map[string]bool
	// doubts are the calls to single boots that are said to have ended.
	doubts map[v1alpha1.Boot]doubt
}

// doubt is a call to one boot. isOverdue is set once that has had the time to answer.
type doubt struct {
	call
	isOverdue bool
}

func newRoll() roll {
	return roll{
		calls: map[string]*v1alpha1.IPAMRollCall{}, ownCalls: map[string]bool{}, late: map[string]bool{},
		doubts: map[v1alpha1.Boot]doubt{}, awaitsNodes: true,
	}
}

// Broken takes the news that a watch has ended. The view plans nothing until [View.Listed].
func (v *View) Broken() { v.isListed = false }

// Listed takes the news that every kind has been listed. etcd may have been restored, so no earlier answer counts.
//
// If no lease is missing, serving goes on meanwhile. That is safe only for a monitor that has seen every lease made, and one with a rival may not have.
func (v *View) Listed() {
	v.isListed, v.everyone = true, call{}
	v.awaitsNodes = v.awaitsNodes || v.hasRival
	clear(v.doubts)
}

// Slept takes the news that the process was stopped for a while, so that another monitor may have led.
func (v *View) Slept() {
	v.awaitsNodes, v.everyone = true, call{}
	clear(v.doubts)
}

// PutCall adds a roll call, whoever has made it.
func (v *View) PutCall(c *v1alpha1.IPAMRollCall) {
	if v.calls[c.Name] == nil && !v.ownCalls[c.Name] && v.callCount > 0 && c.Spec.Node == "" {
		v.hasRival = true
	}
	v.calls[c.Name] = c
}

// RemoveCall forgets one. If it was awaited, it is made again, since a node cannot answer a call that it never sees.
func (v *View) RemoveCall(c *v1alpha1.IPAMRollCall) {
	delete(v.calls, c.Name)
	delete(v.ownCalls, c.Name)
	if v.everyone.name == c.Name {
		v.everyone = call{}
	}
	maps.DeleteFunc(v.doubts, func(_ v1alpha1.Boot, d doubt) bool { return d.name == c.Name })
}

// ReplaceCalls takes a whole list.
func (v *View) ReplaceCalls(all []*v1alpha1.IPAMRollCall) {
	for _, c := range all {
		v.PutCall(c)
	}
	maps.DeleteFunc(v.calls, func(_ string, c *v1alpha1.IPAMRollCall) bool { return !slices.Contains(all, c) })
}

func (v *View) hasAnswered(boot v1alpha1.Boot, c call) bool {
	l := v.lists[boot]
	return l != nil && c.name != "" && slices.Contains(l.spec.RollCalls, c.name)
}

func (v *View) hasNodeAnswered(name string) bool {
	request := v.requests[name]
	return request != nil && v.hasAnswered(v1alpha1.Boot{Node: name, ID: request.Spec.Boot}, v.everyone)
}

// Unanswered returns the Ready nodes that should have a leaser, and have not answered the last call to everyone.
func (v *View) Unanswered() (names []string) {
	for name, node := range v.nodes {
		if node.IsReady && !v.hasNodeAnswered(name) && (v.requests[name] != nil || v.WantsLeaser(name, node)) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// IsServing reports whether the view can be trusted to show every address that a node has.
func (v *View) IsServing() bool { return v.isListed && !v.awaitsNodes }

// advanceRoll notes the calls that have been answered, or have run out. It reports whether there were any.
func (v *View) advanceRoll(now time.Time) (hasChanged bool) {
	if !v.isListed || v.everyone.at.IsZero() {
		return false
	}
	if v.awaitsNodes && (v.everyone.isOlderThan(longestWait, now) || len(v.Unanswered()) == 0) {
		v.awaitsNodes, hasChanged = false, true
	}
	for boot, d := range v.doubts {
		if !d.isOverdue && d.isOlderThan(bootPatience, now) {
			v.doubts[boot], hasChanged = doubt{d.call, true}, true
		}
	}
	return hasChanged
}

// noteLateNodes gives a large cluster longer, since all its nodes write at once.
func (v *View) noteLateNodes(now time.Time) {
	patience := min(bootPatience+time.Duration(len(v.nodes))*20*time.Millisecond, longestWait)
	if !v.everyone.isOlderThan(patience, now) {
		return
	}
	clear(v.late)
	for name := range v.nodes {
		if !v.hasNodeAnswered(name) && !v.hasEarlierLeaser(name) {
			v.late[name] = true
		}
	}
}

// callEveryone adds the call that a new list or a missed lease needs.
func (p *plan) callEveryone() {
	// When many leases are deleted by hand, one call does for all that go meanwhile.
	const shortestGap = 5 * time.Second
	if p.everyone.name == "" || (p.wantsCall && p.everyone.isOlderThan(shortestGap, p.now)) {
		p.add(Call{})
	}
}

// wonderWhoIsThere is for a pod that gets no address. Nodes whose leasers are out of touch may hold what it needs, and only a call shows those.
func (p *plan) wonderWhoIsThere() {
	gap := max(bootPatience+2*time.Second, time.Duration(len(p.nodes))*300*time.Millisecond)
	if p.everyone.isOlderThan(gap, p.now) {
		p.add(Call{})
	}
}

// tidyCalls deletes this monitor's calls once nothing waits for them, and those of others once they are old.
func (p *plan) tidyCalls() {
	isAwaited := map[string]bool{p.everyone.name: true}
	for _, d := range p.doubts {
		isAwaited[d.name] = true
	}
	for name, c := range p.calls {
		if !isAwaited[name] && (p.ownCalls[name] || p.now.Sub(c.CreationTimestamp.Time) > callKeptFor) {
			p.add(DropCall{c})
		}
	}
}
