// Package cidrpool keeps account of who holds which prefix, and cuts free blocks from
// a pool. Its memory grows with the number of nodes, whatever the pool's size.
package cidrpool

import (
	"cmp"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"sync"

	"go4.org/netipx"
)

// Owner is a Node's name, or Services.
type Owner string

// Services owns the service CIDRs. No Node can have this name.
const Services Owner = "--service-cidrs"

type claim struct {
	prefix netip.Prefix
	last   netip.Addr
	owner  Owner
}

// Ledger lists every prefix that is held, inside the pools or not. Claims may
// overlap, since existing nodes can. The zero value is ready for concurrent use.
type Ledger struct {
	mu sync.Mutex
	// claims are in address order, each before those that it contains.
	claims  []claim
	byOwner map[Owner][]netip.Prefix
	// newest has, for the CIDR of each pool, the last block of it that a Node was seen to hold.
	newest map[netip.Prefix]netip.Prefix
}

// Follow makes the ledger note where each of the pools has got to.
func (l *Ledger) Follow(pools []Pool) {
	l.newest = map[netip.Prefix]netip.Prefix{}
	for _, p := range pools {
		for _, r := range p.Ranges {
			l.newest[r.CIDR] = netip.Prefix{}
		}
	}
}

// search returns the place of the first claim that does not sort before prefix.
func (l *Ledger) search(prefix netip.Prefix) int {
	at, _ := slices.BinarySearchFunc(l.claims, prefix, func(c claim, p netip.Prefix) int {
		return cmp.Or(c.prefix.Addr().Compare(p.Addr()), cmp.Compare(c.prefix.Bits(), p.Bits()))
	})
	return at
}

func (l *Ledger) insert(prefix netip.Prefix, owner Owner) {
	if l.byOwner == nil {
		l.byOwner = map[Owner][]netip.Prefix{}
	}
	l.claims = slices.Insert(l.claims, l.search(prefix), claim{prefix, netipx.PrefixLastIP(prefix), owner})
	l.byOwner[owner] = append(l.byOwner[owner], prefix)
}

// overlapping yields, in order, the claims that contain prefix and then those that lie in it.
func (l *Ledger) overlapping(prefix netip.Prefix) iter.Seq[claim] {
	return func(yield func(claim) bool) {
		for bits := range prefix.Bits() + 1 {
			wider := netip.PrefixFrom(prefix.Addr(), bits).Masked()
			for _, c := range l.claims[l.search(wider):] {
				if c.prefix != wider && (wider != prefix || !prefix.Contains(c.prefix.Addr())) {
					break
				}
				if !yield(c) {
					return
				}
			}
		}
	}
}

func (l *Ledger) rivals(owner Owner, prefix netip.Prefix) (others []Owner) {
	for c := range l.overlapping(prefix) {
		if c.owner != owner {
			others = append(others, c.owner)
		}
	}
	return others
}

// Reserve gives prefix to owner, unless another holds any of it.
func (l *Ledger) Reserve(owner Owner, prefix netip.Prefix) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if others := l.rivals(owner, prefix); len(others) > 0 {
		return fmt.Errorf("%s overlaps the CIDRs of %s", prefix, others[0])
	}
	l.insert(prefix, owner)
	return nil
}

// Record replaces all that owner has with what it is known to hold, and returns
// those whom it overlaps.
func (l *Ledger) Record(owner Owner, prefixes []netip.Prefix) (others []Owner) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, held := range l.byOwner[owner] {
		at := l.search(held)
		at += slices.IndexFunc(l.claims[at:], func(c claim) bool { return c.owner == owner })
		l.claims = slices.Delete(l.claims, at, at+1)
	}
	delete(l.byOwner, owner)
	for _, prefix := range prefixes {
		others = append(others, l.rivals(owner, prefix)...)
		l.insert(prefix, owner)
		for cidr := range l.newest {
			if owner != Services && cidr.Overlaps(prefix) {
				l.newest[cidr] = prefix
			}
		}
	}
	slices.Sort(others)
	return slices.Compact(others)
}

// Release frees owner's prefixes of every family, in one step that cannot fail.
func (l *Ledger) Release(owner Owner) { l.Record(owner, nil) }

// Overlapping counts the nodes that share addresses with another owner.
func (l *Ledger) Overlapping() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	owners := map[Owner]bool{}
	var outer claim
	for _, c := range l.claims {
		if !outer.prefix.Overlaps(c.prefix) {
			outer = c
		} else if outer.owner != c.owner {
			owners[outer.owner], owners[c.owner] = true, true
		}
	}
	delete(owners, Services)
	return len(owners)
}
