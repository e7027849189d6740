package gc

import (
	"slices"

	"github.com/ipamlocal/ipam-local/store"
)

// Two nodes may use one data directory, as host-local allows. Each then sees nothing of the other's
// sandboxes, and the other's boot ID looks like an earlier boot's. So nothing here proves them dead.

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
	// Machines are the host names in other machines' records, in order.
	Machines []string
}

// Shared reports whether only the reservations whose records name this machine are freed.
func (s Sharing) Shared() bool { return s.OnNetworkFS || len(s.Machines) > 0 }

func (o *observations) isOfAnotherMachine(n *NetworkReport, record *store.Record) bool {
	made := record.NetNS.Machine
	return made.Known() && !made.Is(o.machine, n.onNetworkFS)
}

// findSharing goes by all the networks of each data directory.
func (o *observations) findSharing() {
	all, byDir := o.allNetworks(), map[string]Sharing{}
	for _, n := range all {
		sharing := byDir[n.Store.DataDir()]
		sharing.OnNetworkFS = sharing.OnNetworkFS || n.onNetworkFS
		for _, record := range n.records {
			if name := record.NetNS.Machine.Hostname; o.isOfAnotherMachine(n, record) && !slices.Contains(sharing.Machines, name) {
				sharing.Machines = append(sharing.Machines, name)
			}
		}
		slices.Sort(sharing.Machines)
		byDir[n.Store.DataDir()] = sharing
	}
	for _, n := range all {
		n.Sharing = byDir[n.Store.DataDir()]
	}
}

// makerOf goes by a file's record, which may be nil.
func (o *observations) makerOf(n *NetworkReport, record *store.Record) maker {
	if record != nil {
		// A record of an earlier release names no machine, but its boot and its netns can show it to be ours.
		isOursByBoot := record.Boot == o.now.Boot && o.wasMadeHere(record)
		switch {
		case o.isOfAnotherMachine(n, record):
			return anotherMachine
		case record.NetNS.Machine.Known(), isOursByBoot:
			return thisMachine
		}
	}
	// Nothing names the maker. So it is this machine, unless some network's records show that others write here too.
	o.wantNeighbours = true
	if n.Sharing.Shared() {
		return eitherMachine
	}
	return thisMachine
}
