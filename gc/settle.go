package gc

import (
	"context"
	"errors"
	"slices"
	"time"
)

// settleTime is how long a CNI call may be half done. An ADD in flight has a file
// and no link yet. A DEL in progress has removed the file, and not yet the link.
const settleTime = 3 * time.Second

// settledSurvey is a survey for a run that will act on the wanted findings. If one of
// them could be a CNI call that is half done, it waits for the call and looks again.
func (c *Collector) settledSurvey(ctx context.Context, s scope, wanted func(*Finding) bool) *Report {
	before := c.survey(ctx, s)
	var wait time.Duration
	before.each(func(n *NetworkReport, f *Finding) {
		if wanted(f) {
			wait = max(wait, before.timeToSettle(n, f))
		}
	})
	if wait <= 0 {
		return before
	}
	if err := c.sleep(ctx, wait); err != nil {
		before.Doubt = errors.Join(before.Doubt, err)
		return before
	}
	after := c.survey(ctx, s)
	for i := range after.Networks {
		old := &before.Networks[i]
		for j := range after.Networks[i].Findings {
			f := &after.Networks[i].Findings[j]
			switch {
			case !wanted(f) || before.waitCovered(old, f, wait):
			case f.Verdict == Missing:
				f.Action = Changed
			default:
				f.Verdict, f.Reason, f.Orphan, f.Removable = Young, "made just before or during this run", false, false
			}
		}
	}
	return after
}

// timeToSettle is how much longer f could be a CNI call that is half done.
func (r *Report) timeToSettle(n *NetworkReport, f *Finding) time.Duration {
	switch {
	case f.Verdict == Missing && n.Exists:
		return settleTime - max(r.observations.now.Wall.Sub(n.changed), 0)
	case f.Reserved() && !f.provablyDead:
		return settleTime - f.Age
	}
	return 0
}

// waitCovered reports whether the survey before the wait had finding f too, and the
// wait was long enough for it.
func (r *Report) waitCovered(n *NetworkReport, f *Finding, wait time.Duration) bool {
	if f.Verdict == Missing {
		return slices.ContainsFunc(n.Findings, func(old Finding) bool { return old.Verdict == Missing && old.Addr == f.Addr && old.Owner == f.Owner })
	}
	old := n.find(f.Addr)
	return old != nil && old.Same(f.Reservation) && (old.Age+wait >= settleTime || f.provablyDead)
}
