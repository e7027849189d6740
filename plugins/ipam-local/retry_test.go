package main_test

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The tests here are of a pod that fails, and that kubelet starts again in a new sandbox.

// lanWithDevice makes the host's interface lan0, and a device behind a switch that has addr. No look can see that device.
func lanWithDevice(t *testing.T, addr string) {
	t.Helper()
	theSwitch, device := NewNetNS(t), NewNetNS(t)
	cable := func(name, peer string, to *NetNS) error {
		target, err := netns.GetFromPath(to.Path)
		Must(t, err)
		defer target.Close()
		veth := netlink.NewVeth(netlink.LinkAttrs{Name: name, Flags: net.FlagUp, TxQLen: -1})
		veth.PeerName, veth.PeerNamespace = peer, netlink.NsFd(target)
		return netlink.LinkAdd(veth)
	}
	Must(t, cable("lan0", "port1", theSwitch))
	theSwitch.Do(func() error {
		Must(t, cable("port2", "nic", device))
		bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "br", Flags: net.FlagUp, TxQLen: -1}}
		Must(t, netlink.LinkAdd(bridge))
		for _, name := range []string{"port1", "port2"} {
			port, err := netlink.LinkByName(name)
			Must(t, err)
			Must(t, netlink.LinkSetMaster(port, bridge))
			Must(t, netlink.LinkSetUp(port))
		}
		return nil
	})
	device.Do(func() error {
		nic, err := netlink.LinkByName("nic")
		Must(t, err)
		Must(t, netlink.LinkSetUp(nic))
		own, err := netlink.ParseAddr(addr)
		Must(t, err)
		own.Flags = unix.IFA_F_NODAD
		return netlink.AddrAdd(nic, own)
	})
	time.Sleep(1500 * time.Millisecond) // for the links to get their carrier, which the kernel notes once a second
}

// retry makes the ADD of a new sandbox of the pod.
func retry(t *testing.T, n Network, pod string, attempt int) Call {
	c := n.Call(Add, pod, NewNetNS(t))
	c.ID = ID(fmt.Sprint(pod, attempt))
	return c
}

func TestPodStartsThoughADeviceHasTheFirstAddress(t *testing.T) {
	for name, ipam := range map[string]string{"its own range": `"subnet":"fd00::/64"`, "a shared range": shared} {
		t.Run(name, func(t *testing.T) {
			lanWithDevice(t, "fd00::2/64")
			n := NewNetwork(t, ipam).WithTop(`"type":"macvlan","master":"lan0"`).Using(Macvlan)
			if ipam == shared {
				l := newLeaserOf(t, n, `{"ranges":[[{"subnet":"fd00::/64"}]]}`)
				l.lend("fd00::2", nil)
				l.onRequest(func() { l.lend("fd00::3", nil) })
			}
			for attempt := range 2 {
				call := retry(t, n, "web", attempt)
				refused(t, call, 999, "fd00::2", "DADFAILED")
				call.Verb = Del
				call.Must(t)
			}
			Equal(t, "the third try", retry(t, n, "web", 3).Must(t).Addrs, "fd00::3")
		})
	}
}

// failAgain makes ADDs that are each followed by their DEL, and returns the addresses.
func failAgain(t *testing.T, n Network, pod string, times int, change func(Call) Call) (addrs []string) {
	t.Helper()
	for attempt := range times {
		call := change(retry(t, n, pod, attempt))
		addrs = append(addrs, call.Must(t).Addrs)
		call.Verb = Del
		call.Must(t)
	}
	return addrs
}

func TestPodThatKeepsFailingDrainsNoRange(t *testing.T) {
	asIs := func(c Call) Call { return c }
	n := NewNetwork(t, small)
	Equal(t, "its addresses", fmt.Sprint(failAgain(t, n, "broken", 6, asIs)), "[10.0.0.2 10.0.0.2 10.0.0.3 10.0.0.3 10.0.0.3 10.0.0.3]")
	Equal(t, "another's", n.Add(t, "a", nil), "10.0.0.4")
	Equal(t, "with one clear address left", fmt.Sprint(failAgain(t, n, "second", 3, asIs)), "[10.0.0.5 10.0.0.5 10.0.0.5]")
	Equal(t, "the last one", n.Add(t, "b", nil), "10.0.0.6")
}

func TestRetryKeepsARequestedOrStickyAddress(t *testing.T) {
	const same = "[10.0.0.2 10.0.0.2 10.0.0.2 10.0.0.2]"
	requests := func(c Call) Call { return asking(c, "10.0.0.2") }
	Equal(t, "requested", fmt.Sprint(failAgain(t, NewNetwork(t, small), "web", 4, requests)), same)
	sticky := NewNetwork(t, small+`,"sticky":"1h"`)
	Equal(t, "sticky", fmt.Sprint(failAgain(t, sticky, "db-0", 4, func(c Call) Call { return c })), same)
}
