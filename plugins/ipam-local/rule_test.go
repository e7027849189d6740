package main_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The tests here are of the rule: no file, no interface on the link, and no record.

func mainPlugins(bridge string) map[Binary]string {
	return map[Binary]string{
		Bridge: `"type":"bridge","bridge":"` + bridge + `"`, PTP: `"type":"ptp"`, Macvlan: `"type":"macvlan","master":"` + MacvlanParent() + `"`,
	}
}

func TestNetNSThatOutlivesItsDEL(t *testing.T) {
	for main, top := range mainPlugins("linger0") {
		t.Run(string(main), func(t *testing.T) {
			n, old := NewNetwork(t, small).WithTop(top).Using(main), NewNetNS(t)
			Equal(t, "address", n.Add(t, "web", old), "10.0.0.2")
			old.KeepBySocket()
			old.Unpin()
			del := n.Call(Del, "web", nil).Command()
			del.Env = append(del.Env, "CNI_NETNS=")
			Equal(t, "the DEL", Run(t, del).Status, 0)

			next := n.Call(Add, "web", NewNetNS(t))
			next.ID = ID("its next sandbox")
			Equal(t, "address", next.Must(t).Addrs, "10.0.0.3")
		})
	}
}

func startAll(t *testing.T, n Network) {
	t.Helper()
	for i := range 5 {
		start(t, n, fmt.Sprint("p", i))
	}
}

// The file goes at each step of another call, which then writes an index that does not show it.
func TestFileRemovedDuringAnotherCall(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	startAll(t, n)
	for _, verb := range []Verb{Add, Del} {
		removed := true
		for at := 0; removed; at++ {
			n.With(`"subnet":"10.9.0.0/24"`).Add(t, "other", nil)
			n.Call(Check, "nobody", nil).Run(t)
			if verb == Add {
				n.Del(t, "other")
			}
			removed = false
			out := Trace(t, n.Call(verb, "other", nil).Command(), n.DataDir, func(s Step) Fault {
				if s.N == at {
					removed = true
					Must(t, os.RemoveAll(n.Dir()+"/10.0.0.4"))
				}
				return Fault{}
			})
			Equal(t, "a call that got an address: "+out.String(), strings.Contains(out.Stdout, "address\":"), false)
			refused(t, n.Call(Add, "new", nil), 999, "no IP addresses available")
			if verb == Add {
				at += 4 // it has many more steps
			}
		}
	}
}

func TestRemovalLoopOverAFullRange(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	startAll(t, n)
	loop := exec.Command("sh", "-c", `while :; do rm -f "$0"/10.*; done`, n.Dir())
	Must(t, loop.Start())
	defer func() { _, _ = loop.Process.Kill(), loop.Wait() }()
	var retries sync.WaitGroup
	for c := range 4 {
		retries.Go(func() {
			for range 25 {
				if out, err := n.Call(Add, fmt.Sprint("new", c), nil).Command().Output(); err == nil {
					t.Errorf("granted: %s", out)
				}
			}
		})
	}
	retries.Wait()
}

func TestStateLostAndCallsBringOtherRanges(t *testing.T) {
	n := NewNetwork(t, `"cooldown":0`)
	in := func(subnet string) Network {
		return n.WithTop(`"runtimeConfig":{"ipRanges":[[{"subnet":"` + subnet + `"}]]}`)
	}
	start(t, in("10.1.0.0/29"), "a")
	start(t, in("10.2.0.0/29"), "b")
	onMacvlan := NewNetNS(t)
	onMacvlan.PlugMacvlan(in("10.3.0.0/29").Using(HostLocal).Add(t, "c", onMacvlan))
	Must(t, os.RemoveAll(n.DataDir))
	for _, prefix := range []string{"10.1.0.", "10.2.0.", "10.3.0."} {
		Equal(t, "address", in(prefix+"0/29").Add(t, prefix, nil), prefix+"3")
	}
}

func TestSideStateLostAfterTheFiles(t *testing.T) {
	for _, name := range []string{"occupied", "index", ""} {
		n := NewNetwork(t, small+noCool)
		var pods []*NetNS
		for i := range 4 {
			ns, _ := start(t, n.Using(HostLocal), fmt.Sprint("p", i))
			pods = append(pods, ns)
		}
		Must(t, os.RemoveAll(n.Dir()))
		Equal(t, "address", n.Add(t, "a", nil), "10.0.0.6")
		Must(t, os.RemoveAll(filepath.Join(n.SideDir(), name)))
		refused(t, n.Call(Add, "b", nil), 999, "no IP addresses available")
		for _, ns := range pods {
			ns.Destroy()
		}
	}
}

