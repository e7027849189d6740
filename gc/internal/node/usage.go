package node

import (
	"math/big"
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/capacity"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/store"
)

// The defaults of --grace and --orphan-grace.
const (
	DefaultGrace       = 2 * time.Minute
	DefaultOrphanGrace = 15 * time.Minute
)

// Usage is how full a network is, after whatever a run did.
type Usage struct {
	Network
	Sets []SetUsage
	// Outside is the reservations that no range set would hand out today.
	Outside Count
	// OnRequest is those that only an ADD that asks for them is given.
	OnRequest Count
	// Verdicts counts the findings that the run left standing.
	Verdicts map[gc.Verdict]int
	// Orphans counts reservations. Removable of them can be torn down by the flag.
	Orphans, Removable int
	// NewLeaks and NewOrphans count the leaked and the removable that the default graces would keep.
	NewLeaks, NewOrphans int
	// Withheld is the free addresses that are cooling, and then those that are set aside.
	Withheld []Withheld
	// Unreserved is the addresses of the range sets that are in use with no file.
	Unreserved []gc.Unreserved
	Counters   map[eventlog.Counter]uint64
	Sharing    gc.Sharing
}

// Count is a number of reservations, and how many of them have leaked.
type Count struct{ Used, Leaked int }

// SetUsage is one range set. Capacity is Used, Cooling and Free together. The
// addresses that are SetAside are among the free ones.
type SetUsage struct {
	iprange.Set
	Count
	Capacity, Free    *big.Int
	Cooling, SetAside int
	// Unreserved of the used addresses have no file.
	Unreserved int
}

// Withheld is an address that is kept for its last owner.
type Withheld struct {
	Addr  netip.Addr
	State output.State
	Left  time.Duration
	// Owner may be only the start of the ID. Either it or Pod, which is
	// NAMESPACE/NAME, may be unknown.
	Owner store.ContainerID
	Pod   string
	// SetAsideFor is how long it stays set aside, even if it is cooling too.
	SetAsideFor time.Duration
}

// Measure counts each network, but for one that no config names and that holds nothing.
// The report must be of this node's targets.
func (n *Node) Measure(report *gc.Report) []Usage {
	var all []Usage
	for i, r := range report.Networks {
		u := measure(n.Networks[i], r)
		if len(r.Findings)+len(u.Withheld) > 0 || u.Named || u.Configured || (r.Exists && u.InConfig) {
			all = append(all, u)
		}
	}
	return all
}

// Recount counts the files, the stamps and the addresses that are known to be in use with no file. It judges none.
func Recount(s *store.Store, ranges Ranges, unreserved []netip.Addr) Usage {
	var report gc.NetworkReport
	addrs, _ := s.Addresses() // what cannot be listed counts as free, and check says so
	for _, a := range addrs {
		report.Findings = append(report.Findings,
			gc.Finding{Reservation: store.Reservation{Addr: a}, Verdict: gc.Held})
	}
	for _, a := range unreserved {
		if _, hasFile := slices.BinarySearchFunc(addrs, a, netip.Addr.Compare); !hasFile {
			report.Unreserved = append(report.Unreserved, gc.Unreserved{Addr: a})
		}
	}
	return measure(Network{Target: gc.Target{Store: s}, Ranges: ranges}, report)
}

// setFinder finds the range set that hands an address out, without trying each in turn.
type setFinder []rangeOfSet

type rangeOfSet struct {
	iprange.Range
	set *SetUsage
}

func newSetFinder(sets []SetUsage) (f setFinder) {
	for i := range sets {
		for _, r := range sets[i].Ranges {
			f = append(f, rangeOfSet{r, &sets[i]})
		}
	}
	slices.SortFunc(f, func(a, b rangeOfSet) int { return a.First.Compare(b.First) })
	return f
}

