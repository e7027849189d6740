package main_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// inPod returns cmd in a container that sees none of the host's pins. The first flags
// are those of unshare. It is not process 1, as it would not be under a shell.
func inPod(cmd *exec.Cmd, unshare ...string) *exec.Cmd {
	script := SameBoot + `umount -l /run/netns/* 2>/dev/null; mount -t tmpfs tmpfs /run/netns && "$@"; exit $?`
	return exec.Command("unshare", slices.Concat(unshare, []string{"--mount", "sh", "-c", script, "sh"}, cmd.Args)...)
}

var ownPIDs = []string{"--pid", "--fork", "--mount-proc"}

func TestAbsenceCountsOnlyFromTheRightPlace(t *testing.T) {
	for _, plugin := range []Binary{Plugin, HostLocal} {
		t.Run(string(plugin), func(t *testing.T) {
			n := NewNetwork(t, subnet).Using(plugin)
			running(t, n, "orphan")
			podman, _ := running(t, n, "podman")
			podman.Start()
			ownNetNS, own := running(t, n, "the-collectors-own")
			before := Fingerprint(t, n.DataDir)
			for name, c := range map[string]struct {
				runtime string
				unshare []string
			}{
				"its own pod is READY":   {NewRuntime(t, own).Flag(), ownPIDs},
				"no pod is READY":        {NewRuntime(t).Flag(), ownPIDs},
				"it has the host's PIDs": {NewRuntime(t).Flag(), nil},
				"no runtime":             {"--no-runtime", ownPIDs},
			} {
				var report Report
				ownNetNS.Do(func() (err error) {
					report, err = TryReport(inPod(n.Collector(c.runtime, now, "--network=net"), c.unshare...))
					return err
				})
				verdicts(t, report, map[string]string{"10.0.0.2": "unverified", "10.0.0.3": "unverified"})
				Equal(t, name+": "+report.String(), fmt.Sprint(report.Status, report.Complete), "1 false")
				Contains(t, report.Stderr, "hostNetwork and hostPID")
				Equal(t, "the data directory", Fingerprint(t, n.DataDir), before)
			}
		})
	}
}

// From the host's netns, a recorded ID is proof even without the host's PIDs. Nothing else is.
func TestHostNetworkWithoutHostPID(t *testing.T) {
	n := NewNetwork(t, subnet)
	leak(t, n, "recorded")
	hidden := NewNetNS(t)
	hidden.PlugMacvlan(n.Using(HostLocal).Add(t, "hidden", hidden))
	runtime := NewRuntime(t).Flag()
	// On a node that is itself a container, a pod sees another boot ID than the node's.
	otherBoot := exec.Command("unshare", slices.Concat(ownPIDs, n.Collector(runtime, now).Args)...)
	verdicts(t, RunReport(t, otherBoot), map[string]string{"10.0.0.2": "unverified"})

	report := RunReport(t, inPod(n.Collector(runtime, now, "--network=net"), ownPIDs...))
	verdicts(t, report, map[string]string{"10.0.0.2": "leaked/released", "10.0.0.3": "unverified"})
	Contains(t, report.String(), "exit 1", "not in the runtime's PID namespace")
	Contains(t, Run(t, inPod(n.Collector("release", "10.0.0.3", runtime), ownPIDs...)).String(), "exit 1", "may be in use")

	// With both, the runtime's mounts can be read through /proc.
	verdicts(t, RunReport(t, inPod(n.Collector(runtime, now, "--network=net"))), map[string]string{"10.0.0.3": "held"})
}

func TestRunThatFindsAllInUseWalksNothing(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, ours := running(t, n, "ours")
	_, theirs := running(t, n.Using(HostLocal), "theirs")
	ns := NewNetNS(t)
	ns.PlugMacvlan(n.Add(t, "macvlan", ns))
	ns.Start()
	for _, flag := range []string{NewRuntime(t, ours, theirs, Sandbox{Pod: "macvlan", Ready: true}).Flag(), "--no-runtime"} {
		listed := false
		out := Trace(t, n.Collector(flag, now), "/proc", func(s Step) Fault {
			listed = listed || (s.Call == "getdents" && s.Path == "") || s.Path == "/thread-self/mountinfo"
			return Fault{}
		})
		Equal(t, "read /proc or a mount table: "+out.String(), fmt.Sprint(listed, out.Status), "false 0")
	}
}

func TestAdoptionLetsADeathBeProvedLater(t *testing.T) {
	n, cache := NewNetwork(t, `"subnet":"10.0.0.0/29"`).Using(HostLocal), t.TempDir()
	onVeth, _ := running(t, n, "veth")
	onMacvlan := NewNetNS(t)
	onMacvlan.PlugMacvlan(n.Add(t, "macvlan", onMacvlan))
	CacheEntry{Network: "net", ID: ID("macvlan"), Pod: "web", NetNS: onMacvlan.Path}.Write(t, cache)
	n.Write(t, "10.0.0.4", "router")
	router := NewNetNS(t)
	router.Plug("10.0.0.4")
	// Two networks have this address, so whose netns that is cannot be told.
	twin := n
	twin.Name = "twin"
	n.Write(t, "10.0.0.5", Owned("in a VM"))
	twin.Write(t, "10.0.0.5", Owned("twin"))
	twinNetNS := NewNetNS(t)
	twinNetNS.Plug("10.0.0.5")

	before := Fingerprint(t, n.Dir()+"/10.0.0.2")
	Equal(t, "a healthy run", Run(t, n.Collector("--cni-cache-dir", cache)).Stdout,
		"5 reservations in 2 networks: 5 held; nothing to do; this host has no CRI runtime, so only the kernel was asked\n")
	Equal(t, "host-local's file", Fingerprint(t, n.Dir()+"/10.0.0.2"), before)
	Contains(t, Run(t, n.Collector("list", "web", "--cni-cache-dir", cache)).Stdout, "  web  ")
	for _, ns := range []*NetNS{onVeth, onMacvlan, router, twinNetNS} {
		ns.Destroy()
	}
	verdicts(t, RunReport(t, n.Collector(now)), map[string]string{
		"10.0.0.2": "leaked/released", "10.0.0.3": "leaked/released", "10.0.0.4": "foreign", "10.0.0.5": "unverified unverified",
	})
}

