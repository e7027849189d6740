package gc

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
)

// Verdict is the judgement on an address. It is empty for one that is free.
type Verdict string

// The verdicts on reservations. Only Leaked is freed.
const (
	Live       Verdict = "live"
	Held       Verdict = "held"
	Young      Verdict = "young"
	Leaked     Verdict = "leaked"
	Foreign    Verdict = "foreign"
	Unverified Verdict = "unverified"
)

// The findings that run the other way, from a sandbox to the files.
const (
	Missing  Verdict = "missing"
	Conflict Verdict = "conflict"
)

// ground is what a verdict rests on, where a later step must know.
type ground uint8

const (
	ordinary     ground = iota
	provablyDead        // no CNI call can be half done, so nothing need wait
	incomplete          // evidence is missing, so only force may free it
	idleSandbox         // only its own netns has the address, and that has no process
	orphaned            // the same, and its runtime has forgotten it
	sharedOrphan        // an orphan whose address another netns has too
	fromRecord          // a Missing finding that our own DEL would undo, by removing the record
)

// ruling is what [judge] decides.
type ruling struct {
	verdict Verdict
	reason  string
	advice  AdviceKind
	ground  ground
	// needs is the depth of look that could change the verdict, or 0.
	needs kernel.Depth
	// gap says which evidence is missing.
	gap error
}

// judge says what the evidence shows of one address, or how much deeper a look it needs. It is pure.
// In each table the first row that fits wins.
func judge(f *facts, by authority) ruling {
	switch f.subject {
	case subjectClaim:
		return judgeClaim(f)
	case subjectConflict:
		return judgeUsers(f)
	case subjectUnreserved:
		return judgeUnreserved(f)
	case subjectReservation:
	}
	if r := signOfUse(f, by); r.verdict != "" {
		return r
	}
	// Nothing shows the address in use. That counts only if a look would have found its user.
	r := ruleOnAbsence(f, by)
	r.needs = max(depthForAbsence(f, by, r), depthForLinks(f))
	gap := missingEvidence(f, by, r)
	switch {
	case f.Junk != nil:
		return r
	case f.age < f.grace && f.era != earlierBoot:
		return ruling{verdict: Young, reason: "newer than --grace " + f.grace.String(),
			needs: min(r.needs, kernel.Pins)}
	case gap != nil:
		return ruling{Unverified, "evidence is missing: " + gap.Error(), NoAdvice, incomplete, r.needs, gap}
	case f.age < f.settle && r.ground != provablyDead && (r.verdict == Leaked || by.mayOverrule()):
		return ruling{verdict: Young, reason: "made just before or during this run"}
	}
	return r
}

// longestADD is how long kubelet lets a sandbox take to start.
const longestADD = 2 * time.Minute

// signOfUse holds wherever this process runs, and whatever else has failed.
func signOfUse(f *facts, by authority) ruling {
	switch {
	case f.listing == ready:
		return ruling{verdict: Live, reason: "its sandbox is READY", needs: depthToAdopt(f)}
	case f.listing == runsAContainer:
		return ruling{verdict: Live, reason: "its sandbox has a running container"}
	case len(f.reporters) > 0:
		r := ruling{verdict: Live, reason: "READY sandbox " + f.reporters[0].describe() + " reports the address"}
		r.needs = depthForLinks(f)
		return r
	case len(f.holders) > 0:
		return held(f, by, "the address is on an interface in "+f.holders[0].ns.Where)
	case f.netns.mayHaveAPod():
		return held(f, by, f.netns.describe())
	}
	if i := slices.IndexFunc(f.named, netnsFacts.mayHaveAPod); i >= 0 {
		return heldByRecord(f, f.named[i])
	}
	if i := slices.IndexFunc(f.named, netnsFacts.mayBeStarting); i >= 0 {
		return heldByRecord(f, f.named[i])
	}
	return ruling{}
}

// mayBeStarting reports whether an ADD may be about to give a link to the netns of a record.
func (n netnsFacts) mayBeStarting() bool { return n.state == netnsEmpty && n.age < longestADD }

func heldByRecord(f *facts, named netnsFacts) ruling {
	return ruling{verdict: Held, needs: named.depthToDecide(f.sight),
		reason: "the record of sandbox " + named.owner + " names the address, and " + named.describe()}
}

