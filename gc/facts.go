package gc

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// authority is who wants a ruling. It says what besides proof may free an address.
type authority uint8

const (
	byProof     authority = iota // ADD, which has no runtime to ask
	byGCVerb                     // the runtime has said that it knows none of the owners
	byCollector                  // a runtime's list, where there is a runtime
	byAdmin                      // release, which may free an address of any verdict
	byTeardown                   // release, which may also remove a sandbox that has no process
)

// inPlugin reports whether the runtime started this process, which therefore sees what the runtime sees.
func (a authority) inPlugin() bool { return a <= byGCVerb }

// subject is what a ruling is about.
type subject uint8

const (
	aReservation subject = iota
	anUnreservedAddress
	aClaim // a record, a cache entry or the runtime says that a sandbox has an address that is not reserved for it
	theUsers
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

// ownership is whose a network is known to be.
type ownership uint8

const (
	anyones ownership = iota
	theRuntimes
	namedByAdmin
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
	// age is the reservation's. Below grace nothing frees it, and below settle only proof does.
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
	// named is the netns of the liveliest sandbox whose record names the address, and is not the file's.
	named netnsFacts

	// source is a claim's. rival has the file or an earlier claim, if anything does.
	source claimSource
	rival  *Finding
	// elsewhere is the other networks' reservations of the address.
	elsewhere []*Finding
}

// factsAbout collects what bears on an address of n, whether or not it has a file.
func (o *observations) factsAbout(n *NetworkReport, subject subject, r store.Reservation) facts {
	f := facts{sight: o.sight, subject: subject, Reservation: r, links: n.onHost, listing: o.listingOf(r.Owner.ID)}
	f.named.state = netnsDummy
	for _, record := range n.unbound[r.Addr] {
		netns := o.namedBy(record)
		if netns.state > f.named.state || (netns.state == f.named.state && netns.age < f.named.age) {
			f.named = netns
		}
	}
	f.pod = o.podOf(n, r)
	if subject != anUnreservedAddress && subject != aClaim {
		o.addFileFacts(&f)
	}
	f.holders, f.reporters = o.usersOnLink(n, r.Addr, r.Owner.ID, f.netns.found)
	return f
}

func (o *observations) addFileFacts(f *facts) {
	switch id := f.Owner.ID; {
	case id == "" && f.Junk == nil:
		f.ownerKind = noOwner
	case ident.IsCRI(id):
		f.ownerKind = criOwner
	case ident.FromRuntime(id) || len(o.cache[id]) > 0:
		f.ownerKind = runtimeOwner
	default:
		f.ownerKind = placeholder
	}
	f.age, f.netns = f.Age(o.now), o.netnsOf(f.Reservation)
	switch {
	case f.ownerKind == noOwner:
		f.era = neverUsed
	case f.Record == nil && f.ownerKind != placeholder && f.Modified().Before(o.bootTime()):
		f.era = earlierBoot
	case f.EarlierBoot(o.now) && !f.netns.exists():
		f.era = earlierBoot
	}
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
	} else if r.Record != nil && r.Record.Pod.Name != "" {
		return r.Record.Pod
	} else if entries := o.cache[r.Owner.ID]; len(entries) > 0 {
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
	for addr := range o.holders {
		if n.Pool != nil && n.Pool.Contains(addr) {
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.DeleteFunc(slices.Compact(addrs), func(a netip.Addr) bool { return n.find(a) != nil })
}
