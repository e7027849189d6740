package main_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The tests here are of what proves that an address is in use, and what only casts doubt on it.

func onBridge(t *testing.T, name, ipam string) Network {
	t.Helper()
	RemoveBridgesAfter(t)
	return NewNetwork(t, ipam).WithTop(`"type":"bridge","bridge":"` + name + `"`).Using(Bridge)
}

// keepDoing repeats change in another goroutine until the test ends.
func keepDoing(t *testing.T, change func(i int) error) {
	t.Helper()
	var loop errgroup.Group
	loop.Go(func() (err error) {
		for i := 0; err == nil && t.Context().Err() == nil; i++ {
			err = change(i)
		}
		return err
	})
	t.Cleanup(func() { Must(t, loop.Wait()) })
}

// atOnce starts the calls together, and returns their replies.
func atOnce(t *testing.T, calls []Call) []Reply {
	t.Helper()
	replies := make([]Reply, len(calls))
	var all errgroup.Group
	for i, c := range calls {
		all.Go(func() (err error) {
			replies[i], err = ParseReply(c.Command().Output())
			return err
		})
	}
	Must(t, all.Wait())
	return replies
}

func TestChurnStopsNoPod(t *testing.T) {
	n, busy := onBridge(t, "churn0", `"subnet":"10.0.0.0/16"`), NewNetNS(t)
	n.Add(t, "busy", busy)
	var inside *netlink.Handle
	busy.Do(func() (err error) { inside, err = netlink.NewHandle(unix.NETLINK_ROUTE); return err })
	t.Cleanup(inside.Close)
	lo := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
	nth := func(i int) *netlink.Addr {
		return &netlink.Addr{IPNet: &net.IPNet{IP: net.IP{10, 0, 1 + byte(i>>8)%200, byte(i)}, Mask: net.CIDRMask(32, 32)}}
	}
	const window = 3000
	for i := range window {
		Must(t, inside.AddrAdd(lo, nth(i)))
	}
	keepDoing(t, func(i int) error { return errors.Join(inside.AddrAdd(lo, nth(window+i)), inside.AddrDel(lo, nth(i))) })
	keepDoing(t, func(int) error {
		pair := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "comes0"}, PeerName: "goes0"}
		return errors.Join(netlink.LinkAdd(pair), netlink.LinkDel(pair))
	})
	for i := range 40 {
		n.Using(Plugin).Add(t, fmt.Sprint("pod", i), nil)
	}
}

func TestWhatAPodMakesForItselfProvesNothing(t *testing.T) {
	for kind, device := range map[string]netlink.Link{
		"vxlan":     &netlink.Vxlan{LinkAttrs: netlink.LinkAttrs{Name: "own0"}, VxlanId: 7},
		"veth pair": &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "own0"}, PeerName: "own1"},
		"bridge":    &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "own0"}},
	} {
		for _, main := range []Binary{Bridge, Macvlan} {
			t.Run(kind+"/"+string(main), func(t *testing.T) {
				RemoveBridgesAfter(t)
				n, greedy := NewNetwork(t, small+noCool).WithTop(mainPlugins("greedy0")[main]).Using(main), NewNetNS(t)
				n.Add(t, "greedy", greedy)
				device.Attrs().Index = 0
				greedy.Make(device, "10.0.0.3", "10.0.0.4", "10.0.0.6")
				Equal(t, "the clear address goes first", n.Add(t, "first", NewNetNS(t)), "10.0.0.5")
				var given []string
				for i := range 3 {
					ns := NewNetNS(t)
					given = append(given, n.Add(t, fmt.Sprint("pod", i), ns))
					defer ns.Destroy()
					if i == 0 {
						ns.Destroy()
						Equal(t, "its leak", RunReport(t, n.Collector("list", "--no-runtime", "--grace=0s")).Of(given[0]), "leaked")
					}
				}
				Equal(t, "the doubtful ones", strings.Join(given, " "), "10.0.0.6 10.0.0.3 10.0.0.4")
			})
		}
	}
}

// KubeVirt bridges the pod's veth to its machine, and parks the address on an interface of the pod's own.
func TestSandboxThatBridgesItsInterfaceInward(t *testing.T) {
	for name, park := range map[string]func(*NetNS){
		"on its own interface": func(ns *NetNS) { ns.Make(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "parked0"}}, "10.0.0.2") },
		"on lo": func(ns *NetNS) {
			ns.Do(func() error { return PutOn(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}, "10.0.0.2") })
		},
	} {
		t.Run(name, func(t *testing.T) {
			n, vm := onBridge(t, "virt0", single+noCool), NewNetNS(t)
			n.Add(t, "vm", vm)
			vm.Flush("eth0")
			inner := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "k6t-eth0"}}
			vm.Make(inner)
			vm.Do(func() error {
				eth0, err := netlink.LinkByName("eth0")
				return errors.Join(err, netlink.LinkSetMaster(eth0, inner))
			})
			park(vm)
			Must(t, os.RemoveAll(n.DataDir))
			refused(t, n.Call(Add, "new", NewNetNS(t)), 999, "1 in use with no file")
		})
	}
}

