package history

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/store"
)

// Holding is the time during which one owner had one address reserved.
type Holding struct {
	Addr  netip.Addr
	Owner store.Owner
	Pod   store.Pod
	From  time.Time
	// To is zero while the reservation stands.
	To      time.Time
	EndedBy eventlog.Actor
	Why     string
	// Approximate is whether it ended at some time before To, and not at To.
	Approximate bool
	// Observed is whether only the collector saw it, since our plugin did not make it.
	Observed bool
}

// Covers reports whether the holding stood at t.
func (h Holding) Covers(t time.Time) bool {
	return !t.Before(h.From) && (h.To.IsZero() || t.Before(h.To))
}

// timeline is the holdings of one address, in order.
type timeline []Holding

func (t timeline) open() *Holding {
	if n := len(t); n > 0 && t[n-1].To.IsZero() {
		return &t[n-1]
	}
	return nil
}

// unseenEnd is why a holding ended that the log has no end for.
const unseenEnd = "host-local or an admin removed the file"

// begin starts a holding, unless its owner has the address already. Whoever had it
// before cannot have had it any longer.
func (t timeline) begin(h Holding) timeline {
	if open := t.open(); open != nil && open.Owner == h.Owner {
		open.Pod = cmp.Or(open.Pod, h.Pod)
		return t
	}
	if n := len(t); n > 0 && (t[n-1].To.IsZero() || (t[n-1].Approximate && t[n-1].To.After(h.From))) {
		last := &t[n-1]
		last.To, last.Approximate, last.EndedBy, last.Why = slices.MaxFunc([]time.Time{h.From, last.From}, time.Time.Compare), true, eventlog.Observed, unseenEnd
	}
	return append(t, h)
}

// end finishes the holding that e is about. If its grant has left the log, or was
// host-local's, e itself says when it began.
func (t timeline) end(e eventlog.Event) timeline {
	from, observed := e.Wall.Add(-e.Held), e.By == eventlog.Observed
	// A teardown is logged after the DEL that it sent. And the collector notices the
	// end of a file that our own DEL has logged already.
	const lookBack = 64
	i := len(t) - 1
	for ; i >= max(len(t)-lookBack, 0); i-- {
		ended := !t[i].To.IsZero()
		if t[i].Owner == e.Owner && (!ended || ((observed || e.Kind == eventlog.TornDown) && !t[i].To.Before(from))) {
			break
		}
	}
	switch {
	case i >= max(len(t)-lookBack, 0) && observed && !t[i].To.IsZero():
		return t
	case i >= max(len(t)-lookBack, 0):
	case observed && t.open() != nil: // the present holder came after it
		i = len(t) - 1
		t = slices.Insert(t, i, Holding{Addr: e.Addr, Owner: e.Owner, From: from, Observed: true})
		e.Wall = t[i+1].From
	default:
		t = t.begin(Holding{Addr: e.Addr, Owner: e.Owner, From: from, Observed: observed})
		i = len(t) - 1
	}
	h := &t[i]
	h.Pod, h.To, h.EndedBy, h.Why, h.Approximate = cmp.Or(h.Pod, e.Pod), e.Wall, e.By, e.Why, observed
	if observed {
		h.Why = unseenEnd
	}
	return t
}

// assemble turns events into holdings, and brings them up to date with the files.
func assemble(events []eventlog.Event, files []store.Reservation, now store.Instant) map[netip.Addr]timeline {
	timelines := map[netip.Addr]timeline{}
	for _, e := range events {
		switch e.Kind {
		case eventlog.Granted, eventlog.Restored:
			timelines[e.Addr] = timelines[e.Addr].begin(Holding{Addr: e.Addr, Owner: e.Owner, Pod: e.Pod, From: e.Wall.Add(-e.Held), Observed: e.By == eventlog.Observed})
		case eventlog.Released, eventlog.TornDown:
			timelines[e.Addr] = timelines[e.Addr].end(e)
		default:
		}
	}
	standing := map[netip.Addr]bool{}
	for _, r := range files {
		h := Holding{Addr: r.Addr, Owner: r.Owner, From: now.Wall.Add(-r.Age(now)), Observed: r.Record == nil || r.Record.Adopted}
		if r.Record != nil {
			h.Pod = store.Pod{Namespace: r.Record.Pod.Namespace, Name: r.Record.Pod.Name}
		}
		// The files were read first, so the log may have the end of this holding.
		if t := timelines[r.Addr]; len(t) == 0 || t[len(t)-1].To.Before(now.Wall) && t[len(t)-1].From.Before(now.Wall) {
			timelines[r.Addr] = t.begin(h)
		}
		standing[r.Addr] = true
	}
	for addr, t := range timelines {
		if open := t.open(); open != nil && !standing[addr] && open.From.Before(now.Wall) {
			open.To, open.Approximate, open.EndedBy, open.Why = now.Wall, true, eventlog.Observed, unseenEnd
		}
	}
	return timelines
}
