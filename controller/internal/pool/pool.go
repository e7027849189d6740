package pool

import (
	"errors"
	"fmt"
	"math"
	"net/netip"

	"go4.org/netipx"
)

// ErrExhausted means that every block of a pool is held.
var ErrExhausted = errors.New("no block is free")

// Pool is a cluster CIDR, cut into blocks with a mask of Bits.
type Pool struct {
	CIDR netip.Prefix
	Bits int
}

// Capacity returns the number of blocks.
func (p Pool) Capacity() float64 { return math.Ldexp(1, p.Bits-p.CIDR.Bits()) }

// covering widens prefix to whole blocks.
func (p Pool) covering(prefix netip.Prefix) netip.Prefix {
	return netip.PrefixFrom(prefix.Addr(), min(prefix.Bits(), p.Bits)).Masked()
}

// after returns the first block beyond prefix, which is invalid at the end of the
// address space.
func (p Pool) after(prefix netip.Prefix) netip.Prefix {
	return netip.PrefixFrom(netipx.PrefixLastIP(p.covering(prefix)).Next(), p.Bits)
}

// Take reserves a free block for owner. The search goes on from the newest node's
// block, so that a freed one, to which routes may linger, is seldom the next.
func (l *Ledger) Take(p Pool, owner Owner) (netip.Prefix, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	starts := []netip.Prefix{netip.PrefixFrom(p.CIDR.Addr(), p.Bits)}
	if newest := *l.newest(p.CIDR.Addr()); p.CIDR.Overlaps(newest) {
		starts = []netip.Prefix{p.after(newest), starts[0]}
	}
	for _, block := range starts {
		for _, c := range l.claims {
			if c.prefix.Overlaps(block) {
				block = p.after(c.prefix)
			}
		}
		if p.CIDR.Overlaps(block) {
			l.insert(claim{block, owner})
			return block, nil
		}
	}
	return netip.Prefix{}, fmt.Errorf("%w in %s, which has %.0f of /%d; delete Nodes that are gone, or widen --cluster-cidrs", ErrExhausted, p.CIDR, p.Capacity(), p.Bits)
}

// Used counts the blocks of p that Take would pass over.
func (l *Ledger) Used(p Pool) (blocks float64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var counted netip.Prefix
	for _, c := range l.claims {
		if c.prefix.Overlaps(p.CIDR) && !c.prefix.Overlaps(counted) {
			counted = p.covering(c.prefix)
			blocks += min(Pool{counted, p.Bits}.Capacity(), p.Capacity())
		}
	}
	return blocks
}
