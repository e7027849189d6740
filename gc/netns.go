package gc

import (
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/store"
)

// netnsEvidence is about the netns that a reservation was made for.
type netnsEvidence struct {
	presence Presence
	path     string
	found    *Namespace // nil if it is alive but no look has met it
	why      string     // why it is unknown
	// byID is whether the kernel answered for the recorded ID. That answer holds
	// wherever this process's mounts and PIDs are, and no walk of /proc can change it.
	byID bool
	// undecided is whether the ID answers, and only a deeper look can tell for which netns.
	undecided bool
	// dummy is whether the ADD's CNI_NETNS was no netns at all.
	dummy bool
	// elsewhere is whether the ADD ran in another netns than this process does.
	elsewhere bool
	// pathMissing is whether the cache names a netns, and there is none at its path.
	pathMissing bool
}

func (n netnsEvidence) emptyShell() bool {
	return n.presence == Alive && n.found != nil && n.found.PID == 0 && n.found.Link == "" && !n.found.Partial
}

func isProcessPath(netns string) bool { return strings.HasPrefix(netns, "/proc/") }

// cachedNetNS follows any cache entry of a container to its netns, whatever the
// entry's network. Only a path is known. Whatever is there may count for the owner,
// and its absence proves nothing.
func (o *observations) cachedNetNS(id store.ContainerID, olderThanBoot bool) netnsEvidence {
	unknown := netnsEvidence{why: "there is no record of its netns"}
	unclear := false
	for _, entry := range o.cache[id] {
		if entry.NetNS == "" || (olderThanBoot && isProcessPath(entry.NetNS)) { // the PID is some other process's now
			continue
		}
		e := o.followEntry(entry)
		if e.presence == Alive {
			return e
		}
		unknown.pathMissing, unclear = true, unclear || !e.pathMissing
	}
	unknown.pathMissing = unknown.pathMissing && !unclear
	return unknown
}

func (o *observations) followEntry(entry *CacheEntry) netnsEvidence {
	seen := o.kernel.Locate(store.NetNS{Path: entry.NetNS})
	var found *Namespace
	if seen.Presence == Alive {
		if found = o.find(seen.ID, entry.NetNS); found == nil {
			o.needPath(entry.NetNS)
		}
	} else if !isProcessPath(entry.NetNS) {
		// The runtime may have it mounted where this process does not.
		found = o.byPinName[path.Base(entry.NetNS)]
	}
	switch {
	case found != nil && (found.Host || o.pidReused(entry, found)):
		return netnsEvidence{pathMissing: true}
	case found != nil || seen.Presence == Alive:
		return netnsEvidence{presence: Alive, path: entry.NetNS, found: found}
	}
	return netnsEvidence{pathMissing: seen.NoNetNS}
}

// pidReused reports whether a cached /proc path now leads into another sandbox.
func (o *observations) pidReused(entry *CacheEntry, found *Namespace) bool {
	another := func(s *Sandbox) bool { return s.ID != entry.Owner.ID }
	return isProcessPath(entry.NetNS) && slices.ContainsFunc(found.Addrs, func(a netip.Addr) bool {
		return !slices.Contains(entry.Addrs, a) && slices.ContainsFunc(o.reporters[a], another)
	})
}

