package store

import (
	"bytes"
	"context"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

const (
	// observedName has host-local's reservations at the collector's last run, as lines of history.
	observedName = "observed"
	// observeWait is how long a collector waits for another's turn before it skips its own.
	observeWait = time.Second
)

// Observed is a reservation that our plugin did not make.
type Observed struct {
	Reservation
	Pod Pod
}

// LogObserved compares present with what the last collector saw, and logs the
// difference. It also notes that a collector has run.
func (s *Store) LogObserved(ctx context.Context, present []Observed) {
	_ = s.Exclusively(ctx, Collecting, observeWait, func() error {
		now, side := s.clock(), s.side()
		defer side.close()
		defer s.RecordRun(Collecting, now)
		if s.options.HistorySize == 0 || side.top(false) == nil {
			return nil
		}
		// The list has the history's own format, with each file's mtime as the time.
		var list []byte
		for _, o := range present {
			list = eventlog.Event{Wall: o.Modified(), Addr: o.Addr, Owner: o.Owner, Pod: o.Pod}.Append(list)
		}
		old := side.readText(observedName, observedKind)
		if bytes.Equal(old, list) || len(list) > maxSideText-1024 {
			return nil
		}
		events := appendDifference(nil, old, list, eventlog.Released, now)
		side.appendHistory(appendDifference(events, list, old, eventlog.Granted, now))
		_ = side.dir.recreate(observedName, observedKind.seal(list))
		return nil
	})
}

// appendDifference adds an event of one kind for each file that list has and other lacks.
func appendDifference(events, list, other []byte, kind eventlog.Kind, now Instant) []byte {
	parse := func(list []byte) (files []eventlog.Event) {
		for line := range bytes.SplitSeq(list, []byte("\n")) {
			if e, whole := eventlog.Parse(line); whole {
				files = append(files, e)
			}
		}
		return files
	}
	// A pod whose name has only now become known is logged again, with the name. The
	// mtime does not count, since a file that is restored has a new one.
	key := func(e eventlog.Event) eventlog.Event {
		if kind == eventlog.Released || e.Pod.Name == "" {
			e.Pod = Pod{}
		}
		e.Wall = time.Time{}
		return e
	}
	known := map[eventlog.Event]bool{}
	for _, e := range parse(other) {
		known[key(e)] = true
		e.Pod = Pod{}
		known[key(e)] = true
	}
	for _, e := range parse(list) {
		if !known[key(e)] {
			e.Kind, e.By, e.Held = kind, eventlog.Observed, max(now.Wall.Sub(e.Wall), 0)
			events = stampEvent(e, now).Append(events)
		}
	}
	return events
}
