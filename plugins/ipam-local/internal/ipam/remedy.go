package ipam

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

const (
	// earlyLookTimeout is for a look that the pod does not need.
	earlyLookTimeout = 2 * time.Second
	// turnTimeout is how long an ADD waits for the sweeps of others.
	turnTimeout = time.Minute
	// waitLimit is how long the policy "wait" keeps a call, unless one cooldown is longer. podman,
	// nerdctl and Nomad set no limit of their own, and give up on a container whose ADD fails.
	waitLimit = 5 * time.Minute
	// waitStep is how often a waiting call looks again while others have the addresses that it waited for.
	waitStep = 250 * time.Millisecond
)

var (
	errNeedsSweep = errors.New("a range set has nothing free, and may have dead reservations")
	errOutdated   = errors.New("another sandbox took the address after the kernel was asked")
)

// needsExamination is a try that met an address which only a close look can clear.
type needsExamination struct {
	// suspects are the reservations whose death would change the choice.
	suspects []store.Reservation
}

func (*needsExamination) Error() string { return "an address may be in use" }

// remedy does what may let the next try succeed. If there is nothing, it returns the call's error.
func (a *add) remedy(ctx context.Context, obstacle error) (err error) {
	doubt, needsLook := errors.AsType[*needsExamination](obstacle)
	refused, isRefusal := errors.AsType[*refusal](obstacle)
	switch {
	case needsLook:
		isSuspect := func(r store.Reservation) bool { return slices.ContainsFunc(doubt.suspects, r.Same) }
		a.examined, err = a.healer.Examine(ctx, a.owner, a.netns.Path, isSuspect)
	case errors.Is(obstacle, errNeedsSweep):
		a.examined, a.sweptAt = nil, a.Clock().Uptime
		err = a.sweep(ctx, a.healer, a.sweptAt, turnTimeout)
	case errors.Is(obstacle, errOutdated), isRefusal && a.wait(refused):
		a.examined, a.sweptAt = nil, 0
	case isRefusal:
		return refused.because(a.lookErr)
	default:
		return obstacle
	}
	if _, stuck := errors.AsType[*store.LockTimeoutError](err); stuck {
		return err
	}
	a.lookErr = errors.Join(a.lookErr, err)
	return nil
}

// wait sleeps until an address may have cooled, and reports whether it did. If other waiting
// calls were quicker, it gives their containers one more cooldown to end.
func (a *add) wait(refused *refusal) bool {
	now, pause := a.Clock().Uptime, refused.wait
	switch {
	case a.conf.Policy != netconf.Wait:
		return false
	case refused.cause == onlyCooling:
		a.coolsAt = now + pause
	case refused.cause == full && a.coolsAt != 0 && now < a.coolsAt+a.conf.Cooldown:
		pause = waitStep
	default:
		return false
	}
	if a.waitingSince == 0 {
		a.waitingSince = now
	}
	if now+pause > a.waitingSince+max(waitLimit, a.conf.Cooldown) {
		return false
	}
	a.Sleep(pause)
	return true
}

// sweep frees the provably dead reservations of other attachments. Concurrent ADDs
// take turns, and each skips its look if another's began after the uptime since.
func (a *add) sweep(ctx context.Context, h gc.Healer, since, wait time.Duration) error {
	return a.store.Exclusively(ctx, store.Reclaiming, wait, func() error {
		if a.store.StartedAfter(store.Reclaiming, since) {
			return nil
		}
		defer a.store.NoteStart(store.Reclaiming, a.Clock())
		return h.Reclaim(ctx, func(r store.Reservation) bool { return r.Owner != a.owner })
	})
}

// reclaimEarly frees dead reservations before a range set runs out, so that they have
// cooled when they are needed. It does so at most once in a third of the cooldown.
func (a *add) reclaimEarly(ctx context.Context) {
	since := a.Clock().Uptime - a.conf.Cooldown/3
	if a.store.StartedAfter(store.Reclaiming, since) {
		return
	}
	unavailable, _ := a.store.Addresses()
	for _, stamp := range a.store.Cooling(a.conf.Cooldown).Stamps() {
		unavailable = append(unavailable, stamp.Addr)
	}
	slices.SortFunc(unavailable, netip.Addr.Compare)
	unavailable = slices.Compact(unavailable)
	if slices.ContainsFunc(a.conf.Sets,
		func(set iprange.Set) bool { return isCrowded(set, count(unavailable, set.Usable)) }) {
		h := a.healer
		h.Collector.LookTimeout, h.Collector.LockTimeout = earlyLookTimeout, min(earlyLookTimeout, a.conf.LockTimeout)
		_ = a.sweep(ctx, h, since, 0) // the pod has its addresses, and a full range would try again
	}
}

// isCrowded reports whether under a quarter of set is left.
func isCrowded(set iprange.Set, unavailable int) bool {
	return float64(unavailable) > 0.75*set.Capacity()
}

func count(addrs []netip.Addr, test func(netip.Addr) bool) (n int) {
	for _, addr := range addrs {
		if test(addr) {
			n++
		}
	}
	return n
}
