package gc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// scope is what a survey is for. The collector, ADD and the GC verb all gather and
// judge through survey, and differ only in this.
type scope struct {
	// read replaces the reading of a target's files, if it is set.
	read func(context.Context, Target) (store.Snapshot, error)
	// only picks the reservations to judge. It is nil for all.
	only func(store.Reservation) bool
	// inPlugin is whether the runtime started this process, which therefore sees
	// what the runtime sees.
	inPlugin bool
	// proofOnly is whether the caller frees nothing but the provably dead. No
	// deeper look is then made for the sake of any other reservation.
	proofOnly bool
	// mayFreeAny is whether the caller may free a reservation of any verdict.
	mayFreeAny bool
	// disowned is whether the runtime has said that it knows none of the reservations.
	disowned bool
	// skipClaims leaves out the findings that start from a sandbox.
	skipClaims bool
	// depth is the least depth of the first look.
	depth Depth
}

// Survey judges every reservation and changes nothing.
func (c *Collector) Survey(ctx context.Context) *Report { return c.survey(ctx, scope{}) }

// survey reads the files before it asks the witnesses. So the ADD behind each file
// has at least begun by the time that they are asked about its sandbox.
func (c *Collector) survey(ctx context.Context, s scope) *Report {
	if c.Kernel == nil {
		return &Report{Doubt: errors.New("gc.Collector has no Kernel; set it to kernel.New()")}
	}
	report := c.readNetworks(ctx, s)
	o := newObservations(c.Kernel, c.now(), c.Cache, report.Networks)
	report.observations = o
	if c.Runtime != nil {
		o.askRuntime(ctx, c.Runtime)
	}

	ctx, cancel := context.WithTimeout(ctx, cmp.Or(c.LookTimeout, defaultLookTimeout))
	defer cancel()
	o.next.Depth = max(o.next.Depth, s.depth)
	o.look(ctx)
	if !s.inPlugin && o.lookErr == nil {
		o.checkPlace(c.Runtime, report.Networks)
	}
	// Judging shows which reservations the cheap evidence leaves open. Only for
	// those does a deeper look follow, after which all are judged again.
	var fromSandboxes [][]Finding
	for again := true; again; again = o.lookDeeper(ctx) {
		c.judgeAll(report, s)
		if !s.skipClaims {
			fromSandboxes = report.findingsFromSandboxes()
		}
	}
	report.insert(fromSandboxes)
	c.explainOrphans(report)
	if report.Doubt = o.runtimeErr; o.depth == 0 {
		report.Doubt = errors.Join(report.Doubt, o.lookErr)
	}
	return report
}

// Sandboxes yields those that the runtime listed. For this module's commands only.
func (r *Report) Sandboxes() iter.Seq[*Sandbox] {
	return maps.Values(cmp.Or(r.observations, new(observations)).sandboxes)
}

func (c *Collector) readNetworks(ctx context.Context, s scope) *Report {
	report := &Report{Networks: make([]NetworkReport, len(c.Targets))}
	if s.read == nil {
		s.read = func(ctx context.Context, t Target) (store.Snapshot, error) { return t.Store.Snapshot(ctx) }
	}
	for i, target := range c.Targets {
		snap, err := s.read(ctx, target)
		n := NetworkReport{Target: target, Exists: snap.Exists, records: snap.Records, changed: snap.Changed, readWhole: err == nil}
		if target.Store != nil {
			n.name = target.Store.Network()
		}
		denied := func(r store.Reservation) bool { return errors.Is(r.Junk, fs.ErrPermission) }
		if at := slices.IndexFunc(snap.Reservations, denied); at >= 0 {
			err = errors.Join(err, snap.Reservations[at].Junk)
		}
		if err != nil {
			report.errs.add(fmt.Errorf("network %s: %w", n.name, err))
		}
		n.Findings = make([]Finding, len(snap.Reservations))
		for j, r := range snap.Reservations {
			n.Findings[j].Reservation = r
		}
		report.Networks[i] = n
	}
	return report
}

