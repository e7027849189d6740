package holdings

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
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
	}
	if p, err := netip.ParsePrefix(text); err == nil {
		return Filter{Subnet: p}
	}
	return Filter{Text: text}
}

// Matches reports whether the filter picks an address that this owner has.
func (f Filter) Matches(addr netip.Addr, id ident.ContainerID, pod ident.Pod) bool {
	if f.Subnet.IsValid() {
		return f.Subnet.Contains(addr)
	}
	return strings.HasPrefix(string(id), f.Text) || strings.HasPrefix(pod.Name, f.Text) ||
		(strings.Contains(f.Text, "/") && strings.HasPrefix(ident.FullName(pod), f.Text))
}

// Query is a question. At most one of At and Since is set.
type Query struct {
	Filter
	At, Since time.Time
}

// WantsRefusal reports whether e is a refused ADD that answers the query.
func (q Query) WantsRefusal(e eventlog.Event) bool {
	return e.Kind == eventlog.Refused && q.At.IsZero() && !e.Wall.Before(q.Since) &&
		q.Matches(e.Addr, e.Owner.ID, e.Pod)
}

// Found sums up the holdings that were offered to a query.
type Found struct {
	// Count is how many answer it. Approximate is whether one of those may have ended earlier than it says.
	Count       int
	Approximate bool
	// Before and After are the holdings next to the query's At that do not cover it.
	Before, After *Holding
	// Observed is whether only the collector saw one that matches.
	Observed bool
}

// Offer reports whether h answers q.
func (f *Found) Offer(h Holding, q Query) bool {
	if !q.Matches(h.Addr, h.Owner.ID, h.Pod) {
		return false
	}
	f.Observed = f.Observed || h.Observed
	switch {
	case q.At.IsZero() && !h.To.IsZero() && h.To.Before(q.Since):
	case q.At.IsZero(), h.Covers(q.At):
		f.Count, f.Approximate = f.Count+1, f.Approximate || h.Approximate
		return true
	case h.From.After(q.At):
		if f.After == nil || h.From.Before(f.After.From) {
			f.After = new(h)
		}
	case f.Before == nil || h.To.After(f.Before.To):
		f.Before = new(h)
	}
	return false
}

// Nearest returns the holdings next to the query's At, if none covers it.
func (f Found) Nearest() (near []Holding) {
	for _, h := range []*Holding{f.Before, f.After} {
		if h != nil && f.Count == 0 {
			near = append(near, *h)
		}
	}
	return near
}

// likeAnAddress matches text that no ID or pod name is likely to start with.
var likeAnAddress = regexp.MustCompile(`^(\d+(\.\d*){2,}|[[:xdigit:]]*:[[:xdigit:]:.]*)(/\d*)?$`)

// ParseQuery reads the argument of history, and its flags --at and --since, which are nil unless they were given.
func ParseQuery(argument string, at, since *string, now time.Time) (q Query, err error) {
	switch q.Filter = ParseFilter(argument); {
	case likeAnAddress.MatchString(q.Text):
		err = fmt.Errorf("%q is not an address or a subnet; write one such as 10.244.1.17 or 10.244.1.0/24", argument)
	case at != nil && since != nil:
		err = errors.New("give --at or --since, not both")
	case at != nil:
		q.At, err = parsePast("--at", *at, now)
	case since != nil:
		q.Since, err = parsePast("--since", *since, now)
	}
	return q, err
}

func parsePast(flag, text string, now time.Time) (time.Time, error) {
	t, err := ParseTime(text, now)
	if err != nil {
		return t, fmt.Errorf("%s %w", flag, err)
	}
	if t.After(now.Add(time.Minute)) {
		return t, fmt.Errorf("%s %s is in the future; it is now %s", flag, t.Format(TimeLayout), now.Format(TimeLayout))
	}
	return t, nil
}
