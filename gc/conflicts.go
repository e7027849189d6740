package gc

import (
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/store"
)

// findingsFromSandboxes returns, for each network, the Missing and Conflict findings.
func (r *Report) findingsFromSandboxes() [][]Finding {
	o, claims := r.observations, r.claimsByNetwork()
	// Isolated networks may share a subnet, so each file accounts for one user.
	files := map[netip.Addr][]*Finding{}
	r.each(func(_ *NetworkReport, f *Finding) {
		if len(o.holders[f.Addr])+len(o.reporters[f.Addr]) > 0 {
			files[f.Addr] = append(files[f.Addr], f)
		}
	})
	found := make([][]Finding, len(r.Networks))
	for i := range r.Networks {
		n := &r.Networks[i]
		found[i] = o.judgeClaims(n, claims[i])
		for j := range n.Findings {
			f := &n.Findings[j]
			if len(files[f.Addr]) == 0 || files[f.Addr][0] != f || slices.ContainsFunc(found[i], func(c Finding) bool { return c.Addr == f.Addr }) {
				continue
			}
			if conflict, ok := o.conflictOn(files[f.Addr]); ok {
				found[i] = append(found[i], conflict)
			}
		}
	}
	return found
}

// judgeClaims makes a claim Missing if the address has no file, and a Conflict if
// another sandbox has the file or a claim of its own.
func (o *observations) judgeClaims(n *NetworkReport, claims []claim) (found []Finding) {
	inConflict, restorable := map[netip.Addr]bool{}, map[netip.Addr]claim{}
	for _, c := range claims {
		finding := Finding{Reservation: store.Reservation{Addr: c.addr, Owner: c.owner}, Pod: c.pod, Verdict: Conflict}
		if s := o.sandboxes[c.owner.ID]; s != nil && s.Pod.Name != "" {
			finding.Pod = s.Pod
		}
		file := n.find(c.addr)
		earlier, claimedTwice := restorable[c.addr]
		switch {
		case inConflict[c.addr] || (claimedTwice && earlier.owner.ID == c.owner.ID):
			continue
		case c.weak && (file != nil || claimedTwice):
			continue
		case file != nil:
			finding.Reason = "live sandbox " + describeOwner(c.owner, finding.Pod) + " uses the address, but it is reserved for another owner, " + describeOwner(file.Owner, file.Pod)
		case claimedTwice:
			// The first still gets the file, or a third pod would be next.
			finding.Reason = "live sandboxes " + describeOwner(earlier.owner, earlier.pod) + " and " + describeOwner(c.owner, finding.Pod) + " were both given the address"
		case !c.recorded && n.Store.ReleasedWithin(recentRelease, c.addr, c.owner.ID):
			continue // its DEL is in progress: ptp and macvlan free the address before the link
		default:
			restorable[c.addr], finding.ownNetNS = c, c.ownNetNS
			finding.Verdict, finding.Reason, finding.fromRecord = Missing, "its sandbox is live and has the address, but the file is gone", c.recorded
		}
		inConflict[c.addr] = finding.Verdict == Conflict
		found = append(found, finding)
	}
	return found
}

// conflictOn checks an address that has these files, one for each network.
func (o *observations) conflictOn(files []*Finding) (Finding, bool) {
	f := files[0]
	conflict := func(user *Sandbox, reason string) (Finding, bool) {
		return Finding{Reservation: store.Reservation{Addr: f.Addr, Owner: store.Owner{ID: user.ID}}, Pod: user.Pod, Verdict: Conflict, Reason: reason}, true
	}
	reporters := o.reporters[f.Addr]
	stranger := slices.IndexFunc(reporters, func(s *Sandbox) bool {
		return !slices.ContainsFunc(files, func(file *Finding) bool { return file.Owner.ID == s.ID })
	})
	// A netns that is nested in a pod has no link to the host, and no file of its own.
	users := slices.DeleteFunc(slices.Clone(o.holders[f.Addr]), func(ns *Namespace) bool {
		return ns.Host || (len(ns.HostLinks) == 0 && !slices.ContainsFunc(files, func(file *Finding) bool { return file.ownNetNS == ns }))
	})
	switch {
	case len(reporters) > 1: // Kubernetes has one address space, whatever the networks
		return conflict(reporters[1], "READY sandboxes "+describe(reporters[0])+" and "+describe(reporters[1])+" both report the address")
	case stranger >= 0:
		user := reporters[stranger]
		return conflict(user, "live sandbox "+describe(user)+" uses the address, but it is reserved for another owner, "+describeOwner(f.Owner, f.Pod))
	case len(users) > len(files):
		return conflict(&Sandbox{ID: f.Owner.ID, Pod: f.Pod}, "the address is on interfaces in both "+users[0].Where+" and "+users[1].Where)
	}
	return Finding{}, false
}

func describeOwner(owner store.Owner, pod store.Pod) string {
	return describe(&Sandbox{ID: owner.ID, Pod: pod})
}

// insert merges extra findings into each network's.
func (r *Report) insert(extra [][]Finding) {
	for i, findings := range extra {
		if n := &r.Networks[i]; len(findings) > 0 {
			n.Findings = append(n.Findings, findings...)
			// Stable, so that a reservation's own verdict stays first.
			slices.SortStableFunc(n.Findings, func(a, b Finding) int { return a.Addr.Compare(b.Addr) })
		}
	}
}
