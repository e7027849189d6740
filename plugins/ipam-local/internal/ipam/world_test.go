package ipam_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/plugins/ipam-local/internal/ipam"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestMain(m *testing.M) { Main(m.Run) }

// world is a clock, a kernel and a runtime that a test can steer. Its kernel reuses
// inodes and netns IDs at once, as Linux does.
type world struct {
	now     store.Instant
	machine store.Machine
	running map[string]*sandbox // by pod
	serial  int32

	bootStamp time.Time
	// noCookies is a kernel before 5.14.
	noCookies bool
	// failsFrom, if set, is the depth from which looks fail and see nothing.
	failsFrom kernel.Depth
	// elsewhere is whether this process is in namespaces of its own.
	elsewhere bool
	hostAddrs []netip.Addr
	// cache has libcni's entries, by pod.
	cache map[string]gc.CacheEntry
	// meanwhile, if set, runs each time that the clock is read, which is between the steps of a call.
	meanwhile func()
}

type sandbox struct {
	path   string
	inode  uint64
	cookie uint64
	nsid   int32 // or -1
	// hostLink is 0 for a macvlan, which the host's links do not show.
	hostLink int32
	addrs    []netip.Addr
	// selfMade is what it has put on a tun of its own.
	selfMade []netip.Addr
	link     link.Link
	// hidden is whether its addresses are on no interface, as with gVisor.
	forgotten, pinned, process, hidden bool
}

var hostNetNS = kernel.NamespaceID{Inode: 1}

func newWorld() *world {
	return &world{now: store.Instant{Boot: "boot", Uptime: time.Minute, Wall: time.Now()}, running: map[string]*sandbox{},
		machine: store.Machine{ID: "1", Hostname: "node1"}, cache: map[string]gc.CacheEntry{}}
}

// clock never gives two calls one wall time.
func (w *world) clock() store.Instant {
	if w.now.Wall = w.now.Wall.Add(time.Microsecond); w.meanwhile != nil {
		w.meanwhile()
	}
	return w.now
}

func (w *world) sleep(_ context.Context, d time.Duration) error {
	w.now.Uptime, w.now.Wall = w.now.Uptime+d, w.now.Wall.Add(d)
	return nil
}

func (w *world) lowestFree(from int32, used func(*sandbox) int32) int32 {
	for slices.ContainsFunc(slices.Collect(maps.Values(w.running)), func(s *sandbox) bool { return used(s) == from }) {
		from++
	}
	return from
}

// start makes a sandbox with a veth, as bridge does before it asks for an address.
func (w *world) start(pod string) *sandbox {
	w.serial++
	s := &sandbox{
		path: fmt.Sprint("/run/netns/", w.serial), cookie: uint64(w.serial), hostLink: w.serial, pinned: true, process: true,
		inode: uint64(w.lowestFree(2, func(s *sandbox) int32 { return int32(s.inode) })), nsid: w.lowestFree(0, func(s *sandbox) int32 { return s.nsid }),
	}
	w.running[pod] = s
	return s
}

func (w *world) id(s *sandbox) kernel.NamespaceID {
	if w.noCookies {
		return kernel.NamespaceID{Inode: s.inode}
	}
	return kernel.NamespaceID{Inode: s.inode, Cookie: s.cookie}
}

func (s *sandbox) processPath() string { return fmt.Sprint("/proc/", s.cookie, "/ns/net") }

func (w *world) pinnedAt(path string) *sandbox {
	for _, s := range w.running {
		if !w.elsewhere && ((s.pinned && s.path == path) || (s.process && s.processPath() == path)) {
			return s
		}
	}
	return nil
}

func (w *world) Identify(path string, _ store.IfName) store.NetNS {
	s := w.pinnedAt(path)
	if s.nsid < 0 {
		s.nsid = kernel.MinUniqueNSID + int32(s.cookie)
	}
	id := w.id(s)
	return store.NetNS{Machine: w.machine, Path: path, Inode: id.Inode, Cookie: id.Cookie, NSID: s.nsid, HasNSID: true, HostLink: s.hostLink, SeenFrom: store.Vantage{Net: hostNetNS.Inode}}
}

