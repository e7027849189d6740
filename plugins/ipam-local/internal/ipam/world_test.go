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
	"github.com/ipamlocal/ipam-local/plugins/ipam-local/internal/ipam"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
	"github.com/ipamlocal/ipam-local/testbed/fakenode"
)

func TestMain(m *testing.M) { MainInShards(m) }

// world is a fake node on which the verbs run in this process.
type world struct {
	*fakenode.Node
	removeHostPorts func(context.Context, []*gc.CacheEntry) error
}

func newWorld() *world { return &world{Node: fakenode.New()} }

// call runs a verb in this process, for a pod whose ID never changes.
func (w *world) call(t T, n Network, verb Verb, pod string) Reply {
	t.Helper()
	return w.callAs(t, n, verb, pod, PodArgs(pod))
}

func (w *world) callAs(t T, n Network, verb Verb, pod, cniArgs string) Reply {
	t.Helper()
	plugin := ipam.Plugin{
		Clock: w.Clock, Kernel: w, ReadCache: w.ReadCache, RemoveHostPorts: w.removeHostPorts,
		Sleep: func(d time.Duration) { _ = w.Sleep(context.Background(), d) },
	}
	args := &skel.CmdArgs{ContainerID: ID(pod), IfName: "eth0", Args: cniArgs, StdinData: []byte(n.Config())}
	if s := w.Running[pod]; s != nil {
		args.Netns = s.Path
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
	w.Start("a")
	w.Start("b")
	w.call(t, n, Add, "a")
	w.call(t, n, Del, "a")
	for _, step := range []time.Duration{time.Hour, -2 * time.Hour} {
		w.Now.Wall = w.Now.Wall.Add(step)
		Contains(t, w.call(t, n, Add, "b").Details, "the next is free in 30s")
	}
	w.Now.Uptime += 30*time.Second - 1
	Contains(t, w.call(t, n, Add, "b").Details, "the next is free in 1s")
	w.Now.Uptime++
	Equal(t, "address", w.call(t, n, Add, "b").Addrs, "10.0.0.2")
}

func TestSideStateStaysBounded(t *testing.T) {
	w := newWorld()
	n := Network{Name: "net", Version: "1.0.0", DataDir: Tmpfs(t, "size=1280k,nr_inodes=40"), IPAM: `"subnet":"fd00::/64","history":"256KiB"`}
	for i := range min(Scale(25_000), 100_000) { // the stamps of 25,000 alone would fill the filesystem
		pod := fmt.Sprint("p", i)
		w.Start(pod)
		Equal(t, "code", w.call(t, n, Add, pod).Code+w.call(t, n, Del, pod).Code, 0)
		delete(w.Running, pod)
		w.Now.Uptime += 10 * time.Millisecond
	}
	// Had the small filesystem filled, stamps would have been lost.
	s, err := store.Open(n.DataDir, "net", w.Clock)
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
		s := w.Start(pod)
		reply := w.call(t, n, Add, pod)
		Equal(t, pod+": "+reply.Details, reply.Code, 0)
		s.Addrs = []netip.Addr{netip.MustParseAddr(reply.Addrs)}
		if delete(w.Running, oldest); i%4 != 0 {
			w.call(t, n, Del, oldest)
		}
		_ = w.Sleep(t.Context(), 10*time.Second)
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
		{``, podman + "b;K8S_POD_NAMESPACE=b;K8S_POD_INFRA_CONTAINER_ID=1", 0, 20 * time.Second}, // podman 3
		{``, podman + "b;K8S_POD_NAMESPACE=b;K8S_POD_UID=1", 11, 0},
		{``, "IgnoreUnknown=1;NERDCTL_CNI_DHCP_HOSTNAME=b", 0, 20 * time.Second},
		{``, "IgnoreUnknown=1;NOMAD_JOB_ID=b", 0, 20 * time.Second},
		{``, PodArgs("b"), 11, 0},
		{``, "", 0, 20 * time.Second},
		{`,"cooldownPolicy":"strict"`, podman + "b", 11, 0},
		{`,"cooldownPolicy":"wait"`, PodArgs("b"), 0, 20 * time.Second},
	} {
		w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/30"`+c.policy)
		w.Start("a")
		w.Start("b")
		w.call(t, n, Add, "a")
		w.call(t, n, Del, "a")
		w.Now.Uptime += 10 * time.Second
		before := w.Now.Uptime
		Equal(t, c.args+c.policy, fmt.Sprint(w.callAs(t, n, Add, "b", c.args).Code, w.Now.Uptime-before), fmt.Sprint(c.code, c.waited))
	}
}

func TestWaitingADDReclaimsWhatDiesMeanwhile(t *testing.T) {
	w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/30","cooldownPolicy":"wait"`)
	w.Start("a")
	w.Start("waits")
	w.call(t, n, Add, "a")
	w.call(t, n, Del, "a")
	start := w.Now.Uptime
	w.Meanwhile = func() {
		if w.Now.Uptime > start {
			w.Meanwhile = nil
			w.Start("quicker")
			Equal(t, "the quicker one's address", w.call(t, n, Add, "quicker").Addrs, "10.0.0.2")
			delete(w.Running, "quicker")
			w.Now.Uptime += time.Second
		}
	}
	Equal(t, "address", w.call(t, n, Add, "waits").Addrs, "10.0.0.2")
}

// Each job needs the one address for a moment, and leaves it cooling for 30 s. The last would wait for six minutes.
func TestWaitEndsByTakingTheOldestAddress(t *testing.T) {
	w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/30"`)
	job := func(name string) {
		w.Start(name)
		Equal(t, "the address of "+name, w.callAs(t, n.With(n.IPAM+`,"cooldownPolicy":"bestEffort"`), Add, name, "").Addrs, "10.0.0.2")
		w.callAs(t, n, Del, name, "")
		delete(w.Running, name)
	}
	job("first")
	start, lastJob := w.Now.Uptime, w.Now.Uptime
	var others func()
	others = func() {
		if w.Now.Uptime > lastJob {
			w.Meanwhile, lastJob = nil, w.Now.Uptime
			job(fmt.Sprint("job at ", lastJob))
			w.Meanwhile = others
		}
	}
	w.Start("last")
	w.Meanwhile = others
	reply := w.callAs(t, n, Add, "last", "")
	w.Meanwhile = nil
	Equal(t, "its address and its wait", fmt.Sprint(reply.Addrs, " ", w.Now.Uptime-start), "10.0.0.2 5m0s")
}

// kubelet's pauses can be so long that the first failure has left the cooldown by the third try.
func TestSlowRetriesLeaveTheAddressToo(t *testing.T) {
	w, n := newWorld(), NewNetwork(t, `"subnet":"10.0.0.0/29"`)
	var addrs []string
	for range 3 {
		w.Start("a")
		addrs = append(addrs, w.call(t, n, Add, "a").Addrs)
		_ = w.Sleep(t.Context(), 10*time.Second)
		w.call(t, n, Del, "a")
		_ = w.Sleep(t.Context(), 29*time.Second)
	}
	Equal(t, "addresses", fmt.Sprint(addrs), "[10.0.0.2 10.0.0.2 10.0.0.3]")
}