// judgeAll gives every reservation in scope a verdict on what has been observed so far.
func (c *Collector) judgeAll(report *Report, s scope) {
	o := report.observations
	if o.runtimeErr == nil {
		report.Unseen = o.placeErr
	}
	kubernetesNetworks, unlistable := o.kubernetesNetworks(), o.unlistableNetNS(report)
	for i := range report.Networks {
		n := &report.Networks[i]
		runtimesNetwork := n.Named || n.Configured || kubernetesNetworks[n.name] ||
			slices.ContainsFunc(n.Findings, func(f Finding) bool { return o.sandboxes[f.Owner.ID] != nil })
		reasons := map[string]string{} // thousands of reservations can share one text
		for j := range n.Findings {
			f := &n.Findings[j]
			if s.only != nil && !s.only(f.Reservation) {
				continue
			}
			e := o.evidenceAbout(f.Reservation)
			e.runtimesNetwork, e.named, e.disowned = runtimesNetwork, n.Named, s.disowned
			if e.incompleteErr == nil {
				e.incompleteErr = c.missingEvidence(report, e, s, unlistable)
			}
			c.fillIn(o, n, f, e)
			if shared, ok := reasons[f.Reason]; ok {
				f.Reason = shared
			} else if len(reasons) < 64 {
				reasons[f.Reason] = f.Reason
			}
		}
	}
}

// evidenceAbout collects what the witnesses said that bears on r.
func (o *observations) evidenceAbout(r store.Reservation) evidence {
	e := evidence{
		owner: r.Owner, junk: r.Junk, age: r.Age(o.now), recorded: r.Record != nil, cached: len(o.cache[r.Owner.ID]) > 0,
		earlierBoot: r.EarlierBoot(o.now), olderThanBoot: r.Modified().Before(o.bootTime()), incompleteErr: o.runtimeErr,
		runtimeAsked: o.runtimeAsked, sandbox: o.sandboxes[r.Owner.ID], reportedBy: first(o.reporters[r.Addr]), heldIn: first(o.holders[r.Addr]),
	}
	if r.Record != nil {
		e.netns = o.recordedNetNS(r.Record)
		e.earlierBoot = e.earlierBoot && e.netns.presence != Alive
	}
	if e.netns.presence == Unknown && !e.netns.undecided {
		if cached := o.cachedNetNS(r.Owner.ID, e.olderThanBoot && !e.recorded); cached.presence == Alive || !e.recorded {
			e.netns = cached
		}
	}
	return e
}

// errNotLookedYet keeps a reservation until the deeper look that it needs has been made.
var errNotLookedYet = errors.New("the kernel has not been asked yet")

// missingEvidence says why absence proves nothing about a reservation, or returns nil.
// It asks for a deeper look if the reservation would otherwise be freed.
func (c *Collector) missingEvidence(report *Report, e evidence, s scope, unlistable *Namespace) error {
	o := report.observations
	verdict, _ := judge(e, 0)
	if verdict == Live || verdict == Held || e.junk != nil {
		return nil
	}
	unseen := func(err error) error {
		if report.Unseen == nil && o.depth > 0 {
			report.Unseen = err
		}
		return err
	}
	if e.netns.presence == Unknown && !e.netns.dummy && (e.recorded || !e.placeholder()) && !s.proofOnly {
		o.askForDepth(Pins) // a sandbox with no veth may have the address
	}
	// A record's own proof holds in the netns of its ADD, wherever the runtime is.
	provedHere := e.recorded && !e.earlierBoot && e.netns.presence == Gone
	switch {
	case o.depth == 0:
		return o.lookErr
	case o.placeErr != nil && !provedHere:
		return o.placeErr
	case o.mayBeElsewhere && e.netns.pathMissing && !e.provablyDead():
		return unseen(errors.New("this process is in a container, and nothing shows that the sandboxes were started there; run it on the host"))
	case e.netns.undecided && !o.askForDepth(min(o.depth+1, Tasks)):
		return unseen(cmp.Or(o.lookErr, errNotLookedYet))
	case e.netns.elsewhere && e.netns.presence != Alive && !o.runtimeAsked && !s.inPlugin:
		return unseen(errors.New("some reservations were made in another network namespace; run ipam-gc in that one"))
	case s.disowned && e.recorded && e.netns.presence == Unknown && !e.netns.dummy:
		return errors.New(e.netns.why)
	case verdict != Leaked && !s.mayFreeAny, e.age < c.Grace && !e.predatesBoot(), s.proofOnly && !e.provablyDead():
		return nil // it will be kept anyway
	case !o.askForDepth(e.depthToFree()):
		return unseen(cmp.Or(o.lookErr, errNotLookedYet))
	case unlistable != nil && e.netns.presence == Unknown && !e.provablyDead():
		return unseen(fmt.Errorf("the addresses in %s could not be listed, and it may be this sandbox's netns", unlistable.Where))
	}
	return nil
}

