package leaser

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// lockPatience is how long the leaser waits for an ADD that has a lock. It tries again later.
const lockPatience = 5 * time.Second

// Kernel says which interfaces have an address. [kernel.Host] is the real one.
type Kernel interface {
	Holders(context.Context, kernel.Question) (kernel.Answer, error)
}

// Disk is the real [Host]: the lease directory, the networks' files and the kernel.
type Disk struct {
	dir      leasedir.Dir
	identify func() (lease.Identity, error)
	kernel   Kernel
	identity lease.Identity
	lock     *os.File
	mounts   mounts
	watcher  *fsnotify.Watcher
	changed  chan struct{}
	// known has each lease's file as it was last read.
	known map[lending.Key]knownLease
}

type knownLease struct {
	leasedir.Lease
	// leftAt is when the address was first seen with no reservation file. It is zero while there is one.
	leftAt time.Time
}

// OpenDisk waits until no other leaser works on dir. identify is called at each step, since it may read the agent's file.
func OpenDisk(dir leasedir.Dir, identify func() (lease.Identity, error), k Kernel) (d *Disk, err error) {
	d = &Disk{dir: dir, identify: identify, kernel: k, changed: make(chan struct{}, 1), known: map[lending.Key]knownLease{}}
	if err := dir.Make(); err != nil {
		return nil, err
	}
	if d.lock, err = dir.BecomeLeaser(); err != nil {
		return nil, err
	}
	if d.watcher, err = fsnotify.NewWatcher(); err != nil {
		return nil, fmt.Errorf("watch %s: %w", dir, err)
	}
	go d.passEventsOn()
	return d, d.watcher.Add(dir.RequestsPath())
}

// passEventsOn wakes the leaser at once for an ADD that asks. After a reservation has come or gone it waits
// for callEnds, or the leaser would take a processor and the lock from the very call that it has noticed.
func (d *Disk) passEventsOn() {
	const callEnds = 10 * time.Millisecond
	var later <-chan time.Time
	for {
		select {
		case <-later:
			later = nil
			wake(d.changed)
		case event, isOpen := <-d.watcher.Events:
			if !isOpen {
				return
			}
			switch {
			case !event.Has(fsnotify.Create) && !event.Has(fsnotify.Remove):
				// The leaser's own writes to an ADD, and ADD's to its cursor, are no news.
			case filepath.Dir(event.Name) == d.dir.RequestsPath():
				wake(d.changed)
			case later == nil:
				later = time.After(callEnds)
			}
		case err := <-d.watcher.Errors:
			slog.Debug("events were lost", "error", err)
			wake(d.changed)
		}
	}
}

// Close lets another leaser begin.
func (d *Disk) Close() error { return errors.Join(d.watcher.Close(), d.lock.Close()) }

// Changed implements [Host], as do the exported methods below.
func (d *Disk) Changed() <-chan struct{} { return d.changed }

// Reply writes to the ADD's FIFO.
func (d *Disk) Reply(w lending.WaiterID, answer lease.Answer) {
	d.dir.Answer(leasedir.Waiter(w), answer)
}

// showRanges keeps the plugin's copies of the specs. A spec that has become invalid leaves the last good one.
func (d *Disk) showRanges(ranges map[ident.RangeName]*lending.Range) error {
	shown, err := d.dir.Ranges()
	for _, name := range shown {
		if r := ranges[name]; r == nil || !r.Object.Deleted.IsZero() {
			err = errors.Join(err, d.dir.RemoveSpec(name))
		}
	}
	for name, r := range ranges {
		if old, _ := d.dir.Spec(name); lending.WhyClosed(name, r) == "" && !bytes.Equal(old, r.Object.Spec) {
			err = errors.Join(err, d.dir.SetSpec(name, r.Object.Spec))
		}
	}
	return err
}

// readRequests answers by itself the ADDs that the cluster need not hear of.
func (d *Disk) readRequests(n *lending.Node) error {
	requests, err := d.dir.Requests()
	n.Waiters = map[lending.WaiterID]lease.Need{}
	for w, r := range requests {
		_, noSpec := d.dir.Spec(r.Range)
		_, noDataDir := os.Stat(r.DataDir)
		switch {
		case r.SpecOnly && noSpec == nil:
			d.dir.Answer(w, lease.Answer{Outcome: lease.Granted})
		case r.SpecOnly && lending.WhyClosed(r.Range, n.Ranges[r.Range]) == "": // the spec is about to be written
		case !r.SpecOnly && noDataDir != nil:
			d.dir.Answer(w, lease.Answer{Outcome: lease.Invalid, Message: fmt.Sprintf(
				"ipam-leaser cannot see the data directory %s; add it to the chart's sharedRanges.dataDirs", r.DataDir)})
		default:
			n.Waiters[lending.WaiterID(w)] = r.Need
		}
	}
	return err
}

