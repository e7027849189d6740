// Package iprange is the arithmetic of address ranges: what a range set holds,
// in which order, and what is left out. It never walks a span that it can skip.
package iprange

import (
	"encoding/binary"
	"math"
	"math/bits"
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"
)

// Span is the addresses from First to Last, both included, of one family.
type Span struct{ First, Last netip.Addr }

// One is the span of a single address.
func One(a netip.Addr) Span { return Span{a, a} }

// SpanOf is every address of p.
func SpanOf(p netip.Prefix) Span {
	return Span{p.Masked().Addr(), netipx.PrefixLastIP(p)}
}

// Contains reports whether a lies in s.
func (s Span) Contains(a netip.Addr) bool {
	return s.First.Compare(a) <= 0 && a.Compare(s.Last) <= 0
}

// Size is the number of addresses in s. It is exact up to 2^53.
func (s Span) Size() float64 {
	first, last, be := s.First.As16(), s.Last.As16(), binary.BigEndian
	low, borrow := bits.Sub64(be.Uint64(last[8:]), be.Uint64(first[8:]), 0)
	return math.Ldexp(float64(be.Uint64(last[:])-be.Uint64(first[:])-borrow), 64) + float64(low) + 1
}

// Overlaps reports whether s and o share an address.
func (s Span) Overlaps(o Span) bool { return s.Contains(o.First) || o.Contains(s.First) }

// String has the form that host-local's error messages use.
func (s Span) String() string { return s.First.String() + "-" + s.Last.String() }

// Spans is the ranges of a [netipx.IPSet]: sorted, and neither overlapping nor touching. They are kept as
// a list because a search must skip a whole span at once, and an IPSet cannot say which holds an address.
type Spans []Span

// Merge returns the set that covers all of spans.
func Merge(spans []Span) Spans { return Difference(spans, nil) }

// Difference returns the addresses of spans that are not in removed.
func Difference(spans, removed []Span) (rest Spans) {
	var b netipx.IPSetBuilder
	for _, s := range spans {
		b.AddRange(netipx.IPRangeFrom(s.First, s.Last))
	}
	for _, s := range removed {
		b.RemoveRange(netipx.IPRangeFrom(s.First, s.Last))
	}
	set, _ := b.IPSet() // it fails only for a span that is invalid, and leaves that out
	for _, r := range set.Ranges() {
		rest = append(rest, Span{r.From(), r.To()})
	}
	return rest
}

// search returns the position of the first span that ends at or after a.
func (ss Spans) search(a netip.Addr) int {
	return sort.Search(len(ss), func(i int) bool { return !ss[i].Last.Less(a) })
}

// Find returns the span that holds a.
func (ss Spans) Find(a netip.Addr) (Span, bool) {
	if i := ss.search(a); i < len(ss) && ss[i].Contains(a) {
		return ss[i], true
	}
	return Span{}, false
}

// Overlapping returns the first span that shares an address with s.
func (ss Spans) Overlapping(s Span) (Span, bool) {
	if i := ss.search(s.First); i < len(ss) && ss[i].Overlaps(s) {
		return ss[i], true
	}
	return Span{}, false
}

// With returns the set with a added. It reuses the storage of ss, since the index calls it for each file of a scan.
func (ss Spans) With(a netip.Addr) Spans {
	i := ss.search(a)
	if i < len(ss) && ss[i].Contains(a) {
		return ss
	}
	joined, from, to := One(a), i, i
	if i > 0 && ss[i-1].Last.Next() == a {
		joined.First, from = ss[i-1].First, i-1
	}
	if i < len(ss) && ss[i].First == a.Next() {
		joined.Last, to = ss[i].Last, i+1
	}
	return slices.Replace(ss, from, to, joined)
}

// Without returns the set with a taken out. It reuses the storage of ss.
func (ss Spans) Without(a netip.Addr) Spans {
	i := ss.search(a)
	if i == len(ss) || !ss[i].Contains(a) {
		return ss
	}
	rest := make([]Span, 0, 2)
	if ss[i].First != a {
		rest = append(rest, Span{ss[i].First, a.Prev()})
	}
	if ss[i].Last != a {
		rest = append(rest, Span{a.Next(), ss[i].Last})
	}
	return slices.Replace(ss, i, i+1, rest...)
}

// HostsOf returns a subnet less its network and broadcast addresses. One of up to two addresses has neither.
func HostsOf(subnet netip.Prefix) Span {
	s := SpanOf(subnet)
	if subnet.Bits() > s.First.BitLen()-2 {
		return s
	}
	s.First = s.First.Next()
	if s.First.Is4() {
		s.Last = s.Last.Prev()
	}
	return s
}
