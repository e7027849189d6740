package gc

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/store"
)

// testimony is what the witnesses said at one time, arranged for lookup.
type testimony struct {
	kernel Kernel
	// now is from before any witness spoke, so no age is overstated.
	now   store.Instant
	doubt error

	runtimeAsked bool
	sandboxes    map[store.ContainerID]*Sandbox
	reporters    map[netip.Addr][]*Sandbox

	byInode map[uint64][]*Namespace
	holders map[netip.Addr][]*Namespace

	cache map[store.ContainerID][]*CacheEntry
}

func newTestimony(kernel Kernel, now store.Instant, cache []CacheEntry) *testimony {
	t := &testimony{kernel: kernel, now: now, cache: make(map[store.ContainerID][]*CacheEntry, len(cache))}
	for i := range cache {
		id := cache[i].Owner.ID
		t.cache[id] = append(t.cache[id], &cache[i])
	}
	return t
}

func (t *testimony) askRuntime(ctx context.Context, runtime Runtime) {
	list, err := runtime.Sandboxes(ctx)
	if err != nil {
		t.doubt = errors.Join(t.doubt, err)
		return
	}
	t.runtimeAsked = true
	t.sandboxes = make(map[store.ContainerID]*Sandbox, len(list))
	t.reporters = map[netip.Addr][]*Sandbox{}
	for i := range list {
		s := &list[i]
		if twin := t.sandboxes[s.ID]; twin != nil && (twin.Ready || (twin.Running && !s.Ready)) {
			continue // two sockets of one runtime: keep the livelier answer
		}
		t.sandboxes[s.ID] = s
		if s.Ready && !s.HostNetwork {
			for _, a := range s.Addrs {
				t.reporters[a] = append(t.reporters[a], s)
			}
		}
	}
}

func (t *testimony) askKernel(ctx context.Context) {
	found, err := t.kernel.Scan(ctx)
	if err != nil {
		t.doubt = errors.Join(t.doubt, fmt.Errorf("the namespace scan is incomplete: %w", err))
	}
	t.byInode = make(map[uint64][]*Namespace, len(found))
	t.holders = map[netip.Addr][]*Namespace{}
	for i := range found {
		ns := &found[i]
		t.byInode[ns.ID.Inode] = append(t.byInode[ns.ID.Inode], ns)
		for _, a := range ns.Addrs {
			if !slices.Contains(t.holders[a], ns) {
				t.holders[a] = append(t.holders[a], ns)
			}
		}
	}
}

// cached returns libcni's entry for a reservation's owner, or nil.
func (t *testimony) cached(network store.Network, owner store.Owner) *CacheEntry {
	for _, entry := range t.cache[owner.ID] {
		if entry.Network == network && owner.Covers(entry.Owner) {
			return entry
		}
	}
	return nil
}

func (t *testimony) about(network store.Network, r store.Reservation) evidence {
	return evidence{
		owner: r.Owner, junk: r.Junk, age: r.Age(t.now), earlierBoot: r.EarlierBoot(t.now), doubt: t.doubt,
		runtimeAsked: t.runtimeAsked, sandbox: t.sandboxes[r.Owner.ID], reportedBy: first(t.reporters[r.Addr]),
		netns: t.netns(r.Record, t.cached(network, r.Owner)), heldIn: first(t.holders[r.Addr]),
	}
}

func first[T Sandbox | Namespace](list []*T) *T {
	if len(list) == 0 {
		return nil
	}
	return list[0]
}

// netns follows a record, else a cache entry, to the netns that it names.
func (t *testimony) netns(record *store.Record, entry *CacheEntry) netnsEvidence {
	switch {
	case record != nil:
		return t.recordedNetNS(record)
	case entry != nil && entry.NetNS != "":
		// Only a path is known. Whatever is there may count for the owner, and
		// its absence shows nothing.
		if seen := t.kernel.Locate(store.NetNS{Path: entry.NetNS}); seen.Presence == Alive {
			if found := t.find(seen.ID, entry.NetNS); found == nil || (!found.Host && !t.pidReused(entry, found)) {
				return netnsEvidence{presence: Alive, path: entry.NetNS, found: found}
			}
		}
	}
	return netnsEvidence{why: "there is no record of its netns"}
}

// pidReused reports whether a cached /proc path now leads into another sandbox.
func (t *testimony) pidReused(entry *CacheEntry, found *Namespace) bool {
	another := func(s *Sandbox) bool { return s.ID != entry.Owner.ID }
	return strings.HasPrefix(entry.NetNS, "/proc/") && slices.ContainsFunc(found.Addrs, func(a netip.Addr) bool {
		return !slices.Contains(entry.Addrs, a) && slices.ContainsFunc(t.reporters[a], another)
	})
}

func (t *testimony) recordedNetNS(record *store.Record) netnsEvidence {
	was := record.NetNS
	switch {
	case was.Inode == 0:
		return netnsEvidence{why: "its CNI_NETNS could not be identified as a netns at ADD"}
	case record.Boot == "" || t.now.Boot == "":
		return netnsEvidence{why: "the boot ID could not be read"}
	case record.Boot != t.now.Boot:
		return netnsEvidence{presence: Gone, path: was.Path}
	}
	// A process or a descriptor keeps a netns alive after its path has gone.
	if found := t.find(NamespaceID{was.Inode, was.Cookie}, was.Path); found != nil {
		return netnsEvidence{presence: Alive, path: was.Path, found: found}
	}
	seen := t.kernel.Locate(was)
	return netnsEvidence{presence: seen.Presence, path: was.Path, why: seen.Why}
}

// find returns the scanned netns that is, or may be, the one that was at where.
func (t *testimony) find(id NamespaceID, where string) *Namespace {
	for _, ns := range t.byInode[id.Inode] {
		if id.Cookie != 0 && ns.ID.Cookie != 0 {
			if id.Cookie == ns.ID.Cookie {
				return ns
			}
			continue
		}
		// With no cookie, a reused inode looks the same. Runtimes pin each
		// netns under a new name, so only another name tells the two apart.
		sameName := func(pin string) bool { return path.Base(pin) == path.Base(where) }
		if len(ns.Pins) == 0 || path.Base(where) == "net" || slices.ContainsFunc(ns.Pins, sameName) {
			return ns
		}
	}
	return nil
}

// checkSight doubts a scan that met the netns of no running pod. Such a process
// is shut in namespaces of its own, and every address would look unused to it.
func (t *testimony) checkSight(records []*store.Record) {
	pods := 0
	for _, s := range t.sandboxes {
		if !s.Ready || s.HostNetwork {
			continue
		}
		pods++
		if slices.ContainsFunc(s.Addrs, func(a netip.Addr) bool { return len(t.holders[a]) > 0 }) ||
			slices.ContainsFunc(t.cache[s.ID], func(e *CacheEntry) bool { return t.netns(nil, e).presence == Alive }) {
			return
		}
	}
	for _, record := range records {
		if s := t.sandboxes[record.Owner.ID]; s != nil && s.Ready && t.netns(record, nil).presence == Alive {
			return
		}
	}
	if pods > 0 {
		t.doubt = errors.Join(t.doubt, fmt.Errorf("the runtime has %d READY pods, and this process can see the netns of none; run it in the host's network, PID and mount namespaces", pods))
	}
}
