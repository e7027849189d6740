package ipam

import (
	"cmp"
	"context"
	"time"

	"github.com/ipamlocal/ipam-local/internal/netconf"
)

const (
	// waitLimit is how long the policy "wait" honours the cooldown, unless one cooldown is longer.
	// podman, nerdctl and Nomad set no limit of their own.
	waitLimit = 5 * time.Minute
	// waitStep is how often a waiting call looks again while others have the addresses that it waited for.
	waitStep = 250 * time.Millisecond
)

// waiter is the policy "wait" for one ADD. Its times are uptimes, and 0 before the first wait.
type waiter struct {
	// limit is when the ADD stops waiting, and takes the address that was released longest ago.
	limit time.Duration
	// coolsAt is when the last address that it waited for was to be free.
	coolsAt time.Duration
	// isOver is set once the limit has passed.
	isOver bool
}

// pauseAfter returns how long to sleep after a refusal, or false if the refusal stands.
func (w waiter) pauseAfter(conf *netconf.Config, r *refusal, now time.Duration) (time.Duration, bool) {
	switch {
	case conf.Policy != netconf.Wait:
		return 0, false
	case r.cause == onlyCooling && w.isOver: // those of a shared range are cooling on other nodes
		return 0, false
	case r.cause == onlyCooling:
		return max(min(r.wait, w.limitFrom(conf, now)-now), time.Millisecond), true
	case r.cause == full && w.coolsAt != 0:
		// Other waiting calls were quicker. Their containers get one more cooldown to end.
		return waitStep, now < w.coolsAt+conf.Cooldown
	}
	return 0, false
}

// limitFrom returns the limit, which the first wait sets.
func (w waiter) limitFrom(conf *netconf.Config, now time.Duration) time.Duration {
	return cmp.Or(w.limit, now+max(waitLimit, conf.Cooldown))
}

func (a *add) wait(ctx context.Context, next wait) error {
	if next.after == nil {
		return a.store.AwaitReplay(ctx, a.attachment.ID, a.conf.LockTimeout)
	}
	w := &a.waiting
	if now := a.plugin.Clock().Uptime; next.after.cause == onlyCooling {
		w.limit = w.limitFrom(a.conf, now)
		w.coolsAt = now + next.pause
	}
	a.plugin.Sleep(next.pause)
	w.isOver = a.plugin.Clock().Uptime >= w.limit
	a.shared.startAgain()
	return nil
}

// takesCooling reports whether the ADD may take an address that is still cooling, when there is no other.
func (a *add) takesCooling() bool { return a.conf.Policy == netconf.BestEffort || a.waiting.isOver }
