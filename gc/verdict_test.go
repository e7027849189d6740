package gc

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// Each row starts from a leak that the runtime confirms and changes one thing.
func TestVerdictTable(t *testing.T) {
	alive := func(ns *Namespace) netnsEvidence { return netnsEvidence{presence: Alive, found: ns} }
	gone := netnsEvidence{presence: Gone}
	for _, row := range []struct {
		want   Verdict
		reason string
		change func(*evidence)
	}{
		{Leaked, "does not list", func(*evidence) {}},
		{Leaked, "NOTREADY", func(e *evidence) { e.sandbox = &Sandbox{} }},
		{Live, "is READY", func(e *evidence) { e.sandbox, e.netns = &Sandbox{Ready: true}, gone }},
		{Live, "running container", func(e *evidence) { e.sandbox = &Sandbox{Running: true} }},
		{Live, "reports the address", func(e *evidence) { e.reportedBy, e.owner = &Sandbox{}, store.Owner{} }},
		{Held, "on an interface", func(e *evidence) { e.heldIn, e.netns = &Namespace{}, gone }},
		{Held, "on an interface", func(e *evidence) { e.heldIn, e.incompleteErr = &Namespace{}, errors.New("down") }},
		{Held, "has a process", func(e *evidence) { e.netns = alive(&Namespace{PID: 1}) }},
		{Held, "has the link", func(e *evidence) { e.netns = alive(&Namespace{Link: "eth0"}) }},
		{Held, "still exists", func(e *evidence) { e.netns = alive(nil) }},
		{Young, "--grace", func(e *evidence) { e.age, e.netns = time.Minute-1, gone }},
		{Young, "--grace", func(e *evidence) { e.age, e.owner = 0, store.Owner{} }},
		{Leaked, "earlier boot", func(e *evidence) { e.age, e.earlierBoot, e.netns = 0, true, gone }},
		{Leaked, "netns is gone", func(e *evidence) { e.netns, e.owner.ID, e.runtimeAsked = gone, "podman-name", false }},
		{Leaked, "no process and no link", func(e *evidence) { e.netns, e.runtimeAsked = alive(&Namespace{}), false }},
		{Leaked, "empty", func(e *evidence) { e.owner, e.recorded, e.runtimeAsked = store.Owner{}, false, false }},
		{Leaked, "earlier boot", func(e *evidence) { e.recorded, e.olderThanBoot, e.runtimeAsked, e.age = false, true, false, 0 }},
		{Leaked, "earlier boot", func(e *evidence) { e.recorded, e.olderThanBoot, e.cached, e.owner.ID = false, true, true, "web" }},
		{Foreign, "not a sandbox ID", func(e *evidence) { e.recorded, e.olderThanBoot, e.owner.ID = false, true, "router" }},
		{Held, "has a process", func(e *evidence) { e.recorded, e.olderThanBoot, e.netns = false, true, alive(&Namespace{PID: 1}) }},
		{Held, "still exists", func(e *evidence) { e.netns = alive(&Namespace{Partial: true}) }},
		{Leaked, "GC call", func(e *evidence) { e.disowned, e.runtimeAsked = true, false }},
		{Leaked, "cache entry is missing", func(e *evidence) { e.netns.pathMissing, e.named, e.runtimeAsked = true, true, false }},
		{Unverified, "--no-runtime", func(e *evidence) { e.netns.pathMissing, e.runtimeAsked = true, false }},
		{Unverified, "ipam-gc release", func(e *evidence) { e.owner.ID = "default-" + e.owner.ID }},
		{Foreign, "not a sandbox ID", func(e *evidence) { e.owner.ID = "reserved" }},
		{Foreign, "not a sandbox ID", func(e *evidence) { e.owner.ID = "a" + "g" + e.owner.ID[2:] }},
		{Unverified, "--network", func(e *evidence) { e.runtimesNetwork = false }},
		{Unverified, "ipam-gc release", func(e *evidence) { e.runtimeAsked, e.named = false, true }},
		{Unverified, "evidence is missing: down", func(e *evidence) { e.netns, e.incompleteErr = gone, errors.New("down") }},
		{Unverified, "by hand", func(e *evidence) { e.owner, e.junk = store.Owner{}, errors.New("a FIFO") }},
	} {
		e := evidence{owner: store.Owner{ID: store.ContainerID(strings.Repeat("a", 64))}, age: time.Minute, recorded: true, runtimeAsked: true, runtimesNetwork: true}
		row.change(&e)
		if got, reason := judge(e, time.Minute); got != row.want || !strings.Contains(reason, row.reason) {
			t.Errorf("got %s (%s), want %s (%s)", got, reason, row.want, row.reason)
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
		seen := observations{byInode: map[uint64][]*Namespace{7: {{ID: NamespaceID{Inode: 7}, Pins: row.pins}}}}
		if same := seen.find(NamespaceID{Inode: 7}, row.was) != nil; same != row.same {
			t.Errorf("%+v: %t", row, same)
		}
	}
}
