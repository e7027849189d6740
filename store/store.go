// Package store keeps a network's reservations in host-local's files, under
// host-local's lock, with side state next to them.
//
// A reservation file makes its address taken, and a record can withhold one whose file is gone. The real host-local may use the
// directory at any moment, and admins remove files by hand. Side state (records,
// cooling stamps, settings, the history and the owner index) may be missing, torn,
// stale or unwritable; that never fails a call and never frees an address.
//
// The package knows nothing of CNI verbs or runtimes. docs/store.md has the format.
//
// Other programs may rely on the names in the example: [Open], [SystemClock], [Store.Update], [Store.Has],
// [Store.Cooling], [Tx.Reserve], [Tx.Owned] and [Tx.Release], with their types. The other exported
// names serve this module's commands, and may change in any release.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Store is one network's directory. It holds nothing open between calls.
type Store struct {
	dataDir string
	network Network
	clock   Clock
	options Options
}

// Options are the settings of a network that every writer must follow. With the
// zero value, a store keeps no history and sets no address aside.
type Options struct {
	// HistorySize is the most that the history may take up, in bytes.
	HistorySize int64
	// Sticky is how long a released address stays set aside for its pod's name.
	Sticky time.Duration
}

// With returns the same network with other options.
func (s *Store) With(options Options) *Store {
	changed := *s
	changed.options = options
	return &changed
}

// Open returns the store of a network. It touches no file.
func Open(dataDir string, network Network, clock Clock) (*Store, error) {
	if !network.Valid() {
		return nil, fmt.Errorf("%q is not a network name", network)
	}
	return &Store{dataDir: dataDir, network: network, clock: clock}, nil
}

// Networks lists the networks that have a directory or side state in dataDir.
func Networks(dataDir string) ([]Network, error) {
	entries, err := os.ReadDir(dataDir)
	if err != nil {
		return nil, err
	}
	withSideState, _ := os.ReadDir(filepath.Join(dataDir, sideRoot))
	var networks []Network
	for _, e := range append(entries, withSideState...) {
		if n := Network(e.Name()); e.IsDir() && n.Valid() && n != "lost+found" {
			networks = append(networks, n)
		}
	}
	slices.Sort(networks)
	return slices.Compact(networks), nil
}

// Network returns the network's name.
func (s *Store) Network() Network { return s.network }

// DataDir returns the directory that holds the network's directory.
func (s *Store) DataDir() string { return s.dataDir }

// Dir returns the network's directory.
func (s *Store) Dir() string { return filepath.Join(s.dataDir, string(s.network)) }

// Update runs change under the network's lock, making the directory if need be.
// If change fails or panics, the reservations that it made are removed; what it
// released stays released. Waiting for the lock ends with a *LockTimeoutError.
func (s *Store) Update(ctx context.Context, lockTimeout time.Duration, change func(*Tx) error) (err error) {
	var (
		d    *dir
		held fileLock
	)
	began := time.Now()
	err = s.makingRoom(s.spareState, func() (err error) {
		d, held, err = lockNetwork(ctx, s.Dir(), lockTimeout)
		return err
	})
	if err != nil {
		return err
	}
	defer d.close()
	defer held.release()

	tx := &Tx{dir: d, side: s.side(), now: s.clock(), queued: time.Since(began)}
	succeeded := false
	defer func() {
		if !succeeded {
			err = errors.Join(err, tx.rollBack())
		}
		tx.finish()
		tx.neighbours.unlock()
	}()
	err = change(tx)
	succeeded = err == nil
	return err
}

// Snapshot is a network as read without the lock. Any of it may be out of date.
type Snapshot struct {
	// Exists is whether the network has a directory.
	Exists bool
	// OnNetworkFS is whether that is on a filesystem that several machines can mount.
	OnNetworkFS bool
	// Changed is when an entry was last made in the directory, or removed from it.
	Changed time.Time
	// Reservations are in address order.
	Reservations []Reservation
	// Records holds every readable record, bound to a reservation or not.
	Records []*Record
	// Writers are the machines that have been seen to use the network at the same time.
	Writers []Machine
}

// SideSnapshot is the part of a [Snapshot] that is side state. What cannot be read counts as absent.
func (s *Store) SideSnapshot(ctx context.Context) (snap Snapshot) {
	side := s.side()
	defer side.close()
	_ = side.eachRecord(ctx, func(r *Record) { snap.Records = append(snap.Records, r) })
	snap.Writers = side.readWriters()
	return snap
}

// Snapshot reads the whole network and writes nothing. It returns what it could
// read along with any error.
func (s *Store) Snapshot(ctx context.Context) (Snapshot, error) {
	// Records first: a record then never names a reservation that is absent only
	// because its ADD had yet to run.
	snap := s.SideSnapshot(ctx)

	d, err := openDir(s.Dir())
	if errors.Is(err, fs.ErrNotExist) {
		return snap, nil
	}
	if err != nil {
		return snap, err
	}
	defer d.close()
	snap.Exists, snap.OnNetworkFS = true, d.onNetworkFS()
	addrs, listErr := listAddresses(d)
	st, _ := d.stat(".")
	snap.Changed = time.Unix(st.Ctim.Unix())
	snap.Reservations, err = readEach(ctx, d, addrs)
	for _, record := range snap.Records {
		for _, b := range record.bindings {
			if i, found := slices.BinarySearchFunc(snap.Reservations, b.addr, Reservation.Compare); found {
				snap.Reservations[i].bind(record)
			}
		}
	}
	return snap, cmp.Or(ctx.Err(), errors.Join(listErr, err))
}

// Addresses lists the taken addresses in order, without the lock.
func (s *Store) Addresses() ([]netip.Addr, error) {
	d, err := openDir(s.Dir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer d.close()
	return listAddresses(d)
}

// Has reports whether addr is taken, without the lock.
func (s *Store) Has(addr netip.Addr) bool {
	_, err := os.Lstat(filepath.Join(s.Dir(), addr.String()))
	return err == nil
}

// Cooling reads, without the lock, the stamps that are newer than cooldown.
func (s *Store) Cooling(cooldown time.Duration) *Cooling {
	side := s.side()
	defer side.close()
	return side.readCooling(s.clock(), cooldown)
}

// Newest returns, without the lock, a text that changes whenever the reservations do, and when the newest was made.
func (s *Store) Newest() (state string, made time.Time) {
	d, err := openDir(s.Dir())
	if err != nil {
		return "", made
	}
	defer d.close()
	addrs, _ := listAddresses(d)
	var newest int64
	for _, a := range addrs {
		st, _ := d.stat(a.String())
		newest = max(newest, st.Ctim.Nano())
	}
	return fmt.Sprint(len(addrs), " ", newest), time.Unix(0, newest)
}
