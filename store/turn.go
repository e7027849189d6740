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
	side := s.side()
	defer side.close()
	d := side.top(true)
	if d == nil {
		return work()
	}
	deadline := time.Now().Add(timeout)
	held, err := lockFile(ctx, d, string(job), deadline)
	for errors.Is(err, errReplaced) && d.exists() && time.Now().Before(deadline) {
		held, err = lockFile(ctx, d, string(job), deadline)
	}
	switch {
	case err == nil:
		defer held.release()
	case errors.Is(err, os.ErrDeadlineExceeded):
		return &LockTimeoutError{Path: filepath.Join(d.path, string(job)), Waited: timeout}
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return work()
}

// replayOf names a file that is there only while a DEL of the container is replayed, or after a crash in that.
func replayOf(id ContainerID) Job {
	return Job("replaying-" + strconv.FormatUint(digest([]byte(id)), 16))
}

// WhileReplaying runs replay, which sends the container a DEL. Until it ends, [Tx.IsReplaying] tells
// an ADD for that ID to wait: podman reuses IDs, and the DEL would free the new sandbox's address.
func (s *Store) WhileReplaying(ctx context.Context, id ContainerID, timeout time.Duration, replay func() error) error {
	return s.Exclusively(ctx, replayOf(id), timeout, func() error {
		defer os.Remove(filepath.Join(s.SideDir(), string(replayOf(id))))
		return replay()
	})
}

// AwaitReplay returns once no DEL of the container is being replayed.
func (s *Store) AwaitReplay(ctx context.Context, id ContainerID, timeout time.Duration) error {
	return s.WhileReplaying(ctx, id, timeout, func() error { return nil })
}

// IsReplaying reports whether a DEL of the container may be being replayed.
func (tx *Tx) IsReplaying(id ContainerID) bool {
	d := tx.side.top(false)
	if d == nil {
		return false
	}
	_, err := d.stat(string(replayOf(id)))
	return err == nil
}

// RecordRun saves when the finished job began, so that waiting callers can skip theirs. Call it
// inside [Store.Exclusively].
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