func TestBridgesThatAVethJoinsAreOneLink(t *testing.T) {
	left, right := onBridge(t, "left0", single), onBridge(t, "right0", single)
	middle, end := HostInterface(t, "middle0"), HostInterface(t, "right0")
	left.Add(t, "a", NewNetNS(t))
	start, err := netlink.LinkByName("left0")
	Must(t, err)
	for i, ends := range [][2]netlink.Link{{start, middle}, {middle, end}} {
		pair := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: fmt.Sprint("join", i)}, PeerName: fmt.Sprint("joined", i)}
		Must(t, netlink.LinkAdd(pair))
		defer func() { Must(t, netlink.LinkDel(pair)) }()
		peer, err := netlink.LinkByName(pair.PeerName)
		Must(t, errors.Join(err, netlink.LinkSetMaster(pair, ends[0]), netlink.LinkSetMaster(peer, ends[1])))
	}
	refused(t, right.Call(Add, "b", NewNetNS(t)), 999, "1 in use with no file")
}

func TestMacvlanPodThatStockStartsBetweenTwoADDs(t *testing.T) {
	n := NewNetwork(t, small+`,"rangeEnd":"10.0.0.3"`+noCool).WithTop(mainPlugins("")[Macvlan])
	n.Using(Macvlan).Add(t, "ours", NewNetNS(t))
	byStock := n.Using(HostLocal).Call(Add, "stock's", NewNetNS(t))
	byStock.Binary = Macvlan
	Must(t, os.Remove(n.Dir()+"/"+byStock.Must(t).Addrs))
	n.Del(t, "nobody") // this rebuilds the index, and must not hide that another writer was here
	refused(t, n.Using(Macvlan).Call(Add, "new", NewNetNS(t)), 999, "1 in use with no file")
}

func TestIsolatedBridgesAskForOneAddressAtOnce(t *testing.T) {
	n := onBridge(t, "", `"subnet":"192.168.1.0/24"`)
	for round := range 2 {
		var calls []Call
		var pods []*NetNS
		for i := range 20 {
			n.Name, pods = fmt.Sprint("tenant", round, "-", i), append(pods, NewNetNS(t))
			add := n.WithTop(fmt.Sprintf(`"type":"bridge","bridge":"tenant%d"`, i)).Call(Add, n.Name, pods[i])
			calls = append(calls, asking(add, "192.168.1.10"))
		}
		for _, reply := range atOnce(t, calls) {
			Equal(t, "the address in "+reply.Stdout, reply.Addrs, "192.168.1.10")
		}
		DestroyAll(pods)
	}
}

func TestTwoNetworksWithOneRangeOnOneBridge(t *testing.T) {
	n := onBridge(t, "twice0", `"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.19"`)
	HostInterface(t, "twice0")
	var calls []Call
	for i := range 20 {
		n.Name = fmt.Sprint("name", i%2)
		calls = append(calls, n.Call(Add, fmt.Sprint("pod", i), NewNetNS(t)))
	}
	var given []string
	for _, reply := range atOnce(t, calls) {
		given = append(given, strings.Fields(reply.Addrs)...)
	}
	slices.Sort(given)
	Equal(t, fmt.Sprint("grants, and different addresses, in ", given), fmt.Sprint(len(given), len(slices.Compact(given))), "18 18")
}

// The first ADD has chosen and not yet written. Only a lock that both networks share keeps the second from the same choice.
func TestNeighbourWaitsWhileAnADDChooses(t *testing.T) {
	first := NewNetwork(t, small).WithTop(`"type":"bridge","bridge":"twice1"`)
	second := first
	second.Name = "second"
	var other *exec.Cmd
	var otherOut strings.Builder
	out := Trace(t, first.Call(Add, "a", NewNetNS(t)).Command(), first.Dir(), func(s Step) Fault {
		if s.Call == "linkat" && other == nil {
			other = second.Call(Add, "b", NewNetNS(t)).Command()
			other.Stdout = &otherOut
			Must(t, other.Start())
			AwaitFile(second.Dir()+"/last_reserved_ip.0", time.Second)
		}
		return Fault{}
	})
	Must(t, other.Wait())
	Contains(t, out.Stdout, "10.0.0.2/")
	Contains(t, otherOut.String(), "10.0.0.3/")
}

