package store

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

const (
	// countersName has lines of a name and a total.
	countersName = "counters"
	// sideWait is how long a caller waits for another's update of the counters or the
	// history. After that it gives up its own update, and not its call.
	sideWait = time.Second
)

// Counters returns the network's totals. They start again from zero if the side
// state is lost.
func (s *Store) Counters() map[eventlog.Counter]uint64 {
	side := s.side()
	defer side.close()
	return side.readCounters()
}

func (s *side) readCounters() map[eventlog.Counter]uint64 {
	totals := map[eventlog.Counter]uint64{}
	for line := range strings.Lines(string(s.readText(countersName, countersKind))) {
		name, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		totals[eventlog.Counter(name)], _ = strconv.ParseUint(number, 10, 64)
	}
	return totals
}

// addCounts rewrites the file in place, under a lock of its own. Every number has
// a fixed width and none is ever dropped, so the new text covers the old.
func (s *side) addCounts(counts map[eventlog.Counter]uint64) {
	if len(counts) == 0 || s.top(true) == nil {
		return
	}
	held, err := lockFile(context.Background(), s.dir, countersName, time.Now().Add(sideWait))
	if err != nil {
		return
	}
	defer held.release()
	totals := s.readCounters()
	for name, n := range counts {
		totals[name] += n
	}
	var body []byte
	for _, name := range slices.Sorted(maps.Keys(totals)) {
		number := strconv.FormatUint(totals[name], 10)
		body = append(body, string(name)+" "+strings.Repeat("0", 20-len(number))+number+"\n"...)
	}
	s.dir.overwrite(countersName, countersKind.seal(body))
}

// overwrite replaces a file's text and keeps its inode, which a caller may have locked.
func (d *dir) overwrite(name string, data []byte) {
	if fd, st, err := d.open(name, unix.O_WRONLY|unix.O_CREAT); err == nil {
		if writeAt(fd, data, 0) == nil && st.Size > int64(len(data)) {
			_ = unix.Ftruncate(fd, int64(len(data)))
		}
		unix.Close(fd)
	}
}
