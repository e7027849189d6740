package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const lockName = "lock"

// LockTimeoutError says that another process held a network's lock for too long.
type LockTimeoutError struct {
	Path   string
	Waited time.Duration
}

func (e *LockTimeoutError) Error() string {
	return fmt.Sprintf("timed out after %s waiting for the lock %s", e.Waited, e.Path)
}

// errRetry means that the lock file or its directory was replaced.
var errRetry = errors.New("the lock file was replaced")

// lock is host-local's flock, with the directory that it guards.
type lock struct {
	dir *dir
	fd  int
}

func (l *lock) release() {
	// Unlock outright: a child between fork and exec may share the descriptor.
	_ = unix.Flock(l.fd, unix.LOCK_UN)
	unix.Close(l.fd)
	l.dir.close()
}

func acquire(ctx context.Context, path string, timeout time.Duration) (*lock, error) {
	deadline := time.Now().Add(timeout)
	for tries := 0; ; tries++ {
		l, err := tryLock(ctx, path, deadline)
		replaced := errors.Is(err, errRetry)
		if errors.Is(err, os.ErrDeadlineExceeded) || (replaced && tries > 2 && time.Now().After(deadline)) {
			return nil, &LockTimeoutError{Path: filepath.Join(path, lockName), Waited: timeout}
		}
		if !replaced {
			return l, err
		}
	}
}

func tryLock(ctx context.Context, path string, deadline time.Time) (l *lock, err error) {
	d, err := openDir(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = os.MkdirAll(path, 0o755); err == nil {
			d, err = openDir(path)
		}
	}
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			d.close()
		}
	}()

	fd, err := openLock(ctx, d, deadline)
	if err != nil {
		return nil, err
	}
	if err := flock(ctx, fd, deadline); err != nil {
		return nil, d.wrap("lock", lockName, err)
	}
	// Whoever removed the file while we waited has let others lock a new one.
	var held, named unix.Stat_t
	if err = unix.Fstat(fd, &held); err == nil {
		err = unix.Lstat(filepath.Join(path, lockName), &named)
	}
	if errors.Is(err, unix.ENOENT) || (err == nil && (held.Dev != named.Dev || held.Ino != named.Ino)) {
		err = errRetry
	}
	if err != nil {
		unix.Close(fd)
		return nil, d.wrap("lock", lockName, err)
	}
	return &lock{d, fd}, nil
}

// openLock opens the lock file. A directory or a FIFO of that name locks as
// well as a file does. A link or a socket cannot be opened, and is replaced.
func openLock(ctx context.Context, d *dir, deadline time.Time) (int, error) {
	unusable := func(err error) bool { return errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENXIO) }
	fd, err := openAt(d.fd, lockName, unix.O_RDONLY|careful, 0)
	if errors.Is(err, unix.ENOENT) {
		fd, err = openAt(d.fd, lockName, unix.O_RDONLY|unix.O_CREAT|careful, 0o750)
		if errors.Is(err, unix.ENOENT) {
			err = errRetry // the directory has been removed
		}
	}
	if !unusable(err) {
		return fd, d.wrap("open", lockName, err)
	}

	// Take turns on the directory, or one caller could remove the good lock
	// that another has just put in the link's place.
	turn, err := openAt(d.fd, ".", unix.O_RDONLY|careful, 0)
	if err == nil {
		err = flock(ctx, turn, deadline)
	}
	if err != nil {
		return -1, d.wrap("replace", lockName, err)
	}
	defer unix.Close(turn)
	if fd, err = openAt(d.fd, lockName, unix.O_RDONLY|careful, 0); err == nil {
		return fd, nil
	}
	if unusable(err) {
		if err := d.remove(lockName); err != nil {
			return -1, err
		}
	}
	return -1, errRetry
}

// flock waits in the kernel for an exclusive lock. On failure it closes fd: at
// once, or when the abandoned wait ends, since flock(2) cannot be cancelled.
func flock(ctx context.Context, fd int, deadline time.Time) error {
	err := restart(func() error { return unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) })
	if errors.Is(err, unix.EWOULDBLOCK) {
		granted := make(chan error, 1)
		go func() { granted <- restart(func() error { return unix.Flock(fd, unix.LOCK_EX) }) }()
		abandon := func() {
			if err := <-granted; err == nil {
				_ = unix.Flock(fd, unix.LOCK_UN) // as in release
			}
			unix.Close(fd)
		}
		timer := time.NewTimer(time.Until(deadline))
		defer timer.Stop()
		select {
		case err = <-granted:
		case <-timer.C:
			go abandon()
			return os.ErrDeadlineExceeded
		case <-ctx.Done():
			go abandon()
			return ctx.Err()
		}
	}
	if err != nil {
		unix.Close(fd)
	}
	return err
}
