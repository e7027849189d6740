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

// A pod with a hostPort leaves a rule that names its address, and only its DEL removes that. Freeing the
// address alone would lead the node's port to the next pod. So the collector replays the DEL, and ADD
// leaves such a leak to the collector.

// errChanged means that a container's files are no longer as the survey found them.
var errChanged = errors.New("its reservations have changed")

// mappedEntries leaves out the container's other networks. The run holds back no ADD there, so
// a DEL could free the address of a sandbox that has just started.
func (o *observations) mappedEntries(owner *container) (entries []*CacheEntry) {
	for _, entry := range o.cache[owner.id] {
		hasName := slices.ContainsFunc(owner.networks, func(n *NetworkReport) bool { return n.name == entry.Network })
		hasAddress := slices.ContainsFunc(entry.Addrs, func(a netip.Addr) bool { return slices.Contains(owner.addrs, a) })
		if entry.HasPortMappings && (hasName || hasAddress) {
			entries = append(entries, entry)
		}
	}
	return entries
}

func (o *observations) hasPortMappings(id store.ContainerID) bool {
	return slices.ContainsFunc(o.cache[id], func(e *CacheEntry) bool { return e.HasPortMappings })
}

// isMappedRecord goes by the boot, since no rule outlives one.
func (o *observations) isMappedRecord(r *store.Record) bool {
	return r.Boot == o.now.Boot && o.hasPortMappings(r.Owner.ID)
}

// noteIfRunning looks for a newer sandbox under an ID that has port mappings, as podman starts one.
func (o *observations) noteIfRunning(id store.ContainerID) {
	if o.hasPortMappings(id) {
		o.running[id] = o.listingOf(id).isLive() || o.cachedNetNS(id, false).mayHaveAPod()
	}
}

// container is all that a report has of one ID.
type container struct {
	id       store.ContainerID
	findings []findingInNetwork
	networks []*NetworkReport
	// addrs are those of its files and its records.
	addrs []netip.Addr
}

// mappedContainers returns those that have port mappings, in the order of the report.
func (r *Report) mappedContainers() (all []*container) {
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
			if f := &n.Findings[j]; r.seen.hasPortMappings(f.Owner.ID) {
				owner := on(n, f.Owner.ID)
				owner.findings = append(owner.findings, findingInNetwork{f, n})
				owner.addrs = append(owner.addrs, f.Addr)
			}
		}
		for _, record := range n.records {
			if r.seen.hasPortMappings(record.Owner.ID) {
				owner := on(n, record.Owner.ID)
				owner.addrs = append(owner.addrs, record.Addresses()...)
			}
		}
	}
	return all
}

// replayMapped frees each chosen reservation that has port mappings, by its container's DEL.
func (c *Collector) replayMapped(ctx context.Context, report *Report, by eventlog.Actor, chosen func(*Finding) bool) {
	for _, owner := range report.mappedContainers() {
		ending := slices.DeleteFunc(slices.Clone(owner.findings), func(a findingInNetwork) bool { return !chosen(a.Finding) })
		if !slices.ContainsFunc(ending, func(a findingInNetwork) bool { return a.mapped }) {
			continue
		}
		mayRun := report.seen.running[owner.id] || len(ending) < len(owner.findings) ||
			slices.ContainsFunc(ending, func(a findingInNetwork) bool { return inUse(a.Finding) })
		note := func(action Action, reason string) {
			for _, a := range ending {
				a.Action, a.Reason, a.mapped = action, a.Reason+reason, true
			}
		}
		switch {
		case mayRun:
			note("", "; it stays, since a host port points to it, and a DEL would also end what else its ID has")
		case c.ReplayDEL == nil:
			note("", "; it stays, since a host port points to it until its DEL")
		case c.DryRun:
			note(WouldRelease, "; its DEL would be replayed, to remove its port mappings")
		default:
			err := c.replay(ctx, report, owner, func() error { return c.releaseAfterDEL(ctx, ending, by) })
			switch {
			case err == nil:
				note(Released, "; its DEL was replayed, to remove its port mappings")
			case errors.Is(err, errChanged):
				note(Changed, "")
			case report.forced:
				note("", "; its DEL failed, so its port mappings are left: "+err.Error())
			default:
				note(Failed, "; a host port points to it, and its DEL failed")
				ending[0].Advice = Advice{Kind: ReleaseWithoutDEL}
				report.errs.Add(fmt.Errorf("replay the DEL of sandbox %s: %w", owner.id, err))
			}
		}
	}
}

// replayStale removes the port mappings of the sandboxes that have ended, and whose files an admin has removed.
func (c *Collector) replayStale(ctx context.Context, report *Report) {
	for _, owner := range report.mappedContainers() {
		mayBeAlive := func(n *NetworkReport) bool {
			return slices.ContainsFunc(n.records, func(r *store.Record) bool {
				isStale := slices.Contains(n.deadWithNoFiles, r) && report.seen.isMappedRecord(r)
				return r.Owner.ID == owner.id && !isStale
			})
		}
		if c.ReplayDEL == nil || len(owner.findings) > 0 || report.seen.running[owner.id] ||
			slices.ContainsFunc(owner.networks, mayBeAlive) {
			continue
		}
		// The DEL removes the cache entry, so the next run forgets a record that is left.
		if err := c.replay(ctx, report, owner, func() error { return nil }); err != nil && !errors.Is(err, errChanged) {
			report.errs.Add(fmt.Errorf("replay the DEL of sandbox %s: %w", owner.id, err))
		}
	}
}

// replay sends a container's DEL and then runs after, unless the container has started again. An ADD
// for its ID either came before, and has changed the files, or waits until both are done.
func (c *Collector) replay(ctx context.Context, report *Report, owner *container, after func() error) error {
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
	if entries := report.seen.mappedEntries(owner); len(entries) > 0 {
		if err := c.ReplayDEL(ctx, entries); err != nil {
			return err
		}
	}
	return after()
}

// checkUnchanged fails unless a container's files and records are those that the survey read.
func checkUnchanged(tx *store.Tx, n *NetworkReport, id store.ContainerID) error {
	if !tx.IsReplaying(id) {
		return fmt.Errorf("cannot write to %s, so a new sandbox of that ID could lose its address", n.Store.SideDir())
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
	surveyed := slices.DeleteFunc(slices.Clone(n.Findings), func(f Finding) bool { return f.Owner.ID != id })
	isNew := func(r store.Reservation) bool { return n.find(r.Addr) == nil || !n.find(r.Addr).Same(r) }
	if len(files) != len(surveyed) || slices.ContainsFunc(files, isNew) {
		return errChanged
	}
	return nil
}

// releaseAfterDEL removes the files that a DEL has left, as flannel's does once it has lost its own.
func (c *Collector) releaseAfterDEL(ctx context.Context, ending []findingInNetwork, by eventlog.Actor) error {
	var errs []error
	for i, a := range ending {
		sameAttachment := func(other findingInNetwork) bool { return other.network == a.network && other.Owner == a.Owner }
		errs = append(errs, a.network.Store.Update(context.WithoutCancel(ctx), c.LockTimeout, func(tx *store.Tx) error {
			if by != eventlog.ByAdmin && !slices.ContainsFunc(ending[:i], sameAttachment) {
				tx.CountLostDEL(by)
			}
			_, err := tx.ReleaseAs(store.Ending{By: by, Why: a.Reason, Pod: a.Pod}, a.Reservation)
			return err
		}))
	}
	return errors.Join(errs...)
}
