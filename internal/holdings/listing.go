package holdings

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/spool"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Listing is the output of history. It sorts its rows on the disk, so there may be any number.
type Listing struct {
	// These are set before a row is added.
	JSON, WithNodes bool
	Style           table.Style
	Zone            *time.Location

	// At is the moment that was asked about, or zero. Notes say what the logs cannot tell.
	At            time.Time
	Complete      bool
	Errors, Notes []string

	holdings, nearest, refusals spool.Spool
}

// keySize is that of a row's time and address.
const keySize = 8 + 16

func add[T output.Holding | output.Refusal](
	l *Listing, to *spool.Spool, at time.Time, addr netip.Addr, row T, cells []string,
) {
	key := addr.As16()
	record := append(appendTime(nil, at), key[:]...)
	if l.JSON {
		text, _ := json.Marshal(row) // only a year beyond 9999 fails, and then the row is null
		to.Add(append(record, cmp.Or(string(text), "null")...))
		return
	}
	if !l.WithNodes {
		cells = cells[1:]
	}
	for i := range cells {
		cells[i] = table.Escape(cells[i])
	}
	to.Add(append(record, strings.Join(cells, "\t")...))
}

// appendTime adds eight bytes that sort as the times do.
func appendTime(b []byte, t time.Time) []byte {
	return binary.BigEndian.AppendUint64(b, uint64(t.UnixMicro())^1<<63)
}

// endings says in words what an actor did, where its name does not.
var endings = map[eventlog.Actor]string{
	eventlog.ByDel: "DEL", eventlog.ByReclaim: "reclaim in ADD", eventlog.ByGCVerb: "GC verb",
	eventlog.ByAdd: "failed ADD",
}

func (l *Listing) addHolding(to *spool.Spool, s output.Source, h Holding) {
	row := output.Holding{
		Source: s, Address: h.Addr, Owner: h.Owner.ID, IfName: h.Owner.IfName, Pod: output.PodOf(h.Pod),
		From: h.From.In(l.Zone), Approximate: h.Approximate, Observed: h.Observed, EndedBy: h.EndedBy, Why: h.Why,
	}
	if !h.To.IsZero() {
		row.To = new(h.To.In(l.Zone))
	}
	noEnd := "still held"
	if l.WithNodes {
		noEnd = "not in the log"
	}
	add(l, to, h.From, h.Addr, row, Cells(row, l.Zone, noEnd))
}

// Header names the [Cells] that follow the node's.
const Header = "NETWORK,ADDRESS,POD,OWNER,FROM,TO,ENDED BY,WHY"

// Cells returns a holding's row in a table. noEnd stands in place of an end that it lacks.
func Cells(h output.Holding, zone *time.Location, noEnd string) []string {
	end := noEnd
	if h.To != nil {
		end = h.To.In(zone).Format(TimeLayout)
	}
	if h.Approximate {
		end = "by " + end
	}
	return []string{
		h.Node, string(h.Network), h.Address.String(), h.Pod.FullName(), table.Owner(h.Owner),
		h.From.In(zone).Format(TimeLayout), end, cmp.Or(endings[h.EndedBy], string(h.EndedBy)), h.Why,
	}
}

// Add takes a holding that answers the query.
func (l *Listing) Add(s output.Source, h Holding) { l.addHolding(&l.holdings, s, h) }

// AddNearest takes those that are shown if none does.
func (l *Listing) AddNearest(s output.Source, found Found) {
	for _, h := range found.Nearest() {
		l.addHolding(&l.nearest, s, h)
	}
}

// AddRefusal takes an ADD that was refused.
func (l *Listing) AddRefusal(s output.Source, e eventlog.Event) {
	at := e.Wall.In(l.Zone)
	row := output.Refusal{Source: s, Time: at, Owner: e.Owner.ID, Pod: output.PodOf(e.Pod), Cause: e.Why}
	add(l, &l.refusals, at, netip.Addr{}, row, []string{
		s.Node, string(s.Network), cmp.Or(ident.FullName(e.Pod), "-"), table.Owner(e.Owner.ID),
		at.Format(TimeLayout), e.Why,
	})
}

// IsEmpty reports whether no holding answers the query.
func (l *Listing) IsEmpty() bool { return l.holdings.Len() == 0 }

// HasNearest reports whether a holding was near the moment.
func (l *Listing) HasNearest() bool { return l.nearest.Len() > 0 }

// Write writes the listing, once.
func (l *Listing) Write(w io.Writer) error {
	out, write := bufio.NewWriterSize(w, 64<<10), l.writeTables // Flush reports what went wrong
	if l.JSON {
		write = l.writeJSON
	}
	return cmp.Or(write(out), out.Flush(), l.holdings.Close(), l.nearest.Close(), l.refusals.Close())
}

func (l *Listing) writeJSON(out *bufio.Writer) error {
	head := output.History{Notes: append([]string{}, l.Notes...)}
	head.Complete = l.Complete
	head.Errors = append([]string{}, l.Errors...)
	if !l.At.IsZero() {
		head.At = new(l.At.In(l.Zone))
	}
	text, err := json.MarshalIndent(head, "", "  ")
	_, _ = out.Write(bytes.TrimSuffix(text, []byte("\n}")))
	var indented bytes.Buffer
	for i, rows := range []*spool.Spool{&l.holdings, &l.nearest, &l.refusals} {
		fmt.Fprintf(out, ",\n  %q: [", [...]string{"holdings", "nearest", "refusals"}[i])
		separator, end := "\n    ", "]"
		for record := range rows.All() {
			indented.Reset()
			indented.WriteString(separator)
			err = cmp.Or(err, json.Indent(&indented, record[keySize:], "    ", "  "))
			_, _ = out.Write(indented.Bytes())
			separator, end = ",\n    ", "\n  ]"
		}
		fmt.Fprint(out, end)
	}
	fmt.Fprintln(out, "\n}")
	return err
}

func (l *Listing) writeTables(out *bufio.Writer) error {
	write := func(rows *spool.Spool, header string) error {
		if l.WithNodes {
			header = "NODE," + header
		}
		return l.Style.Write(out, strings.Split(header, ","), func(yield func([]table.Cell) bool) {
			for record := range rows.All() {
				if !yield(table.Cells(strings.Split(string(record[keySize:]), "\t")...)) {
					return
				}
			}
		})
	}
	err := write(&l.holdings, Header)
	for _, note := range l.Notes {
		fmt.Fprintln(out, table.Escape(note))
	}
	if l.IsEmpty() && l.HasNearest() {
		fmt.Fprintln(out, "the nearest holders, before and after:")
		err = cmp.Or(err, write(&l.nearest, Header))
	}
	if l.refusals.Len() > 0 {
		fmt.Fprintln(out, "\nrefused ADDs:")
	}
	return cmp.Or(err, write(&l.refusals, "NETWORK,POD,OWNER,TIME,CAUSE"))
}
