package holdings

import (
	"bytes"
	"cmp"
	"encoding/json"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// marker is the key by which a [Line] is found among other text.
const marker = "ipamHistory"

// Line is one event as it leaves its node. The fields are documented output. The time is not
// called "time", since log shippers that merge a line into their own record have one too.
type Line struct {
	// Format is 1.
	Format int `json:"ipamHistory"`
	output.Source
	At          time.Time         `json:"at"`
	Event       eventlog.Kind     `json:"event"`
	By          eventlog.Actor    `json:"by"`
	Address     netip.Addr        `json:"address,omitzero"`
	Owner       ident.ContainerID `json:"owner"`
	IfName      ident.IfName      `json:"ifName"`
	Pod         string            `json:"podName"`
	HeldSeconds float64           `json:"heldSeconds"`
	Why         string            `json:"why"`
}

// LineOf returns the same line whenever it is called, so that a reader can drop repeats.
func LineOf(s output.Source, e eventlog.Event) Line {
	pod := ident.FullName(e.Pod)
	return Line{1, s, e.Wall.UTC(), e.Kind, e.By, e.Addr, e.Owner.ID, e.Owner.IfName, pod, e.Held.Seconds(), e.Why}
}

func (l Line) event() eventlog.Event {
	return eventlog.Event{
		Wall: l.At, Kind: l.Event, By: l.By, Addr: l.Address, Owner: ident.Owner{ID: l.Owner, IfName: l.IfName},
		Pod: ident.ParsePod(l.Pod), Held: time.Duration(math.Round(l.HeldSeconds*1000)) * time.Millisecond, Why: l.Why,
	}
}

func (l Line) isWhole() bool {
	kinds := []eventlog.Kind{eventlog.Granted, eventlog.Released, eventlog.Restored, eventlog.TornDown, eventlog.PortsRemoved}
	return l.Format == 1 && l.Network != "" && !l.At.IsZero() &&
		(l.Event == eventlog.Refused || (slices.Contains(kinds, l.Event) && l.Address.IsValid()))
}

// String is the line for people.
func (l Line) String() string {
	address := "-"
	if l.Address.IsValid() {
		address = l.Address.String()
	}
	return table.Escape(strings.TrimSpace(strings.Join([]string{
		l.At.Format(TimeLayout), string(l.Network), address, string(l.Event), "by " + string(l.By),
		cmp.Or(l.Pod, "-"), string(l.Owner), l.Why,
	}, "  ")))
}

// mostWrappers is how many shippers may each have put a line into a record of their own.
const mostWrappers = 3

// decodeLine reads one line of a saved log. What stands before its first brace is a prefix, such as a time.
// The rest is a [Line], or a shipper's record that has one in a field.
func decodeLine(text []byte, wrappers int) (line Line, found bool) {
	start := bytes.IndexByte(text, '{')
	if start < 0 || wrappers > mostWrappers || !bytes.Contains(text, []byte(marker)) {
		return line, false
	}
	if json.Unmarshal(text[start:], &line) == nil && line.isWhole() {
		return line, true
	}
	var record map[string]json.RawMessage
	_ = json.Unmarshal(text[start:], &record) // what is no record has no field
	for _, field := range record {
		var quoted string
		if json.Unmarshal(field, &quoted) == nil {
			field = []byte(quoted)
		}
		if line, found := decodeLine(field, wrappers+1); found {
			return line, true
		}
	}
	return line, false
}

// hasMarkerKey reports whether text was meant to be a [Line], and does not just mention the word.
func hasMarkerKey(text []byte) bool {
	_, after, _ := bytes.Cut(text, []byte(marker))
	return bytes.HasPrefix(bytes.TrimLeft(after, `\`), []byte(`"`))
}
