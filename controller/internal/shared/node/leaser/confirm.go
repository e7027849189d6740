package leaser

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file has the two checks between taking a lease and letting ADD have it: of the API server, and of the link.

// probeEvery is how often the link is asked about a spare, or about an address that is occupied.
const probeEvery = time.Minute

// checks is what the leaser remembers of them. A new process asks the link about every spare again.
type checks struct {
	// isChecking has the leases for which a goroutine is at work.
	isChecking map[v1alpha1.Key]bool
	// nextProbe is when each is due. silentSince is when an occupied one was first not answered for.
	nextProbe, silentSince map[v1alpha1.Key]time.Time
	vacated                map[v1alpha1.Key]bool
	unprobed               map[lease.Network]string
	// confirmErr is why the last confirmation has failed, or nil.
	confirmErr error
}

func newChecks() checks {
	return checks{
		isChecking: map[v1alpha1.Key]bool{}, nextProbe: map[v1alpha1.Key]time.Time{}, silentSince: map[v1alpha1.Key]time.Time{},
		vacated: map[v1alpha1.Key]bool{}, unprobed: map[lease.Network]string{},
	}
}

// confirm checks each lease in the background, against the API server and the link, and then has the loop settle it.
// Its file must be written first. A watch could be showing a lease that a restore of etcd has wiped out,
// and that the monitor has given to another node since it last had this node's list.
func (l *Leaser) confirm(ctx context.Context, n nodeplan.Node, all []nodeplan.Held) {
	const mostAtOnce = 100
	for batch := range slices.Chunk(all, mostAtOnce) {
		// One read does for the batch. It begins now, so that it runs while the link is being asked.
		live := sync.OnceValues(func() ([]*v1alpha1.IPAMLease, error) { return l.readLeases(ctx, n, batch) })
		l.background.Go(func() { _, _ = live() })
		for _, h := range batch {
			l.isChecking[h.Key] = true
			question, isAsked := questionAbout(n, h)
			l.later(ctx, func() func() error {
				result := checked{wasAsked: isAsked}
				if isAsked {
					result.answer = l.link.Ask(ctx, question)
				}
				result.live, result.err = live()
				if result.err != nil {
					time.Sleep(retryPause)
				}
				return func() error { return l.settle(ctx, n, h, result) }
			})
		}
	}
}

// checked is what the two checks have found of a lease.
type checked struct {
	// live are the leases that the API server has, unless err says why they could not be read.
	live []*v1alpha1.IPAMLease
	err  error
	// answer is the link's, if that was asked.
	answer   probe.Answer
	wasAsked bool
}

// settle opens a lease to ADD, marks it as occupied, or drops it. After an error it stays unconfirmed, and is checked again.
func (l *Leaser) settle(ctx context.Context, n nodeplan.Node, h nodeplan.Held, result checked) error {
	delete(l.isChecking, h.Key)
	l.confirmErr = result.err
	if result.err != nil {
		return result.err
	}
	if !n.IsConfirmedBy(h, result.live) {
		return l.host.Drop(ctx, h)
	}
	if result.wasAsked {
		l.noteAnswer(h, result.answer)
	}
	return l.host.Confirm(ctx, h, result.answer)
}

// readLeases returns the leases of the batch's addresses, in every range.
//
// The list comes from the API server's cache, since a current one can cost it a read of every lease. That is enough:
// it is no older than the newest of ours, so it has any rival that was made before them. One read from etcd itself,
// of that newest lease, shows that the cache is not from before a restore.
func (l *Leaser) readLeases(ctx context.Context, n nodeplan.Node, batch []nodeplan.Held) ([]*v1alpha1.IPAMLease, error) {
	var (
		newest    *v1alpha1.IPAMLease
		addresses []string
	)
	for _, h := range batch {
		seen := n.Leases[h.Key]
		if seen == nil {
			continue
		}
		addresses = append(addresses, v1alpha1.AddressText(h.Addr()))
		if newest == nil || resource.IsOlder(newest, seen) {
			newest = seen
		}
	}
	if newest == nil {
		return nil, nil
	}
	leases := l.cluster.api.Leases
	var (
		stored    *v1alpha1.IPAMLease
		storedErr error
		reading   sync.WaitGroup
	)
	reading.Go(func() { stored, storedErr = leases.Get(ctx, newest.Name) })
	live, err := leases.Labelled(v1alpha1.AddressLabel + " in (" + strings.Join(addresses, ",") + ")").NotOlderThan(newest.ResourceVersion).List(ctx)
	reading.Wait()
	if apierrors.IsNotFound(storedErr) || (storedErr == nil && stored.UID != newest.UID) {
		return nil, nil
	}
	if err := errors.Join(storedErr, err); err != nil {
		return nil, err
	}
	// A lease of a monitor of release 1.1 has no label, so the list lacks it. Only the one that was read by name is then confirmed,
	// and the others are dropped and asked for again.
	return append(live, stored), nil
}

