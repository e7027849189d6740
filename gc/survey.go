package gc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// scope is what a survey is for. The collector, ADD and the GC verb all gather and
// judge through survey, and differ only in this.
type scope struct {
	by     authority
	extent extent
	// only picks the reservations to judge. It is nil for all.
	only func(store.Reservation) bool
	// read replaces the reading of a target's files, if it is set.
	read func() (store.Snapshot, error)
	// newSandbox is the netns of the ADD that asks, if one does.
	newSandbox string
	// neighbourRecords are of other networks on that ADD's link.
	neighbourRecords []*store.Record
	// earlier is set for the survey that follows a wait for CNI calls in flight.
	earlier *Report
	waited  time.Duration
}

// extent is what a survey judges.
type extent uint8

const (
	wholeNetwork     extent = iota // also the addresses with no file, and conflicts
	reservationsOnly               // just the chosen reservations
)

// Survey judges every address and changes nothing.
func (c *Collector) Survey(ctx context.Context) *Report { return c.survey(ctx, scope{by: byCollector}) }

// survey reads the files before it asks the runtime and the kernel. So the ADD behind each
// file has at least begun by the time that they are asked about its sandbox.
func (c *Collector) survey(ctx context.Context, s scope) *Report {
	if c.Kernel == nil {
		return &Report{QueryErr: errors.New("gc.Collector has no Kernel; set it to kernel.New()")}
	}
	report := c.readNetworks(ctx, s)
	o := c.newObservations(report, s)
	report.seen = o
	if c.Runtime != nil {
		o.askRuntime(ctx, c.Runtime)
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(c.LookTimeout, defaultLookTimeout))
	defer cancel()
	o.look(ctx, c.Kernel, kernel.HostLinks)
	if !s.by.inPlugin() && o.lookErr == nil {
		o.checkPlace(c.Kernel, c.Runtime)
	}
	o.answerQuestions(c.Kernel)
	for {
		paths := len(o.query.Paths)
		p := &pass{scope: s, observations: o, grace: c.Grace, cacheEntries: c.Cache}
		p.judgeAll()
		switch {
		case o.answerQuestions(c.Kernel):
		case o.lookErr == nil && (p.needs > 0 || len(o.query.Paths) > paths):
			// The next look has the least depth that any ruling needs, so that a walk of /proc
			// that fails does not hold back the addresses that needed less.
			o.look(ctx, c.Kernel, max(p.needs, o.depth))
		case o.lookErr != nil && p.metHiddenLink && o.query.Depth < kernel.Tasks:
			// Only the inside of a netns can prove its address in use, and ADD must not miss that proof.
			o.look(ctx, c.Kernel, kernel.Tasks)
		case p.rereadCache(c.ReadCache):
		default:
			p.finish()
			c.explainOrphans(report)
			return report
		}
	}
}

func (c *Collector) readNetworks(ctx context.Context, s scope) *Report {
	report := &Report{Networks: make([]NetworkReport, len(c.Targets))}
	for i, target := range c.Targets {
		read := func() (store.Snapshot, error) { return target.Store.Snapshot(ctx) }
		if s.read != nil {
			read = s.read
		}
		snap, err := read()
		report.Networks[i] = newNetworkReport(target, snap, err)
		denied := func(r store.Reservation) bool { return errors.Is(r.Junk, fs.ErrPermission) }
		if at := slices.IndexFunc(snap.Reservations, denied); at >= 0 {
			err = errors.Join(err, snap.Reservations[at].Junk)
		}
		if err != nil {
			report.errs.Add(fmt.Errorf("network %s: %w", target.Store.Network(), err))
		}
	}
	return report
}

func newNetworkReport(target Target, snap store.Snapshot, err error) NetworkReport {
	n := NetworkReport{
		Target: target, Exists: snap.Exists, Findings: make([]Finding, len(snap.Reservations)),
		name: target.Store.Network(), records: snap.Records, changed: snap.Changed, readErr: err,
		unbound: map[netip.Addr][]*store.Record{}, onNetworkFS: snap.OnNetworkFS, writers: snap.Writers,
	}
	if n.Links == nil {
		n.Links = netconf.SavedLinks(target.Store.Settings())
	}
	for i, r := range snap.Reservations {
		n.Findings[i].Reservation = r
	}
	for _, record := range n.records {
		for _, addr := range record.Addresses() {
			if f := n.find(addr); f == nil || f.Record != record {
				n.unbound[addr] = append(n.unbound[addr], record)
			}
		}
	}
	return n
}

// pass is one round of judging, on what has been observed so far. It has no way to the kernel.
type pass struct {
	scope
	*observations
	grace        time.Duration
	cacheEntries []CacheEntry
	// needs is the least depth that a ruling needs and no look has reached, or 0.
	needs kernel.Depth
	// metHiddenLink is whether an address is on an interface whose link shows only from inside its netns.
	metHiddenLink bool
	// gap is the first evidence that a ruling found missing.
	gap error
	// fromSandboxes has each network's Missing and Conflict findings.
	fromSandboxes [][]Finding
}