func copyTree(t *testing.T, from, to string) {
	t.Helper()
	Equal(t, "cp", Run(t, exec.Command("cp", "-a", from+"/.", to)).String(), "exit 0\n")
}

func TestMacvlanWithAProcessAndNoPin(t *testing.T) {
	type arrange func(t *testing.T, n Network, run func(Binary))
	backupFrom := func(later Binary, between func(T)) arrange {
		return func(t *testing.T, n Network, run func(Binary)) {
			backup := t.TempDir()
			addDead(t, n, "earlier")
			copyTree(t, n.DataDir, backup)
			between(t)
			n.Del(t, "earlier")
			run(later)
			Must(t, os.RemoveAll(n.DataDir))
			copyTree(t, backup, n.DataDir)
		}
	}
	for name, arrange := range map[string]arrange{
		"a file from before the boot":   func(t *testing.T, n Network, run func(Binary)) { run(HostLocal); n.Backdate(t) },
		"a backup over ours":            backupFrom(Plugin, func(T) {}),
		"a backup over host-local's":    backupFrom(HostLocal, func(T) {}),
		"a backup from an earlier boot": backupFrom(HostLocal, NewBootID),
	} {
		for _, asked := range []string{"ADD", "collector"} {
			t.Run(name+"/"+asked, func(t *testing.T) {
				n := NewNetwork(t, single+noCool).WithTop(mainPlugins("")[Macvlan])
				arrange(t, n, func(ipam Binary) {
					ns := NewNetNS(t)
					ns.PlugMacvlan(n.Using(ipam).Add(t, "running", ns))
					ns.Start()
					ns.Unpin()
				})
				if asked == "collector" {
					collectorKeeps(t, n, "held")
				}
				refused(t, n.Call(Add, "new", nil), 999, "no IP addresses available")
				Equal(t, "reserved", n.Reserved(t), "10.0.0.2")
			})
		}
	}
}

// gVisor and Kata take the address off the interface.
func TestBackupOverTheFileOfASandboxThatHidesItsAddress(t *testing.T) {
	for _, what := range []string{"/net", ""} {
		n, backup := NewNetwork(t, single+noCool), t.TempDir()
		addDead(t, n, "earlier")
		if what != "" {
			n.Backdate(t)
		}
		copyTree(t, n.DataDir+what, backup)
		n.Del(t, "earlier")
		ns, _ := start(t, n, "gvisor")
		ns.Flush("eth0")
		copyTree(t, backup, n.DataDir+what)

		refused(t, n.Call(Add, "new", nil), 999, "no IP addresses available")
		refused(t, asking(n.Call(Add, "new", nil), "10.0.0.2"), 999, "not available")
		collectorKeeps(t, n, "held")
		n.Del(t, "earlier") // which removes the file
		refused(t, n.Call(Add, "new", nil), 999, "the record of sandbox", "default/gvisor")
		ns.Destroy()
		Equal(t, "once it has ended", n.Add(t, "new", nil), "10.0.0.2")
	}
}

// ptp reserves before its link exists.
func TestFileRemovedUnderAnADDInFlight(t *testing.T) {
	n := NewNetwork(t, single+noCool)
	n.Add(t, "in flight", NewNetNS(t))
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	refused(t, n.Call(Add, "new", nil), 999, "the record of sandbox")

	Contains(t, Run(t, n.Collector("release", "10.0.0.2", "--no-runtime")).String(), "exit 1", "the record of sandbox", "--force")
	Equal(t, "a dry run", RunReport(t, n.Collector("release", "10.0.0.2", "--no-runtime", "--force", "--dry-run")).Of("10.0.0.2"), "unverified/would-release")
	refused(t, n.Call(Add, "new", nil), 999, "the record of sandbox")
	Equal(t, "by force", RunReport(t, n.Collector("release", "10.0.0.2", "--no-runtime", "--force")).Of("10.0.0.2"), "unverified/released")
	Equal(t, "address", n.Add(t, "new", nil), "10.0.0.2")
}

// The collector would free the file of a netns with no link and no process, so its record must not keep more.
func TestRecordOfANetNSThatStaysEmpty(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	n.Add(t, "failed", ns)
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	later := func() Reply {
		add := n.Call(Add, "new", nil).Command()
		cmd := exec.Command("unshare", "--time", "--boottime=130", add.Path)
		cmd.Env, cmd.Stdin = add.Env, add.Stdin
		reply, err := ParseReply(cmd.Output())
		Must(t, err)
		return reply
	}
	process := ns.Start()
	Contains(t, later().Details, "the record of sandbox", "has a process")
	process.Kill()
	Equal(t, "address", later().Addrs, "10.0.0.2")
}

