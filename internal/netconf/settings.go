package netconf

import (
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// Encode renders s as the lines that ADD leaves in the store for reports.
func (s Settings) Encode() []byte {
	b := []byte("cooldown " + s.Cooldown.String() + "\npolicy " + string(s.Policy) + "\nhistory " + strconv.FormatInt(s.HistorySize, 10) + "\nsticky " + s.Sticky.String() + "\n")
	if s.Segment != "" {
		b = append(b, "segment "+s.Segment+"\n"...)
	}
	for _, set := range s.Sets {
		b = append(b, "set\n"...)
		for _, r := range set.Ranges {
			gateway := noGateway
			if r.Gateway.IsValid() {
				gateway = r.Gateway.String()
			}
			b = append(b, "range "+r.First.String()+" "+r.Last.String()+" "+gateway+" "+r.Subnet.String()+"\n"...)
		}
	}
	if len(s.Sets) > 0 {
		for _, span := range s.Sets[0].Exclude {
			b = append(b, "exclude "+span.First.String()+" "+span.Last.String()+"\n"...)
		}
	}
	return b
}

// DecodeSettings reads what Encode wrote, and reports whether it is whole.
func DecodeSettings(data []byte) (Settings, bool) {
	var (
		s       = Settings{Keeping: Keeping{HistorySize: eventlog.DefaultSize}} // format 1 has no such line
		err     error
		exclude []iprange.Span
	)
	for line := range strings.Lines(string(data)) {
		f := strings.Fields(line)
		span, isSpan := spanIn(f)
		switch {
		case len(f) == 2 && f[0] == "cooldown":
			s.Cooldown, err = time.ParseDuration(f[1])
		case len(f) == 2 && f[0] == "sticky":
			s.Sticky, err = time.ParseDuration(f[1])
		case len(f) == 2 && f[0] == "history":
			s.HistorySize, err = strconv.ParseInt(f[1], 10, 64)
		case len(f) == 2 && f[0] == "segment":
			s.Segment = f[1]
		case len(f) == 2 && f[0] == "policy":
			s.Policy = Policy(f[1])
		case len(f) == 1 && f[0] == "set":
			s.Sets = append(s.Sets, iprange.Set{})
		case len(f) == 3 && f[0] == "exclude" && isSpan:
			exclude = append(exclude, span)
		case len(f) == 5 && f[0] == "range" && isSpan && len(s.Sets) > 0:
			gateway, ok := parseAddr(f[3])
			subnet, err := netip.ParsePrefix(f[4])
			if (!ok && f[3] != noGateway) || err != nil {
				return Settings{}, false
			}
			set := &s.Sets[len(s.Sets)-1]
			set.Ranges = append(set.Ranges, iprange.Range{Span: span, Gateway: gateway, Subnet: subnet})
		default:
			return Settings{}, false
		}
		if err != nil {
			return Settings{}, false
		}
	}
	merged := iprange.Merge(exclude)
	for i := range s.Sets {
		if len(s.Sets[i].Ranges) == 0 {
			return Settings{}, false
		}
		s.Sets[i].Exclude = merged
	}
	return s, len(s.Sets) > 0
}

// spanIn reads the two addresses that follow a line's keyword.
func spanIn(fields []string) (iprange.Span, bool) {
	if len(fields) < 3 {
		return iprange.Span{}, false
	}
	first, okFirst := parseAddr(fields[1])
	last, okLast := parseAddr(fields[2])
	return iprange.Span{First: first, Last: last}, okFirst && okLast && first.Is4() == last.Is4() && !last.Less(first)
}
