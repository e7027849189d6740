package gc

import (
	"slices"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// markOrphan notes on a Held finding whether its sandbox is an orphan, and whether
// a DEL through the cached netns path would take the address off its only interface.
func (o *observations) markOrphan(f *Finding, e evidence, entry *CacheEntry) {
	if e.sandbox != nil {
		f.Reason += "; its sandbox is NOTREADY, and kubelet's removal of that frees it"
	}
	madeByCRI := ident.IsCRI(f.Owner.ID) && f.Pod.Namespace != "" && f.Pod.Name != ""
	if !o.runtimeAsked || o.placeErr != nil || e.sandbox != nil || !madeByCRI || f.ownNetNS == nil || f.ownNetNS.Host {
		return
	}
	if f.Orphan = o.askForDepth(Tasks) && f.ownNetNS.PID == 0 && f.ownNetNS.reachable(); f.Orphan {
		// DEL frees the address even if it cannot reach the interface.
		f.Removable = entry != nil && entry.NetNS != "" && o.followEntry(entry).found == f.ownNetNS && o.onlyHolder(f)
	}
}

// onlyHolder reports whether no netns but f's own has its address.
func (o *observations) onlyHolder(f *Finding) bool {
	return !slices.ContainsFunc(o.holders[f.Addr], func(ns *Namespace) bool { return ns != f.ownNetNS })
}

// attachment is a finding with its network.
type attachment struct {
	*Finding
	network *NetworkReport
}

// attachmentsInUse returns, for each sandbox that has a finding that passes the test,
// all its reservations that are in use. The IDs are in the order of the report.
func (r *Report) attachmentsInUse(test func(*Finding) bool) (ids []store.ContainerID, byID map[store.ContainerID][]attachment) {
	byID = map[store.ContainerID][]attachment{}
	r.each(func(_ *NetworkReport, f *Finding) {
		if _, listed := byID[f.Owner.ID]; !listed && test(f) {
			ids, byID[f.Owner.ID] = append(ids, f.Owner.ID), nil
		}
	})
	r.each(func(n *NetworkReport, f *Finding) {
		if list, wanted := byID[f.Owner.ID]; wanted && inUse(f) {
			byID[f.Owner.ID] = append(list, attachment{f, n})
		}
	})
	return ids, byID
}

// explainOrphans adds to each orphan's reason what can be done about it. Unpinning a
// netns ends all its attachments, so one that cannot be torn down stops the others.
func (c *Collector) explainOrphans(report *Report) {
	_, orphans := report.attachmentsInUse(func(f *Finding) bool { return f.Orphan })
	for _, attachments := range orphans {
		stuck := slices.IndexFunc(attachments, func(a attachment) bool { return !a.Removable })
		for _, a := range attachments {
			if !a.Orphan {
				continue
			}
			a.Reason += "; an orphan (not listed, no process)"
			a.reasonWithoutAdvice = a.Reason
			switch {
			case stuck >= 0:
				a.Removable, a.Reason = false, a.Reason+"; "+c.whyStuck(report.observations, attachments[stuck])
			case c.Teardown == nil:
				a.Reason += "; --teardown-orphans removes it"
			case a.Age < c.OrphanGrace:
				a.Reason += "; newer than --orphan-grace " + c.OrphanGrace.String()
			}
		}
	}
}

func (c *Collector) whyStuck(o *observations, a attachment) string {
	if !a.Orphan || !o.onlyHolder(a.Finding) {
		return "--teardown-orphans leaves it, as another sandbox uses its address " + a.Addr.String() + "; delete that pod first"
	}
	return "--teardown-orphans cannot reach " + a.Addr.String() + " through libcni's cache, so run: " +
		c.command("release --teardown", a.Addr.String())
}

func (c *Collector) dueForTeardown(f *Finding) bool {
	return c.Teardown != nil && f.Removable && f.Age >= c.OrphanGrace
}

func (c *Collector) allDue(attachments []attachment) bool {
	return !slices.ContainsFunc(attachments, func(a attachment) bool { return !c.dueForTeardown(a.Finding) })
}

// hasIdleSandbox reports whether f is held only by its own netns, which has no process
// and which no runtime shows in use. The survey must have looked at every task.
func (r *Report) hasIdleSandbox(f *Finding) bool {
	o := r.observations
	return f.Verdict == Held && r.Doubt == nil && o.placeErr == nil && o.depth >= Tasks &&
		f.ownNetNS != nil && !f.ownNetNS.Host && f.ownNetNS.PID == 0 && f.ownNetNS.reachable() && o.onlyHolder(f)
}
