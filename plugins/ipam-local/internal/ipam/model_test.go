package ipam_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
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
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

const cooldown = 30 * time.Second

// The configs that the network changes between. Each subnet is a range set whose
// usable addresses are its third to its sixth.
var layouts = [][]string{{"10.0.0.0/29"}, {"10.0.0.0/29", "fd00::/125"}, {"fd00::/125", "10.0.1.0/29"}}

func usable(subnet string) (addrs []netip.Addr) {
	for a := netip.MustParsePrefix(subnet).Addr().Next().Next(); len(addrs) < 4; a = a.Next() {
		addrs = append(addrs, a)
	}
	return addrs
}

// file is the model of a reservation.
type file struct {
	pod string
	// cookie and boot are set if it has a record.
	cookie uint64
	boot   store.BootID
}

type stamp struct {
	pod   string
	at    time.Duration
	order int
	// before is when the same pod had released the address the time before, or 0 if another did.
	before time.Duration
}

// machine is the real store beside a model of it that uses maps and plain loops.
type machine struct {
	*world
	t       *rapid.T
	network Network
	layout  []string
	files   map[netip.Addr]file
	// lost has the files that were removed under running pods, until they are restored.
	lost   map[netip.Addr]file
	stamps map[netip.Addr]stamp
	steps  *int
	// lastReclaim is the uptime of the last in this boot, or 0.
	lastReclaim time.Duration
}

type rapidT struct{ *rapid.T }

func (rapidT) TempDir() string { panic("not needed") }

func (m *machine) tb() T { return rapidT{m.t} }

func (m *machine) configure(layout []string) {
	var sets []string
	for _, subnet := range layout {
		sets = append(sets, fmt.Sprintf(`[{"subnet":%q,"rangeEnd":"%s"}]`, subnet, usable(subnet)[3]))
	}
	m.layout, m.network.IPAM = layout, `"ranges":[`+strings.Join(sets, ",")+`]`
}

func (m *machine) pod() string { return fmt.Sprint("p", rapid.IntRange(0, 6).Draw(m.t, "pod")) }

func (m *machine) where(match func(file) bool) []netip.Addr {
	addrs := slices.SortedFunc(maps.Keys(m.files), netip.Addr.Compare)
	return slices.DeleteFunc(addrs, func(a netip.Addr) bool { return !match(m.files[a]) })
}

func (m *machine) owned(pod string) []netip.Addr {
	return m.where(func(f file) bool { return f.pod == pod })
}

func (m *machine) provablyDead(f file) bool {
	s := m.Running[f.pod]
	return f.cookie != 0 && (s == nil || s.Cookie != f.cookie)
}

func (m *machine) free(addrs []netip.Addr) {
	for _, a := range addrs {
		if f := m.files[a]; f.cookie == 0 || f.boot == m.Now.Boot {
			next := stamp{pod: f.pod, at: m.Now.Uptime, order: *m.steps}
			if last := m.stamps[a]; last.pod == f.pod {
				next.before = last.at
			}
			m.stamps[a] = next
		}
		delete(m.files, a)
	}
}

func (m *machine) cooling(a netip.Addr) bool {
	s, ok := m.stamps[a]
	return ok && m.Now.Uptime-s.at < cooldown
}

// pick predicts the address from one range set, or the error code. It also reports whether the search
// meets an address with no file that is not clear, and that healing must judge.
func (m *machine) pick(set int, pod string) (_ netip.Addr, code uint, needsHealing bool) {
	addrs := usable(m.layout[set])
	cursor, _ := netip.ParseAddr(m.network.Files(m.tb())[fmt.Sprint("last_reserved_ip.", set)])
	after := slices.Index(addrs, cursor) + 1
	var own, next netip.Addr
	code = 999
	snap, err := m.store().Snapshot(context.Background())
	Must(m.tb(), err)
	isNamed := func(a netip.Addr) bool {
		return slices.ContainsFunc(snap.Records, func(r *store.Record) bool { return slices.Contains(r.Addresses(), a) })
	}
	metRecord := false
	for _, a := range slices.Concat(addrs[after:], addrs[:after]) {
		f, taken := m.files[a]
		metRecord = metRecord || (!next.IsValid() && !taken && !m.cooling(a) && isNamed(a))
		isOwn := !taken && m.cooling(a) && m.stamps[a].pod == pod
		switch {
		case taken && f.pod == pod:
			return a, 0, true
		case taken, m.lost[a].pod != "":
		case !m.cooling(a):
			if !next.IsValid() {
				next = a
			}
		case !isOwn:
			code = 11
		case !own.IsValid() || m.stamps[a].order > m.stamps[own].order:
			own = a
		}
	}
	if next.IsValid() && m.leavesItsAddress(addrs, pod, isNamed) {
		return next, 0, metRecord
	}
	for _, a := range addrs {
		isOwn := m.files[a].pod == "" && m.cooling(a) && m.stamps[a].pod == pod
		comesFirst := !own.IsValid() || m.stamps[a].order >= m.stamps[own].order
		needsHealing = needsHealing || (isOwn && comesFirst && (isNamed(a) || m.lost[a].pod != ""))
	}
	switch {
	case own.IsValid():
		return own, 0, needsHealing
	case next.IsValid():
		return next, 0, needsHealing || metRecord
	}
	return next, code, true
}

