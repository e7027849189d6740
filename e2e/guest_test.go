//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

const guestMAC = "02:00:00:00:00:99"

// guest is a netns that stands for a virtual machine. Its cable is a veth, whose other end, tap0, is in the pod that it runs in.
type guest struct {
	t     testing.TB
	ns    *NetNS
	addrs []string
	// pod is the path of the netns that has tap0.
	pod string
}

func (g *guest) in(netns, script string) {
	g.t.Helper()
	Equal(g.t, script, Run(g.t, exec.Command("nsenter", "--net="+netns, "sh", "-ec", script)).String(), "exit 0\n")
}

// newGuest starts one with the addresses of its first pod, which are one of each family.
func newGuest(t testing.TB, first *workload) *guest {
	g := &guest{t: t, ns: NewNetNS(t), addrs: strings.Fields(first.addrs)}
	g.pod = g.ns.Path
	g.in(g.pod, fmt.Sprintf(`ip link add eth0 up address %s type veth peer name tap0
		ip addr add %s/24 dev eth0; ip addr add %s/64 nodad dev eth0`, guestMAC, g.addrs[0], g.addrs[1]))
	g.moveTo(first)
	return g
}

// moveTo does what virt-handler's bridge binding does: the pod's interface loses its addresses and its MAC, and is bridged to the guest.
// The guest then announces itself, as qemu does.
func (g *guest) moveTo(w *workload) {
	g.t.Helper()
	next := w.host.path("/run/netns/" + w.sandbox)
	g.in(next, `ip addr flush dev net1; ip link set net1 address 02:00:00:00:00:98; ip link add name k6t up type bridge; ip link set net1 master k6t`)
	g.in(g.pod, "ip link set tap0 netns "+next)
	g.in(next, "ip link set tap0 up master k6t")
	g.pod = next
	g.in(g.ns.Path, `for i in $(seq 20); do busybox arping -q -U -c1 -I eth0 `+g.addrs[0]+` &
		busybox ping -q -c1 -W1 10.1.0.1 >/dev/null && busybox ping -q -c1 -W1 fd00:1::1 >/dev/null && exit 0; done; exit 1`)
}

// keepAsking pings each address from the API server's machine, which forgets its neighbours again and again. One frame from a
// migration's target would teach the switches that the guest has moved. The function that it returns stops it, and fails if a ping was lost.
func (l *light) keepAsking(addrs string) (stop func()) {
	var (
		running   sync.WaitGroup
		isStopped atomic.Bool
	)
	for addr := range strings.FieldsSeq(addrs) {
		running.Go(func() {
			for !isStopped.Load() {
				out, err := l.try("ip neigh flush to " + addr + "; busybox ping -q -c 20 -i 0.02 -W 3 " + addr)
				if err != nil || !strings.Contains(out, " 0% packet loss") {
					l.t.Error("a client has lost pings: ", out, err)
					return
				}
			}
		})
	}
	return func() { isStopped.Store(true); running.Wait() }
}