// judgeUnreserved rules on an address with no file. It is Held on proof that it is in use, and ADD then never
// gives it. It is Unverified while something else has it or names it, which only keeps its record from being dropped.
func judgeUnreserved(f *facts) ruling {
	if h := f.provenHolder(); h != nil {
		return ruling{verdict: Held, reason: "the address is on an interface in " + h.ns.Where, needs: depthForLinks(f)}
	}
	r := ruling{needs: depthForLinks(f)}
	if len(f.holders) > 0 || f.listing.isLive() || f.runtimeErr != nil || f.depth == 0 || f.place == wrongPlace {
		r.verdict = Unverified
	}
	for _, named := range f.named {
		if named.mayHaveAPod() || named.mayBeStarting() {
			return heldByRecord(f, named)
		}
		needs := named.depthToDecide(f.sight)
		if f.depth < needs || (named.mayExist() && named.state != netnsEmpty) {
			r.verdict = Unverified
		}
		r.needs = max(r.needs, needs)
	}
	return r
}

// held also says whether the sandbox could be torn down, and whether a deeper look could free the address.
func held(f *facts, by authority, reason string) ruling {
	r, own := ruling{verdict: Held, reason: reason}, f.ownNetNS()
	if f.listing == notReady {
		r.reason += "; its sandbox is NOTREADY, and kubelet's removal of that frees it"
	}
	if f.netns.state == netnsUnopened && by != byADD {
		r.needs = min(f.depth+1, kernel.Tasks) // from inside, it may turn out to be empty
	} else if !f.netns.exists() {
		r.needs = depthForLinks(f)
	}
	isOwnSandbox := own != nil && !own.Host && !own.Ending && f.place != wrongPlace && f.runtimeErr == nil
	forgotten := f.listing == unlisted && f.ownerKind == criOwner && f.pod.Namespace != "" && f.pod.Name != ""
	if !isOwnSandbox || (!forgotten && by != byTeardown) {
		return r
	}
	r.needs = kernel.Tasks
	canBeReached := own.HasNSID || own.Path != "" || !own.Partial
	switch {
	case f.depth < kernel.Tasks, own.PID != 0, !canBeReached, f.age < f.settle:
	case forgotten && f.onlyIn(own):
		r.ground = orphaned
	case forgotten:
		r.ground = sharedOrphan
	case f.onlyIn(own):
		r.ground = idleSandbox
	}
	return r
}

// ruleOnAbsence says what it means that nothing shows the address in use.
func ruleOnAbsence(f *facts, by authority) ruling {
	const unheld = ", and no netns holds the address"
	leaked := func(g ground, reason string) ruling { return ruling{verdict: Leaked, ground: g, reason: reason} }
	unverified := func(a AdviceKind, reason string) ruling {
		return ruling{verdict: Unverified, advice: a, reason: reason}
	}
	asked, unrecorded := f.listing != notAsked, f.Record == nil && !f.netns.exists()
	switch {
	case errors.Is(f.Junk, fs.ErrPermission):
		return unverified(NoAdvice, "the file cannot be read; run as root")
	case f.Junk != nil:
		return unverified(NoAdvice, f.Junk.Error()+"; if nothing uses the address, remove it by hand")
	case f.maker == anotherMachine:
		return ruling{verdict: Foreign, advice: ReleaseMachine,
			reason: "it was made on another machine, " + f.Record.NetNS.Machine.Hostname}
	case f.maker == eitherMachine && f.ownerKind != placeholder:
		return unverified(ReleaseIfGone, "other machines may use the data directory, and no record says whose this is")

	case unrecorded && f.ownerKind == noOwner:
		return leaked(provablyDead, "the file is empty")
	case (unrecorded || f.netns.isGone()) && f.era == earlierBoot:
		return leaked(provablyDead, "made in an earlier boot"+unheld)
	case f.netns.isGone():
		return leaked(provablyDead, "its netns is gone"+unheld)
	case by == byADD:
		return unverified(NoAdvice, "its sandbox is not provably gone")

	case f.netns.state == netnsEmpty:
		return leaked(ordinary, f.netns.describe())
	case by == byGCVerb && f.Record != nil && f.netns.state != netnsDummy:
		return unverified(NoAdvice, f.netns.why)
	case by == byGCVerb:
		return leaked(ordinary, "the runtime's GC call does not list it"+unheld)
	case f.ownerKind == placeholder:
		return ruling{verdict: Foreign, advice: ReleaseIfUnneeded, reason: "the owner is not a sandbox ID"}
	case f.listing == notReady && f.ownership != networkUnclaimed:
		return leaked(ordinary, "its sandbox is NOTREADY"+unheld)
	case asked && f.ownership != networkUnclaimed && f.ownerKind == criOwner:
		return leaked(ordinary, "the runtime does not list its sandbox"+unheld)
	case !asked && f.ownership == networkNamedByAdmin && f.netns.state == netnsPathMissing:
		return leaked(ordinary, "the netns in its cache entry is missing"+unheld)

	case asked && f.ownerKind == criOwner:
		return unverified(NameNetwork, f.netns.why+", and nothing shows that this network is the runtime's")
	case f.netns.state == netnsPathMissing:
		return unverified(NameNetworkWithoutRuntime, "the netns in its cache entry is missing, which alone is no proof")
	}
	return unverified(ReleaseIfGone, f.netns.why+", and no runtime knows of it")
}

