package main_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// successor is a call for a new pod that has an earlier one's namespace and name.
func successor(n Network, verb Verb, name string, generation int, ns *NetNS) Call {
	c := n.Call(verb, fmt.Sprint(name, generation), ns)
	c.Args = fmt.Sprintf("K8S_POD_NAMESPACE=default;K8S_POD_NAME=%s;K8S_POD_UID=%s-%d", name, name, generation)
	return c
}

func TestSuccessorTakesTheLastAddressWhileItCools(t *testing.T) {
	n, ns := NewNetwork(t, single), NewNetNS(t)
	successor(n, Add, "db", 1, nil).Must(t)
	successor(n, Del, "db", 1, nil).Must(t)
	refused(t, n.Call(Add, "web", nil), 11)
	Equal(t, "after a DEL", successor(n, Add, "db", 2, ns).Must(t).Addrs, "10.0.0.2")
	ns.Destroy()
	Equal(t, "after a lost DEL", successor(n, Add, "db", 3, nil).Must(t).Addrs, "10.0.0.2")

	n = NewNetwork(t, small)
	successor(n, Add, "db", 1, nil).Must(t)
	successor(n, Del, "db", 1, nil).Must(t)
	Equal(t, "while another is free", successor(n, Add, "db", 2, nil).Must(t).Addrs, "10.0.0.3")
}

func TestStickyAddress(t *testing.T) {
	// The list shows whole hours, so the half hour keeps it at 24 however slow the machine is.
	n, ns := NewNetwork(t, dual+noCool+`,"sticky":"24h30m"`), NewNetNS(t)
	n.Add(t, "first", nil)
	const own = "10.0.0.3 fd00::3"
	Equal(t, "addresses", successor(n, Add, "db", 1, nil).Must(t).Addrs, own)
	successor(n, Del, "db", 1, nil).Must(t)
	for i := range 10 { // pods with no name have nothing set aside
		add := Call{Binary: Plugin, Verb: Add, ID: fmt.Sprint("job", i), Config: n.Config()}
		Equal(t, "a job got it", strings.Contains(add.Must(t).Addrs, "10.0.0.3"), false)
		add.Verb = Del
		add.Must(t)
	}
	Contains(t, Run(t, n.Collector("list", "set-aside", "--no-runtime")).Stdout, "10.0.0.3  set-aside  24h   default/db")
	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "sticky 24h30m0s", "set aside: 2 of the free addresses")
	Equal(t, "after churn", successor(n, Add, "db", 2, ns).Must(t).Addrs, own)

	ns.Destroy()
	NewBootID(t)
	ns = NewNetNS(t)
	Equal(t, "after a reboot with no DEL", successor(n, Add, "db", 3, ns).Must(t).Addrs, own)
	ns.Destroy()
	Equal(t, "collector", Run(t, n.Collector("--no-runtime", "--grace=0s")).Status, 0)
	Equal(t, "after the collector", successor(n, Add, "db", 4, NewNetNS(t)).Must(t).Addrs, own)
	Equal(t, "while its predecessor lives", strings.Contains(successor(n, Add, "db", 5, nil).Must(t).Addrs, "10.0.0.3"), false)
}

func TestStickyAddressesGoOldestFirstAndExpire(t *testing.T) {
	n := NewNetwork(t, small+noCool+`,"sticky":"24h"`)
	fill(t, n)
	for _, pod := range []string{"p5", "p2", "p4"} {
		n.Del(t, pod)
	}
	Equal(t, "address", n.Add(t, "a", nil), "10.0.0.5")
	Equal(t, "once they have expired", successor(n.With(small+noCool+`,"sticky":"1ms"`), Add, "p4", 2, nil).Must(t).Addrs, "10.0.0.2")
}

