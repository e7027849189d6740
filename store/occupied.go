package store

import (
	"net/netip"
	"strconv"
	"strings"
)

const occupiedName = "occupied"

// OutsideChange returns 0 if only this package has changed the directory since an
// ADD last checked it for missing files. Otherwise it returns a number that names
// the latest outside change. Call [Tx.Owned] first. For this module's commands only.
func (tx *Tx) OutsideChange() uint64 { return tx.loadIndex().outsideChange }

// MarkChecked notes that an ADD has checked the directory since change. It does
// nothing if there has been another change. For this module's commands only.
func (tx *Tx) MarkChecked(change uint64) {
	if x := tx.loadIndex(); change != 0 && x.outsideChange == change {
		x.outsideChange, x.dirty = 0, true
	}
}

// servedName is that of a file beside the networks' side state. It names the network
// whose ADD last checked a wire.
func servedName(wire string) string { return ".served-" + strconv.FormatUint(digest([]byte(wire)), 16) }

// AnotherServed reports whether another network in the data directory has made ADDs on
// this wire since ours did, as when a rename is rolled back. Its pods may have addresses
// that are free in our directory. For this module's commands only.
func (tx *Tx) AnotherServed(wire string) bool {
	if wire == "" {
		return false
	}
	root := tx.side.openRoot(false)
	defer root.close()
	if root == nil {
		return false
	}
	name, _, err := root.read(servedName(wire), maxSideText)
	return err == nil && Network(name) != tx.side.store.network
}

// MarkServed notes that this network now serves the wire. For this module's commands only.
func (tx *Tx) MarkServed(wire string) {
	if wire == "" {
		return
	}
	if root := tx.side.openRoot(true); root != nil {
		defer root.close()
		_ = root.recreate(servedName(wire), []byte(tx.side.store.network))
	}
}

// Occupied returns the addresses that an ADD in this boot saw on a sandbox's
// interface although they have no file. For this module's commands only.
func (tx *Tx) Occupied() []netip.Addr {
	boot, list, _ := strings.Cut(string(tx.side.readText(occupiedName, occupiedKind)), "\n")
	if BootID(boot) != tx.now.Boot {
		return nil
	}
	var addrs []netip.Addr
	for text := range strings.FieldsSeq(list) {
		if a, err := netip.ParseAddr(text); err == nil {
			addrs = append(addrs, a)
		}
	}
	return addrs
}

// SaveOccupied replaces what [Tx.Occupied] returns. For this module's commands only.
func (tx *Tx) SaveOccupied(addrs []netip.Addr) {
	if len(addrs) == 0 {
		if d := tx.side.top(false); d != nil {
			_ = d.remove(occupiedName)
		}
		return
	}
	body := []byte(tx.now.Boot + "\n")
	for _, a := range addrs {
		body = append(a.AppendTo(body), '\n')
	}
	tx.side.replace(occupiedName, occupiedKind.seal(body))
}

// CountAtMost returns a number that the reservations of addr's family do not exceed,
// without listing the directory. Call [Tx.Owned] first. For this module's commands only.
func (tx *Tx) CountAtMost(addr netip.Addr) int { return int(*tx.loadIndex().countOf(addr)) }
