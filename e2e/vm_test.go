//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// guestPhase is empty, except inside the virtual machine that vm.sh boots.
var guestPhase = sync.OnceValue(func() string {
	commandLine, _ := os.ReadFile("/proc/cmdline")
	_, phase, _ := strings.Cut(string(commandLine), "ipam_e2e_phase=")
	return strings.TrimSpace(phase)
})

const phasePassed = "the phase has passed"

// The test boots the machine three times, and runs itself in it for one phase each time.
func TestOnDebiansKernel(t *testing.T) {
	if guestPhase() != "" {
		runPhase(t, guestPhase())
		return
	}
	t.Parallel()
	program, err := os.Executable()
	Must(t, err)
	dir := t.TempDir()
	for _, phase := range []string{"main-job", "after-reboot", "after-power-cut"} {
		out := Run(t, exec.Command(Root()+"/e2e/vm.sh", dir, phase, program, "^TestOnDebiansKernel$")).String()
		Contains(t, out, phasePassed)
		Equal(t, "failures in "+out, strings.Count(out, "--- FAIL"), 0)
		t.Log(out)
	}
}

func runPhase(t *testing.T, phase string) {
	n := newNode(t, conflist(bridge, Plugin, fiveAddresses))
	Equal(t, "cgroups", n.sh("stat -fc %T /sys/fs/cgroup"), "cgroup2fs")
	t.Log("Linux ", n.sh("uname -r"))
	if phase == "main-job" {
		t.Run("VLANs", testVLANs)
		t.Run("interfaces of a pod's own", testOwnInterfaces)
		// The machine goes down with a full range: three files are ours, and two host-local's.
		for i, p := range n.mainJob()[:2] {
			Must(t, n.remove(p))
			Network{Binary: HostLocal, Name: "podnet", Version: "1.0.0", DataDir: "/var/lib/cni/networks", IPAM: fiveAddresses}.Add(t, fmt.Sprint("stock", i), nil)
		}
		fmt.Println(phasePassed)
		return
	}

	files := n.files().Reservations(t)
	Equal(t, "the range is full", len(files), 5)
	empty := 0
	for _, owner := range files {
		if owner == "" {
			empty++
		}
	}
	t.Log(empty, " of the files are empty")
	Equal(t, "the power cut, and only that, has left empty files", empty > 0, phase == "after-power-cut")
	// A strict cooldown of an hour shows that no pod has to wait, and there is no collector.
	n.write(confFile, conflist(bridge, Plugin, `"subnet":"10.88.0.0/29","cooldown":"1h"`))
	n.sh("rm /usr/local/bin/ipam-gc")
	n.restartRuntime()
	var pods []*pod
	for i := range 5 {
		pods = append(pods, n.pod(fmt.Sprint(phase, i)))
	}
	n.ownOnly(pods...)
	fmt.Println(phasePassed)

	if phase == "after-reboot" {
		// The journal commits the new names every few seconds, and their content much later.
		dir, err := os.Open(n.files().Dir())
		Must(t, errors.Join(err, dir.Sync()))
		Must(t, os.WriteFile("/proc/sysrq-trigger", []byte("o"), 0))
		time.Sleep(time.Minute)
	}
}

// Linux 6.1 goes on with a long list of netns IDs by position, where later kernels end it.
func TestIDListOnDebiansKernel(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	build := exec.Command("go", "test", "-C", Root(), "-c", "-o", dir, "./gc/kernel")
	Equal(t, "the build", Run(t, build).Status, 0)
	out := Run(t, exec.Command(Root()+"/e2e/vm.sh", dir, "list", dir+"/kernel.test", "^TestEveryHolderIsFoundAmongMany$"))
	Contains(t, out.String(), "--- PASS: TestEveryHolderIsFoundAmongMany")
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