// unlistableNetNS returns a netns whose addresses could not all be listed, and that
// nothing ties to a sandbox. Any reservation whose netns is unknown could be for it.
// Such trouble in a known sandbox, or on the host, bears on no other reservation.
func (o *observations) unlistableNetNS(report *Report) *Namespace {
	for i := range o.view.Namespaces {
		ns := &o.view.Namespaces[i]
		if !ns.Partial || ns.Host || !ns.attached() {
			continue
		}
		known := false
		for _, a := range ns.Addrs {
			known = known || len(o.reporters[a]) > 0
		}
		report.each(func(_ *NetworkReport, f *Finding) {
			known = known || slices.Contains(o.holders[f.Addr], ns) || (f.Record != nil && o.recordedNetNS(f.Record).found == ns)
		})
		if !known {
			return ns
		}
	}
	return nil
}

// kubernetesNetworks returns those on which a cache entry shows a Kubernetes pod.
func (o *observations) kubernetesNetworks() map[store.Network]bool {
	networks := map[store.Network]bool{}
	for _, entries := range o.cache {
		for _, entry := range entries {
			if entry.Pod.Namespace != "" {
				networks[entry.Network] = true
			}
		}
	}
	return networks
}

// fillIn judges f's reservation and notes what the later steps need.
func (c *Collector) fillIn(o *observations, n *NetworkReport, f *Finding, e evidence) {
	entry := o.cached(n.name, f.Owner)
	*f = Finding{
		Reservation: f.Reservation, Age: e.age, Pod: podOf(e.sandbox, f.Record, cmp.Or(entry, first(o.cache[f.Owner.ID]))),
		provablyDead: e.provablyDead(), skipCooldown: e.predatesBoot() || e.emptyFile(), incomplete: e.incompleteErr != nil, ownNetNS: e.netns.found,
	}
	if f.ownNetNS == nil && e.netns.presence == Unknown && len(o.holders[f.Addr]) == 1 {
		f.ownNetNS = e.heldIn
	}
	f.Verdict, f.Reason = judge(e, c.Grace)
	switch f.Verdict {
	case Held:
		o.markOrphan(f, e, entry)
	case Foreign, Unverified:
		f.Reason = c.completeAdvice(f.Reason, f.Addr, n.name)
	default:
	}
}

// completeAdvice turns the command at the end of a reason into one that works as printed.
func (c *Collector) completeAdvice(reason string, addr netip.Addr, network store.Network) string {
	name := ident.ShellWord(string(network))
	if start, ok := strings.CutSuffix(reason, adviseRelease); ok {
		return start + c.command("release", addr.String(), "--network", name)
	} else if start, ok := strings.CutSuffix(reason, adviseNetwork); ok {
		return start + c.command("--network", name)
	} else if start, ok := strings.CutSuffix(reason, adviseNoRuntime); ok {
		local := Collector{Flags: slices.DeleteFunc(slices.Clone(c.Flags), func(flag string) bool { return strings.Contains(flag, "-runtime") && !strings.Contains(flag, "-dir=") })}
		return start + local.command("--network", name, "--no-runtime")
	}
	return reason
}

// command returns an ipam-gc command with the flags of this run.
func (c *Collector) command(words ...string) string {
	return strings.Join(slices.Concat([]string{"ipam-gc"}, words, c.Flags), " ")
}

func podOf(sandbox *Sandbox, record *store.Record, entry *CacheEntry) store.Pod {
	switch {
	case sandbox != nil && sandbox.Pod.Name != "":
		return sandbox.Pod
	case record != nil && record.Pod.Name != "":
		return record.Pod
	case entry != nil:
		return entry.Pod
	}
	return store.Pod{}
}