func (f setFinder) find(a netip.Addr) *SetUsage {
	i := sort.Search(len(f), func(i int) bool { return !f[i].Last.Less(a) })
	if i == len(f) || !f[i].Contains(a) || a == f[i].Gateway {
		return nil
	}
	if _, excluded := f[i].set.Exclude.Find(a); excluded {
		return nil
	}
	return f[i].set
}

func measure(network Network, report gc.NetworkReport) Usage {
	u := Usage{Network: network, Verdicts: map[gc.Verdict]int{}, Counters: network.Store.Counters(), Sharing: report.Sharing}
	for _, set := range network.Sets {
		u.Sets = append(u.Sets, SetUsage{Set: set, Capacity: capacity.Of(set)})
	}
	sets := newSetFinder(u.Sets)
	onRequest := slices.DeleteFunc(slices.Clone(network.Sets),
		func(s iprange.Set) bool { return len(s.RequestOnly) == 0 })
	var taken []netip.Addr
	restored := map[netip.Addr]bool{}
	for _, f := range report.Findings {
		if f.Action == gc.Released || f.Action == gc.TornDown {
			continue
		}
		if f.Action == gc.Restored {
			f.Verdict, restored[f.Addr] = gc.Live, true
		}
		u.Verdicts[f.Verdict]++
		if f.Orphan {
			u.Orphans++
		}
		if f.Removable {
			u.Removable++
		}
		if f.Removable && f.Age < DefaultOrphanGrace {
			u.NewOrphans++
		} else if f.Verdict == gc.Leaked && f.Age < DefaultGrace {
			u.NewLeaks++
		}
		if !f.Reserved() {
			continue
		}
		taken = append(taken, f.Addr)
		count := &u.Outside
		if set := sets.find(f.Addr); set != nil {
			count = &set.Count
		} else if slices.ContainsFunc(onRequest, func(s iprange.Set) bool { return s.OnRequest(f.Addr) }) {
			count = &u.OnRequest
		}
		count.Used++
		if f.Verdict == gc.Leaked {
			count.Leaked++
		}
	}
	for _, inUse := range report.Unreserved {
		if set := sets.find(inUse.Addr); set != nil && !restored[inUse.Addr] {
			set.Used = set.Used + 1
			set.Unreserved = set.Unreserved + 1
			taken = append(taken, inUse.Addr)
			u.Unreserved = append(u.Unreserved, inUse)
		}
	}
	slices.SortFunc(taken, netip.Addr.Compare)
	u.countWithheld(sets, taken)
	for i, s := range u.Sets {
		u.Sets[i].Free = new(big.Int).Sub(s.Capacity, big.NewInt(int64(s.Used+s.Cooling)))
	}
	return u
}

// countWithheld shows an address that is both cooling and set aside as cooling.
func (u *Usage) countWithheld(sets setFinder, taken []netip.Addr) {
	cooling := map[netip.Addr]bool{}
	freeIn := func(a netip.Addr) *SetUsage {
		if _, reserved := slices.BinarySearchFunc(taken, a, netip.Addr.Compare); reserved || cooling[a] {
			return nil
		}
		return sets.find(a)
	}
	sticky, byAddr := u.Store.StickyAddresses(), map[netip.Addr]store.StickyAddress{}
	for _, s := range sticky {
		byAddr[s.Addr] = s
	}
	for _, stamp := range u.Store.Cooling(u.Ranges.Cooldown).Stamps() {
		if set := freeIn(stamp.Addr); set != nil {
			set.Cooling++
			cooling[stamp.Addr] = true
			u.Withheld = append(u.Withheld, Withheld{stamp.Addr, output.Cooling, stamp.Left, stamp.HeldBy,
				byAddr[stamp.Addr].Pod, byAddr[stamp.Addr].Left})
		}
	}
	for _, s := range sticky {
		if set := freeIn(s.Addr); set != nil && s.Released {
			set.SetAside++
			u.Withheld = append(u.Withheld, Withheld{Addr: s.Addr, State: output.SetAside, Left: s.Left, Pod: s.Pod})
		}
	}
}
