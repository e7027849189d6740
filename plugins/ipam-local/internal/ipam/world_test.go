package ipam_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/gc"
	. "github.com/ipamlocal/ipam-local/internal/testbed"
	"github.com/ipamlocal/ipam-local/plugins/ipam-local/internal/ipam"
	"github.com/ipamlocal/ipam-local/store"
)

func TestMain(m *testing.M) { Main(m.Run) }

// world is a clock, a kernel and a runtime that a test can steer.
type world struct {
	now     store.Instant
	running map[string]*sandbox // by pod, which is also the netns path
	cookies uint64
}

type sandbox struct {
	cookie    uint64
	addrs     []netip.Addr
	forgotten bool
}

// Every netns gets the same inode, which is the worst that reuse can do.
const inode = 7

func newWorld() *world {
	return &world{now: store.Instant{Boot: "boot", Uptime: time.Minute, Wall: time.Now()}, running: map[string]*sandbox{}}
}

// clock never gives two calls one wall time.
func (w *world) clock() store.Instant {
	w.now.Wall = w.now.Wall.Add(time.Microsecond)
	return w.now
}

func (w *world) sleep(_ context.Context, d time.Duration) error {
	w.now.Uptime, w.now.Wall = w.now.Uptime+d, w.now.Wall.Add(d)
	return nil
}

func (w *world) start(pod string) {
	w.cookies++
	w.running[pod] = &sandbox{cookie: w.cookies}
}

func (w *world) Identify(path string) store.NetNS {
	return store.NetNS{Path: path, Inode: inode, Cookie: w.running[path].cookie}
}

func (w *world) Locate(was store.NetNS) gc.Sighting {
	if s := w.running[was.Path]; s != nil && s.cookie == was.Cookie {
		return gc.Sighting{Presence: gc.Alive, ID: gc.NamespaceID{Inode: inode, Cookie: s.cookie}}
	}
	return gc.Sighting{Presence: gc.Gone}
}

func (w *world) Scan(context.Context) (all []gc.Namespace, _ error) {
	for pod, s := range w.running {
		all = append(all, gc.Namespace{ID: gc.NamespaceID{Inode: inode, Cookie: s.cookie}, Where: pod, PID: 1, Link: "eth0", Addrs: s.addrs})
	}
	return all, nil
}

func (w *world) Sandboxes(context.Context) (all []gc.Sandbox, _ error) {
	for pod, s := range w.running {
		if !s.forgotten {
			all = append(all, gc.Sandbox{ID: store.ContainerID(ID(pod)), Ready: true, Addrs: s.addrs})
		}
	}
	return all, nil
}

// call runs an ADD or a DEL in this process.
func (w *world) call(t T, n Network, verb Verb, pod string) Reply {
	t.Helper()
	plugin := ipam.Plugin{Clock: w.clock, Kernel: w}
	args := &skel.CmdArgs{ContainerID: ID(pod), IfName: "eth0", Netns: pod, Args: PodArgs(pod), StdinData: []byte(n.Config())}
	var (
		out bytes.Buffer
		err error
	)
	if verb == Add {
		err = plugin.Add(context.Background(), args, &out)
	} else {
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
	n := Network{Name: "net", Version: "1.0.0", DataDir: Tmpfs(t, "size=1m,nr_inodes=32"), IPAM: `"subnet":"fd00::/64"`}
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
}
