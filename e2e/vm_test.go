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
		for id in 10 20; do ip link add link lan0 name lan0.$id up type vlan id $id; done`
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
}
