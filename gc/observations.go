package gc

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// observations is what one survey has learnt so far, arranged for lookup.
type observations struct {
	sight
	questions
	machine store.Machine
	report  *Report
	// now is from before anything was asked, so no age is overstated.
	now store.Instant

	// sandboxes is nil unless the runtime has answered.
	sandboxes map[store.ContainerID]*Sandbox
	// reporters has the READY pod-network sandboxes that report each address.
	reporters map[netip.Addr][]*Sandbox
	cache     map[store.ContainerID][]*CacheEntry
	// reread are the containers whose entries have been read since the last look. cacheErr is why some may be missing.
	reread   Containers
	cacheErr error
	// newestWithNSID has the newest record of this boot for each netns ID.
	newestWithNSID map[recordedID]*store.Record

	// newNetNS is the path of the sandbox that an ADD is for, if this survey is that ADD's.
	newNetNS string
	// ofNeighbours has the records of other networks on that ADD's link, for each address.
	ofNeighbours map[netip.Addr][]*store.Record
	// running has the IDs with port mappings that the runtime or the cache shows a sandbox for.
	running Containers
	// query is what the next look asks for.
	query kernel.Query
	lookup
	// neighbours has the other networks in the targets' data directories, once they were needed.
	neighbours *Report
}

// lookup is the last look's view.
type lookup struct {
	view    kernel.View
	byInode map[uint64][]*kernel.Namespace
	byNSID  map[int32]*kernel.Namespace
	// byPinName has the namespaces that are pinned under each file name.
	byPinName map[string]*kernel.Namespace
	ending    []*kernel.Namespace
	holders   map[netip.Addr][]holder
	// hostLinks has the link of each of the host's interfaces, by name.
	hostLinks map[string]link.Link
	// reservations is built by reservationsOf.
	reservations map[netip.Addr][]findingInNetwork
}

// recordedID is a netns ID with the netns in which it is valid.
type recordedID struct {
	host kernel.Identity
	nsid int32
}

func idOf(ns store.NetNS) recordedID {
	return recordedID{kernel.Identity{Inode: ns.SeenFrom.Net, Cookie: ns.HostCookie}, ns.NSID}
}

func (c *Collector) newObservations(report *Report, s scope) *observations {
	o := &observations{
		report: report, now: c.now(), machine: c.Kernel.Machine(), newNetNS: s.newSandbox,
		cache: make(map[store.ContainerID][]*CacheEntry, len(c.Cache)), newestWithNSID: map[recordedID]*store.Record{},
		ofNeighbours: map[netip.Addr][]*store.Record{}, running: Containers{}, reread: Containers{},
	}
	o.wantNeighbours = !s.by.inPlugin() // reports say whether a data directory is shared
	if s.newSandbox != "" {
		o.needPath(s.newSandbox)
	}
	o.addCacheEntries(c.Cache)
	for _, record := range s.neighbourRecords {
		for _, addr := range record.Addresses() {
			o.ofNeighbours[addr] = append(o.ofNeighbours[addr], record)
		}
	}
	o.noteNSIDs(s.neighbourRecords)
	for _, n := range report.Networks {
		o.noteNSIDs(n.records)
	}
	slices.Sort(o.query.NSIDs)
	o.query.NSIDs = slices.Compact(o.query.NSIDs)
	return o
}

// noteNSIDs has every look ask for the netns IDs that this boot's records name.
func (o *observations) noteNSIDs(records []*store.Record) {
	for _, record := range records {
		if !record.NetNS.HasNSID || record.Boot != o.now.Boot {
			continue
		}
		o.query.NSIDs = append(o.query.NSIDs, record.NetNS.NSID)
		if newest := o.newestWithNSID[idOf(record.NetNS)]; newest == nil || newest.Uptime < record.Uptime {
			o.newestWithNSID[idOf(record.NetNS)] = record
		}
	}
}

// answerQuestions gathers what the last pass lacked, and reports whether it lacked anything.
func (o *observations) answerQuestions(k Kernel) bool {
	asked := o.atRecordedPath.gather(func(r *store.Record) kernel.Sighting { return k.Locate(r.NetNS) })
	asked += o.atCachedPath.gather(func(path string) kernel.Sighting { return k.Locate(store.NetNS{Path: path}) })
	asked += o.madeSince.gather(func(f fileOf) bool { return f.network.Has(f.addr) })
	asked += o.justReleased.gather(func(f fileOf) bool { return f.network.ReleasedWithin(recentRelease, f.addr, f.id) })
	if o.wantNeighbours && o.neighbours == nil {
		o.neighbours, o.reservations = o.readNeighbours(), nil
		o.findNetworksLinks()
		o.findSharing()
		asked++
	}
	return asked > 0
}

