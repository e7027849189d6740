package store

import (
	"context"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/dirlock"
)

// Two networks may hand out one range on one link, and each has a lock of its own. The kernel shows
// an address only some time after its ADD, so until then only the other network's file shows it.

// An ADD waits for those of other networks, each of which takes about a millisecond. If one is stuck, this
// network's ADDs queue up behind each other, so the time that they have spent in that queue counts.
const longestNeighbourWait, shortestNeighbourWait = 5 * time.Second, 100 * time.Millisecond

// Neighbours returns the other networks in s's data directory, as far as they can be listed.
func (s *Store) Neighbours() []*Store {
	names, _ := Networks(s.dataDir)
	var others []*Store
	for _, name := range names {
		if name != s.network {
			others = append(others, s.neighbour(name))
		}
	}
	return others
}

func (s *Store) neighbour(name Network) *Store {
	return &Store{dataDir: s.dataDir, network: name, clock: s.clock}
}

// neighbours is the locked data directory, and the other networks in it.
type neighbours struct {
	dataDir *dir
	names   []Network
	release func()
}

// LockNeighbours keeps the ADDs of the data directory's other networks waiting until the transaction
// ends. If one of them is stuck, it goes on without: the two may well be on different links.
func (tx *Tx) LockNeighbours(ctx context.Context) {
	dataDir, err := openDir(tx.side.store.dataDir)
	if err != nil {
		return
	}
	tx.neighbours.dataDir = dataDir
	wait := max(longestNeighbourWait-tx.queued, shortestNeighbourWait)
	tx.neighbours.release, _ = dirlock.Take(ctx, dataDir.fd, wait)
	names, _ := dataDir.names()
	for _, name := range names {
		if n := Network(name); n.Valid() && n != tx.side.store.network {
			tx.neighbours.names = append(tx.neighbours.names, n)
		}
	}
}

func (n neighbours) unlock() {
	if n.release != nil {
		n.release()
	}
	n.dataDir.close()
}

// NeighboursWith returns the networks that have a file for addr. Call [Tx.LockNeighbours] first.
func (tx *Tx) NeighboursWith(addr netip.Addr) (others []*Store) {
	for _, name := range tx.neighbours.names {
		if _, err := tx.neighbours.dataDir.stat(string(name) + "/" + addr.String()); err == nil {
			others = append(others, tx.side.store.neighbour(name))
		}
	}
	return others
}

// Get reads one reservation with its record, without the lock. It reports false if it cannot.
func (s *Store) Get(addr netip.Addr) (Reservation, bool) {
	d, err := openDir(s.Dir())
	if err != nil {
		return Reservation{}, false
	}
	defer d.close()
	side := s.side()
	defer side.close()
	r, found, _ := readReservation(d, addr)
	r.bind(side.readRecord(recordIDOf(r.Owner)))
	return r, found
}