// suggested runs, as it is printed, the command at the end of a reason or a line of advice.
func suggested(t *testing.T, text string) Outcome {
	t.Helper()
	at := regexp.MustCompile(`run: (ipam-gc.*)`).FindStringSubmatch(text)
	if at == nil {
		t.Fatal("no command is suggested in: ", text)
	}
	cmd := exec.Command("sh", "-c", at[1])
	cmd.Env = append(os.Environ(), "PATH="+BinDir()+":"+os.Getenv("PATH"))
	return Run(t, cmd)
}

func TestSuggestedCommandsWorkAsPrinted(t *testing.T) {
	const uuid = "0b7e3c1a-52f4-4d0e-9a41-6f1d2c3b4a59"
	for _, flags := range [][]string{nil, {"--no-runtime"}, {NewRuntime(t).Flag()}} {
		for _, owner := range []string{ID("podman"), "default-" + ID("nerdctl"), uuid, "router"} {
			for _, cached := range []bool{false, true} {
				n, cache := NewNetwork(t, subnet), t.TempDir()
				n.DataDir += "/it's here"
				n.Write(t, "10.0.0.2", owner+"\r\neth0")
				if cached {
					CacheEntry{Network: "net", ID: owner, NetNS: "/run/netns/gone"}.Write(t, cache)
				}
				run := func(args ...string) *exec.Cmd {
					return n.Collector(slices.Concat(args, flags, []string{"--cni-cache-dir", cache})...)
				}
				Equal(t, "status", Run(t, run()).Status, 0)
				reason := suggested(t, Run(t, run("status")).Stdout).Stdout
				Equal(t, reason+suggested(t, reason).String(), n.Reserved(t), "")
			}
		}
	}
}

func TestHostLocalsFilesAfterAReboot(t *testing.T) {
	n := NewNetwork(t, subnet).Using(HostLocal)
	n.Add(t, "a", nil)
	n.Write(t, "10.0.0.9", "router")
	n.Backdate(t)
	Contains(t, Run(t, n.Collector("status")).Stdout, "1 leaked, 1 foreign")
	verdicts(t, RunReport(t, n.Collector()), map[string]string{"10.0.0.2": "leaked/released", "10.0.0.9": "foreign"})
}

// The container's own address is in no network that it is asked about, as under Docker.
func TestContainerThatShowsNoSignOfBeingTheNode(t *testing.T) {
	n, cache := NewNetwork(t, subnet).Using(HostLocal), t.TempDir()
	ns, _ := running(t, n, "alive")
	n.Cache(t, cache, "alive", ns.Path, "10.0.0.2")
	container := NewNetNS(t)
	container.Plug("172.17.0.2")
	var report Report
	container.Do(func() (err error) {
		report, err = TryReport(inPod(n.Collector("--no-runtime", now, "--network=net", "--cni-cache-dir", cache), ownPIDs...))
		return err
	})
	verdicts(t, report, map[string]string{"10.0.0.2": "unverified"})
	Contains(t, report.String(), "exit 1", "run it on the host")
}

func TestAnotherBootIDIsNoProofAgainstALiveNetNS(t *testing.T) {
	n, ns := NewNetwork(t, subnet), NewNetNS(t)
	n.Add(t, "starting", ns)
	ns.Plug()
	NewBootID(t)
	verdicts(t, RunReport(t, n.Collector("--no-runtime")), map[string]string{"10.0.0.2": "held"})
}

func TestFailedWalkKeepsOnlyWhatNeededIt(t *testing.T) {
	n := NewNetwork(t, subnet)
	leak(t, n, "recorded")
	n.Write(t, "10.0.0.9", Owned("of-host-local"))
	out := Trace(t, n.Collector(NewRuntime(t).Flag(), now, "--network=net"), "/proc", func(s Step) Fault {
		if s.Call == "getdents" && s.Path == "" {
			return Fault{Errno: unix.EIO}
		}
		return Fault{}
	})
	Equal(t, out.String(), fmt.Sprint(out.Status, " ", n.Reserved(t)), "1 10.0.0.9")
}

func TestMacvlanContainerWithNoCacheEntryIsAdopted(t *testing.T) {
	n, ns := NewNetwork(t, subnet).Using(HostLocal), NewNetNS(t)
	ns.PlugMacvlan(n.Add(t, "a", ns))
	verdicts(t, RunReport(t, n.Collector("--no-runtime", now)), map[string]string{"10.0.0.2": "held"})
	Contains(t, Run(t, n.Collector("release", "--no-runtime", "--teardown", "10.0.0.0/24")).String(), "exit 2", "only addresses")
	ns.Destroy()
	verdicts(t, RunReport(t, n.Collector("--no-runtime", now)), map[string]string{"10.0.0.2": "leaked/released"})
}
