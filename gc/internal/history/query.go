package history

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/store"
)

// Answer is what a network's log and files say, besides the holdings themselves. Its Observed is also set if something
// other than our plugin served the network then. A holding between two runs of the collector then leaves no trace.
type Answer struct {
	holdings.Found
	// LogStart is the time of the oldest event, and zero if there is none.
	LogStart time.Time
}

// Sink takes the holdings and the refusals that answer a query, in no order.
type Sink struct {
	Holding func(holdings.Holding)
	Refusal func(eventlog.Event)
}

// Ask reads a network's log and files, and changes nothing.
func Ask(ctx context.Context, s *store.Store, clock store.Clock, q holdings.Query, sink Sink) (a Answer, err error) {
	now := clock()
	snap, err := s.Snapshot(ctx)
	l := openLog(s, now, q.Since)
	defer l.close()
	pick := picker(q.Filter, l.needed, snap.Reservations)
	files := standing(snap.Reservations, pick, now)

	var (
		addr      netip.Addr
		assembler = holdings.Assembler{Emit: func(h holdings.Holding) {
			if a.Offer(h, q) {
				sink.Holding(h)
			}
		}}
	)
	finish := func(addr netip.Addr) {
		assembler.Reconcile(files[addr], now.Wall)
		assembler.Finish()
		delete(files, addr)
	}
	var near *around
	if !q.At.IsZero() && q.Text == "" && !q.Subnet.IsSingleIP() {
		near = newAround(q.At)
	}
	readErr := l.eachByAddress(pick, near, func(e eventlog.Event) {
		if e.Addr != addr {
			finish(addr)
		}
		addr = e.Addr
		if q.WantsRefusal(e) {
			sink.Refusal(e)
		}
		assembler.Add(e)
	})
	finish(addr)
	for addr := range files {
		finish(addr)
	}
	a.LogStart = l.start()
	a.Observed = a.Observed || l.wasObservedAfter(cmp.Or(q.At, q.Since))
	return a, errors.Join(err, readErr)
}

// standing returns the holdings that the picked files stand for.
func standing(files []store.Reservation, pick func(*head) bool, now store.Instant) map[netip.Addr]*holdings.Holding {
	all := map[netip.Addr]*holdings.Holding{}
	for _, r := range files {
		if r.Junk == nil && pick(&head{addrField: []byte(r.Addr.String())}) {
			all[r.Addr] = &holdings.Holding{
				Addr: r.Addr, Owner: r.Owner, Pod: podOf(r), From: now.Wall.Add(-r.Age(now)),
				Observed: r.Record == nil || r.Record.Adopted,
			}
		}
	}
	return all
}

func podOf(r store.Reservation) store.Pod {
	if r.Record == nil {
		return store.Pod{}
	}
	return store.Pod{Namespace: r.Record.Pod.Namespace, Name: r.Record.Pod.Name}
}

// picker chooses the lines of every address that the filter could match. Another
// pod's lines matter too, since they show when a holding was over at the latest.
func picker(f holdings.Filter, parts []store.LogFile, files []store.Reservation) func(*head) bool {
	switch {
	case f.Subnet.IsSingleIP():
		addr := f.Subnet.Addr().String()
		return func(h *head) bool { return string(h[addrField]) == addr }
	case f.Subnet.IsValid():
		return func(h *head) bool {
			a, _ := netip.ParseAddr(string(h[addrField]))
			return f.Subnet.Contains(a)
		}
	case f.Text == "":
		return func(*head) bool { return true }
	}
	addrs := mentioning(parts, f.Text, func(e eventlog.Event) bool { return f.Matches(e.Addr, e.Owner.ID, e.Pod) })
	for _, r := range files {
		if f.Matches(r.Addr, r.Owner.ID, podOf(r)) {
			addrs[r.Addr.String()] = true
		}
	}
	return func(h *head) bool { return addrs[string(h[addrField])] }
}
