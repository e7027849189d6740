package gc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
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
		return &Report{Doubt: errors.New("gc.Collector has no Kernel; set it to kernel.New()")}
	}
	report := c.readNetworks(ctx, s)
	o := c.newObservations(report)
	if report.seen, o.newNetNS = o, s.newSandbox; s.newSandbox != "" {
		o.needPath(s.newSandbox)
	}
	if c.Runtime != nil {
		o.askRuntime(ctx, c.Runtime)
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(c.LookTimeout, defaultLookTimeout))
	defer cancel()
	if o.look(ctx, kernel.HostLinks); !s.by.inPlugin() && o.lookErr == nil {
		o.checkPlace(c.Runtime)
	}
	// The next look has the least depth that any ruling needs, so that a walk of /proc
	// that fails does not hold back the addresses that needed less.
	for {
		paths, p := len(o.query.Paths), &pass{Collector: c, scope: s, observations: o}
		p.judgeAll()
		if o.lookErr != nil || (p.needs == 0 && len(o.query.Paths) == paths) {
			p.finish()
			return report
		}
		o.look(ctx, max(p.needs, o.depth))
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
			report.errs.add(fmt.Errorf("network %s: %w", target.Store.Network(), err))
		}
	}
	return report
}

func newNetworkReport(target Target, snap store.Snapshot, err error) NetworkReport {
	n := NetworkReport{
		Target: target, Exists: snap.Exists, Findings: make([]Finding, len(snap.Reservations)),
		name: target.Store.Network(), records: snap.Records, changed: snap.Changed, readErr: err,
		unbound: map[netip.Addr][]*store.Record{},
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

// pass is one round of judging, on what has been observed so far.
type pass struct {
	*Collector
	scope
	*observations
	// needs is the least depth that a ruling needs and no look has reached, or 0.
	needs kernel.Depth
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
	return r
}

func (p *pass) judgeAll() {
	p.unlistable = p.findUnlistable()
	ofKubernetes := map[store.Network]bool{}
	for _, entry := range p.Cache {
		ofKubernetes[entry.Network] = ofKubernetes[entry.Network] || entry.Pod.Namespace != ""
	}
	isListed := func(f Finding) bool { return p.sandboxes[f.Owner.ID] != nil }
	for i := range p.report.Networks {
		n, whose := &p.report.Networks[i], anyones
		if n.Named {
			whose = namedByAdmin
		} else if n.Configured || ofKubernetes[n.name] || slices.ContainsFunc(n.Findings, isListed) {
			whose = theRuntimes
		}
		p.judgeReservations(i, whose)
		if p.extent == wholeNetwork {
			p.judgeUnreserved(n)
		}
	}
	if p.extent == wholeNetwork {
		p.judgeSandboxes()
	}
}

func (p *pass) judgeReservations(network int, whose ownership) {
	n := &p.report.Networks[network]
	reasons := map[string]string{} // thousands of reservations can share one text
	for i, found := range n.Findings {
		if p.only != nil && !p.only(found.Reservation) {
			continue
		}
		f := p.factsAbout(n, aReservation, found.Reservation)
		f.ownership, f.grace, f.settle = whose, p.Grace, p.timeToSettle(network, found.Reservation)
		r := p.rule(&f)
		if _, known := reasons[r.reason]; !known && len(reasons) < 64 {
			reasons[r.reason] = r.reason
		}
		n.Findings[i] = Finding{
			Reservation: f.Reservation, Pod: f.pod, Age: f.age,
			Verdict: r.verdict, Reason: cmp.Or(reasons[r.reason], r.reason),
			Advice: Advice{Kind: r.advice}, ground: r.ground, era: f.era, ownNetNS: f.ownNetNS(),
		}
	}
}

func (p *pass) judgeUnreserved(n *NetworkReport) {
	n.Unreserved = nil
	for _, addr := range p.unreservedAddresses(n) {
		f := p.factsAbout(n, anUnreservedAddress, store.Reservation{Addr: addr})
		if r := p.rule(&f); r.verdict != "" {
			n.Unreserved = append(n.Unreserved, Unreserved{addr, r.reason})
		}
	}
}

// finish makes the last pass's rulings the report's.
func (p *pass) finish() {
	report := p.report
	if report.Doubt = p.runtimeErr; p.depth == 0 {
		report.Doubt = errors.Join(report.Doubt, p.lookErr)
	}
	if report.Doubt == nil {
		report.Unseen = cmp.Or(p.placeErr, p.gap)
	}
	for i, findings := range p.fromSandboxes {
		if n := &report.Networks[i]; len(findings) > 0 {
			n.Findings, p.reservations = append(n.Findings, findings...), nil
			// Stable, so that a reservation's own verdict stays first.
			slices.SortStableFunc(n.Findings, func(a, b Finding) int { return a.Compare(b.Addr) })
		}
	}
	p.explainOrphans(report)
}