func (w *world) Describe(ns kernel.Namespace) (store.NetNS, bool) {
	if ns.Path != "" {
		return w.Identify(ns.Path, ""), true
	} else if len(ns.HostLinks) == 0 {
		return store.NetNS{}, false
	}
	return store.NetNS{Machine: w.machine, NSID: ns.NSID, HasNSID: true, HostLink: ns.HostLinks[0].Index, SeenFrom: store.Vantage{Net: hostNetNS.Inode}}, true
}

func (w *world) Machine() store.Machine { return w.machine }

func (w *world) readCache() ([]gc.CacheEntry, error) {
	return slices.SortedFunc(maps.Values(w.cache), func(a, b gc.CacheEntry) int { return cmp.Compare(a.Owner.ID, b.Owner.ID) }), nil
}

func (w *world) GiveIDs(context.Context) (bool, error) {
	if w.failsFrom != 0 && w.failsFrom <= kernel.Tasks {
		return true, errors.New("no answer")
	}
	for _, s := range w.running {
		if s.nsid < 0 && (s.pinned || s.process) {
			s.nsid = kernel.MinUniqueNSID + int32(s.cookie)
		}
	}
	return false, nil
}

func (w *world) Locate(was store.NetNS) kernel.Sighting {
	if s := w.pinnedAt(was.Path); s != nil {
		return kernel.Sighting{Presence: kernel.Alive, ID: w.id(s)}
	} else if w.elsewhere || was.Inode == 0 {
		return kernel.Sighting{Why: "out of sight", NoNetNS: true}
	}
	return kernel.Sighting{Presence: kernel.Gone}
}

// Holders reaches the sandboxes that have an ID.
func (w *world) Holders(_ context.Context, q kernel.Question) (kernel.Answer, error) {
	if w.failsFrom == kernel.HostLinks {
		return kernel.Answer{}, errors.New("no answer")
	}
	holders := kernel.Holders{}
	for _, a := range w.hostAddrs {
		holders[a] = append(holders[a], kernel.Holder{NSID: -1, Index: 1})
	}
	for _, s := range w.running {
		for i, addrs := range [][]netip.Addr{s.onInterface(), s.selfMade} {
			for _, a := range addrs {
				if s.nsid >= 0 && s.nsid != q.Sandbox.NSID {
					holders[a] = append(holders[a], kernel.Holder{NSID: s.nsid, Index: 2 + int32(i)})
				}
			}
		}
	}
	return kernel.Answer{Holders: holders}, nil
}

func (w *world) MayHave(a netip.Addr) bool { return slices.Contains(w.hostAddrs, a) }

func (s *sandbox) onInterface() []netip.Addr {
	if s.hidden {
		return nil
	}
	return s.addrs
}

// Look shows of each sandbox only what the query would really reach.
func (w *world) Look(_ context.Context, q kernel.Query) (kernel.View, error) {
	view := kernel.View{Here: hostNetNS, BootStamp: w.bootStamp}
	if w.failsFrom != 0 && q.Depth >= w.failsFrom {
		return view, errors.New("no answer")
	} else if w.elsewhere {
		return kernel.View{Here: kernel.NamespaceID{Inode: 99}}, nil
	}
	view.Namespaces = []kernel.Namespace{{Host: true, Where: "the host", Interfaces: []kernel.Interface{
		{Index: 1, Addrs: w.hostAddrs, Idle: true},
		{Name: "red", Link: link.Link{Kind: link.Parent, Name: "red"}}, {Name: "blue", Link: link.Link{Kind: link.Parent, Name: "blue"}},
	}}}
	for _, pod := range slices.Sorted(maps.Keys(w.running)) {
		s := w.running[pod]
		ns := kernel.Namespace{Where: pod, Link: "eth0", Addrs: s.onInterface(), NSID: s.nsid, HasNSID: s.nsid >= 0}
		ns.Interfaces = []kernel.Interface{{Index: 2, Addrs: ns.Addrs}, {Index: 3, Addrs: s.selfMade}}
		if s.hostLink != 0 {
			ns.HostLinks = []kernel.HostLink{{Index: s.hostLink, Bridge: 1}}
		}
		if s.pinned && (q.Depth >= kernel.Pins || slices.Contains(q.Paths, s.path)) {
			ns.ID, ns.Path, ns.Pins = w.id(s), s.path, []string{s.path}
		}
		if s.process && q.Depth >= kernel.Tasks {
			ns.ID, ns.PID, ns.Path = w.id(s), 1, cmp.Or(ns.Path, s.processPath())
		}
		if s.hostLink != 0 || ns.Path != "" {
			ns.Interfaces[0].Link, ns.Interfaces[0].Given = s.link, true
		}
		if ns.Path != "" {
			ns.Interfaces[1].Link.Kind = link.Nowhere
		}
		if ns.HasNSID || ns.Path != "" {
			view.Namespaces = append(view.Namespaces, ns)
		}
	}
	return view, nil
}

