package main_test

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// addOn makes an ADD on another machine, for a sandbox of which this one sees nothing afterwards.
// With ownPIDs for the flags, that machine has only just booted.
func addOn(t *testing.T, machine store.Machine, n Network, pod string, flags ...string) Reply {
	t.Helper()
	const script = `mount -t tmpfs tmpfs /run && hostname "$1" && echo "$2" >/run/id && mount --bind /run/id /etc/machine-id &&
		cat /proc/sys/kernel/random/uuid >/run/boot && mount --bind /run/boot /proc/sys/kernel/random/boot_id &&
		touch /run/pod && unshare --net=/run/pod true && CNI_NETNS=/run/pod exec "$0"`
	add := n.Call(Add, pod, nil).Command()
	cmd := exec.Command("unshare", append(flags, "--uts", "--net", "--mount", "sh", "-c", script, add.Path, machine.Hostname, machine.ID)...)
	cmd.Env, cmd.Stdin = add.Env, add.Stdin
	reply, err := ParseReply(cmd.Output())
	Must(t, err)
	return reply
}

// withMachineID gives this machine an ID until the test ends.
func withMachineID(t *testing.T) store.Machine {
	t.Helper()
	Shadow(t, "/etc", "machine-id")
	WriteFile(t, "/etc/machine-id", "1111\n")
	return kernel.New().Machine()
}

func TestTwoNodesShareADataDirectory(t *testing.T) {
	withMachineID(t)
	n, other := NewNetwork(t, `"subnet":"10.0.0.0/29","rangeEnd":"10.0.0.4","cooldown":0`), store.Machine{ID: "2222", Hostname: "node2"}
	Equal(t, "the other's address", addOn(t, other, n, "theirs").Addrs, "10.0.0.2")
	// host-local's file may be of either node, however old it is. It is in another network of the directory too.
	second := n
	second.Name = "second"
	for _, network := range []Network{n, second} {
		network.Write(t, "10.0.0.4", Owned("of host-local"))
		Must(t, os.Chtimes(network.Dir()+"/10.0.0.4", time.Time{}, time.Now().AddDate(-1, 0, 0)))
	}
	leak(t, n, "ours")
	_, live := running(t, n, "new")
	Equal(t, "ADD frees only this node's leak", live.Addrs[0], "10.0.0.3")
	Contains(t, n.Call(Add, "one too many", nil).Run(t).Msg, "no IP addresses available")
	Contains(t, addOn(t, store.Machine{ID: "3333", Hostname: "node3"}, n.With(n.IPAM+`,"rangeStart":"10.0.0.3"`), "theirs too").Msg, "no IP addresses available")
	Contains(t, second.With(`"subnet":"10.0.0.0/29","rangeStart":"10.0.0.4","rangeEnd":"10.0.0.4"`).Call(Add, "x", nil).Run(t).Msg, "no IP addresses")
	n.Call(GC, "", nil).Must(t)

	runtime := NewRuntime(t, live).Flag()
	verdicts(t, RunReport(t, n.Collector(runtime, now, "--network=net")), map[string]string{"10.0.0.2": "foreign", "10.0.0.4": "unverified"})
	Run(t, n.Collector("release", "foreign", runtime))
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.3 10.0.0.4")
	Contains(t, Run(t, n.Collector("status", runtime)).Stdout, "shared: other machines may use", "release --machine node2")

	// A cloned disk looks the same. Its admin does as check says.
	_, remedy, _ := strings.Cut(Run(t, n.Collector("check", runtime)).Stdout, "[shared-data-dir]")
	_, remedy, _ = strings.Cut(remedy, "cloned from node2")
	Contains(t, suggested(t, remedy).String(), "exit 0", "released")
	verdicts(t, RunReport(t, n.Collector(runtime, now, "--network=net")), map[string]string{"10.0.0.4": "leaked/released"})
	Equal(t, "reserved", n.Reserved(t), "10.0.0.3")
}

// writeAs leaves what a pod's ADD would have, on a machine and in a boot of the test's choice.
func writeAs(t *testing.T, machine store.Machine, at store.Instant, n Network, pod, addr string) {
	t.Helper()
	s, err := store.Open(n.DataDir, store.Network(n.Name), func() store.Instant { return at })
	Must(t, err)
	Must(t, s.With(store.Options{HistorySize: 1 << 20}).Update(t.Context(), time.Second, func(tx *store.Tx) error {
		owner := store.Owner{ID: store.ContainerID(ID(pod)), IfName: "eth0"}
		r, err := tx.Reserve(netip.MustParseAddr(addr), owner)
		tx.SaveRecord(owner, store.NetNS{Path: "/run/netns/gone", Inode: 7, Machine: machine}, store.Pod{}, []store.Reservation{r})
		return err
	}))
}

