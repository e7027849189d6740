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
	if d := side.top(true); d != nil {
		held, err := lockFile(ctx, d, string(job), time.Now().Add(timeout))
		switch {
		case err == nil:
			defer held.release()
		case errors.Is(err, os.ErrDeadlineExceeded):
			return &LockTimeoutError{Path: filepath.Join(d.path, string(job)), Waited: timeout}
		case ctx.Err() != nil:
			return ctx.Err()
		}
	}
	return work()
}

// NoteStart records the start of a run of job that has now ended. Call it inside
// [Store.Exclusively].
func (s *Store) NoteStart(job Job, started Instant) {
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
