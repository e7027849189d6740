package ipam_test

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// hostile is a model that predicts no address. It does what a node might do to mislead
// the plugin and the collector, and checks only what must always hold. Two isolated
// networks, red and blue, share a subnet.
type hostile struct {
	*world
	t        *rapid.T
	networks map[string]*Network
	// names has the pod name of each sandbox, whose ID is new each time.
	names map[string]string
	// lastOf is the address that each name had last on red, while no other has had it.
	lastOf map[string]netip.Addr
	// forgetful is whether anything has happened that may cost a pod its sticky address or its file.
	forgetful bool
	// calm is a run in which nothing of that kind happens.
	calm bool
	// other is a second machine on the same data directory, and on red.
	other *world
	// rules has the sandbox whose host port points to each address, as in "10.0.0.2 on red".
	rules  map[string]string
	backup string
	counts map[string]int
}

const hostileSubnet = `"subnet":"10.0.0.0/29","cooldown":0,"sticky":"1000h"`

func (h *hostile) tb() T { return rapidT{h.t} }

func (h *hostile) pick() (string, *sandbox) {
	if len(h.running) == 0 {
		return "", &sandbox{link: link.Link{Name: "red"}}
	}
	id := rapid.SampledFrom(slices.Sorted(maps.Keys(h.running))).Draw(h.t, "sandbox")
	return id, h.running[id]
}

func (h *hostile) on(parent string) (sandboxes []*sandbox) {
	return slices.DeleteFunc(slices.Collect(maps.Values(h.running)), func(s *sandbox) bool { return s.link.Name != parent })
}

// withFault runs do on a kernel that may not answer, and reports whether it did.
func (h *hostile) withFault(do func()) (healthy bool) {
	depths := []kernel.Depth{0, 0, 0, 0, 0, kernel.HostLinks, kernel.Pins, kernel.Tasks, kernel.Everything}
	h.failsFrom = rapid.SampledFrom(depths).Draw(h.t, "failsFrom")
	healthy = h.failsFrom == 0
	do()
	h.failsFrom = 0
	return healthy
}

func (h *hostile) add(t *rapid.T) {
	id, name := fmt.Sprint("s", h.serial), fmt.Sprint("web-", rapid.IntRange(0, 7).Draw(t, "name"))
	parent := rapid.SampledFrom([]string{"red", "red", "red", "blue"}).Draw(t, "parent")
	namesake := slices.ContainsFunc(slices.Collect(maps.Keys(h.running)), func(other string) bool { return h.names[other] == name })
	s := h.start(id)
	if h.names[id], s.link = name, (link.Link{Kind: link.Parent, Name: parent}); rapid.Bool().Draw(t, "macvlan") {
		s.hostLink, s.nsid = 0, -1
	}
	args := "K8S_POD_NAMESPACE=default;K8S_POD_NAME=" + name + ";K8S_POD_UID=" + id
	if h.forgetful && rapid.IntRange(0, 3).Draw(t, "asks") == 0 {
		args += fmt.Sprint(";IP=10.0.0.", rapid.IntRange(2, 6).Draw(t, "address"))
	}
	// Some damage comes in the middle of the call, which is held up meanwhile.
	if left := rapid.IntRange(1, 40).Draw(t, "step"); h.forgetful {
		h.meanwhile = func() {
			if left--; left == 0 {
				h.meanwhile = nil
				h.damage(t)
				_ = h.sleep(t.Context(), time.Second)
				h.counts["damaged during an ADD"]++
			}
		}
	}
	var (
		reply          Reply
		failedFrom     kernel.Depth
		recorded       = map[string]bool{}
		damagedEarlier = h.counts["damaged during an ADD"]
	)
	for other, s := range h.running {
		recorded[other] = h.hasRecord(other, s)
	}
	healthy := h.withFault(func() { failedFrom, reply = h.failsFrom, h.callAs(h.tb(), *h.networks[parent], Add, id, args) })
	if h.meanwhile = nil; reply.Code != 0 {
		delete(h.running, id)
		h.counts["refused"]++
		if !h.forgetful {
			// A leak may need a look, but an address with no file is given even if every look fails.
			kept := len(h.networks[parent].Reservations(h.tb()))
			if healthy {
				kept = h.keptOn(parent)
			}
			// An interface in a netns that nothing can open may be a macvlan, so what it has counts as in use.
			for _, s := range h.running {
				if !s.pinned && !s.process {
					kept += len(s.selfMade)
				}
			}
			Equal(h.tb(), "refused while an address was to be had: "+reply.Details, kept < 5, false)
		}
		return
	}
	addr := netip.MustParseAddr(reply.Addrs)
	// After a failed look, an address whose file is lost can go to a second pod, as with host-local. The model
	// ends that pod, once it has checked that nothing which the ADD could see showed the address in use.
	duplicate := slices.Contains(h.hostAddrs, addr)
	Equal(h.tb(), "the host has it", duplicate && failedFrom != kernel.HostLinks, false)
	for other, o := range h.running {
		if o.link.Name != parent || !slices.Contains(o.addrs, addr) {
			continue
		}
		hasRecord := recorded[other] && h.counts["damaged during an ADD"] == damagedEarlier
		shown := hasRecord && o.pinned && !h.noCookies
		if failedFrom != kernel.HostLinks {
			shown = hasRecord || (o.hostLink != 0 && !o.hidden)
		}
		Equal(h.tb(), fmt.Sprint(addr, " of ", other, " was given again"), healthy || shown || !h.forgetful, false)
		duplicate = true
	}
	if duplicate {
		delete(h.running, id)
		h.del(id, s)
		return
	}
	s.addrs = []netip.Addr{addr}
	if !healthy {
		h.counts["granted after a failed look"]++
	}
	h.checkRules(t, id, s)
	if parent == "red" {
		h.checkSticky(name, addr, healthy && !namesake && !h.hasMappedLeak(name))
	}
}

