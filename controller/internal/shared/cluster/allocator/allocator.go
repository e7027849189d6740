// Package allocator is the cluster's side of shared ranges. It keeps a [clusterplan.View] up to date, and takes the steps
// that the view asks for. It runs in the monitor while that leads, though two at once would do no harm.
package allocator

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/clusterplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

const (
	// Urgent steps, and the others, have a limit each on how many are under way.
	mostUrgent, mostOthers = 32, 8
	// retryPause follows a step that has failed, and laterPause one that must wait for a pod to end.
	retryPause, laterPause = 300 * time.Millisecond, 5 * time.Second
	// betweenPodReads is the mean time between two steps that read Pods in vain, however many there are.
	betweenPodReads = 50 * time.Millisecond
	// tick is how often it plans though nothing has changed, since calls, recalls and cooldowns run out.
	tick = time.Second
	// headStart is how long tidying is put off while an urgent step is under way. In all, it is put off for a tick at most.
	headStart = 50 * time.Millisecond
	// idleTidy is how often it tidies, which reads every lease, though nothing has changed.
	idleTidy = 10 * time.Second
	// longestSleep is how long the process may have been stopped before it distrusts all that it has heard.
	longestSleep = 5 * time.Second
)

// Options are what an allocator needs from its process.
type Options struct {
	Client rest.Interface
	// Namespace has the agents' DaemonSets.
	Namespace string
	// Leads reports whether no other monitor can have begun.
	Leads  func() bool
	Events events.EventRecorder
}

// Allocator grants and deletes the leases of all shared ranges.
type Allocator struct {
	Options
	api     objects.API
	wake    chan struct{}
	running sync.WaitGroup

	// mu guards the rest.
	mu   sync.Mutex
	view *clusterplan.View
	// broken has the kinds whose watch is not running, and that no lease is made without.
	broken map[string]bool
	// brokenSince is when a plan first found any, or the zero Time.
	brokenSince time.Time
	// dirtiedAt is when the view first changed after it was last tidied, or the zero Time.
	dirtiedAt time.Time
	// busy has, by subject, the steps that are under way, or that must not be repeated yet.
	busy           map[string]clusterplan.Step
	urgent, others int
	// podsDueAt has, by subject, when tidying may again read pods that still had their address.
	podsDueAt map[string]time.Time
	reports   map[ident.RangeName]clusterplan.Report
	// tidiedAt is when the last tidying was, and tidyFrom when the next may be.
	tidiedAt, tidyFrom time.Time
	// nodeCount is how many there were when they were last listed.
	nodeCount int
	optional
}

// New returns one that knows nothing of the cluster yet.
func New(options Options) *Allocator {
	return &Allocator{
		Options: options, api: objects.New(options.Client), wake: make(chan struct{}, 1),
		view:   clusterplan.NewView(func() string { return strings.ToLower(rand.Text()) }),
		broken: map[string]bool{}, busy: map[string]clusterplan.Step{}, podsDueAt: map[string]time.Time{},
	}
}

// update changes the view, and has it planned for.
func (a *Allocator) update(change func()) {
	a.updateIf(func() bool { change(); return true })
}

// updateIf is update for a change that reports whether it has changed anything.
func (a *Allocator) updateIf(change func() bool) {
	a.mu.Lock()
	isNews := change()
	if isNews {
		a.dirtiedAt = cmp.Or(a.dirtiedAt, time.Now())
	}
	a.mu.Unlock()
	if !isNews {
		return
	}
	select {
	case a.wake <- struct{}{}:
	default: // it is awake already
	}
}

// Run works until ctx ends.
func (a *Allocator) Run(ctx context.Context) error {
	a.follow(ctx)
	for last := time.Now(); ctx.Err() == nil; {
		a.mu.Lock()
		now := time.Now()
		if now.Sub(last) > longestSleep {
			a.view.Slept()
		}
		pause, serveTook := a.plan(ctx, now)
		last = time.Now()
		a.mu.Unlock()
		// With many pods waiting, each plan then has more news to go by, and the steps get the processor.
		time.Sleep(2 * serveTook)
		select {
		case <-ctx.Done():
		case <-a.wake:
		case <-time.After(pause):
		}
	}
	a.running.Wait()
	a.sayStopped()
	return nil
}

// plan starts what the view asks for. It returns how soon it must be called again, and how long the serving took.
func (a *Allocator) plan(ctx context.Context, now time.Time) (pause, serveTook time.Duration) {
	if !a.Leads() {
		return tick, 0
	}
	if a.view.Advance(now) {
		a.dirtiedAt = cmp.Or(a.dirtiedAt, now)
	}
	a.showBrokenWatches(ctx, now)
	a.startReading(ctx)
	a.followVMs(ctx)
	a.start(ctx, a.view.Serve(now))
	serveTook = time.Since(now)
	return a.tidyIfDue(ctx, now), serveTook
}

