package gc

import (
	"errors"
	"io/fs"
	"strings"
	"time"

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
	owner       store.Owner
	junk        error
	age         time.Duration
	earlierBoot bool
	// doubt is set if a witness failed. What the others saw in use is in use,
	// but absence proves nothing.
	doubt error

	runtimeAsked bool
	sandbox      *Sandbox // the owner, if it is listed
	reportedBy   *Sandbox // a READY pod-network sandbox with this address
	// runtimesNetwork is whether the network is known to be the asked runtime's.
	runtimesNetwork bool

	netns  netnsEvidence
	heldIn *Namespace // a netns with this address on an interface
}

// netnsEvidence is about the netns that the reservation was made for.
type netnsEvidence struct {
	presence Presence
	path     string
	found    *Namespace // nil if it is alive but the scan did not meet it
	why      string     // why it is unknown
}

func (n netnsEvidence) emptyShell() bool {
	return n.presence == Alive && n.found != nil && n.found.PID == 0 && n.found.Link == ""
}

// provablyDead is the only ground on which the plugin frees an address.
func (e evidence) provablyDead() bool {
	return e.doubt == nil && e.netns.presence == Gone && e.heldIn == nil
}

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
		return Held, "its netns " + e.netns.path + " " + signOfLife(e.netns.found)

	case errors.Is(e.junk, fs.ErrPermission):
		return Unverified, "the file cannot be read; run as root"
	case e.junk != nil:
		return Unverified, e.junk.Error() + "; if nothing uses the address, remove it by hand"
	case e.age < grace && !e.earlierBoot:
		return Young, "newer than --grace " + grace.String()
	case e.doubt != nil:
		return Unverified, "evidence is missing: " + e.doubt.Error()

	case e.provablyDead() && e.earlierBoot:
		return Leaked, "made in an earlier boot, and no netns holds the address"
	case e.provablyDead():
		return Leaked, "its netns is gone, and no netns holds the address"
	case e.netns.emptyShell():
		return Leaked, "its netns " + e.netns.path + " has no process and no link"
	case e.owner.ID == "":
		return Leaked, "the file is empty"

	case !isSandboxID(e.owner.ID):
		return Foreign, "the owner is not a sandbox ID; if it is not needed, use ipam-gc release"

	case e.runtimeAsked && e.runtimesNetwork && e.sandbox != nil:
		return Leaked, "its sandbox is NOTREADY, and no netns holds the address"
	case e.runtimeAsked && e.runtimesNetwork:
		return Leaked, "the runtime does not list its sandbox, and no netns holds the address"

	case e.runtimeAsked:
		return Unverified, e.netns.why + ", and no listed sandbox owns an address in this network; if it is this runtime's, name it with --network"
	default:
		return Unverified, e.netns.why + ", and no runtime was asked; drop --no-runtime, or use ipam-gc release"
	}
}

func signOfLife(ns *Namespace) string {
	switch {
	case ns == nil:
		return "still exists"
	case ns.Link != "":
		return "still has the link " + ns.Link
	default:
		return "still has a process"
	}
}

// isSandboxID reports whether id has the form that CRI runtimes use.
func isSandboxID(id store.ContainerID) bool {
	return len(id) == 64 && strings.Trim(string(id), "0123456789abcdefABCDEF") == ""
}

// describe names a sandbox as crictl does.
func describe(s *Sandbox) string {
	id := string(s.ID[:min(len(s.ID), 13)])
	if s.Pod.Name == "" {
		return id
	}
	return id + " (" + s.Pod.Namespace + "/" + s.Pod.Name + ")"
}
