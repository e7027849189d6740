// Package spool sorts more records than fit in memory.
package spool

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/flate"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"slices"
)

// inMemory is how many bytes are sorted at a time. Each such run then goes to a temporary file.
const inMemory = 3 << 20

// bufferSize is small, since most lists are, and clearing a large buffer would be much of a short query's time.
const bufferSize = 64 << 10

// Spool is a list of records, which it gives back in the order of their bytes. The zero value is empty.
type Spool struct {
	// pending are the records that are not in a run yet. The latest lie in buffer.
	pending     [][]byte
	pendingSize int
	buffer      []byte
	count       int

	file   *os.File
	packer *flate.Writer
	// ends has the offset at which each run ends.
	ends []int64
	err  error
}

// Add copies record.
func (s *Spool) Add(record []byte) {
	if s.pendingSize > inMemory {
		s.fail(s.writeRun())
		s.pending = nil
		s.pendingSize = 0
	}
	if len(s.buffer)+len(record) > cap(s.buffer) {
		s.buffer = make([]byte, 0, max(bufferSize, len(record)))
	}
	s.pendingSize += len(record)
	s.buffer = append(s.buffer, record...)
	s.pending = append(s.pending, s.buffer[len(s.buffer)-len(record):])
	s.count++
}

// Len is how many records were added.
func (s *Spool) Len() int { return s.count }

func (s *Spool) fail(err error) {
	if s.err == nil && err != nil {
		s.err = fmt.Errorf("sort in a temporary file; ask for less, or set TMPDIR: %w", err)
	}
}

func (s *Spool) writeRun() (err error) {
	if s.err != nil {
		return nil
	}
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "ipam-history"); err != nil {
			return err
		}
		_ = os.Remove(s.file.Name()) // so that a kill leaves nothing; Windows allows that only after Close
		s.packer, _ = flate.NewWriter(nil, flate.BestSpeed)
	}
	slices.SortFunc(s.pending, bytes.Compare)
	out := bufio.NewWriter(s.file)
	s.packer.Reset(out)
	for _, record := range s.pending { // Close reports what went wrong
		_, _ = s.packer.Write(binary.BigEndian.AppendUint32(nil, uint32(len(record))))
		_, _ = s.packer.Write(record)
	}
	if err := cmp.Or(s.packer.Close(), out.Flush()); err != nil {
		return err
	}
	end, err := s.file.Seek(0, io.SeekCurrent)
	s.ends = append(s.ends, end)
	return err
}

// run is a sorted part of the records, at the first that has yet to be yielded.
type run struct {
	first []byte
	// next moves on, and returns io.EOF at the end.
	next func(previous []byte) ([]byte, error)
}

func (s *Spool) runs() []*run {
	slices.SortFunc(s.pending, bytes.Compare)
	rest, start := s.pending, int64(0)
	all := []*run{{next: func([]byte) (record []byte, _ error) {
		if len(rest) == 0 {
			return nil, io.EOF
		}
		record, rest = rest[0], rest[1:]
		return record, nil
	}}}
	for _, end := range s.ends {
		in := flate.NewReader(io.NewSectionReader(s.file, start, end-start))
		size := make([]byte, 4)
		all = append(all, &run{next: func(previous []byte) ([]byte, error) {
			if _, err := io.ReadFull(in, size); err != nil {
				return nil, err
			}
			n := int(binary.BigEndian.Uint32(size))
			record := slices.Grow(previous[:0], n)[:n]
			_, err := io.ReadFull(in, record)
			return record, err
		}})
		start = end
	}
	return all
}

// All yields the records in order, each valid until the next. It can be called again.
func (s *Spool) All() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		var queue []*run // the run with the least record is last
		advance := func(r *run) {
			var err error
			if r.first, err = r.next(r.first); err == nil {
				at, _ := slices.BinarySearchFunc(queue, r,
					func(a, b *run) int { return bytes.Compare(b.first, a.first) })
				queue = slices.Insert(queue, at, r)
			} else if !errors.Is(err, io.EOF) {
				s.fail(err)
			}
		}
		for _, r := range s.runs() {
			advance(r)
		}
		for len(queue) > 0 && s.err == nil {
			least := queue[len(queue)-1]
			queue = queue[:len(queue)-1]
			if !yield(least.first) {
				return
			}
			advance(least)
		}
	}
}

// Close returns the first error of all the calls. With one, All has left records out.
func (s *Spool) Close() error {
	if s.file != nil {
		_, _ = s.file.Close(), os.Remove(s.file.Name())
	}
	return s.err
}
