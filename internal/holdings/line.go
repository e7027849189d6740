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
	"github.com/ipamlocal/ipam-local/internal/table"
)

// marker is the key by which a [Line] is found among other text.
const marker = "ipamHistory"

// Line is one event as it leaves its node. The fields are documented output. The time is not
// called "time", since log shippers that merge a line into their own record have one too.
type Line struct {
	// Format is 1.
	Format int `json:"ipamHistory"`
	Source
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
func LineOf(s Source, e eventlog.Event) Line {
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
	kinds := []eventlog.Kind{eventlog.Granted, eventlog.Released, eventlog.Restored, eventlog.TornDown}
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

// Each of these undoes the quoting of text that a shipper has put in a JSON string, or in a field of CSV.
var unquoteJSON, unquoteCSV = strings.NewReplacer(`\\`, `\`, `\"`, `"`), strings.NewReplacer(`""`, `"`)

// findLines visits the lines in text, whatever stands around them, and counts those that are damaged.
func findLines(text []byte, visit func(Line)) (damaged int) {
	for {
		at := bytes.Index(text, []byte(marker))
		if at < 0 {
			return damaged
		}
		switch after := text[at+len(marker):]; {
		case bytes.HasPrefix(bytes.TrimLeft(after, `\`), []byte(`"`)) && after[0] == '\\':
			text = []byte(unquoteJSON.Replace(string(text)))
		case bytes.HasPrefix(after, []byte(`""`)):
			text = []byte(unquoteCSV.Replace(string(text)))
		case !bytes.HasPrefix(after, []byte(`"`)) || at == 0 || text[at-1] != '"': // someone merely mentions the word
			text = after
		default:
			line, end, found := decodeAround(text, at)
			if text = text[end:]; found {
				visit(line)
			} else {
				damaged++
			}
		}
	}
}

// decodeAround reads the object that has the marker at an offset. A shipper may have put keys of its own first.
func decodeAround(text []byte, at int) (line Line, end int, found bool) {
	const mostTries = 32
	for start, tries := at, 0; tries < mostTries; tries++ {
		if start = bytes.LastIndexByte(text[:start], '{'); start < 0 {
			break
		}
		decoder, line := json.NewDecoder(bytes.NewReader(text[start:])), Line{}
		if decoder.Decode(&line) == nil && line.isWhole() && start+int(decoder.InputOffset()) > at {
			return line, start + int(decoder.InputOffset()), true
		}
	}
	return line, at + len(marker), false
}
