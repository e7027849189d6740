// Package store keeps a network's reservations in host-local's files, under
// host-local's lock, with side state next to them.
//
// The reservation files are the only truth. The real host-local may use the
// directory at any moment, and admins remove files by hand. Side state (records,
// cooling stamps, settings, the history and the index) may be missing, torn,
// stale or unwritable; that never fails a call and never frees an address.
//
// Start with [Open] and [Store.Update], as the example does. docs/store.md has the format.
package store

import (
	"context"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/store"
)

// DefaultDataDir is where host-local keeps its networks.
const DefaultDataDir = store.DefaultDataDir

type (
	// Network is the name of a CNI network. Its method Valid reports whether it can name a directory.
	Network = store.Network
	// ContainerID is a runtime's name for a sandbox. Read from a file, it is any text.
	ContainerID = store.ContainerID
	// IfName is the name of an interface inside a sandbox.
	IfName = store.IfName
	// Owner is the attachment that a reservation belongs to, with the fields ID
	// and IfName. Old files have no IfName, and an empty file has no ID either.
	Owner = store.Owner
	// PodUID is a pod's Kubernetes UID. It outlasts the pod's sandboxes.
	PodUID = store.PodUID
	// Pod names the pod of a sandbox, with the fields Namespace, Name and UID.
	Pod = store.Pod

	// Reservation is a directory entry that is named for an address, with its Addr, Owner and Record.
	Reservation = store.Reservation
	// Record is what is known of an attachment beyond its reservation files.
	Record = store.Record
	// NetNS is what ADD saw of a sandbox's network namespace.
	NetNS = store.NetNS
	// Vantage is the inodes of a process's own namespaces.
	Vantage = store.Vantage
	// Snapshot is a network's Reservations and Records, as read without the lock.
	Snapshot = store.Snapshot
	// Stamp says that an address is cooling, and for how much longer.
	Stamp = store.Stamp
	// Options are the HistorySize and the Sticky period, which every writer of a network must follow.
	Options = store.Options
	// LockTimeoutError says that another process held a network's lock for too long.
	LockTimeoutError = store.LockTimeoutError

	// Clock tells the time.
	Clock = store.Clock
	// Instant is a moment on the boot clock and on the wall clock.
	Instant = store.Instant
	// BootID names one boot of the machine.
	BootID = store.BootID
)

// SystemClock returns the machine's clock.
func SystemClock() Clock { return store.SystemClock() }

// Networks lists the networks that have a directory or side state in dataDir.
func Networks(dataDir string) ([]Network, error) { return store.Networks(dataDir) }

// Store is one network's directory. It holds nothing open between calls.
type Store store.Store

func (s *Store) inner() *store.Store { return (*store.Store)(s) }

// Open returns the store of a network. It touches no file.
func Open(dataDir string, network Network, clock Clock) (*Store, error) {
	s, err := store.Open(dataDir, network, clock)
	return (*Store)(s), err
}

// With returns the same network with other options. Without any, a store keeps no
// history and sets no address aside.
func (s *Store) With(options Options) *Store { return (*Store)(s.inner().With(options)) }

// Network returns the network's name.
func (s *Store) Network() Network { return s.inner().Network() }

// DataDir returns the directory that holds the network's directory.
func (s *Store) DataDir() string { return s.inner().DataDir() }

// Dir returns the network's directory.
func (s *Store) Dir() string { return s.inner().Dir() }

// Update runs change under the network's lock, making the directory if need be.
// If change fails or panics, the reservations that it made are removed; what it
// released stays released. Waiting for the lock ends with a *LockTimeoutError.
func (s *Store) Update(ctx context.Context, lockTimeout time.Duration, change func(*Tx) error) error {
	return s.inner().Update(ctx, lockTimeout, func(tx *store.Tx) error { return change((*Tx)(tx)) })
}

// Snapshot reads the whole network and writes nothing. It returns what it could read along with any error.
func (s *Store) Snapshot(ctx context.Context) (Snapshot, error) { return s.inner().Snapshot(ctx) }

// Addresses lists the taken addresses in order, without the lock.
func (s *Store) Addresses() ([]netip.Addr, error) { return s.inner().Addresses() }

// Has reports whether addr is taken, without the lock.
func (s *Store) Has(addr netip.Addr) bool { return s.inner().Has(addr) }

// LastAddUnrecorded reports whether the address last given has no record, as after an ADD by host-local.
func (s *Store) LastAddUnrecorded() bool { return s.inner().LastAddUnrecorded() }

// Cooling reads, without the lock, the stamps that are newer than cooldown.
func (s *Store) Cooling(cooldown time.Duration) *Cooling {
	return (*Cooling)(s.inner().Cooling(cooldown))
}

// Cooling is the addresses released within a cooldown. Some may have been reserved again since.
type Cooling store.Cooling

func (c *Cooling) inner() *store.Cooling { return (*store.Cooling)(c) }

// Stamps returns one stamp for each address, the one released longest ago first.
func (c *Cooling) Stamps() []Stamp { return c.inner().Stamps() }

// LastHeldBy returns the cooling addresses whose last owner was this container or this pod, newest first.
func (c *Cooling) LastHeldBy(id ContainerID, uid PodUID) []netip.Addr {
	return c.inner().LastHeldBy(id, uid)
}
