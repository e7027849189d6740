package gc

import (
	"errors"
	"io/fs"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// Verdict is the judgement on an address.
type Verdict string

// The verdicts on reservations. Only Leaked is freed.
const (
	Live       Verdict = "live"
	Held       Verdict = "held"
	Young      Verdict = "young"
	Leaked     Verdict = "leaked"
	Foreign    Verdict = "foreign"
	Unverified Verdict = "unverified"
)

// The findings that run the other way, from a sandbox to the files.
const (
	Missing  Verdict = "missing"
	Conflict Verdict = "conflict"
)

// evidence is all that is known about one reservation.
type evidence struct {
	owner store.Owner
	junk  error
	age   time.Duration
	// recorded is whether it has a record, and cached whether its owner has a cache entry.
	recorded, cached bool
	// earlierBoot is the record's word, and olderThanBoot that of the file's mtime.
	earlierBoot, olderThanBoot bool
	// incompleteErr is set if a witness failed or could not have seen the sandbox.
	// What was seen in use is in use, but absence then proves nothing.
	incompleteErr error

	runtimeAsked bool
	sandbox      *Sandbox // the owner, if it is listed
	reportedBy   *Sandbox // a READY pod-network sandbox with this address
	// runtimesNetwork is whether the network is known to be the asked runtime's.
	runtimesNetwork bool
	// named is whether the admin named the network.
	named bool
	// disowned is whether the runtime called the GC verb and did not list the owner.
	disowned bool

	netns  netnsEvidence
	heldIn *Namespace // a netns with this address on an interface
}

func fromRuntime(id store.ContainerID) bool { return ident.FromRuntime(id) }

// placeholder reports whether the owner is probably text that an admin wrote.
func (e evidence) placeholder() bool { return !fromRuntime(e.owner.ID) && !e.cached }

// emptyFile reports whether the file names no owner, as after a power cut.
func (e evidence) emptyFile() bool { return e.owner.ID == "" && e.junk == nil }

// predatesBoot reports whether the reservation's sandbox ended with an earlier boot.
func (e evidence) predatesBoot() bool {
	return e.earlierBoot || (!e.recorded && e.olderThanBoot && !e.placeholder())
}

// provablyDead is the only ground on which ADD frees an address.
func (e evidence) provablyDead() bool {
	if e.incompleteErr != nil || e.junk != nil || e.heldIn != nil {
		return false
	}
	if e.recorded {
		return e.netns.presence == Gone
	}
	return e.netns.presence != Alive && (e.emptyFile() || e.predatesBoot())
}

// depthToFree is how deep a look must have gone, and found nothing, before a
// reservation that seems to have leaked may be freed.
func (e evidence) depthToFree() Depth {
	switch {
	case e.netns.presence == Alive: // it has no link, but may have a process
		return Tasks
	case e.provablyDead() && (e.netns.byID || e.predatesBoot() || e.emptyFile()):
		return Pins // its own sandbox is dead, but another may have the address
	}
	return Everything
}

// The commands in these reasons lack the network and the address, which
// completeAdvice puts in place of the capitals.
const (
	adviseRelease   = "ipam-gc release ADDRESS"
	adviseNetwork   = "ipam-gc --network NETWORK"
	adviseNoRuntime = "ipam-gc --network NETWORK --no-runtime"
)

// judge is the verdict table. The first row that fits wins.
func judge(e evidence, grace time.Duration) (Verdict, string) {
	switch {
	case e.sandbox != nil && e.sandbox.Ready:
		return Live, "its sandbox is READY"
	case e.sandbox != nil && e.sandbox.Running:
		return Live, "its sandbox has a running container"
	case e.reportedBy != nil:
		return Live, "READY sandbox " + describe(e.reportedBy) + " reports the address"

	case e.heldIn != nil:
		return Held, "the address is on an interface in " + e.heldIn.Where
	case e.netns.presence == Alive && !e.netns.emptyShell():
		return Held, itsNetNS(e.netns) + " " + signOfLife(e.netns.found)

	case errors.Is(e.junk, fs.ErrPermission):
		return Unverified, "the file cannot be read; run as root"
	case e.junk != nil:
		return Unverified, e.junk.Error() + "; if nothing uses the address, remove it by hand"
	case e.age < grace && !e.predatesBoot():
		return Young, "newer than --grace " + grace.String()
	case e.incompleteErr != nil:
		return Unverified, "evidence is missing: " + e.incompleteErr.Error()

	case e.provablyDead() && e.emptyFile():
		return Leaked, "the file is empty"
	case e.provablyDead() && e.predatesBoot():
		return Leaked, "made in an earlier boot, and no netns holds the address"
	case e.provablyDead():
		return Leaked, "its netns is gone, and no netns holds the address"
	case e.netns.emptyShell():
		return Leaked, itsNetNS(e.netns) + " has no process and no link"
	case e.disowned:
		return Leaked, "the runtime's GC call does not list it, and no netns holds the address"

	case e.placeholder():
		return Foreign, "the owner is not a sandbox ID; if it is not needed, run: " + adviseRelease

	case e.runtimeAsked && e.runtimesNetwork && e.sandbox != nil:
		return Leaked, "its sandbox is NOTREADY, and no netns holds the address"
	case e.runtimeAsked && e.runtimesNetwork && ident.IsCRI(e.owner.ID):
		return Leaked, "the runtime does not list its sandbox, and no netns holds the address"
	case !e.runtimeAsked && e.named && e.netns.pathMissing:
		return Leaked, "the netns in its cache entry is missing, and no netns holds the address"

	case e.runtimeAsked && ident.IsCRI(e.owner.ID):
		return Unverified, e.netns.why + ", and nothing shows that this network is the runtime's; if it is, run: " + adviseNetwork
	case e.netns.pathMissing:
		return Unverified, "the netns in its cache entry is missing, which alone is no proof; if this host's containers are all visible from here, run: " + adviseNoRuntime
	default:
		return Unverified, e.netns.why + ", and no runtime knows of it; if its container is gone, run: " + adviseRelease
	}
}

func itsNetNS(n netnsEvidence) string { return strings.TrimSpace("its netns " + n.path) }

func signOfLife(ns *Namespace) string {
	switch {
	case ns != nil && ns.Link != "":
		return "still has the link " + ns.Link
	case ns != nil && ns.PID != 0:
		return "still has a process"
	default:
		return "still exists"
	}
}

// describe names a sandbox as crictl does.
func describe(s *Sandbox) string {
	id := string(s.ID[:min(len(s.ID), 13)])
	if s.Pod.Name == "" {
		return id
	}
	return id + " (" + ident.FullName(s.Pod) + ")"
}
