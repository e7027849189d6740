package leasedir

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/dirlock"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/store"
)

// Lease is the file for one address that the cluster has lent to this node.
type Lease struct {
	lease.Need
	Address netip.Addr      `json:"address"`
	Boot    store.BootID    `json:"boot"`
	Request lease.RequestID `json:"request"`
	// Unconfirmed keeps every ADD off the address. The leaser clears it once it has seen, after writing this file,
	// that the IPAMLease still exists, that no other has the address, and that nothing on the link answers for it.
	Unconfirmed bool `json:"unconfirmed,omitempty"`
	// Occupant is the MAC address of what has answered, and keeps every ADD off too. Rebuilt
	// is set if the leaser has made this file from a reservation. Such a lease stays unconfirmed.
	Occupant string `json:"occupant,omitempty"`
	Rebuilt  bool   `json:"rebuilt,omitempty"`
	// NeedsProbe is set while the link has yet to be asked about an address that ADD may give.
	NeedsProbe bool `json:"needsProbe,omitempty"`
	// EchoUntil is for how long a switch may still answer for a pod that had the address on another node.
	EchoUntil time.Time `json:"echoUntil,omitzero"`
	// VMI is the UID of the running virtual machine that has the address. IsTarget is whether that is migrating to this node.
	VMI      string `json:"vmi,omitempty"`
	IsTarget bool   `json:"isTarget,omitempty"`
	// Waiter is the ADD that asked for it. While that waits, no other takes the address.
	Waiter Waiter `json:"waiter,omitempty"`
	// Use is the last ADD that gave the address.
	Use Use `json:"use,omitzero"`
}

// Use is a second copy of a record, which outlives the loss of the data directory.
type Use struct {
	Record    store.RecordCopy `json:"record"`
	Uptime    time.Duration    `json:"uptime"`
	RecordsID store.RecordsID  `json:"witness"`
	// Mask is the length of the one that the pod got.
	Mask int `json:"mask,omitempty"`
}

// RecordsWereLost reports whether a sandbox may have the address though no file or record says so.
func (l Lease) RecordsWereLost(now store.RecordsID) bool {
	return l.Use != Use{} && (now == "" || l.Use.RecordsID != now)
}

// Serves reports whether the lease is this network's, in this boot.
func (l Lease) Serves(network lease.Network, boot store.BootID) bool {
	return l.Network == network && l.Boot == boot && !l.Unconfirmed && l.Occupant == ""
}

// Folder has the leases of one network name from one range.
type Folder struct {
	Range ident.RangeName
	path  string
}

// Folder returns where a network's leases are kept. [Folder.Lock] makes the directory.
func (d Dir) Folder(n lease.Network) Folder {
	return Folder{n.Range, d.path(leasesName, string(n.Range), string(n.Name))}
}

// Folders lists them.
func (d Dir) Folders() (folders []Folder, _ error) {
	ranges, err := namesIn(d.path(leasesName))
	for _, name := range ranges {
		networks, listErr := namesIn(d.path(leasesName, name))
		err = errors.Join(err, listErr)
		for _, network := range networks {
			folders = append(folders, d.Folder(lease.Network{Range: ident.RangeName(name), Name: ident.Network(network)}))
		}
	}
	return folders, err
}

// Locked is a folder that no other process changes meanwhile. Whoever needs the network's lock too takes that first.
type Locked struct {
	Folder
	dir *os.File
}

// Lock makes the folder if it is not there.
func (f Folder) Lock(ctx context.Context, patience time.Duration) (*Locked, error) {
	dir, err := open(f.path, os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) && os.MkdirAll(f.path, 0o700) == nil {
		dir, err = open(f.path, os.O_RDONLY)
	}
	if err != nil {
		return nil, err
	}
	if _, err := dirlock.Take(ctx, int(dir.Fd()), patience); err != nil {
		dir.Close()
		return nil, fmt.Errorf("lock %s: %w", f.path, err)
	}
	return &Locked{f, dir}, nil
}

// Unlock ends the use of l.
func (l *Locked) Unlock() { l.dir.Close() }

// Addresses lists the leased ones in order. Call it only once for each lock.
func (l *Locked) Addresses() (addrs []netip.Addr, _ error) {
	names, err := l.dir.Readdirnames(0)
	for _, name := range names {
		if addr, err := netip.ParseAddr(name); err == nil {
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs, err
}

// Addresses takes the lock, since a listing could otherwise miss a file that ADD is replacing.
func (f Folder) Addresses(ctx context.Context, patience time.Duration) ([]netip.Addr, error) {
	locked, err := f.Lock(ctx, patience)
	if err != nil {
		return nil, err
	}
	defer locked.Unlock()
	return locked.Addresses()
}

func (f Folder) fileOf(addr netip.Addr) string { return filepath.Join(f.path, addr.String()) }

// Get fails with fs.ErrNotExist if addr is not leased.
func (f Folder) Get(addr netip.Addr) (Lease, error) { return readJSON[Lease](f.fileOf(addr)) }

// Version tells a lease's file from the one that it has replaced. No file has the zero Version.
type Version struct {
	inode    uint64
	modified unix.Timespec
}

// VersionOf is much cheaper than [Folder.Get].
func (l *Locked) VersionOf(addr netip.Addr) (Version, error) {
	var st unix.Stat_t
	if err := unix.Fstatat(int(l.dir.Fd()), addr.String(), &st, 0); err != nil {
		return Version{}, &fs.PathError{Op: "stat", Path: l.fileOf(addr), Err: err}
	}
	return Version{st.Ino, st.Mtim}, nil
}

// Put writes a lease, new or changed.
func (l *Locked) Put(held Lease) error { return writeJSON(l.fileOf(held.Address), held) }

// Discard removes a file of an earlier boot. No ADD uses or writes one, so it needs no lock.
func (f Folder) Discard(addr netip.Addr) error { return os.RemoveAll(f.fileOf(addr)) }

// Remove gives a lease up.
func (l *Locked) Remove(addr netip.Addr) error { return os.Remove(l.fileOf(addr)) }
