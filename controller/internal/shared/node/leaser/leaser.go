// Package leaser keeps one node's leases. It passes the plugin's requests to the cluster, writes the leases that
// answer them where the plugin finds them, and returns those that the node no longer needs.
package leaser

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// Host is the node. [Disk] is the real one.
type Host interface {
	// Observe fills in the node's identity, holdings, traces, waiters and spares. It returns how soon
	// something will have changed by itself, or 0.
	Observe(context.Context, *lending.Node) (time.Duration, error)
	// Take writes an unconfirmed lease. Confirm lets the plugin use it, and Drop removes it.
	Take(context.Context, lending.Taking) error
	Confirm(context.Context, lending.Holding) error
	Drop(context.Context, lending.Holding) error
	// GiveUp removes leases, but for those that have been used since they were observed. It reports whether it removed any.
	GiveUp(context.Context, []lending.Holding) (bool, error)
	Reply(lending.WaiterID, lease.Answer)
	// Changed has a value when there may be something new to observe.
	Changed() <-chan struct{}
}

// ErrStartAgain means that this process can no longer see the node's files, and that a new one would.
var ErrStartAgain = errors.New("a new process must take over")

const (
	// idlePause is how often a leaser looks though nothing has told it to.
	idlePause = 5 * time.Second
	// retryPause follows an error. It is also how long an ADD waits before it is told for what.
	retryPause = 500 * time.Millisecond
)

// Leaser is one node's.
type Leaser struct {
	host    Host
	cluster *cluster
	open    []lending.Open
	// waiting has what each ADD was last told, and since when it has waited.
	waiting map[lending.WaiterID]waiter
}

type waiter struct {
	since time.Time
	told  lease.Answer
}

// New returns one that is yet to run.
func New(node string, api lending.API, host Host) *Leaser {
	return &Leaser{host: host, cluster: newCluster(node, api)}
}

// Run works until ctx ends. It leaves the leases as they are then, so the plugin goes on giving the spares.
func (l *Leaser) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	l.cluster.start(ctx, &running)
	for lastErr := ""; ; {
		pause, err := l.step(ctx)
		if errors.Is(err, ErrStartAgain) {
			return err
		}
		if err != nil && err.Error() != lastErr && ctx.Err() == nil {
			slog.Error("will try again", "error", err)
		}
		lastErr = ""
		if err != nil {
			lastErr, pause = err.Error(), retryPause
		}
		select {
		case <-ctx.Done():
			return nil
		case <-l.host.Changed():
		case <-l.cluster.changed:
		case <-time.After(pause):
		}
	}
}

// step returns how long it may be until the next.
func (l *Leaser) step(ctx context.Context) (time.Duration, error) {
	n := l.cluster.snapshot()
	n.Now, n.NewID, n.Open = time.Now().UTC().Truncate(time.Microsecond), newID, l.open
	soon, observeErr := l.host.Observe(ctx, &n)
	if n.Held == nil { // a lease that could not be listed must not look like one to return
		return 0, observeErr
	}
	next := n.Next()
	l.open = next.Open
	l.reply(n, next.Replies)

	hasChanged, err := l.act(ctx, n, next)
	if hasChanged && err == nil {
		return 0, observeErr
	}
	if len(next.Take) == 0 {
		l.cluster.publish(next.Request)
	}
	pause := idlePause
	if len(n.Waiters) > 0 {
		pause = retryPause
	}
	if soon > 0 {
		pause = min(pause, soon)
	}
	return pause, errors.Join(observeErr, err)
}

func newID() lease.RequestID { return lease.RequestID(strings.ToLower(rand.Text())) }

// act reports whether the node's leases have changed.
func (l *Leaser) act(ctx context.Context, n lending.Node, next lending.NodeStep) (bool, error) {
	var unconfirmed []lending.Holding
	for _, h := range n.Held {
		if h.Unconfirmed {
			unconfirmed = append(unconfirmed, h)
		}
	}
	for _, t := range next.Take {
		if err := l.host.Take(ctx, t); err != nil {
			time.Sleep(retryPause) // else a full /run has leases asked for and returned as fast as the API server can
			return true, err
		}
		unconfirmed = append(unconfirmed, lending.Holding{Key: t.Lease.Key(), Network: t.Lease.Spec.Network, Request: t.Lease.Spec.Request})
	}
	confirmErr := l.confirm(ctx, unconfirmed)
	gaveUp, err := l.host.GiveUp(ctx, next.GiveUp)
	return gaveUp || len(unconfirmed) > 0, errors.Join(confirmErr, err)
}

// confirm asks the API server about each lease after it has been written. A watch could be showing one that a restore of
// etcd has wiped out, and that the allocator has given to another node since it last heard from this node's agent.
func (l *Leaser) confirm(ctx context.Context, holdings []lending.Holding) error {
	const atOnce, patience = 16, 5 * time.Second
	asking, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	live := make([]*lending.IPAMLease, len(holdings))
	errs := make([]error, len(holdings))
	var calls errgroup.Group
	calls.SetLimit(atOnce)
	for i, h := range holdings {
		calls.Go(func() error {
			live[i], errs[i] = l.cluster.api.Leases.Get(asking, h.ObjectName())
			return nil
		})
	}
	_ = calls.Wait() // none fails
	for i, h := range holdings {
		if h.IsConfirmedBy(live[i], l.cluster.node) {
			errs[i] = l.host.Confirm(ctx, h)
		} else if errs[i] == nil || apierrors.IsNotFound(errs[i]) {
			errs[i] = l.host.Drop(ctx, h)
		}
	}
	return errors.Join(errs...)
}

// reply tells each ADD what is new. One that has had no answer for a while is told who has not given it.
func (l *Leaser) reply(n lending.Node, replies map[lending.WaiterID]lease.Answer) {
	now := map[lending.WaiterID]waiter{}
	for id := range n.Waiters {
		w, isKnown := l.waiting[id]
		if !isKnown {
			w.since = time.Now()
		}
		answer, isAnswered := replies[id]
		if !isAnswered && time.Since(w.since) >= retryPause {
			answer = lease.Answer{Outcome: lease.Waiting, Message: l.cluster.describeSilence()}
		}
		if answer.Outcome != "" && answer != w.told {
			l.host.Reply(id, answer)
			w.told = answer
		}
		now[id] = w
	}
	l.waiting = now
}