// leavesItsAddress reports whether the pod's one cooling address has failed it twice, while two others are clear.
func (m *machine) leavesItsAddress(addrs []netip.Addr, pod string, isNamed func(netip.Addr) bool) bool {
	var own []stamp
	room := 0
	for _, a := range addrs {
		if m.cooling(a) && m.stamps[a].pod == pod {
			own = append(own, m.stamps[a])
		}
		if m.files[a].pod == "" && m.lost[a].pod == "" && !m.cooling(a) && !isNamed(a) {
			room++
		}
	}
	return len(own) == 1 && own[0].before != 0 && m.Now.Uptime-own[0].before < 2*cooldown+time.Minute && room >= 2
}

// predict heals once if the attachment has a file, or a range set has no clear address next in turn.
func (m *machine) predict(pod string) (addrs []netip.Addr, code uint) {
	needsHealing := len(m.owned(pod)) > 0
	for set := range m.layout {
		_, _, needs := m.pick(set, pod)
		needsHealing = needsHealing || needs
	}
	if needsHealing {
		m.reclaim(pod)
	}
	for set := range m.layout {
		a, code, _ := m.pick(set, pod)
		if code != 0 {
			return nil, code
		}
		addrs = append(addrs, a)
	}
	return addrs, 0
}

func (m *machine) reclaim(pod string) {
	m.free(m.where(func(f file) bool { return f.pod != pod && m.provablyDead(f) }))
	m.lastReclaim = m.Now.Uptime
}

// reclaimEarly follows a grant. With four addresses to a set, under a quarter is none.
func (m *machine) reclaimEarly(pod string) {
	exhausted := func(subnet string) bool {
		return !slices.ContainsFunc(usable(subnet), func(a netip.Addr) bool { _, taken := m.files[a]; return !taken && !m.cooling(a) })
	}
	if slices.ContainsFunc(m.layout, exhausted) && m.Now.Uptime-m.lastReclaim >= cooldown/3 {
		m.reclaim(pod)
	}
}

func (m *machine) add(*rapid.T) {
	pod := m.pod()
	repeat := m.Running[pod] != nil
	inRange := slices.DeleteFunc(m.owned(pod), func(a netip.Addr) bool {
		return !slices.ContainsFunc(m.layout, func(subnet string) bool { return slices.Contains(usable(subnet), a) })
	})
	if repeat && (len(inRange) == 0 || m.hasLost(pod)) {
		return // no runtime does that
	} else if !repeat {
		m.Start(pod)
	}
	want, code := m.predict(pod)
	if slices.ContainsFunc(inRange, func(a netip.Addr) bool { return !m.provablyDead(m.files[a]) }) {
		want, code = nil, 999
	}
	got := m.call(m.tb(), m.network, Add, pod)
	Equal(m.tb(), "ADD of "+pod+": "+got.Msg, fmt.Sprint(got.Code, " [", got.Addrs, "]"), fmt.Sprint(code, " ", want))
	if m.noteRestores(); code != 0 {
		if !repeat {
			delete(m.Running, pod)
		}
		return
	}
	for _, a := range m.owned(pod) {
		if m.provablyDead(m.files[a]) && !slices.Contains(want, a) {
			m.free([]netip.Addr{a})
		} else {
			m.files[a] = file{pod: pod} // the new record has replaced theirs
		}
	}
	for _, a := range want {
		m.files[a] = file{pod, m.Running[pod].Cookie, m.Now.Boot}
	}
	m.Running[pod].Addrs = want
	m.reclaimEarly(pod)
}

