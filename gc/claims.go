package gc

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// recentRelease is how long after our own DEL its cache entry may linger, and its
// link too. A cache entry restores nothing in that time.
const recentRelease = time.Minute

// claim is an address that a live sandbox was given, and that it still has.
type claim struct {
	addr  netip.Addr
	owner store.Owner
	pod   store.Pod
	// ownNetNS is nil if only the runtime says which sandbox has the address.
	ownNetNS *Namespace
	// recorded is whether it comes from a record, which our own DEL removes.
	recorded bool
	// weak is whether the claim rests on a PID that may have been reused.
	weak bool
}

// claimsByNetwork returns the claims that their owners' files do not already account
// for. The cost is the sum of the numbers of networks and cache entries.
func (r *Report) claimsByNetwork() [][]claim {
	o, claims := r.observations, make([][]claim, len(r.Networks))
	named := map[store.Network][]int{}
	for i := range r.Networks {
		n := &r.Networks[i]
		named[n.name] = append(named[n.name], i)
		for _, record := range n.records {
			c := claim{owner: record.Owner, pod: record.Pod, recorded: true}
			claims[i] = o.appendClaims(claims[i], n, c, record.Addresses(), func() netnsEvidence { return o.recordedNetNS(record) })
		}
	}
	for _, entries := range o.cache {
		for _, entry := range entries {
			c := claim{owner: entry.Owner, pod: entry.Pod, weak: isProcessPath(entry.NetNS)}
			for _, i := range r.networksFor(entry, named[entry.Network]) {
				claims[i] = o.appendClaims(claims[i], &r.Networks[i], c, entry.Addrs, func() netnsEvidence { return o.cachedNetNS(entry.Owner.ID, false) })
			}
		}
	}
	r.addReportedClaims(claims)
	for i := range claims {
		// The runtime's word goes before that of a PID that may have been reused.
		slices.SortStableFunc(claims[i], func(a, b claim) int {
			return cmp.Or(a.addr.Compare(b.addr), cmp.Compare(rank(a), rank(b)), cmp.Compare(a.owner.ID, b.owner.ID))
		})
	}
	return claims
}

func rank(c claim) int {
	if c.weak {
		return 1
	}
	return 0
}

// appendClaims adds those of addrs that c's sandbox still has and has no file for.
func (o *observations) appendClaims(claims []claim, n *NetworkReport, c claim, addrs []netip.Addr, netns func() netnsEvidence) []claim {
	sandbox := o.sandboxes[c.owner.ID]
	listedLive := sandbox.live() && !sandbox.HostNetwork
	c.weak = c.weak && !listedLive
	for _, c.addr = range addrs {
		if f := n.find(c.addr); c.owner.IfName == "" || (f != nil && f.Owner.ID == c.owner.ID) {
			continue
		}
		own := netns()
		if own.undecided {
			o.askForDepth(min(o.depth+1, Tasks))
		} else if own.presence == Unknown && listedLive && len(o.holders[c.addr]) == 0 {
			o.askForDepth(Pins)
		}
		// A stale record or entry must not claim an address that another sandbox has now.
		mayBeOwn := func(ns *Namespace) bool {
			return !ns.Host && (own.found == ns || (own.found == nil && own.presence == Unknown && listedLive))
		}
		if slices.ContainsFunc(o.holders[c.addr], mayBeOwn) {
			c.ownNetNS = own.found
			claims = append(claims, c)
		}
	}
	return claims
}

// networksFor returns those of the candidates, which have entry's network name, in whose
// data directory its files belong.
func (r *Report) networksFor(entry *CacheEntry, candidates []int) []int {
	var existing []int
	for _, i := range candidates {
		n := &r.Networks[i]
		if entry.DataDir != "" && filepath.Clean(n.Store.DataDir()) == filepath.Clean(entry.DataDir) {
			return []int{i}
		}
		if n.Exists {
			existing = append(existing, i)
		}
	}
	// The plugin may delegate to an IPAM that the cache does not show. That is a
	// guess, so it leads only to a directory that is there already.
	return existing
}

// addReportedClaims covers a READY pod whose address lies in a known range, and that
// has no file, record or cache entry for it. CRI reports only the interface eth0.
func (r *Report) addReportedClaims(claims [][]claim) {
	o, explained := r.observations, map[netip.Addr]bool{}
	r.each(func(_ *NetworkReport, f *Finding) {
		if len(o.reporters[f.Addr]) > 0 {
			explained[f.Addr] = true
		}
	})
	for _, c := range slices.Concat(claims...) {
		explained[c.addr] = true
	}
	for addr, sandboxes := range o.reporters {
		if explained[addr] {
			continue
		}
		s := sandboxes[0]
		// If the cache names the network that gave the address, no other may claim it.
		givenBy := slices.DeleteFunc(slices.Clone(o.cache[s.ID]), func(e *CacheEntry) bool { return !slices.Contains(e.Addrs, addr) })
		i := slices.IndexFunc(r.Networks, func(n NetworkReport) bool {
			gave := len(givenBy) == 0 || slices.ContainsFunc(givenBy, func(e *CacheEntry) bool { return e.Network == n.name })
			return gave && (n.Exists || n.Configured) && n.Pool != nil && n.Pool.Contains(addr)
		})
		// A pod that started after the files were read has its file by now.
		if i >= 0 && !r.Networks[i].Store.Has(addr) {
			claims[i] = append(claims[i], claim{addr: addr, owner: store.Owner{ID: s.ID, IfName: "eth0"}, pod: s.Pod})
		}
	}
}
