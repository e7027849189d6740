package check

import (
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/ipamlocal/ipam-local/internal/link"
)

func TestWhichPodsAreCutOff(t *testing.T) {
	const onBridge, loose = 1, 0
	for _, c := range []struct {
		pod, bridge string
		master      int
		want        string
	}{
		{"10.0.0.2/24", "10.0.0.1/24", onBridge, ""},
		{"10.0.0.2/24", "10.0.0.1/22", onBridge, ""},
		{"10.0.0.2/24", "10.0.0.1/24", loose, "its veth veth0 is on no bridge"},
		{"10.0.0.2/24", "10.9.0.1/24", onBridge, "bridge cni0 no longer has its gateway"},
		{"10.0.1.2/24", "10.0.0.1/22", onBridge, "bridge cni0 no longer has its gateway"},
		{"10.0.1.2/22", "10.0.0.1/24", onBridge, "bridge cni0 no longer has its gateway"},
	} {
		host := Host{
			names: map[int]string{1: "cni0", 2: "veth0"},
			links: map[string]netlink.Link{"veth0": &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "veth0", MasterIndex: c.master}}},
			addrs: map[string][]netip.Prefix{"cni0": {netip.MustParsePrefix(c.bridge)}},
		}
		got := host.whyOffItsBridge(podEnd{netip.MustParsePrefix(c.pod), 2}, link.Link{Kind: link.Bridge, HostRoutes: true})
		if got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
