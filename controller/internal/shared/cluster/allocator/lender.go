// Package allocator is the allocator of shared ranges. It keeps a [lending.View] up to date, and takes the steps that the
// view asks for. It runs in the monitor while that leads, though two at once would do no harm.
package allocator

import (
	"context"
	"errors"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

const (
	// Steps that pods wait for, and the others, have a limit each on how many are under way.
	mostUrgent, mostOthers = 64, 16
	// retryPause follows a step that has failed, and laterPause one that must wait for a pod to end.
	retryPause, laterPause = 300 * time.Millisecond, 5 * time.Second
	// tick is how often it plans though nothing has changed, since recalls and set-aside addresses run out.
	tick = time.Second
	// idleTidy is the same for the plan that reads every lease.
	idleTidy = 10 * time.Second
	// longestSleep is how long the process may have been stopped before it distrusts all that it has heard.
	longestSleep = 5 * time.Second
)

// Lender is yet to run when [New] returns it.
type Lender struct {
	api lending.API
	// leads reports whether no other monitor can have begun.
	leads func() bool
	wake  chan struct{}

	mu   sync.Mutex
	view *lending.View
	// broken has the kinds whose watch is not running.
	broken map[string]bool
	// isDirty is whether the view has changed since it was last tidied.
	isDirty bool
	// busy has the subjects of the steps that are under way, or that must not be repeated yet.
	busy           map[string]bool
	urgent, others int
	endings        endings
	// reports has what each agent last said, for as long as the view has taken it in unchanged.
	reports  map[string]*lease.Report
	statuses map[ident.RangeName]lending.RangeStatus
	// followPools starts their watch, once a range needs it.
	followPools func()
}

// New takes the right to write from leads.
func New(api lending.API, leads func() bool) *Lender {
	l := &Lender{
		api: api, leads: leads, wake: make(chan struct{}, 1), view: lending.NewView(),
		broken: map[string]bool{}, busy: map[string]bool{}, endings: endings{}, reports: map[string]*lease.Report{},
	}
	l.view.PoolsErr = errors.New("its IPPools have yet to be listed")
	return l
}

// update changes the view, and has it planned for.
func (l *Lender) update(change func()) {
	l.mu.Lock()
	change()
	l.isDirty = true
	l.mu.Unlock()
	l.poke()
}

func (l *Lender) poke() {
	select {
	case l.wake <- struct{}{}:
	default: // it is awake already
	}
}

// Run works until ctx ends.
func (l *Lender) Run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	l.follow(ctx, &running)
	var tidiedAt, tidyFrom time.Time
	for planned := time.Now(); ctx.Err() == nil; {
		l.mu.Lock()
		now := time.Now()
		if now.Sub(planned) > longestSleep && !l.view.ListedAt.IsZero() {
			l.view.ListedAt = now
		}
		planned = now
		pause := tick
		if l.leads() {
			l.start(ctx, &running, l.view.Serve(now))
		}
		switch isDue := l.isDirty || now.Sub(tidiedAt) > idleTidy; {
		case isDue && now.Before(tidyFrom):
			pause = min(pause, tidyFrom.Sub(now))
		case isDue && l.leads() && !l.view.AwaitsAgents(now):
			l.tidy(ctx, &running, now)
			// Tidying takes a tenth of the time at most, however many leases there are.
			tidiedAt, tidyFrom = now, now.Add(max(10*time.Since(now), 50*time.Millisecond))
		}
		l.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-l.wake:
		case <-time.After(pause):
		}
	}
	return nil
}

func (l *Lender) tidy(ctx context.Context, running *sync.WaitGroup, now time.Time) {
	var steps []lending.Step
	steps, l.statuses = l.view.Tidy(now)
	l.isDirty = false
	l.start(ctx, running, steps)
	l.endings.prune(now)
}

// start is called with l.mu held. A step that it leaves out comes up again in a later plan.
func (l *Lender) start(ctx context.Context, running *sync.WaitGroup, steps []lending.Step) {
	for _, step := range steps {
		count, most := &l.urgent, mostUrgent
		if !isUrgent(step) {
			count, most = &l.others, mostOthers
		}
		if *count >= most || l.busy[step.Subject()] || !l.prepare(step) {
			continue
		}
		*count++
		l.busy[step.Subject()] = true
		running.Go(func() {
			apply, err := l.take(ctx, step)
			l.update(func() {
				*count--
				if err == nil {
					apply()
				}
			})
			l.rest(ctx, step, err)
			l.update(func() {
				delete(l.busy, step.Subject())
				if err != nil {
					l.takeBack(step)
				}
			})
		})
	}
}

func isUrgent(step lending.Step) bool {
	switch step.(type) {
	case lending.SetState, lending.DropRequest, lending.Forget:
		return false
	default:
		return true
	}
}

// rest waits until a step with the same subject may be taken.
func (l *Lender) rest(ctx context.Context, step lending.Step, err error) {
	var pause time.Duration
	switch _, isStatus := step.(lending.SetStatus); {
	case errors.Is(err, errNotYet):
		pause = laterPause
	case err != nil:
		pause = retryPause
		if !isLostRace(err) && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "will try again", "step", step.Subject())
		}
	case isStatus: // every leaser watches the ranges
		l.mu.Lock()
		pause = max(time.Second, time.Duration(len(l.view.Requests))*10*time.Millisecond)
		l.mu.Unlock()
	}
	select {
	case <-ctx.Done():
	case <-time.After(pause):
	}
}
