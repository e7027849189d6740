package leaser

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// This file writes a lease's file again from its reservation, after /run was lost. The node's list would
// otherwise lack the address, and a later restore of etcd would then leave nothing in the cluster to show it.

// savedNetworks returns those in the data directories whose ADDs have used a shared range. It looks only now and then.
func (s *survey) savedNetworks() (networks []lease.Network) {
	const lookEvery = time.Minute
	if !s.node.InTouch || time.Since(s.searchedAt) < lookEvery {
		return nil
	}
	s.searchedAt = time.Now()
	for _, dataDir := range s.dataDirs {
		names, _ := store.Networks(dataDir) // an ADD on a directory that cannot be seen is told so
		for _, name := range names {
			opened, err := store.Open(dataDir, name, store.SystemClock())
			if err != nil {
				continue
			}
			for _, saved := range netconf.DecodeSaved(opened.Settings()) {
				if saved.SharedRange != "" {
					networks = append(networks, lease.Network{Range: saved.SharedRange, Name: name, DataDir: dataDir})
				}
			}
		}
	}
	return networks
}

// rebuild goes through a network's reservations. It needs the cluster's leases, so that each file gets its own request back.
func (s *survey) rebuild(tx *store.Tx, folder *leasedir.Locked, network lease.Network, reserved []netip.Addr) error {
	if !s.node.InTouch {
		return nil
	}
	for _, addr := range reserved {
		key := v1alpha1.KeyOf(network.Range, addr)
		if _, isHeld := s.known[key]; isHeld || s.isOfAnotherRange(network, addr) {
			continue
		}
		r, _, err := tx.Get(addr)
		if err != nil {
			return err
		}
		held, isNeeded := s.leaseFor(tx, network, r)
		if !isNeeded {
			continue
		}
		if err := folder.Put(held); err != nil {
			return err
		}
		s.known[key] = newKnownLease(held)
	}
	return nil
}

// isOfAnotherRange is for a network whose config has changed its range, or two networks that have one name.
func (s *survey) isOfAnotherRange(network lease.Network, addr netip.Addr) bool {
	for name := range s.rangesOf[network.Name] {
		key := v1alpha1.KeyOf(name, addr)
		if _, isHeld := s.known[key]; name != network.Range && (isHeld || s.node.Leases[key] != nil) {
			return true
		}
	}
	return false
}

// leaseFor returns the file that a reservation lacks. It reports false for one of an earlier boot, or one that another IPAM has made.
func (s *survey) leaseFor(tx *store.Tx, network lease.Network, r store.Reservation) (leasedir.Lease, bool) {
	held := leasedir.Lease{
		Need: lease.Need{Network: network}, Address: r.Addr, Boot: store.BootID(s.identity.Boot), Unconfirmed: true, Rebuilt: true,
	}
	record := store.Record{Owner: r.Owner}
	if r.Record != nil {
		record = *r.Record
	}
	held.Use = leasedir.Use{Record: store.NewRecordCopy(r.Owner, record.NetNS, record.Pod), Uptime: record.Uptime, RecordsID: tx.RecordsID()}
	l := s.node.Leases[v1alpha1.KeyOf(network.Range, r.Addr)]
	if r.EarlierBoot(tx.Now()) || (l != nil && len(l.Spec.Adopted) > 0) {
		return held, false
	}
	if l != nil {
		for _, h := range l.Holders() {
			if h.Node == s.node.Name && h.Boot == s.identity.Boot {
				held.Request, held.Owner, held.VMI = h.Request, l.Spec.Owner, string(l.Spec.VMI)
				return held, true
			}
		}
	}
	held.Request = newID()
	if known := s.node.Ranges[network.Range]; known != nil && known.Sticky > 0 {
		held.Owner = lease.OwnerOf(lease.PodOf(record.Pod, r.Owner.IfName))
	}
	gaveIt := func(saved netconf.Settings) bool {
		return saved.SharedRange == network.Range && iprange.Sets(saved.Sets).Contains(r.Addr)
	}
	return held, r.Record != nil && !r.Record.Adopted && slices.ContainsFunc(netconf.DecodeSaved(tx.Settings()), gaveIt)
}
