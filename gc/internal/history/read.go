// Package history answers "who had this address?" from a network's log and its files.
package history

import (
	"bytes"
	"net/netip"
	"strconv"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/store"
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

func splitHead(line []byte) (h head, ok bool) {
	for i := range h {
		if h[i], line, ok = cutByte(line, '\t'); !ok {
			break
		}
	}
	return h, ok
}

func cutByte(s []byte, sep byte) (before, after []byte, found bool) {
	if i := bytes.IndexByte(s, sep); i >= 0 {
		return s[:i], s[i+1:], true
	}
	return s, nil, false
}

// log is the events that a reader picked, oldest first.
type log struct {
	events []eventlog.Event
	// start is the time of the oldest event of all, or zero if there is none.
	start time.Time
	// observed is whether any event, picked or not, is of that kind. oursSince is the
	// first ADD of our plugin after the last of them, or zero if there has been none.
	observed  bool
	oursSince time.Time
}

// read parses only the lines that pick chooses. It dates each event by its uptime and
// by the last that is known of its boot's clock, so a step of the clock changes no order.
// If near is set, it sifts the picked lines further.
func read(s *store.Store, now store.Instant, pick func(head) bool, near *around) (l log) {
	var oldest, firstOfOurs eventlog.Event
	bootTimes := map[string]time.Time{}
	noteClock := func(line []byte) {
		if e, whole := eventlog.Parse(line); whole {
			bootTimes[e.Boot] = e.Wall.Add(-e.Uptime)
		}
	}
	for chunk := range s.History() {
		var previous, previousBoot []byte
		for more := true; more; {
			var line []byte
			line, chunk, more = cutByte(chunk, '\n')
			h, ok := splitHead(line)
			if !ok {
				continue
			}
			if oldest.Kind == "" {
				oldest, _ = eventlog.Parse(line)
			}
			if !bytes.Equal(h[bootField], previousBoot) {
				noteClock(previous)
				noteClock(line) // in case the boot's last line is torn
			}
			previous, previousBoot = line, h[bootField]
			if string(h[actorField]) == string(eventlog.Observed) {
				l.observed, firstOfOurs = true, eventlog.Event{}
			} else if l.observed && firstOfOurs.Kind == "" && string(h[actorField]) == string(eventlog.ByAdd) {
				firstOfOurs, _ = eventlog.Parse(line)
			}
			if picked := pick(h); picked && near != nil {
				near.offer(h, line)
			} else if picked {
				if e, whole := eventlog.Parse(line); whole {
					l.events = append(l.events, e)
				}
			}
		}
		noteClock(previous)
	}
	bootTimes[eventlog.ShortBoot(string(now.Boot))] = now.Wall.Add(-now.Uptime)
	if near != nil && !near.clockWasSteady(bootTimes) {
		return read(s, now, pick, nil)
	} else if near != nil {
		l.events = near.events()
	}
	corrected := func(e eventlog.Event) time.Time {
		if booted, known := bootTimes[e.Boot]; known && e.Boot != "" {
			return booted.Add(e.Uptime).Round(time.Millisecond)
		}
		return e.Wall
	}
	for i, e := range l.events {
		l.events[i].Wall = corrected(e)
	}
	if oldest.Kind != "" {
		l.start = corrected(oldest)
	}
	if firstOfOurs.Kind != "" {
		l.oursSince = corrected(firstOfOurs)
	}
	return l
}

// mentioning returns the addresses of the events that pass the test and have text in
// their line. Searching for the text is many times faster than splitting lines.
func mentioning(s *store.Store, text string, test func(eventlog.Event) bool) map[string]bool {
	quoted := strconv.Quote(eventlog.Clip(text))
	needle, addrs := []byte(quoted[1:len(quoted)-1]), map[string]bool{}
	for chunk := range s.History() {
		for at := bytes.Index(chunk, needle); at >= 0; at = bytes.Index(chunk, needle) {
			var line []byte
			line, chunk, _ = cutByte(chunk[bytes.LastIndexByte(chunk[:at], '\n')+1:], '\n')
			if h, ok := splitHead(line); ok && !addrs[string(h[addrField])] {
				if e, whole := eventlog.Parse(line); whole && test(e) {
					addrs[string(h[addrField])] = true
				}
			}
		}
	}
	return addrs
}

// recent returns this boot's events of the last period.
func recent(s *store.Store, now store.Instant, period time.Duration) []eventlog.Event {
	boot := strconv.Quote(eventlog.ShortBoot(string(now.Boot)))
	return read(s, now, func(h head) bool {
		uptime, _ := strconv.ParseInt(string(h[uptimeField]), 10, 64)
		return string(h[bootField]) == boot && now.Uptime-time.Duration(uptime)*time.Millisecond <= period
	}, nil).events
}

// LastReleases returns the latest release of each address in the last period.
func LastReleases(s *store.Store, now store.Instant, period time.Duration) map[netip.Addr]eventlog.Event {
	last := map[netip.Addr]eventlog.Event{}
	for _, e := range recent(s, now, period) {
		if e.Kind == eventlog.Released {
			last[e.Addr] = e
		}
	}
	return last
}
