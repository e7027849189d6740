package main_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// start gives a pod a veth with its addresses.
func start(t *testing.T, n Network, pod string) (*NetNS, string) {
	t.Helper()
	ns := NewNetNS(t)
	addr := n.Add(t, pod, ns)
	ns.Plug(addr)
	return ns, addr
}

func TestAddRestoresWhatWasRemoved(t *testing.T) {
	UseDefaultPaths(t)
	n := NewNetwork(t, small+noCool)
	start(t, n, "recorded")
	ns, addr := start(t, n.Using(HostLocal), "cached")
	n.Cache(t, "/var/lib/cni", "cached", ns.Path, addr)
	before := fmt.Sprint(n.Reservations(t))
	Must(t, os.RemoveAll(n.Dir()))
	n.Del(t, "nobody") // this rebuilds the index, and must not hide the change
	Equal(t, "address", n.Add(t, "new", nil), "10.0.0.4")
	n.Del(t, "new")
	Equal(t, "files", fmt.Sprint(n.Reservations(t)), before)

	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	refused(t, asking(n.Call(Add, "new", nil), "10.0.0.2"), 999, "it is reserved for", ID("recorded"))
}

// gVisor takes the address off the pod's interface, so after this loss only libcni's cache tells of it.
func TestAddRestoresAnAddressThatIsOnNoInterface(t *testing.T) {
	UseDefaultPaths(t)
	n := NewNetwork(t, small+noCool)
	ns, addr := start(t, n, "hidden")
	ns.Flush("eth0")
	n.Cache(t, "/var/lib/cni", "hidden", ns.Path, addr)
	// This entry is stale: its path now leads to a sandbox that shows another address.
	other := NewNetNS(t)
	other.Plug("10.9.0.2")
	n.Cache(t, "/var/lib/cni", "ended", other.Path, "10.0.0.3")
	Must(t, os.RemoveAll(n.DataDir))

	Equal(t, "address", n.Add(t, "new", nil), "10.0.0.3")
	Equal(t, "the restored file", n.Files(t)[addr], Owned("hidden"))
	ns.Destroy()
	Equal(t, "once it has ended", asking(n.Call(Add, "next", nil), addr).Must(t).Addrs, addr)
}

// Nomad starts both again side by side, each with its old ID and path. One has its interface, and no address yet.
func TestCacheOfAnEarlierBootRestoresNothingForASandboxThatIsStarting(t *testing.T) {
	UseDefaultPaths(t)
	n, starting := NewNetwork(t, small+noCool), NewNetNS(t)
	starting.Plug()
	n.Cache(t, "/var/lib/cni", "x", starting.Path, "10.0.0.5")
	Must(t, os.Chtimes("/var/lib/cni/results/net-"+ID("x")+"-eth0", time.Time{}, time.Now().AddDate(-1, 0, 0)))
	n.Add(t, "y", NewNetNS(t))
	Equal(t, "the address of the other", n.Add(t, "x", starting), "10.0.0.3")
}

func TestRequestedAddressThatIsInUseWithNoFile(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	n.Add(t, "first", nil)
	squatter := NewNetNS(t)
	squatter.Plug("10.0.0.5")
	refused(t, asking(n.Call(Add, "new", nil), "10.0.0.5"), 999, "it has no file, but the address is on an interface in")
	squatter.Destroy()
	Equal(t, "address", asking(n.Call(Add, "new", nil), "10.0.0.5").Must(t).Addrs, "10.0.0.5")
}

func TestAllStateRemovedUnderRunningPods(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	onVeth, _ := start(t, n, "veth")
	pinned, inProcess := NewNetNS(t), NewNetNS(t)
	pinned.PlugMacvlan(n.Add(t, "pinned", pinned))
	inProcess.PlugMacvlan(n.Add(t, "process", inProcess))
	inProcess.Start()
	inProcess.Unpin()
	Must(t, os.RemoveAll(n.DataDir))

	Equal(t, "addresses", n.Add(t, "a", nil)+" "+n.Add(t, "b", nil), "10.0.0.5 10.0.0.6")
	refused(t, n.Call(Add, "c", nil), 999, "2 used, 0 cooling, 3 in use with no file")
	onVeth.Destroy()
	Equal(t, "once one has ended", n.Add(t, "c", nil), "10.0.0.2")
	refused(t, n.Call(Add, "d", nil), 999, "2 in use with no file")
}

func TestRenamedNetwork(t *testing.T) {
	const two = small + `,"rangeEnd":"10.0.0.3"`
	for name, c := range map[string]struct {
		main Binary
		top  string
		old  Binary
	}{
		"bridge":                   {Bridge, `"type":"bridge","bridge":"renamed0"`, Plugin},
		"bridge after host-local":  {Bridge, `"type":"bridge","bridge":"renamed1"`, HostLocal},
		"ptp":                      {PTP, `"type":"ptp"`, Plugin},
		"ptp after host-local":     {PTP, `"type":"ptp"`, HostLocal},
		"macvlan after host-local": {Macvlan, `"type":"macvlan","master":"` + MacvlanParent() + `"`, HostLocal},
		"macvlan":                  {Macvlan, `"type":"macvlan","master":"` + MacvlanParent() + `"`, Plugin},
	} {
		t.Run(name, func(t *testing.T) {
			n := NewNetwork(t, two).WithTop(c.top)
			add := n.Using(c.old).Call(Add, "old", NewNetNS(t))
			add.Binary = c.main
			Equal(t, "address", add.Must(t).Addrs, "10.0.0.2")
			n.Name, n.Binary = "renamed", c.main
			Equal(t, "address", n.Add(t, "new", NewNetNS(t)), "10.0.0.3")
			refused(t, n.Call(Add, "one-too-many", NewNetNS(t)), 999, "no IP addresses available")
		})
	}
}

