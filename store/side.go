package store

import (
	"bytes"
	"errors"
	"hash/fnv"
	"io/fs"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// sideRoot cannot be a network's name, since those start with a letter or digit.
	sideRoot     = ".ipam-local"
	settingsName = "settings"
	// FollowedNote has how far the agent has printed the history.
	FollowedNote = "followed"
	// maxSideText is above the settings of the largest config that is accepted.
	maxSideText = 8 << 20
)

// side is a network's side state. Its methods return no errors: what cannot be
// read is absent, and what cannot be written is lost.
type side struct {
	store        *Store
	dir, records *dir
	closed       bool
}

func (s *Store) side() *side { return &side{store: s} }

func (s *side) close() {
	s.dir.close()
	s.records.close()
	s.dir, s.records, s.closed = nil, nil, true
}

// top opens <dataDir>/.ipam-local/<network> on first use, and makes it if create
// is set. It returns nil if that fails.
func (s *side) top(create bool) *dir {
	if s.dir == nil && !s.closed {
		data, _ := openDir(s.store.dataDir)
		defer data.close()
		root := data.sub(sideRoot, create)
		defer root.close()
		s.dir = root.sub(string(s.store.network), create)
	}
	return s.dir
}

// SideDir returns the directory of the network's side state.
func (s *Store) SideDir() string { return filepath.Join(s.dataDir, sideRoot, string(s.network)) }

// CheckSideState fails if this process is not allowed to read the side state, which
// other methods then take for absent.
func (s *Store) CheckSideState() error {
	path := s.SideDir()
	if err := unix.Access(path, unix.R_OK|unix.X_OK); errors.Is(err, fs.ErrPermission) {
		return &fs.PathError{Op: "read", Path: path, Err: err}
	}
	return nil
}

// digest is FNV-1a. It guards against accidents only, and unlike the crypto
// packages it adds nothing to the plugin's start-up.
func digest(data []byte) uint64 {
	h := fnv.New64a()
	h.Write(data)
	return h.Sum64()
}

// golden is 2^64 over the golden ratio. Multiplying by it spreads similar numbers.
const golden = 0x9e3779b97f4a7c15

// textKind names a kind of text file and the version of its format.
type textKind string

const (
	recordKind   textKind = "ipam-local record 3"
	settingsKind textKind = "ipam-local settings 3"
	countersKind textKind = "ipam-local counters 1"
	observedKind textKind = "ipam-local observed 1"
	jobKind      textKind = "ipam-local job 1"

	// Earlier versions are still read. They lack some of today's lines.
	settingsKind2 textKind = "ipam-local settings 2"
	settingsKind1 textKind = "ipam-local settings 1"
)

func (k textKind) heading(body []byte) string {
	return string(k) + " " + strconv.FormatUint(digest(body), 16)
}

// seal puts a line with the kind and a checksum before body.
func (k textKind) seal(body []byte) []byte {
	return append([]byte(k.heading(body)+"\n"), body...)
}

// unseal returns the body, or nil for a torn file or another version.
func (k textKind) unseal(data []byte) []byte {
	heading, body, _ := bytes.Cut(data, []byte("\n"))
	if string(heading) != k.heading(body) {
		return nil
	}
	return body
}

// readText returns the body of a sealed file of one of the kinds, or nil.
func (s *side) readText(name string, kinds ...textKind) []byte {
	d := s.top(false)
	if d == nil {
		return nil
	}
	data, _, _ := d.read(name, maxSideText)
	for _, kind := range kinds {
		if body := kind.unseal(data); body != nil {
			return body
		}
	}
	return nil
}

// replace renames the new file into place, so that neither a crash nor a reader
// without the lock ever finds it missing. The caller holds the network's lock.
func (s *side) replace(name string, data []byte) {
	if d := s.top(true); d != nil && d.recreate(stagedName, data) == nil {
		_ = unix.Renameat(d.fd, stagedName, d.fd, name)
	}
}

// Settings returns what [Tx.SaveSettings] last stored, or nil.
func (s *Store) Settings() []byte {
	side := s.side()
	defer side.close()
	return side.readSettings()
}

// Settings is [Store.Settings] under the lock.
func (tx *Tx) Settings() []byte { return tx.side.readSettings() }

func (s *side) readSettings() []byte {
	return s.readText(settingsName, settingsKind, settingsKind2, settingsKind1)
}

// SaveSettings keeps the ranges and settings of an ADD, for reports.
func (tx *Tx) SaveSettings(settings []byte) {
	tx.side.replace(settingsName, settingsKind.seal(settings))
}

// ReadNote returns the body of a checksummed side file, or nil.
func (s *Store) ReadNote(name, kind string) []byte {
	side := s.side()
	defer side.close()
	return side.readText(name, textKind(kind))
}

// OverwriteNote takes no lock. A crash or a second writer can tear the note, which then reads as absent.
func (s *Store) OverwriteNote(name, kind string, body []byte) {
	side := s.side()
	defer side.close()
	if d := side.top(false); d != nil {
		d.overwrite(name, textKind(kind).seal(body))
	}
}