func (p *pass) rule(f *facts) ruling {
	r := judge(f, p.by)
	if r.needs > p.depth && (p.needs == 0 || r.needs < p.needs) {
		p.needs = r.needs
	}
	p.gap = cmp.Or(p.gap, r.gap)
	p.metHiddenLink = p.metHiddenLink || f.hiddenLink
	return r
}

func (p *pass) judgeAll() {
	p.unlistable = p.findUnlistable()
	ofKubernetes := map[store.Network]bool{}
	for _, entry := range p.cacheEntries {
		ofKubernetes[entry.Network] = ofKubernetes[entry.Network] || entry.Pod.Namespace != ""
	}
	isListed := func(f Finding) bool { return p.sandboxes[f.Owner.ID] != nil }
	for i := range p.report.Networks {
		n, whose := &p.report.Networks[i], networkUnclaimed
		if n.Named {
			whose = networkNamedByAdmin
		} else if n.Configured || ofKubernetes[n.name] || slices.ContainsFunc(n.Findings, isListed) {
			whose = networkOfRuntime
		}
		p.judgeReservations(i, whose)
		if p.extent == wholeNetwork {
			p.judgeUnreserved(n)
			p.judgeRecords(n)
		}
	}
	if p.extent == wholeNetwork {
		p.judgeSandboxes()
	}
	for n, f := range p.report.Findings() {
		p.noteMeans(n, f)
	}
}

func (p *pass) judgeReservations(network int, whose ownership) {
	n := &p.report.Networks[network]
	reasons := map[string]string{} // thousands of reservations can share one text
	for i, found := range n.Findings {
		if p.only != nil && !p.only(found.Reservation) {
			continue
		}
		f := p.factsAbout(n, subjectReservation, found.Reservation)
		f.ownership = whose
		f.grace = p.grace
		f.settle = p.timeToSettle(network, found.Reservation)
		r := p.rule(&f)
		if _, known := reasons[r.reason]; !known && len(reasons) < 64 {
			reasons[r.reason] = r.reason
		}
		n.Findings[i] = Finding{
			Reservation: f.Reservation, Pod: f.pod, Age: f.age,
			Verdict: r.verdict, Reason: cmp.Or(reasons[r.reason], r.reason),
			Advice: Advice{Kind: r.advice}, ground: r.ground, era: f.era, maker: f.maker, ownNetNS: f.ownNetNS(),
		}
	}
}

// noteMeans works out what the collector may do about a finding, so that acting needs no further evidence.
func (p *pass) noteMeans(n *NetworkReport, f *Finding) {
	f.mapped = f.era == thisBoot && p.mayHaveHostPorts(f.Owner.ID)
	f.adoptable = p.by == byCollector && p.mayAdopt(f)
	f.delReaches = (isOrphan(f) || isIdle(f)) && p.cacheReaches(findingInNetwork{f, n})
	if f.mapped {
		p.noteIfRunning(f.Owner.ID)
	}
}

// judgeRecords finds those that have lost a file, and whose sandbox has ended.
func (p *pass) judgeRecords(n *NetworkReport) {
	n.deadWithLostFile, n.deadWithNoFiles = nil, nil
	for _, record := range n.records {
		isUnbound := func(a netip.Addr) bool { return slices.Contains(n.unbound[a], record) }
		addrs := record.Addresses()
		bound := slices.DeleteFunc(slices.Clone(addrs), isUnbound)
		if len(bound) > 0 && len(bound) == len(addrs) {
			continue
		}
		f := facts{sight: p.sight, subject: subjectUnreserved, named: []netnsFacts{p.namedBy(n, record)}}
		f.listing = p.listingOf(record.Owner.ID)
		if judge(&f, byADD).verdict != "" {
			continue
		}
		n.deadWithLostFile = append(n.deadWithLostFile, record)
		if len(bound) == 0 {
			n.deadWithNoFiles = append(n.deadWithNoFiles, record)
			p.noteIfRunning(record.Owner.ID)
		}
	}
}

func (p *pass) judgeUnreserved(n *NetworkReport) {
	n.Unreserved = nil
	for _, addr := range p.unreservedAddresses(n) {
		f := p.factsAbout(n, subjectUnreserved, store.Reservation{Addr: addr})
		if r := p.rule(&f); r.verdict == Held {
			n.Unreserved = append(n.Unreserved, Unreserved{addr, r.reason})
		}
	}
}

// finish makes the last pass's rulings the report's.
func (p *pass) finish() {
	report := p.report
	report.QueryErr, report.Trouble = p.runtimeErr, p.view.Trouble()
	if p.depth == 0 {
		report.QueryErr = errors.Join(report.QueryErr, p.lookErr)
	}
	if report.QueryErr == nil {
		report.VisibilityErr = cmp.Or(p.placeErr, p.gap)
	}
	for i, findings := range p.fromSandboxes {
		if n := &report.Networks[i]; len(findings) > 0 {
			n.Findings = append(n.Findings, findings...)
			p.reservations = nil
			// Stable, so that a reservation's own verdict stays first.
			sort.SliceStable(n.Findings, func(a, b int) bool { return n.Findings[a].Addr.Less(n.Findings[b].Addr) })
		}
	}
}