func TestRecordOfADeadSandboxWhereTheKernelCannotBeAsked(t *testing.T) {
	n, ns := NewNetwork(t, single+noCool), NewNetNS(t)
	blindADD := func(pod string, ns *NetNS) Reply {
		reply, err := ParseReply(Denying(n.Call(Add, pod, ns).Command(), unix.SYS_SOCKET, unix.EPERM))
		Must(t, err)
		return reply
	}
	Equal(t, "address", blindADD("first", ns).Addrs, "10.0.0.2")
	Must(t, os.RemoveAll(n.Dir()))
	Contains(t, blindADD("new", nil).Details, "the record of sandbox")
	ns.Destroy()
	Equal(t, "once it has ended", blindADD("new", nil).Addrs, "10.0.0.2")
}

func TestHostsOwnAddressBeforeTheBridgeHasItsGateway(t *testing.T) {
	// With a port, lan0 is a link of its own, and not just a place for an address.
	lan := HostInterface(t, "lan0", "10.31.0.3/32")
	port := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "port0", MasterIndex: lan.Attrs().Index}, PeerName: "port1"}
	Must(t, netlink.LinkAdd(port))
	defer func() { Must(t, netlink.LinkDel(port)) }()
	RemoveBridgesAfter(t)
	n := NewNetwork(t, `"subnet":"10.31.0.0/28"`).WithTop(`"type":"bridge","bridge":"first0","isGateway":true`).Using(Bridge)
	refused(t, asking(n.Call(Add, "a", NewNetNS(t)), "10.31.0.3"), 999, "in the host's netns")
}

func TestHostsOwnAddress(t *testing.T) {
	HostInterface(t, "lan0", "10.31.0.3/32")
	n := NewNetwork(t, `"subnet":"10.31.0.0/28"`).WithTop(`"type":"bridge","bridge":"own0"`).Using(Bridge)
	Equal(t, "addresses", n.Add(t, "a", NewNetNS(t))+" "+n.Add(t, "b", NewNetNS(t)), "10.31.0.2 10.31.0.4")
	refused(t, asking(n.Call(Add, "c", NewNetNS(t)), "10.31.0.3"), 999, "in the host's netns")
	Contains(t, Run(t, n.Collector("status", "--no-runtime", "-o", "json")).String(), `"used": 3`, `"free": "10"`, `"unreserved": 1`)

	byStock := asking(n.Using(HostLocal).Call(Add, "d", NewNetNS(t)), "10.31.0.3")
	byStock.Binary = Bridge
	byStock.Must(t)
	runtime := NewRuntime(t, Sandbox{Pod: "d", Ready: true, Addrs: []string{"10.31.0.3"}})
	Equal(t, "verdict", RunReport(t, n.Collector("list", runtime.Flag())).Of("10.31.0.3"), "live conflict")
	Equal(t, "with no runtime", RunReport(t, n.Collector("list", "--no-runtime")).Of("10.31.0.3"), "held conflict")
}

func TestLeaksOfOneOfTwoIsolatedNetworks(t *testing.T) {
	HostInterface(t, "parent1")
	for name, c := range map[string]struct {
		main      Binary
		red, blue string
	}{
		"bridges":  {Bridge, `"bridge":"red1"`, `"bridge":"blue1"`},
		"gateways": {Bridge, `"bridge":"red2","isGateway":true`, `"bridge":"blue2","isGateway":true`},
		"macvlans": {Macvlan, `"master":"` + MacvlanParent() + `"`, `"master":"parent1"`},
	} {
		t.Run(name, func(t *testing.T) { leaksOfOneOfTwo(t, c.main, c.red, c.blue) })
	}
}

func leaksOfOneOfTwo(t *testing.T, main Binary, redKeys, blueKeys string) {
	red := NewNetwork(t, small+noCool).WithTop(`"type":"` + string(main) + `",` + redKeys).Using(main)
	blue := red.WithTop(`"type":"` + string(main) + `",` + blueKeys)
	blue.Name, blue.DataDir = "blue", t.TempDir()
	RemoveBridgesAfter(t)
	var listed []Sandbox
	for i := range 5 {
		pod := fmt.Sprint("blue", i)
		listed = append(listed, Sandbox{Pod: pod, Ready: true, Addrs: []string{blue.Add(t, pod, NewNetNS(t))}})
	}
	runtime, round := NewRuntime(t, listed...).Flag(), 0
	leakAll := func() {
		var dying []*NetNS
		for i := range 5 {
			dying = append(dying, NewNetNS(t))
			red.Add(t, fmt.Sprint("red", round, i), dying[i])
		}
		for _, ns := range dying {
			ns.Destroy()
		}
		round++
	}
	leakAll()
	leakAll() // so ADD has freed the first five
	Equal(t, "release", RunReport(t, red.Collector("release", "10.0.0.2", runtime)).Of("10.0.0.2"), "leaked/released")
	report := RunReport(t, red.Collector(runtime, "--grace=0s", "--data-dir", blue.DataDir))
	Equal(t, report.String(), report.Of("10.0.0.3")+"; "+red.Reserved(t)+"; "+blue.Reserved(t), "live leaked/released; ; "+allSmall)
}

