package node

import (
	"math/big"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/store"
)

// Usage is how full a network is, after whatever a run did.
type Usage struct {
	Network
	Sets []SetUsage
	// Outside is the reservations that no range set would hand out today.
	Outside Count
	// Verdicts counts the findings that the run left standing.
	Verdicts map[gc.Verdict]int
	Orphans  int
	Cooling  []store.Stamp
}

// Count is a number of reservations, and how many of them have leaked.
type Count struct{ Used, Leaked int }

// SetUsage is one range set. Capacity is Used, Cooling and Free together.
type SetUsage struct {
	iprange.Set
	Count
	Capacity, Free *big.Int
	Cooling        int
}

// Measure counts each network that has a directory or a finding. The report
// must be of this node's targets.
func (n *Node) Measure(report *gc.Report) []Usage {
	var all []Usage
	for i, r := range report.Networks {
		if r.Exists || len(r.Findings) > 0 {
			all = append(all, measure(n.Networks[i], r.Findings))
		}
	}
	return all
}

func measure(network Network, findings []gc.Finding) Usage {
	u := Usage{Network: network, Verdicts: map[gc.Verdict]int{}}
	for _, set := range network.Sets {
		u.Sets = append(u.Sets, SetUsage{Set: set, Capacity: capacity(set)})
	}
	setOf := func(a netip.Addr) int {
		return slices.IndexFunc(u.Sets, func(s SetUsage) bool { return s.Usable(a) })
	}
	var taken []netip.Addr
	for _, f := range findings {
		if f.Action == gc.Released || f.Action == gc.TornDown {
			continue
		}
		if f.Action == gc.Restored {
			f.Verdict = gc.Live
		}
		u.Verdicts[f.Verdict]++
		if f.Orphan {
			u.Orphans++
		}
		if !f.Reserved() {
			continue
		}
		taken = append(taken, f.Addr)
		count := &u.Outside
		if i := setOf(f.Addr); i >= 0 {
			count = &u.Sets[i].Count
		}
		count.Used++
		if f.Verdict == gc.Leaked {
			count.Leaked++
		}
	}
	for _, stamp := range network.Store.Cooling(network.Ranges.Cooldown).Stamps() {
		_, reserved := slices.BinarySearchFunc(taken, stamp.Addr, netip.Addr.Compare)
		if i := setOf(stamp.Addr); i >= 0 && !reserved {
			u.Sets[i].Cooling++
			u.Cooling = append(u.Cooling, stamp)
		}
	}
	for i, s := range u.Sets {
		u.Sets[i].Free = new(big.Int).Sub(s.Capacity, big.NewInt(int64(s.Used+s.Cooling)))
	}
	return u
}

// capacity is how many addresses the set can hand out.
func capacity(set iprange.Set) *big.Int {
	total := new(big.Int)
	for _, r := range set.Ranges {
		total.Add(total, size(r.Span))
		for _, gap := range iprange.Merge(append(slices.Clone(set.Exclude), iprange.One(r.Gateway))) {
			if gap.Overlaps(r.Span) {
				total.Sub(total, size(iprange.Span{
					First: slices.MaxFunc([]netip.Addr{gap.First, r.First}, netip.Addr.Compare),
					Last:  slices.MinFunc([]netip.Addr{gap.Last, r.Last}, netip.Addr.Compare),
				}))
			}
		}
	}
	return total
}

func size(s iprange.Span) *big.Int {
	n := new(big.Int).SetBytes(s.Last.AsSlice())
	n.Sub(n, new(big.Int).SetBytes(s.First.AsSlice()))
	return n.Add(n, big.NewInt(1))
}
