package store

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Job is slow work on a network that only one process should do at a time. It runs
// outside the network's lock, so it delays no other call.
type Job string

// The jobs. Each has a file of this name in the side state.
const (
	Reclaiming  Job = "reclaiming"
	Collecting  Job = "collecting"
	TearingDown Job = "tearing-down"
)

// Exclusively runs work once no other process is doing job. Without side state it
// runs work at once, so looks are repeated and two runs may both count one teardown.
func (s *Store) Exclusively(ctx context.Context, job Job, timeout time.Duration, work func() error) error {
	end, err := s.TakeTurn(ctx, job, timeout)
	if err != nil {
		return err
	}
	defer end()
	return work()
}

// TakeTurn waits until no other process is doing job. The others then wait until end is called.
// end is never nil, so a caller that goes on after a timeout may call it too.
func (s *Store) TakeTurn(ctx context.Context, job Job, timeout time.Duration) (end func(), _ error) {
	nothing := func() {}
	side := s.side()
	defer side.close()
	d := side.top(true)
	if d == nil {
		return nothing, nil
	}
	deadline := time.Now().Add(timeout)
	held, err := lockFile(ctx, d, string(job), deadline)
	for errors.Is(err, errReplaced) && d.exists() && time.Now().Before(deadline) {
		held, err = lockFile(ctx, d, string(job), deadline)
	}
	switch {
	case err == nil:
		return held.release, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nothing, &LockTimeoutError{Path: filepath.Join(d.path, string(job)), Waited: timeout}
	}
	return nothing, ctx.Err()
}

// replayOf names a file that is locked while a DEL of the container is replayed.
func replayOf(id ContainerID) Job {
	return Job("replaying-" + strconv.FormatUint(digest([]byte(id)), 16))
}

// BeginReplay comes before a DEL is sent for the container. Until end is called, [Tx.IsReplaying] tells
// an ADD for that ID to wait: podman reuses IDs, and the DEL would remove the new sandbox's host ports.
func (s *Store) BeginReplay(ctx context.Context, id ContainerID, timeout time.Duration) (end func(), _ error) {
	endTurn, err := s.TakeTurn(ctx, replayOf(id), timeout)
	if err != nil {
		return nil, err
	}
	return func() {
		_ = os.Remove(filepath.Join(s.SideDir(), string(replayOf(id)))) // a file that is not locked stops no ADD
		endTurn()
	}, nil
}

// AwaitReplay returns once no DEL of the container is being replayed.
func (s *Store) AwaitReplay(ctx context.Context, id ContainerID, timeout time.Duration) error {
	end, err := s.BeginReplay(ctx, id, timeout)
	if err == nil {
		end()
	}
	return err
}

// IsReplaying reports whether a DEL of the container is being replayed.
func (tx *Tx) IsReplaying(id ContainerID) bool {
	d := tx.side.top(false)
	if d == nil {
		return false
	}
	fd, err := openAt(d.fd, string(replayOf(id)), unix.O_RDONLY|openFlags, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return errors.Is(unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// RecordRun saves when the finished job began, so that waiting callers can skip theirs.
func (s *Store) RecordRun(job Job, started Instant) {
	text := string(started.Boot) + " " + strconv.FormatInt(int64(started.Uptime), 10)
	s.OverwriteNote(string(job), string(jobKind), []byte(text))
}

// StartedAfter reports whether the last finished run of job began after uptime,
// in this boot.
func (s *Store) StartedAfter(job Job, uptime time.Duration) bool {
	side := s.side()
	defer side.close()
	boot, number, _ := strings.Cut(string(side.readText(string(job), jobKind)), " ")
	started, err := strconv.ParseInt(number, 10, 64)
	return err == nil && BootID(boot) == s.clock().Boot && time.Duration(started) > uptime
}

func isAbsent(err error) bool { return errors.Is(err, fs.ErrNotExist) }
