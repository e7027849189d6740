package store

import (
	"context"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/dirlock"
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
	e.Wall = now.Wall
	e.Boot = string(now.Boot)
	e.Uptime = now.Uptime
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

// fileSize is the most that one file of the history may have. The history leaves three
// quarters of a small filesystem to the reservations, and to whatever else is there.
func (s *side) fileSize(d *dir) int64 {
	size := s.store.options.HistorySize
	var fs unix.Statfs_t
	if unix.Fstatfs(d.fd, &fs) == nil && fs.Blocks > 0 {
		size = min(size, int64(fs.Blocks)*int64(fs.Bsize)/4) //nolint:unconvert // Bsize is narrower on some machines
	}
	return size / historyFiles
}

func (s *side) appendHistory(lines []byte) {
	if s.store.options.HistorySize <= 0 || len(lines) == 0 || s.top(true) == nil {
		return
	}
	d := s.dir
	fileSize := s.fileSize(d)
	if appendIfItFits(d, lines, fileSize) {
		return
	}
	// Refused ADDs hold no lock. Without turns, each of them would rotate the files.
	unlock, err := dirlock.Take(context.Background(), d.fd, sideWait)
	if err != nil {
		return
	}
	defer unlock()
	if appendIfItFits(d, lines, fileSize) {
		return
	}
	if st, err := d.stat(historyName); err == nil && st.Size > 0 {
		rotateHistory(d, fileSize*(historyFiles-1))
	}
	fd, st, err := d.open(historyName, unix.O_WRONLY|unix.O_APPEND|unix.O_CREAT)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	if st.Size == 0 { // else the rotation failed, and the log must not grow
		// A batch that is larger than a whole file keeps its newest events.
		tooMany := min(max(int64(len(eventlog.Heading)+len(lines))-fileSize, 0), int64(len(lines)))
		_, _ = unix.Write(fd, append([]byte(eventlog.Heading), lines[tooMany:]...))
	}
}

// appendIfItFits reports false if the newest file is full, or has yet to be started.
func appendIfItFits(d *dir, lines []byte, fileSize int64) bool {
	fd, st, err := d.open(historyName, unix.O_WRONLY|unix.O_APPEND)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	fits := st.Size > 0 && st.Size+int64(len(lines)) <= fileSize
	if fits {
		_, _ = unix.Write(fd, lines)
	}
	return fits
}

// rotateHistory ages every file by one place, and drops the oldest files until the
// rest fit in size bytes. More than one goes if the admin has made the history smaller.
func rotateHistory(d *dir, size int64) {
	kept, slack := 0, size/historyFiles/2 // writers that met at the end of a file may each have added a line
	for ; kept < historyFiles-1; kept++ {
		st, _ := d.stat(historyFile(kept)) // a kill during a rotation leaves a gap
		size -= st.Size
		if size < -slack {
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
