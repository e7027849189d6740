package cidrpool

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// ErrExhausted means that every block of a size is held.
var ErrExhausted = errors.New("no block is free")

// Pool gives the Nodes that it selects one block of each of its ranges.
type Pool struct {
	Name string
	// Ranges has at most one for each family, the primary first.
	Ranges []Range
	// Selector has the labels that a Node must have.
	Selector map[string]string
}

// Selects reports whether the pool is for a Node with these labels.
func (p Pool) Selects(labels map[string]string) bool {
	for key, wanted := range p.Selector {
		if value, found := labels[key]; !found || value != wanted {
			return false
		}
	}
	return true
}

// NeedsCapacity reports whether the size of a block depends on the Node.
func (p Pool) NeedsCapacity() bool {
	return slices.ContainsFunc(p.Ranges, func(r Range) bool { return r.Bits == Auto })
}

// Auto as a mask is the smallest block with twice as many addresses as the Node may have pods.
const Auto = -1

// Range is a cluster CIDR, cut into blocks with a mask of Bits.
type Range struct {
	CIDR netip.Prefix
	Bits int
	// Mixed is whether blocks of several sizes come from its addresses. [MarkMixed] sets it.
	Mixed bool
}

// For returns the range as it is cut for a Node of that many pods.
func (r Range) For(pods int64) Range {
	const smallest = 4 // a /28 or a /124
	if r.Bits == Auto {
		r.Bits = max(r.CIDR.Addr().BitLen()-max(bits.Len64(uint64(max(pods, 1)-1))+1, smallest), 0)
	}
	return r
}

// MarkMixed sets each range's Mixed.
func MarkMixed(pools []Pool) {
	for _, p := range pools {
		for i, r := range p.Ranges {
			isOtherSize := func(o Range) bool { return o.CIDR.Overlaps(r.CIDR) && (o.Bits != r.Bits || r.Bits == Auto) }
			p.Ranges[i].Mixed = slices.ContainsFunc(pools,
				func(other Pool) bool { return slices.ContainsFunc(other.Ranges, isOtherSize) })
		}
	}
}

// Capacity returns the number of blocks.
func (r Range) Capacity() float64 { return math.Floor(math.Ldexp(1, r.Bits-r.CIDR.Bits())) }

// Usable is how many pods fit in a block, beside its network, gateway and broadcast addresses.
func Usable(block netip.Prefix) float64 {
	reserved := 2.0
	if block.Addr().Is4() {
		reserved++
	}
	return max(math.Ldexp(1, block.Addr().BitLen()-block.Bits())-reserved, 0)
}

// free returns the largest aligned prefixes of cidr that nobody holds any of, in order.
func (l *Ledger) free(cidr netip.Prefix) (prefixes []netip.Prefix) {
	next, last := cidr.Addr(), netipx.PrefixLastIP(cidr)
	for c := range l.overlapping(cidr) {
		if next.Less(c.prefix.Addr()) {
			prefixes = netipx.IPRangeFrom(next, c.prefix.Addr().Prev()).AppendPrefixes(prefixes)
		}
		if !c.last.Less(last) {
			return prefixes
		}
		if !c.last.Less(next) {
			next = c.last.Next()
		}
	}
	return netipx.IPRangeFrom(next, last).AppendPrefixes(prefixes)
}

// find returns a free block. Where sizes are mixed, it cuts the smallest free prefix that will do, so that large
// blocks still fit. Then it goes on from the newest Node's block, so that a freed one, to which routes may linger,
// is seldom next.
func (l *Ledger) find(r Range) (netip.Prefix, bool) {
	fits := slices.DeleteFunc(l.free(r.CIDR), func(p netip.Prefix) bool { return p.Bits() > r.Bits })
	if len(fits) == 0 {
		return netip.Prefix{}, false
	}
	if r.Mixed {
		smallest := slices.MaxFunc(fits, func(a, b netip.Prefix) int { return a.Bits() - b.Bits() }).Bits()
		fits = slices.DeleteFunc(fits, func(p netip.Prefix) bool { return p.Bits() != smallest })
	}
	if newest := l.newest[r.CIDR]; newest.IsValid() {
		after := netipx.PrefixLastIP(netip.PrefixFrom(newest.Addr(), min(newest.Bits(), r.Bits)).Masked()).Next()
		for _, p := range fits {
			if p.Contains(after) && !r.Mixed {
				return netip.PrefixFrom(after, r.Bits), true
			}
			if after.IsValid() && !p.Addr().Less(after) {
				return netip.PrefixFrom(p.Addr(), r.Bits), true
			}
		}
	}
	return netip.PrefixFrom(fits[0].Addr(), r.Bits), true
}

// Take reserves a block of each of the pool's ranges for a Node of that many pods, or none.
func (l *Ledger) Take(p Pool, pods int64, owner Owner) (blocks []netip.Prefix, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range p.Ranges {
		r = r.For(pods)
		block, found := l.find(r)
		if !found {
			return nil, fmt.Errorf("%w in %s, which has %.0f of /%d", ErrExhausted, r.CIDR, r.Capacity(), r.Bits)
		}
		blocks = append(blocks, block)
	}
	for _, block := range blocks {
		l.insert(block, owner)
	}
	return blocks, nil
}

func (l *Ledger) freeBlocks(r Range) (blocks float64) {
	for _, p := range l.free(r.CIDR) {
		blocks += Range{CIDR: p, Bits: r.Bits}.Capacity()
	}
	return blocks
}

// Used counts the blocks of r that Take would pass over. It counts what is held, since
// the number of blocks in a huge range has no room for small changes.
func (l *Ledger) Used(r Range) (blocks float64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var counted netip.Prefix
	for c := range l.overlapping(r.CIDR) {
		if !c.prefix.Overlaps(counted) {
			counted = netip.PrefixFrom(c.prefix.Addr(), min(c.prefix.Bits(), r.Bits)).Masked()
			blocks += min(Range{CIDR: counted, Bits: r.Bits}.Capacity(), r.Capacity())
		}
	}
	return blocks
}

// Use is how full a range is.
type Use struct {
	// Range has Bits even if the pool's are Auto: those of the largest block that a Node has of it.
	Range
	Nodes int
	// Left is how many more blocks fit.
	Left float64
}

// defaultMaxPods is kubelet's.
const defaultMaxPods = 110

// UseOf returns that of each of the pool's ranges.
func (l *Ledger) UseOf(p Pool) (all []Use) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range p.Ranges {
		use := Use{Range: r.For(defaultMaxPods)}
		largest := r.CIDR.Addr().BitLen()
		for c := range l.overlapping(r.CIDR) {
			if c.owner != Services {
				use.Nodes = use.Nodes + 1
				largest = min(largest, c.prefix.Bits())
			}
		}
		if r.Bits == Auto && use.Nodes > 0 {
			use.Bits = largest
		}
		if r.Bits == Auto {
			use.Bits = max(use.Bits, r.CIDR.Bits())
		}
		use.Left = l.freeBlocks(use.Range)
		all = append(all, use)
	}
	return all
}
