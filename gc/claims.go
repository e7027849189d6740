package gc

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"slices"
	"sort"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// recentRelease is how long after our own DEL its cache entry may linger, and its
// interface too. Only a record restores a file in that time.
const recentRelease = time.Minute

// claimSource is what says that a sandbox was given an address.
type claimSource uint8

const (
	ownRecord claimSource = iota
	cacheEntry
	runtimesReport
	doubtfulEntry // a cache entry whose PID or path may lead to a later sandbox's netns by now
)

// byTrust has the most trusted source first.
var byTrust = [...]claimSource{ownRecord, cacheEntry, runtimesReport, doubtfulEntry}

func (s claimSource) rank() int { return slices.Index(byTrust[:], s) }

// claim is an address that a sandbox was given, and that is not reserved for it.
type claim struct {
	addr   netip.Addr
	owner  store.Owner
	pod    store.Pod
	source claimSource
	netns  netnsFacts
}

// judgeSandboxes looks from the sandboxes to the files, for Missing and Conflict findings.
func (p *pass) judgeSandboxes() {
	p.fromSandboxes = make([][]Finding, len(p.report.Networks))
	for i, claims := range p.claimsByNetwork() {
		p.judgeClaims(i, claims)
	}
	for i, claims := range p.reportedClaims() {
		p.judgeClaims(i, claims)
	}
	inConflict := map[netip.Addr]bool{}
	for _, f := range slices.Concat(p.fromSandboxes...) {
		inConflict[f.Addr] = true
	}
	for i := range p.report.Networks {
		n := &p.report.Networks[i]
		for j, file := range n.Findings {
			// The usual address is on one interface and reported by one sandbox, its owner.
			holders, reporters := p.holders[file.Addr], p.reporters[file.Addr]
			usual := len(holders) <= 1 &&
				(len(reporters) == 0 || (len(reporters) == 1 && reporters[0].ID == file.Owner.ID))
			if inConflict[file.Addr] || (usual && (len(holders) == 0 || !holders[0].ns.Host)) {
				continue
			}
			f := p.factsAbout(n, subjectConflict, file.Reservation)
			f.rival = &n.Findings[j]
			for _, other := range p.reservationsOf(file.Addr) {
				if other.network != n {
					f.elsewhere = append(f.elsewhere, other.Finding)
				}
			}
			if r := p.rule(&f); r.verdict != "" {
				user := cmp.Or(f.stranger(), &Sandbox{ID: file.Owner.ID, Pod: f.pod})
				inConflict[file.Addr] = true
				p.addFinding(i, claim{addr: file.Addr, owner: store.Owner{ID: user.ID}, pod: user.Pod}, r)
			}
		}
	}
}

// stranger returns a sandbox that reports the address and has it reserved in no network, or nil.
func (f *facts) stranger() *Sandbox {
	for _, s := range f.reporters {
		owns := func(file *Finding) bool { return file.Owner.ID == s.ID }
		if s.ID != f.Owner.ID && !slices.ContainsFunc(f.elsewhere, owns) {
			return s
		}
	}
	return nil
}

func (p *pass) addFinding(network int, c claim, r ruling) {
	p.fromSandboxes[network] = append(p.fromSandboxes[network], Finding{
		Reservation: store.Reservation{Addr: c.addr, Owner: c.owner}, Pod: c.pod,
		Verdict: r.verdict, Reason: r.reason, ground: r.ground, ownNetNS: c.netns.found,
	})
}

func (p *pass) judgeClaims(network int, claims []claim) {
	sort.SliceStable(claims, func(i, j int) bool {
		a, b := &claims[i], &claims[j]
		return cmp.Or(a.addr.Compare(b.addr), a.source.rank()-b.source.rank(), cmp.Compare(a.owner.ID, b.owner.ID)) < 0
	})
	n := &p.report.Networks[network]
	for _, c := range claims {
		f := p.factsAbout(n, subjectClaim, store.Reservation{Addr: c.addr, Owner: c.owner})
		c.pod = cmp.Or(f.pod, c.pod)
		f.pod = c.pod
		f.source = c.source
		f.netns = c.netns
		f.rival = n.find(c.addr)
		f.holders, _ = p.usersOnLink(n, c.addr, c.owner.ID, c.netns.found)
		if found := p.fromSandboxes[network]; len(found) > 0 && found[len(found)-1].Addr == c.addr {
			f.rival = &found[len(found)-1]
			if f.rival.Verdict == Conflict || f.rival.Owner.ID == c.owner.ID {
				continue
			}
		}
		r := p.rule(&f)
		// ptp and macvlan free the address before they remove the interface.
		deleted := r.verdict == Missing && c.source != ownRecord &&
			p.justReleased.get(fileOf{n.Store, c.addr, c.owner.ID})
		if r.verdict != "" && !deleted {
			p.addFinding(network, c, r)
		}
	}
}

