package history

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/store"
)

// Filter is the argument of list and history. The zero value matches everything.
type Filter struct {
	// Subnet is valid for an address, too.
	Subnet netip.Prefix
	// Text is the start of a container ID, a pod's name or NAMESPACE/NAME.
	Text string
}

// ParseAddress also takes an address as `ip addr` shows it, with its mask.
func ParseAddress(text string) (netip.Addr, bool) {
	a, err := netip.ParseAddr(text)
	if p, badPrefix := netip.ParsePrefix(text); badPrefix == nil && (p != p.Masked() || p.IsSingleIP()) {
		a, err = p.Addr(), nil
	}
	return a.Unmap().WithZone(""), err == nil
}

// ParseFilter reads an address, a subnet, or any other text.
func ParseFilter(text string) Filter {
	if a, ok := ParseAddress(text); ok {
		return Filter{Subnet: netip.PrefixFrom(a, a.BitLen())}
	} else if p, err := netip.ParsePrefix(text); err == nil {
		return Filter{Subnet: p}
	}
	return Filter{Text: text}
}

// Matches reports whether the filter picks an address that this owner has.
func (f Filter) Matches(addr netip.Addr, id store.ContainerID, pod store.Pod) bool {
	if f.Subnet.IsValid() {
		return f.Subnet.Contains(addr)
	}
	return strings.HasPrefix(string(id), f.Text) || strings.HasPrefix(pod.Name, f.Text) ||
		(strings.Contains(f.Text, "/") && strings.HasPrefix(ident.FullName(pod), f.Text))
}

// Query is a question about one network. At most one of At and Since is set.
type Query struct {
	Filter
	At, Since time.Time
}

// Answer is what a network's log and files say.
type Answer struct {
	// Holdings are in order of their start.
	Holdings []Holding
	// Before and After are the holdings next to At, if none covers it.
	Before, After *Holding
	Refusals      []eventlog.Event
	// LogStart is the time of the oldest event, and zero if there is none.
	LogStart time.Time
	// Observed is whether something other than our plugin served the network at the
	// time in question. A holding between two runs of the collector then leaves no trace.
	Observed bool
}

// Ask reads a network's log and files, and writes nothing.
func Ask(ctx context.Context, s *store.Store, clock store.Clock, q Query) (Answer, error) {
	now := clock()
	snap, err := s.Snapshot(ctx)
	pick := q.picker(s, snap.Reservations)
	var near *around
	if !q.At.IsZero() && q.Text == "" && !q.Subnet.IsSingleIP() {
		near = newAround(q.At)
	}
	l := read(s, now, pick, near)
	files := slices.DeleteFunc(snap.Reservations, func(r store.Reservation) bool {
		return r.Junk != nil || !pick(head{addrField: []byte(r.Addr.String())})
	})

	a := Answer{LogStart: l.start, Observed: l.observed && (l.oursSince.IsZero() || cmp.Or(q.At, q.Since).Before(l.oursSince))}
	for _, e := range l.events {
		if e.Kind == eventlog.Refused && q.At.IsZero() && !e.Wall.Before(q.Since) && q.Matches(e.Addr, e.Owner.ID, e.Pod) {
			a.Refusals = append(a.Refusals, e)
		}
	}
	for _, t := range assemble(l.events, files, now) {
		for _, h := range t {
			if q.Matches(h.Addr, h.Owner.ID, h.Pod) {
				a.add(h, q)
			}
		}
	}
	if len(a.Holdings) > 0 {
		a.Before, a.After = nil, nil
	}
	slices.SortFunc(a.Holdings, func(x, y Holding) int { return cmp.Or(x.From.Compare(y.From), x.Addr.Compare(y.Addr)) })
	return a, err
}

func (a *Answer) add(h Holding, q Query) {
	a.Observed = a.Observed || h.Observed
	switch {
	case q.At.IsZero():
		if h.To.IsZero() || !h.To.Before(q.Since) {
			a.Holdings = append(a.Holdings, h)
		}
	case h.Covers(q.At):
		a.Holdings = append(a.Holdings, h)
	case h.From.After(q.At):
		if a.After == nil || h.From.Before(a.After.From) {
			a.After = &h
		}
	case a.Before == nil || h.To.After(a.Before.To):
		a.Before = &h
	}
}

// picker chooses the lines of every address that the filter could match. Another
// pod's lines matter too, since they show when a holding was over at the latest.
func (f Filter) picker(s *store.Store, files []store.Reservation) func(head) bool {
	switch {
	case f.Subnet.IsSingleIP():
		addr := f.Subnet.Addr().String()
		return func(h head) bool { return string(h[addrField]) == addr }
	case f.Subnet.IsValid():
		return func(h head) bool {
			a, _ := netip.ParseAddr(string(h[addrField]))
			return f.Subnet.Contains(a)
		}
	case f.Text == "":
		return func(head) bool { return true }
	}
	addrs := mentioning(s, f.Text, func(e eventlog.Event) bool { return f.Matches(e.Addr, e.Owner.ID, e.Pod) })
	for _, r := range files {
		if f.Matches(r.Addr, r.Owner.ID, store.Pod{}) || (r.Record != nil && f.Matches(r.Addr, r.Owner.ID, r.Record.Pod)) {
			addrs[r.Addr.String()] = true
		}
	}
	return func(h head) bool { return addrs[string(h[addrField])] }
}
