package gc

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// Selection is what an admin asks to have released.
type Selection struct {
	// Each of Addrs must be reserved in exactly one network.
	Addrs []netip.Addr
	// Subnets and Verdicts select whatever they match. If there are both, a
	// reservation must match one of each.
	Subnets  []netip.Prefix
	Verdicts []Verdict
	// Machine selects all that the machine with this host name has made, if that is not this one.
	Machine string
	// Force frees an address even if it is in use, or may be.
	Force bool
	// Teardown first removes the address from a sandbox that has no process.
	Teardown bool
}

// Matches reports whether f is a selected reservation.
func (s Selection) Matches(f *Finding) bool {
	covers := func(p netip.Prefix) bool { return p.Contains(f.Addr) }
	inSubnet := len(s.Subnets) == 0 || slices.ContainsFunc(s.Subnets, covers)
	hasVerdict := len(s.Verdicts) == 0 || slices.Contains(s.Verdicts, f.Verdict)
	// Another machine's pods may be running, so only its name or their addresses select them.
	wanted := s.Machine == "" && len(s.Subnets)+len(s.Verdicts) > 0
	if f.maker == anotherMachine {
		wanted = s.Machine == f.Record.NetNS.Machine.Hostname
	}
	byPattern := wanted && inSubnet && hasVerdict
	return f.Reserved() && (byPattern || slices.Contains(s.Addrs, f.Addr))
}

func inUse(f *Finding) bool { return f.Verdict == Live || f.Verdict == Held || f.Verdict == Young }

// Release frees the selected addresses whatever their verdict, unless they are in use or
// evidence is missing; force overrides that. An address that nobody has reserved, or that
// is reserved in several networks, is an error.
func (c Collector) Release(ctx context.Context, s Selection) *Report {
	// An admin's word replaces the grace, but not the look for a sign of life.
	c.Grace = 0
	by := byAdmin
	if s.Teardown {
		by = byTeardown
	}
	mayBeFreed := func(f *Finding) bool { return !s.Force && s.Matches(f) && (!inUse(f) || s.Teardown) }
	report := c.settledSurvey(ctx, scope{by: by}, mayBeFreed)
	if report.seen == nil {
		return report
	}
	report.forced = s.Force

	var unreserved []netip.Addr
	networksOf := map[netip.Addr]int{}
	for _, f := range report.Findings() {
		if f.Reserved() && slices.Contains(s.Addrs, f.Addr) {
			networksOf[f.Addr]++
		}
	}
	for _, addr := range s.Addrs {
		if networksOf[addr] == 0 {
			unreserved = append(unreserved, addr)
		}
	}
	isPending := func(f *Finding) bool { return s.Matches(f) && f.Action == "" }
	for n, f := range report.Findings() {
		if !isPending(f) {
			continue
		}
		switch refusal := s.refusal(report, findingInNetwork{f, n}, networksOf[f.Addr]); {
		case refusal != nil:
			f.Action = Refused
			report.errs.Add(refusal)
		case s.Teardown && isIdle(f):
			c.tearDownByHand(ctx, report, f.Owner.ID)
		case inUse(f):
			f.Reason, f.Advice = f.Reason+"; forced, so two pods may come to share it", Advice{}
		case f.Verdict != Leaked:
			f.Reason, f.Advice = "its release was asked for", Advice{}
		}
	}
	isPlain := func(f *Finding) bool { return isPending(f) && !f.mapped }
	for i := range report.Networks {
		c.release(ctx, report, &report.Networks[i], eventlog.ByAdmin, isPlain)
	}
	c.removeHostPorts(ctx, report, portWork{by: eventlog.ByAdmin, frees: isPending})
	for _, f := range report.Findings() {
		if isPending(f) && f.mapped && !s.Force {
			f.Action = Refused
			report.errs.Add(fmt.Errorf(`a host port points to %s, and cannot be removed while a sandbox may `+
				`run under its ID; "release --force %[1]s" frees it and leaves the rule`, f.Addr))
		}
	}
	for i := range report.Networks {
		c.release(ctx, report, &report.Networks[i], eventlog.ByAdmin, isPending)
		if s.Machine != "" && !c.DryRun {
			c.forgetMachine(ctx, report, &report.Networks[i], s.Machine)
		}
	}
	for _, addr := range unreserved {
		report.errs.Add(c.releaseRecords(ctx, report, addr))
	}
	return report
}

