package gc

import (
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/ipamlocal/ipam-local/store"
)

// claim is a record's or cache entry's word that an attachment was given an address.
type claim struct {
	addr  netip.Addr
	owner store.Owner
}

// lookBack adds the findings that start from a sandbox and not from a file.
func (r *Report) lookBack() {
	extra := make([][]Finding, len(r.Networks))
	for i := range r.Networks {
		extra[i] = r.reverseFindings(&r.Networks[i])
	}
	for i := range r.Networks {
		if n := &r.Networks[i]; len(extra[i]) > 0 {
			n.Findings = append(n.Findings, extra[i]...)
			// Stable, so that a reservation's own verdict stays first.
			slices.SortStableFunc(n.Findings, func(a, b Finding) int { return a.Addr.Compare(b.Addr) })
		}
	}
}

func (r *Report) reverseFindings(n *NetworkReport) []Finding {
	t := r.testimony
	var found []Finding
	add := func(verdict Verdict, addr netip.Addr, owner store.Owner, reason string) {
		found = append(found, Finding{
			Reservation: store.Reservation{Addr: addr, Owner: owner},
			Pod:         podOf(t.sandboxes[owner.ID], nil, nil), Verdict: verdict, Reason: reason,
		})
	}
	reservedForAnother := func(addr netip.Addr, user store.Owner) {
		add(Conflict, addr, user, "live sandbox "+describe(t.sandboxes[user.ID])+" uses the address, but it is reserved for another owner")
	}

	inConflict, restorable := map[netip.Addr]bool{}, map[netip.Addr]store.Owner{}
	for _, c := range r.claims(n) {
		f, earlier := n.find(c.addr), restorable[c.addr]
		switch {
		case inConflict[c.addr] || earlier.ID == c.owner.ID || (f != nil && f.Owner.ID == c.owner.ID):
		case f != nil:
			inConflict[c.addr] = true
			reservedForAnother(c.addr, c.owner)
		case earlier.ID != "":
			// One of the two still gets the file, or a third pod would be next.
			inConflict[c.addr] = true
			add(Conflict, c.addr, c.owner, "live sandboxes "+describe(t.sandboxes[earlier.ID])+" and "+describe(t.sandboxes[c.owner.ID])+" were both given the address")
		default:
			restorable[c.addr] = c.owner
			add(Missing, c.addr, c.owner, "its sandbox is live and has the address, but the file is gone")
		}
	}

	for i := range n.Findings {
		f := &n.Findings[i]
		if inConflict[f.Addr] || (f.Verdict != Live && f.Verdict != Held) {
			continue
		}
		// Networks may overlap. Each reservation of the address accounts for one user.
		owners := r.ownersOf(f.Addr)
		stranger := slices.IndexFunc(t.reporters[f.Addr], func(s *Sandbox) bool { return !slices.Contains(owners, s.ID) })
		sandboxes := slices.DeleteFunc(slices.Clone(t.holders[f.Addr]), func(ns *Namespace) bool { return ns.Host })
		if stranger >= 0 {
			reservedForAnother(f.Addr, store.Owner{ID: t.reporters[f.Addr][stranger].ID})
		} else if len(sandboxes) > len(owners) {
			add(Conflict, f.Addr, f.Owner, "the address is on interfaces in both "+sandboxes[0].Where+" and "+sandboxes[1].Where)
		}
	}
	return found
}

// ownersOf returns who has addr reserved, in any network.
func (r *Report) ownersOf(addr netip.Addr) []store.ContainerID {
	var owners []store.ContainerID
	for i := range r.Networks {
		if f := r.Networks[i].find(addr); f != nil {
			owners = append(owners, f.Owner.ID)
		}
	}
	return owners
}

// claims returns what live sandboxes were given in n and the kernel still shows.
func (r *Report) claims(n *NetworkReport) []claim {
	t := r.testimony
	var claims []claim
	live := func(owner store.Owner) bool {
		s := t.sandboxes[owner.ID]
		return s.live() && !s.HostNetwork && owner.IfName != ""
	}
	consider := func(owner store.Owner, addrs []netip.Addr, own netnsEvidence) {
		// A stale note must not claim an address that some other sandbox has now.
		mayBeOwn := func(ns *Namespace) bool {
			return !ns.Host && own.presence != Gone && (own.found == nil || own.found == ns)
		}
		for _, a := range addrs {
			if slices.ContainsFunc(t.holders[a], mayBeOwn) {
				claims = append(claims, claim{a, owner})
			}
		}
	}
	for _, record := range n.records {
		if live(record.Owner) {
			consider(record.Owner, record.Addresses(), t.netns(record, nil))
		}
	}
	for _, entries := range t.cache {
		for _, e := range entries {
			if e.Network == n.Store.Network() && live(e.Owner) && r.isHomeOf(n, e) {
				consider(e.Owner, e.Addrs, t.netns(nil, e))
			}
		}
	}
	slices.SortStableFunc(claims, func(a, b claim) int { return a.addr.Compare(b.addr) })
	return claims
}

// isHomeOf reports whether n's data directory is where entry's files belong.
func (r *Report) isHomeOf(n *NetworkReport, entry *CacheEntry) bool {
	named := func(o NetworkReport) bool {
		return o.Store.Network() == entry.Network && filepath.Clean(o.Store.DataDir()) == filepath.Clean(entry.DataDir)
	}
	if entry.DataDir != "" && slices.ContainsFunc(r.Networks, named) {
		return named(*n)
	}
	// A plugin may delegate to an IPAM that the cache does not show.
	return n.Exists
}
