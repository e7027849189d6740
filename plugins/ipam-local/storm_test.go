package main_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// storm is pods that come and go while their CNI calls are killed at random.
type storm struct {
	t       *testing.T
	network Network
	// users maps an address to the pod that has it on an interface.
	users                        sync.Map
	calls, killed, granted, lost atomic.Int64
}

// run kills cmd at a random moment, one time in three.
func (s *storm) run(rng *rand.Rand, cmd *exec.Cmd, within time.Duration) (stdout []byte, killed bool, err error) {
	var out bytes.Buffer
	cmd.Stdout = &out
	if err := cmd.Start(); err != nil {
		return nil, false, err
	}
	if rng.IntN(3) == 0 {
		timer := time.AfterFunc(time.Duration(rng.Int64N(int64(within))), func() { _ = cmd.Process.Kill() })
		defer timer.Stop()
	}
	err = cmd.Wait()
	s.calls.Add(1)
	if killed = cmd.ProcessState.ExitCode() < 0; killed {
		s.killed.Add(1)
	}
	return out.Bytes(), killed, err
}

func (s *storm) call(rng *rand.Rand, c Call) (reply Reply, killed bool) {
	stdout, killed, err := s.run(rng, c.Command(), 40*time.Millisecond)
	if killed {
		return reply, true
	}
	if reply, err = ParseReply(stdout, err); err != nil || (reply.Code != 0 && !strings.Contains(reply.Msg, "no IP addresses")) {
		s.t.Errorf("%s: %v %s", c.Verb, err, stdout)
	}
	return reply, false
}

// pod lives one life. It may be on a veth or a macvlan, and may end with no DEL, or
// linger for a while with nothing but a socket to keep its netns.
func (s *storm) pod(rng *rand.Rand, name string) error {
	ns, err := TryNetNS(s.t)
	if err != nil {
		return err
	}
	defer ns.Destroy()
	if err := ns.TryPlug(rng.IntN(2) == 0); err != nil { // as the main plugins do, before they ask for an address
		return err
	}
	reply, killed := s.call(rng, s.network.Call(Add, name, ns))
	if !killed && reply.Code == 0 {
		s.granted.Add(1)
		if lostDEL, err := s.use(rng, name, ns, strings.Fields(reply.Addrs)); lostDEL || err != nil {
			return err
		}
	}
	for again := true; again; {
		_, again = s.call(rng, s.network.Call(Del, name, nil))
	}
	return nil
}

// use has the addresses on the pod's interface for all the time that s.users says so.
func (s *storm) use(rng *rand.Rand, name string, ns *NetNS, addrs []string) (lostDEL bool, err error) {
	var inside *netlink.Handle // its socket keeps the netns alive
	if err := ns.TryDo(func() (err error) { inside, err = netlink.NewHandle(unix.NETLINK_ROUTE); return err }); err != nil {
		return false, err
	}
	defer inside.Close()
	for _, a := range addrs {
		if other, shared := s.users.LoadOrStore(a, name); shared {
			return false, fmt.Errorf("%s and %s both have %s on an interface", name, other, a)
		}
	}
	if err := ns.TryAssign(addrs...); err != nil {
		return false, err
	}
	s.call(rng, s.network.Call(Check, name, ns))
	if lostDEL = rng.IntN(4) == 0; lostDEL {
		s.lost.Add(1)
		if err := errors.Join(unix.Unmount(ns.Path, unix.MNT_DETACH), os.Remove(ns.Path)); err != nil {
			return true, err
		}
		time.Sleep(time.Duration(rng.IntN(800)) * time.Millisecond)
	}
	eth0, err := inside.LinkByName("eth0")
	if err != nil {
		return lostDEL, err
	}
	// LinkDel returns long after the link has gone, when the address may rightly be another's.
	for _, a := range addrs {
		s.users.Delete(a)
	}
	return lostDEL, inside.LinkDel(eth0)
}

func TestKillStorm(t *testing.T) {
	const workers = 16
	s := &storm{t: t, network: NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/27"}],[{"subnet":"fd00::/123"}]],"cooldown":"20ms"`)}
	collect := func() *exec.Cmd { return s.network.Collector("--no-runtime", "--grace=0s") }
	target := int64(Scale(4000))
	MacvlanParent()
	// The tests' namespaces are a container. This pod's record shows the collector that it is the node.
	ns := NewNetNS(t)
	lasting := s.network.Add(t, "lasting", ns)
	ns.Plug(strings.Fields(lasting)...)
	var all sync.WaitGroup
	for w := range uint64(workers) {
		all.Go(func() {
			rng := rand.New(rand.NewPCG(w, 3))
			for i := 0; s.calls.Load() < target && !t.Failed(); i++ {
				if err := s.pod(rng, fmt.Sprint("p", w, "-", i)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	all.Go(func() {
		for rng := rand.New(rand.NewPCG(workers, 3)); s.calls.Load() < target && !t.Failed(); {
			if stdout, killed, err := s.run(rng, collect(), 200*time.Millisecond); err != nil && !killed {
				t.Errorf("ipam-gc: %v: %s", err, stdout)
			}
		}
	})
	all.Wait()
	t.Logf("%d processes, %d killed; %d pods started, %d with no DEL", s.calls.Load(), s.killed.Load(), s.granted.Load(), s.lost.Load())
	Equal(t, "the storm did its work", min(s.killed.Load(), s.granted.Load(), s.lost.Load()) > 50, true)

	s.network.CheckWhole(t)
	time.Sleep(time.Second) // for the kernel to let go of the last namespaces
	last := Run(t, collect())
	Equal(t, last.String(), s.network.Reserved(t), lasting)
}