func beforeThisBoot() store.Instant {
	return store.Instant{Boot: "an earlier boot", Uptime: time.Hour, Wall: time.Now().AddDate(-10, 0, 0)}
}

func TestMachineThatWasRenamedOrGotANewID(t *testing.T) {
	this := withMachineID(t)
	for _, earlier := range []store.Machine{{ID: this.ID, Hostname: "old-name"}, {ID: "0000", Hostname: this.Hostname}} {
		n := NewNetwork(t, subnet)
		writeAs(t, earlier, beforeThisBoot(), n, "before the boot", "10.0.0.2")
		verdicts(t, RunReport(t, n.Collector("--no-runtime")), map[string]string{"10.0.0.2": "leaked/released"})
	}
}

func TestClonesShareADataDirectory(t *testing.T) {
	this := withMachineID(t)
	clone := store.Machine{ID: this.ID, Hostname: "clone"}
	const twoAddresses = `"subnet":"10.0.0.0/29","rangeEnd":"10.0.0.3","cooldown":0`

	t.Run("the clone writes while this one runs", func(t *testing.T) {
		n := NewNetwork(t, twoAddresses+`,"history":0`)
		Equal(t, "the clone's address", addOn(t, clone, n, "theirs").Addrs, "10.0.0.2")
		verdicts(t, RunReport(t, n.Collector("--no-runtime", now, "--dry-run")), map[string]string{"10.0.0.2": "foreign"})
		Equal(t, "ours", n.Add(t, "ours", nil), "10.0.0.3")

		// That ADD had no need to heal. It has noted what it saw all the same, and after a boot nobody could see it again.
		time.Sleep(50 * time.Millisecond)
		Contains(t, addOn(t, this, n, "after our boot", ownPIDs...).Msg, "no IP addresses available")
		Contains(t, Run(t, n.Collector("release", "--machine=clone", "--no-runtime")).String(), "exit 0", "released")
		Equal(t, "shared after the release", strings.Contains(Run(t, n.Collector("status", "--no-runtime")).Stdout, "shared:"), false)
	})
	t.Run("only a pod that has ended shows that", func(t *testing.T) {
		n, then := NewNetwork(t, twoAddresses), beforeThisBoot()
		writeAs(t, clone, then, n, "theirs", "10.0.0.2")
		then.Wall = time.Now()
		writeAs(t, clone, then, n, "job", "10.0.0.3")
		n.Del(t, "job")
		verdicts(t, RunReport(t, n.Collector("--no-runtime", now)), map[string]string{"10.0.0.2": "foreign"})
	})
	t.Run("that pod was on another network", func(t *testing.T) {
		n, then := NewNetwork(t, twoAddresses), beforeThisBoot()
		writeAs(t, clone, then, n, "theirs", "10.0.0.2")
		other := n.With(`"subnet":"10.1.0.0/29"`)
		other.Name, then.Wall = "other", time.Now()
		writeAs(t, clone, then, other, "job", "10.1.0.2")
		other.Del(t, "job")
		Equal(t, "our address", n.Add(t, "ours", nil), "10.0.0.3")
		Contains(t, n.Call(Add, "one too many", nil).Run(t).Msg, "no IP addresses available")
		verdicts(t, RunReport(t, n.Collector("--no-runtime", now)), map[string]string{"10.0.0.2": "foreign"})
	})
}

func TestOwnEvidenceOutranksNames(t *testing.T) {
	Shadow(t, "/etc", "machine-id")
	n, ns := NewNetwork(t, subnet), NewNetNS(t)
	add := n.Call(Add, "before the rename", ns).Command()
	renamed := exec.Command("unshare", "--uts", "sh", "-c", `hostname old-name && exec "$0"`, add.Path)
	renamed.Env, renamed.Stdin = add.Env, add.Stdin
	Contains(t, Run(t, renamed).String(), "10.0.0.2/")
	ns.Destroy()
	// These are from before a boot and a rename. The runtime still lists one of them.
	writeAs(t, store.Machine{Hostname: "older-name"}, beforeThisBoot(), n, "listed", "10.0.0.3")
	writeAs(t, store.Machine{Hostname: "older-name"}, beforeThisBoot(), n, "unlisted", "10.0.0.4")
	n.Write(t, "10.0.0.5", Owned("of host-local"))
	Must(t, os.Chtimes(n.Dir()+"/10.0.0.5", time.Time{}, beforeThisBoot().Wall))

	runtime := NewRuntime(t, Sandbox{Pod: "listed"}).Flag()
	verdicts(t, RunReport(t, n.Collector(runtime, now)), map[string]string{
		"10.0.0.2": "leaked/released", "10.0.0.3": "leaked/released", "10.0.0.4": "foreign", "10.0.0.5": "leaked/released",
	})
	Contains(t, Run(t, n.Collector("check", runtime)).Stdout, "[shared-data-dir]", "release --machine older-name")
}

