// Package holdings turns events into who had each address, and when. It runs on any system,
// since kubectl ipam reads saved logs with it.
package holdings

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Holding is the time during which one owner had one address reserved.
type Holding struct {
	Addr  netip.Addr
	Owner ident.Owner
	Pod   ident.Pod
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

// lookBack is how many holdings an end may be late by. A teardown is logged after the DEL that
// it sent, and the collector notices the end of a file that our own DEL has logged already.
const lookBack = 64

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
		last.To = slices.MaxFunc([]time.Time{h.From, last.From}, time.Time.Compare)
		last.Approximate, last.EndedBy, last.Why = true, eventlog.Observed, unseenEnd
	}
	return append(t, h)
}

// end finishes the holding that e is about. If its grant has left the log, or was
// host-local's, e itself says when it began.
func (t timeline) end(e eventlog.Event) timeline {
	from := e.Wall.Add(-e.Held)
	observed := e.By == eventlog.Observed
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
	h.Pod = cmp.Or(h.Pod, e.Pod)
	h.To = e.Wall
	h.EndedBy = e.By
	h.Why = e.Why
	h.Approximate = observed
	if observed {
		h.Why = unseenEnd
	}
	return t
}

// Assembler turns the events of one address, in order, into holdings. It keeps only the last few.
type Assembler struct {
	// Emit is called with each holding, once no later event can change it.
	Emit   func(Holding)
	recent timeline
}

// Add takes the next event.
func (a *Assembler) Add(e eventlog.Event) {
	switch e.Kind {
	case eventlog.Granted, eventlog.Restored:
		from := e.Wall.Add(-e.Held)
		observed := e.By == eventlog.Observed
		a.recent = a.recent.begin(Holding{Addr: e.Addr, Owner: e.Owner, Pod: e.Pod, From: from, Observed: observed})
	case eventlog.Released, eventlog.TornDown:
		a.recent = a.recent.end(e)
	default:
	}
	if len(a.recent) > 2*lookBack {
		a.flush(lookBack)
	}
}

// Reconcile brings the holdings up to date with the address's file, as it was at a time. file is nil if there was none.
func (a *Assembler) Reconcile(file *Holding, at time.Time) {
	t := a.recent
	if open := t.open(); file == nil && open != nil && open.From.Before(at) {
		open.To, open.Approximate, open.EndedBy, open.Why = at, true, eventlog.Observed, unseenEnd
	}
	// The files were read first, so the log may have the end of this holding.
	if file != nil && (len(t) == 0 || (t[len(t)-1].To.Before(at) && t[len(t)-1].From.Before(at))) {
		a.recent = t.begin(*file)
	}
}

// Finish emits the rest, and is then ready for another address.
func (a *Assembler) Finish() { a.flush(len(a.recent)) }

func (a *Assembler) flush(count int) {
	for _, h := range a.recent[:count] {
		a.Emit(h)
	}
	a.recent = slices.Delete(a.recent, 0, count)
}
