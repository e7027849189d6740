package gc

import (
	"cmp"
	"errors"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/errlist"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// Report is the outcome of a run.
type Report struct {
	Networks []NetworkReport
	// Replays has each removal of host ports that the run made or tried, or would have made.
	Replays []Replay
	// QueryErr is set if the runtime or the kernel did not answer. Nothing is then freed.
	QueryErr error
	// VisibilityErr is set if this process could not have seen some sandboxes, because
	// of where it runs or because a deep look failed. The reservations that this
	// bears on are unverified, and the others are judged as usual.
	VisibilityErr error
	// Trouble is what went wrong inside single namespaces. It keeps only the reservations that may be theirs.
	Trouble error

	seen   *observations
	errs   errlist.List
	forced bool
}

// Complete reports whether the runtime and the kernel could be asked about every reservation.
func (r *Report) Complete() bool { return r.QueryErr == nil && r.VisibilityErr == nil }

// Err gathers all that went wrong. That includes QueryErr and VisibilityErr, unless the admin has overruled them.
func (r *Report) Err() error {
	if r.forced {
		return r.errs.Err()
	}
	return errors.Join(r.QueryErr, r.VisibilityErr, r.errs.Err())
}

// Sandboxes yields those that the runtime listed.
func (r *Report) Sandboxes() iter.Seq[*Sandbox] {
	return maps.Values(cmp.Or(r.seen, new(observations)).sandboxes)
}

// Findings yields those of every network.
func (r *Report) Findings() iter.Seq2[*NetworkReport, *Finding] {
	return func(yield func(*NetworkReport, *Finding) bool) {
		for i := range r.Networks {
			for j := range r.Networks[i].Findings {
				if !yield(&r.Networks[i], &r.Networks[i].Findings[j]) {
					return
				}
			}
		}
	}
}

// NetworkReport is the findings in one network, in address order.
type NetworkReport struct {
	Target
	// Exists is whether the network had a directory.
	Exists   bool
	Findings []Finding
	// Unreserved is the addresses that have no file, and that ADD would still not give.
	Unreserved []Unreserved
	// Sharing is that of the network's data directory.
	Sharing Sharing

	name    store.Network
	records []*store.Record
	// deadWithLostFile are the records whose sandbox has gone, and one of whose files has too.
	// deadWithNoFiles are those of them that have no file left.
	deadWithLostFile, deadWithNoFiles []*store.Record
	onNetworkFS                       bool
	// writers are the machines that are noted to use the network at the same time. newWriters have yet to be noted.
	writers, newWriters []store.Machine
	// unbound has, for each address, the records that name it and are not bound to its file.
	unbound map[netip.Addr][]*store.Record
	// onHost is Links as the last look at the host showed them.
	onHost []link.Link
	// changed is when an entry was last made in or removed from the directory.
	changed time.Time
	// readErr is set if some files could not be read.
	readErr error
}

// Unreserved is an address that is in use with no file.
type Unreserved struct {
	Addr netip.Addr
	// Reason names the holder.
	Reason string
}

// find returns the verdict on a reservation, or nil.
func (n *NetworkReport) find(addr netip.Addr) *Finding {
	if i, found := slices.BinarySearchFunc(n.Findings, addr, Finding.Compare); found && n.Findings[i].Reserved() {
		return &n.Findings[i]
	}
	return nil
}

// Finding is a verdict on a reservation, or a Missing or Conflict finding. For
// those, Owner is the sandbox that uses the address, if that is known.
type Finding struct {
	store.Reservation
	Pod     store.Pod
	Age     time.Duration
	Verdict Verdict
	Reason  string
	// Advice is what an admin can do about it. The caller words it, and may add that to Reason.
	Advice Advice
	// Orphan marks a Held address of a sandbox that its runtime has forgotten and that has no process.
	Orphan bool
	// Removable marks an orphan whose whole sandbox a collector's Teardown can remove.
	Removable bool
	Action    Action

	ground ground
	era    era
	maker  maker
	// mapped is whether a rule of the node's may point to the address. adoptable is whether it needs
	// a record of ownNetNS. delReaches is whether its DEL would take the address off its interface.
	mapped, adoptable, delReaches bool
	// ownNetNS is the netns of a sandbox that is alive, if a look met it.
	ownNetNS *kernel.Namespace
}

// Reserved reports whether f is a verdict on a reservation.
func (f *Finding) Reserved() bool { return f.Verdict != Missing && f.Verdict != Conflict }

// Action is what a run did about a finding. It is empty if there was nothing to do.
type Action string

// The actions. The Would ones are those of a dry run.
const (
	Released      Action = "released"
	Restored      Action = "restored"
	TornDown      Action = "torn-down"
	WouldRelease  Action = "would-release"
	WouldRestore  Action = "would-restore"
	WouldTearDown Action = "would-tear-down"
	// Replayed and WouldReplay are those of a [Replay].
	Replayed    Action = "replayed"
	WouldReplay Action = "would-replay"
	// Changed means that the file was made, remade or removed during the run.
	Changed Action = "changed"
	// Refused is the answer to a release of an address that may be in use.
	Refused Action = "refused"
	Failed  Action = "failed"
)

// Advice is a step that an admin can take. The zero value is none.
type Advice struct {
	Kind AdviceKind
	// About is set where the step is about another address of the same sandbox.
	About *Finding
}

// AdviceKind says which step.
type AdviceKind uint8

// The kinds of advice.
const (
	NoAdvice AdviceKind = iota
	ReleaseIfUnneeded
	ReleaseIfGone
	// ReleaseMachine is for another machine's reservation, which a cloned disk also has.
	ReleaseMachine
	NameNetwork
	NameNetworkWithoutRuntime
	TearDownOrphans
	// TearDownByHand is for an orphan that libcni's cache does not lead to.
	TearDownByHand
	TearDownWithoutDEL
	// ReleaseWithoutDEL is for a leak whose port mappings could not be removed.
	ReleaseWithoutDEL
	// DeleteOtherPod is for an orphan whose address another sandbox has too.
	DeleteOtherPod
)
