package report

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/store"
)

// HistoryDocument is the output of history. The fields are documented output.
type HistoryDocument struct {
	Outcome
	// At is the moment that was asked about, or null.
	At       *time.Time `json:"at"`
	Holdings []Holding  `json:"holdings"`
	// Nearest has the holdings just before and after At, if none covers it.
	Nearest  []Holding `json:"nearest"`
	Refusals []Refusal `json:"refusals"`
	// Notes say what the logs cannot tell.
	Notes []string `json:"notes"`
}

// Holding is the time during which one owner had one address.
type Holding struct {
	Network     store.Network     `json:"network"`
	DataDir     string            `json:"dataDir"`
	Address     netip.Addr        `json:"address"`
	Owner       store.ContainerID `json:"owner"`
	IfName      store.IfName      `json:"ifName"`
	Pod         *Pod              `json:"pod"`
	From        time.Time         `json:"from"`
	To          *time.Time        `json:"to"`
	Approximate bool              `json:"approximate"`
	Observed    bool              `json:"observed"`
	EndedBy     eventlog.Actor    `json:"endedBy"`
	Why         string            `json:"why"`
}

// Refusal is an ADD that was refused.
type Refusal struct {
	Network store.Network     `json:"network"`
	DataDir string            `json:"dataDir"`
	Time    time.Time         `json:"time"`
	Owner   store.ContainerID `json:"owner"`
	Pod     *Pod              `json:"pod"`
	Cause   string            `json:"cause"`
}

// NewHistoryDocument returns one with no answers in it.
func NewHistoryDocument(at time.Time) *HistoryDocument {
	doc := &HistoryDocument{Holdings: []Holding{}, Nearest: []Holding{}, Refusals: []Refusal{}, Notes: []string{}}
	if !at.IsZero() {
		doc.At = &at
	}
	return doc
}

// Add puts in a network's answer, with its times in zone.
func (doc *HistoryDocument) Add(s *store.Store, a history.Answer, zone *time.Location) {
	convert := func(h history.Holding) Holding {
		out := Holding{s.Network(), s.DataDir(), h.Addr, h.Owner.ID, h.Owner.IfName, PodOf(h.Pod), h.From.In(zone), nil, h.Approximate, h.Observed, h.EndedBy, h.Why}
		if !h.To.IsZero() {
			out.To = new(h.To.In(zone))
		}
		return out
	}
	for _, h := range a.Holdings {
		doc.Holdings = append(doc.Holdings, convert(h))
	}
	slices.SortStableFunc(doc.Holdings, func(a, b Holding) int { return a.From.Compare(b.From) })
	for _, h := range []*history.Holding{a.Before, a.After} {
		if h != nil {
			doc.Nearest = append(doc.Nearest, convert(*h))
		}
	}
	for _, e := range a.Refusals {
		doc.Refusals = append(doc.Refusals, Refusal{s.Network(), s.DataDir(), e.Wall.In(zone), e.Owner.ID, PodOf(e.Pod), e.Why})
	}
}

// ending says in words what each actor did.
func ending(by eventlog.Actor) string {
	return cmp.Or(map[eventlog.Actor]string{
		eventlog.ByDel: "DEL", eventlog.ByReclaim: "reclaim in ADD", eventlog.ByGCVerb: "GC verb", eventlog.ByAdd: "failed ADD", "": "-",
	}[by], string(by))
}

// History writes the holdings, the refusals and the notes.
func (st Style) History(w io.Writer, doc *HistoryDocument) error {
	var out strings.Builder
	holdings := func(list []Holding) error {
		return st.table(&out, []string{"NETWORK", "ADDRESS", "POD", "OWNER", "FROM", "TO", "ENDED BY", "WHY"}, func(yield func([]cell) bool) {
			for _, h := range list {
				to := "still held"
				if h.To != nil {
					to = h.To.Format(history.TimeLayout)
				}
				if h.Approximate {
					to = "by " + to
				}
				if !yield(cells(string(h.Network), h.Address.String(), cmp.Or(h.Pod.fullName(), "-"), st.owner(h.Owner), h.From.Format(history.TimeLayout), to, ending(h.EndedBy), cmp.Or(h.Why, "-"))) {
					return
				}
			}
		})
	}
	err := holdings(doc.Holdings)
	for _, note := range doc.Notes {
		fmt.Fprintln(&out, Escape(note))
	}
	if len(doc.Holdings) == 0 && len(doc.Nearest) > 0 {
		fmt.Fprintln(&out, "the nearest holdings, before and after:")
		err = cmp.Or(err, holdings(doc.Nearest))
	}
	if len(doc.Refusals) > 0 {
		fmt.Fprintln(&out, "\nrefused ADDs:")
	}
	err = cmp.Or(err, st.table(&out, []string{"NETWORK", "POD", "OWNER", "TIME", "CAUSE"}, func(yield func([]cell) bool) {
		for _, r := range doc.Refusals {
			if !yield(cells(string(r.Network), cmp.Or(r.Pod.fullName(), "-"), st.owner(r.Owner), r.Time.Format(history.TimeLayout), r.Cause)) {
				return
			}
		}
	}))
	_, writeErr := io.WriteString(w, out.String())
	return cmp.Or(err, writeErr)
}
