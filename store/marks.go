package store

import (
	"fmt"
	"hash/fnv"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	occupiedNote, occupiedKind = "occupied", "ipam-local occupied 1"
	checkedNote, checkedKind   = "checked", "ipam-local checked 1"
)

// OutsideChange names the latest change by another writer, or is 0 if that has been marked as checked.
// Call [Tx.Owned] first.
//
// Deprecated: ADD asks the kernel, and neither reads nor writes this mark.
func (tx *Tx) OutsideChange() uint64 {
	change := tx.inner().LastScan() | 1
	if string(tx.inner().ReadNote(checkedNote, checkedKind)) == strconv.FormatUint(change, 10) {
		return 0
	}
	return change
}

// MarkChecked notes that the directory has been checked since change.
//
// Deprecated: ADD asks the kernel, and neither reads nor writes this mark.
func (tx *Tx) MarkChecked(change uint64) {
	if change != 0 && change == tx.OutsideChange() {
		tx.inner().WriteNote(checkedNote, checkedKind, []byte(strconv.FormatUint(change, 10)))
	}
}

func (tx *Tx) servedPath(wire string) string {
	digest := fnv.New64a()
	digest.Write([]byte(wire))
	return filepath.Join(filepath.Dir(tx.inner().Store().SideDir()), fmt.Sprintf(".served-%x", digest.Sum64()))
}

// AnotherServed reports whether another network was the last to be marked as serving wire.
//
// Deprecated: ADD asks the kernel, and neither reads nor writes this mark.
func (tx *Tx) AnotherServed(wire string) bool {
	name, err := os.ReadFile(tx.servedPath(wire))
	return wire != "" && err == nil && Network(name) != tx.inner().Store().Network()
}

// MarkServed notes that this network now serves wire.
//
// Deprecated: ADD asks the kernel, and neither reads nor writes this mark.
func (tx *Tx) MarkServed(wire string) {
	if path := tx.servedPath(wire); wire != "" && os.MkdirAll(filepath.Dir(path), 0o700) == nil {
		_ = os.WriteFile(path, []byte(tx.inner().Store().Network()), 0o600) // side state never fails a call
	}
}

// Occupied returns what [Tx.SaveOccupied] last stored in this boot.
//
// Deprecated: ADD asks the kernel, and neither reads nor writes this mark.
func (tx *Tx) Occupied() []netip.Addr {
	boot, list, _ := strings.Cut(string(tx.inner().ReadNote(occupiedNote, occupiedKind)), "\n")
	var addrs []netip.Addr
	for text := range strings.FieldsSeq(list) {
		if a, err := netip.ParseAddr(text); err == nil && BootID(boot) == tx.inner().Now().Boot {
			addrs = append(addrs, a)
		}
	}
	return addrs
}

// SaveOccupied replaces what [Tx.Occupied] returns.
//
// Deprecated: ADD asks the kernel, and neither reads nor writes this mark.
func (tx *Tx) SaveOccupied(addrs []netip.Addr) {
	body := []byte(tx.inner().Now().Boot + "\n")
	for _, a := range addrs {
		body = append(a.AppendTo(body), '\n')
	}
	tx.inner().WriteNote(occupiedNote, occupiedKind, body)
}
