package ipam_test

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pgregory.net/rapid"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// This file has the hostile model's second machine, and the changes of the first one's names.

// identities are those of the two machines: strangers, clones with one ID or one name, and two with no ID.
var identities = [][2]store.Machine{
	{{ID: "1", Hostname: "node1"}, {ID: "2", Hostname: "node2"}},
	{{ID: "1", Hostname: "node1"}, {ID: "1", Hostname: "node2"}},
	{{ID: "1", Hostname: "node2"}, {ID: "2", Hostname: "node2"}},
	{{Hostname: "node1"}, {Hostname: "node2"}},
}

// making is where and when a sandbox got its address.
type making struct {
	store.Machine
	boot store.BootID
}

func (h *hostile) bootBoth(t *rapid.T) {
	both := rapid.SampledFrom(identities).Draw(t, "machines")
	h.other, h.madeAs = newWorld(), map[string]making{}
	h.Identity, h.other.Identity, h.other.Now.Boot = both[0], both[1], "the other's"
	h.other.Now.Wall = h.Now.Wall
}

// addOnOther starts a pod on the other machine. Only the files keep the two machines' pods apart.
func (h *hostile) addOnOther(*rapid.T) {
	if h.forgetful || len(h.other.Running) > 1 {
		return
	}
	id := fmt.Sprint("theirs", h.other.Serial)
	s := h.other.Start(id)
	_ = h.other.Sleep(context.Background(), h.Now.Wall.Sub(h.other.Now.Wall))
	reply := h.other.callAs(h.tb(), *h.networks["red"], Add, id, "K8S_POD_NAMESPACE=default")
	if reply.Code != 0 {
		delete(h.other.Running, id)
		return
	}
	h.counts["started on the other machine"]++
	if h.Identity.Is(h.other.Identity, false) {
		h.counts["started on a clone"]++
	}
	h.names[id], s.Link.Name, s.Addrs = "", "red", []netip.Addr{netip.MustParseAddr(reply.Addrs)}
	maps.DeleteFunc(h.lastOf, func(_ string, a netip.Addr) bool { return a == s.Addrs[0] })
	h.otherIsUnseen = true
}

func (h *hostile) rename(t *rapid.T) {
	if rapid.IntRange(0, 3).Draw(t, "happens") == 0 {
		h.counts["renamed"]++
		h.Identity.Hostname = fmt.Sprint("name", h.counts["renamed"])
		h.collectUnderEarlierNames()
	}
}

func (h *hostile) reboot(t *rapid.T) {
	if !rapid.Bool().Draw(t, "happens") {
		return
	}
	// A clone that only wrote before our boot looks like ourselves under an earlier name, which is a stated limit.
	// So one of our ADDs or the timer must have run since it first wrote.
	if h.otherIsUnseen && h.Identity.Is(h.other.Identity, false) {
		h.collect(h)
	}
	// The history has only the first eight characters of a boot ID, in which real ones differ too.
	h.Now.Boot, h.Now.Uptime = store.BootID(fmt.Sprintf("%08x-boot", h.counts["operations"])), time.Minute
	h.Now.Wall = h.Now.Wall.Add(2 * time.Minute)
	clear(h.Running)
	clear(h.ports)
	h.collectUnderEarlierNames()
}

// collectUnderEarlierNames runs the timer, since only the runtime's list may show those reservations to be ours.
func (h *hostile) collectUnderEarlierNames() {
	if len(h.underEarlierNames()) > 0 {
		h.counts["booted under a new name"]++
		h.collect(h)
	}
}

// collectWhatWasKept runs that timer again while such a reservation is left, as when an interface had its address the first time.
func (h *hostile) collectWhatWasKept() {
	for _, id := range h.underEarlierNames() {
		for _, n := range h.networks {
			if slices.Contains(slices.Collect(maps.Values(n.Reservations(h.tb()))), Owned(id)) {
				h.collect(h)
				return
			}
		}
	}
}

// underEarlierNames returns the sandboxes from before both a boot and a change of name.
func (h *hostile) underEarlierNames() (ids []string) {
	for id, made := range h.madeAs {
		if made.Machine != h.Identity && made.boot != h.Now.Boot {
			ids = append(ids, id)
		}
	}
	return ids
}

// Sandboxes is a runtime that also still lists, as NOTREADY, those from before a boot and a change of name.
func (h *hostile) Sandboxes(ctx context.Context) ([]gc.Sandbox, error) {
	all, err := h.world.Sandboxes(ctx)
	for _, id := range h.underEarlierNames() {
		all = append(all, gc.Sandbox{ID: store.ContainerID(ID(id))})
	}
	return all, err
}

// releaseOther is what an admin does once the other machine has gone for good: as check says, for each name.
func (h *hostile) releaseOther() {
	c, dir := gc.Collector{Kernel: h.world, Runtime: h, Clock: h.Clock, Sleep: h.Sleep, LockTimeout: time.Minute}, h.networks["red"].DataDir
	names, _ := store.Networks(dir) // it may have been removed
	for _, name := range names {
		s, err := store.Open(dir, name, h.Clock)
		Must(h.tb(), err)
		c.Targets = append(c.Targets, gc.Target{Store: s})
	}
	if len(names) == 0 {
		return
	}
	for _, machine := range c.Survey(context.Background()).Networks[0].Sharing.Machines {
		Equal(h.tb(), "another machine is named, and none has written", h.other.Serial > 0 || h.Identity.ID == "", true)
		Must(h.tb(), c.Release(context.Background(), gc.Selection{Machine: machine}).Err())
	}
}
