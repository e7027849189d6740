package gc

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// authority is who wants a ruling. It says what besides proof may free an address.
type authority uint8

const (
	byADD       authority = iota // ADD, which has no runtime to ask
	byGCVerb                     // the runtime has said that it knows none of the owners
	byCollector                  // a runtime's list, where there is a runtime
	byAdmin                      // release, which may free an address of any verdict
	byTeardown                   // release --teardown, and the last look before any teardown
)

// inPlugin reports whether the runtime started this process, which therefore sees what the runtime sees.
func (a authority) inPlugin() bool { return a == byADD || a == byGCVerb }

// mayOverrule reports whether it may free an address that is not leaked.
func (a authority) mayOverrule() bool { return a == byAdmin || a == byTeardown }

// subject is what a ruling is about.
type subject uint8

const (
	subjectReservation subject = iota
	subjectUnreserved
	subjectClaim // a record, a cache entry or the runtime says that a sandbox has an address that is not reserved for it
	subjectConflict
)

// ownerKind is what the text in a reservation's file looks like.
type ownerKind uint8

const (
	criOwner     ownerKind = iota // 64 hex digits
	runtimeOwner                  // another runtime's ID, or any that libcni's cache has
	placeholder                   // probably text that an admin wrote
	noOwner                       // the file is empty, as after a power cut
)

// era is the boot in which a sandbox had the address.
type era uint8

const (
	thisBoot era = iota
	earlierBoot
	neverUsed // the file is empty
)

// listing is what the runtime says of an owner.
type listing uint8

const (
	notAsked listing = iota
	unlisted
	notReady
	runsAContainer
	ready
)

func (l listing) isLive() bool { return l == ready || l == runsAContainer }

// ownership is whose a network is known to be.
type ownership uint8

const (
	networkUnclaimed ownership = iota
	networkOfRuntime
	networkNamedByAdmin
)

// sight is how well the survey could see. It is the same for all its rulings.
type sight struct {
	// depth is that of the deepest look that met no error, and lookErr the error of a deeper one.
	depth               kernel.Depth
	lookErr, runtimeErr error
	place               place
	// placeErr says why the place is the wrong one.
	placeErr error
	// unlistable is a netns whose addresses could not all be listed, and that nothing ties to a sandbox.
	unlistable *kernel.Namespace
}

// facts is all that is known about the subject of one ruling.
type facts struct {
	sight
	subject subject
	// Reservation is the file, or the address and the claimant.
	store.Reservation
	pod       store.Pod
	ownerKind ownerKind
	era       era
	maker     maker
	// olderThanKernel is whether the file's mtime lies before this boot.
	olderThanKernel bool
	// age is the reservation's. Below grace it is freed only if it is from an earlier boot. Below settle, only proof frees it.
	age, grace, settle time.Duration
	ownership          ownership
	// links are the network's.
	links   []link.Link
	listing listing
	// netns is the owner's.
	netns netnsFacts
	// holders are the interfaces that have the address, and may be on the network's link.
	holders []holder
	// reporters are the READY sandboxes that report the address, and may be on that link.
	reporters []*Sandbox
	// hiddenLink is whether an interface has the address that only a deeper look can put on a link.
	hiddenLink bool
	// named has the netns of each sandbox whose record names the address, and is not the file's.
	named []netnsFacts

	// source is a claim's. rival has the file or an earlier claim, if anything does.
	source claimSource
	rival  *Finding
	// elsewhere is the other networks' reservations of the address.
	elsewhere []*Finding
}

// factsAbout collects what bears on an address of n, whether or not it has a file.
func (o *observations) factsAbout(n *NetworkReport, subject subject, r store.Reservation) facts {
	f := facts{sight: o.sight, subject: subject, Reservation: r, links: n.onHost, listing: o.listingOf(r.Owner.ID)}
	for _, record := range slices.Concat(n.unbound[r.Addr], o.ofNeighbours[r.Addr]) {
		f.named = append(f.named, o.namedBy(n, record))
	}
	f.pod = o.podOf(n, r)
	if subject == subjectReservation || subject == subjectConflict {
		o.addFileFacts(n, &f)
	}
	f.holders, f.reporters = o.usersOnLink(n, r.Addr, r.Owner.ID, f.netns.found)
	f.hiddenLink = slices.ContainsFunc(f.holders, holder.hidesItsLink) ||
		slices.ContainsFunc(o.holders[r.Addr], holder.hidesItsLink)
	return f
}

