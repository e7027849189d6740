package gc

import (
	"context"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

const (
	// batchTime is how long one batch goes on unlinking. With the side state
	// that follows, the lock is held for about 10 ms.
	batchTime = 5 * time.Millisecond
	// batchPause lets a waiting ADD take the lock, since flock keeps no queue.
	batchPause = 500 * time.Microsecond
)

// inBatches calls step for each i below n under the lock, which it gives up
// every few milliseconds. After each batch it tells between, if set, how many are done.
func inBatches(
	ctx context.Context, s *store.Store, lockTimeout time.Duration, n int, step func(*store.Tx, int), between func(int),
) error {
	for i := 0; i < n; {
		if i > 0 {
			time.Sleep(batchPause)
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		err := s.Update(ctx, lockTimeout, func(tx *store.Tx) error {
			for start := time.Now(); i < n && time.Since(start) < batchTime; i++ {
				step(tx, i)
			}
			return nil
		})
		if err != nil {
			return err
		}
		if between != nil {
			between(i)
		}
	}
	return nil
}