// keptOn counts the addresses of a link that no ADD here may take, while all files are whole.
func (h *hostile) keptOn(parent string) (kept int) {
	for _, content := range h.networks[parent].Reservations(h.tb()) {
		for id := range h.names {
			_, mapped := h.cache[id]
			if content == Owned(id) && (h.running[id] != nil || h.names[id] == "" || (mapped && h.hasRule(id))) {
				kept++
			}
		}
	}
	return kept
}

func (h *hostile) hasRule(id string) bool {
	return slices.Contains(slices.Collect(maps.Values(h.rules)), id)
}

func (h *hostile) hasMappedLeak(name string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(h.rules)), func(id string) bool { return h.names[id] == name })
}

// checkRules fails if a host port of another pod's leads to the new one, and may give that a port of its own.
func (h *hostile) checkRules(t *rapid.T, id string, s *sandbox) {
	onLink := fmt.Sprint(s.addrs[0], " on ", s.link.Name)
	if !h.forgetful {
		Equal(h.tb(), "the pod whose host port points to "+onLink, h.rules[onLink], "")
	}
	if rapid.IntRange(0, 3).Draw(t, "hostPort") == 0 {
		h.rules[onLink] = id
		h.cache[id] = gc.CacheEntry{
			File: id, Network: store.Network(h.networks[s.link.Name].Name), NetNS: s.path, HasPortMappings: true,
			Owner: store.Owner{ID: store.ContainerID(ID(id)), IfName: "eth0"},
		}
	}
}

func (h *hostile) del(id string, s *sandbox) {
	maps.DeleteFunc(h.rules, func(_, owner string) bool { return owner == id })
	delete(h.cache, id)
	Equal(h.tb(), "DEL", h.callAs(h.tb(), *h.networks[s.link.Name], Del, id, "").Code, 0)
}

func (h *hostile) replayDEL(_ context.Context, entries []*gc.CacheEntry) error {
	for _, e := range entries {
		Equal(h.tb(), "the DEL of "+e.File+" is replayed while it runs", h.running[e.File] != nil, false)
		h.counts["replayed"]++
		h.del(e.File, &sandbox{link: link.Link{Name: strings.TrimRight(string(e.Network), "012")}})
	}
	return nil
}

// addOnOther starts a pod on the other machine. Only the files keep the two machines' pods apart.
func (h *hostile) addOnOther(*rapid.T) {
	if h.forgetful || len(h.other.running) > 1 {
		return
	}
	id := fmt.Sprint("theirs", h.other.serial)
	s := h.other.start(id)
	h.other.now.Wall = h.now.Wall
	reply := h.other.callAs(h.tb(), *h.networks["red"], Add, id, "K8S_POD_NAMESPACE=default")
	if reply.Code != 0 {
		delete(h.other.running, id)
		return
	}
	h.counts["started on the other machine"]++
	h.names[id], s.link.Name, s.addrs = "", "red", []netip.Addr{netip.MustParseAddr(reply.Addrs)}
	maps.DeleteFunc(h.lastOf, func(_ string, a netip.Addr) bool { return a == s.addrs[0] })
}

