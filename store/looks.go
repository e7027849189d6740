package store

import (
	"bytes"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// This file has what ADD notes of its looks at the kernel.

const (
	// walkedName has the reading of the directory after which ADD last gave netns IDs to host-local's sandboxes.
	walkedName          = "walked"
	walkedKind textKind = "ipam-local walked 1"
	// failedLookName has the Unix time and the error of the last ADD that went on without a whole answer.
	failedLookName          = "failed-look"
	failedLookKind textKind = "ipam-local failed-look 1"
	// peersName is kept beyond about 1,150 netns IDs. It has the boot ID, a newline, 8 bytes of the host's
	// netns cookie, and then 4 bytes each for an interface's index and the ID behind it.
	peersName          = "peers"
	peersKind textKind = "ipam-local peers 1"
)

// Scan names one reading of the whole directory. The index makes a new one after any other writer, and after a reboot.
type Scan uint64

func (s Scan) text() string { return strconv.FormatUint(uint64(s), 10) }

// LastScan returns the latest, and whether [Tx.MarkWalked] has been told of it. Call [Tx.Owned] first.
func (tx *Tx) LastScan() (scan Scan, walked bool) {
	scan = Scan(tx.loadIndex().scanned)
	return scan, string(tx.side.readText(walkedName, walkedKind)) == scan.text()
}

// MarkWalked notes that the sandboxes which another writer started before scan have been given netns IDs.
func (tx *Tx) MarkWalked(scan Scan) {
	if d := tx.side.top(true); d != nil {
		d.overwrite(walkedName, walkedKind.seal([]byte(scan.text())))
	}
}

// NoteFailedLook counts an ADD that went on without a whole answer from the kernel, and keeps the error.
func (s *Store) NoteFailedLook(cause string) {
	side := s.side()
	defer side.close()
	side.addCounts(map[eventlog.Counter]uint64{eventlog.FailedLooks: 1})
	text := strconv.FormatInt(s.clock().Wall.Unix(), 10) + " " + cause
	s.OverwriteNote(failedLookName, string(failedLookKind), []byte(text))
}

// LastFailedLook returns what [Store.NoteFailedLook] last kept. The cause is empty if no look has failed.
func (s *Store) LastFailedLook() (at time.Time, cause string) {
	number, cause, _ := strings.Cut(string(s.ReadNote(failedLookName, string(failedLookKind))), " ")
	seconds, _ := strconv.ParseInt(number, 10, 64)
	return time.Unix(seconds, 0), cause
}

// SavePeers keeps what a look has learnt of the host's interfaces, until the next boot. If two ADDs write
// at once, the checksum fails and the next one learns it again.
func (s *Store) SavePeers(note []byte) {
	s.OverwriteNote(peersName, string(peersKind), append([]byte(s.clock().Boot+"\n"), note...))
}

// ReadPeers returns what [Store.SavePeers] has kept in this boot, or nil.
func (s *Store) ReadPeers() []byte {
	boot, note, _ := bytes.Cut(s.ReadNote(peersName, string(peersKind)), []byte("\n"))
	if len(boot) == 0 || BootID(boot) != s.clock().Boot {
		return nil
	}
	return note
}