// forgetMachine drops that machine's records that have no file, and the note that it writes here.
func (c *Collector) forgetMachine(ctx context.Context, report *Report, n *NetworkReport, hostname string) {
	theirs := slices.DeleteFunc(slices.Clone(n.records), func(r *store.Record) bool {
		return r.NetNS.Machine.Hostname != hostname || !report.seen.isOfAnotherMachine(n, r)
	})
	forget := func(tx *store.Tx, i int) { tx.Forget(theirs[i].Owner) }
	report.errs.Add(inBatches(ctx, n.Store, c.LockTimeout, len(theirs), forget, nil))
	isTheirs := func(m store.Machine) bool { return m.Hostname == hostname && m != report.seen.machine }
	if slices.ContainsFunc(n.writers, isTheirs) {
		drop := func(tx *store.Tx) error { tx.DropWriters(isTheirs); return nil }
		report.errs.Add(n.Store.Update(ctx, c.LockTimeout, drop))
	}
}

// releaseRecords is for an address with no file, which a record may still keep from every pod.
func (c *Collector) releaseRecords(ctx context.Context, report *Report, addr netip.Addr) error {
	i := slices.IndexFunc(report.Networks, func(n NetworkReport) bool { return len(n.unbound[addr]) > 0 })
	if i < 0 {
		return fmt.Errorf("%s is not reserved in any network that was read; "+
			`"list %[1]s" shows whether it is cooling or set aside`, addr)
	}
	n := &report.Networks[i]
	if record := n.unbound[addr][0]; !report.forced {
		return fmt.Errorf(`%s has no file, but the record of sandbox %s names it; "release --force %[1]s" removes that`,
			addr, describe(record.Owner.ID, record.Pod))
	}
	for _, record := range n.unbound[addr] {
		at, _ := slices.BinarySearchFunc(n.Findings, addr, Finding.Compare)
		n.Findings = slices.Insert(n.Findings, at, Finding{
			Reservation: store.Reservation{Addr: addr, Owner: record.Owner}, Pod: record.Pod,
			Verdict: Unverified, Reason: "only its record kept it, and its release was forced",
		})
	}
	isRecord := func(f *Finding) bool { return f.Addr == addr && f.Reserved() }
	c.act(ctx, report, n, step{isRecord, WouldRelease, func(tx *store.Tx, f *Finding) (Action, error) {
		if _, taken, err := tx.Get(addr); taken || err != nil {
			return Changed, err
		}
		tx.Forget(f.Owner)
		return Released, nil
	}})
	return nil
}

// refusal says why a's address, which is reserved in so many networks, may not be released. Otherwise it is nil.
func (s Selection) refusal(report *Report, a findingInNetwork, networks int) error {
	force := fmt.Sprintf(`"release --force %s" frees it all the same`, a.Addr)
	switch {
	case networks > 1:
		return fmt.Errorf("%s is reserved in %s and elsewhere; choose with --network or --data-dir",
			a.Addr, a.network.Store.Dir())
	case a.Junk != nil:
		return fmt.Errorf("%s is not a reservation: %w; remove it by hand", a.Addr, a.Junk)
	case s.Force, s.Teardown && isIdle(a.Finding):
		return nil
	case inUse(a.Finding):
		return fmt.Errorf("%s is in use by %s (%s: %s); %s, and two pods may then share it",
			a.Addr, describe(a.Owner.ID, a.Pod), a.Verdict, a.Reason, force)
	case report.QueryErr != nil || a.ground == incomplete:
		return fmt.Errorf("%s may be in use, as the runtime or the kernel could not be asked; %s", a.Addr, force)
	}
	return nil
}
