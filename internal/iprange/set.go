package iprange

import (
	"net/netip"
	"slices"
	"strings"
)

// Range is the part of a subnet that is handed out.
type Range struct {
	Span
	Subnet netip.Prefix
	// Gateway is the zero Addr if the range has none.
	Gateway netip.Addr
}

// Set is a range set: disjoint ranges of one family, of which an attachment
// gets one address, less the excluded addresses.
type Set struct {
	Ranges []Range
	// Exclude is never handed out in turn. RequestOnly is the part of it that goes to an ADD that asks for it.
	Exclude, RequestOnly Spans
}

// RangeOf returns the range that holds a, or in whose subnet it can be requested.
func (s Set) RangeOf(a netip.Addr) (Range, bool) {
	if i := s.position(a); i >= 0 {
		return s.Ranges[i], true
	}
	if _, listed := s.RequestOnly.Find(a); listed {
		if i := slices.IndexFunc(s.Ranges, func(r Range) bool { return HostsOf(r.Subnet).Contains(a) }); i >= 0 {
			return s.Ranges[i], true
		}
	}
	return Range{}, false
}

func (s Set) position(a netip.Addr) int {
	return slices.IndexFunc(s.Ranges, func(r Range) bool { return r.Contains(a) })
}

// InRange reports whether a lies in one of the ranges.
func (s Set) InRange(a netip.Addr) bool { return s.position(a) >= 0 }

// Contains reports whether a lies in one of the ranges, or can be requested.
func (s Set) Contains(a netip.Addr) bool { _, in := s.RangeOf(a); return in }

// OnRequest reports whether a goes only to an ADD that asks for it.
func (s Set) OnRequest(a netip.Addr) bool {
	_, listed := s.RequestOnly.Find(a)
	r, in := s.RangeOf(a)
	return listed && in && a != r.Gateway
}

// Usable reports whether a may be handed out: in range, no gateway, not excluded.
func (s Set) Usable(a netip.Addr) bool {
	r, in := s.RangeOf(a)
	_, excluded := s.Exclude.Find(a)
	return in && !excluded && a != r.Gateway
}

// UsableSpans returns the addresses that are handed out in turn.
func (s Set) UsableSpans() Spans {
	var ranges, removed []Span
	for _, r := range s.Ranges {
		ranges = append(ranges, r.Span)
		if r.Contains(r.Gateway) {
			removed = append(removed, One(r.Gateway))
		}
		// All the range sets of a network share one list, so take only the part that lies in this range.
		for i := s.Exclude.search(r.First); i < len(s.Exclude) && s.Exclude[i].Overlaps(r.Span); i++ {
			removed = append(removed, s.Exclude[i])
		}
	}
	return Difference(ranges, removed)
}

// Capacity is the number of usable addresses. It is exact up to 2^53.
func (s Set) Capacity() (n float64) {
	for _, span := range s.UsableSpans() {
		n += span.Size()
	}
	return n
}

// Sets is the range sets of a network.
type Sets []Set

// Contains reports whether a lies in a range of one of the sets.
func (ss Sets) Contains(a netip.Addr) bool {
	return slices.ContainsFunc(ss, func(s Set) bool { return s.Contains(a) })
}

// Subnets returns the addresses of all the ranges' subnets.
func (ss Sets) Subnets() Spans {
	var subnets []Span
	for _, set := range ss {
		for _, r := range set.Ranges {
			subnets = append(subnets, SpanOf(r.Subnet))
		}
	}
	return Merge(subnets)
}

// String has the form that host-local's error messages use.
func (s Set) String() string {
	parts := make([]string, len(s.Ranges))
	for i, r := range s.Ranges {
		parts[i] = r.String()
	}
	return strings.Join(parts, ",")
}

// Obstacle tells a search that a cannot be had, nor anything after it up to
// and including through. It returns the zero Addr if a can be had.
type Obstacle func(a netip.Addr) (through netip.Addr, err error)

// Next returns the first usable address after cursor that meets no obstacle,
// going once round the set. A cursor outside the set starts at its beginning.
// The result is the zero Addr if there is none.
func (s Set) Next(cursor netip.Addr, obstacle Obstacle) (netip.Addr, error) {
	for _, r := range s.rotated(cursor) {
		for a := r.First; a.IsValid() && r.Contains(a); a = a.Next() {
			if a == r.Gateway {
				continue
			}
			if excluded, ok := s.Exclude.Find(a); ok {
				a = excluded.Last
				continue
			}
			through, err := obstacle(a)
			if err != nil {
				return netip.Addr{}, err
			}
			if !through.IsValid() {
				return a, nil
			}
			a = through
		}
	}
	return netip.Addr{}, nil
}

// rotated cuts the ranges after cursor and puts the part up to it last.
func (s Set) rotated(cursor netip.Addr) []Range {
	i := s.position(cursor)
	if i < 0 {
		return s.Ranges
	}
	after, upTo := s.Ranges[i], s.Ranges[i]
	after.First, upTo.Last = cursor.Next(), cursor
	return slices.Concat([]Range{after}, s.Ranges[i+1:], s.Ranges[:i], []Range{upTo})
}
