package gc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// observations is what the witnesses said during one survey, arranged for lookup.
type observations struct {
	kernel Kernel
	// now is from before any witness was asked, so no age is overstated.
	now store.Instant

	runtimeAsked bool
	runtimeErr   error
	sandboxes    map[store.ContainerID]*Sandbox
	// reporters has the READY pod-network sandboxes that report each address.
	reporters map[netip.Addr][]*Sandbox

	cache map[store.ContainerID][]*CacheEntry
	// newestWithNSID has the newest record of this boot for each netns ID.
	newestWithNSID map[recordedID]*store.Record

	// placeErr says why this process might not see the node's sandboxes.
	placeErr error
	// mayBeElsewhere is whether it runs in a container, and nothing shows that to be the node.
	mayBeElsewhere bool
	view           View
	// depth is that of the deepest look that met no error. lookErr is the error of
	// the last look.
	depth   Depth
	lookErr error
	byInode map[uint64][]*Namespace
	byNSID  map[int32]*Namespace
	// byPinName has the namespaces that are pinned under each file name.
	byPinName map[string]*Namespace
	holders   map[netip.Addr][]*Namespace

	// query is the last look's, and next is what judging has since found it needs.
	query, next Query
}

// recordedID is a netns ID with the netns in which it is valid.
type recordedID struct {
	host NamespaceID
	nsid int32
}

func idOf(ns store.NetNS) recordedID {
	return recordedID{NamespaceID{ns.SeenFrom.Net, ns.HostCookie}, ns.NSID}
}

func newObservations(kernel Kernel, now store.Instant, cache []CacheEntry, networks []NetworkReport) *observations {
	o := &observations{
		kernel: kernel, now: now,
		cache: make(map[store.ContainerID][]*CacheEntry, len(cache)), newestWithNSID: map[recordedID]*store.Record{},
	}
	for i := range cache {
		id := cache[i].Owner.ID
		o.cache[id] = append(o.cache[id], &cache[i])
	}
	nsids := map[int32]bool{}
	for _, n := range networks {
		for _, record := range n.records {
			if !record.NetNS.HasNSID || record.Boot != now.Boot {
				continue
			}
			nsids[record.NetNS.NSID] = true
			if newest := o.newestWithNSID[idOf(record.NetNS)]; newest == nil || newest.Uptime < record.Uptime {
				o.newestWithNSID[idOf(record.NetNS)] = record
			}
		}
	}
	o.next = Query{Depth: HostLinks, NSIDs: slices.Sorted(maps.Keys(nsids))}
	return o
}

