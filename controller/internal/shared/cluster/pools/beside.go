package pools

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// Cluster is what whereabouts has there. The zero value is a cluster that never had it.
type Cluster struct {
	// Pools are by NAMESPACE/NAME.
	Pools map[string]*Pool
	// IsInstalled is whether the API server has that resource. Err is why Pools may be out of date.
	IsInstalled bool
	Err         error
	// Networks are the definitions that use it, by NAMESPACE/NAME. Each gets its pool only at its first ADD.
	Networks map[string]whereabouts.Config
}

// Beside is whereabouts as one range meets it.
type Beside struct {
	cluster *Cluster
	r       *ranges.Range
	// counted are the pools whose entries are taken, and named those of them that get placeholders.
	counted, named []*Pool
}

// Beside finds the pools that overlap a range. One that names its link counts only those that it names.
func (c *Cluster) Beside(r *ranges.Range, isNode func(name string) bool) *Beside {
	b := &Beside{cluster: c, r: r}
	for _, name := range slices.Sorted(maps.Keys(c.Pools)) {
		pool := c.Pools[name]
		if !pool.Subnet.IsValid() || !b.overlaps(iprange.SpanOf(pool.Subnet)) {
			continue
		}
		isNamed := r.Object.Spec.Whereabouts != nil && pool.IsOf(*r.Object.Spec.Whereabouts, isNode)
		if isNamed {
			b.named = append(b.named, pool)
		}
		if isNamed || r.Link() == "" {
			b.counted = append(b.counted, pool)
		}
	}
	return b
}

func (b *Beside) overlaps(span iprange.Span) bool {
	_, found := b.r.Addresses.Overlapping(span)
	return found
}

func (b *Beside) isNamed() bool { return b.r.Object.Spec.Whereabouts != nil }

// Entries returns what the pools have for addr, placeholders too.
func (b *Beside) Entries(addr netip.Addr) (entries []Entry) {
	for _, pool := range b.counted {
		if a, found := pool.Entries[addr]; found {
			entries = append(entries, Entry{pool, addr, a})
		}
	}
	return entries
}

// Holder returns the pod to which whereabouts has given addr, or "".
func (b *Beside) Holder(addr netip.Addr) string {
	for _, e := range b.Entries(addr) {
		if _, isPlaceholder := MarkOf(e.Allocation); !isPlaceholder {
			return cmp.Or(e.Pod, "a pod with no name")
		}
	}
	return ""
}

// Allocated returns one entry for each of the range's addresses that whereabouts has given to a pod.
func (b *Beside) Allocated() map[netip.Addr]Entry {
	all := map[netip.Addr]Entry{}
	for _, pool := range b.counted {
		for addr, a := range pool.Entries {
			if _, isPlaceholder := MarkOf(a); !isPlaceholder && b.r.SetOf(addr) >= 0 {
				all[addr] = Entry{pool, addr, a}
			}
		}
	}
	return all
}

// MissingPlaceholders returns the entries that a lease of addr still needs.
func (b *Beside) MissingPlaceholders(addr netip.Addr, mark Mark) (missing []Entry) {
	for _, pool := range b.named {
		_, hasEntry := pool.Entries[addr]
		if _, canRecord := Offset(pool.Subnet, addr); canRecord && !hasEntry {
			missing = append(missing, Entry{pool, addr, mark.Placeholder()})
		}
	}
	return missing
}

// IsUnguarded reports whether the range names pools, and whereabouts could still give addr.
func (b *Beside) IsUnguarded(addr netip.Addr) bool {
	lacksIt := func(pool *Pool) bool { _, found := pool.Entries[addr]; return pool.Subnet.Contains(addr) && !found }
	coversIt := func(pool *Pool) bool { return pool.Subnet.Contains(addr) }
	return b.isNamed() && (slices.ContainsFunc(b.named, lacksIt) || !slices.ContainsFunc(b.named, coversIt))
}

