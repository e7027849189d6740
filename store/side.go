package store

import (
	"bytes"
	"hash/fnv"
	"strconv"
)

const (
	// sideRoot cannot be a network's name, since those start with a letter or digit.
	sideRoot     = ".ipam-local"
	settingsName = "settings"
	// maxSideText is above the settings of the largest config that is accepted.
	maxSideText = 8 << 20
)

// side is a network's side state. Its methods return no errors: what cannot be
// read is absent, and what cannot be written is lost.
type side struct {
	store        *Store
	dir, records *dir
}

func (s *Store) side() *side { return &side{store: s} }

func (s *side) close() {
	s.dir.close()
	s.records.close()
}

// top returns <dataDir>/.ipam-local/<network>, or nil.
func (s *side) top(create bool) *dir {
	if s.dir == nil {
		data, _ := openDir(s.store.dataDir)
		defer data.close()
		root := data.sub(sideRoot, create)
		defer root.close()
		s.dir = root.sub(string(s.store.network), create)
	}
	return s.dir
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
	recordKind   textKind = "ipam-local record 1"
	settingsKind textKind = "ipam-local settings 1"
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

func (s *side) readSettings() []byte {
	d := s.top(false)
	if d == nil {
		return nil
	}
	data, _, _ := d.read(settingsName, maxSideText)
	return settingsKind.unseal(data)
}

// SaveSettings keeps the ranges and settings of an ADD, for reports.
func (tx *Tx) SaveSettings(settings []byte) {
	if bytes.Equal(tx.side.readSettings(), settings) {
		return
	}
	if d := tx.side.top(true); d != nil {
		_ = d.recreate(settingsName, settingsKind.seal(settings))
	}
}
