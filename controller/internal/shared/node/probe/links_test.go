//go:build e2e

package probe

import (
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/internal/link"
)

// The end-to-end tests run this file in their virtual machine, since many a kernel for tests has no VLANs and no ipvlan.

// lan is a host's eth1, which has no address, and whose other end is the interface wire in the netns lan.
type lan struct{ *testing.T }

const wiring = `ip netns add lan; ip netns add pod; ip link add eth1 type veth peer name wire netns lan
	ip link set eth1 up; ip -n lan link set wire up address ` + deviceMAC

const deviceMAC = "02:00:00:00:00:01"

func (l lan) sh(script string) string {
	l.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		l.Fatal(script, ": ", err, ": ", string(out))
	}
	return string(out)
}

// addDevice gives an interface in the netns lan an address of each family.
func (l lan) addDevice(name string) {
	l.sh("ip -n lan link set " + name + " up; ip -n lan addr add 10.0.0.7/24 dev " + name + "; ip -n lan addr add fd00::7/64 nodad dev " + name)
}

func (l lan) ask(on link.Link, prefix string) Answer {
	p := netip.MustParsePrefix(prefix)
	return new(Prober).Ask(l.Context(), Question{Link: on, Addr: p.Addr(), Subnet: p.Masked()})
}

// hears checks that only the device's addresses are answered for, and by whom.
func (l lan) hears(on link.Link, occupant string) {
	l.Helper()
	for prefix, want := range map[string]string{"10.0.0.7/24": occupant, "fd00::7/64": occupant, "10.0.0.8/24": "", "fd00::8/64": ""} {
		if got := l.ask(on, prefix); got != (Answer{Occupant: want}) {
			l.Errorf("got %+v for %s on %+v, want %q", got, prefix, on, want)
		}
	}
}

func (l lan) doubts(on link.Link, why string) {
	l.Helper()
	if got := l.ask(on, "10.0.0.7/24"); got.Occupant != "" || !strings.Contains(got.Doubt, why) {
		l.Errorf("got %+v, want nobody, and %q", got, why)
	}
}

var master = link.Link{Kind: link.Parent, Name: "eth1"}

var linkCases = map[string]func(lan){
	"a master with no address": func(l lan) {
		l.addDevice("wire")
		l.hears(master, deviceMAC)
		if cached := l.sh("ip -4 -n lan neigh; ip neigh; ip -4 addr show dev eth1"); strings.Contains(cached, "10.0.0.") {
			l.Error("the questions have left: ", cached)
		}
	},
	"ipvlan, and a node whose one MAC has many addresses": func(l lan) {
		l.sh(`ip link add link eth1 name own netns pod type ipvlan mode l2; ip -n pod link set own up; ip -n lan link add link wire name pods type ipvlan mode l2
			for i in $(seq 10 19); do echo addr add 10.0.0.$i/24 dev pods; done | ip -n lan -batch -`)
		l.addDevice("pods")
		l.hears(master, deviceMAC)
	},
	"vlan, and a master that is one": func(l lan) {
		// Linux would otherwise answer on wire too, for an address that it has on wire.10.
		l.sh("ip -n lan link add link wire name wire.10 type vlan id 10; ip netns exec lan sh -c 'echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore'")
		l.addDevice("wire.10")
		l.hears(link.Link{Kind: link.Parent, Name: "eth1", VLAN: 10}, deviceMAC)
		l.hears(link.Link{Kind: link.Parent, Name: "eth1", VLAN: 20}, "")
		l.hears(master, "")
		l.sh("ip link add link eth1 name eth1.10 up type vlan id 10")
		l.hears(link.Link{Kind: link.Parent, Name: "eth1.10"}, deviceMAC)
	},
	"bridge": func(l lan) {
		l.sh("ip link add name br0 up type bridge; ip link set eth1 master br0")
		l.addDevice("wire")
		l.hears(link.Link{Kind: link.Bridge, Name: "br0"}, deviceMAC)
	},
	"bridge with a VLAN": func(l lan) {
		l.sh(`ip link add name br0 up type bridge vlan_filtering 1; ip link set eth1 master br0; bridge vlan add dev eth1 vid 10-20
			ip -n lan link add link wire name wire.10 type vlan id 10`)
		l.addDevice("wire.10")
		l.hears(link.Link{Kind: link.Bridge, Name: "br0", VLAN: 10}, deviceMAC)
		l.hears(link.Link{Kind: link.Bridge, Name: "br0", VLAN: 20}, "")
		l.doubts(link.Link{Kind: link.Bridge, Name: "br0", VLAN: 30}, "no port of br0 leads off the host")
	},
	"a master that is down or missing": func(l lan) {
		l.sh("ip link set eth1 down")
		l.doubts(master, "is down")
		l.doubts(link.Link{Kind: link.Parent, Name: "eth9"}, "is missing")
	},
	"Linux's proxy ARP": func(l lan) {
		l.sh(`ip -n lan link add name far up type dummy; ip -n lan route add 10.0.0.0/24 dev far; ip netns exec lan sh -c 'cd /proc/sys/net/ipv4
			echo 1 >ip_forward; echo 1 >conf/wire/proxy_arp; echo 0 >neigh/wire/proxy_delay'`)
		l.hears(master, "")
	},
	"a flood of answers": func(l lan) {
		l.sh(`for i in 1 2 3 4 5 6; do echo link add link wire name m$i up type macvlan; echo addr add 10.0.0.7/24 dev m$i; done | ip -n lan -batch -`)
		l.doubts(master, "floods")
	},
	"a pod's duplicate detection": func(l lan) {
		l.sh("ip netns exec lan sh -c 'echo 100 >/proc/sys/net/ipv6/conf/wire/dad_transmits'; ip -n lan addr add fd00::7/64 dev wire")
		l.hears(master, "")
		if state := l.sh("ip -n lan addr show to fd00::7"); !strings.Contains(state, "tentative") || strings.Contains(state, "dadfailed") {
			l.Error("the pod's address is now: ", state)
		}
	},
}

// Each case has a process, with namespaces of its own.
func TestEachKindOfLink(t *testing.T) {
	const caseVar = "PROBE_TEST_CASE"
	if name := os.Getenv(caseVar); name != "" {
		lan{t}.sh("mount -t tmpfs tmpfs /run; " + wiring)
		linkCases[name](lan{t})
		return
	}
	for name := range linkCases {
		cmd := exec.Command("unshare", "--net", "--mount", os.Args[0], "-test.run=^TestEachKindOfLink$")
		cmd.Env = append(os.Environ(), caseVar+"="+name)
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%s: %v: %s", name, err, out)
		}
	}
}
