package leasedir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/lease"
)

// An ADD that asks leaves a file, and reads the answers from a FIFO beside it. So it needs no polling, and
// the leaser can tell that it was killed, since the FIFO then has no reader.

const answersSuffix = ".answers"

// Waiter names an ADD that asks. The names sort by age.
type Waiter string

// Request is what the ADD asks for.
type Request struct {
	lease.Need
	// SpecOnly asks for the range's spec and whether the pod may use it, and for no address.
	SpecOnly bool `json:"specOnly,omitempty"`
}

// RequestsPath is the directory in which they appear.
func (d Dir) RequestsPath() string { return d.path(requestsName) }

// IsRequest reports whether path is a whole request, and not its FIFO or a file that is being written.
func (d Dir) IsRequest(path string) bool {
	return filepath.Dir(path) == d.RequestsPath() && !strings.Contains(filepath.Base(path), ".")
}

func (d Dir) fileOf(w Waiter) string { return filepath.Join(d.RequestsPath(), string(w)) }

// Asking is an ADD's open request.
type Asking struct {
	Waiter  Waiter
	dir     Dir
	answers *os.File
}

// Ask leaves a request for the leaser. The caller must close the result.
func (d Dir) Ask(r Request, uptime time.Duration) (*Asking, error) {
	a := &Asking{Waiter: Waiter(fmt.Sprintf("%016x-%016x", int64(uptime), rand.Uint64())), dir: d}
	fifo := d.fileOf(a.Waiter) + answersSuffix
	if err := os.MkdirAll(d.RequestsPath(), 0o700); err != nil {
		return nil, err
	}
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		return nil, &fs.PathError{Op: "mkfifo", Path: fifo, Err: err}
	}
	var err error
	// With its own write end open, the ADD never reads an end of file.
	if a.answers, err = os.OpenFile(fifo, os.O_RDWR, 0); err == nil {
		err = writeJSON(d.fileOf(a.Waiter), r)
	}
	if err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

// Await returns the final answer. If none comes in time it returns the last that said Waiting, or else the zero Answer.
func (a *Asking) Await(patience time.Duration) (last lease.Answer) {
	_ = a.answers.SetReadDeadline(time.Now().Add(patience)) // a FIFO takes one
	for answers := json.NewDecoder(a.answers); !last.IsFinal(); {
		var next lease.Answer
		if answers.Decode(&next) != nil {
			break
		}
		last = next
	}
	return last
}

// Close withdraws the request. It may be called on nil.
func (a *Asking) Close() {
	if a != nil {
		a.dir.withdraw(a.Waiter)
		a.answers.Close()
	}
}

func (d Dir) withdraw(w Waiter) {
	_ = os.Remove(d.fileOf(w)) // else the leaser tries again
	_ = os.Remove(d.fileOf(w) + answersSuffix)
}

// IsWaiting reports whether an ADD has yet to withdraw its request.
func (d Dir) IsWaiting(w Waiter) bool {
	if w == "" {
		return false
	}
	_, err := os.Lstat(d.fileOf(w))
	return err == nil
}

// Requests returns those of the ADDs that are still there, and removes those of ADDs that were killed.
func (d Dir) Requests() (map[Waiter]Request, error) {
	names, err := namesIn(d.RequestsPath())
	requests := map[Waiter]Request{}
	for _, name := range names {
		if strings.HasSuffix(name, answersSuffix) {
			continue
		}
		w := Waiter(name)
		if d.write(w, nil) != nil {
			d.withdraw(w)
		} else if r, err := readJSON[Request](d.fileOf(w)); err == nil {
			requests[w] = r
		}
	}
	return requests, err
}

// Answer tells an ADD what has come of its request. It does nothing if the ADD has gone.
func (d Dir) Answer(w Waiter, answer lease.Answer) {
	const longest = 1000 // a write to a FIFO is whole if it is short
	answer.Message = answer.Message[:min(len(answer.Message), longest)]
	text, _ := json.Marshal(answer) // it is only text
	_ = d.write(w, append(text, '\n'))
}

func (d Dir) write(w Waiter, data []byte) error {
	fd, err := unix.Open(d.fileOf(w)+answersSuffix, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	_, err = unix.Write(fd, data)
	return errors.Join(err, unix.Close(fd))
}
