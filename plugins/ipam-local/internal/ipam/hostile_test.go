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
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
	"github.com/ipamlocal/ipam-local/testbed/fakenode"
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
	// otherIsUnseen is whether it has written since this machine last collected.
	otherIsUnseen bool
	madeAs        map[string]making
	filter
	plugins, cacheDir string
	backup            string
	counts            map[string]int
}

const hostileSubnet = `"subnet":"10.0.0.0/29","cooldown":0,"sticky":"1000h"`

func (h *hostile) tb() T { return rapidT{h.t} }

func (h *hostile) pick() (string, *fakenode.Sandbox) {
	if len(h.Running) == 0 {
		return "", &fakenode.Sandbox{Link: link.Link{Name: "red"}}
	}
	id := rapid.SampledFrom(slices.Sorted(maps.Keys(h.Running))).Draw(h.t, "sandbox")
	return id, h.Running[id]
}

// withFault runs do on a kernel that may not answer, and reports whether it did.
func (h *hostile) withFault(do func()) (healthy bool) {
	depths := []kernel.Depth{0, 0, 0, 0, 0, kernel.HostLinks, kernel.Pins, kernel.Tasks, kernel.Everything}
	h.FailsFrom = rapid.SampledFrom(depths).Draw(h.t, "failsFrom")
	healthy = h.FailsFrom == 0
	do()
	h.FailsFrom = 0
	return healthy
}

