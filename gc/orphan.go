package gc

import (
	"slices"

	"github.com/ipamlocal/ipam-local/store"
)

// findingInNetwork is a finding with its network.
type findingInNetwork struct {
	*Finding
	network *NetworkReport
}

// attachmentsInUse returns, for each sandbox that has a finding that passes the test,
// all its reservations that are in use. The sandboxes are in the order of the report.
func (r *Report) attachmentsInUse(test func(*Finding) bool) (sandboxes [][]findingInNetwork) {
	position := map[store.ContainerID]int{}
	for _, f := range r.Findings() {
		if _, listed := position[f.Owner.ID]; !listed && test(f) {
			position[f.Owner.ID] = len(sandboxes)
			sandboxes = append(sandboxes, nil)
		}
	}
	for n, f := range r.Findings() {
		if i, wanted := position[f.Owner.ID]; wanted && inUse(f) {
			sandboxes[i] = append(sandboxes[i], findingInNetwork{f, n})
		}
	}
	return sandboxes
}

func isOrphan(f *Finding) bool { return f.ground == orphaned || f.ground == sharedOrphan }
func isIdle(f *Finding) bool   { return f.ground == orphaned || f.ground == idleSandbox }

// cacheReaches reports whether a DEL through the cached netns path would take a's address off its
// interface. DEL frees the address even if it cannot reach the interface.
func (o *observations) cacheReaches(a findingInNetwork) bool {
	entry := o.cached(a.network.name, a.Owner)
	return entry != nil && entry.NetNS != "" && o.followEntry(entry).found == a.ownNetNS
}

// explainOrphans marks each orphan, and says what can be done about it. Unpinning a
// netns ends all its attachments, so one that cannot be torn down stops the others.
func (c *Collector) explainOrphans(report *Report) {
	for _, attachments := range report.attachmentsInUse(isOrphan) {
		stuck := slices.IndexFunc(attachments, func(a findingInNetwork) bool {
			return a.ground != orphaned || !a.delReaches
		})
		for _, a := range attachments {
			if !isOrphan(a.Finding) {
				continue
			}
			a.Orphan, a.Removable, a.Reason = true, stuck < 0, a.Reason+"; an orphan (not listed, no process)"
			switch {
			case stuck >= 0 && attachments[stuck].ground != orphaned:
				a.Advice = Advice{DeleteOtherPod, attachments[stuck].Finding}
			case stuck >= 0:
				a.Advice = Advice{TearDownByHand, attachments[stuck].Finding}
			case c.Teardown == nil:
				a.Advice.Kind = TearDownOrphans
			case a.Age < c.OrphanGrace:
				a.Reason += "; newer than --orphan-grace " + c.OrphanGrace.String()
			}
		}
	}
}

func (c *Collector) dueForTeardown(f *Finding) bool {
	return c.Teardown != nil && f.Removable && f.Age >= c.OrphanGrace
}
