package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"syscall"
	"time"

	"github.com/alexflint/go-filemutex"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/dirlock"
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

// errReplaced means that the lock file or its directory was replaced, so the
// caller must start again.
var errReplaced = errors.New("the lock file was replaced")

// lockNetwork takes host-local's lock on the directory at path, which it makes if
// need be. The caller releases the lock and closes the directory.
func lockNetwork(ctx context.Context, path string, timeout time.Duration) (*dir, fileLock, error) {
	deadline := time.Now().Add(timeout)
	for tries := 0; ; tries++ {
		d, err := openOrMakeDir(path)
		if err != nil {
			return nil, fileLock{}, err
		}
		held, err := lockFile(ctx, d, lockName, deadline)
		if err == nil {
			return d, held, nil
		}
		d.close()
		replaced := errors.Is(err, errReplaced)
		if errors.Is(err, os.ErrDeadlineExceeded) || (replaced && tries > 2 && time.Now().After(deadline)) {
			return nil, held, &LockTimeoutError{Path: filepath.Join(path, lockName), Waited: timeout}
		}
		if !replaced {
			return nil, held, err
		}
	}
}

func openOrMakeDir(path string) (*dir, error) {
	d, err := openDir(path)
	if isAbsent(err) {
		if err = os.MkdirAll(path, 0o755); err == nil {
			d, err = openDir(path)
		}
		parent, _ := openDir(filepath.Dir(path))
		defer parent.close()
		if parent != nil && err == nil {
			parent.passOwnerOn(d.fd)
		}
	}
	return d, err
}

// fileLock is a flock, taken through go-filemutex as host-local takes it.
type fileLock struct {
	mutex *filemutex.FileMutex
	fd    int
}

func (l fileLock) release() {
	// A child between fork and exec shares the descriptor, so closing ours
	// alone would leave the lock held.
	_ = l.mutex.Unlock()
	_ = l.mutex.Close()
}

// lockFile locks the file name in d, and makes it if need be.
func lockFile(ctx context.Context, d *dir, name string, deadline time.Time) (fileLock, error) {
	l, name, err := openLock(ctx, d, name, deadline)
	if err != nil {
		return l, err
	}
	if err := l.wait(ctx, deadline); err != nil {
		return l, d.wrap("lock", name, err)
	}
	// If someone removed the file while we waited, others now lock a new one.
	var held, named unix.Stat_t
	if err = unix.Fstat(l.fd, &held); err == nil {
		err = unix.Lstat(filepath.Join(d.path, name), &named)
	}
	if isAbsent(err) || (err == nil && (held.Dev != named.Dev || held.Ino != named.Ino)) {
		err = errReplaced
	}
	if err != nil {
		l.release()
	}
	return l, d.wrap("lock", name, err)
}

// openLock vets the entry first, because go-filemutex would follow a link and
// block on a FIFO. It also returns the name of the file that it opened.
func openLock(ctx context.Context, d *dir, name string, deadline time.Time) (fileLock, string, error) {
	entry, err := openAt(d.fd, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if isAbsent(err) {
		entry, err = openAt(d.fd, name, unix.O_RDONLY|unix.O_CREAT|openFlags, 0o750)
		if isAbsent(err) {
			err = errReplaced // the directory has been removed
		} else if err == nil {
			d.passOwnerOn(entry)
		}
	}
	if err != nil {
		return fileLock{}, name, d.wrap("open", name, err)
	}
	defer unix.Close(entry)
	var st unix.Stat_t
	if err := unix.Fstat(entry, &st); err != nil {
		return fileLock{}, name, d.wrap("open", name, err)
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
	case unix.S_IFDIR: // it may hold someone's files, so it stays and gets a lock inside
		return openLock(ctx, d, filepath.Join(name, lockName), deadline)
	default:
		return fileLock{}, name, removeUnusableLock(ctx, d, name, deadline)
	}
	// This path leads to the inode that was vetted, whatever has its name by now.
	l, err := newFileLock("/proc/self/fd/" + strconv.Itoa(entry))
	if err != nil { // there may be no /proc
		l, err = newFileLock(filepath.Join(d.path, name))
	}
	return l, name, d.wrap("open", name, err)
}

// newFileLock makes go-filemutex's descriptor close on exec. Otherwise a child, such
// as a CNI plugin in a teardown, would keep the lock if this process were killed.
// The library does not export the descriptor, so it is read by reflection.
func newFileLock(path string) (l fileLock, err error) {
	syscall.ForkLock.RLock() // no child starts until the flag is set
	defer syscall.ForkLock.RUnlock()
	err = restart(func() (err error) { l.mutex, err = filemutex.New(path); return err })
	if err == nil {
		l.fd = int(reflect.ValueOf(l.mutex).Elem().FieldByName("fd").Int())
		unix.CloseOnExec(l.fd)
	}
	return l, err
}

// wait takes the lock. On failure it closes the file: at once, or when the
// abandoned wait ends, since flock(2) cannot be cancelled.
func (l fileLock) wait(ctx context.Context, deadline time.Time) error {
	err := restart(l.mutex.TryLock)
	if errors.Is(err, filemutex.AlreadyLocked) && time.Now().After(deadline) {
		err = os.ErrDeadlineExceeded
	} else if errors.Is(err, filemutex.AlreadyLocked) {
		granted := make(chan error, 1)
		go func() { granted <- restart(l.mutex.Lock) }()
		abandon := func() { <-granted; l.release() } //nolint:errcheck // nobody is left to tell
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
		_ = l.mutex.Close()
	}
	return err
}

// removeUnusableLock removes a link, FIFO or socket that has the lock's name. Callers
// take turns on the directory, or one could remove the good lock that another has just made.
func removeUnusableLock(ctx context.Context, d *dir, name string, deadline time.Time) error {
	unlock, err := dirlock.Take(ctx, d.fd, time.Until(deadline))
	if err != nil {
		return err
	}
	defer unlock()
	st, err := d.stat(name)
	if kind := st.Mode & unix.S_IFMT; err == nil && kind != unix.S_IFREG && kind != unix.S_IFDIR {
		if err := d.remove(name); err != nil {
			return err
		}
	}
	return errReplaced
}

// LockIsStuck reports whether another process has had the network's lock for two seconds on end. It changes nothing.
func (s *Store) LockIsStuck(ctx context.Context) bool {
	fd, err := openAt(unix.AT_FDCWD, filepath.Join(s.Dir(), lockName), unix.O_RDONLY|openFlags, 0)
	if err != nil {
		return false
	}
	// A wait in the kernel gets its turn even among busy ADDs.
	free := make(chan struct{})
	go func() {
		_ = restart(func() error { return unix.Flock(fd, unix.LOCK_SH) })
		_, _ = unix.Flock(fd, unix.LOCK_UN), unix.Close(fd)
		close(free)
	}()
	select {
	case <-free:
	case <-ctx.Done():
	case <-time.After(2 * time.Second):
		return true
	}
	return false
}
