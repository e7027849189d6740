package gc

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

// Selection is what an admin asks to have released. For this module's commands only.
type Selection struct {
	// Each of Addrs must be reserved in exactly one network.
	Addrs []netip.Addr
	// Subnets and Verdicts select whatever they match. If there are both, a
	// reservation must match one of each.
	Subnets  []netip.Prefix
	Verdicts []Verdict
	// Force frees an address even if it is in use, or may be.
	Force bool
	// Teardown first removes the address from a sandbox that has no process.
	Teardown bool
}

// Matches reports whether f is a selected reservation.
func (s Selection) Matches(f *Finding) bool {
	inSubnet := len(s.Subnets) == 0 || slices.ContainsFunc(s.Subnets, func(p netip.Prefix) bool { return p.Contains(f.Addr) })
	hasVerdict := len(s.Verdicts) == 0 || slices.Contains(s.Verdicts, f.Verdict)
	return f.Reserved() && (slices.Contains(s.Addrs, f.Addr) || (len(s.Subnets)+len(s.Verdicts) > 0 && inSubnet && hasVerdict))
}

func inUse(f *Finding) bool { return f.Verdict == Live || f.Verdict == Held || f.Verdict == Young }

// Release frees addrs whatever their verdict, unless they are in use or a witness
// is missing; force overrides that. An address that nobody has reserved, or that
// is reserved in several networks, is an error.
func (c *Collector) Release(ctx context.Context, addrs []netip.Addr, force bool) *Report {
	return c.ReleaseSelected(ctx, Selection{Addrs: addrs, Force: force})
}

// ReleaseSelected is [Collector.Release] with more ways to choose. For this module's commands only.
func (c *Collector) ReleaseSelected(ctx context.Context, s Selection) *Report {
	// An admin's word replaces the grace, but not the look for a sign of life.
	ungraced := *c
	ungraced.Grace = 0
	c = &ungraced
	all := scope{mayFreeAny: true}
	if s.Teardown {
		all.depth = Tasks
	}
	report := c.settledSurvey(ctx, all, func(f *Finding) bool { return !s.Force && s.Matches(f) && (!inUse(f) || s.Teardown) })
	report.forced = s.Force

	networksOf := map[netip.Addr]int{}
	report.each(func(_ *NetworkReport, f *Finding) {
		if f.Reserved() && slices.Contains(s.Addrs, f.Addr) {
			networksOf[f.Addr]++
		}
	})
	for _, addr := range s.Addrs {
		if networksOf[addr] == 0 {
			report.errs.add(fmt.Errorf("%s is not reserved in any network that was read; \"list %[1]s\" shows whether it is cooling or set aside", addr))
		}
	}
	report.each(func(n *NetworkReport, f *Finding) {
		if !s.Matches(f) || f.Action != "" {
			return
		}
		refusal := c.refusal(report, f, s)
		if networksOf[f.Addr] > 1 {
			refusal = fmt.Errorf("%s is reserved in %s and elsewhere; choose with --network or --data-dir", f.Addr, n.Store.Dir())
		}
		switch {
		case refusal != nil:
			f.Action = Refused
			report.errs.add(refusal)
		case s.Teardown && report.hasIdleSandbox(f):
			c.tearDownByHand(ctx, report, f.Owner.ID)
		case inUse(f):
			f.Reason += "; forced, so two pods may come to share it"
		case f.Verdict != Leaked:
			f.Reason = "its release was asked for"
		}
	})
	for i := range report.Networks {
		c.release(ctx, report, &report.Networks[i], eventlog.ByAdmin, func(f *Finding) bool { return s.Matches(f) && f.Action == "" })
	}
	return report
}

// refusal says why f may not be released, or returns nil.
func (c *Collector) refusal(report *Report, f *Finding, s Selection) error {
	switch {
	case f.Junk != nil:
		return fmt.Errorf("%s is not a reservation: %w; remove it by hand", f.Addr, f.Junk)
	case s.Force, s.Teardown && report.hasIdleSandbox(f):
		return nil
	case inUse(f):
		return fmt.Errorf("%s is in use by %s (%s: %s); \"release --force %s\" frees it all the same, and two pods may then share it",
			f.Addr, describeOwner(f.Owner, f.Pod), f.Verdict, f.Reason, f.Addr)
	case report.Doubt != nil || f.incomplete:
		return fmt.Errorf("%s may be in use, as the runtime or the kernel could not be asked; \"release --force %[1]s\" frees it all the same", f.Addr)
	}
	return nil
}
