package lending

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file lets whereabouts serve a range at the same time. What its pools have is taken, and each lease has a
// placeholder in them. whereabouts writes a pool only if that is unchanged since it read it, so it sees every placeholder.

// Scope says which of whereabouts' pools are of one network.
type Scope struct {
	Namespace   string `json:"namespace"`
	NetworkName string `json:"networkName"`
}

// IPPool is whereabouts' object.
type IPPool struct {
	resource.Meta `json:"metadata"`
	Spec          struct {
		Range string `json:"range"`
		// Allocations are by their decimal offset from the address in Range.
		Allocations map[string]Allocation `json:"allocations"`
	} `json:"spec"`
}

// Allocation is one of whereabouts', or our placeholder.
type Allocation struct {
	ID string `json:"id"`
	// Pod is NAMESPACE/NAME. whereabouts' reconciler keeps an entry that has none.
	Pod string `json:"podref"`
	// IfName has RANGE/NODE/REQUEST in a placeholder, so that the removal of an old one cannot hit a new one.
	IfName string `json:"ifname,omitempty"`
}

const placeholderID = "ipam-local"

// IsPlaceholder reports whether we wrote a.
func (a Allocation) IsPlaceholder() bool { return a.ID == placeholderID && a.Pod == "" }

func placeholderFor(name ident.RangeName, key requestKey) Allocation {
	return Allocation{ID: placeholderID, IfName: strings.Join([]string{string(name), key.node, string(key.id)}, "/")}
}

// Owner returns what a placeholder was written for.
func (a Allocation) Owner() (name ident.RangeName, node string, request lease.RequestID) {
	first, rest, _ := strings.Cut(a.IfName, "/")
	node, id, _ := strings.Cut(rest, "/")
	return ident.RangeName(first), node, lease.RequestID(id)
}

// Pool is an IPPool that has been read.
type Pool struct {
	Object *IPPool
	// Subnet is as it is written, since offsets count from its address. It is the zero Prefix if it is none.
	Subnet  netip.Prefix
	Entries map[netip.Addr]Allocation
	// Fault is why no placeholder can be trusted in it, or "".
	Fault string
}

// Key is NAMESPACE/NAME.
func (p *Pool) Key() string { return p.Object.Namespace + "/" + p.Object.Name }

// fullPool leaves room under etcd's limit of 1.5 MiB for the object's metadata, which names every entry again.
const fullPool = 1400 << 10

