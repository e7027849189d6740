package gc

import (
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/store"
)

// netnsState is what has become of the netns that an address was given to.
type netnsState uint8

const (
	netnsUnknown     netnsState = iota // nothing leads to it
	netnsDummy                         // the ADD's CNI_NETNS was no netns at all
	netnsGoneByID                      // its ID is gone, which holds wherever our mounts and PIDs are
	netnsGoneByBoot                    // the machine has booted since
	netnsGoneByPath                    // its path has gone, but a process or a descriptor may keep it
	netnsPathMissing                   // the cache names a path, and no netns is there
	netnsElsewhere                     // the ADD ran in another netns than this process does
	netnsUndecided                     // its ID answers, and only a deeper look can tell for which netns
	netnsEmpty                         // it is there, with no interface and no process
	netnsUnopened                      // it is there, and only from inside could it be seen to be empty
	netnsAlive
)

// netnsFacts is about the netns that a reservation was made for.
type netnsFacts struct {
	state netnsState
	path  string
	// found is nil if no look has met it.
	found *kernel.Namespace
	// why says why it is unknown, and owner names its sandbox.
	why, owner string
	// age is that of the record that leads to it, where that is not the file's own.
	age time.Duration
}

func (n netnsFacts) isGone() bool {
	return n.state == netnsGoneByID || n.state == netnsGoneByBoot || n.state == netnsGoneByPath
}

// mayHaveAPod reports whether the netns is there, and has not been seen to be empty.
func (n netnsFacts) mayHaveAPod() bool { return n.state == netnsAlive || n.state == netnsUnopened }

func (n netnsFacts) exists() bool    { return n.mayHaveAPod() || n.state == netnsEmpty }
func (n netnsFacts) mayExist() bool  { return !n.isGone() && n.state != netnsDummy }
func (n netnsFacts) isUnknown() bool { return !n.isGone() && !n.exists() }

func (n netnsFacts) describe() string {
	its := strings.TrimSpace("its netns " + n.path)
	switch {
	case !n.exists():
		return n.why
	case n.state == netnsEmpty:
		return its + " has no process and no link"
	case n.found != nil && n.found.Ending:
		return its + " may be the one that is ending, whose veth is still on the host"
	case n.found != nil && n.found.InterfaceNote != "":
		return its + " still has the link " + n.found.InterfaceNote
	case n.found != nil && n.found.PID != 0:
		return its + " still has a process"
	}
	return its + " still exists"
}

// existing describes a netns that is there. ns is nil if no look has met it.
func existing(path string, ns *kernel.Namespace) netnsFacts {
	state := netnsEmpty
	switch {
	case ns == nil || ns.PID != 0 || ns.InterfaceNote != "" || ns.Partial:
		state = netnsAlive
	case ns.HasNSID && ns.Path == "":
		state = netnsUnopened
	}
	return netnsFacts{state: state, path: path, found: ns}
}

func isProcessPath(netns string) bool { return strings.HasPrefix(netns, "/proc/") }

// netnsOf follows a reservation's record, and failing that libcni's cache.
func (o *observations) netnsOf(n *NetworkReport, r store.Reservation) netnsFacts {
	if r.Record == nil {
		return o.cachedNetNS(r.Owner.ID, r.Modified().Before(o.bootTime()))
	}
	recorded := o.recordedNetNS(n, r.Record)
	if recorded.isUnknown() && recorded.state != netnsUndecided {
		if cached := o.cachedNetNS(r.Owner.ID, false); cached.exists() {
			return cached
		}
	}
	return recorded
}

// cachedNetNS follows any cache entry of a container to its netns, whatever the
// entry's network. Only a path is known. Whatever is there may count for the owner,
// and its absence proves nothing.
func (o *observations) cachedNetNS(id store.ContainerID, olderThanBoot bool) netnsFacts {
	followed, missing := 0, 0
	for _, entry := range o.cache[id] {
		if entry.NetNS == "" || (olderThanBoot && isProcessPath(entry.NetNS)) { // the PID is some other process's now
			continue
		}
		netns := o.followEntry(entry)
		if netns.exists() {
			return netns
		}
		followed++
		if netns.state == netnsPathMissing {
			missing++
		}
	}
	unknown := netnsFacts{why: "there is no record of its netns"}
	if missing > 0 && missing == followed {
		unknown.state = netnsPathMissing
	}
	return unknown
}

