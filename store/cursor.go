package store

import (
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxCursor leaves room for white space around the longest address.
const maxCursor = 256

func cursorName(set int) string { return "last_reserved_ip." + strconv.Itoa(set) }

// Cursor returns the address last reserved from a range set, or the zero Addr
// if the file is missing or garbled.
func (tx *Tx) Cursor(set int) netip.Addr { return readCursor(tx.dir, set) }

// LastAddUnrecorded reports, without the lock, whether the address last given is
// reserved with no record, as it is after an ADD by host-local.
func (s *Store) LastAddUnrecorded() bool {
	d, err := openDir(s.Dir())
	if err != nil {
		return false
	}
	defer d.close()
	r, found := s.Get(readCursor(d, 0))
	return found && (r.Record == nil || r.Record.Adopted)
}

func readCursor(d *dir, set int) netip.Addr {
	data, _, _ := d.read(cursorName(set), maxCursor)
	a, _ := netip.ParseAddr(strings.TrimSpace(string(data)))
	return a.Unmap().WithZone("")
}

// SetCursor moves a range set's cursor. It cannot fail: a cursor that stays
// behind costs only the order in which addresses are tried.
func (tx *Tx) SetCursor(set int, addr netip.Addr) {
	name, text := cursorName(set), []byte(addr.String())
	if fd, st, err := tx.dir.open(name, unix.O_WRONLY); err == nil {
		// One write that covers the old text cannot be torn by a kill.
		done := st.Size <= int64(len(text)) && st.Nlink == 1 && writeAt(fd, text, 0) == nil
		unix.Close(fd)
		if done {
			return
		}
	}
	tx.loadIndex().markDirty()
	_ = tx.dir.remove(name)
	_ = tx.publish(name, text)
}