// tidyIfDue starts the steps that no pod waits for. It returns how soon it must be called again.
func (a *Allocator) tidyIfDue(ctx context.Context, now time.Time) time.Duration {
	// The urgent steps get the API server first.
	soon := now.Add(headStart)
	if a.urgent > 0 && soon.After(a.tidyFrom) && now.Sub(a.dirtiedAt) < tick {
		a.tidyFrom = soon
	}
	isDue := !a.dirtiedAt.IsZero() || !a.view.IsServing() || now.Sub(a.tidiedAt) > idleTidy
	if !isDue {
		return tick
	}
	if now.Before(a.tidyFrom) {
		return min(tick, a.tidyFrom.Sub(now))
	}
	began := time.Now()
	var steps []clusterplan.Step
	steps, a.reports = a.view.Tidy(now)
	a.dirtiedAt = time.Time{}
	maps.DeleteFunc(a.podsDueAt, func(_ string, at time.Time) bool { return at.Before(now) })
	isPutOff := func(step clusterplan.Step) bool { return onlyAwaitsPods(step) && !a.podsDueAt[step.Subject()].IsZero() }
	a.start(ctx, slices.DeleteFunc(steps, isPutOff))
	// Tidying takes a tenth of the time at most, however many leases there are.
	a.tidiedAt = now
	a.tidyFrom = now.Add(max(10*time.Since(began), 50*time.Millisecond))
	return tick
}

// start is called with a.mu held. A step that it leaves out comes up again in a later plan.
func (a *Allocator) start(ctx context.Context, steps []clusterplan.Step) {
	for _, step := range steps {
		count, most := &a.urgent, mostUrgent
		if !isUrgent(step) {
			count, most = &a.others, mostOthers
		}
		if *count >= most || a.busy[step.Subject()] != nil {
			continue
		}
		if step = a.view.Begin(step); step == nil {
			continue
		}
		*count++
		a.busy[step.Subject()] = step
		a.running.Go(func() { a.take(ctx, step, count) })
	}
}

// isUrgent is false only for the steps that can be put off for any time.
func isUrgent(step clusterplan.Step) bool {
	switch step.(type) {
	case clusterplan.Show, clusterplan.EndDuplicate, clusterplan.DropRequest, clusterplan.Forget, clusterplan.DropCall:
		return false
	default:
		return true
	}
}

// onlyAwaitsPods reports whether a step reads Pods in vain for as long as they run.
func onlyAwaitsPods(step clusterplan.Step) bool {
	switch s := step.(type) {
	case clusterplan.Release:
		return s.Fence == nil && len(s.Unless) > 0
	case clusterplan.Recheck, clusterplan.EndDuplicate:
		return true
	default:
		return false
	}
}

// take makes a step's write, and frees its place under count. Its subject stays busy for as long as the step must not be repeated.
func (a *Allocator) take(ctx context.Context, step clusterplan.Step, count *int) {
	outcome, err := step.Take(ctx, cluster{a.api})
	a.report(ctx, step, err)
	pause := a.pauseAfter(step, err)
	if _, isGrant := step.(clusterplan.Grant); isGrant { // or its request would be tried with one address after another
		sleep(ctx, pause)
		pause = 0
	}
	a.update(func() {
		*count--
		a.view.Finish(step, outcome, err, time.Now())
		if errors.Is(err, clusterplan.ErrNotYet) && onlyAwaitsPods(step) {
			a.podsDueAt[step.Subject()] = time.Now().Add(time.Duration(len(a.podsDueAt)) * betweenPodReads)
		}
		if pause == 0 {
			delete(a.busy, step.Subject())
		}
	})
	if pause > 0 {
		sleep(ctx, pause)
		a.update(func() { delete(a.busy, step.Subject()) })
	}
}

func (a *Allocator) pauseAfter(step clusterplan.Step, err error) time.Duration {
	switch _, isStatus := step.(clusterplan.SetStatus); {
	case errors.Is(err, clusterplan.ErrNotYet):
		return laterPause
	case err != nil:
		return retryPause
	case isStatus:
		// Every leaser watches the ranges, and one lease changes the counts of all that overlap.
		a.mu.Lock()
		defer a.mu.Unlock()
		return max(time.Second, time.Duration(a.nodeCount)*10*time.Millisecond, time.Duration(a.busyStatuses())*200*time.Millisecond)
	}
	return 0
}

// busyStatuses is called with a.mu held.
func (a *Allocator) busyStatuses() (count int) {
	for _, step := range a.busy {
		if _, isStatus := step.(clusterplan.SetStatus); isStatus {
			count++
		}
	}
	return count
}

func sleep(ctx context.Context, d time.Duration) {
	if d > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	}
}

// report logs a step that an admin may need to know of.
func (a *Allocator) report(ctx context.Context, step clusterplan.Step, err error) {
	logger := log.FromContext(ctx)
	if err != nil {
		if !errors.Is(err, clusterplan.ErrNotYet) && !resource.IsLostRace(err) && ctx.Err() == nil {
			logger.Error(err, "will try again", "step", step.Subject())
		}
		return
	}
	switch s := step.(type) {
	case clusterplan.Release:
		if s.Fence != nil {
			logger.Info("freed a fenced lease", "lease", s.Lease.Name, "node", s.Holder.Node, "boot", s.Holder.Boot)
		}
	case clusterplan.DropFence:
		logger.Info("withdrew a fence", "node", s.Fence.Spec.Node, "boot", s.Fence.Spec.ID)
	case clusterplan.SetStatus:
		a.postEvents(s.Range, s.Status)
	}
}

// sayStopped keeps counts that nobody keeps up from being shown as Ready. A monitor that is killed cannot, and `kubectl ipam` then says so.
func (a *Allocator) sayStopped() {
	if !a.Leads() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	for _, r := range a.view.Ranges() {
		status := clusterplan.NotReady(r, v1alpha1.MonitorStopped, "the monitor has stopped, so no lease is made and the counts are stale", time.Now())
		_, _ = cluster{a.api}.SetStatus(ctx, r, status) // the process is ending either way
	}
}