func (w *world) CheckPlace([]int) error {
	if w.elsewhere {
		return errors.New("not in the runtime's namespaces")
	}
	return nil
}

func (*world) Unplug(kernel.Namespace, netip.Addr) error { return errors.ErrUnsupported }
func (*world) PIDs() []int                               { return []int{1} }

func (w *world) Sandboxes(context.Context) (all []gc.Sandbox, _ error) {
	for pod, s := range w.running {
		if !s.forgotten {
			all = append(all, gc.Sandbox{ID: store.ContainerID(ID(pod)), Ready: true, Addrs: s.addrs})
		}
	}
	return all, nil
}

// call runs a verb in this process, for a pod whose ID never changes.
func (w *world) call(t T, n Network, verb Verb, pod string) Reply {
	t.Helper()
	return w.callAs(t, n, verb, pod, PodArgs(pod))
}

func (w *world) callAs(t T, n Network, verb Verb, pod, cniArgs string) Reply {
	t.Helper()
	plugin := ipam.Plugin{
		Clock: w.clock, Kernel: w, ReadCache: w.readCache,
		Sleep: func(d time.Duration) { _ = w.sleep(context.Background(), d) },
	}
	args := &skel.CmdArgs{ContainerID: ID(pod), IfName: "eth0", Args: cniArgs, StdinData: []byte(n.Config())}
	if s := w.running[pod]; s != nil {
		args.Netns = s.path
	}
	var (
		out bytes.Buffer
		err error
	)
	switch verb {
	case Add:
		err = plugin.Add(context.Background(), args, &out)
	case GC:
		err = plugin.GC(context.Background(), args)
	default:
		err = plugin.Del(context.Background(), args)
	}
	if e, failed := errors.AsType[*types.Error](ipam.CNIError(err)); failed {
		return Reply{Code: e.Code, Msg: e.Msg, Details: e.Details}
	}
	reply, err := ParseReply(out.Bytes(), nil)
	Must(t, err)
	return reply
}

func TestCooldownRunsOnTheBootClock(t *testing.T) {
	w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/30"`)
	w.start("a")
	w.start("b")
	w.call(t, n, Add, "a")
	w.call(t, n, Del, "a")
	for _, step := range []time.Duration{time.Hour, -2 * time.Hour} {
		w.now.Wall = w.now.Wall.Add(step)
		Contains(t, w.call(t, n, Add, "b").Details, "the next is free in 30s")
	}
	w.now.Uptime += 30*time.Second - 1
	Contains(t, w.call(t, n, Add, "b").Details, "the next is free in 1s")
	w.now.Uptime++
	Equal(t, "address", w.call(t, n, Add, "b").Addrs, "10.0.0.2")
}

func TestSideStateStaysBounded(t *testing.T) {
	w := newWorld()
	n := Network{Name: "net", Version: "1.0.0", DataDir: Tmpfs(t, "size=1280k,nr_inodes=40"), IPAM: `"subnet":"fd00::/64","history":"256KiB"`}
	for i := range 100_000 {
		pod := fmt.Sprint("p", i)
		w.start(pod)
		Equal(t, "code", w.call(t, n, Add, pod).Code+w.call(t, n, Del, pod).Code, 0)
		delete(w.running, pod)
		w.now.Uptime += 10 * time.Millisecond
	}
	// Had the small filesystem filled, stamps would have been lost.
	s, err := store.Open(n.DataDir, "net", w.clock)
	Must(t, err)
	Equal(t, "cooling", len(s.Cooling(30*time.Second).Stamps()), 2999)
	Must(t, CheckStore(s))
	logged := 0
	for chunk := range s.History() {
		logged += len(chunk)
	}
	Equal(t, "the history is nearly full, and within its size", logged > 220<<10 && logged <= 256<<10, true)
}

