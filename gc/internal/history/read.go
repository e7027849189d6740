// Package history answers "who had this address?" from a network's log and its files.
package history

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/spool"
	"github.com/ipamlocal/ipam-local/store"
)

// The positions of the fields by which a line is picked, before it is parsed.
const (
	wallField   = 0
	bootField   = 1
	uptimeField = 2
	actorField  = 4
	addrField   = 5
)

// head is the first fields of a line.
type head [addrField + 1][]byte

// split fills h from line, and reports false if that has too few fields.
func (h *head) split(line []byte) bool {
	for i := range h {
		end := bytes.IndexByte(line, '\t')
		if end < 0 {
			return false
		}
		h[i], line = line[:end], line[end+1:]
	}
	return true
}

// millis reads a time field. It is wrong for a damaged line, which parsing then drops.
// strconv would double the time of a query that must date every line.
func (h *head) millis(field int) (n int64) {
	for _, digit := range h[field] {
		n = 10*n + int64(digit-'0')
	}
	return n
}

func cutByte(s []byte, sep byte) (before, after []byte, found bool) {
	if i := bytes.IndexByte(s, sep); i >= 0 {
		return s[:i], s[i+1:], true
	}
	return s, nil, false
}

// log is a network's open log, and what has been learnt from reading it.
type log struct {
	// all are oldest first. needed leaves out those that end before the time in question.
	all, needed []store.LogFile
	now         store.Instant
	// bootTimes has the last that is known of each boot's clock.
	bootTimes map[string]time.Time
	// observed is whether any event that was read is of that kind. firstOfOurs is the
	// first ADD of our plugin after the last of them.
	observed    bool
	firstOfOurs eventlog.Event
}

// openLog reads only the end of each file, to find those that reach since.
func openLog(s *store.Store, now store.Instant, since time.Time) *log {
	l := &log{all: s.OpenLog(), now: now, bootTimes: map[string]time.Time{}}
	l.needed = l.all
	for i, file := range slices.Backward(l.all) {
		last, found := file.LastEvent()
		if _, known := l.bootTimes[last.Boot]; found && !known {
			l.noteClock(last)
		}
		if found && l.timeOf(last).Before(since) {
			l.needed = l.all[i+1:]
			break
		}
	}
	return l
}

func (l *log) close() { store.CloseLog(l.all) }

func (l *log) noteClock(e eventlog.Event) { l.bootTimes[e.Boot] = e.Wall.Add(-e.Uptime) }

func (l *log) bootTime(boot string) (time.Time, bool) {
	if boot == eventlog.ShortBoot(string(l.now.Boot)) {
		return l.now.Wall.Add(-l.now.Uptime), boot != ""
	}
	booted, known := l.bootTimes[boot]
	return booted, known && boot != ""
}

// timeOf dates an event by its uptime and its boot's clock, so that a step of the clock changes no order.
func (l *log) timeOf(e eventlog.Event) time.Time {
	if booted, known := l.bootTime(e.Boot); known {
		return booted.Add(e.Uptime).Round(time.Millisecond)
	}
	return e.Wall
}

// start is the time of the oldest event, or zero if there is none.
func (l *log) start() time.Time {
	for _, file := range l.all {
		if first, found := file.FirstEvent(); found {
			return l.timeOf(first)
		}
	}
	return time.Time{}
}

func (l *log) wasObservedAfter(t time.Time) bool {
	return l.observed && (l.firstOfOurs.Kind == "" || t.Before(l.timeOf(l.firstOfOurs)))
}

// eachLine visits the lines in order, without parsing them. timeOf is right only once it has returned.
func (l *log) eachLine(visit func(*head, []byte)) {
	noteClock := func(line []byte) {
		if e, whole := eventlog.Parse(line); whole {
			l.noteClock(e)
		}
	}
	h := new(head)
	for chunk := range store.Chunks(l.needed) {
		var previous, previousBoot []byte
		for more := true; more; {
			var line []byte
			line, chunk, more = cutByte(chunk, '\n')
			if !h.split(line) {
				continue
			}
			if !bytes.Equal(h[bootField], previousBoot) {
				noteClock(previous)
				noteClock(line) // in case the boot's last line is torn
			}
			previous, previousBoot = line, h[bootField]
			if string(h[actorField]) == string(eventlog.Observed) {
				l.observed, l.firstOfOurs = true, eventlog.Event{}
			} else if l.observed && l.firstOfOurs.Kind == "" && string(h[actorField]) == string(eventlog.ByAdd) {
				l.firstOfOurs, _ = eventlog.Parse(line)
			}
			visit(h, line)
		}
		noteClock(previous)
	}
}

// eachByAddress visits the picked events, one address after another. If near is set, it sifts them further.
func (l *log) eachByAddress(pick func(*head) bool, near *around, visit func(eventlog.Event)) error {
	var (
		sorted spool.Spool
		record []byte
	)
	keep := func(h *head, line []byte) {
		record = binary.BigEndian.AppendUint64(append(append(record[:0], h[addrField]...), '\t'), uint64(sorted.Len()))
		record = append(record, line...)
		sorted.Add(record)
	}
	if near != nil {
		l.eachLine(func(h *head, line []byte) {
			if pick(h) {
				near.offer(h, line)
			}
		})
	}
	if near != nil && near.clockWasSteady(l) {
		near.eachLine(keep)
	} else {
		l.eachLine(func(h *head, line []byte) {
			if pick(h) {
				keep(h, line)
			}
		})
	}
	for record := range sorted.All() {
		_, numbered, _ := cutByte(record, '\t')
		if e, whole := eventlog.Parse(numbered[8:]); whole {
			e.Wall = l.timeOf(e)
			visit(e)
		}
	}
	return sorted.Close()
}

// mentioning returns the addresses of the events that pass the test and have text in
// their line. Searching for the text is many times faster than splitting lines.
func mentioning(parts []store.LogFile, text string, test func(eventlog.Event) bool) map[string]bool {
	quoted := strconv.Quote(eventlog.Clip(text))
	needle := []byte(quoted[1 : len(quoted)-1])
	addrs := map[string]bool{}
	for chunk := range store.Chunks(parts) {
		for at := bytes.Index(chunk, needle); at >= 0; at = bytes.Index(chunk, needle) {
			var line []byte
			line, chunk, _ = cutByte(chunk[bytes.LastIndexByte(chunk[:at], '\n')+1:], '\n')
			if h := new(head); h.split(line) && !addrs[string(h[addrField])] {
				if e, whole := eventlog.Parse(line); whole && test(e) {
					addrs[string(h[addrField])] = true
				}
			}
		}
	}
	return addrs
}

// recent visits this boot's events of the last period.
func recent(s *store.Store, now store.Instant, period time.Duration, visit func(eventlog.Event)) {
	boot := strconv.Quote(eventlog.ShortBoot(string(now.Boot)))
	l := openLog(s, now, now.Wall.Add(-period))
	defer l.close()
	l.eachLine(func(h *head, line []byte) {
		if string(h[bootField]) != boot || now.Uptime-time.Duration(h.millis(uptimeField))*time.Millisecond > period {
			return
		}
		if e, whole := eventlog.Parse(line); whole {
			e.Wall = l.timeOf(e)
			visit(e)
		}
	})
}

// LastReleases returns the latest release of each address in the last period.
func LastReleases(s *store.Store, now store.Instant, period time.Duration) map[netip.Addr]eventlog.Event {
	last := map[netip.Addr]eventlog.Event{}
	recent(s, now, period, func(e eventlog.Event) {
		if e.Kind == eventlog.Released {
			last[e.Addr] = e
		}
	})
	return last
}
