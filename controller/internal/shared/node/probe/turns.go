package probe

import (
	"context"
	"sync"
	"time"
)

// mostInASecond is a node's limit, since a switch may shut a port that sends many more ARP requests.
const mostInASecond = 10

// turns keeps to that limit in every second. A token bucket would allow twice as many in the first.
type turns struct {
	mu sync.Mutex
	// taken has the times of the last turns, the oldest first.
	taken []time.Time
}

// await returns true once fewer than share turns have been taken in the last second, and takes one.
func (t *turns) await(ctx context.Context, share int, patience time.Duration) bool {
	for deadline := time.Now().Add(patience); ; {
		next := t.take(share)
		if next.IsZero() {
			return true
		}
		if next.After(deadline) {
			return false
		}
		select {
		case <-ctx.Done():
			return false
		case <-time.After(time.Until(next)):
		}
	}
}

// take returns the zero Time if it has taken a turn, and otherwise when there may be one.
func (t *turns) take(share int) time.Time {
	const window = time.Second + 10*time.Millisecond // a frame leaves a moment after its turn
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	for len(t.taken) > 0 && now.Sub(t.taken[0]) >= window {
		t.taken = t.taken[1:]
	}
	if len(t.taken) >= share {
		return t.taken[len(t.taken)-share].Add(window)
	}
	t.taken = append(t.taken, now)
	return time.Time{}
}
