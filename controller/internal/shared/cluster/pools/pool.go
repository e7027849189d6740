// Package pools is all that the cluster's side knows of whereabouts. What its pools have is taken. Where a range names them,
// each lease has a placeholder in them too. whereabouts writes a pool only if that is unchanged since it read it, so it sees every placeholder.
package pools

import (
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// Pool is an IPPool that has been parsed. It never changes.
type Pool struct {
	Object *foreign.IPPool
	// Subnet is as it is written, since offsets count from its address. It is the zero Prefix if it is none.
	Subnet  netip.Prefix
	Entries map[netip.Addr]foreign.Allocation
	// Fault is why no placeholder can be trusted in it, or "".
	Fault string
}

// FullName is NAMESPACE/NAME.
func (p *Pool) FullName() string { return p.Object.Namespace + "/" + p.Object.Name }

// fullPool leaves room under etcd's limit of 1.5 MiB for the object's metadata, which names every entry again.
const fullPool = 1400 << 10

// Parse reads one of whereabouts' pools. If the pool cannot be trusted, Fault says why.
func Parse(object *foreign.IPPool) *Pool {
	const bytesAroundEntry = 40
	p := &Pool{Object: object, Entries: make(map[netip.Addr]foreign.Allocation, len(object.Spec.Allocations))}
	p.Subnet, _ = netip.ParsePrefix(object.Spec.Range)
	size := 0
	var strays []string
	for offset, a := range object.Spec.Allocations {
		size += len(offset) + len(a.ID) + len(a.Pod) + len(a.IfName) + bytesAroundEntry
		if addr, isInside := p.addressAt(offset); isInside {
			p.Entries[addr] = a
		} else {
			strays = append(strays, offset)
		}
	}
	if len(strays) > 0 {
		p.Fault = fmt.Sprintf("has the offset %.40q, which is outside its range %.60q; remove that entry", slices.Min(strays), object.Spec.Range)
	} else if size > fullPool {
		p.Fault = fmt.Sprintf("is too large to take a placeholder, with %d entries; remove those of pods that have gone", len(p.Entries))
	}
	return p
}

func numberOf(addr netip.Addr) *big.Int { return new(big.Int).SetBytes(addr.AsSlice()) }

func (p *Pool) addressAt(offset string) (netip.Addr, bool) {
	n, err := strconv.ParseInt(offset, 10, 64)
	if err != nil || n < 0 || !p.Subnet.IsValid() {
		return netip.Addr{}, false
	}
	first := p.Subnet.Addr()
	sum := new(big.Int).Add(numberOf(first), big.NewInt(n))
	if sum.BitLen() > first.BitLen() {
		return netip.Addr{}, false
	}
	addr, _ := netip.AddrFromSlice(sum.FillBytes(first.AsSlice()))
	return addr, p.Subnet.Contains(addr)
}

// Offset returns the key of addr in the pool of a subnet. It reports false for an address that such a pool
// cannot record: whereabouts reads an offset as a signed 64-bit number, so it covers only the first /65.
func Offset(subnet netip.Prefix, addr netip.Addr) (string, bool) {
	if !subnet.Contains(addr) {
		return "", false
	}
	offset := new(big.Int).Sub(numberOf(addr), numberOf(subnet.Addr()))
	return offset.String(), offset.IsInt64() && offset.Sign() >= 0
}

// IsOf reports whether the pool is one network's. isNode tells the pool of a node's slice from another network's.
func (p *Pool) IsOf(network v1alpha1.Whereabouts, isNode func(name string) bool) bool {
	rest, isOfNetwork := strings.CutPrefix(p.Object.Name, whereabouts.PoolPrefix(network.NetworkName))
	node, isOfRange := strings.CutSuffix(rest, whereabouts.PoolName("", p.Object.Spec.Range))
	return p.Object.Namespace == network.Namespace && isOfNetwork && isOfRange && (node == "" || isNode(strings.TrimSuffix(node, "-")))
}

// Entry is what one pool has, or should have, for one address.
type Entry struct {
	Pool *Pool
	Addr netip.Addr
	foreign.Allocation
}

// Path is where the entry is in its IPPool, for a JSON patch.
func (e Entry) Path() string {
	offset, _ := Offset(e.Pool.Subnet, e.Addr)
	return "/spec/allocations/" + offset
}

// Mark says which request a placeholder was written for, so that the removal of an old one cannot hit a new one.
type Mark struct {
	Range   ident.RangeName
	Node    string
	Request lease.RequestID
}

const placeholderID = "ipam-local"

// Placeholder returns the entry that keeps whereabouts off an address. All of the mark is in the ID,
// since the API server drops the field ifname before whereabouts 0.8.
func (m Mark) Placeholder() foreign.Allocation {
	return foreign.Allocation{ID: strings.Join([]string{placeholderID, string(m.Range), m.Node, string(m.Request)}, "/")}
}

// MarkOf reports whether an entry is a placeholder, and for what. Release 1.1 kept the mark in ifname, so its own may have none.
func MarkOf(a foreign.Allocation) (mark Mark, isPlaceholder bool) {
	id, text, _ := strings.Cut(a.ID, "/")
	if id != placeholderID || a.Pod != "" {
		return Mark{}, false
	}
	name, rest, _ := strings.Cut(text+a.IfName, "/")
	node, request, _ := strings.Cut(rest, "/")
	return Mark{ident.RangeName(name), node, lease.RequestID(request)}, true
}