func (o *observations) followEntry(entry *CacheEntry) netnsFacts {
	seen := o.atCachedPath.get(entry.NetNS)
	var found *kernel.Namespace
	if seen.Presence == kernel.Alive {
		found = o.find(seen.ID, entry.NetNS)
		if found == nil {
			o.needPath(entry.NetNS)
		}
	} else if !isProcessPath(entry.NetNS) {
		// The runtime may have it mounted where this process does not.
		found = o.byPinName[path.Base(entry.NetNS)]
	}
	switch {
	case found != nil && (found.Host || o.pidReused(entry, found)), found == nil && seen.NoNetNS:
		return netnsFacts{state: netnsPathMissing}
	case found != nil || seen.Presence == kernel.Alive:
		return existing(entry.NetNS, found)
	}
	return netnsFacts{}
}

// pidReused reports whether a cached /proc path now leads into another sandbox.
func (o *observations) pidReused(entry *CacheEntry, found *kernel.Namespace) bool {
	another := func(s *Sandbox) bool { return s.ID != entry.Owner.ID }
	return isProcessPath(entry.NetNS) && slices.ContainsFunc(found.Addrs, func(a netip.Addr) bool {
		return !slices.Contains(entry.Addrs, a) && slices.ContainsFunc(o.reporters[a], another)
	})
}

// namedBy is recordedNetNS for a record that is not bound to a file.
func (o *observations) namedBy(n *NetworkReport, record *store.Record) netnsFacts {
	netns := o.recordedNetNS(n, record)
	netns.owner = describe(record.Owner.ID, record.Pod)
	netns.age = o.now.Uptime - record.Uptime
	return netns
}

// wasMadeHere reports whether a record's ADD ran in this process's netns, if it ran in this boot.
func (o *observations) wasMadeHere(record *store.Record) bool {
	return o.view.Here.Inode != 0 && mayBeOne(o.view.Here, idOf(record.NetNS).host)
}

// recordedNetNS follows a record to its netns.
func (o *observations) recordedNetNS(n *NetworkReport, record *store.Record) netnsFacts {
	was := record.NetNS
	switch {
	case o.makerOf(n, record.Owner.ID, record) != thisMachine:
		return netnsFacts{why: "its sandbox may be on another machine"}
	case !was.Identified():
		return netnsFacts{state: netnsDummy, why: "its CNI_NETNS could not be identified as a netns at ADD"}
	case record.Boot == "" || o.now.Boot == "":
		return o.aliveOr(record, netnsFacts{why: "the boot ID could not be read"})
	case record.Boot != o.now.Boot:
		// No netns outlives a boot, so if this one is there, the two boot IDs are of one kernel.
		// A pod sees the machine's, while a node that is itself a container has its own.
		if o.isPinnedStill(record) {
			return existing(was.Path, nil)
		}
		return netnsFacts{state: netnsGoneByBoot}
	case was.HasNSID && o.wasMadeHere(record) && o.depth >= kernel.HostLinks:
		return o.netnsByNSID(record)
	}
	return o.aliveOr(record, o.netnsByPath(record))
}

// isPinnedStill reports whether a record's path leads to a netns with its inode and its cookie.
func (o *observations) isPinnedStill(record *store.Record) bool {
	was := record.NetNS
	return was.Cookie != 0 && !isProcessPath(was.Path) && o.atRecordedPath.get(record).Presence == kernel.Alive
}

// aliveOr returns otherwise, unless the netns shows itself alive. A look that failed in part proves
// no death, but what it did see still keeps an address from a second pod.
func (o *observations) aliveOr(record *store.Record, otherwise netnsFacts) netnsFacts {
	was, ns := record.NetNS, o.byNSID[record.NetNS.NSID]
	switch {
	case !otherwise.isUnknown():
	case was.HasNSID && was.HostCookie == o.view.Here.Cookie && ns != nil && isSurely(ns, was):
		return existing(was.Path, ns)
	case o.isPinnedStill(record):
		return existing(was.Path, nil)
	}
	return otherwise
}

// isSurely reports whether ns, which has the recorded ID, cannot have got it after the recorded netns ended.
func isSurely(ns *kernel.Namespace, was store.NetNS) bool {
	return was.NSID >= kernel.MinUniqueNSID || hasHostLink(ns, was.HostLink)
}

func hasHostLink(ns *kernel.Namespace, index int32) bool {
	return slices.ContainsFunc(ns.HostLinks, func(l kernel.HostLink) bool { return l.Index == index })
}

