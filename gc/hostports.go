package gc

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
)

// A pod with a hostPort leaves a rule that names its address. Freeing the address alone would lead the node's port
// to the next pod. So whoever frees such a leak first replays the part of its DEL that removes the rule.

// Replay is one removal of a dead sandbox's host ports.
type Replay struct {
	Network *store.Store
	ID      store.ContainerID
	Pod     store.Pod
	// Addrs are what the ports led to.
	Addrs []netip.Addr
	// Action is Replayed, WouldReplay or Failed. Err says why it failed.
	Action Action
	Err    error
}

// errChanged means that a container's files are no longer as the survey found them.
var errChanged = errors.New("its reservations have changed")

// mostHanging is how many replays may time out on one network in one run. The rest of that network's are not tried.
const mostHanging = 3

var errOthersHang = errors.New("it was not tried, since others had timed out")

// container is all that a report has of one ID that has host ports.
type container struct {
	id       store.ContainerID
	networks []*NetworkReport
	files    []findingInNetwork
	// ended are its records that have no file left, and whose sandbox has gone. An admin has removed those files.
	ended []recordInNetwork
	// hasOtherRecord is whether it has a record with no file whose sandbox may be alive.
	hasOtherRecord bool
}

type recordInNetwork struct {
	*store.Record
	network *NetworkReport
}

// containersWithHostPorts returns them in the order of the report.
func (r *Report) containersWithHostPorts() (all []*container) {
	byID := map[store.ContainerID]*container{}
	on := func(n *NetworkReport, id store.ContainerID) *container {
		if byID[id] == nil {
			byID[id] = &container{id: id}
			all = append(all, byID[id])
		}
		if !slices.Contains(byID[id].networks, n) {
			byID[id].networks = append(byID[id].networks, n)
		}
		return byID[id]
	}
	for i := range r.Networks {
		n := &r.Networks[i]
		for j := range n.Findings {
			if f := &n.Findings[j]; r.seen.mayHaveHostPorts(f.Owner.ID) {
				owner := on(n, f.Owner.ID)
				owner.files = append(owner.files, findingInNetwork{f, n})
			}
		}
		for _, record := range n.records {
			if !r.seen.isMappedRecord(record) || n.hasFileOf(record) {
				continue
			}
			if owner := on(n, record.Owner.ID); slices.Contains(n.deadWithNoFiles, record) {
				owner.ended = append(owner.ended, recordInNetwork{record, n})
			} else {
				owner.hasOtherRecord = true
			}
		}
	}
	return all
}

// hasFileOf reports whether the owner of a record still has the file of one of its addresses.
func (n *NetworkReport) hasFileOf(record *store.Record) bool {
	return slices.ContainsFunc(record.Addresses(), func(a netip.Addr) bool {
		f := n.find(a)
		return f != nil && f.Owner == record.Owner
	})
}

func (owner *container) addresses() (addrs []netip.Addr) {
	for _, f := range owner.files {
		addrs = append(addrs, f.Addr)
	}
	for _, record := range owner.ended {
		addrs = append(addrs, record.Addresses()...)
	}
	return addrs
}

// portWork says which host ports are to go.
type portWork struct {
	by eventlog.Actor
	// frees picks the reservations that are to be freed.
	frees func(*Finding) bool
	// forgets picks the ended records that are to be dropped. It may be nil.
	forgets func(*store.Record) bool
}

// removeHostPorts frees the chosen reservations that a host port points to, each after its rule has gone.
// Call it after the plain leaks have been freed, since a plugin may hang.
func (c *Collector) removeHostPorts(ctx context.Context, report *Report, work portWork) {
	hanging := map[*NetworkReport]int{}
	for _, owner := range report.containersWithHostPorts() {
		isKept := func(f findingInNetwork) bool { return !f.mapped || !work.frees(f.Finding) }
		ending := slices.DeleteFunc(slices.Clone(owner.files), isKept)
		isWanted := func(r recordInNetwork) bool { return work.forgets != nil && work.forgets(r.Record) }
		if (len(ending) == 0 && !slices.ContainsFunc(owner.ended, isWanted)) || ctx.Err() != nil {
			continue
		}
		var err error
		switch {
		case owner.mayRun(report, work):
			noteOn(ending, "", "; it stays, since a host port points to it, and a DEL would also end the ports of what else its ID has")
			continue
		case c.RemoveHostPorts == nil:
			noteOn(ending, "", "; it stays, since a host port points to it until its DEL")
			continue
		case c.DryRun:
			noteOn(ending, WouldRelease, "; its host ports would be removed first")
			report.addReplay(owner, WouldReplay, nil)
			continue
		case hanging[owner.networks[0]] == mostHanging:
			err = errOthersHang
		default:
			err = c.replay(ctx, report, owner, ending, work.by)
		}
		if errors.Is(err, context.DeadlineExceeded) {
			hanging[owner.networks[0]]++
		}
		report.noteOutcome(owner, ending, err)
	}
}

// mayRun reports whether a sandbox may be alive under the container's ID, as after podman has started it again.
// The plugins find their rules by that ID, so a DEL would remove the live ones too.
func (owner *container) mayRun(report *Report, work portWork) bool {
	mayBeAlive := func(f findingInNetwork) bool {
		return inUse(f.Finding) || (!isLeaked(f.Finding) && !work.frees(f.Finding))
	}
	return report.seen.running[owner.id] || owner.hasOtherRecord || slices.ContainsFunc(owner.files, mayBeAlive)
}

func noteOn(findings []findingInNetwork, action Action, reason string) {
	for _, f := range findings {
		f.Action = action
		f.Reason += reason
	}
}