// claimsByNetwork returns those of the records and the cache. The cost is the sum of
// the numbers of networks and cache entries.
func (p *pass) claimsByNetwork() [][]claim {
	claims := make([][]claim, len(p.report.Networks))
	named := map[store.Network][]int{}
	isUnreserved := func(network int, owner store.Owner, addr netip.Addr) bool {
		f := p.report.Networks[network].find(addr)
		return owner.IfName != "" && (f == nil || f.Owner.ID != owner.ID)
	}
	for i := range p.report.Networks {
		n := &p.report.Networks[i]
		named[n.name] = append(named[n.name], i)
		for addr, records := range n.unbound {
			for _, record := range records {
				if isUnreserved(i, record.Owner, addr) {
					claims[i] = append(claims[i],
						claim{addr, record.Owner, record.Pod, ownRecord, p.recordedNetNS(n, record)})
				}
			}
		}
	}
	for _, entry := range p.cacheEntries {
		source := cacheEntry
		// After a reboot, Nomad makes a sandbox again with the same ID and path, and that has yet to get its address.
		isOfEarlierBoot := !entry.Written.IsZero() && entry.Written.Before(p.bootTime())
		if isOfEarlierBoot || (isProcessPath(entry.NetNS) && !p.sandboxes[entry.Owner.ID].live()) {
			source = doubtfulEntry
		}
		for _, i := range p.report.networksFor(entry, named[entry.Network]) {
			for _, addr := range entry.Addrs {
				// A plugin may keep its files where its config does not say, as Antrea does.
				hasFile := func(network int) bool { return !isUnreserved(network, entry.Owner, addr) }
				if !slices.ContainsFunc(named[entry.Network], hasFile) {
					claims[i] = append(claims[i],
						claim{addr, entry.Owner, entry.Pod, source, p.cachedNetNS(entry.Owner.ID, false)})
				}
			}
		}
	}
	return claims
}

// networksFor returns those of the candidates, which have entry's network name, in whose
// data directory its files belong.
func (r *Report) networksFor(entry CacheEntry, candidates []int) (existing []int) {
	if entry.KeepsNoFiles {
		return nil
	}
	for _, i := range candidates {
		n := &r.Networks[i]
		if entry.DataDir != "" && filepath.Clean(n.Store.DataDir()) == filepath.Clean(entry.DataDir) {
			return []int{i}
		}
		if n.Exists && entry.DataDir == "" {
			existing = append(existing, i)
		}
	}
	// The plugin may delegate to an IPAM that the cache does not show. That is a
	// guess, so it leads only to a directory that is there already.
	return existing
}

// reportedClaims covers a READY pod whose address lies in a known range, and that
// has no file, record or cache entry for it. CRI reports only the interface eth0.
func (p *pass) reportedClaims() [][]claim {
	claims := make([][]claim, len(p.report.Networks))
	explained := map[netip.Addr]bool{}
	for _, f := range p.report.Findings() {
		if len(p.reporters[f.Addr]) > 0 {
			explained[f.Addr] = true
		}
	}
	for _, f := range slices.Concat(p.fromSandboxes...) {
		explained[f.Addr] = true
	}
	for addr, sandboxes := range p.reporters {
		s := sandboxes[0]
		// If the cache names the network that gave the address, no other may claim it.
		givenBy := slices.DeleteFunc(slices.Clone(p.cache[s.ID]),
			func(e *CacheEntry) bool { return !slices.Contains(e.Addrs, addr) })
		for i := 0; i < len(claims) && !explained[addr]; i++ {
			n := &p.report.Networks[i]
			gave := len(givenBy) == 0 ||
				slices.ContainsFunc(givenBy, func(e *CacheEntry) bool { return e.Network == n.name && !e.KeepsNoFiles })
			if !gave || (!n.Exists && !n.Configured) || n.HandsOut == nil || !n.HandsOut.Contains(addr) {
				continue
			}
			// A pod that started after the files were read has its file by now.
			if _, onLink := p.usersOnLink(n, addr, "", nil); len(onLink) > 0 && !p.madeSince.get(fileOf{network: n.Store, addr: addr}) {
				c := claim{addr: addr, owner: store.Owner{ID: s.ID, IfName: "eth0"}, pod: s.Pod, source: runtimesReport}
				claims[i], explained[addr] = append(claims[i], c), true
			}
		}
	}
	return claims
}
