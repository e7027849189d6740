package gc

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
)

// leak is one that the runtime confirms, after the deepest look.
func leak() facts {
	return facts{
		sight: sight{depth: kernel.Everything, place: onTheNode}, Reservation: store.Reservation{Record: new(store.Record)},
		age: time.Minute, grace: time.Minute, listing: unlisted, ownership: networkOfRuntime,
	}
}

var gone = netnsFacts{state: netnsGoneByID}

func onInterface() []holder {
	return []holder{{ns: new(kernel.Namespace), Interface: new(kernel.Interface), relation: link.Same}}
}

// Each row starts from a leak and changes one thing.
func TestVerdictTable(t *testing.T) {
	there := func(ns *kernel.Namespace) netnsFacts { return existing("", ns) }
	for _, row := range []struct {
		want   Verdict
		reason string
		advice AdviceKind
		change func(*facts)
	}{
		{Leaked, "does not list", NoAdvice, func(*facts) {}},
		{Leaked, "NOTREADY", NoAdvice, func(f *facts) { f.listing = notReady }},
		{Live, "is READY", NoAdvice, func(f *facts) { f.listing, f.netns = ready, gone }},
		{Live, "running container", NoAdvice, func(f *facts) { f.listing = runsAContainer }},
		{Live, "reports the address", NoAdvice, func(f *facts) { f.reporters, f.ownerKind = []*Sandbox{{}}, noOwner }},
		{Held, "on an interface", NoAdvice, func(f *facts) { f.holders, f.netns = onInterface(), gone }},
		{Held, "on an interface", NoAdvice, func(f *facts) { f.holders, f.runtimeErr = onInterface(), errors.New("down") }},
		{Held, "has a process", NoAdvice, func(f *facts) { f.netns = there(&kernel.Namespace{PID: 1}) }},
		{Held, "has the link", NoAdvice, func(f *facts) { f.netns = there(&kernel.Namespace{InterfaceNote: "eth0"}) }},
		{Held, "still exists", NoAdvice, func(f *facts) { f.netns = there(nil) }},
		{Held, "still exists", NoAdvice, func(f *facts) { f.netns = there(&kernel.Namespace{Partial: true}) }},
		{Held, "still exists", NoAdvice, func(f *facts) { f.netns = there(&kernel.Namespace{HasNSID: true}) }},
		{Held, "veth is still on the host", NoAdvice, func(f *facts) { f.netns = there(&kernel.Namespace{Ending: true, Partial: true}) }},
		{Held, "names the address", NoAdvice, func(f *facts) { f.netns, f.named = gone, []netnsFacts{there(nil)} }},
		{Young, "--grace", NoAdvice, func(f *facts) { f.age, f.netns = time.Minute-1, gone }},
		{Young, "--grace", NoAdvice, func(f *facts) { f.age, f.Record, f.ownerKind, f.era = 0, nil, noOwner, neverUsed }},
		{Young, "during this run", NoAdvice, func(f *facts) { f.age, f.grace, f.settle = 0, 0, settleTime }},
		{Leaked, "netns is gone", NoAdvice, func(f *facts) { f.age, f.grace, f.settle, f.netns = 0, 0, settleTime, gone }},
		{Leaked, "earlier boot", NoAdvice, func(f *facts) { f.age, f.era, f.netns.state = 0, earlierBoot, netnsGoneByBoot }},
		{Leaked, "netns is gone", NoAdvice, func(f *facts) { f.netns, f.ownerKind, f.listing = gone, placeholder, notAsked }},
		{Leaked, "no process and no link", NoAdvice, func(f *facts) { f.netns, f.listing = there(new(kernel.Namespace)), notAsked }},
		{Leaked, "empty", NoAdvice, func(f *facts) { f.ownerKind, f.Record, f.listing = noOwner, nil, notAsked }},
		{Leaked, "earlier boot", NoAdvice, func(f *facts) { f.Record, f.era, f.listing, f.age = nil, earlierBoot, notAsked, 0 }},
		{Held, "has a process", NoAdvice, func(f *facts) { f.Record, f.era, f.netns = nil, earlierBoot, there(&kernel.Namespace{PID: 1}) }},
		{Leaked, "cache entry is missing", NoAdvice, func(f *facts) {
			f.netns.state, f.ownership, f.listing = netnsPathMissing, networkNamedByAdmin, notAsked
		}},
		{Unverified, "no proof", NameNetworkWithoutRuntime, func(f *facts) { f.netns.state, f.listing = netnsPathMissing, notAsked }},
		{Unverified, "no runtime knows", ReleaseIfGone, func(f *facts) { f.ownerKind = runtimeOwner }},
		{Foreign, "not a sandbox ID", ReleaseIfUnneeded, func(f *facts) { f.ownerKind = placeholder }},
		{Unverified, "is the runtime's", NameNetwork, func(f *facts) { f.ownership = networkUnclaimed }},
		{Unverified, "no runtime knows", ReleaseIfGone, func(f *facts) { f.listing, f.ownership = notAsked, networkNamedByAdmin }},
		{Unverified, "evidence is missing: down", NoAdvice, func(f *facts) { f.netns, f.runtimeErr = gone, errors.New("down") }},
		{Unverified, "by hand", NoAdvice, func(f *facts) { f.Junk = errors.New("a FIFO") }},

		{Foreign, "another machine", ReleaseMachine, func(f *facts) { f.maker = anotherMachine }},
		{Unverified, "other machines may use", ReleaseIfGone, func(f *facts) { f.maker, f.Record, f.ownerKind = eitherMachine, nil, noOwner }},

		{"", "", NoAdvice, func(f *facts) { f.subject, f.named = subjectUnreserved, []netnsFacts{gone} }},
		{Held, "names the address", NoAdvice, func(f *facts) {
			f.subject, f.named = subjectUnreserved, []netnsFacts{gone, there(new(kernel.Namespace))}
		}},
		{Unverified, "", NoAdvice, func(f *facts) { f.subject, f.named = subjectUnreserved, []netnsFacts{{state: netnsElsewhere}} }},
		{Held, "on an interface", NoAdvice, func(f *facts) { f.subject, f.holders = subjectUnreserved, onInterface() }},
		{Unverified, "", NoAdvice, func(f *facts) { f.subject, f.holders, f.lookErr = subjectUnreserved, onInterface(), errors.New("down") }},
	} {
		f := leak()
		row.change(&f)
		if got := judge(&f, byCollector); got.verdict != row.want || !strings.Contains(got.reason, row.reason) || got.advice != row.advice {
			t.Errorf("got %+v, want %s (%s) with advice %d", got, row.want, row.reason, row.advice)
		}
	}
}