// depthForAbsence is how deep a look must have gone, and found nothing, before r stands.
func depthForAbsence(f *facts, by authority, r ruling) kernel.Depth {
	mayBeFreed := r.verdict == Leaked || by.mayOverrule()
	switch {
	case f.Junk != nil, f.maker == anotherMachine && !mayBeFreed:
		return 0
	case f.isMisplaced():
		return 0
	case f.netns.state == netnsUndecided, f.netns.state == netnsElsewhere && f.place == onTheNode:
		return f.netns.depthToDecide(f.sight)
	case !mayBeFreed && (by == byADD || f.netns.state == netnsDummy ||
		(f.Record == nil && f.ownerKind == placeholder)):
		return 0
	case !mayBeFreed:
		return max(kernel.Pins, depthToAdopt(f)) // a sandbox with no veth may have the address
	case f.netns.state == netnsGoneByID && !f.onAParent():
		return kernel.Pins // its own sandbox is dead, but another may have the address
	case f.netns.state == netnsEmpty, r.ground == provablyDead && f.netns.state != netnsGoneByPath:
		return kernel.Tasks // a macvlan sandbox of host-local's has no ID, and may have no pin
	}
	return kernel.Everything
}

// depthForLinks opens the netns of a holder whose link shows only from inside, since that may be another link.
func depthForLinks(f *facts) kernel.Depth {
	if f.hiddenLink {
		return min(f.depth+1, kernel.Tasks)
	}
	return 0
}

// depthToAdopt finds a macvlan sandbox of host-local's, so that the collector can give it an ID.
func depthToAdopt(f *facts) kernel.Depth {
	if f.Record == nil && f.onAParent() && f.netns.found == nil && len(f.holders) == 0 {
		return min(f.depth+1, kernel.Tasks)
	}
	return 0
}

// depthToDecide is the next depth that could show a netns to be gone, or to be there after all.
func (n netnsFacts) depthToDecide(s sight) kernel.Depth {
	switch {
	case n.state == netnsUndecided, n.state == netnsUnopened && n.age >= longestADD:
		return min(s.depth+1, kernel.Tasks)
	case n.state == netnsEmpty:
		return kernel.Tasks // it may have a process
	case n.state == netnsGoneByPath, n.state == netnsElsewhere && s.place == onTheNode:
		return kernel.Everything
	}
	return 0
}

// isMisplaced reports whether no look from here could prove absence. A record's own proof
// holds in the netns of its ADD, wherever the runtime is.
func (f *facts) isMisplaced() bool {
	return f.place == wrongPlace && (!f.netns.isGone() || f.era != thisBoot)
}

// missingEvidence says why absence proves nothing, or returns nil.
func missingEvidence(f *facts, by authority, r ruling) error {
	restsOnAbsence := r.ground != provablyDead && (r.verdict == Leaked || by.mayOverrule())
	switch {
	case f.runtimeErr != nil:
		return f.runtimeErr
	case f.depth == 0:
		return f.lookErr
	case f.isMisplaced():
		return f.placeErr
	case f.place == inSomeContainer && !holdsInAnyContainer(f, r):
		return errInSomeContainer
	case f.depth < r.needs:
		return cmp.Or(f.lookErr, errNotLookedYet)
	case f.netns.state == netnsElsewhere && f.listing == notAsked && !by.inPlugin():
		return errors.New("some reservations were made in another network namespace; run ipam-gc in that one")
	case f.unlistable != nil && f.netns.isUnknown() && restsOnAbsence:
		return fmt.Errorf("the addresses in %s could not be listed, and it may be this sandbox's netns",
			f.unlistable.Where)
	}
	return nil
}