func (o *observations) askRuntime(ctx context.Context, runtime Runtime) {
	list, err := runtime.Sandboxes(ctx)
	if err != nil {
		o.runtimeErr = err
		return
	}
	o.sandboxes = make(map[store.ContainerID]*Sandbox, len(list))
	o.reporters = map[netip.Addr][]*Sandbox{}
	for i := range list {
		s := &list[i]
		if twin := o.sandboxes[s.ID]; twin != nil && (twin.Ready || (twin.Running && !s.Ready)) {
			continue // two sockets lead to one runtime, so keep the answer that shows more life
		}
		o.sandboxes[s.ID] = s
		if s.Ready && !s.HostNetwork {
			for _, a := range s.Addrs {
				o.reporters[a] = append(o.reporters[a], s)
			}
		}
	}
}

// look asks the kernel. Once a look has failed, no later one proves absence, but each still shows what is in use.
func (o *observations) look(ctx context.Context, k Kernel, depth kernel.Depth) {
	isFirst := o.query.Depth == 0
	o.query.Depth = depth
	clear(o.reread)
	view, err := k.Look(ctx, o.query)
	if err != nil && o.lookErr == nil {
		o.lookErr = fmt.Errorf("the namespace scan is incomplete: %w", err)
	}
	switch {
	case o.lookErr == nil:
		o.depth, o.lookup = depth, newLookup(view)
	case isFirst:
		o.lookup = newLookup(view)
	default:
		o.noteGivenInterfaces(view)
	}
	o.findNetworksLinks()
}

// noteGivenInterfaces keeps what a look that failed in part saw from inside the namespaces that it could open.
func (l lookup) noteGivenInterfaces(view kernel.View) {
	for _, opened := range view.Namespaces {
		known := l.byNSID[opened.NSID]
		if !opened.HasNSID || known == nil {
			continue
		}
		for _, seen := range opened.Interfaces {
			at := slices.IndexFunc(known.Interfaces, func(i kernel.Interface) bool { return i.Index == seen.Index })
			if at >= 0 && seen.Given {
				known.Interfaces[at].Given, known.Interfaces[at].Link = true, seen.Link
			}
		}
	}
}

// allNetworks returns the targets, and their neighbours if those have been read.
func (o *observations) allNetworks() (all []*NetworkReport) {
	for _, report := range []*Report{o.report, cmp.Or(o.neighbours, new(Report))} {
		for i := range report.Networks {
			all = append(all, &report.Networks[i])
		}
	}
	return all
}

// needPath asks that the next look include the netns at path.
func (o *observations) needPath(path string) {
	if !slices.Contains(o.query.Paths, path) {
		o.query.Paths = append(o.query.Paths, path)
	}
}

func newLookup(view kernel.View) lookup {
	l := lookup{
		view: view, byInode: map[uint64][]*kernel.Namespace{}, byNSID: map[int32]*kernel.Namespace{},
		byPinName: map[string]*kernel.Namespace{}, holders: map[netip.Addr][]holder{},
		hostLinks: map[string]link.Link{},
	}
	for i := range view.Namespaces {
		ns := &view.Namespaces[i]
		if ns.ID.Inode != 0 {
			l.byInode[ns.ID.Inode] = append(l.byInode[ns.ID.Inode], ns)
		}
		if ns.HasNSID {
			l.byNSID[ns.NSID] = ns
		}
		if ns.Ending {
			l.ending = append(l.ending, ns)
		}
		for _, pin := range ns.Pins {
			l.byPinName[path.Base(pin)] = ns
		}
		if ns.Interfaces == nil {
			ns.Interfaces = []kernel.Interface{{Addrs: ns.Addrs}}
		}
		for j, iface := range ns.Interfaces {
			if ns.Host && iface.Name != "" {
				l.hostLinks[iface.Name] = iface.Link
			}
			for _, a := range iface.Addrs {
				l.holders[a] = append(l.holders[a], holder{ns: ns, Interface: &ns.Interfaces[j]})
			}
		}
	}
	return l
}

// has reports whether some netns that passes the test has addr.
func (l lookup) has(addr netip.Addr, test func(*kernel.Namespace) bool) bool {
	return slices.ContainsFunc(l.holders[addr], func(h holder) bool { return test(h.ns) })
}

// bootTime is the earlier of what the clock implies and a timestamp made at boot.
// So if the clock has been stepped, fewer files seem older than this boot.
func (o *observations) bootTime() time.Time {
	implied := o.now.Wall.Add(-o.now.Uptime)
	if o.view.BootStamp.IsZero() || implied.Before(o.view.BootStamp) {
		return implied
	}
	return o.view.BootStamp
}