func TestWhatEachAuthorityMayFree(t *testing.T) {
	for by, want := range map[authority]Verdict{byADD: Unverified, byGCVerb: Leaked, byCollector: Unverified} {
		f := leak()
		f.Record, f.listing = nil, notAsked
		if got := judge(&f, by); got.verdict != want {
			t.Errorf("authority %d: got %+v, want %s", by, got, want)
		}
	}
}

func TestNothingIsFreedBeforeItsDepth(t *testing.T) {
	for name, row := range map[string]struct {
		needs  kernel.Depth
		change func(*facts)
	}{
		"its ID is gone":        {kernel.Pins, func(f *facts) { f.netns = gone }},
		"the same, on macvlan":  {kernel.Tasks, func(f *facts) { f.netns, f.links = gone, []link.Link{{Kind: link.Parent}} }},
		"older than the boot":   {kernel.Tasks, func(f *facts) { f.Record, f.era = nil, earlierBoot }},
		"empty":                 {kernel.Tasks, func(f *facts) { f.Record, f.ownerKind = nil, noOwner }},
		"its path is gone":      {kernel.Everything, func(f *facts) { f.netns.state = netnsGoneByPath }},
		"the runtime's word":    {kernel.Everything, func(f *facts) { f.Record = nil }},
		"its netns seems empty": {kernel.Tasks, func(f *facts) { f.netns.state = netnsEmpty }},
	} {
		for depth := kernel.HostLinks; depth <= kernel.Everything; depth++ {
			f := leak()
			row.change(&f)
			f.depth = depth
			if got := judge(&f, byCollector); got.needs != row.needs || (got.verdict == Leaked) != (depth >= row.needs) {
				t.Errorf("%s, at depth %d: %+v", name, depth, got)
			}
		}
	}
}

// Before Linux 5.14 a netns has no cookie, and its inode is reused at once.
func TestInodeAloneErrsTowardsAlive(t *testing.T) {
	for _, row := range []struct {
		was  string
		pins []string
		same bool
	}{
		{"/var/run/netns/a", []string{"/run/netns/a"}, true},
		{"/run/netns/a", nil, true},
		{"/run/netns/a", []string{"/run/netns/b"}, false},
		{"/proc/9/ns/net", []string{"/run/docker/netns/b"}, true},
	} {
		id := kernel.Identity{Inode: 7}
		seen := observations{lookup: newLookup(kernel.View{Namespaces: []kernel.Namespace{{ID: id, Pins: row.pins}}})}
		if same := seen.find(id, row.was) != nil; same != row.same {
			t.Errorf("%+v: %t", row, same)
		}
	}
}

// The kernel keeps such a veth for milliseconds, so no test can hold it there.
func TestNetNSIsNotGoneWhileItsVethIsOnTheHost(t *testing.T) {
	ending := kernel.Namespace{Ending: true, Partial: true, HostLinks: []kernel.HostLink{{Index: 7}}}
	for hostLink, wantGone := range map[int32]bool{7: false, 8: true, 0: false} {
		o := observations{lookup: newLookup(kernel.View{Namespaces: []kernel.Namespace{ending}})}
		if got := o.netnsByNSID(&store.Record{NetNS: store.NetNS{HasNSID: true, HostLink: hostLink}}); got.isGone() != wantGone {
			t.Errorf("with the veth %d: %+v", hostLink, got)
		}
	}
}

// host-local's DEL leaves our record, and the sandbox's ID and its netns ID may both come again.
func TestRecordClaimsNothingUntilItsNetNSIsKnown(t *testing.T) {
	f := leak()
	f.subject, f.depth, f.listing, f.netns.state = subjectClaim, kernel.HostLinks, ready, netnsUndecided
	f.holders = onInterface()
	if got := judge(&f, byCollector); got.verdict != "" || got.needs <= f.depth {
		t.Errorf("got %+v, want no verdict and a deeper look", got)
	}
}