func (h *hostile) checkSticky(name string, addr netip.Addr, expected bool) {
	if last, had := h.lastOf[name]; had && expected && !h.forgetful {
		Equal(h.tb(), "the sticky address of "+name, addr, last)
		h.counts["kept their address"]++
	}
	maps.DeleteFunc(h.lastOf, func(_ string, a netip.Addr) bool { return a == addr })
	hasAnother := func(a store.StickyAddress) bool { return a.Pod == "default/"+name && a.Addr != addr }
	if delete(h.lastOf, name); expected && !slices.ContainsFunc(h.store("red").StickyAddresses(), hasAnother) {
		h.lastOf[name] = addr
	}
}

func (h *hostile) store(parent string) *store.Store {
	s, err := store.Open(h.networks[parent].DataDir, store.Network(h.networks[parent].Name), h.clock)
	Must(h.tb(), err)
	return s.With(store.Options{Sticky: 1000 * time.Hour})
}

func (h *hostile) collect(runtime gc.Runtime) *gc.Report {
	c := gc.Collector{Kernel: h.world, Runtime: runtime, Clock: h.clock, Sleep: h.sleep, LockTimeout: time.Minute, ReplayDEL: h.replayDEL}
	c.Cache, _ = h.readCache()
	for _, parent := range []string{"red", "blue"} {
		c.Targets = append(c.Targets, gc.Target{Store: h.store(parent), Named: true, Links: []link.Link{{Kind: link.Parent, Name: parent}}})
	}
	return c.Collect(context.Background())
}

// releaseOther is what an admin does once the other machine has gone for good.
func (h *hostile) releaseOther() {
	c, dir := gc.Collector{Kernel: h.world, Clock: h.clock, Sleep: h.sleep, LockTimeout: time.Minute}, h.networks["red"].DataDir
	names, _ := store.Networks(dir) // it may have been removed
	for _, name := range names {
		s, err := store.Open(dir, name, h.clock)
		Must(h.tb(), err)
		c.Targets = append(c.Targets, gc.Target{Store: s})
	}
	Must(h.tb(), c.Release(context.Background(), gc.Selection{Machine: h.other.machine.Hostname}).Err())
}

// damage loses, restores or renames state. Only its record shows an address that is on no interface,
// which is a stated limit. So where records are lost, such addresses come to light.
func (h *hostile) damage(t *rapid.T) {
	if h.calm {
		return
	}
	_, s := h.pick()
	n, losesRecords := h.networks[s.link.Name], true
	switch what := rapid.IntRange(0, 11).Draw(t, "what"); {
	case what == 0:
		Must(h.tb(), os.RemoveAll(n.DataDir))
	case what == 1:
		Must(h.tb(), os.RemoveAll(n.SideDir()+"/records"))
	case what == 2:
		n.Name = fmt.Sprint(s.link.Name, rapid.IntRange(0, 2).Draw(t, "new name")) // or an earlier one
	case what == 3:
		_ = exec.Command("sh", "-c", `rm -rf "$1" && cp -a "$0" "$1"`, n.DataDir, h.backup).Run() // there may be none
		return
	case what == 4:
		_ = exec.Command("sh", "-c", `test -d "$1" && rm -rf "$0" && cp -a "$1" "$0"`, n.DataDir, h.backup).Run()
	case what == 5:
		_ = exec.Command("cp", "-a", h.backup+"/.", n.DataDir).Run()
		losesRecords = false
	case what == 6:
		Must(h.tb(), os.RemoveAll(n.Dir()))
		losesRecords = false
	case what < 10 && len(s.addrs) > 0:
		Must(h.tb(), os.RemoveAll(filepath.Join(n.Dir(), s.addrs[0].String())))
		losesRecords = false
	default:
		return
	}
	for _, s := range h.running {
		s.hidden = s.hidden && !losesRecords
	}
	clear(h.other.running) // nothing here could show their addresses
	h.forgetful = true
}

// hasRecord reports whether a record in the sandbox's network names its address.
func (h *hostile) hasRecord(id string, s *sandbox) bool {
	snap, err := h.store(s.link.Name).Snapshot(h.t.Context())
	Must(h.tb(), err)
	return slices.ContainsFunc(snap.Records, func(r *store.Record) bool { return string(r.Owner.ID) == ID(id) })
}

func (h *hostile) check(*rapid.T) {
	h.counts["operations"]++
	users := map[string]string{}
	all := maps.Clone(h.running)
	maps.Copy(all, h.other.running)
	for id, s := range all {
		for _, a := range s.addrs {
			onLink := fmt.Sprint(a, " on ", s.link.Name)
			Equal(h.tb(), onLink+" of "+id+" is also on", users[onLink], "")
			if users[onLink] = id; !h.forgetful {
				Equal(h.tb(), "the file of "+onLink, h.networks[s.link.Name].Files(h.tb())[a.String()], Owned(id))
			}
		}
	}
}

