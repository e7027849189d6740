package leaser

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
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
	// echoLasts is how long a switch may go on answering for a pod that has ended.
	echoLasts = time.Hour
	// A main plugin may remove the interface just after its DEL has removed the file, and no event tells of that.
	firstRecheck = 5 * time.Millisecond
)

// survey is one call of Observe.
type survey struct {
	*Disk
	node *nodeplan.Node
	// strays are the leases in the API that the node has no file for.
	strays map[lease.Network][]v1alpha1.Key
	// rangesOf has the ranges that each network's name is used with.
	rangesOf map[store.Network]map[ident.RangeName]bool
	Observed
}

// Observe leaves n.Held nil if it cannot list the leases.
func (d *Disk) Observe(ctx context.Context, n *nodeplan.Node) (Observed, error) {
	if !d.dir.IsLeaser(d.lock) {
		return Observed{}, fmt.Errorf("%s has been removed: %w", d.dir, ErrStartAgain)
	}
	var err error
	if d.identity, err = d.identify(); err != nil {
		return Observed{}, err
	}
	if d.namesBoot != d.identity.Boot {
		if d.earlierNames, err = d.dir.NoteName(d.identity.Boot, n.Name); err != nil {
			return Observed{}, err
		}
		d.namesBoot = d.identity.Boot
	}
	n.Identity, n.EarlierNames = d.identity, d.earlierNames
	if err := d.listLeases(ctx); err != nil {
		return Observed{}, err
	}
	s := survey{Disk: d, node: n, strays: map[lease.Network][]v1alpha1.Key{}, rangesOf: map[store.Network]map[ident.RangeName]bool{}}
	n.Held, n.Traces, n.CooledAt = map[v1alpha1.Key]nodeplan.Held{}, map[v1alpha1.Key]nodeplan.Trace{}, map[v1alpha1.Key]time.Time{}
	errs := []error{s.readRequests()}
	for _, network := range s.networks() {
		errs = append(errs, d.mounts.check(network.DataDir), s.readNetwork(ctx, network))
	}
	for key, held := range d.known {
		n.Held[key] = held.asHeld(key, n.Traces[key])
		s.noteWiring(held.Network, held.Wiring, held.Use.Uptime)
	}
	errs = append(errs, s.askKernel(ctx))
	s.countDemand()
	maps.DeleteFunc(d.released, func(_ v1alpha1.Key, at time.Time) bool { return time.Since(at) > echoLasts })
	n.Released, n.Wirings = d.released, map[lease.Network]lease.Wiring{}
	for network, w := range d.wirings {
		n.Wirings[network] = w.Wiring
	}
	return s.Observed, errors.Join(errs...)
}

func (k knownLease) asHeld(key v1alpha1.Key, trace nodeplan.Trace) nodeplan.Held {
	h := nodeplan.Held{
		Key: key, Network: k.Network, Request: k.Request, Readiness: nodeplan.Usable, Owner: k.Owner, VMI: types.UID(k.VMI),
		Waiter: nodeplan.WaiterID(k.Waiter), Pod: lease.PodOf(k.lastUse.Pod, k.lastUse.Owner.IfName), WasUsed: k.Use != leasedir.Use{}, UsedAt: k.Use.Uptime,
		Mask: k.Use.Mask, Occupant: k.Occupant, EchoUntil: k.EchoUntil, NeedsProbe: k.NeedsProbe,
	}
	switch {
	case k.Rebuilt:
		h.Readiness = nodeplan.Rebuilt
	case k.Occupant != "" && trace != nodeplan.Reserved:
		h.Readiness, h.EchoUntil = nodeplan.Occupied, time.Time{}
	case k.Unconfirmed:
		h.Readiness = nodeplan.Unconfirmed
	case h.WasUsed && !k.leftAt.IsZero():
		h.EchoUntil = k.leftAt.Add(echoLasts)
	}
	return h
}

// noteWiring keeps what the latest ADD has said, since the config may have been edited.
func (s *survey) noteWiring(network lease.Network, w lease.Wiring, at time.Duration) {
	if known, isKnown := s.wirings[network]; !isKnown || at > known.at {
		s.wirings[network] = wiring{w, at}
	}
}

