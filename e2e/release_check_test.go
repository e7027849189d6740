//go:build e2e && release

package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// This file has the tests that are too slow for every change. make release-check runs them.

func TestReleaseIsReproducible(t *testing.T) {
	f := &fleet{cluster: &cluster{machine: newMachine(t)}}
	f.startRegistry()
	const sums = " >&2; cd dist; sha256sum *.tar *.tar.gz *.tgz *.yaml"
	first := f.sh(inClone + "make -s release PUSH=" + registry + sums)
	Equal(t, "a second build", f.sh(inClone+"rm -r dist; make -s release KEY=$NODE/cosign.key PUSH="+registry+sums), first)
	for _, name := range []string{"agent", "controller"} {
		Contains(t, readFile(t, f.dir+"/clone/dist/ipam-"+name+".oci.tar"), `"architecture":"amd64"`, `"architecture":"arm64"`)
	}
}

func TestArm64Binaries(t *testing.T) {
	n, ns, dir := NewNetwork(t, `"subnet":"10.0.0.0/24"`), NewNetNS(t), t.TempDir()
	Must(t, exec.Command("sh", "-c", `tar -C "$0" --strip-components 1 -xf "$TESTBED_ROOT"/dist/*-arm64.tar.gz`, dir).Run())
	emulated := func(cmd *exec.Cmd) string {
		under := exec.Command("qemu-aarch64", append([]string{dir + "/bin/" + filepath.Base(cmd.Path)}, cmd.Args[1:]...)...)
		under.Env, under.Stdin = cmd.Env, cmd.Stdin
		return Run(t, under).String()
	}
	Contains(t, emulated(n.Call(Add, "a", ns).Command()), "exit 0", "10.0.0.2/24")
	Contains(t, emulated(n.Call(Add, "b", nil).Command()), "exit 0", "10.0.0.3/24")
	Contains(t, emulated(n.Call(Del, "a", ns).Command()), "exit 0")
	// qemu-user passes on only the netlink messages that it knows, so the kernel's evidence may be lacking.
	Equal(t, "status shows 1 used and 1 cooling", regexp.MustCompile(`253 +1 +1 +251`).MatchString(emulated(n.Collector("status", "--no-runtime"))), true)
	Equal(t, "reserved", n.Reserved(t), "10.0.0.3")
}

func TestDistIsComplete(t *testing.T) {
	check := exec.Command("sh", "-ec", "sha256sum -c SHA256SUMS; tar -xOf *-arm64.tar.gz --wildcards '*/bin/ipam-local' | od -An -j18 -N1 -tx1")
	check.Dir = Root() + "/dist"
	Contains(t, Run(t, check).String(), "exit 0", "amd64.tar.gz: OK", "arm64.tar.gz: OK", "amd64.deb: OK", "arm64.deb: OK", "x86_64.rpm: OK", "aarch64.rpm: OK",
		" b7\n") // the ELF machine number of arm64
}

func TestHostLocalRunsDry(t *testing.T) {
	Equal(t, "pods started", fmt.Sprint(laps(t, HostLocal)), "[100 100 53 0 0 0 0]")
}

// The test boots the machine three times, and runs itself in it for one phase each time.
func TestRebootAndPowerCut(t *testing.T) {
	if guestPhase() != "" {
		runPhase(t, guestPhase())
		return
	}
	program, err := os.Executable()
	Must(t, err)
	dir := t.TempDir()
	for _, phase := range []string{"main-job", "after-reboot", "after-power-cut"} {
		out := Run(t, exec.Command(Root()+"/e2e/vm.sh", dir, phase, program, "^TestRebootAndPowerCut$")).String()
		Contains(t, out, phasePassed)
		Equal(t, "failures in "+out, strings.Count(out, "--- FAIL"), 0)
		t.Log(out)
	}
}

func runPhase(t testing.TB, phase string) {
	n := newNode(t, conflist(bridge, Plugin, fiveAddresses))
	Equal(t, "cgroups", n.sh("stat -fc %T /sys/fs/cgroup"), "cgroup2fs")
	t.Log("Linux ", n.sh("uname -r"))
	if phase == "main-job" {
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