// noteOutcome puts a replay that has ended with err in the report.
func (r *Report) noteOutcome(owner *container, ending []findingInNetwork, err error) {
	switch {
	case err == nil:
		noteOn(ending, Released, "; its host ports were removed first")
		r.addReplay(owner, Replayed, nil)
	case errors.Is(err, errChanged):
		noteOn(ending, Changed, "")
	case r.forced:
		noteOn(ending, "", "; its host ports could not be removed, so their rules are left: "+err.Error())
		r.addReplay(owner, Failed, err)
	default:
		noteOn(ending, Failed, "; a host port points to it, and could not be removed")
		if len(ending) > 0 {
			ending[0].Advice = Advice{Kind: ReleaseWithoutDEL}
		}
		r.addReplay(owner, Failed, err)
		r.errs.Add(fmt.Errorf("remove the host ports of sandbox %s: %w", owner.id, err))
	}
}

func (r *Report) addReplay(owner *container, action Action, err error) {
	n := owner.networks[0]
	pod := r.seen.podOf(n, store.Reservation{Owner: store.Owner{ID: owner.id}})
	r.Replays = append(r.Replays, Replay{n.Store, owner.id, pod, owner.addresses(), action, err})
}

// replay removes a container's host ports and then frees what is ending, unless the container has started again.
// An ADD for its ID either came before, and has changed the files, or waits until both are done.
func (c *Collector) replay(
	ctx context.Context, report *Report, owner *container, ending []findingInNetwork, by eventlog.Actor,
) error {
	if err := report.seen.cacheErr; err != nil {
		return fmt.Errorf("libcni's cache, which shows whether it has any, cannot be read: %w", err)
	}
	for _, n := range owner.networks {
		end, err := n.Store.BeginReplay(ctx, owner.id, c.LockTimeout)
		if err != nil {
			return err
		}
		defer end()
		check := func(tx *store.Tx) error { return checkUnchanged(tx, n, owner.id) }
		if err := n.Store.Update(ctx, c.LockTimeout, check); err != nil {
			return err
		}
	}
	if err := c.RemoveHostPorts(ctx, report.seen.mappedEntries(owner)); err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	return errors.Join(c.releaseAfterReplay(ctx, ending, by), c.forgetAfterReplay(ctx, owner.ended, by))
}

// mappedEntries leaves out the container's other networks. The run holds back no ADD there, so
// a DEL could remove the ports of a sandbox that has just started.
func (o *observations) mappedEntries(owner *container) (entries []*CacheEntry) {
	addrs := owner.addresses()
	for _, entry := range o.cache[owner.id] {
		hasName := slices.ContainsFunc(owner.networks, func(n *NetworkReport) bool { return n.name == entry.Network })
		hasAddress := slices.ContainsFunc(entry.Addrs, func(a netip.Addr) bool { return slices.Contains(addrs, a) })
		if entry.HasPortMappings && (hasName || hasAddress) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// checkUnchanged fails unless a container's files and records are those that the survey read.
func checkUnchanged(tx *store.Tx, n *NetworkReport, id store.ContainerID) error {
	if !tx.IsReplaying(id) {
		return fmt.Errorf("cannot write to %s, so a new sandbox of that ID could lose its ports", n.Store.SideDir())
	}
	for _, was := range n.records {
		if was.Owner.ID != id {
			continue
		}
		if now := tx.RecordOf(was.Owner); now == nil || now.Uptime != was.Uptime {
			return errChanged
		}
	}
	// podman may give the container another interface name when it starts again.
	files, err := tx.OfContainer(id)
	if err != nil {
		return err
	}
	isGone := func(f Finding) bool { return f.Owner.ID != id || f.Action == Released }
	surveyed := slices.DeleteFunc(slices.Clone(n.Findings), isGone)
	isNew := func(r store.Reservation) bool { return n.find(r.Addr) == nil || !n.find(r.Addr).Same(r) }
	if len(files) != len(surveyed) || slices.ContainsFunc(files, isNew) {
		return errChanged
	}
	return nil
}

func (c *Collector) releaseAfterReplay(ctx context.Context, ending []findingInNetwork, by eventlog.Actor) error {
	var errs []error
	for i, f := range ending {
		sameAttachment := func(other findingInNetwork) bool { return other.network == f.network && other.Owner == f.Owner }
		end := store.Ending{By: by, Why: f.Reason + "; its host ports were removed first", Pod: f.Pod}
		errs = append(errs, f.network.Store.Update(ctx, c.LockTimeout, func(tx *store.Tx) error {
			released, err := tx.ReleaseAs(end, f.Reservation)
			if released && by != eventlog.ByAdmin && !slices.ContainsFunc(ending[:i], sameAttachment) {
				tx.CountLostDEL(by)
			}
			return err
		}))
	}
	return errors.Join(errs...)
}

// forgetAfterReplay drops the records that were kept only for their ports. The history gets a line,
// since no release will tell of this replay.
func (c *Collector) forgetAfterReplay(ctx context.Context, ended []recordInNetwork, by eventlog.Actor) error {
	var errs []error
	for _, r := range ended {
		errs = append(errs, r.network.Store.Update(ctx, c.LockTimeout, func(tx *store.Tx) error {
			tx.Forget(r.Owner)
			for _, addr := range r.Addresses() {
				tx.Log(eventlog.Event{
					Kind: eventlog.PortsRemoved, By: by, Addr: addr, Owner: r.Owner, Pod: r.Pod,
					Why: "its sandbox and its file were gone",
				})
			}
			return nil
		}))
	}
	return errors.Join(errs...)
}