func TestRequestedAddressThatAnotherLinkHas(t *testing.T) {
	inPod := func(device netlink.Link) func(*NetNS) {
		return func(ns *NetNS) {
			ns.Do(func() error {
				if device.Attrs().Name != "lo" {
					Must(t, netlink.LinkAdd(device))
				}
				return netlink.AddrAdd(device, &netlink.Addr{IPNet: &net.IPNet{IP: net.IP{10, 0, 0, 5}, Mask: net.CIDRMask(32, 32)}})
			})
		}
	}
	onBridge := func(name string) func(*NetNS) {
		return func(ns *NetNS) {
			other := NewNetwork(t, small).WithTop(`"type":"bridge","bridge":"` + name + `"`).Using(HostLocal)
			add := asking(other.Call(Add, "holder", ns), "10.0.0.5")
			add.Binary = Bridge
			add.Must(t)
		}
	}
	for name, c := range map[string]struct {
		hold    func(*NetNS)
		granted bool
	}{
		"another bridge":  {onBridge("unrelated0"), true},
		"lo":              {inPod(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo", Index: 1}}), true},
		"docker0":         {inPod(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "docker0"}}), true},
		"the same bridge": {onBridge("asked0"), false},
		"a bridge in the pod, over its eth0": {func(ns *NetNS) {
			inner := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "k6t-eth0"}}
			inPod(inner)(ns)
			ns.Do(func() error {
				eth0, err := netlink.LinkByName("eth0")
				return errors.Join(err, netlink.LinkSetMaster(eth0, inner))
			})
		}, false},
	} {
		n, holder := NewNetwork(t, small).WithTop(`"type":"bridge","bridge":"asked0"`).Using(Bridge), NewNetNS(t)
		if !strings.HasSuffix(name, "bridge") {
			n.Add(t, "holder", holder)
		}
		c.hold(holder)
		ns := NewNetNS(t)
		reply := asking(n.Call(Add, "new", ns), "10.0.0.5").Run(t)
		Equal(t, name+": "+reply.Stdout, reply.Addrs == "10.0.0.5", c.granted)
		if c.granted {
			Equal(t, name+": verdict", RunReport(t, n.Collector("list", "--no-runtime")).Of("10.0.0.5"), "held")
		}
		holder.Destroy()
		ns.Destroy()
	}
}

func TestHostGetsNoIDForItself(t *testing.T) {
	n := NewNetwork(t, small)
	for main, top := range mainPlugins("self0") {
		ns := NewNetNS(t)
		addr := n.WithTop(top).Using(main).Add(t, string(main), ns)
		Run(t, n.Collector("--no-runtime", "--grace=0s"))
		ns.KeepBySocket()
		ns.Unpin()
		Contains(t, Run(t, n.Collector("release", "--teardown", addr, "--no-runtime")).Stdout, "torn-down")
	}
	id, err := netlink.GetNetNsIdByPid(unix.Gettid())
	Must(t, err)
	Equal(t, "the host's own ID", id, -1)
}

func TestHostThatHasAnIDForItselfIsNoSandbox(t *testing.T) {
	NewNetNS(t).Do(func() error { // a host of its own, since the ID is for good
		Must(t, netlink.SetNetNsIdByPid(unix.Gettid(), 0))
		HostInterface(t, "lan0", "10.0.0.2/32")
		n := NewNetwork(t, small)
		n.Write(t, "10.0.0.2", "the host")
		Equal(t, "address", n.Add(t, "a", nil), "10.0.0.3")
		collectorKeeps(t, n, "held")
		return nil
	})
}

// While this ADD waits for the lock, another pod gets the address and loses its file and its record.
func TestAnswerThatGrewOldIsNotTrusted(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	n.Add(t, "first", nil)
	release, replies := n.HoldLock(t), make(chan Reply)
	go func() {
		reply, _ := ParseReply(n.Call(Add, "waits", nil).Command().Output()) // the address tells
		replies <- reply
	}()
	n.AwaitLockWaiter(t)
	NewNetNS(t).Plug("10.0.0.3")
	Run(t, exec.Command("sleep", "0.02"))
	release()
	Equal(t, "address", (<-replies).Addrs, "10.0.0.4")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.4")
}
