package store

import (
	"bytes"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// This file has the note of the machines that have been seen to use a network at the same time.

const (
	// writersName has a line for each: its ID and its host name, quoted, with a tab between.
	writersName          = "writers"
	writersKind textKind = "ipam-local writers 1"
	// mostWriters bounds the note, since a machine may get a new ID at each boot.
	mostWriters = 64
)

func (s *side) readWriters() (writers []Machine) {
	for line := range strings.Lines(string(s.readText(writersName, writersKind))) {
		quotedID, quotedName, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "\t")
		id, _ := strconv.Unquote(quotedID) // the checksum has passed
		name, _ := strconv.Unquote(quotedName)
		writers = append(writers, Machine{ID: id, Hostname: name})
	}
	return writers
}

func (s *side) saveWriters(writers []Machine) {
	var text []byte
	for _, m := range writers[max(len(writers)-mostWriters, 0):] {
		text = append(text, strconv.Quote(m.ID)+"\t"+strconv.Quote(m.Hostname)+"\n"...)
	}
	s.replace(writersName, writersKind.seal(text))
}

// AddWriters notes that the machines have used the network at the same time.
func (tx *Tx) AddWriters(machines []Machine) {
	isNew := func(m Machine) bool { return slices.Contains(machines, m) }
	tx.side.saveWriters(append(slices.DeleteFunc(tx.side.readWriters(), isNew), machines...))
}

// DropWriters takes the chosen machines out of that note.
func (tx *Tx) DropWriters(chosen func(Machine) bool) {
	if writers := tx.side.readWriters(); slices.ContainsFunc(writers, chosen) {
		tx.side.saveWriters(slices.DeleteFunc(writers, chosen))
	}
}

// LastLogged returns the time of the history's last line from a boot, or the zero time.
func (s *Store) LastLogged(boot BootID) (last time.Time) {
	field := []byte("\t" + strconv.Quote(eventlog.ShortBoot(string(boot))) + "\t")
	for chunk := range s.History() {
		at := bytes.LastIndex(chunk, field)
		if at < 0 {
			continue
		}
		line, _, _ := bytes.Cut(chunk[bytes.LastIndexByte(chunk[:at], '\n')+1:], []byte("\n"))
		if e, whole := eventlog.Parse(line); whole && e.Boot == eventlog.ShortBoot(string(boot)) {
			last = e.Wall
		}
	}
	return last
}