func (h *hostile) add(t *rapid.T) {
	if !h.forgetful {
		h.collectWhatWasKept()
	}
	id, name := fmt.Sprint("s", h.Serial), fmt.Sprint("web-", rapid.IntRange(0, 7).Draw(t, "name"))
	parent := rapid.SampledFrom([]string{"red", "red", "red", "blue"}).Draw(t, "parent")
	namesake := slices.ContainsFunc(slices.Collect(maps.Keys(h.Running)), func(other string) bool { return h.names[other] == name })
	s := h.Start(id)
	if h.names[id], s.Link = name, (link.Link{Kind: link.Parent, Name: parent}); rapid.Bool().Draw(t, "macvlan") {
		s.HostLink, s.NSID = 0, -1
	}
	args := "K8S_POD_NAMESPACE=default;K8S_POD_NAME=" + name + ";K8S_POD_UID=" + id
	if h.forgetful && rapid.IntRange(0, 3).Draw(t, "asks") == 0 {
		args += fmt.Sprint(";IP=10.0.0.", rapid.IntRange(2, 6).Draw(t, "address"))
	}
	// Some damage comes in the middle of the call, which is held up meanwhile.
	if left := rapid.IntRange(1, 40).Draw(t, "step"); h.forgetful {
		h.Meanwhile = func() {
			if left--; left == 0 {
				h.Meanwhile = nil
				h.damage(t)
				_ = h.Sleep(t.Context(), time.Second)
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
	for other, s := range h.Running {
		recorded[other] = h.hasRecord(other, s)
	}
	healthy := h.withFault(func() { failedFrom, reply = h.FailsFrom, h.callAs(h.tb(), *h.networks[parent], Add, id, args) })
	if h.Meanwhile = nil; reply.Code != 0 {
		delete(h.Running, id)
		h.counts["refused"]++
		if !h.forgetful {
			// A leak may need a look, but an address with no file is given even if every look fails.
			kept := len(h.networks[parent].Reservations(h.tb()))
			if healthy {
				kept = h.keptOn(parent)
			}
			// An interface in a netns that nothing can open may be a macvlan, so what it has counts as in use.
			for _, s := range h.Running {
				if !s.Pinned && !s.Process {
					kept += len(s.SelfMade)
				}
			}
			Equal(h.tb(), "refused while an address was to be had: "+reply.Details, kept < 5, false)
		}
		return
	}
	addr := netip.MustParseAddr(reply.Addrs)
	// After a failed look, an address whose file is lost can go to a second pod, as with host-local. The model
	// ends that pod, once it has checked that nothing which the ADD could see showed the address in use.
	duplicate := slices.Contains(h.HostAddrs, addr)
	Equal(h.tb(), "the host has it", duplicate && failedFrom != kernel.HostLinks, false)
	for other, o := range h.Running {
		if o.Link.Name != parent || !slices.Contains(o.Addrs, addr) {
			continue
		}
		hasRecord := recorded[other] && h.counts["damaged during an ADD"] == damagedEarlier
		shown := hasRecord && o.Pinned && !h.NoCookies
		if failedFrom != kernel.HostLinks {
			shown = hasRecord || (o.HostLink != 0 && !o.Hidden)
		}
		Equal(h.tb(), fmt.Sprint(addr, " of ", other, " was given again"), healthy || shown || !h.forgetful, false)
		duplicate = true
	}
	if duplicate {
		delete(h.Running, id)
		h.del(id, s)
		return
	}
	s.Addrs = []netip.Addr{addr}
	if !healthy {
		h.counts["granted after a failed look"]++
	}
	h.madeAs[id] = making{h.Identity, h.Now.Boot}
	h.addRules(t, id, s)
	if parent == "red" {
		h.checkSticky(name, addr, healthy && !namesake && !h.isInUnopenableNetNS(h.lastOf[name]))
	}
}

// keptOn counts the addresses of a link that no ADD here may take, while all files are whole.
func (h *hostile) keptOn(parent string) (kept int) {
	for _, content := range h.networks[parent].Reservations(h.tb()) {
		for id := range h.names {
			if content == Owned(id) && (h.Running[id] != nil || h.names[id] == "") {
				kept++
			}
		}
	}
	return kept
}

// isInUnopenableNetNS reports whether addr is on an interface in a netns that nothing can open.
// That may be a macvlan, so the address keeps its file, and without one it counts as in use.
func (h *hostile) isInUnopenableNetNS(addr netip.Addr) bool {
	for _, s := range h.Running {
		if !s.Pinned && !s.Process && slices.Contains(s.SelfMade, addr) {
			return true
		}
	}
	return false
}

func (h *hostile) del(id string, s *fakenode.Sandbox) {
	h.removePorts(id)
	delete(h.mapped, id)
	delete(h.Cache, id)
	Equal(h.tb(), "DEL", h.callAs(h.tb(), *h.networks[s.Link.Name], Del, id, "").Code, 0)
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
	s, err := store.Open(h.networks[parent].DataDir, store.Network(h.networks[parent].Name), h.Clock)
	Must(h.tb(), err)
	return s.With(store.Options{Sticky: 1000 * time.Hour})
}

func (h *hostile) collect(runtime gc.Runtime) *gc.Report {
	c := gc.Collector{Kernel: h.world, Runtime: runtime, Clock: h.Clock, Sleep: h.Sleep, LockTimeout: time.Minute}
	c.ReadCache, c.RemoveHostPorts = h.ReadCache, h.removePortsOf
	// The cache was read before the last sandbox started.
	c.Cache, _ = h.ReadCache(nil)
	c.Cache = slices.DeleteFunc(c.Cache, func(e gc.CacheEntry) bool { return string(e.Owner.ID) == ID(fmt.Sprint("s", h.Serial-1)) })
	for _, parent := range []string{"red", "blue"} {
		c.Targets = append(c.Targets, gc.Target{Store: h.store(parent), Named: true, Links: []link.Link{{Kind: link.Parent, Name: parent}}})
	}
	report := c.Collect(context.Background())
	h.otherIsUnseen = h.otherIsUnseen && (h.Elsewhere || h.FailsFrom != 0)
	return report
}

// damage loses, restores or renames state. Only its record shows an address that is on no interface,
// which is a stated limit. So where records are lost, such addresses come to light.
func (h *hostile) damage(t *rapid.T) {
	if h.calm {
		return
	}
	_, s := h.pick()
	n, losesRecords := h.networks[s.Link.Name], true
	switch what := rapid.IntRange(0, 11).Draw(t, "what"); {
	case what == 0:
		Must(h.tb(), os.RemoveAll(n.DataDir))
	case what == 1:
		Must(h.tb(), os.RemoveAll(n.SideDir()+"/records"))
	case what == 2:
		n.Name = fmt.Sprint(s.Link.Name, rapid.IntRange(0, 2).Draw(t, "new name")) // or an earlier one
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
	case what < 10 && len(s.Addrs) > 0:
		Must(h.tb(), os.RemoveAll(filepath.Join(n.Dir(), s.Addrs[0].String())))
		losesRecords = false
	default:
		return
	}
	for _, s := range h.Running {
		s.Hidden = s.Hidden && !losesRecords
	}
	clear(h.other.Running) // nothing here could show their addresses
	h.forgetful = true
}

// hasRecord reports whether a record in the sandbox's network names its address.
func (h *hostile) hasRecord(id string, s *fakenode.Sandbox) bool {
	snap, err := h.store(s.Link.Name).Snapshot(h.t.Context())
	Must(h.tb(), err)
	return slices.ContainsFunc(snap.Records, func(r *store.Record) bool { return string(r.Owner.ID) == ID(id) })
}

func (h *hostile) check(*rapid.T) {
	h.counts["operations"]++
	h.checkRules()
	users := map[string]string{}
	all := maps.Clone(h.Running)
	maps.Copy(all, h.other.Running)
	for id, s := range all {
		for _, a := range s.Addrs {
			onLink := fmt.Sprint(a, " on ", s.Link.Name)
			Equal(h.tb(), onLink+" of "+id+" is also on", users[onLink], "")
			if users[onLink] = id; !h.forgetful {
				Equal(h.tb(), "the file of "+onLink, h.networks[s.Link.Name].Files(h.tb())[a.String()], Owned(id))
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
			s.SelfMade = usable("10.0.0.0/29")
		},
		"damage":   h.damage,
		"lost DEL": func(*rapid.T) { id, _ := h.pick(); delete(h.Running, id) },
		"DEL":      func(*rapid.T) { id, s := h.pick(); delete(h.Running, id); del(id, s) },
		"DEL that leaves the netns": func(t *rapid.T) {
			if id, s := h.pick(); rapid.IntRange(0, 3).Draw(t, "happens") == 0 && !h.calm {
				s.Pinned, s.Process, s.Forgotten, s.Hidden, h.forgetful = false, false, true, false, true
				del(id, s)
			}
		},
		"only a socket keeps it": func(*rapid.T) { _, s := h.pick(); s.Pinned, s.Process, s.Forgotten = false, false, true },
		"runtime forgets":        func(*rapid.T) { _, s := h.pick(); s.Forgotten = true },
		"takes its address off its interface": func(*rapid.T) {
			id, s := h.pick()
			s.Hidden = h.hasRecord(id, s)
		},
		"the host takes an address": func(t *rapid.T) {
			if last := rapid.IntRange(2, 20).Draw(t, "address"); h.forgetful {
				h.HostAddrs = []netip.Addr{netip.AddrFrom4([4]byte{10, 0, 0, byte(last)})}
			}
		},
		"collect": func(t *rapid.T) {
			h.Elsewhere = rapid.Bool().Draw(t, "elsewhere")
			h.withFault(func() {
				report := h.collect(rapid.SampledFrom([]gc.Runtime{h.world, nil}).Draw(t, "runtime"))
				Equal(h.tb(), "complete from the wrong place", h.Elsewhere && report.Complete(), false)
			})
			h.Elsewhere = false
		},
		"GC verb that lists nothing": func(*rapid.T) { h.withFault(func() { h.callAs(h.tb(), *h.networks["red"], GC, "", "") }) },
		"reboot":                     h.reboot, "rename": h.rename,
		"time passes": func(t *rapid.T) { _ = h.Sleep(t.Context(), time.Minute) },
	}
}

func TestModelWithAHostileKernel(t *testing.T) {
	seedRapid(t)
	root, plugins, counts := Tmpfs(t, ""), scriptedPlugins(t), map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		for run := range 4 {
			h := &hostile{world: newWorld(), t: t, names: map[string]string{}, lastOf: map[string]netip.Addr{}, counts: counts, calm: run == 3}
			h.bootBoth(t)
			dir, err := os.MkdirTemp(root, "")
			Must(h.tb(), err)
			h.filter, h.plugins, h.cacheDir, h.removeHostPorts = newFilter(), plugins, dir, h.removePortsOf
			h.networks, h.backup, h.NoCookies = map[string]*Network{}, dir+"/backup", rapid.Bool().Draw(t, "noCookies")
			for _, parent := range []string{"red", "blue"} {
				top := `"type":"macvlan","master":"` + parent + `"`
				h.networks[parent] = &Network{Name: parent + "0", Version: "1.0.0", DataDir: dir + "/networks", Top: top, IPAM: hostileSubnet}
			}
			t.Repeat(h.actions())

			// No leak lasts: once all have ended, one run from the right place frees everything.
			clear(h.Running)
			h.HostAddrs = nil
			_ = h.Sleep(t.Context(), 24*time.Hour)
			h.releaseOther()
			Must(h.tb(), h.collect(h).Err())
			Equal(h.tb(), "leaks", h.networks["red"].Reserved(h.tb())+h.networks["blue"].Reserved(h.tb()), "")
			Must(h.tb(), os.RemoveAll(dir))
		}
	})
	t.Log(counts)
	for _, event := range []string{
		"refused", "kept their address", "damaged during an ADD", "granted after a failed look", "replayed", "started on the other machine",
		"started on a clone", "booted under a new name",
	} {
		Equal(t, "the model has often had: "+event, counts[event] > 20, true)
	}
}
