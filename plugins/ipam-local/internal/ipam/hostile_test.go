package ipam_test

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipamlocal/ipam-local/gc"
	. "github.com/ipamlocal/ipam-local/internal/testbed"
	"github.com/ipamlocal/ipam-local/store"
)

// hostile is a model that predicts no address. It does what a node might do to mislead
// the plugin and the collector, and checks only what must always hold.
type hostile struct {
	*world
	t       *rapid.T
	network Network
	// names has the pod name of each sandbox, whose ID is new each time.
	names map[string]string
	// lastOf is the address that each name had last, while no other has had it.
	lastOf map[string]netip.Addr
	// damaged is whether files may be missing that only a working kernel can make up for.
	damaged bool
	// forgetful is whether anything has happened that may cost a pod its sticky address.
	forgetful bool
	counts    map[string]int
}

const hostileSubnet = `"subnet":"10.0.0.0/29","cooldown":0,"sticky":"1000h"`

func (h *hostile) tb() T { return rapidT{h.t} }

func (h *hostile) pick() (string, *sandbox) {
	if len(h.running) == 0 {
		return "", new(sandbox)
	}
	id := rapid.SampledFrom(slices.Sorted(maps.Keys(h.running))).Draw(h.t, "sandbox")
	return id, h.running[id]
}

// withFault runs do on a kernel that may not answer, and reports whether it did.
func (h *hostile) withFault(do func()) (healthy bool) {
	h.failsFrom = rapid.SampledFrom([]gc.Depth{0, 0, 0, gc.HostLinks, gc.Pins, gc.Tasks, gc.Everything}).Draw(h.t, "failsFrom")
	healthy = h.failsFrom == 0
	do()
	h.failsFrom = 0
	return healthy
}

func (h *hostile) add(t *rapid.T) {
	id, name := fmt.Sprint("s", h.serial), fmt.Sprint("web-", rapid.IntRange(0, 7).Draw(t, "name"))
	namesake := slices.ContainsFunc(slices.Collect(maps.Keys(h.running)), func(other string) bool { return h.names[other] == name })
	s := h.start(id)
	if h.names[id] = name; rapid.Bool().Draw(t, "macvlan") {
		s.hostLink, s.nsid = 0, -1
	}
	var reply Reply
	call := func() {
		reply = h.callAs(h.tb(), h.network, Add, id, "K8S_POD_NAMESPACE=default;K8S_POD_NAME="+name+";K8S_POD_UID="+id)
	}
	healthy := true
	if h.damaged {
		call()
		h.damaged = false
	} else {
		healthy = h.withFault(call)
	}
	if reply.Code != 0 {
		delete(h.running, id)
		h.counts["refused"]++
		Equal(h.tb(), "refused while an address was to be had: "+reply.Details, healthy && !h.forgetful && len(h.running) < 5, false)
		return
	}
	addr := netip.MustParseAddr(reply.Addrs)
	if last, had := h.lastOf[name]; had && healthy && !namesake && !h.forgetful {
		Equal(h.tb(), "the sticky address of "+name, addr, last)
		h.counts["kept their address"]++
	}
	maps.DeleteFunc(h.lastOf, func(_ string, a netip.Addr) bool { return a == addr })
	if delete(h.lastOf, name); !namesake && healthy && !slices.ContainsFunc(h.store().StickyAddresses(), func(a store.StickyAddress) bool { return a.Pod == "default/"+name && a.Addr != addr }) {
		h.lastOf[name] = addr
	}
	s.addrs = []netip.Addr{addr}
}

func (h *hostile) store() *store.Store {
	s, err := store.Open(h.network.DataDir, store.Network(h.network.Name), h.clock)
	Must(h.tb(), err)
	return s.With(store.Options{Sticky: 1000 * time.Hour})
}

func (h *hostile) collect(runtime gc.Runtime) *gc.Report {
	c := gc.Collector{Targets: []gc.Target{{Store: h.store(), Named: true}}, Kernel: h.world, Runtime: runtime, Clock: h.clock, Sleep: h.sleep, LockTimeout: time.Minute}
	return c.Collect(context.Background())
}

