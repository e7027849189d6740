package holdings

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/spool"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Saved is a question to a log that was saved from history --follow, or from agents.
type Saved struct {
	Query
	// File is a path, or - for standard input.
	File string
	// Nodes and Networks, if there are any, are the only ones wanted.
	Nodes, Networks []string
}

// Answer fills in the listing, which must have WithNodes set.
func (q Saved) Answer(ctx context.Context, l *Listing) (err error) {
	in := os.Stdin
	if q.File != "-" {
		if in, err = os.Open(q.File); err != nil {
			return fmt.Errorf("--from: %w", err)
		}
		defer in.Close()
	}
	r := savedReader{Saved: q, numbers: map[output.Source]int{}}
	if err := r.read(ctx, transform.NewReader(in, unicode.BOMOverride(transform.Nop))); err != nil {
		return errors.Join(fmt.Errorf("--from: %w", err), r.sorted.Close())
	}
	if r.whole == 0 {
		return fmt.Errorf("--from %s has no line of ipam-gc's history (%d damaged); agents print them "+
			"with the chart's agent.logHistory=true, and a node with: ipam-gc history --follow -o json",
			q.File, r.damaged)
	}
	r.assemble(l)
	if r.damaged > 0 {
		l.Notes = append(l.Notes, "passed over "+table.Plural(r.damaged, "damaged line"))
	}
	l.At, l.Complete = q.At, len(l.Notes) == 0
	if l.IsEmpty() {
		l.Notes = append(l.Notes, fmt.Sprintf("nothing in the saved log matches; it reaches from %s to %s",
			r.first.In(l.Zone).Format(TimeLayout), r.last.In(l.Zone).Format(TimeLayout)))
	}
	return r.sorted.Close()
}

// savedReader sorts the events by source, address and time, which also brings repeats together.
type savedReader struct {
	Saved
	sorted         spool.Spool
	sources        []savedSource
	numbers        map[output.Source]int
	whole, damaged int
	first, last    time.Time
}

type savedSource struct {
	output.Source
	// last is the time of its latest line.
	last time.Time
}

func (r *savedReader) read(ctx context.Context, in io.Reader) error {
	const longestLine = 4 << 20 // a longer one is read in pieces, and so counts as damaged
	for lines := bufio.NewReaderSize(in, longestLine); ctx.Err() == nil; {
		text, err := lines.ReadSlice('\n')
		if line, found := decodeLine(text, 0); found {
			r.add(line)
		} else if hasMarkerKey(text) {
			r.damaged++
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
	}
	return ctx.Err()
}

// A record starts with the source's number, the address, the time and the place among events of that time.
const groupSize, savedKeySize = 4 + 16, groupSize + 8 + 1

func (r *savedReader) add(line Line) {
	r.whole++
	if r.whole == 1 || line.At.Before(r.first) {
		r.first = line.At
	}
	r.last = later(r.last, line.At)
	allows := func(list []string, name string) bool { return len(list) == 0 || slices.Contains(list, name) }
	if !allows(r.Nodes, line.Node) || !allows(r.Networks, string(line.Network)) {
		return
	}
	number, known := r.numbers[line.Source]
	if !known {
		number = len(r.sources)
		r.numbers[line.Source], r.sources = number, append(r.sources, savedSource{Source: line.Source})
	}
	r.sources[number].last = later(r.sources[number].last, line.At)
	if r.Subnet.IsValid() && !r.Subnet.Contains(line.Address) {
		return
	}
	// Within one millisecond, the end of an earlier holding comes before a grant, and that of the same one after it.
	e, addr, place := line.event(), line.Address.As16(), byte(1)
	if e.Kind == eventlog.Released && e.Held > 0 {
		place = 0
	} else if e.Kind == eventlog.Released || e.Kind == eventlog.TornDown {
		place = 2
	}
	key := appendTime(append(binary.BigEndian.AppendUint32(nil, uint32(number)), addr[:]...), line.At)
	r.sorted.Add(e.Append(append(key, place)))
}

func later(a, b time.Time) time.Time { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

func (r *savedReader) assemble(l *Listing) {
	var (
		previous []byte
		found    = make([]Found, len(r.sources))
		number   int
		ended    = map[string]bool{}
	)
	assembler := Assembler{Emit: func(h Holding) {
		s := r.sources[number]
		if !found[number].Offer(h, r.Query) {
			return
		}
		l.Add(s.Source, h)
		if h.To.IsZero() && s.last.Before(r.At) && !ended[s.Node] {
			ended[s.Node] = true
			l.Notes = append(l.Notes, fmt.Sprintf("the last line from node %s is of %s, "+
				"so the holding may have been over by then", s.Node, s.last.In(l.Zone).Format(TimeLayout)))
		}
	}}
	for record := range r.sorted.All() {
		if bytes.Equal(record, previous) {
			continue
		}
		if !bytes.HasPrefix(previous, record[:groupSize]) {
			assembler.Finish()
		}
		previous = append(previous[:0], record...)
		number = int(binary.BigEndian.Uint32(record))
		e, _ := eventlog.Parse(record[savedKeySize+1:])
		assembler.Add(e)
		if r.WantsRefusal(e) {
			l.AddRefusal(r.sources[number].Source, e)
		}
	}
	assembler.Finish()
	for i, s := range r.sources {
		l.AddNearest(s.Source, found[i])
	}
}
