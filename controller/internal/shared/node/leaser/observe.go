package leaser

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// This file gathers what the node shows of each leased address. Whatever cannot be read stays Unknown, which keeps the lease.

const (
	// demandCounts is for how long a pod that has started counts towards the spares, and inUseFor how long any are kept after the last.
	demandCounts, inUseFor = time.Minute, 10 * time.Minute
	// A main plugin may remove the interface just after its DEL has removed the file, and no event tells of that.
	firstRecheck = 5 * time.Millisecond
)

// survey is one call of Observe.
type survey struct {
	*Disk
	node *lending.Node
	// strays are the leases in the API that the node has no file for.
	strays map[lease.Network][]lending.Key
	soon   time.Duration
}

// Observe leaves n.Held nil if it cannot list the leases.
func (d *Disk) Observe(ctx context.Context, n *lending.Node) (time.Duration, error) {
	if !d.dir.IsLeaser(d.lock) {
		return 0, fmt.Errorf("%s has been removed: %w", d.dir, ErrStartAgain)
	}
	var err error
	if d.identity, err = d.identify(); err != nil {
		return 0, err
	}
	n.Identity = d.identity
	if err := d.listLeases(ctx); err != nil {
		return 0, err
	}
	s := survey{Disk: d, node: n, strays: map[lease.Network][]lending.Key{}}
	n.Held, n.Traces, n.Spares = map[lending.Key]lending.Holding{}, map[lending.Key]lending.Trace{}, map[lease.Network]int{}
	var errs []error
	if n.InTouch {
		errs = append(errs, d.showRanges(n.Ranges))
	}
	errs = append(errs, d.readRequests(n))
	for _, network := range s.networks() {
		errs = append(errs, d.mounts.check(network.DataDir), s.readNetwork(ctx, network))
	}
	for key, held := range d.known {
		n.Held[key] = lending.Holding{
			Key: key, Network: held.Network, Request: held.Request, Follower: held.Follower, Unconfirmed: held.Unconfirmed,
			Waiter: lending.WaiterID(held.Waiter), WasUsed: held.Use != leasedir.Use{},
		}
	}
	errs = append(errs, s.askKernel(ctx))
	s.countDemand()
	return s.soon, errors.Join(errs...)
}

// listLeases brings d.known up to date with which files there are.
func (d *Disk) listLeases(ctx context.Context) error {
	folders, err := d.dir.Folders()
	if err != nil {
		return err
	}
	present := make(map[lending.Key]knownLease, len(d.known))
	for _, folder := range folders {
		addrs, err := folder.Addresses(ctx, lockPatience)
		if err != nil {
			return err
		}
		for _, addr := range addrs {
			key := lending.Key{Range: folder.Range, Addr: addr}
			held, isKnown := d.known[key]
			if !isKnown || d.dir.Folder(held.Network) != folder {
				if held.Lease, err = folder.Get(addr); err != nil && !errors.Is(err, fs.ErrNotExist) {
					return err
				}
			}
			if string(held.Boot) == d.identity.Boot {
				present[key] = held
				continue
			}
			// On some machines /run outlasts a boot.
			if err := folder.Discard(addr); err != nil {
				return err
			}
		}
	}
	d.known = present
	return nil
}

// networks returns those that have a lease, and notes the strays.
func (s *survey) networks() []lease.Network {
	found := map[lease.Network]bool{}
	for _, held := range s.known {
		found[held.Network] = true
	}
	for key, l := range s.node.Leases {
		isOpen := slices.ContainsFunc(s.node.Open, func(o lending.Open) bool { return o.ID == l.Spec.Request })
		if _, isHeld := s.known[key]; !isHeld && !isOpen && s.node.NeedsTrace(l) {
			found[l.Spec.Network] = true
			s.strays[l.Spec.Network] = append(s.strays[l.Spec.Network], key)
		}
	}
	return slices.Collect(maps.Keys(found))
}

// isNamed reports whether a file or a record has addr, or may.
func isNamed(tx *store.Tx, addr netip.Addr) bool {
	_, hasFile, err := tx.Get(addr)
	return hasFile || err != nil || len(tx.RecordsNaming(addr)) > 0
}