func (o *observations) addFileFacts(n *NetworkReport, f *facts) {
	f.age, f.netns, f.maker = f.Age(o.now), o.netnsOf(n, f.Reservation), o.makerOf(n, f.Owner.ID, f.Record)
	f.olderThanKernel = f.Modified().Before(o.bootTime())
	whole := recordOfCutShort(n, f.Reservation)
	if whole != nil {
		f.netns = o.recordedNetNS(n, whole)
	}
	switch id := f.Owner.ID; {
	case id == "" && f.Junk == nil:
		f.ownerKind = noOwner
	case ident.IsCRI(id), ident.IsCutShort(f.Owner), whole != nil:
		f.ownerKind = criOwner
	case ident.FromRuntime(id) || len(o.cache[id]) > 0:
		f.ownerKind = runtimeOwner
	default:
		f.ownerKind = placeholder
	}
	switch {
	case f.maker != thisMachine:
	case f.ownerKind == noOwner:
		f.era = neverUsed
	case f.Record == nil && f.ownerKind != placeholder && f.olderThanKernel:
		f.era = earlierBoot
	case f.netns.state == netnsGoneByBoot, f.EarlierBoot(o.now) && !f.netns.exists():
		f.era = earlierBoot
	}
}

// recordOfCutShort returns the record of r's address whose ID starts with r's, if a power cut has left no more of that.
func recordOfCutShort(n *NetworkReport, r store.Reservation) *store.Record {
	const fewestBytes = 4 // so that an admin's word is not taken for such a start
	if r.Owner.IfName != "" || len(r.Owner.ID) < fewestBytes {
		return nil
	}
	for _, record := range n.unbound[r.Addr] {
		if record.Owner.ID != r.Owner.ID && strings.HasPrefix(string(record.Owner.ID), string(r.Owner.ID)) {
			return record
		}
	}
	return nil
}

func (o *observations) listingOf(id store.ContainerID) listing {
	switch s := o.sandboxes[id]; {
	case o.sandboxes == nil:
		return notAsked
	case s == nil:
		return unlisted
	case s.Ready:
		return ready
	case s.Running:
		return runsAContainer
	}
	return notReady
}

func (o *observations) podOf(n *NetworkReport, r store.Reservation) store.Pod {
	if s := o.sandboxes[r.Owner.ID]; s != nil && s.Pod.Name != "" {
		return s.Pod
	}
	if r.Record != nil && r.Record.Pod.Name != "" {
		return r.Record.Pod
	}
	if entries := o.cache[r.Owner.ID]; len(entries) > 0 {
		return cmp.Or(o.cached(n.name, r.Owner), entries[0]).Pod
	}
	return store.Pod{}
}

// ownNetNS is the owner's netns. If nothing leads to that, it is the only one that has the address.
func (f *facts) ownNetNS() *kernel.Namespace {
	if f.netns.isUnknown() && len(f.holders) > 0 && f.onlyIn(f.holders[0].ns) {
		return f.holders[0].ns
	}
	return f.netns.found
}

// onlyIn reports whether no netns on the link but ns has the address.
func (f *facts) onlyIn(ns *kernel.Namespace) bool {
	return !slices.ContainsFunc(f.holders, func(h holder) bool { return h.ns != ns })
}

// unreservedAddresses returns those of n that have no file, and that an interface has or a record names.
func (o *observations) unreservedAddresses(n *NetworkReport) (addrs []netip.Addr) {
	for addr := range n.unbound {
		addrs = append(addrs, addr)
	}
	addrs = slices.AppendSeq(addrs, maps.Keys(o.ofNeighbours))
	for addr := range o.holders {
		if n.HandsOut != nil && n.HandsOut.Contains(addr) {
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.DeleteFunc(slices.Compact(addrs), func(a netip.Addr) bool { return n.find(a) != nil })
}