func (m *machine) hostLocalAdd(*rapid.T) {
	pod := m.pod()
	if m.Running[pod] != nil || len(m.owned(pod)) > 0 {
		return
	}
	reply := m.network.Using(HostLocal).Call(Add, pod, nil).Run(m.tb())
	// host-local gives out an address whose file is lost. Such a pod fails, and is deleted.
	if slices.ContainsFunc(strings.Fields(reply.Addrs), func(a string) bool { return m.lost[netip.MustParseAddr(a)].pod != "" }) {
		m.network.Using(HostLocal).Del(m.tb(), pod)
		return
	} else if reply.Code == 0 {
		m.Start(pod)
	}
	for text := range strings.FieldsSeq(reply.Addrs) {
		a := netip.MustParseAddr(text)
		m.files[a], m.Running[pod].Addrs = file{pod: pod}, append(m.Running[pod].Addrs, a)
	}
}

func (m *machine) store() *store.Store {
	s, err := store.Open(m.network.DataDir, "net", m.Clock)
	Must(m.tb(), err)
	return s
}

func (m *machine) collect(*rapid.T) {
	c := gc.Collector{
		Targets: []gc.Target{{Store: m.store(), Named: true, Cooldown: cooldown}},
		Kernel:  m.world, Runtime: m.world, Clock: m.Clock, Sleep: m.Sleep, LockTimeout: time.Minute,
	}
	report := c.Collect(context.Background())
	Must(m.tb(), report.Err())
	m.noteRestores()
	for a, f := range m.lost {
		Equal(m.tb(), fmt.Sprint("the record of ", a, " did not restore it"), f.cookie, 0)
	}
	for _, f := range report.Networks[0].Findings {
		Equal(m.tb(), "conflict: "+f.Reason, f.Verdict == gc.Conflict, false)
	}
	m.free(slices.DeleteFunc(m.where(func(file) bool { return true }), func(a netip.Addr) bool {
		f := m.files[a]
		s := m.Running[f.pod]
		// A forgotten sandbox keeps what the kernel shows, or a record ties to its netns.
		return s != nil && (!s.Forgotten || slices.Contains(s.Addrs, a) || f.cookie == s.Cookie)
	}))
	for pod, s := range m.Running { // adoption
		for _, a := range s.Addrs {
			if _, reserved := m.files[a]; reserved {
				m.files[a] = file{pod, s.Cookie, m.Now.Boot}
			}
		}
	}
}

// removeByHand takes any file, and nothing mends that before the next ADD.
func (m *machine) removeByHand(t *rapid.T) {
	addrs := m.where(func(file) bool { return true })
	if len(addrs) == 0 {
		return
	}
	a := rapid.SampledFrom(addrs).Draw(t, "file")
	Must(m.tb(), os.Remove(filepath.Join(m.network.Dir(), a.String())))
	if f := m.files[a]; m.uses(f.pod, a) {
		m.lost[a] = f
	}
	delete(m.files, a)
}

func (m *machine) uses(pod string, a netip.Addr) bool {
	return m.Running[pod] != nil && slices.Contains(m.Running[pod].Addrs, a)
}

func (m *machine) hasLost(pod string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(m.lost)), func(f file) bool { return f.pod == pod })
}

// noteRestores accepts a restore by any call, since no choice of an address may rest on one.
func (m *machine) noteRestores() {
	for a, f := range m.lost {
		if _, err := os.Stat(filepath.Join(m.network.Dir(), a.String())); err == nil {
			m.files[a] = f
			delete(m.lost, a)
		}
	}
}

func (m *machine) loseSideState(t *rapid.T) {
	name := rapid.SampledFrom([]string{"", "index", "cooling", "records", "settings"}).Draw(t, "lost")
	Must(m.tb(), os.RemoveAll(filepath.Join(m.network.SideDir(), name)))
	if name == "" || name == "cooling" {
		clear(m.stamps)
	}
	if name == "" {
		m.lastReclaim = 0
	}
	if name == "" || name == "records" {
		for _, files := range []map[netip.Addr]file{m.files, m.lost} {
			for a, f := range files {
				files[a] = file{pod: f.pod}
			}
		}
	}
}