// One DEL in four is lost, for a simulated day, on a /26 that 30 pods run in.
func TestSlowLeakRefusesNoAdd(t *testing.T) {
	w, n := newWorld(), Network{Name: "net", Version: "1.0.0", DataDir: Tmpfs(t, ""), IPAM: `"subnet":"10.0.0.0/26"`}
	for i := range 8640 {
		pod, oldest := fmt.Sprint("p", i), fmt.Sprint("p", i-30)
		s := w.start(pod)
		reply := w.call(t, n, Add, pod)
		Equal(t, pod+": "+reply.Details, reply.Code, 0)
		s.addrs = []netip.Addr{netip.MustParseAddr(reply.Addrs)}
		if delete(w.running, oldest); i%4 != 0 {
			w.call(t, n, Del, oldest)
		}
		_ = w.sleep(t.Context(), 10*time.Second)
	}
}

func TestCallersThatNeverRetryAreMadeToWait(t *testing.T) {
	const podman = "IgnoreUnknown=1;K8S_POD_NAME="
	for _, c := range []struct {
		policy, args string
		code         uint
		waited       time.Duration
	}{
		{``, podman + "b", 0, 20 * time.Second},
		{``, "IgnoreUnknown=1;NERDCTL_CNI_DHCP_HOSTNAME=b", 0, 20 * time.Second},
		{``, "IgnoreUnknown=1;NOMAD_JOB_ID=b", 0, 20 * time.Second},
		{``, PodArgs("b"), 11, 0},
		{``, "", 0, 20 * time.Second},
		{`,"cooldownPolicy":"strict"`, podman + "b", 11, 0},
		{`,"cooldownPolicy":"wait"`, PodArgs("b"), 0, 20 * time.Second},
	} {
		w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/30"`+c.policy)
		w.start("a")
		w.start("b")
		w.call(t, n, Add, "a")
		w.call(t, n, Del, "a")
		w.now.Uptime += 10 * time.Second
		before := w.now.Uptime
		Equal(t, c.args+c.policy, fmt.Sprint(w.callAs(t, n, Add, "b", c.args).Code, w.now.Uptime-before), fmt.Sprint(c.code, c.waited))
	}
}

func TestWaitingADDReclaimsWhatDiesMeanwhile(t *testing.T) {
	w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/30","cooldownPolicy":"wait"`)
	w.start("a")
	w.start("waits")
	w.call(t, n, Add, "a")
	w.call(t, n, Del, "a")
	start := w.now.Uptime
	w.meanwhile = func() {
		if w.now.Uptime > start {
			w.meanwhile = nil
			w.start("quicker")
			Equal(t, "the quicker one's address", w.call(t, n, Add, "quicker").Addrs, "10.0.0.2")
			delete(w.running, "quicker")
			w.now.Uptime += time.Second
		}
	}
	Equal(t, "address", w.call(t, n, Add, "waits").Addrs, "10.0.0.2")
}

// Each job needs the one address for a moment, and leaves it cooling for 30 s. The last would wait for six minutes.
func TestWaitEndsByTakingTheOldestAddress(t *testing.T) {
	w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/30"`)
	job := func(name string) {
		w.start(name)
		Equal(t, "the address of "+name, w.callAs(t, n.With(n.IPAM+`,"cooldownPolicy":"bestEffort"`), Add, name, "").Addrs, "10.0.0.2")
		w.callAs(t, n, Del, name, "")
		delete(w.running, name)
	}
	job("first")
	start, lastJob := w.now.Uptime, w.now.Uptime
	var others func()
	others = func() {
		if w.now.Uptime > lastJob {
			w.meanwhile, lastJob = nil, w.now.Uptime
			job(fmt.Sprint("job at ", lastJob))
			w.meanwhile = others
		}
	}
	w.start("last")
	w.meanwhile = others
	reply := w.callAs(t, n, Add, "last", "")
	w.meanwhile = nil
	Equal(t, "its address and its wait", fmt.Sprint(reply.Addrs, " ", w.now.Uptime-start), "10.0.0.2 5m0s")
}
