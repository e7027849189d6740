package main_test

import (
	"net"
	"net/netip"
	"os/exec"
	"testing"

	"github.com/vishvananda/netlink"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// startOn starts a pod through a real main plugin, and returns what checks its node.
func startOn(t *testing.T, main Binary, top, ipam string) (n Network, check func() *exec.Cmd) {
	t.Helper()
	UseDefaultPaths(t)
	RemoveBridgesAfter(t)
	n = NewNetwork(t, ipam).WithTop(top).Using(main)
	n.Add(t, "web", NewNetNS(t))
	runtime := NewRuntime(t, Sandbox{Pod: "web", Ready: true}).Flag()
	Run(t, n.Collector(runtime))
	config := n.Using(HostLocal).Config()
	return n, func() *exec.Cmd {
		return checkNode(t, files{"net.conf": config}, runtime)
	}
}

func wantCodes(t *testing.T, check *exec.Cmd, want string, parts ...string) {
	t.Helper()
	got, out := codesOf(t, check)
	Equal(t, out.String(), got, want)
	Contains(t, out.Stdout, parts...)
}

func TestHostHasLostItsRouteToAPod(t *testing.T) {
	addUplink(t)
	for main, top := range map[Binary]string{Bridge: `"type":"bridge","isGateway":true`, PTP: `"type":"ptp"`} {
		for _, subnet := range []string{"10.0.0.0/24", "fd00::/64"} {
			t.Run(string(main)+" "+subnet, func(t *testing.T) {
				n, check := startOn(t, main, top, `"subnet":"`+subnet+`"`)
				wantCodes(t, check(), "/")
				pod := net.IP(netip.MustParseAddr(n.Reserved(t)).AsSlice())
				routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
				Must(t, err)
				for _, route := range routes {
					if bits, _ := route.Dst.Mask.Size(); bits > 0 && route.Dst.Contains(pod) {
						Must(t, netlink.RouteDel(&route))
					}
				}
				wantCodes(t, check(), "cut-off/", "default/web has "+n.Reserved(t), "route", "ip route replace")
				Equal(t, "after the remedy", mend(t, "cut-off", check()), "/")
			})
		}
	}
}

func TestPodWhoseParentInterfaceFails(t *testing.T) {
	parent := HostInterface(t, "lan1")
	_, check := startOn(t, Macvlan, `"type":"macvlan","master":"lan1"`, subnet)
	wantCodes(t, check(), "/")
	Must(t, netlink.LinkSetDown(parent))
	Contains(t, Run(t, check()).Stdout, "is cut off: the host's interface lan1 is down")

	// The interface comes back, as after a reload of its driver, and the pod's does not.
	Must(t, netlink.LinkDel(parent))
	HostInterface(t, "lan1")
	wantCodes(t, check(), "cut-off/", "its interface eth0 is gone")
}