// recordedNetNS follows a record to its netns.
func (o *observations) recordedNetNS(record *store.Record) netnsEvidence {
	was, here := record.NetNS, o.view.Here
	sameHost := here.Inode == was.SeenFrom.Net && (here.Cookie == was.HostCookie || here.Cookie == 0 || was.HostCookie == 0)
	switch {
	case was.Inode == 0 && !was.HasNSID:
		return netnsEvidence{dummy: true, why: "its CNI_NETNS could not be identified as a netns at ADD"}
	case record.Boot == "" || o.now.Boot == "":
		return netnsEvidence{why: "the boot ID could not be read"}
	case record.Boot != o.now.Boot && (was.Cookie == 0 || isProcessPath(was.Path) || o.kernel.Locate(was).Presence != Alive):
		return netnsEvidence{presence: Gone, path: was.Path}
	case record.Boot != o.now.Boot:
		// No netns outlives a boot, so the two boot IDs are of one kernel. A pod sees the
		// machine's, while a node that is itself a container has its own.
		return netnsEvidence{presence: Alive, path: was.Path}
	case was.HasNSID && sameHost && here.Inode != 0 && o.depth >= HostLinks:
		return o.netnsByID(record)
	}
	e := netnsEvidence{path: was.Path, elsewhere: here.Inode != 0 && !sameHost, why: "its netns cannot be found by its ID from here"}
	if was.Inode == 0 {
		return e
	}
	// A process or a descriptor keeps a netns alive after its path has gone.
	if e.found = o.find(NamespaceID{was.Inode, was.Cookie}, was.Path); e.found != nil {
		e.presence = Alive
		return e
	}
	seen := o.kernel.Locate(was)
	if seen.Presence == Alive {
		o.needPath(was.Path)
	}
	if seen.Presence != Gone || !e.elsewhere {
		e.presence, e.why = seen.Presence, seen.Why
	}
	return e
}

// netnsByID asks which netns has the recorded ID now. The kernel drops an ID only
// when it destroys the netns, but it reuses the IDs that it chose itself.
func (o *observations) netnsByID(record *store.Record) netnsEvidence {
	was, ns := record.NetNS, o.byNSID[record.NetNS.NSID]
	alive, gone := netnsEvidence{presence: Alive, path: was.Path, found: ns, byID: true}, netnsEvidence{presence: Gone, path: was.Path, byID: true}
	if ns == nil {
		return gone
	}
	identified, cookies := was.Inode != 0 && ns.ID.Inode != 0, was.Cookie != 0 && ns.ID.Cookie != 0
	switch {
	case was.NSID >= MinUniqueNSID:
		return alive
	case slices.ContainsFunc(ns.HostLinks, func(l HostLink) bool { return l.Index == was.HostLink }):
		return alive
	case identified && (ns.ID.Inode != was.Inode || (cookies && ns.ID.Cookie != was.Cookie)):
		return gone
	case identified && (cookies || o.kernel.Locate(was).Presence == Alive):
		return alive
	case o.idWasGivenAgain(record):
		return gone
	case !identified && was.Inode != 0 && o.depth < Tasks:
		return netnsEvidence{path: was.Path, byID: true, undecided: true, why: "its netns ID may have been reused"}
	case was.HostLink != 0:
		// Nothing shows that this is the same netns, and the attachment's veth has
		// been destroyed. So whichever netns it is, the attachment is over.
		return gone
	}
	return alive
}

// idWasGivenAgain reports whether a later ADD found record's ID on another netns.
func (o *observations) idWasGivenAgain(record *store.Record) bool {
	newest := o.newestWithNSID[idOf(record.NetNS)]
	// An adopted record's time is a guess, and it may have no inode to compare.
	if newest == nil || newest.Uptime <= record.Uptime || record.Adopted || newest.Adopted {
		return false
	}
	return newest.NetNS.Inode != record.NetNS.Inode || newest.NetNS.Cookie != record.NetNS.Cookie
}

// find returns the netns that is, or may be, the one that was at where.
func (o *observations) find(id NamespaceID, where string) *Namespace {
	for _, ns := range o.byInode[id.Inode] {
		if id.Cookie != 0 && ns.ID.Cookie != 0 {
			if id.Cookie == ns.ID.Cookie {
				return ns
			}
			continue
		}
		// With no cookie, a reused inode looks the same. Runtimes pin each
		// netns under a new name, so only another name tells the two apart.
		sameName := func(pin string) bool { return path.Base(pin) == path.Base(where) }
		if len(ns.Pins) == 0 || ns.Path == where || path.Base(where) == "net" || slices.ContainsFunc(ns.Pins, sameName) {
			return ns
		}
	}
	return nil
}