func (o *observations) askRuntime(ctx context.Context, runtime Runtime) {
	list, err := runtime.Sandboxes(ctx)
	if err != nil {
		o.runtimeErr = err
		return
	}
	o.runtimeAsked = true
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

// look asks the kernel for what judging has found it needs.
func (o *observations) look(ctx context.Context) {
	var err error
	if inspector, ok := o.kernel.(Inspector); ok {
		o.query = o.next
		o.view, err = inspector.Look(ctx, o.query)
	} else {
		o.next.Depth = Everything
		o.query = o.next
		o.view.Namespaces, err = o.kernel.Scan(ctx)
	}
	if err != nil {
		o.lookErr = fmt.Errorf("the namespace scan is incomplete: %w", err)
	} else {
		o.depth = o.query.Depth
	}
	o.index()
}

// lookDeeper makes another look, if judging needs one and none has failed. If this
// one fails, the earlier look still stands for the reservations that it settled.
func (o *observations) lookDeeper(ctx context.Context) bool {
	if o.lookErr != nil || (o.next.Depth == o.query.Depth && len(o.next.Paths) == len(o.query.Paths)) {
		return false
	}
	earlier := o.view
	if o.look(ctx); o.lookErr != nil {
		o.view = earlier
		o.index()
	}
	return true
}

// askForDepth reports whether the last look was deep enough, and if not asks for a deeper
// one. The shallowest that is asked for comes next, so that a walk of /proc that fails
// does not hold back the reservations that needed less.
func (o *observations) askForDepth(depth Depth) bool {
	if depth > o.query.Depth && (o.next.Depth == o.query.Depth || depth < o.next.Depth) {
		o.next.Depth = depth
	}
	return o.depth >= depth
}

// needPath asks that the next look include the netns at path.
func (o *observations) needPath(path string) {
	if _, ok := o.kernel.(Inspector); ok && !slices.Contains(o.next.Paths, path) {
		o.next.Paths = append(o.next.Paths, path)
	}
}

func (o *observations) index() {
	found := o.view.Namespaces
	o.byInode, o.byNSID = make(map[uint64][]*Namespace, len(found)), make(map[int32]*Namespace, len(found))
	o.byPinName, o.holders = map[string]*Namespace{}, map[netip.Addr][]*Namespace{}
	for i := range found {
		ns := &found[i]
		o.byInode[ns.ID.Inode] = append(o.byInode[ns.ID.Inode], ns)
		if ns.HasNSID {
			o.byNSID[ns.NSID] = ns
		}
		for _, pin := range ns.Pins {
			o.byPinName[path.Base(pin)] = ns
		}
		for _, a := range ns.Addrs {
			if !slices.Contains(o.holders[a], ns) {
				o.holders[a] = append(o.holders[a], ns)
			}
		}
	}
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

// checkPlace decides whether not finding a netns is evidence. Seeing some pod's
// address shows nothing: the pod may be our own.
func (o *observations) checkPlace(runtime Runtime, networks []NetworkReport) {
	inspector, ok := o.kernel.(Inspector)
	if !ok {
		o.placeErr = o.checkSight(networks)
	} else if local, ok := runtime.(LocalRuntime); ok && o.runtimeAsked {
		o.placeErr = inspector.CheckPlace(local.PIDs())
	} else if o.placeErr = inspector.CheckPlace(nil); o.placeErr == nil && o.view.InContainer {
		o.placeErr, o.mayBeElsewhere = o.checkNotASandbox(networks), o.mayHaveUplink() && !o.addsRanHere(networks)
	}
	if o.placeErr != nil {
		o.placeErr = fmt.Errorf("%w; run it on the host, or in a pod with hostNetwork and hostPID", o.placeErr)
	}
}

// checkNotASandbox tells a pod from a node that is itself a container.
func (o *observations) checkNotASandbox(networks []NetworkReport) error {
	for _, n := range networks {
		for i := range n.Findings {
			f := &n.Findings[i]
			if fromRuntime(f.Owner.ID) && slices.ContainsFunc(o.holders[f.Addr], func(ns *Namespace) bool { return ns.Host }) {
				return fmt.Errorf("this process runs in the sandbox that has %s", f.Addr)
			}
		}
	}
	return nil
}

// mayHaveUplink reports whether one of our links could lead out to a host, as a container's does.
func (o *observations) mayHaveUplink() bool {
	return slices.ContainsFunc(o.view.Namespaces, func(ns Namespace) bool {
		return slices.ContainsFunc(ns.HostLinks, func(l HostLink) bool { return l.Bridge == 0 })
	})
}

// addsRanHere reports whether some reservation was made in this process's netns: its
// record says so, or one of our links leads to its sandbox.
func (o *observations) addsRanHere(networks []NetworkReport) bool {
	return slices.ContainsFunc(networks, func(n NetworkReport) bool {
		return slices.ContainsFunc(n.records, func(r *store.Record) bool { return r.Boot == o.now.Boot && idOf(r.NetNS).host == o.view.Here }) ||
			slices.ContainsFunc(n.Findings, func(f Finding) bool {
				// The link of a container leads to the host, which may have a gateway's placeholder.
				return fromRuntime(f.Owner.ID) && slices.ContainsFunc(o.holders[f.Addr], func(ns *Namespace) bool { return len(ns.HostLinks) > 0 })
			})
	})
}

// checkSight is all that can be checked of a Kernel that is no Inspector: that it
// shows the netns of at least one READY pod, if there are any.
func (o *observations) checkSight(networks []NetworkReport) error {
	pods := 0
	for _, s := range o.sandboxes {
		if !s.Ready || s.HostNetwork {
			continue
		}
		pods++
		if slices.ContainsFunc(s.Addrs, func(a netip.Addr) bool { return len(o.holders[a]) > 0 }) || o.cachedNetNS(s.ID, false).presence == Alive {
			return nil
		}
	}
	for _, n := range networks {
		for _, record := range n.records {
			if s := o.sandboxes[record.Owner.ID]; s != nil && s.Ready && o.recordedNetNS(record).presence == Alive {
				return nil
			}
		}
	}
	if pods > 0 {
		return errors.New("the runtime has READY pods, and this process can see the netns of none")
	}
	return nil
}

// cached returns libcni's entry for a reservation's owner, or nil.
func (o *observations) cached(network store.Network, owner store.Owner) *CacheEntry {
	for _, entry := range o.cache[owner.ID] {
		if entry.Network == network && owner.Covers(entry.Owner) {
			return entry
		}
	}
	return nil
}

func first[T Sandbox | Namespace | CacheEntry](list []*T) *T {
	if len(list) == 0 {
		return nil
	}
	return list[0]
}
