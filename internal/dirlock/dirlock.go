// Package dirlock lets processes take turns on a directory, which go-filemutex cannot open.
package dirlock

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Take locks the open directory fd until unlock is called or fd is closed. It polls, since flock(2) cannot be
// cancelled, and gives up with os.ErrDeadlineExceeded. On a filesystem with no such locks it succeeds.
func Take(ctx context.Context, fd int, patience time.Duration) (unlock func(), _ error) {
	start := time.Now()
	for errors.Is(unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		if time.Since(start) > patience {
			return nil, os.ErrDeadlineExceeded
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		time.Sleep(time.Millisecond)
	}
	return func() { _ = unix.Flock(fd, unix.LOCK_UN) }, nil
}