// holdsInAnyContainer reports whether r is right even if the node's sandboxes are all out of sight.
func holdsInAnyContainer(f *facts, r ruling) bool {
	if f.era == earlierBoot {
		return f.olderThanKernel // a node that is itself a container may have a boot ID of its own
	}
	return r.ground == provablyDead || r.verdict == Foreign
}

// errNotLookedYet keeps an address until the deeper look that it needs has been made.
var errNotLookedYet = errors.New("the kernel has not been asked yet")

// judgeClaim makes a claim Missing if its sandbox has the address, and a Conflict if another has the file too.
func judgeClaim(f *facts) ruling {
	listedLive := f.listing.isLive()
	// A stale record or cache entry must not claim an address that another sandbox has now.
	hasIt := f.source == runtimesReport || slices.ContainsFunc(f.holders, func(h holder) bool {
		return !h.ns.Host && (h.ns == f.netns.found || (f.netns.isUnknown() && listedLive))
	})
	claimant := describe(f.Owner.ID, f.pod)
	// libcni removes its entry at the DEL. So a sandbox that shows no address, as under gVisor, still has the cached one.
	hidesIt := f.source == cacheEntry && f.netns.found != nil && f.netns.found.HasBareInterface()
	switch {
	case f.netns.state == netnsUndecided:
		return ruling{needs: f.netns.depthToDecide(f.sight)}
	case f.netns.isUnknown() && listedLive && !hasIt:
		return ruling{needs: kernel.Pins}
	case hidesIt && len(f.holders) == 0 && f.rival == nil:
		return ruling{verdict: Missing, reason: "its sandbox is live and was given the address, but the file is gone"}
	case !hasIt, f.rival != nil && f.source == doubtfulEntry: // its PID or path may have been reused
		return ruling{}
	case f.rival != nil && f.rival.Reserved():
		return ruling{verdict: Conflict, reason: reservedForAnother(claimant, f.rival)}
	case f.rival != nil: // the first still gets the file, or a third pod would be next
		return ruling{verdict: Conflict, reason: "live sandboxes " + describe(f.rival.Owner.ID, f.rival.Pod) +
			" and " + claimant + " were both given the address"}
	}
	r := ruling{verdict: Missing, reason: "its sandbox is live and has the address, but the file is gone"}
	if f.source == ownRecord {
		r.ground = fromRecord
	}
	return r
}

func reservedForAnother(user string, file *Finding) string {
	return "live sandbox " + user + " uses the address, but it is reserved for another owner, " +
		describe(file.Owner.ID, file.Pod)
}

// judgeUsers finds a Conflict among those that use a reserved address.
func judgeUsers(f *facts) ruling {
	conflict := func(reason string) ruling { return ruling{verdict: Conflict, reason: reason, needs: depthForLinks(f)} }
	sandboxes, onOneLink := f.sandboxesWithAddress()
	onHost := f.place != wrongPlace && slices.ContainsFunc(f.holders, func(h holder) bool { return h.ns.Host })
	switch stranger := f.stranger(); {
	case len(f.reporters) > 1: // Kubernetes has one address space, whatever the networks
		return conflict("READY sandboxes " + f.reporters[0].describe() + " and " + f.reporters[1].describe() +
			" both report the address")
	case stranger != nil:
		return conflict(reservedForAnother(stranger.describe(), f.rival))
	case onOneLink > 1, len(sandboxes) > 1+len(f.elsewhere): // each other network's file may account for one
		return conflict("the address is on interfaces in both " + sandboxes[0].Where + " and " + sandboxes[1].Where)
	case onHost && len(sandboxes) > 0:
		return conflict("the address is on interfaces in both the host's netns and " + sandboxes[0].Where)
	case onHost && len(f.reporters) > 0:
		return conflict("READY sandbox " + f.reporters[0].describe() + " reports an address that the host has")
	}
	return ruling{}
}