func (m *machine) check(*rapid.T) {
	*m.steps++
	maps.DeleteFunc(m.lost, func(a netip.Addr, f file) bool { return !m.uses(f.pod, a) })
	want := map[string]string{}
	for a, f := range m.files {
		want[a.String()] = Owned(f.pod)
	}
	Equal(m.tb(), "files", fmt.Sprintf("%q", m.network.Reservations(m.tb())), fmt.Sprintf("%q", want))
	for pod, s := range m.Running {
		for _, a := range s.Addrs {
			Equal(m.tb(), "the owner of a running pod's address", cmp.Or(m.files[a].pod, m.lost[a].pod), pod)
		}
	}
	m.network.CheckWhole(m.tb())
}

func (m *machine) actions() map[string]func(*rapid.T) {
	end := func() string { pod := m.pod(); delete(m.Running, pod); return pod }
	return map[string]func(*rapid.T){
		"": m.check, "ADD": m.add, "ADD again": m.add, "ADD once more": m.add, "host-local ADD": m.hostLocalAdd,
		"collect": m.collect, "rm": m.removeByHand, "lose side state": m.loseSideState,
		"lost DEL": func(*rapid.T) { end() },
		"DEL": func(*rapid.T) {
			pod := end()
			Equal(m.tb(), "DEL", m.call(m.tb(), m.network, Del, pod).Code, 0)
			m.free(m.owned(pod))
		},
		"host-local DEL": func(*rapid.T) {
			pod := end()
			m.network.Using(HostLocal).Del(m.tb(), pod)
			maps.DeleteFunc(m.files, func(_ netip.Addr, f file) bool { return f.pod == pod })
		},
		"runtime forgets": func(*rapid.T) {
			if s := m.Running[m.pod()]; s != nil {
				s.Forgotten = true
			}
		},
		"reboot": func(*rapid.T) {
			m.Now.Boot, m.Now.Uptime = store.BootID(fmt.Sprint("boot", *m.steps)), time.Minute
			m.lastReclaim = 0
			clear(m.Running)
			clear(m.stamps)
		},
		"time passes": func(t *rapid.T) {
			_ = m.Sleep(t.Context(), time.Duration(rapid.IntRange(1, 31).Draw(t, "s"))*time.Second)
		},
		"clock step": func(t *rapid.T) {
			m.Now.Wall = m.Now.Wall.Add(time.Duration(rapid.IntRange(-48, 48).Draw(t, "h")) * time.Hour)
		},
		"config change": func(t *rapid.T) { m.configure(rapid.SampledFrom(layouts).Draw(t, "layout")) },
		"cp -a": func(*rapid.T) {
			old := m.network.DataDir
			m.network.DataDir = filepath.Join(filepath.Dir(old), fmt.Sprint("copy", *m.steps))
			Must(m.tb(), errors.Join(exec.Command("cp", "-a", old, m.network.DataDir).Run(), os.RemoveAll(old)))
		},
	}
}

func seedRapid(t *testing.T) {
	t.Helper()
	for name, value := range map[string]int{"rapid.seed": 2026, "rapid.checks": Scale(100), "rapid.steps": 60} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			Must(t, f.Value.Set(fmt.Sprint(value)))
		}
	}
	Must(t, errors.Join(flag.Set("rapid.nofailfile", "true"), flag.Set("rapid.shrinktime", "3s")))
}

func TestAgainstModel(t *testing.T) {
	seedRapid(t)
	root, steps := t.TempDir(), 0
	rapid.Check(t, func(t *rapid.T) {
		m := &machine{world: newWorld(), t: t, files: map[netip.Addr]file{}, lost: map[netip.Addr]file{}, stamps: map[netip.Addr]stamp{}, steps: &steps}
		dir, err := os.MkdirTemp(root, "")
		Must(m.tb(), err)
		m.network = Network{Name: "net", Version: "1.0.0", DataDir: dir}
		m.configure(layouts[1])
		m.BootStamp = time.Unix(1, 0) // no file is older than the boot, whatever the clock does
		t.Repeat(m.actions())
		Must(m.tb(), CheckStore(m.store()))
	})
	t.Log(steps, "operations")
}