func TestLeakOfANeighbourStopsNoPod(t *testing.T) {
	old, ns := onBridge(t, "twice2", single), NewNetNS(t)
	renamed := old
	renamed.Name = "renamed"
	old.Add(t, "hiding", ns)
	ns.Flush("eth0")
	refused(t, renamed.Call(Add, "new", NewNetNS(t)), 999, "the record of sandbox", "default/hiding")
	ns.Destroy()
	Equal(t, "once it has ended", renamed.Add(t, "new", NewNetNS(t)), "10.0.0.2")
}

func TestMultusAsksForTwoAddresses(t *testing.T) {
	n := NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/24"}],[{"subnet":"fd00::/64"}]]`)
	both := n.WithTop(`"runtimeConfig":{"ips":["10.0.0.9/24","fd00::9/64"]}`)
	Equal(t, "addresses", asking(both.Call(Add, "a", nil), "10.0.0.9/24,fd00::9/64").Must(t).Addrs, "10.0.0.9 fd00::9")
	Equal(t, "in CNI_ARGS alone", asking(n.Call(Add, "b", nil), "fd00::7,10.0.0.7").Must(t).Addrs, "10.0.0.7 fd00::7")
	refused(t, asking(n.Call(Add, "c", nil), "10.0.0.5,nonsense"), 4, "invalid IP address nonsense")
}

func TestCallerWithNoArgumentsWaits(t *testing.T) {
	n := NewNetwork(t, small+`,"cooldown":"1s"`)
	for i := range 6 {
		add := n.Call(Add, fmt.Sprint("job", i), nil)
		add.Args = ""
		add.Must(t)
		n.Del(t, fmt.Sprint("job", i))
	}
}

// kube-proxy's IPVS mode puts every Service's address on the host, and ADD does not read so long a list.
func TestHostsAddressAtTheEndOfALongList(t *testing.T) {
	n, services := NewNetwork(t, small+noCool), HostInterface(t, "kube-ipvs0")
	n.Add(t, "first", nil)
	for i := range 3000 {
		Must(t, PutOn(services, fmt.Sprint("172.20.", i>>8, ".", i&255)))
	}
	Must(t, PutOn(services, "10.0.0.3", "10.0.0.5"))
	Equal(t, "addresses", n.Add(t, "a", nil)+" "+n.Add(t, "b", nil), "10.0.0.4 10.0.0.6")
	refused(t, asking(n.Call(Add, "c", nil), "10.0.0.3"), 999, "in the host's netns")
}

// Another network's ADD is frozen with the data directory locked. Each of ours must not wait for it anew.
func TestStuckNeighbourStopsNoPod(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/24","lockTimeout":"20s"`).WithTop(`"type":"bridge","bridge":"stuck0"`)
	frozen, err := os.Open(n.DataDir)
	Must(t, err)
	defer frozen.Close()
	Must(t, unix.Flock(int(frozen.Fd()), unix.LOCK_EX))
	var calls []Call
	for i := range 10 {
		calls = append(calls, n.Call(Add, fmt.Sprint("pod", i), nil))
	}
	for _, reply := range atOnce(t, calls) {
		Equal(t, "the code in "+reply.Stdout, reply.Code, 0)
	}
}

// The rehearsal of ipam-gc check is such a lab too.
func TestMacvlanOnAnotherNetNSsInterfaceProvesNothing(t *testing.T) {
	lab, nested := NewNetNS(t), NewNetNS(t)
	lab.Do(func() error { return nested.TryPlug(true) })
	Must(t, nested.TryAssign("10.0.0.2"))
	n := NewNetwork(t, single).WithTop(mainPlugins("")[Macvlan]).Using(Macvlan)
	Equal(t, "address", n.Add(t, "first", NewNetNS(t)), "10.0.0.2")
}

// The kernel puts such a pod's macvlan directly on the machine's interface, which is in neither netns.
func TestMacvlanOnANodeWhoseUplinkIsAMacvlan(t *testing.T) {
	node, old, next := NewNetNS(t), NewNetNS(t), NewNetNS(t)
	node.PlugMacvlan()
	n := NewNetwork(t, small).WithTop(`"type":"macvlan","master":"eth0"`).Using(Macvlan)
	node.Do(func() error {
		uplink, err := netlink.LinkByName("eth0")
		Must(t, errors.Join(err, netlink.LinkSetUp(uplink)))
		Equal(t, "address", n.Add(t, "old", old), "10.0.0.2")
		Must(t, os.RemoveAll(n.DataDir))
		refused(t, asking(n.Call(Add, "next", next), "10.0.0.2"), 999, "is not available")
		return nil
	})
}
