package leaser

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"reflect"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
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
	// dataDirs are where it looks for networks that it has no lease's file of, and searchedAt is when it last did.
	dataDirs   []string
	searchedAt time.Time
	// earlierNames are those that the node has had during namesBoot.
	earlierNames []string
	namesBoot    string
	// known has each lease's file as it was last read.
	known map[v1alpha1.Key]knownLease
	// wirings are from the last ADD on each network. released has when pods gave up the addresses that the node has since returned.
	wirings  map[lease.Network]wiring
	released map[v1alpha1.Key]time.Time
	trouble  *string
}

type knownLease struct {
	leasedir.Lease
	// version is that of the file, or zero if it must be read again.
	version leasedir.Version
	// lastUse is the record of the last ADD that gave the address.
	lastUse store.Record
	// leftAt is when the address was first seen with no reservation file. It is zero while there is one.
	leftAt time.Time
}

func newKnownLease(held leasedir.Lease) knownLease {
	return knownLease{Lease: held, lastUse: held.Use.Record.Decode()}
}

// wiring is what an ADD has said at some uptime.
type wiring struct {
	lease.Wiring
	at time.Duration
}

// OpenDisk waits until no other leaser works on dir. identify is called at each step, since it may read the agent's file.
func OpenDisk(dir leasedir.Dir, dataDirs []string, identify func() (lease.Identity, error), k Kernel) (d *Disk, err error) {
	d = &Disk{
		dir: dir, dataDirs: dataDirs, identify: identify, kernel: k, changed: make(chan struct{}, 1),
		known: map[v1alpha1.Key]knownLease{}, wirings: map[lease.Network]wiring{}, released: map[v1alpha1.Key]time.Time{},
	}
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

// passEventsOn wakes the leaser at once for an ADD that asks. After any other change it waits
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
			case event.Has(fsnotify.Create) && d.dir.IsRequest(event.Name):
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
func (d *Disk) Reply(w nodeplan.WaiterID, answer lease.Answer) {
	d.dir.Answer(leasedir.Waiter(w), answer)
}

// SetTrouble writes only when that changes.
func (d *Disk) SetTrouble(why string) {
	if (d.trouble == nil || *d.trouble != why) && d.dir.SetTrouble(why) == nil {
		d.trouble = &why
	}
}

// Show writes a range's namespaces before its spec, so that no ADD reads a new selector beside the old one's namespaces.
func (d *Disk) Show(all map[ident.RangeName]*ShownRange) error {
	shown, err := d.dir.Ranges()
	for _, name := range shown {
		if _, stays := all[name]; !stays {
			err = errors.Join(err, d.dir.RemoveSpec(name))
		}
	}
	for name, r := range all {
		if r == nil {
			continue
		}
		if r.Namespaces != nil {
			err = errors.Join(err, d.dir.SetAdmitted(name, r.Namespaces))
		}
		if old, _ := d.dir.Spec(name); !bytes.Equal(old, r.Spec) {
			err = errors.Join(err, d.dir.SetSpec(name, r.Spec))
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
func (d *Disk) Take(ctx context.Context, t nodeplan.Taking) error {
	h := t.Held()
	return d.inFolder(ctx, h.Network, func(folder *leasedir.Locked) error {
		return folder.Put(leasedir.Lease{
			Need: lease.Need{Network: h.Network, Wiring: d.wirings[h.Network].Wiring, Owner: h.Owner}, Address: h.Addr(),
			Boot: store.BootID(t.Holder.Boot), Request: h.Request, Unconfirmed: true, Waiter: leasedir.Waiter(h.Waiter),
			EchoUntil: h.EchoUntil, VMI: string(h.VMI), IsTarget: t.Holder.IsTarget,
		})
	})
}

// change rewrites a lease's file, unless the node has given that lease up since h was observed.
func (d *Disk) change(ctx context.Context, h nodeplan.Held, edit func(*leasedir.Lease)) error {
	return d.inFolder(ctx, h.Network, func(folder *leasedir.Locked) error {
		held, err := folder.Get(h.Addr())
		if errors.Is(err, fs.ErrNotExist) || (err == nil && held.Request != h.Request) {
			return nil
		}
		if err != nil {
			return err
		}
		before := held
		edit(&held)
		if reflect.DeepEqual(held, before) {
			return nil
		}
		if err := folder.Put(held); err != nil {
			return err
		}
		changed := newKnownLease(held)
		changed.leftAt = d.known[h.Key].leftAt
		d.known[h.Key] = changed
		return nil
	})
}

// Confirm lets the plugin use it, unless the link has answered.
func (d *Disk) Confirm(ctx context.Context, h nodeplan.Held, answer probe.Answer) error {
	return d.change(ctx, h, func(held *leasedir.Lease) {
		held.Unconfirmed, held.Occupant, held.NeedsProbe = answer.Occupant != "", answer.Occupant, answer.IsPutOff
	})
}

// Mark writes down the link's answer. If a pod has got the address meanwhile, the answer may be its own, so the link is asked again.
func (d *Disk) Mark(ctx context.Context, h nodeplan.Held, answer probe.Answer) error {
	return d.change(ctx, h, func(held *leasedir.Lease) {
		if held.Use.Uptime == h.UsedAt {
			held.Occupant, held.NeedsProbe = answer.Occupant, false
		} else if answer.Occupant != "" {
			held.NeedsProbe = true
		}
	})
}

// Drop removes a lease that was never confirmed, and so never used.
func (d *Disk) Drop(ctx context.Context, h nodeplan.Held) error {
	return d.inFolder(ctx, h.Network, func(folder *leasedir.Locked) error {
		if held, err := folder.Get(h.Addr()); err != nil || held.Request != h.Request { // it has been given up meanwhile
			return nil
		}
		delete(d.known, h.Key)
		return folder.Remove(h.Addr())
	})
}

// GiveUp works under each network's lock, so no ADD can be choosing the address meanwhile.
func (d *Disk) GiveUp(ctx context.Context, holdings []nodeplan.Held) (gaveUp bool, errs error) {
	byNetwork := map[lease.Network][]nodeplan.Held{}
	for _, h := range holdings {
		byNetwork[h.Network] = append(byNetwork[h.Network], h)
	}
	for network, all := range byNetwork {
		errs = errors.Join(errs, d.underLocks(ctx, network, func(tx *store.Tx, folder *leasedir.Locked) error {
			for _, h := range all {
				held, err := folder.Get(h.Addr())
				if errors.Is(err, fs.ErrNotExist) {
					continue
				}
				// The kernel was asked before the lock was taken. An ADD since then has left its mark, even if its DEL has come too.
				if err == nil && held.Use == d.known[h.Key].Use && !isNamed(tx, h.Addr()) {
					err, gaveUp = folder.Remove(h.Addr()), true
					if leftAt := d.known[h.Key].leftAt; h.WasUsed {
						d.released[h.Key] = leftAt
					}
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
	d.watchReservations(s)
	return errors.Join(err, doErr)
}

// watchReservations is how the leaser hears of a DEL, and of an ADD that has taken a spare.
func (d *Disk) watchReservations(s *store.Store) {
	if !slices.Contains(d.watcher.WatchList(), s.Dir()) {
		_ = d.watcher.Add(s.Dir()) // without it, they are noticed some seconds later
	}
}