// MissingPools returns those to make before whereabouts does, so that they have the placeholders from the start:
// one for each subnet of the range, and one for each of whereabouts' networks that overlaps it.
func (b *Beside) MissingPools() (missing []*foreign.IPPool) {
	if !b.isNamed() || !b.cluster.IsInstalled || b.cluster.Err != nil {
		return nil
	}
	scope := b.r.Object.Spec.Whereabouts
	var subnets []netip.Prefix
	for _, set := range b.r.Sets {
		for _, part := range set.Ranges {
			covers := func(pool *Pool) bool { return pool.Subnet.Contains(part.First) && pool.Subnet.Contains(part.Last) }
			if !slices.ContainsFunc(b.named, covers) {
				subnets = append(subnets, part.Subnet)
			}
		}
	}
	for _, network := range b.cluster.Networks {
		for _, part := range network.Ranges {
			if network.NetworkName == scope.NetworkName && b.overlaps(part.Span) {
				subnets = append(subnets, part.Subnet)
			}
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	for _, subnet := range slices.Compact(subnets) {
		pool := &foreign.IPPool{Spec: foreign.PoolSpec{Range: subnet.String(), Allocations: map[string]foreign.Allocation{}}}
		pool.Namespace, pool.Name = scope.Namespace, whereabouts.PoolName(scope.NetworkName, subnet.String())
		if b.cluster.Pools[pool.Namespace+"/"+pool.Name] == nil {
			missing = append(missing, pool)
		}
	}
	return missing
}

// Obstacle says why the range must make no lease, or returns "". isLasting is whether only an admin can mend that.
func (b *Beside) Obstacle() (why string, isLasting bool) {
	if !b.isNamed() {
		return "", false
	}
	name := b.r.Name()
	if err := b.cluster.Err; err != nil {
		return fmt.Sprintf("the IPAMRange %s makes no lease until it knows what whereabouts has: %s", name, err), false
	}
	if why := BeyondOffsets(b.r.Sets); why != "" {
		return fmt.Sprintf("the IPAMRange %s makes no lease, since %s; remove spec.whereabouts once that IPAM no longer serves it", name, why), true
	}
	for _, pool := range b.named {
		if pool.Fault != "" {
			return fmt.Sprintf("the IPAMRange %s makes no lease, since whereabouts' IPPool %s %s", name, pool.FullName(), pool.Fault), true
		}
	}
	if missing := b.MissingPools(); len(missing) > 0 {
		return fmt.Sprintf("the IPAMRange %s makes no lease until whereabouts' IPPool %s can be made in the namespace %s; "+
			"if whereabouts has gone, remove spec.whereabouts", name, missing[0].Name, missing[0].Namespace), false
	}
	return "", false
}

// BeyondOffsets names a range whose addresses no pool can record, or returns "".
func BeyondOffsets(sets iprange.Sets) string {
	for _, set := range sets {
		for _, part := range set.Ranges {
			if _, canRecord := Offset(part.Subnet, part.First); !canRecord {
				return fmt.Sprintf("whereabouts' pools record only the first /65 of %s, and the range starts at %s", part.Subnet, part.First)
			}
		}
	}
	return ""
}

// Warning says what an admin should do about spec.whereabouts, as a condition's reason and in words. Both are "" if nothing.
func (b *Beside) Warning() (reason, message string) {
	const stillServes = "whereabouts still serves these addresses, through %s, and can give one that is leased; set spec.whereabouts, " +
		"or set spec.link if that is on another link"
	switch {
	case b.isNamed() && !b.cluster.IsInstalled && b.cluster.Err == nil:
		return "NoWhereabouts", "the cluster has no IPPools, so spec.whereabouts can be removed"
	case b.r.Link() != "":
		return "", ""
	}
	for _, pool := range b.counted {
		if !slices.Contains(b.named, pool) && len((&Beside{r: b.r, counted: []*Pool{pool}}).Allocated()) > 0 {
			return "WhereaboutsServes", fmt.Sprintf(stillServes, "its IPPool "+pool.FullName())
		}
	}
	for _, name := range slices.Sorted(maps.Keys(b.cluster.Networks)) {
		if !b.isNamed() && slices.ContainsFunc(b.cluster.Networks[name].Ranges, func(r whereabouts.Range) bool { return b.overlaps(r.Span) }) {
			return "WhereaboutsServes", fmt.Sprintf(stillServes, "the definition "+name)
		}
	}
	return "", ""
}
