package clusterplan

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// This file has the monitors' moves. Every decision is made by View.Serve or View.Tidy, and every step by
// its own Take. Each step is a move, so anything can come between two.

// move changes a copy of the world.
type move struct {
	actor, what string
	do          func(*world)
}

func (w *world) after(m move) *world {
	next := w.clone()
	m.do(next)
	if next.api != w.api {
		for i := range next.monitors {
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
	for i := range w.monitors {
		all = append(all, w.monitorMoves(i)...)
	}
	return slices.Concat(all, w.whereaboutsMoves(), w.recoveries(), w.faultMoves())
}

func (w *world) newMonitor(name string, names int) *monitor {
	a := &monitor{name: name, names: names}
	a.View = NewView(a.newName)
	a.ranges = w.ranges
	return a
}

// relist is what follows a broken watch, or a start.
func (w *world) relist(i int) {
	a := w.editMonitor(i)
	a.lag = 0
	a.Broken()
	a.ReplaceLeases(byName(w.api.leases))
	a.ReplaceCalls(byName(w.api.calls))
	w.catchUp(i)
	a = w.monitors[i]
	a.Listed()
	a.Advance(epoch)
}

// catchUp is what a monitor's watches bring.
func (w *world) catchUp(i int) {
	a := w.editMonitor(i)
	if a.lag&othersLag == 0 {
		a.catchUpOnOthers(w.api)
	}
	if a.lag&leasesLag == 0 {
		for _, old := range inOrder(a.leases, v1alpha1.Key.Compare) {
			if now := w.api.leases[old.Name]; now == nil || now.UID != old.UID {
				a.RemoveLease(old)
			}
		}
		for _, l := range byName(w.api.leases) {
			if a.leases[l.Key()] != l {
				a.PutLease(l)
			}
		}
		clear(a.deleted) // no event is on its way any more
	}
	a.Advance(epoch)
}

func (a *monitor) catchUpOnOthers(api *etcd) {
	a.ReplaceNodes(api.nodes)
	a.ReplaceRequests(byName(api.requests))
	a.ReplaceSticky(byName(api.sticky))
	for _, f := range a.fences {
		if api.fences[f.Name] == nil {
			a.RemoveFence(f)
		}
	}
	for _, f := range api.fences {
		a.PutFence(f)
	}
	for _, c := range a.calls {
		if api.calls[c.Name] == nil {
			a.RemoveCall(c)
		}
	}
	for _, c := range api.calls {
		a.PutCall(c)
	}
	var all []*foreign.IPPool
	if api.pool != nil {
		all = append(all, api.pool)
	}
	a.ReplacePools(all, nil)
}

// plan leaves out the steps that only show people something.
func (a *monitor) plan() []Step {
	if !a.planned {
		tidying, _ := a.Tidy(epoch)
		a.steps = slices.DeleteFunc(append(a.Serve(epoch), tidying...), func(step Step) bool {
			switch step.(type) {
			case Show, SetStatus, SetFinalizers:
				return true
			}
			return false
		})
		slices.SortStableFunc(a.steps, func(x, y Step) int { return strings.Compare(x.Subject(), y.Subject()) })
		a.planned, a.key = true, ""
	}
	return a.steps
}

// isWithinBounds ends the histories in which a lease is made, or the roll is called, again and again.
func (w *world) isWithinBounds(a *monitor, step Step) bool {
	switch s := step.(type) {
	case Grant:
		return w.made[string(s.Lease.Spec.Request)+"@"+s.Lease.Name] < w.mostRequests
	case Call:
		return a.names < w.mostRequests+w.mostFaults+1
	}
	return true
}

func (w *world) monitorMoves(i int) (all []move) {
	a := w.monitors[i]
	for at, step := range a.plan() {
		if w.isWithinBounds(a, step) {
			all = append(all, move{a.name, fmt.Sprintf("%T %s", step, step.Subject()), func(w *world) { w.take(i, at, noMishap) }})
		}
	}
	if a.NewReading() != nil {
		all = append(all, move{a.name, "reads the Pods", func(w *world) { w.readPods(i) }})
	}
	// A monitor gives up on a boot only if that cannot answer. One that runs and is in touch is taken to answer within seconds.
	for _, boot := range slices.SortedFunc(maps.Keys(a.doubts), compareBoots) {
		if d := a.doubts[boot]; !d.isOverdue && !a.hasAnswered(boot, d.call) && !w.canAnswer(boot, d.name) {
			all = append(all, move{a.name, "waits in vain for " + boot.ID, func(w *world) { w.editMonitor(i).doubts[boot] = doubt{d.call, true} }})
		}
	}
	if a.awaitsNodes && a.everyone.name != "" && a.lag == 0 && !slices.ContainsFunc(a.Unanswered(), w.isInTouch) {
		all = append(all, move{a.name, "waits in vain for the roll", func(w *world) { w.editMonitor(i).awaitsNodes = false }})
	}
	return all
}

// canAnswer reports whether a boot has yet to answer a call, and will.
func (w *world) canAnswer(boot v1alpha1.Boot, name string) bool {
	written := w.api.requests[boot.Node]
	hasAnswered := written != nil && written.Spec.Boot == boot.ID && slices.Contains(written.Spec.RollCalls, name)
	return !hasAnswered && slices.ContainsFunc(w.machines, func(m *machine) bool { return m.boot() == boot && m.isOn && !m.isCutOff })
}

func (w *world) isInTouch(node string) bool {
	return slices.ContainsFunc(w.machines, func(m *machine) bool { return m.name == node && m.isOn && !m.isCutOff })
}

// take makes a step as the allocator does. A step belongs to the view that has planned it, so the copy plans again if it must.
func (w *world) take(i, at int, mishap mishap) {
	step := w.monitors[i].plan()[at]
	a := w.editMonitor(i)
	if recheck, isRecheck := step.(Recheck); isRecheck {
		all := a.missing[recheck.missing.Key()]
		step = Recheck{all[slices.IndexFunc(all, func(m *missingLease) bool { return m.IPAMLease == recheck.missing.IPAMLease })]}
	}
	if grant, isGrant := step.(Grant); isGrant {
		grant.cursor = nil // where the search begins does not matter
		step = grant
	}
	if step = a.Begin(step); step == nil {
		return
	}
	outcome, err := step.Take(context.Background(), apiServer{w, mishap})
	a.Finish(step, outcome, err, epoch)
	w.editAPI() // so that every view is advanced
}

func (w *world) readPods(i int) {
	a := w.editMonitor(i)
	reading := a.NewReading()
	for _, pod := range byName(w.api.pods) {
		reading.AddPod(pod.DeepCopy())
	}
	vmi, _ := apiServer{world: w}.GetVMI(context.Background(), "default", vmName)
	reading.AddVMIs(map[types.UID]*foreign.VMI{w.vmi: vmi})
	a.SeePods(reading, nil)
}