func TestNoGateway(t *testing.T) {
	for subnet, want := range map[string]string{
		"10.0.0.0/30": "10.0.0.1 10.0.0.2", "10.0.0.4/31": "10.0.0.4 10.0.0.5", "10.0.0.9/32": "10.0.0.9", "fd00::/127": "fd00:: fd00::1", "fd00::7/128": "fd00::7",
	} {
		n := NewNetwork(t, `"subnet":"`+subnet+`","gateway":"none"`)
		addrs := strings.Fields(want)
		for i, addr := range addrs {
			reply := n.Call(Add, fmt.Sprint("p", i), nil).Must(t)
			Equal(t, reply.Stdout, fmt.Sprint(reply.Addrs, strings.Contains(reply.Stdout, "gateway")), addr+"false")
		}
		refused(t, n.Call(Add, "one-more", nil), 999, "no IP addresses available")
		Contains(t, Run(t, n.Collector("status", "--no-runtime", "-o", "json")).Stdout, fmt.Sprintf(`"capacity": "%d"`, len(addrs)))
	}
}

// docs/configuration.md says which main plugins work with no gateway.
func TestMainPluginsWithNoGateway(t *testing.T) {
	for main, top := range map[Binary]string{Bridge: `"bridge":"nogw0"`, Macvlan: `"master":"` + MacvlanParent() + `"`, PTP: `"mtu":1500`} {
		t.Run(string(main), func(t *testing.T) {
			n := NewNetwork(t, `"subnet":"10.9.0.0/31","gateway":"none"`).WithTop(`"type":"` + string(main) + `",` + top).Using(main)
			a, b := NewNetNS(t), NewNetNS(t)
			if main == PTP {
				refused(t, n.Call(Add, "a", a), 7, "ptp needs a gateway")
				return
			}
			Equal(t, "addresses", n.Add(t, "a", a)+" "+n.Add(t, "b", b), "10.9.0.0 10.9.0.1")
			Must(t, a.Reach(b, "10.9.0.1"))
			a.Destroy()
			b.Destroy()
		})
	}
}

// With no gateway in the result, bridge gives itself the subnet's first address.
func TestNoPodGetsTheBridgesOwnAddress(t *testing.T) {
	for _, key := range []string{"isGateway", "isDefaultGateway"} {
		n := NewNetwork(t, `"subnet":"10.6.0.0/29","gateway":"none"`).WithTop(`"type":"bridge","bridge":"owngw0","` + key + `":true`).Using(Bridge)
		ns := NewNetNS(t)
		refused(t, n.Call(Add, "a", ns), 7, "bridge takes 10.6.0.1 as its own address")
		ns.Destroy()
		ns = NewNetNS(t)
		Equal(t, "with that excluded", n.With(n.IPAM+`,"exclude":["10.6.0.1"]`).Add(t, "b", ns), "10.6.0.2")
		ns.Destroy()
	}
}

// containerd 2 sends STATUS with the config as it is written, and a failure makes the node NotReady.
func TestStatusAcceptsWhatHostLocalDoes(t *testing.T) {
	for _, ipam := range []string{`"subnet":"usePodCidr"`, `"ranges":[[{"subnet":"usePodCidr"}],[{"subnet":"usePodCidrIPv6"}]]`, `"subnet":"0.0.0.0/0"`, `"routes":7`, ``} {
		n := NewNetwork(t, ipam)
		n.Using(HostLocal).Call(Status, "", nil).Must(t)
		n.Call(Status, "", nil).Must(t)
	}
	Call{Binary: Plugin, Verb: Status, Config: `{"cniVersion":"1.1.0","name":"net"}`}.Must(t)
}

func TestBannerSatisfiesNomad(t *testing.T) {
	// Nomad takes the first version in the output, and wants 0.4.0 or later.
	first := regexp.MustCompile(`v?(\d+)\.\d+\.\d+`).FindStringSubmatch(Run(t, exec.Command(Plugin.Path())).Stderr)
	Equal(t, "the major version in "+first[0]+" is 0", first[1] == "0", false)
}

func TestHistoryThatCannotBeWrittenFailsNoCall(t *testing.T) {
	n := NewNetwork(t, small)
	Must(t, os.MkdirAll(n.SideDir()+"/history/in-the-way", 0o755))
	n.Add(t, "a", nil)
	n.Del(t, "a")

	n = NewNetwork(t, small+`,"history":0`)
	n.Add(t, "a", nil)
	n.Del(t, "a")
	_, err := os.Stat(n.SideDir() + "/history")
	Equal(t, "with history 0 there is no file", os.IsNotExist(err), true)
	Contains(t, Run(t, n.Collector("history", "10.0.0.2", "--at=0s")).Stdout, "nothing is being logged", "cannot tell")
}
