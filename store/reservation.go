package store

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"time"
	"unicode"
)

// maxReservation is twice what Linux lets one environment variable hold, so no
// container ID that reached a plugin is too long.
const maxReservation = 256 << 10

func encodeOwner(o Owner) []byte { return []byte(string(o.ID) + "\r\n" + string(o.IfName)) }

func parseOwner(data []byte) Owner {
	trim := func(s string) string {
		return strings.TrimFunc(s, func(r rune) bool { return r == 0 || r == '\ufeff' || unicode.IsSpace(r) })
	}
	id, ifName, _ := strings.Cut(trim(string(data)), "\n")
	return Owner{ID: ContainerID(trim(id)), IfName: IfName(trim(ifName))}
}

// Reservation is a directory entry that is named for an address.
type Reservation struct {
	Addr  netip.Addr
	Owner Owner
	// Junk is set if the entry is not a readable file, and says why. Junk takes
	// up its address, has no owner, and is never removed.
	Junk error
	// Record is nil unless a record is bound to this very file.
	Record *Record

	mtime int64
}

// Same reports whether r and o are one file that has not been remade.
func (r Reservation) Same(o Reservation) bool {
	return r.Addr == o.Addr && r.Owner == o.Owner && r.mtime == o.mtime && r.Junk == nil && o.Junk == nil
}

// Compare orders a reservation and an address, for a binary search.
func (r Reservation) Compare(addr netip.Addr) int { return r.Addr.Compare(addr) }

// EarlierBoot reports whether the record shows that r was made before the
// machine last booted. It does not go by the file's mtime, which a step of the clock distorts.
func (r Reservation) EarlierBoot(now Instant) bool {
	return r.Record != nil && r.Record.Boot != "" && now.Boot != "" && r.Record.Boot != now.Boot
}

// Age is on the boot clock if the record allows, else from the file's mtime.
func (r Reservation) Age(now Instant) time.Duration {
	if r.Record != nil && r.Record.Boot != "" && r.Record.Boot == now.Boot {
		return max(now.Uptime-r.Record.Uptime, 0)
	}
	return max(now.Wall.Sub(time.Unix(0, r.mtime)), 0)
}

// Modified returns the file's mtime.
func (r Reservation) Modified() time.Time { return time.Unix(0, r.mtime) }

// unreadable reports whether r may well be a reservation, of an owner that we cannot learn.
func (r Reservation) unreadable() bool { return mayHaveContent(r.Junk) }

// mayHaveContent tells a read that failed from one that met nothing, or junk such as a directory.
func mayHaveContent(readErr error) bool {
	return readErr != nil && !isAbsent(readErr) &&
		!errors.Is(readErr, errNotRegular) && !errors.Is(readErr, errTooLarge)
}

// bind attaches record if it was made for this file. After host-local or an
// admin has remade the file, the record describes some other sandbox.
func (r *Reservation) bind(record *Record) {
	if record != nil && record.Owner == r.Owner && slices.Contains(record.bindings, binding{r.Addr, r.mtime}) {
		r.Record, r.Owner = record, record.Owner // the same text, held once
	}
}

// listAddresses returns the entries that host-local would take for addresses.
func listAddresses(d *dir) ([]netip.Addr, error) {
	names, err := d.names()
	addrs := make([]netip.Addr, 0, len(names))
	var buf [len("ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff")]byte
	for _, name := range names {
		a, bad := netip.ParseAddr(name)
		if bad == nil && a.Zone() == "" && !a.Is4In6() && string(a.AppendTo(buf[:0])) == name {
			addrs = append(addrs, a)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs), err
}

func readReservation(d *dir, addr netip.Addr) (r Reservation, found bool, err error) {
	data, mtime, err := d.read(addr.String(), maxReservation)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return r, false, nil
	case errors.Is(err, errNotRegular), errors.Is(err, errTooLarge), errors.Is(err, fs.ErrPermission):
		st, _ := d.stat(addr.String())
		return Reservation{Addr: addr, Junk: err, mtime: st.Mtim.Nano()}, true, nil
	case err != nil:
		return Reservation{Addr: addr, Junk: err}, true, err
	}
	return Reservation{Addr: addr, Owner: parseOwner(data), mtime: mtime}, true, nil
}

// readEach reads the reservations of addrs. One bad file does not stop the others.
func readEach(ctx context.Context, d *dir, addrs []netip.Addr) ([]Reservation, error) {
	var errs []error
	all := make([]Reservation, 0, len(addrs))
	for _, addr := range addrs {
		if ctx.Err() != nil {
			break
		}
		r, found, err := readReservation(d, addr)
		if err != nil {
			errs = append(errs, err)
		}
		if found {
			all = append(all, r)
		}
	}
	return all, errors.Join(errs...)
}
