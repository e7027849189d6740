// Package pool keeps account of who holds which prefix, and cuts free blocks from
// a pool. Its memory grows with the number of nodes, whatever the pool's size.
package pool

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"
)

// Owner is a Node's name, or Services.
type Owner string

// Services owns the service CIDRs. No Node can have this name.
const Services Owner = "--service-cidrs"

type claim struct {
	prefix netip.Prefix
	owner  Owner
}

// Ledger lists every prefix that is held, inside the pools or not. Claims may
// overlap, since existing nodes can. The zero value is ready for concurrent use.
type Ledger struct {
	mu sync.Mutex
	// claims are in address order, each before those that it contains.
	claims []claim
	// newest4 and newest6 are the last blocks that nodes were seen to hold.
	newest4, newest6 netip.Prefix
}

func (l *Ledger) insert(c claim) {
	at, _ := slices.BinarySearchFunc(l.claims, c, func(a, b claim) int {
		return cmp.Or(a.prefix.Addr().Compare(b.prefix.Addr()), cmp.Compare(a.prefix.Bits(), b.prefix.Bits()))
	})
	l.claims = slices.Insert(l.claims, at, c)
}

func (l *Ledger) newest(family netip.Addr) *netip.Prefix {
	if family.Is4() {
		return &l.newest4
	}
	return &l.newest6
}

func (l *Ledger) rivals(owner Owner, prefix netip.Prefix) (others []Owner) {
	for _, c := range l.claims {
		if c.prefix.Overlaps(prefix) && c.owner != owner {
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
	l.insert(claim{prefix, owner})
	return nil
}

// Record replaces all that owner has with what it is known to hold, and returns
// those whom it overlaps.
func (l *Ledger) Record(owner Owner, prefixes []netip.Prefix) (others []Owner) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.claims = slices.DeleteFunc(l.claims, func(c claim) bool { return c.owner == owner })
	for _, prefix := range prefixes {
		others = append(others, l.rivals(owner, prefix)...)
		l.insert(claim{prefix, owner})
		if owner != Services {
			*l.newest(prefix.Addr()) = prefix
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
