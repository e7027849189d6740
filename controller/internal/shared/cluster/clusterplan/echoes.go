package clusterplan

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// This file remembers which addresses our own pods have given up lately. A switch may go on answering for those
// from its cache, and our books know better, so the link is not asked about them.

const (
	// The times are rounded down to echoStep, so that a range's status can have them in a few groups.
	echoLasts, echoStep = time.Hour, 10 * time.Minute
	// Every leaser watches the ranges, so a status has no more spans than this. The next monitor asks the link about the rest.
	mostEchoSpans = 128
)

func (v *View) noteEcho(addr netip.Addr, now time.Time) {
	v.echoes[addr] = now.Add(echoLasts).Truncate(echoStep)
}

// recallEchoes takes what an earlier monitor has left in a range's status.
func (v *View) recallEchoes(all []v1alpha1.Echoes) {
	const mostInASpan = 1 << 16
	for _, group := range all {
		for _, text := range group.Addresses {
			span, _ := netipx.ParseIPRange(text) // one that is none has no address
			for addr, n := span.From(), 0; span.Contains(addr) && n < mostInASpan; addr, n = addr.Next(), n+1 {
				if _, isKnown := v.echoes[addr]; !isKnown {
					v.echoes[addr] = group.Until.Time
				}
			}
		}
	}
}

// echoesOf returns those of a range for its status, the latest first.
func (p *plan) echoesOf(r *ranges.Range) (all []v1alpha1.Echoes) {
	groups := map[int64][]iprange.Span{}
	for addr, until := range p.echoes {
		if _, isOfRange := r.Addresses.Find(addr); isOfRange && until.After(p.now) {
			groups[until.Unix()] = append(groups[until.Unix()], iprange.One(addr))
		}
	}
	room := mostEchoSpans
	for _, until := range slices.Backward(slices.Sorted(maps.Keys(groups))) {
		group := v1alpha1.Echoes{Until: v1alpha1.At(time.Unix(until, 0))}
		for _, span := range iprange.Merge(groups[until]) {
			if room > 0 {
				group.Addresses, room = append(group.Addresses, span.First.String()+"-"+span.Last.String()), room-1
			}
		}
		if len(group.Addresses) > 0 {
			all = append(all, group)
		}
	}
	return all
}
