package netconf

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// linkKinds has the word for each kind of link that a network can have.
var linkKinds = [...]string{link.Routed: "routed", link.Bridge: "bridge", link.Parent: "parent", link.Other: "other"}

// earlierLine parts the settings of one ipam object from those of another, which an earlier ADD brought.
const earlierLine = "earlier\n"

// mostSaved is how many ipam objects of a network are remembered.
const mostSaved = 8

// Save returns what the store should keep once s has served an ADD, and saved was there before.
// A network can have several ipam objects, so it keeps the earlier ones whose ranges s does not overlap.
func (s Settings) Save(saved []byte) []byte {
	text := s.Encode()
	if latest, _, _ := bytes.Cut(saved, []byte(earlierLine)); bytes.Equal(latest, text) {
		return saved
	}
	earlier := slices.DeleteFunc(DecodeSaved(saved), s.Overlaps)
	for _, other := range earlier[:min(len(earlier), mostSaved-1)] {
		text = append(append(text, earlierLine...), other.Encode()...)
	}
	return text
}

// Overlaps reports whether the two share an address.
func (s Settings) Overlaps(other Settings) bool {
	var spans []iprange.Span
	for _, set := range other.Sets {
		for _, r := range set.Ranges {
			spans = append(spans, r.Span)
		}
	}
	theirs := iprange.Merge(spans)
	return slices.ContainsFunc(s.Sets, func(set iprange.Set) bool {
		return slices.ContainsFunc(set.Ranges,
			func(r iprange.Range) bool { _, ok := theirs.Overlapping(r.Span); return ok })
	})
}

// DecodeSaved reads what [Settings.Save] returned. The last ADD's settings come first.
func DecodeSaved(saved []byte) (all []Settings) {
	for part := range bytes.SplitSeq(saved, []byte(earlierLine)) {
		if s, whole := DecodeSettings(part); whole {
			all = append(all, s)
		}
	}
	return all
}

// SavedLinks returns the links of all the saved settings.
func SavedLinks(saved []byte) []link.Link {
	links := []link.Link{}
	for _, s := range DecodeSaved(saved) {
		links = append(links, s.Link)
	}
	return links
}

// Encode renders s as the lines that ADD leaves in the store, for reports and for calls whose config has no ranges:
//
//	setting KEY VALUE ORIGIN
//	link KIND NAME VLAN
//	shared-range NAME                  if it has one
//	set                                for each range set, followed by its ranges
//	range FIRST LAST GATEWAY SUBNET
//	exclude FIRST LAST                 and request-only likewise
func (s Settings) Encode() []byte {
	var b []byte
	for _, setting := range s.List() {
		b = append(b, "setting "+setting.Key+" "+setting.Value+" "+setting.Origin+"\n"...)
	}
	if l := s.Link; l.Kind != link.Unknown {
		b = append(b, "link "+linkKinds[l.Kind]+" "+oneField(l.Name)+" "+strconv.Itoa(l.VLAN)+"\n"...)
	}
	if s.SharedRange != "" {
		b = append(b, "shared-range "+s.SharedRange+"\n"...)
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
		for _, span := range s.Sets[0].RequestOnly {
			b = append(b, "request-only "+span.First.String()+" "+span.Last.String()+"\n"...)
		}
	}
	return b
}

func oneField(text string) string { return strings.ReplaceAll(strconv.QuoteToASCII(text), " ", `\x20`) }

// decodeSetting reads a key, its value and, if there is one, its origin.
func (t *Tuning) decodeSetting(fields []string) error {
	i := slices.IndexFunc(tunables[:], func(t tunable) bool { return t.key == fields[0] })
	if i < 0 {
		return errors.New("unknown setting")
	}
	if len(fields) > 2 {
		t.Origins[i] = Origin(fields[2])
	}
	if fields[0] == "reclaim" {
		return tunables[i].read(t, value(fields[1]))
	}
	return tunables[i].read(t, value(strconv.Quote(fields[1])))
}

// lastTuning reads the last ADD's settings but for the ranges, which take longer.
func lastTuning(saved []byte) (Tuning, bool) {
	text, _, _ := bytes.Cut(saved, []byte("\nset\n"))
	last, _ := DecodeSettings(append(slices.Clip(text), '\n'))
	return last.Tuning, last.Policy != ""
}

// SavedKeeping is for a call other than ADD. Its config may be the one that was saved at the ADD of an
// old pod, so it must not shrink what the last ADD has set.
func SavedKeeping(own Keeping, saved []byte) Keeping {
	last, found := lastTuning(saved)
	if !found {
		return own
	}
	return Keeping{HistorySize: last.HistorySize, Sticky: max(last.Sticky, own.Sticky)}
}

// KeepingHistory returns t with the saved size of the history, if that is larger and nobody has set t's.
// A typo in the defaults, or an ipam object without the key, then cuts no log short.
func (t Tuning) KeepingHistory(saved []byte) Tuning {
	if t.Origins[historyAt] != BuiltIn {
		return t
	}
	if last, found := lastTuning(saved); found && last.HistorySize > t.HistorySize {
		t.HistorySize, t.Origins[historyAt] = last.HistorySize, FromLastADD
	}
	return t
}

// DecodeSettings reads the last ADD's settings, and reports whether they are whole.
func DecodeSettings(data []byte) (Settings, bool) {
	data, _, _ = bytes.Cut(data, []byte(earlierLine))
	var (
		s                    Settings
		err                  error
		exclude, requestOnly []iprange.Span
	)
	s.HistorySize, s.Reclaim, s.LockWait = eventlog.DefaultSize, true, DefaultLockTimeout // earlier formats lack these
	for line := range strings.Lines(string(data)) {
		f := strings.Fields(line)
		span, isSpan := spanIn(f)
		switch {
		case len(f) >= 3 && f[0] == "setting":
			err = s.decodeSetting(f[1:])
		case len(f) == 2 && (f[0] == "cooldown" || f[0] == "sticky" || f[0] == "history"): // of earlier formats
			err = s.decodeSetting(f)
		case len(f) == 2 && f[0] == "segment":
			s.Link = linkInFormat2(f[1])
		case len(f) == 4 && f[0] == "link":
			s.Link.Kind = link.Kind(max(slices.Index(linkKinds[:], f[1]), 0))
			s.Link.Name, _ = strconv.Unquote(f[2])
			s.Link.VLAN, err = strconv.Atoi(f[3])
		case len(f) == 2 && f[0] == "shared-range":
			s.SharedRange = ident.RangeName(f[1])
		case len(f) == 2 && f[0] == "policy":
			s.Policy = Policy(f[1])
		case len(f) == 2 && f[0] == "unasked": // of store format 3
		case len(f) == 3 && f[0] == "request-only" && isSpan:
			requestOnly = append(requestOnly, span)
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
	onRequest := iprange.Merge(requestOnly)
	for i := range s.Sets {
		if len(s.Sets[i].Ranges) == 0 {
			return Settings{}, false
		}
		s.Sets[i].Exclude, s.Sets[i].RequestOnly = merged, onRequest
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