// netnsByPath is for a record of this boot whose netns ID, if it has one, cannot be asked for from here.
func (o *observations) netnsByPath(record *store.Record) netnsFacts {
	was := record.NetNS
	// A process or a descriptor keeps a netns alive after its path has gone.
	if found := o.find(kernel.Identity{Inode: was.Inode, Cookie: was.Cookie}, was.Path); found != nil {
		return existing(was.Path, found)
	}
	seen := kernel.Sighting{Why: "its netns cannot be found by its ID from here"}
	if was.Inode != 0 {
		seen = o.atRecordedPath.get(record)
	}
	madeElsewhere := o.view.Here.Inode != 0 && !o.wasMadeHere(record)
	switch {
	case seen.Presence == kernel.Alive:
		o.needPath(was.Path)
		return existing(was.Path, nil)
	case madeElsewhere && !o.hostHasEnded(record):
		return netnsFacts{state: netnsElsewhere, why: "its ADD ran in another network namespace"}
	case madeElsewhere, seen.Presence == kernel.Gone:
		return netnsFacts{state: netnsGoneByPath}
	}
	return netnsFacts{why: seen.Why}
}

// hostHasEnded reports whether the netns in which an ADD ran is no more, as after a restart of a rootless
// engine or of a node that is a container. Its bridges and veths have gone with it.
func (o *observations) hostHasEnded(record *store.Record) bool {
	was, host := record.NetNS, idOf(record.NetNS).host
	if withInode := o.byInode[host.Inode]; len(withInode) > 0 {
		// The kernel gives an inode to a new netns only once it has destroyed the old one.
		return !mayBeOne(withInode[0].ID, host)
	}
	// Only a walk that covers the ADD's own processes would have found it.
	nodeRestarted := was.Machine == o.machine && was.SeenFrom.PID != kernel.InitialPIDNamespace &&
		record.Uptime < o.view.InitStarted
	coversThem := !o.view.InContainer || o.view.PIDNamespace == was.SeenFrom.PID || nodeRestarted
	return coversThem && o.place == onTheNode && o.depth == kernel.Everything
}

// mayBeOne goes by the inode alone where a cookie is missing. The kernel reuses inodes.
func mayBeOne(a, b kernel.Identity) bool {
	return a.Inode == b.Inode && (a.Cookie == b.Cookie || a.Cookie == 0 || b.Cookie == 0)
}

// netnsByNSID asks which netns has the recorded ID now. The kernel drops an ID only
// when it destroys the netns, but it reuses the IDs that it chose itself.
func (o *observations) netnsByNSID(record *store.Record) netnsFacts {
	was, ns := record.NetNS, o.byNSID[record.NetNS.NSID]
	// A netns answers ARP for as long as its veth is there. Under ptp, the record cannot say which that is.
	for _, ending := range o.ending {
		if hasHostLink(ending, was.HostLink) || (was.HostLink == 0 && ns == nil) {
			return existing(was.Path, ending)
		}
	}
	if ns == nil {
		return netnsFacts{state: netnsGoneByID}
	}
	hasInodes := was.Inode != 0 && ns.ID.Inode != 0
	hasCookies := was.Cookie != 0 && ns.ID.Cookie != 0
	switch {
	case isSurely(ns, was):
		return existing(was.Path, ns)
	case hasInodes && !mayBeOne(ns.ID, kernel.Identity{Inode: was.Inode, Cookie: was.Cookie}):
		return netnsFacts{state: netnsGoneByID}
	case hasInodes && (hasCookies || o.atRecordedPath.get(record).Presence == kernel.Alive):
		return existing(was.Path, ns)
	case o.idWasGivenAgain(record):
		return netnsFacts{state: netnsGoneByID}
	case !hasInodes && was.Inode != 0 && o.depth < kernel.Tasks:
		return netnsFacts{state: netnsUndecided, why: "its netns ID may have been reused"}
	case was.HostLink != 0:
		// Nothing shows that this is the same netns, and the attachment's veth has
		// been destroyed. So whichever netns it is, the attachment is over.
		return netnsFacts{state: netnsGoneByID}
	}
	return existing(was.Path, ns)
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
func (o *observations) find(id kernel.Identity, where string) *kernel.Namespace {
	sameName := func(pin string) bool { return path.Base(pin) == path.Base(where) }
	for _, ns := range o.byInode[id.Inode] {
		// With no cookie, a reused inode looks the same. Runtimes pin each
		// netns under a new name, so only another name tells the two apart.
		byName := len(ns.Pins) == 0 || ns.Path == where || path.Base(where) == "net" ||
			slices.ContainsFunc(ns.Pins, sameName)
		if mayBeOne(id, ns.ID) && (byName || (id.Cookie != 0 && ns.ID.Cookie != 0)) {
			return ns
		}
	}
	return nil
}
