package ipam

import (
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

// pause returns how long to sleep after a refusal, or false if the refusal stands.
func (w *waiter) pause(conf *netconf.Config, r *refusal, now time.Duration) (time.Duration, bool) {
	switch {
	case conf.Policy != netconf.Wait:
		return 0, false
	case r.cause == onlyCooling && w.isOver: // those of a shared range are cooling on other nodes
		return 0, false
	case r.cause == onlyCooling:
		if w.limit == 0 {
			w.limit = now + max(waitLimit, conf.Cooldown)
		}
		pause := max(min(r.wait, w.limit-now), time.Millisecond)
		w.coolsAt = now + pause
		return pause, true
	case r.cause == full && w.coolsAt != 0:
		// Other waiting calls were quicker. Their containers get one more cooldown to end.
		return waitStep, now < w.coolsAt+conf.Cooldown
	}
	return 0, false
}
