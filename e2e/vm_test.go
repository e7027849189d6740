//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// guestPhase is empty, except inside the virtual machine that vm.sh boots. There it tells the test what to do.
var guestPhase = sync.OnceValue(func() string {
	commandLine, _ := os.ReadFile("/proc/cmdline")
	_, phase, _ := strings.Cut(string(commandLine), "ipam_e2e_phase=")
	return strings.TrimSpace(phase)
})

const phasePassed = "the phase has passed"

// The test boots the machine, and runs itself in it.
func TestOnDebiansKernel(t *testing.T) {
	if guestPhase() != "" {
		t.Run("VLANs", testVLANs)
		t.Run("interfaces of a pod's own", testOwnInterfaces)
		// Linux 6.1 goes on with a long list of netns IDs by position, where later kernels end it. The probe needs every kind of link.
		for program, test := range map[string]string{"/kernel.test": "TestEveryHolderIsFoundAmongMany", "/probe.test": "TestEachKindOfLink"} {
			Contains(t, Run(t, exec.Command(guestPhase()+program, "-test.v", "-test.run", test)).String(), "--- PASS: "+test)
		}
		fmt.Println(phasePassed)
		return
	}
	program, err := os.Executable()
	Must(t, err)
	dir := t.TempDir()
	Equal(t, "the build", Run(t, exec.Command("go", "test", "-C", Root(), "-c", "-o", dir, "./gc/kernel")).Status, 0)
	Equal(t, "the probe's", Run(t, exec.Command("go", "test", "-C", Root()+"/controller", "-c", "-tags=e2e", "-o", dir, "./internal/shared/node/probe")).Status, 0)
	out := Run(t, exec.Command(Root()+"/e2e/vm.sh", dir, dir, program, "^TestOnDebiansKernel$")).String()
	Contains(t, out, phasePassed)
	Equal(t, "failures in "+out, strings.Count(out, "--- FAIL"), 0)
	t.Log(out)
}

// testVLANs runs in the virtual machine, since many a kernel for tests has no VLANs.
func testVLANs(t *testing.T) {
	const parents = `mkdir -p /run/netns && ip link add lan0 type dummy && ip link set lan0 up &&
		for id in 10 20; do ip link add link lan0 name lan0.$id up type vlan id $id; done &&
		ip link add trunk0 type bridge vlan_filtering 1 && ip link add port0 master trunk0 type dummy &&
		bridge vlan add dev port0 vid 2-4094`
	Equal(t, "making the parents", Run(t, exec.Command("sh", "-c", parents)).Status, 0)
	for main, top := range map[Binary]string{
		Bridge: `"type":"bridge","bridge":"vlans0","vlan":%d`, Macvlan: `"type":"macvlan","master":"lan0.%d"`,
	} {
		ask := func(vlan int) Reply {
			n := NewNetwork(t, `"subnet":"10.77.0.0/24"`).WithTop(fmt.Sprintf(top, vlan)).Using(main)
			call := n.Call(Add, fmt.Sprint(main, vlan), NewNetNS(t))
			call.Args += ";IP=10.77.0.5"
			return call.Run(t)
		}
		Equal(t, "the first", ask(10).Addrs, "10.77.0.5")
		Equal(t, "on another VLAN", ask(20).Addrs, "10.77.0.5")
		Contains(t, ask(10).Msg, "is not available")
	}

	n := NewNetwork(t, `"subnet":"10.78.0.0/30","cooldown":0`).WithTop(`"type":"bridge","bridge":"trunk0","vlan":30`).Using(Bridge)
	for _, pod := range []string{"healed by ADD", "collected"} {
		ns := NewNetNS(t)
		n.Add(t, pod, ns)
		ns.Destroy()
	}
	Equal(t, "beside a trunk", RunReport(t, n.Collector("--no-runtime", "--grace=0s")).Of("10.78.0.2"), "leaked/released")
}

// testOwnInterfaces has the kinds of interface that many a kernel for tests lacks.
func testOwnInterfaces(t *testing.T) {
	n, pod := NewNetwork(t, `"subnet":"10.79.0.0/29","rangeEnd":"10.79.0.4"`).WithTop(`"type":"bridge","bridge":"own0"`).Using(Bridge), NewNetNS(t)
	inPod := func(script string) {
		Equal(t, script, Run(t, exec.Command("nsenter", "--net="+pod.Path, "sh", "-ec", script)).String(), "exit 0\n")
	}
	n.Add(t, "greedy", pod)
	inPod("ip tuntap add tun0 mode tun; ip addr add 10.79.0.3/32 dev tun0; ip link add d0 type dummy; ip addr add 10.79.0.4/32 dev d0")
	Equal(t, "the tun's address", n.Add(t, "a", NewNetNS(t)), "10.79.0.3")
	// As KubeVirt does, it now bridges its veth to a tap.
	inPod("ip link add k6t type bridge; ip tuntap add tap0 mode tap; ip link set tap0 master k6t; ip link set eth0 master k6t")
	Contains(t, n.Call(Add, "b", NewNetNS(t)).Run(t).Details, "1 in use with no file (10.79.0.4")
}