// questionAbout reports false if the link must not be asked. A switch may still answer for a pod of ours, and a migrating guest does.
func questionAbout(n nodeplan.Node, h nodeplan.Held) (probe.Question, bool) {
	r, l := n.Ranges[h.Range], n.Leases[h.Key]
	if !r.Probes() || r.SetOf(h.Addr()) < 0 || h.EchoUntil.After(n.Now) || (l != nil && len(l.Spec.Targets) > 0) {
		return probe.Question{}, false
	}
	part, _ := r.Sets[r.SetOf(h.Addr())].RangeOf(h.Addr())
	_, isAwaited := n.Waiters[h.Waiter]
	return probe.Question{
		Link: n.Wirings[h.Network].Link, Addr: h.Addr(), Subnet: part.Subnet,
		IsAwaited: isAwaited, HasPod: h.WasUsed && !n.Traces[h.Key].IsFree(),
	}, true
}

func (l *Leaser) noteAnswer(h nodeplan.Held, answer probe.Answer) {
	if !answer.IsPutOff {
		l.nextProbe[h.Key], l.unprobed[h.Network] = time.Now().Add(probeEvery), answer.Doubt
	}
}

// askLinkAgain asks about the spares and the occupied addresses that are due, and about any that a pod got unasked.
// It returns how soon the next is due.
func (l *Leaser) askLinkAgain(ctx context.Context, n nodeplan.Node) time.Duration {
	soonest := probeEvery
	for _, h := range n.Held {
		isWatched := h.Occupant != "" || (h.Readiness == nodeplan.Usable && (h.NeedsProbe || n.Traces[h.Key].IsFree()))
		if !isWatched || l.isChecking[h.Key] || h.Readiness == nodeplan.Vacated {
			continue
		}
		// While an ADD waits, its pod may begin to answer at any moment.
		question, isAsked := questionAbout(n, h)
		if wait := time.Until(l.nextProbe[h.Key]); !isAsked || question.IsAwaited {
			continue
		} else if wait > 0 {
			soonest = min(soonest, wait)
			continue
		}
		l.isChecking[h.Key] = true
		cooldown := n.Ranges[h.Range].Cooldown
		l.later(ctx, func() func() error {
			answer := l.link.Ask(ctx, question)
			return func() error { return l.markAnswer(ctx, h, answer, cooldown) }
		})
	}
	return soonest
}

// markAnswer lets an occupied address go back once it has been silent twice, a cooldown apart.
func (l *Leaser) markAnswer(ctx context.Context, h nodeplan.Held, answer probe.Answer, cooldown time.Duration) error {
	delete(l.isChecking, h.Key)
	if answer.IsPutOff {
		return nil
	}
	l.noteAnswer(h, answer)
	since, wasSilent := l.silentSince[h.Key]
	switch {
	case answer.HasFailed && h.Occupant != "": // the occupant was not asked, so it has not been silent
		delete(l.silentSince, h.Key)
	case h.Readiness != nodeplan.Occupied || answer.Occupant != "":
		delete(l.silentSince, h.Key)
		return l.host.Mark(ctx, h, answer)
	case !wasSilent:
		l.silentSince[h.Key], l.nextProbe[h.Key] = time.Now(), time.Now().Add(min(cooldown, probeEvery))
	case time.Since(since) >= cooldown:
		l.vacated[h.Key] = true
	}
	return nil
}

// addWhatTheLinkSaid completes n, and forgets the leases that the node no longer holds.
func (l *Leaser) addWhatTheLinkSaid(n *nodeplan.Node) {
	isGone := func(key v1alpha1.Key, _ time.Time) bool { _, isHeld := n.Held[key]; return !isHeld }
	maps.DeleteFunc(l.nextProbe, isGone)
	maps.DeleteFunc(l.silentSince, isGone)
	for key := range l.vacated {
		h, isHeld := n.Held[key]
		if !isHeld {
			delete(l.vacated, key)
			continue
		}
		h.Readiness = nodeplan.Vacated
		n.Held[key] = h
	}
	n.Unprobed = l.unprobed
}
