package store

import (
	"bytes"
	"io"
	"iter"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// The history is a ring of files: "history" is appended to, and "history.1" to
// "history.7" are older. When the ring is full, the oldest eighth is dropped.
const (
	historyName  = "history"
	historyFiles = 8
)

func historyFile(age int) string {
	if age == 0 {
		return historyName
	}
	return historyName + "." + strconv.Itoa(age)
}

func stampEvent(e eventlog.Event, now Instant) eventlog.Event {
	e.Wall, e.Boot, e.Uptime = now.Wall, string(now.Boot), now.Uptime
	return e
}

// Log adds an event to the history, at the time of the transaction. The store
// logs its own grants, releases and restores.
func (tx *Tx) Log(e eventlog.Event) { tx.events = stampEvent(e, tx.now).Append(tx.events) }

// LogRefusal counts and logs an ADD that was refused. It does not take the lock,
// since a wait for the lock may be the cause.
func (s *Store) LogRefusal(owner Owner, pod Pod, cause eventlog.Counter) {
	side := s.side()
	defer side.close()
	side.addCounts(map[eventlog.Counter]uint64{cause: 1})
	e := eventlog.Event{Kind: eventlog.Refused, By: eventlog.ByAdd, Owner: owner, Pod: pod, Why: string(cause)}
	side.appendHistory(stampEvent(e, s.clock()).Append(nil))
}

func (s *side) appendHistory(lines []byte) {
	fileSize := s.store.options.HistorySize / historyFiles
	if fileSize <= 0 || len(lines) == 0 {
		return
	}
	d := s.top(true)
	if d == nil {
		return
	}
	const flags = unix.O_WRONLY | unix.O_APPEND | unix.O_CREAT
	fd, st, err := d.open(historyName, flags)
	if err == nil && st.Size > 0 && st.Size+int64(len(lines)) > fileSize {
		unix.Close(fd)
		rotateHistory(d, s.store.options.HistorySize-fileSize)
		fd, st, err = d.open(historyName, flags)
	}
	if err != nil {
		return
	}
	defer unix.Close(fd)
	if st.Size == 0 {
		// A batch that is larger than a whole file keeps its newest events.
		tooMany := int64(len(eventlog.Heading)+len(lines)) - fileSize
		lines = append([]byte(eventlog.Heading), lines[max(tooMany, 0):]...)
	} else if st.Size+int64(len(lines)) > fileSize {
		return // the rotation failed, and the log must not grow
	}
	_, _ = unix.Write(fd, lines)
}

// rotateHistory ages every file by one place, and drops the oldest files until the
// rest fit in room. More than one goes if the admin has made the history smaller.
func rotateHistory(d *dir, room int64) {
	kept := 0
	for ; kept < historyFiles-1; kept++ {
		st, err := d.stat(historyFile(kept))
		if room -= st.Size; err != nil || room < 0 {
			break
		}
	}
	for age := historyFiles - 1; age >= 0; age-- {
		if age >= kept {
			_ = d.remove(historyFile(age))
		} else {
			_ = unix.Renameat(d.fd, historyFile(age), d.fd, historyFile(age+1))
		}
	}
}

// History yields the log in chunks of whole lines, the oldest first. A chunk is
// valid only until the next. It takes no lock.
func (s *Store) History() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		files := s.openHistory()
		defer func() {
			for _, f := range files {
				f.Close()
			}
		}()
		buf := make([]byte, 128<<10)
		for _, f := range slices.Backward(files) {
			if !yieldLines(f, buf, yield) {
				return
			}
		}
	}
}

// openHistory opens all the files, the newest first, before any is read. A rotation
// meanwhile can show a file under two names, but cannot hide one.
func (s *Store) openHistory() (files []*os.File) {
	side := s.side()
	defer side.close()
	d, opened := side.top(false), map[uint64]bool{}
	for age := 0; d != nil && age < historyFiles; age++ {
		fd, st, err := d.open(historyFile(age), unix.O_RDONLY)
		if err == nil && opened[st.Ino] {
			unix.Close(fd)
		} else if err == nil {
			opened[st.Ino], files = true, append(files, os.NewFile(uintptr(fd), historyFile(age)))
		}
	}
	return files
}

func yieldLines(r io.Reader, buf []byte, yield func([]byte) bool) bool {
	for carried := 0; ; {
		n, err := io.ReadFull(r, buf[carried:])
		chunk := buf[:carried+n]
		end := bytes.LastIndexByte(chunk, '\n')
		if err != nil || end <= 0 { // the end of the file, or damage with no newline in it
			end = len(chunk)
		}
		if !yield(chunk[:end]) {
			return false
		}
		if err != nil {
			return true
		}
		carried = copy(buf, chunk[end:])
	}
}
