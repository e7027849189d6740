package store

import (
	"bytes"
	"io"
	"iter"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// LogFile is one open file of a network's history. Reading takes no lock.
type LogFile struct {
	file *os.File
	// Size is how long it was when it was opened.
	Size int64
}

// OpenLog opens all the files before any is read, and returns the oldest first. It opens the newest
// first, so a rotation meanwhile can show a file under two names, but cannot hide one.
func (s *Store) OpenLog() (files []LogFile) {
	side := s.side()
	defer side.close()
	d, opened := side.top(false), map[uint64]bool{}
	for age := 0; d != nil && age < historyFiles; age++ {
		fd, st, err := d.open(historyFile(age), unix.O_RDONLY)
		if err == nil && opened[st.Ino] {
			unix.Close(fd)
		} else if err == nil {
			opened[st.Ino] = true
			files = append(files, LogFile{os.NewFile(uintptr(fd), historyFile(age)), st.Size})
		}
	}
	slices.Reverse(files)
	return files
}

// CloseLog closes what [Store.OpenLog] returned.
func CloseLog(files []LogFile) {
	for _, f := range files {
		f.file.Close()
	}
}

// From returns a reader of the file from an offset on.
func (f LogFile) From(offset int64) io.Reader {
	return io.NewSectionReader(f.file, offset, f.Size-offset)
}

// edgeSize holds a whole line of any length, beside a torn one.
const edgeSize = 16 << 10

func (f LogFile) linesAt(offset int64) [][]byte {
	text := make([]byte, min(edgeSize, f.Size))
	n, _ := f.file.ReadAt(text, offset)
	return bytes.Split(text[:n], []byte("\n"))
}

func firstWhole(lines iter.Seq2[int, []byte]) (eventlog.Event, bool) {
	for _, line := range lines {
		if e, whole := eventlog.Parse(line); whole {
			return e, true
		}
	}
	return eventlog.Event{}, false
}

// FirstEvent reports false if the file is empty, or starts with much damage.
func (f LogFile) FirstEvent() (eventlog.Event, bool) { return firstWhole(slices.All(f.linesAt(0))) }

// LastEvent reports false if the file is empty, or ends in much damage.
func (f LogFile) LastEvent() (eventlog.Event, bool) {
	return firstWhole(slices.Backward(f.linesAt(max(f.Size-edgeSize, 0))))
}

// Chunks yields the files' text in chunks of whole lines. A chunk is valid only until the next.
func Chunks(files []LogFile) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		buf := make([]byte, 128<<10)
		for _, f := range files {
			if !yieldLines(f.From(0), buf, yield) {
				return
			}
		}
	}
}

// History yields the [Chunks] of the whole log, the oldest first.
func (s *Store) History() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		files := s.OpenLog()
		defer CloseLog(files)
		Chunks(files)(yield)
	}
}

func yieldLines(r io.Reader, buf []byte, yield func([]byte) bool) bool {
	for carried := 0; ; {
		n, err := io.ReadFull(r, buf[carried:])
		chunk := buf[:carried+n]
		end := bytes.LastIndexByte(chunk, '\n')
		if err != nil || end <= 0 { // the end of the file, or damage with no newline in it
			end = len(chunk)
		}
		if !yield(chunk[:end]) {
			return false
		}
		if err != nil {
			return true
		}
		carried = copy(buf, chunk[end:])
	}
}