// NewPool never fails. The result says what is wrong.
func NewPool(object *IPPool) *Pool {
	const bytesAroundEntry = 40
	p := &Pool{Object: object, Entries: make(map[netip.Addr]Allocation, len(object.Spec.Allocations))}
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

// OffsetOf reports false for an address that whereabouts cannot give from this pool.
func (p *Pool) OffsetOf(addr netip.Addr) (string, bool) {
	if !p.Subnet.Contains(addr) {
		return "", false
	}
	offset := new(big.Int).Sub(numberOf(addr), numberOf(p.Subnet.Addr()))
	return offset.String(), offset.IsInt64() && offset.Sign() >= 0
}

// Includes reports whether a pool is the network's. isNode tells the pool of a node's slice from another network's.
func (s Scope) Includes(p *Pool, isNode func(name string) bool) bool {
	rest, isOfNetwork := strings.CutPrefix(p.Object.Name, whereabouts.PoolPrefix(s.NetworkName))
	node, isOfRange := strings.CutSuffix(rest, whereabouts.PoolName("", p.Object.Spec.Range))
	return p.Object.Namespace == s.Namespace && isOfNetwork && isOfRange && (node == "" || isNode(strings.TrimSuffix(node, "-")))
}

// Placeholder is an entry that keeps whereabouts off an address.
type Placeholder struct {
	Pool *Pool
	Addr netip.Addr
	Allocation
}

// poolsOf returns those that overlap the range.
func (p *plan) poolsOf(r *Range) []*Pool {
	if r.Whereabouts == nil {
		return nil
	}
	pools, isKnown := p.pools[r.Name()]
	if isKnown {
		return pools
	}
	subnets := r.Sets.Subnets()
	isNode := func(name string) bool { return p.Nodes[name].UID != "" }
	for _, pool := range p.Pools {
		if !pool.Subnet.IsValid() || !r.Whereabouts.Includes(pool, isNode) {
			continue
		}
		if _, overlaps := subnets.Overlapping(iprange.SpanOf(pool.Subnet)); overlaps {
			pools = append(pools, pool)
		}
	}
	slices.SortFunc(pools, func(a, b *Pool) int { return cmp.Compare(a.Key(), b.Key()) })
	p.pools[r.Name()] = pools
	return pools
}

// ErrNoWhereabouts is the PoolsErr of a cluster that has no such resource. It stops nothing.
var ErrNoWhereabouts = errors.New("the cluster has no IPPools, so spec.whereabouts can be removed")

func (p *plan) awaitsPools(r *Range) bool {
	return r.Whereabouts != nil && p.PoolsErr != nil && !errors.Is(p.PoolsErr, ErrNoWhereabouts)
}

// whyNoLeases returns "" if new leases may be made.
func (p *plan) whyNoLeases(name ident.RangeName) string {
	r := p.Ranges[name]
	if why := WhyClosed(name, r); why != "" {
		return why
	}
	if p.awaitsPools(r) {
		return fmt.Sprintf("the IPAMRange %s makes no lease until it knows what whereabouts has: %s", name, p.PoolsErr)
	}
	for _, pool := range p.poolsOf(r) {
		if pool.Fault != "" {
			return fmt.Sprintf("the IPAMRange %s makes no lease, since whereabouts' IPPool %s %s", name, pool.Key(), pool.Fault)
		}
	}
	return ""
}

// makePools adds the steps that the range needs before its first lease, and says what it waits for. That is "" if it needs none.
func (p *plan) makePools(r *Range) (why string) {
	for _, step := range p.missingPools(r) {
		p.add(step)
		why = fmt.Sprintf("the IPAMRange %s makes no lease until whereabouts' IPPool %s can be made in the namespace %s; "+
			"if whereabouts has gone, remove spec.whereabouts", r.Name(), step.Pool.Name, step.Pool.Namespace)
	}
	return why
}

// missingPools returns the steps after which every subnet of the range lies in a pool.
func (p *plan) missingPools(r *Range) (steps []MakePool) {
	if r.Whereabouts == nil || p.PoolsErr != nil {
		return nil
	}
	for _, set := range r.Sets {
		for _, part := range set.Ranges {
			covers := func(pool *Pool) bool { return pool.Subnet.Contains(part.First) && pool.Subnet.Contains(part.Last) }
			if slices.ContainsFunc(p.poolsOf(r), covers) {
				continue
			}
			pool := new(IPPool)
			pool.Namespace, pool.Name = r.Whereabouts.Namespace, whereabouts.PoolName(r.Whereabouts.NetworkName, part.Subnet.String())
			pool.Spec.Range, pool.Spec.Allocations = part.Subnet.String(), map[string]Allocation{}
			steps = append(steps, MakePool{pool})
		}
	}
	return steps
}

// hasPoolFor reports true too for a range that whereabouts has no part in.
func (p *plan) hasPoolFor(r *Range, addr netip.Addr) bool {
	return r.Whereabouts == nil || slices.ContainsFunc(p.poolsOf(r), func(pool *Pool) bool { return pool.Subnet.Contains(addr) })
}

// entryWhere returns the first of the pools' entries for addr that passes a test.
func (p *plan) entryWhere(r *Range, addr netip.Addr, test func(Allocation) bool) (Allocation, bool) {
	for _, pool := range p.poolsOf(r) {
		if a, found := pool.Entries[addr]; found && test(a) {
			return a, true
		}
	}
	return Allocation{}, false
}

func (p *plan) isInAPool(r *Range, addr netip.Addr) bool {
	_, found := p.entryWhere(r, addr, func(Allocation) bool { return true })
	return found
}

// whereaboutsHolder returns the pod to which whereabouts has given addr, or "".
func (p *plan) whereaboutsHolder(r *Range, addr netip.Addr) string {
	if a, found := p.entryWhere(r, addr, func(a Allocation) bool { return !a.IsPlaceholder() }); found {
		return cmp.Or(a.Pod, "a pod with no name")
	}
	return ""
}

func (p *plan) placeholderOwner(r *Range, addr netip.Addr) (requestKey, bool) {
	a, found := p.entryWhere(r, addr, Allocation.IsPlaceholder)
	_, node, id := a.Owner()
	return requestKey{node, id}, found
}

// hasOthersPlaceholder reports whether addr must wait for one to be removed. Another allocator may be
// about to make that one's lease, so it is never overwritten.
func (p *plan) hasOthersPlaceholder(r *Range, addr netip.Addr, key requestKey) bool {
	_, found := p.entryWhere(r, addr, func(a Allocation) bool { return a != placeholderFor(r.Name(), key) })
	return found
}

func (p *plan) missingPlaceholders(r *Range, l *IPAMLease) (missing []Placeholder) {
	for _, pool := range p.poolsOf(r) {
		_, hasEntry := pool.Entries[l.Spec.Address]
		if _, canGive := pool.OffsetOf(l.Spec.Address); canGive && !hasEntry {
			missing = append(missing, Placeholder{pool, l.Spec.Address, placeholderFor(r.Name(), l.requestKey())})
		}
	}
	return missing
}

// tidyPlaceholders removes those whose leases have gone, and returns how many of the range's there are.
func (p *plan) tidyPlaceholders(r *Range) (count int) {
	for _, pool := range p.poolsOf(r) {
		for addr, a := range pool.Entries {
			name, node, id := a.Owner()
			if !a.IsPlaceholder() || name != r.Name() {
				continue
			}
			count++
			key := Key{name, addr}
			if _, isOpen := p.open[requestKey{node, id}]; !isOpen && p.leases[key] == nil && len(p.claims[key]) == 0 {
				p.add(Unhold{Placeholder{pool, addr, a}})
			}
		}
	}
	return count
}