// lose removes a path. A macvlan that has neither a pin nor a process can be found only
// through its record, which is a stated limit. So such sandboxes end first.
func (h *hostile) lose(path string) {
	maps.DeleteFunc(h.running, func(_ string, s *sandbox) bool { return s.hostLink == 0 && !s.pinned })
	Must(h.tb(), os.RemoveAll(path))
	h.damaged, h.forgetful = true, true
}

func (h *hostile) check(*rapid.T) {
	h.counts["operations"]++
	users, files := map[netip.Addr]string{}, h.network.Reservations(h.tb())
	for id, s := range h.running {
		for _, a := range s.addrs {
			Equal(h.tb(), fmt.Sprint(a, " of ", id, " is also on"), users[a], "")
			if users[a] = id; !h.forgetful {
				Equal(h.tb(), fmt.Sprint("the file of ", a), files[a.String()], Owned(id))
			}
		}
	}
}

func (h *hostile) actions() map[string]func(*rapid.T) {
	return map[string]func(*rapid.T){
		"": h.check, "ADD": h.add, "ADD again": h.add, "ADD once more": h.add, "and again": h.add,
		"lost DEL": func(*rapid.T) { id, _ := h.pick(); delete(h.running, id) },
		"DEL": func(*rapid.T) {
			id, _ := h.pick()
			delete(h.running, id)
			Equal(h.tb(), "DEL", h.callAs(h.tb(), h.network, Del, id, "").Code, 0)
		},
		"only a socket keeps it": func(*rapid.T) {
			if _, s := h.pick(); s.hostLink != 0 || !h.forgetful {
				s.pinned, s.process, s.forgotten = false, false, true
			}
		},
		"runtime forgets": func(*rapid.T) { _, s := h.pick(); s.forgotten = true },
		"collect": func(t *rapid.T) {
			h.elsewhere = rapid.Bool().Draw(t, "elsewhere")
			h.withFault(func() {
				report := h.collect(rapid.SampledFrom([]gc.Runtime{h.world, nil}).Draw(t, "runtime"))
				Equal(h.tb(), "complete from the wrong place", h.elsewhere && report.Complete(), false)
			})
			h.elsewhere = false
		},
		"GC verb that lists nothing": func(*rapid.T) { h.withFault(func() { h.callAs(h.tb(), h.network, GC, "", "") }) },
		"reboot": func(*rapid.T) {
			h.now.Boot, h.now.Uptime = store.BootID(fmt.Sprint("boot", h.counts["operations"])), time.Minute
			clear(h.running)
		},
		"time passes": func(t *rapid.T) { _ = h.sleep(t.Context(), time.Minute) },
		"damage": func(t *rapid.T) {
			_, s := h.pick()
			switch what := rapid.IntRange(0, 9).Draw(t, "what"); {
			case what == 0:
				h.lose(h.network.DataDir)
			case what == 1:
				h.lose(h.network.Dir())
			case what == 2:
				h.lose(h.network.SideDir() + "/records")
			case what == 3:
				h.lose("")
				h.network.Name = fmt.Sprint("renamed", h.counts["operations"])
			case what == 4 && len(s.addrs) > 0:
				h.lose(filepath.Join(h.network.Dir(), s.addrs[0].String()))
			}
		},
	}
}

func TestModelWithAHostileKernel(t *testing.T) {
	seedRapid(t)
	root, counts := Tmpfs(t, ""), map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		for range 3 {
			h := &hostile{world: newWorld(), t: t, names: map[string]string{}, lastOf: map[string]netip.Addr{}, counts: counts}
			dir, err := os.MkdirTemp(root, "")
			Must(h.tb(), err)
			h.network, h.noCookies = Network{Name: "net", Version: "1.0.0", DataDir: dir + "/networks", Top: `"type":"macvlan"`, IPAM: hostileSubnet}, rapid.Bool().Draw(t, "noCookies")
			t.Repeat(h.actions())

			// No leak lasts: once all have ended, one run from the right place frees everything.
			clear(h.running)
			_ = h.sleep(t.Context(), 24*time.Hour)
			Must(h.tb(), h.collect(h.world).Err())
			Equal(h.tb(), "leaks", h.network.Reserved(h.tb()), "")
			Must(h.tb(), os.RemoveAll(dir))
		}
	})
	t.Log(counts)
	Equal(t, "the model did its work", min(counts["refused"], counts["kept their address"]) > 20, true)
}