func TestIsolatedNetworksMayShareASubnet(t *testing.T) {
	red := NewNetwork(t, single).WithTop(`"type":"bridge","bridge":"red0"`).Using(Bridge)
	blue := red.WithTop(`"type":"bridge","bridge":"blue0"`)
	blue.Name = "blue"
	Equal(t, "addresses", red.Add(t, "a", NewNetNS(t))+" "+blue.Add(t, "b", NewNetNS(t)), "10.0.0.2 10.0.0.2")
}

func TestRenameThatIsRolledBack(t *testing.T) {
	first := NewNetwork(t, small).WithTop(`"type":"bridge","bridge":"back0"`).Using(Bridge)
	second := first
	second.Name = "renamed"
	var given []string
	for i, n := range []Network{first, second, first, second} {
		given = append(given, n.Add(t, fmt.Sprint("p", i), NewNetNS(t)))
	}
	Equal(t, "addresses", fmt.Sprint(given), "[10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5]")
}

// gVisor and Kata take the address off the interface.
func TestLostFileOfASandboxThatHidesItsAddress(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	ns, _ := start(t, n, "gvisor")
	ns.Flush("eth0")
	Must(t, os.RemoveAll(n.Dir()))
	Equal(t, "address", n.Add(t, "new", NewNetNS(t)), "10.0.0.3")
	ns.Destroy()
	Equal(t, "once it has ended", asking(n.Call(Add, "later", nil), "10.0.0.2").Must(t).Addrs, "10.0.0.2")
}

// Under ptp, host-local's DEL removes the file before the link.
func TestRestoreDuringHostLocalsDELLeavesNoLeak(t *testing.T) {
	UseDefaultPaths(t)
	n := NewNetwork(t, small+`,"rangeEnd":"10.0.0.3"`+noCool)
	ns, addr := start(t, n.Using(HostLocal), "ending")
	n.Cache(t, "/var/lib/cni", "ending", ns.Path, addr)
	n.Using(HostLocal).Del(t, "ending")
	Equal(t, "address", n.Add(t, "a", nil), "10.0.0.3")
	ns.Destroy()
	Equal(t, "address", n.Add(t, "b", nil), addr)
}

func TestWalkThatFailedIsMadeAgain(t *testing.T) {
	n, hidden := NewNetwork(t, small+noCool), NewNetNS(t)
	hidden.PlugMacvlan("10.0.0.3")
	hidden.Start()
	hidden.Unpin()
	failed := Trace(t, n.Call(Add, "a", nil).Command(), "/proc", func(s Step) Fault {
		if s.Call == "getdents" && s.Path == "" {
			return Fault{Errno: unix.EIO}
		}
		return Fault{}
	})
	Contains(t, failed.String(), "exit 0", "10.0.0.2/")
	Equal(t, "the next address", n.Add(t, "b", nil), "10.0.0.4")
}

// A runtime's threads and a pod's processes come and go while the first ADD walks them.
func TestProcessThatEndsDuringTheWalkFailsNoADD(t *testing.T) {
	for at, reached := 0, true; reached; at++ {
		t.Run(fmt.Sprint("at open ", at), func(t *testing.T) {
			n, hidden := NewNetwork(t, small+noCool), NewNetNS(t)
			hidden.PlugMacvlan("10.0.0.2")
			first := hidden.Start()
			hidden.Start()
			hidden.Unpin()
			opens := 0
			added := Trace(t, n.Call(Add, "a", nil).Command(), "/proc", func(s Step) Fault {
				if s.Call == "openat" && strings.HasSuffix(s.Path, "ns/net") {
					if opens++; opens == at+1 {
						first.Kill()
					}
				}
				return Fault{}
			})
			reached = opens > at
			Equal(t, "it opened a netns", opens > 0, true)
			Contains(t, added.String(), "exit 0", "10.0.0.3/")
		})
		reached = reached && !t.Failed()
	}
}

// Even root may not look into some processes, and a rootless runtime may look into few.
func TestWalkThatIsDeniedIsNotMadeByEveryADD(t *testing.T) {
	n := NewNetwork(t, small)
	walksFor := func(pod string) (walks int) {
		added := Trace(t, n.Call(Add, pod, nil).Command(), "/proc", func(s Step) Fault {
			if s.Call != "getdents" || s.Path != "" {
				return Fault{}
			}
			walks++
			return Fault{Errno: unix.EACCES}
		})
		Equal(t, added.String(), added.Status, 0)
		return walks
	}
	Equal(t, "walks of the first ADD", walksFor("a"), 1)
	Equal(t, "walks of the second", walksFor("b"), 0)
}