// readRequests fills in the ADDs that wait. It refuses one whose data directory the leaser cannot see.
func (s *survey) readRequests() error {
	requests, err := s.dir.Requests()
	s.node.Waiters, s.Newcomers = map[nodeplan.WaiterID]lease.Need{}, map[nodeplan.WaiterID]lease.Need{}
	now := store.SystemClock()().Uptime
	for w, r := range requests {
		if r.SpecOnly {
			s.Newcomers[nodeplan.WaiterID(w)] = r.Need
			continue
		}
		if _, err := os.Stat(r.DataDir); err != nil {
			s.dir.Answer(w, lease.Answer{Outcome: lease.Invalid, Message: fmt.Sprintf(
				"ipam-leaser cannot see the data directory %s; add it to the chart's sharedRanges.dataDirs", r.DataDir)})
			continue
		}
		s.node.Waiters[nodeplan.WaiterID(w)] = r.Need
		s.noteWiring(r.Network, r.Wiring, now)
	}
	return err
}

// listLeases brings d.known up to date with which files there are.
func (d *Disk) listLeases(ctx context.Context) error {
	folders, err := d.dir.Folders()
	if err != nil {
		return err
	}
	present := make(map[v1alpha1.Key]knownLease, len(d.known))
	for _, folder := range folders {
		addrs, err := folder.Addresses(ctx, lockPatience)
		if err != nil {
			return err
		}
		for _, addr := range addrs {
			key := v1alpha1.KeyOf(folder.Range, addr)
			held, isKnown := d.known[key]
			if !isKnown || d.dir.Folder(held.Network) != folder {
				file, err := folder.Get(addr)
				if err != nil && !errors.Is(err, fs.ErrNotExist) {
					return err
				}
				held = newKnownLease(file)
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
		for _, h := range l.Holders() {
			isOpen := slices.ContainsFunc(s.node.WasOpen, func(o nodeplan.Open) bool { return o.ID == h.Request })
			if _, isHeld := s.known[key]; !isHeld && !isOpen && s.node.CanSpeakFor(l, h) {
				network := l.NetworkOf(h)
				found[network], s.strays[network] = true, append(s.strays[network], key)
			}
		}
	}
	for _, network := range s.savedNetworks() {
		found[network] = true
	}
	for network := range found {
		if s.rangesOf[network.Name] == nil {
			s.rangesOf[network.Name] = map[ident.RangeName]bool{}
		}
		s.rangesOf[network.Name][network.Range] = true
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
		if err := s.rebuild(tx, folder, network, reserved); err != nil {
			return err
		}
		recordsID, unreserved := tx.RecordsID(), s.strays[network]
		for key, held := range s.known {
			if held.Network != network {
				continue
			}
			_, isReserved := slices.BinarySearchFunc(reserved, key.Addr(), netip.Addr.Compare)
			if isReserved, err = s.refresh(tx, folder, key, isReserved, recordsID); err != nil {
				return err
			}
			if isReserved {
				s.node.Traces[key] = nodeplan.Reserved
			} else {
				unreserved = append(unreserved, key)
			}
		}
		s.traceUnreserved(tx, cooldown, unreserved)
		return nil
	})
}

// refresh brings what is known of a lease up to date, and reports whether its address has a reservation. If the data
// directory has lost that, it writes it again from the lease, since the sandbox may have the address on no interface.
func (s *survey) refresh(tx *store.Tx, folder *leasedir.Locked, key v1alpha1.Key, isReserved bool, recordsID store.RecordsID) (bool, error) {
	held := s.known[key]
	version, err := folder.VersionOf(key.Addr())
	if err != nil {
		return false, err
	}
	// Reading every running pod's lease would hold the lock too long. One that could be given up is always read.
	if !isReserved || version != held.version {
		file, err := folder.Get(key.Addr())
		if err != nil {
			return false, err
		}
		if file.Use != held.Use { // a pod has come, and may have gone already
			held = newKnownLease(file)
		}
		held.Lease, held.version = file, version
	}
	if held.RecordsWereLost(recordsID) {
		if err := tx.Rebuild(key.Addr(), held.Use.Record); err != nil {
			return false, err
		}
		isReserved, held.Use.RecordsID = true, recordsID
		if err := folder.Put(held.Lease); err != nil {
			return false, err
		}
	}
	if isReserved {
		held.leftAt = time.Time{}
	} else if held.leftAt.IsZero() {
		held.leftAt = time.Now()
	}
	s.known[key] = held
	return isReserved, nil
}

func (s *survey) traceUnreserved(tx *store.Tx, cooldown time.Duration, keys []v1alpha1.Key) {
	if len(keys) == 0 {
		return
	}
	left := map[netip.Addr]time.Duration{}
	for _, stamp := range tx.Cooling(cooldown).Stamps() {
		left[stamp.Addr] = stamp.Left
	}
	for _, key := range keys {
		switch {
		case isNamed(tx, key.Addr()):
			s.node.Traces[key] = nodeplan.Reserved
		case left[key.Addr()] > 0:
			s.node.Traces[key], s.node.CooledAt[key] = nodeplan.Cooling, s.node.Now.Add(left[key.Addr()])
			s.lookAgainIn(left[key.Addr()])
		default:
			s.node.Traces[key] = nodeplan.Cooled
		}
	}
}

func (s *survey) lookAgainIn(d time.Duration) {
	if s.Soon == 0 || d < s.Soon {
		s.Soon = d
	}
}

// askKernel is about the addresses that no file or record has. Any interface on the node keeps one, unless a lease accounts for it.
func (s *survey) askKernel(ctx context.Context) error {
	var (
		keys []v1alpha1.Key
		sets iprange.Sets
	)
	for key, trace := range s.node.Traces {
		if _, isAwaited := s.node.Waiters[s.node.Held[key].Waiter]; trace != nodeplan.Reserved && !isAwaited {
			keys = append(keys, key)
			sets = append(sets, iprange.Set{Ranges: []iprange.Range{{Span: iprange.One(key.Addr())}}})
		}
	}
	if len(keys) == 0 {
		return nil
	}
	// Every pod has a veth to the host, which leads to it where there are too many to list.
	answer, err := s.kernel.Holders(ctx, kernel.Question{Ranges: sets, Link: link.Link{Kind: link.Routed}})
	for _, key := range keys {
		if err != nil {
			s.node.Traces[key] = nodeplan.Unknown
		} else if len(s.unexplained(key, answer.Holders[key.Addr()])) > 0 {
			s.node.Traces[key] = nodeplan.OnInterface
			s.lookAgainIn(max(time.Since(s.known[key].leftAt), firstRecheck))
		}
	}
	if err != nil {
		return fmt.Errorf("no lease is returned, since the kernel does not say who has an address: %w", err)
	}
	return nil
}

// unexplained leaves out one interface of each pod that has the same address from a range on another link.
func (s *survey) unexplained(key v1alpha1.Key, holders []kernel.Holder) []kernel.Holder {
	if len(holders) == 0 {
		return nil
	}
	holders = slices.Clone(holders)
	for name, other := range s.node.Ranges {
		twinKey := v1alpha1.KeyOf(name, key.Addr())
		netns := s.known[twinKey].lastUse.NetNS
		if ranges.OnOneLink(other, s.node.Ranges[key.Range]) || s.node.Traces[twinKey] != nodeplan.Reserved || !netns.HasNSID {
			continue
		}
		if at := slices.IndexFunc(holders, func(h kernel.Holder) bool { return h.NSID == netns.NSID }); at >= 0 {
			holders = slices.Delete(holders, at, at+1)
		}
	}
	return holders
}

// countDemand leaves out the pods whose addresses have an owner, since those take no spare.
func (s *survey) countDemand() {
	now := store.SystemClock()().Uptime
	recent, isInUse := map[lease.Network]int{}, map[lease.Network]bool{}
	for _, held := range s.known {
		if held.Use == (leasedir.Use{}) || held.Owner.Kind != lease.Nobody || s.node.Held[v1alpha1.KeyOf(held.Range, held.Address)].Pod.MayBeVM() {
			continue
		}
		age := now - held.Use.Uptime
		isInUse[held.Network] = isInUse[held.Network] || held.leftAt.IsZero() || age < inUseFor
		if r := s.node.Ranges[held.Range]; age < demandCounts && r != nil && r.SetOf(held.Address) == 0 {
			recent[held.Network]++
		}
	}
	s.node.Spares = map[lease.Network]int{}
	for network := range isInUse {
		s.node.Spares[network] = nodeplan.SparesFor(recent[network], isInUse[network])
	}
}
