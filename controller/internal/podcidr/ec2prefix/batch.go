package ec2prefix

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// The whole account shares EC2's allowance for Describe calls, so we take little of it.
const (
	callEvery, callBurst = 2 * time.Second, 3
	// mostInstances is EC2's limit on a filter's values.
	mostInstances = 200
	// gatherFor lets Nodes that appear together share a call.
	gatherFor = 200 * time.Millisecond
	// An answer is used for at most answersLast. The pause after failed calls doubles, up to longestPause.
	answersLast, longestPause = time.Minute, time.Minute
)

// answer is what EC2 said of one instance.
type answer struct {
	prefixes []netip.Prefix
	err      error
	at       time.Time
}

// batcher asks for many instances in one call.
type batcher struct {
	describe func(context.Context, []string) (map[string]answer, error)
	wake     func(node string)
	wanted   chan struct{}

	mu sync.Mutex
	// queue has each instance that is being asked for once, and waiters the Nodes that name it.
	queue   []string
	waiters map[string][]string
	answers map[string]answer
}

// ask returns the answer if there is one. Otherwise the Node is woken when there is.
func (b *batcher) ask(instance, node string) (answer, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if a, found := b.answers[instance]; found && time.Since(a.at) < answersLast {
		return a, true
	}
	if b.waiters[instance] == nil {
		b.queue = append(b.queue, instance)
	}
	if !slices.Contains(b.waiters[instance], node) {
		b.waiters[instance] = append(b.waiters[instance], node)
	}
	select {
	case b.wanted <- struct{}{}:
	default:
	}
	return answer{}, false
}

// forget makes the next ask go to EC2.
func (b *batcher) forget(instance string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.answers, instance)
}

func (b *batcher) run(ctx context.Context) {
	limit := rate.NewLimiter(rate.Every(callEvery), callBurst)
	pause := time.Duration(0)
	for {
		select {
		case <-ctx.Done():
			return
		case <-b.wanted:
		}
		for time.Sleep(gatherFor); b.hasWork(); {
			select {
			case <-ctx.Done():
				return
			case <-time.After(max(pause, limit.Reserve().Delay())):
			}
			pause = min(max(2*pause, callEvery), longestPause)
			if b.callOnce(ctx) == nil {
				pause = 0
			}
		}
	}
}

func (b *batcher) hasWork() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.queue) > 0
}

func (b *batcher) callOnce(ctx context.Context) error {
	b.mu.Lock()
	instances := slices.Clone(b.queue[:min(len(b.queue), mostInstances)])
	b.queue = b.queue[len(instances):]
	b.mu.Unlock()

	answers, err := b.describe(ctx, instances)

	b.mu.Lock()
	defer b.mu.Unlock()
	maps.DeleteFunc(b.answers, func(_ string, a answer) bool { return time.Since(a.at) >= answersLast })
	for _, instance := range instances {
		a := answers[instance]
		a.at, a.err = time.Now(), cmp.Or(err, a.err)
		b.answers[instance] = a
		for _, node := range b.waiters[instance] {
			b.wake(node)
		}
		delete(b.waiters, instance)
	}
	return err
}
