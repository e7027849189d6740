package history

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Position is how far a log has been read. The zero value is before its start.
type Position struct {
	// File is the first event of a file, which no rotation changes. Offset is the end of the last line read in it.
	File   string
	Offset int64
}

func nameOf(file store.LogFile) string {
	first, _ := file.FirstEvent()
	return string(first.Append(nil))
}

// End returns the place after the last event.
func End(s *store.Store) Position {
	files := s.OpenLog()
	defer store.CloseLog(files)
	for _, file := range slices.Backward(files) {
		if _, found := file.FirstEvent(); found {
			return Position{nameOf(file), file.Size}
		}
	}
	return Position{}
}

// ReadOn visits the events after p, and returns the place after them. If p's file has
// left the log, every event that is there is newer.
func ReadOn(s *store.Store, p Position, visit func(eventlog.Event) error) (Position, error) {
	files := s.OpenLog()
	defer store.CloseLog(files)
	start := len(files) - 1
	for start > 0 && nameOf(files[start]) != p.File {
		start--
	}
	for _, file := range files[max(start, 0):] {
		name, offset := nameOf(file), int64(0)
		if name == p.File && p.Offset <= file.Size {
			offset = p.Offset
		}
		// A last line that is not whole may be half written, so the place stays before it.
		for lines, more := bufio.NewReaderSize(file.From(offset), 16<<10), true; more; {
			text, err := lines.ReadSlice('\n')
			offset += int64(len(text))
			more = err == nil || errors.Is(err, bufio.ErrBufferFull)
			e, whole := eventlog.Parse(bytes.TrimSuffix(text, []byte("\n")))
			if !whole {
				continue
			}
			if err := visit(e); err != nil {
				return p, err
			}
			p = Position{name, offset}
		}
	}
	return p, nil
}

const followedKind = "ipam-local followed 1"

// SavedPosition returns what [SavePosition] kept, or the zero Position.
func SavedPosition(s *store.Store) (p Position) {
	_ = json.Unmarshal(s.ReadNote(store.FollowedNote, followedKind), &p) // a lost place only repeats lines
	return p
}

// SavePosition keeps p in the network's side state.
func SavePosition(s *store.Store, p Position) {
	if text, err := json.Marshal(p); err == nil {
		s.OverwriteNote(store.FollowedNote, followedKind, text)
	}
}