// inNodeContainer runs a script as a node that is a container: with namespaces of its own, and the machine's boot ID.
// The script's add POD makes an ADD through the real bridge.
func inNodeContainer(t *testing.T, n Network, script string) Outcome {
	t.Helper()
	call := n.Call(Add, "", nil).Command()
	prelude := SameBoot + `mount -t tmpfs tmpfs /run/netns || exit 2
		add() { touch /run/netns/$1; unshare --net=/run/netns/$1 true
			echo "$CONFIG" | CNI_CONTAINERID=$(printf %064d $1) CNI_NETNS=/run/netns/$1 $CNI_PATH/bridge; }
		gc() { $CNI_PATH/ipam-gc --data-dir ` + n.DataDir + ` --no-runtime "$@"; }
		`
	cmd := exec.Command("unshare", slices.Concat(ownPIDs, []string{"--net", "sh", "-c", prelude + script + "; exit $?"})...)
	cmd.Env = append(call.Env, "CONFIG="+n.Config())
	return Run(t, cmd)
}

func TestNodeContainerRestartsWithNoDELs(t *testing.T) {
	const fill = "for pod in 1 2 3 4 5; do add $pod; done"
	newNode := func(t *testing.T) Network {
		n := NewNetwork(t, `"subnet":"10.0.0.0/29","cooldown":0`).WithTop(`"type":"bridge"`)
		Equal(t, "pods before the restart", strings.Count(inNodeContainer(t, n, fill).Stdout, `"address"`), 5)
		return n
	}
	t.Run("the directory is removed", func(t *testing.T) {
		n := newNode(t)
		Must(t, os.RemoveAll(n.Dir()))
		out := inNodeContainer(t, n, "for pod in 6 7 8 9 10; do add $pod; done")
		Equal(t, "pods in "+out.String(), strings.Count(out.Stdout, `"address"`), 5)
	})
	for _, comeBack := range []bool{true, false} {
		t.Run(fmt.Sprint("the files are there, and the inodes come back: ", comeBack), func(t *testing.T) {
			n := newNode(t)
			time.Sleep(time.Second) // for the kernel to destroy the namespaces
			for i := 0; i < 10 && !comeBack; i++ {
				NewNetNS(t)
			}
			out := inNodeContainer(t, n, "add 6 >/dev/null; gc --grace 0s")
			for _, owner := range n.Reservations(t) {
				Equal(t, "an owner after "+out.String(), strings.TrimLeft(owner, "0"), "6\r\neth0")
			}
		})
	}
}

func TestContainerWithTheNodesFilesAndNoNetwork(t *testing.T) {
	for _, plugin := range []Binary{HostLocal, Plugin} {
		t.Run(string(plugin), func(t *testing.T) {
			n, cache := NewNetwork(t, subnet).Using(plugin), t.TempDir()
			ns, _ := running(t, n, "cached")
			n.Cache(t, cache, "cached", ns.Path, "10.0.0.2")
			running(t, n, "not cached")
			for _, args := range [][]string{{now}, {now, "--network=net"}, {"release", "10.0.0.2", "10.0.0.3"}} {
				gc := n.Collector(append(args, "--no-runtime", "--cni-cache-dir", cache)...)
				out := Run(t, inPod(gc, append([]string{"--net"}, ownPIDs...)...))
				Contains(t, out.String(), "exit 1", "run it on the host")
				Equal(t, "advice on flags in "+out.String(), strings.Contains(out.String(), "run: ipam-gc"), false)
				Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.3")
			}
			// A node that is itself a container has a boot ID that this one does not see.
			script := `mount -t tmpfs tmpfs /run/netns && "$@"; exit $?`
			Run(t, exec.Command("unshare", slices.Concat(ownPIDs, []string{"--net", "sh", "-c", script, "sh"}, n.Collector("--no-runtime", now).Args)...))
			Equal(t, "reserved, with another boot ID", n.Reserved(t), "10.0.0.2 10.0.0.3")
		})
	}
}
