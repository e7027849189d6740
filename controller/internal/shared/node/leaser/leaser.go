// Package leaser is a node's side of shared ranges. It passes the plugin's requests to the cluster, writes the leases that
// answer them where the plugin finds them, and returns those that the node no longer needs. Package nodeplan makes its decisions.
package leaser

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// Host is the node. [Disk] is the real one. The leaser calls its methods from one goroutine.
type Host interface {
	// Observe fills in what the node itself knows. It leaves Held nil if it cannot list the leases.
	Observe(context.Context, *nodeplan.Node) (Observed, error)
	// Show tells the plugin of the ranges. One that is not in the map is gone, and one that is nil there stays as it was.
	Show(map[ident.RangeName]*ShownRange) error
	// Take writes an unconfirmed lease. Confirm lets the plugin use it, unless the link has answered, and Drop removes it.
	Take(context.Context, nodeplan.Taking) error
	Confirm(context.Context, nodeplan.Held, probe.Answer) error
	Drop(context.Context, nodeplan.Held) error
	// Mark notes what the link has said of a lease that was confirmed earlier.
	Mark(context.Context, nodeplan.Held, probe.Answer) error
	// GiveUp removes leases, but for those that have been used since they were observed. It reports whether it removed any.
	GiveUp(context.Context, []nodeplan.Held) (bool, error)
	Reply(nodeplan.WaiterID, lease.Answer)
	// SetTrouble tells `ipam-gc check` why the leaser is out of touch, or with "" that it is not.
	SetTrouble(string)
	// Changed has a value when there may be something new to observe.
	Changed() <-chan struct{}
}

// Observed is what a look at the node brings, other than the facts for the plan.
type Observed struct {
	// Soon is when something will have changed by itself, or 0.
	Soon time.Duration
	// Newcomers are the ADDs that ask whether their pod may use a range at all.
	Newcomers map[nodeplan.WaiterID]lease.Need
}

// Link is asked who has an address. [probe.Prober] is the real one.
type Link interface {
	Ask(context.Context, probe.Question) probe.Answer
}

// ErrStartAgain means that this process can no longer see the node's files, and that a new one would.
var ErrStartAgain = errors.New("a new process must take over")

const (
	// idlePause is how often a leaser looks though nothing has told it to.
	idlePause = 5 * time.Second
	// retryPause follows an error. It is also how long an ADD waits before it is told for what.
	retryPause = 500 * time.Millisecond
)

// Leaser gets and returns the leases of one node.
type Leaser struct {
	host    Host
	link    Link
	cluster *cluster
	open    []nodeplan.Open
	// waiting has what each ADD was last told, and since when it has waited.
	waiting map[nodeplan.WaiterID]*waiter
	// shown is the version of the cluster's ranges that the plugin has been told of.
	shown int
	checks

	// background has the goroutines that wait for the API server or the link. Each hands its result to the loop as a function.
	background sync.WaitGroup
	results    chan func() error
}

type waiter struct {
	since time.Time
	told  lease.Answer
	// isLookingUp and isLookedUp are about a newcomer's namespace.
	isLookingUp, isLookedUp bool
}

// New returns one that is yet to run.
func New(node string, api objects.API, host Host, link Link) *Leaser {
	return &Leaser{
		host: host, link: link, cluster: newCluster(node, api), waiting: map[nodeplan.WaiterID]*waiter{},
		checks: newChecks(), results: make(chan func() error, 64),
	}
}

// Run works until stop ends. It then returns what is cooling or set aside, and leaves the spares for the plugin to give.
func (l *Leaser) Run(stop context.Context) error {
	ctx, cancel := context.WithCancel(context.WithoutCancel(stop)) // the last step still needs the watches
	defer l.background.Wait()
	defer cancel()
	l.cluster.start(ctx, &l.background)
	for lastErr := ""; ; {
		pause, err := l.step(ctx, false)
		if errors.Is(err, ErrStartAgain) {
			return err
		}
		if err != nil && err.Error() != lastErr {
			slog.Error("will try again", "error", err)
		}
		if lastErr = ""; err != nil {
			lastErr, pause = err.Error(), retryPause
		}
		select {
		case <-stop.Done():
			l.finish(ctx)
			return nil
		case result := <-l.results:
			l.apply(result)
		case <-l.host.Changed():
		case <-l.cluster.changed:
		case <-time.After(pause):
		}
	}
}

// finish gives the last returns a few seconds. A node that is shutting down waits no longer for a container.
func (l *Leaser) finish(ctx context.Context) {
	const patience, mostSteps = 5 * time.Second, 3
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for range mostSteps {
		if pause, err := l.step(ctx, true); pause > 0 || err != nil {
			break
		}
	}
	l.cluster.flush(ctx)
}

// later runs work in the background, and then has the loop run the function that it returns.
func (l *Leaser) later(ctx context.Context, work func() func() error) {
	l.background.Go(func() {
		select {
		case l.results <- work():
		case <-ctx.Done():
		}
	})
}