// readNetwork goes by the files, the records and the cooling stamps.
func (s *survey) readNetwork(ctx context.Context, network lease.Network) error {
	cooldown := netconf.DefaultCooldown
	if r := s.node.Ranges[network.Range]; r != nil && r.Err == nil {
		cooldown = r.Cooldown
	}
	return s.underLocks(ctx, network, func(tx *store.Tx, folder *leasedir.Locked) error {
		reserved, err := tx.Addresses()
		if err != nil {
			return err
		}
		witness, unreserved := tx.Witness(), s.strays[network]
		for key, held := range s.known {
			if held.Network != network {
				continue
			}
			_, hasFile := slices.BinarySearchFunc(reserved, key.Addr, netip.Addr.Compare)
			if hasFile, err = s.refresh(tx, folder, key, hasFile, witness); err != nil {
				return err
			}
			if hasFile {
				s.node.Traces[key] = lending.Present
			} else {
				unreserved = append(unreserved, key)
			}
		}
		s.traceUnreserved(tx, cooldown, unreserved)
		return nil
	})
}

// refresh reads a lease again if an ADD may have marked it. If the data directory has lost the reservation, it writes that
// again from the mark, since the sandbox may have the address on no interface. It reports whether there is a reservation.
func (s *survey) refresh(tx *store.Tx, folder *leasedir.Locked, key lending.Key, hasFile bool, witness store.Witness) (bool, error) {
	held := s.known[key]
	if hasFile && held.leftAt.IsZero() && !held.RecordsWereLost(witness) {
		return true, nil
	}
	var err error
	if held.Lease, err = folder.Get(key.Addr); err != nil {
		return false, err
	}
	if held.RecordsWereLost(witness) {
		if err := tx.Rebuild(key.Addr, held.Use.Record); err != nil {
			return false, err
		}
		hasFile, held.Use.Witness = true, witness
		if err := folder.Put(held.Lease); err != nil {
			return false, err
		}
	}
	if hasFile {
		held.leftAt = time.Time{}
	} else if held.leftAt.IsZero() {
		held.leftAt = time.Now()
	}
	s.known[key] = held
	return hasFile, nil
}

func (s *survey) traceUnreserved(tx *store.Tx, cooldown time.Duration, keys []lending.Key) {
	if len(keys) == 0 {
		return
	}
	left := map[netip.Addr]time.Duration{}
	for _, stamp := range tx.Cooling(cooldown).Stamps() {
		left[stamp.Addr] = stamp.Left
	}
	for _, key := range keys {
		switch {
		case isNamed(tx, key.Addr):
			s.node.Traces[key] = lending.Present
		case left[key.Addr] > 0:
			s.node.Traces[key] = lending.Warm
			s.lookAgainIn(left[key.Addr])
		default:
			s.node.Traces[key] = lending.Absent
		}
	}
}

func (s *survey) lookAgainIn(d time.Duration) {
	if s.soon == 0 || d < s.soon {
		s.soon = d
	}
}

// askKernel is about the addresses that no file or record has. Any interface on the node keeps one, whatever its link.
func (s *survey) askKernel(ctx context.Context) error {
	var (
		keys []lending.Key
		sets iprange.Sets
	)
	for key, trace := range s.node.Traces {
		if _, isAwaited := s.node.Waiters[s.node.Held[key].Waiter]; trace != lending.Present && !isAwaited {
			keys = append(keys, key)
			sets = append(sets, iprange.Set{Ranges: []iprange.Range{{Span: iprange.One(key.Addr)}}})
		}
	}
	if len(keys) == 0 {
		return nil
	}
	// Every pod has a veth to the host, which leads to it where there are too many to list.
	answer, err := s.kernel.Holders(ctx, kernel.Question{Ranges: sets, Link: link.Link{Kind: link.Routed}})
	for _, key := range keys {
		if err != nil {
			s.node.Traces[key] = lending.Unknown
		} else if len(answer.Holders[key.Addr]) > 0 {
			s.node.Traces[key] = lending.OnInterface
			s.lookAgainIn(max(time.Since(s.known[key].leftAt), firstRecheck))
		}
	}
	if err != nil {
		return fmt.Errorf("no lease is returned, since the kernel does not say who has an address: %w", err)
	}
	return nil
}

// countDemand leaves out the pods whose addresses follow them, since those take no spare.
func (s *survey) countDemand() {
	now := store.SystemClock()().Uptime
	recent, isInUse := map[lease.Network]int{}, map[lease.Network]bool{}
	for _, held := range s.known {
		if held.Use == (leasedir.Use{}) || held.Follower != "" {
			continue
		}
		age := now - held.Use.Uptime
		isInUse[held.Network] = isInUse[held.Network] || held.leftAt.IsZero() || age < inUseFor
		if r := s.node.Ranges[held.Range]; age < demandCounts && r != nil && r.SetOf(held.Address) == 0 {
			recent[held.Network]++
		}
	}
	for network := range isInUse {
		s.node.Spares[network] = lending.SparesFor(recent[network], isInUse[network])
	}
}