// open returns a network's store, on the node's boot and not that of the leaser's container.
func (d *Disk) open(network lease.Network) (*store.Store, error) {
	// A directory that is not there may just be out of sight, so the leaser makes none.
	if _, err := os.Stat(network.DataDir); err != nil {
		return nil, err
	}
	machine := store.SystemClock()
	s, err := store.Open(network.DataDir, network.Name, func() store.Instant {
		now := machine()
		now.Boot = store.BootID(d.identity.Boot)
		return now
	})
	if err != nil {
		return nil, err
	}
	return s.With(store.Options(netconf.SavedKeeping(netconf.Keeping{HistorySize: eventlog.DefaultSize}, s.Settings()))), nil
}

func (d *Disk) inFolder(ctx context.Context, network lease.Network, do func(*leasedir.Locked) error) error {
	folder, err := d.dir.Folder(network).Lock(ctx, lockPatience)
	if err != nil {
		return err
	}
	defer folder.Unlock()
	return do(folder)
}

// Take writes a lease that the plugin will not use yet.
func (d *Disk) Take(ctx context.Context, t lending.Taking) error {
	spec := t.Lease.Spec
	return d.inFolder(ctx, spec.Network, func(folder *leasedir.Locked) error {
		return folder.Put(leasedir.Lease{
			Need: lease.Need{Network: spec.Network, Follower: spec.Follower}, Address: spec.Address,
			Boot: store.BootID(spec.Boot), Request: spec.Request, Unconfirmed: true, Waiter: leasedir.Waiter(t.Waiter),
		})
	})
}

// Confirm lets the plugin use it.
func (d *Disk) Confirm(ctx context.Context, h lending.Holding) error {
	return d.inFolder(ctx, h.Network, func(folder *leasedir.Locked) error {
		held, err := folder.Get(h.Addr)
		if err != nil {
			return err
		}
		held.Unconfirmed = false
		d.known[h.Key] = knownLease{Lease: held, leftAt: time.Now()}
		return folder.Put(held)
	})
}

// Drop removes a lease that was never confirmed, and so never used.
func (d *Disk) Drop(ctx context.Context, h lending.Holding) error {
	return d.inFolder(ctx, h.Network, func(folder *leasedir.Locked) error { return folder.Remove(h.Addr) })
}

// GiveUp works under each network's lock, so no ADD can be choosing the address meanwhile.
func (d *Disk) GiveUp(ctx context.Context, holdings []lending.Holding) (gaveUp bool, errs error) {
	byNetwork := map[lease.Network][]lending.Holding{}
	for _, h := range holdings {
		byNetwork[h.Network] = append(byNetwork[h.Network], h)
	}
	for network, all := range byNetwork {
		errs = errors.Join(errs, d.underLocks(ctx, network, func(tx *store.Tx, folder *leasedir.Locked) error {
			for _, h := range all {
				held, err := folder.Get(h.Addr)
				if errors.Is(err, fs.ErrNotExist) {
					continue
				}
				// The kernel was asked before the lock was taken. An ADD since then has left its mark, even if its DEL has come too.
				if err == nil && held.Use == d.known[h.Key].Use && !isNamed(tx, h.Addr) {
					err, gaveUp = folder.Remove(h.Addr), true
				}
				if err != nil {
					return err
				}
			}
			return nil
		}))
	}
	return gaveUp, errs
}

func (d *Disk) underLocks(ctx context.Context, network lease.Network, do func(*store.Tx, *leasedir.Locked) error) error {
	s, err := d.open(network)
	if err != nil {
		return err
	}
	var doErr error
	err = s.Update(ctx, lockPatience, func(tx *store.Tx) error {
		doErr = d.inFolder(ctx, network, func(folder *leasedir.Locked) error { return do(tx, folder) })
		return nil // an error would roll back the reservations that were rebuilt before it
	})
	if !slices.Contains(d.watcher.WatchList(), s.Dir()) {
		_ = d.watcher.Add(s.Dir()) // without it, a DEL is noticed some seconds later
	}
	return errors.Join(err, doErr)
}