// apply runs a result, and all others that are ready, so that one look at the node does for them all.
func (l *Leaser) apply(result func() error) {
	for result != nil {
		if err := result(); err != nil {
			slog.Error("will try again", "error", err)
		}
		select {
		case result = <-l.results:
		default:
			result = nil
		}
	}
}

// step looks at the node once, and acts. It returns how long it may be until the next step.
func (l *Leaser) step(ctx context.Context, isStopping bool) (time.Duration, error) {
	// The cluster is read before the node, so the list that answers a roll call is from after that call.
	n, version := l.cluster.snapshot()
	n.Now, n.NewID, n.WasOpen, n.IsStopping = time.Now().UTC().Truncate(time.Microsecond), newID, l.open, isStopping
	observed, observeErr := l.host.Observe(ctx, &n)
	if n.Held == nil { // a lease that could not be listed must not look like one to return
		return 0, observeErr
	}
	l.cluster.noteDemand(ctx, &l.background, n, len(observed.Newcomers) > 0)
	l.host.SetTrouble(l.cluster.lastingTrouble())
	showErr := l.showRanges(n, version, len(observed.Newcomers) > 0)
	l.addWhatTheLinkSaid(&n)

	next := n.Next()
	l.open = next.Open
	l.reply(ctx, n, observed.Newcomers, next.Replies)
	isRequestStale, err := l.act(ctx, n, next)
	if isRequestStale && err == nil { // the next step follows at once, and lists the return of what was given up
		return 0, observeErr
	}
	// A step that takes leases has planned the request without them. The step after their confirmation publishes it.
	if len(next.Take) == 0 && n.InTouch {
		l.cluster.publish(next.Request)
	}
	pause := min(idlePause, l.askLinkAgain(ctx, n))
	if len(l.waiting) > 0 {
		pause = min(pause, retryPause)
	}
	if observed.Soon > 0 {
		pause = min(pause, observed.Soon)
	}
	return pause, errors.Join(observeErr, showErr, err)
}

func newID() lease.RequestID { return lease.RequestID(strings.ToLower(rand.Text())) }

// act reports whether next.Request is out of date, because a lease was given up or could not be written.
func (l *Leaser) act(ctx context.Context, n nodeplan.Node, next nodeplan.Step) (bool, error) {
	var unconfirmed []nodeplan.Held
	for _, h := range n.Held {
		if h.Readiness == nodeplan.Unconfirmed && !l.isChecking[h.Key] && n.InTouch {
			unconfirmed = append(unconfirmed, h)
		}
	}
	for _, t := range next.Take {
		if err := l.host.Take(ctx, t); err != nil {
			time.Sleep(retryPause) // else a full /run has leases asked for and returned as fast as the API server can
			return true, err
		}
		unconfirmed = append(unconfirmed, t.Held())
	}
	l.confirm(ctx, n, unconfirmed)
	gaveUp, err := l.host.GiveUp(ctx, next.GiveUp)
	return gaveUp, err
}

// reply tells each ADD what is new. One that has had no answer for a while is told who has not given it.
func (l *Leaser) reply(ctx context.Context, n nodeplan.Node, newcomers map[nodeplan.WaiterID]lease.Need, replies map[nodeplan.WaiterID]lease.Answer) {
	still := map[nodeplan.WaiterID]*waiter{}
	for _, all := range []map[nodeplan.WaiterID]lease.Need{n.Waiters, newcomers} {
		for id := range all {
			still[id] = cmp.Or(l.waiting[id], &waiter{since: time.Now()})
		}
	}
	l.waiting = still
	for id, w := range l.waiting {
		answer := replies[id]
		if need, isNew := newcomers[id]; isNew {
			answer = l.admit(ctx, n, w, need)
		}
		if answer.Outcome == "" && time.Since(w.since) >= retryPause {
			answer = lease.Answer{Outcome: lease.Waiting, Message: l.describeSilence(n, id)}
		}
		if answer.Outcome != "" && answer != w.told {
			l.host.Reply(id, answer)
			w.told = answer
		}
	}
}

// describeSilence blames the monitor only once the API server has taken the request, and has nothing more to confirm.
func (l *Leaser) describeSilence(n nodeplan.Node, id nodeplan.WaiterID) string {
	const blame = "the API server did not answer ipam-leaser: "
	if err := l.cluster.trouble(); err != nil {
		return blame + err.Error()
	}
	for _, o := range l.open {
		isWritten := slices.ContainsFunc(n.Written.Spec.Open, func(ask v1alpha1.Ask) bool { return ask.ID == o.ID })
		if o.Waiter == id && isWritten {
			return "ipam-monitor did not answer; run: kubectl ipam check"
		}
	}
	if l.confirmErr != nil {
		return blame + l.confirmErr.Error()
	}
	return blame + "it is slow"
}
