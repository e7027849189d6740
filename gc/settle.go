package gc

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// settleTime is how long a CNI call may be half done. An ADD in flight has a file and
// no interface yet. A DEL in progress has removed the file, and not yet the interface.
const settleTime = 3 * time.Second

// settledSurvey is a survey for a run that will act on the wanted findings. If one of
// them could be a CNI call that is half done, it waits for the call and looks again.
func (c *Collector) settledSurvey(ctx context.Context, s scope, wanted func(*Finding) bool) *Report {
	before := c.survey(ctx, s)
	for n, f := range before.Findings() {
		switch {
		case !wanted(f):
		case f.Verdict == Missing && n.Exists:
			s.waited = max(s.waited, settleTime-max(before.seen.now.Wall.Sub(n.changed), 0))
		case f.Reserved() && f.ground != provablyDead:
			s.waited = max(s.waited, settleTime-f.Age)
		}
	}
	if s.waited <= 0 {
		return before
	}
	if err := c.sleep(ctx, s.waited); err != nil {
		before.QueryErr = errors.Join(before.QueryErr, err)
		return before
	}
	s.earlier = before
	after := c.survey(ctx, s)
	for i, n := range after.Networks {
		for j, f := range n.Findings {
			same := func(old Finding) bool {
				return old.Verdict == Missing && old.Addr == f.Addr && old.Owner == f.Owner
			}
			if f.Verdict == Missing && !slices.ContainsFunc(before.Networks[i].Findings, same) {
				n.Findings[j].Action = Changed
			}
		}
	}
	return after
}

// timeToSettle is the age below which r may be an ADD in flight. It is 0 if the wait
// covered r, since a file whose mtime lies in the future never ages.
func (s scope) timeToSettle(network int, r store.Reservation) time.Duration {
	if s.earlier == nil {
		return 0
	}
	if old := s.earlier.Networks[network].find(r.Addr); old != nil && old.Same(r) && old.Age+s.waited >= settleTime {
		return 0
	}
	return settleTime
}
