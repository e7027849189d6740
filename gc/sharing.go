package gc

import (
	"context"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// Two nodes may use one data directory, as host-local allows. Each then sees nothing of the other's
// sandboxes, and the other's boot ID looks like an earlier boot's. So nothing here proves them dead.
//
// Names alone do not tell machines apart: clones have one machine ID, and a machine may be renamed.
// So what the node can see for itself counts first.

// maker is the machine on which a reservation was made.
type maker uint8

const (
	thisMachine maker = iota
	anotherMachine
	// eitherMachine is for a file in a shared data directory that no record gives to a machine.
	eitherMachine
)

// Sharing is what shows that other machines may use a data directory.
type Sharing struct {
	// OnNetworkFS is whether it is on a filesystem that several machines can mount.
	OnNetworkFS bool
	// Writers are the host names of the other machines that have written to it while this one ran, in order.
	Writers []string
	// Machines are those and the host names in other machines' records, which a cloned disk has too, in order.
	Machines []string
}

// Shared reports whether only the reservations that are shown to be this machine's are freed.
func (s Sharing) Shared() bool { return s.OnNetworkFS || len(s.Writers) > 0 }

// makerOf says who made the reservation of a container. record may be nil.
func (o *observations) makerOf(n *NetworkReport, id store.ContainerID, record *store.Record) maker {
	if o.isSurelyOurs(id, record) {
		return thisMachine
	}
	o.wantNeighbours = true // any network's records may show that others write here too
	namesAMachine := record != nil && record.NetNS.Machine.Known()
	switch {
	case namesAMachine && !record.NetNS.Machine.Is(o.machine, n.Sharing.Shared()):
		return anotherMachine
	case !namesAMachine && n.Sharing.Shared():
		return eitherMachine
	}
	return thisMachine
}

// isSurelyOurs holds whether or not the data directory is shared. libcni's cache shows nothing, since it may be shared too.
func (o *observations) isSurelyOurs(id store.ContainerID, record *store.Record) bool {
	switch {
	case o.sandboxes[id] != nil:
		return true
	case record == nil:
		return false
	case record.Boot == o.now.Boot && o.wasMadeHere(record):
		return true
	}
	return record.NetNS.Machine.Known() && record.NetNS.Machine == o.machine
}

func (o *observations) isOfAnotherMachine(n *NetworkReport, record *store.Record) bool {
	return o.makerOf(n, record.Owner.ID, record) == anotherMachine
}

// findSharing goes by all the networks of each data directory.
func (o *observations) findSharing() {
	byDir := map[string][]*NetworkReport{}
	for _, n := range o.allNetworks() {
		byDir[n.Store.DataDir()] = append(byDir[n.Store.DataDir()], n)
	}
	for _, networks := range byDir {
		sharing := o.sharingOf(networks)
		for _, n := range networks {
			n.Sharing = sharing
		}
	}
}

func (o *observations) sharingOf(networks []*NetworkReport) (sharing Sharing) {
	// The histories also have the pods that have ended since, on any of the networks. They tell only boots apart.
	logged := map[store.BootID]bool{}
	isLogged := func(boot store.BootID) bool {
		if _, asked := logged[boot]; !asked && boot != o.now.Boot {
			logged[boot] = slices.ContainsFunc(networks, func(n *NetworkReport) bool { return o.ranAt(n.Store.LastLogged(boot)) })
		}
		return logged[boot]
	}
	for _, n := range networks {
		sharing.OnNetworkFS = sharing.OnNetworkFS || n.onNetworkFS
		n.newWriters = o.findNewWriters(n, isLogged)
		for _, m := range slices.Concat(n.writers, n.newWriters) {
			if m != o.machine {
				sharing.Writers = withName(sharing.Writers, m.Hostname)
			}
		}
	}
	sharing.Machines = slices.Clone(sharing.Writers)
	for _, n := range networks {
		n.Sharing = sharing
		for _, record := range n.records {
			if o.isOfAnotherMachine(n, record) {
				sharing.Machines = withName(sharing.Machines, record.NetNS.Machine.Hostname)
			}
		}
	}
	return sharing
}

// withName adds a name to a list that is in order, unless it is there.
func withName(names []string, name string) []string {
	at, found := slices.BinarySearch(names, name)
	if found {
		return names
	}
	return slices.Insert(names, at, name)
}

// findNewWriters returns the other machines that have a record in a network, have written since this one started,
// and that the network's note lacks. A machine that was only renamed cannot have written during its own next boot.
func (o *observations) findNewWriters(n *NetworkReport, isLogged func(store.BootID) bool) (writers []store.Machine) {
	if o.view.Here.Inode == 0 { // the look failed, so we do not know when or where we run
		return nil
	}
	for _, record := range n.records {
		made := record.NetNS.Machine
		// Within one boot, a rootless engine gets a new netns at each start, and its machine may get a new name.
		mayBeUs := record.Boot == o.now.Boot && made.Is(o.machine, false)
		isKnown := slices.Contains(n.writers, made) || slices.Contains(writers, made)
		if !made.Known() || mayBeUs || isKnown || o.isSurelyOurs(record.Owner.ID, record) {
			continue
		}
		if o.ranAt(record.Written()) || isLogged(record.Boot) {
			writers = append(writers, made)
		}
	}
	return writers
}

// ranAt reports whether this node was up at a time. A node that is a container starts with its process 1.
func (o *observations) ranAt(t time.Time) bool {
	// A time that is far ahead is rather our own, from before a boot that set the clock back.
	const mostSkew = time.Minute
	booted := o.now.Wall.Add(-o.now.Uptime)
	if o.view.BootStamp.After(booted) && o.view.InitStarted == 0 {
		booted = o.view.BootStamp
	}
	return t.After(booted.Add(o.view.InitStarted)) && t.Before(o.now.Wall.Add(mostSkew))
}

// noteWriters saves what has been seen, for the other machines and for our next boot. Neither could see it again.
func (c *Collector) noteWriters(ctx context.Context, o *observations, n *NetworkReport) error {
	if len(n.newWriters) == 0 {
		return nil
	}
	return n.Store.Update(ctx, c.LockTimeout, func(tx *store.Tx) error {
		tx.AddWriters(append(n.newWriters, o.machine))
		return nil
	})
}