func (h *hostile) actions() map[string]func(*rapid.T) {
	del := h.del
	return map[string]func(*rapid.T){
		"": h.check, "ADD": h.add, "ADD again": h.add, "ADD once more": h.add, "and again": h.add, "and yet again": h.add,
		"ADD on the other machine": h.addOnOther,
		"a pod puts the range on a tun": func(*rapid.T) {
			_, s := h.pick()
			s.selfMade = usable("10.0.0.0/29")
		},
		"damage":   h.damage,
		"lost DEL": func(*rapid.T) { id, _ := h.pick(); delete(h.running, id) },
		"DEL":      func(*rapid.T) { id, s := h.pick(); delete(h.running, id); del(id, s) },
		"DEL that leaves the netns": func(t *rapid.T) {
			if id, s := h.pick(); rapid.IntRange(0, 3).Draw(t, "happens") == 0 && !h.calm {
				s.pinned, s.process, s.forgotten, s.hidden, h.forgetful = false, false, true, false, true
				del(id, s)
			}
		},
		"only a socket keeps it": func(*rapid.T) { _, s := h.pick(); s.pinned, s.process, s.forgotten = false, false, true },
		"runtime forgets":        func(*rapid.T) { _, s := h.pick(); s.forgotten = true },
		"takes its address off its interface": func(*rapid.T) {
			id, s := h.pick()
			s.hidden = h.hasRecord(id, s)
		},
		"the host takes an address": func(t *rapid.T) {
			if last := rapid.IntRange(2, 20).Draw(t, "address"); h.forgetful {
				h.hostAddrs = []netip.Addr{netip.AddrFrom4([4]byte{10, 0, 0, byte(last)})}
			}
		},
		"collect": func(t *rapid.T) {
			h.elsewhere = rapid.Bool().Draw(t, "elsewhere")
			h.withFault(func() {
				report := h.collect(rapid.SampledFrom([]gc.Runtime{h.world, nil}).Draw(t, "runtime"))
				Equal(h.tb(), "complete from the wrong place", h.elsewhere && report.Complete(), false)
			})
			h.elsewhere = false
		},
		"GC verb that lists nothing": func(*rapid.T) { h.withFault(func() { h.callAs(h.tb(), *h.networks["red"], GC, "", "") }) },
		"reboot": func(t *rapid.T) {
			if rapid.Bool().Draw(t, "happens") {
				h.now.Boot, h.now.Uptime = store.BootID(fmt.Sprint("boot", h.counts["operations"])), time.Minute
				clear(h.running)
				clear(h.rules)
			}
		},
		"time passes": func(t *rapid.T) { _ = h.sleep(t.Context(), time.Minute) },
	}
}

func TestModelWithAHostileKernel(t *testing.T) {
	seedRapid(t)
	root, counts := Tmpfs(t, ""), map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		for run := range 4 {
			h := &hostile{world: newWorld(), t: t, names: map[string]string{}, lastOf: map[string]netip.Addr{}, counts: counts, calm: run == 3}
			h.other, h.rules = newWorld(), map[string]string{}
			h.other.machine, h.other.now.Boot = store.Machine{ID: "2", Hostname: "node2"}, "the other's"
			dir, err := os.MkdirTemp(root, "")
			Must(h.tb(), err)
			h.networks, h.backup, h.noCookies = map[string]*Network{}, dir+"/backup", rapid.Bool().Draw(t, "noCookies")
			for _, parent := range []string{"red", "blue"} {
				top := `"type":"macvlan","master":"` + parent + `"`
				h.networks[parent] = &Network{Name: parent + "0", Version: "1.0.0", DataDir: dir + "/networks", Top: top, IPAM: hostileSubnet}
			}
			t.Repeat(h.actions())

			// No leak lasts: once all have ended, one run from the right place frees everything.
			clear(h.running)
			h.hostAddrs = nil
			_ = h.sleep(t.Context(), 24*time.Hour)
			h.releaseOther()
			Must(h.tb(), h.collect(h.world).Err())
			Equal(h.tb(), "leaks", h.networks["red"].Reserved(h.tb())+h.networks["blue"].Reserved(h.tb()), "")
			Must(h.tb(), os.RemoveAll(dir))
		}
	})
	t.Log(counts)
	for _, event := range []string{
		"refused", "kept their address", "damaged during an ADD", "granted after a failed look", "replayed", "started on the other machine",
	} {
		Equal(t, "the model has often had: "+event, counts[event] > 20, true)
	}
}
