package pools

import (
	"net/netip"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

func TestNameTellsNetworksApart(t *testing.T) {
	isNode := func(node string) bool { return node == "n1" }
	for name, want := range map[string]string{"10.0.0.0-24": "", "n1-10.0.0.0-24": "", "blue-10.0.0.0-24": "blue", "blue-n1-10.0.0.0-24": "blue"} {
		pool := new(foreign.IPPool)
		pool.Name, pool.Spec.Range = name, "10.0.0.0/24"
		for _, networkName := range []string{"", "blue", "red"} {
			if got := Parse(pool).IsOf(v1alpha1.Whereabouts{NetworkName: networkName}, isNode); got != (networkName == want) {
				t.Errorf("the pool %s is of the network %q: got %v", name, networkName, got)
			}
		}
	}
}

func TestOffsetsReadBack(t *testing.T) {
	for cidr, text := range map[string]string{"10.0.0.0/16": "10.0.1.7", "fd00::/64": "fd00::ffff:1"} {
		addr := netip.MustParseAddr(text)
		offset, _ := Offset(netip.MustParsePrefix(cidr), addr)
		pool := &foreign.IPPool{Spec: foreign.PoolSpec{Range: cidr, Allocations: map[string]foreign.Allocation{offset: {ID: "a"}}}}
		if got := Parse(pool).Entries; got[addr].ID != "a" {
			t.Errorf("got %v for the offset %s in %s, want %s", got, offset, cidr, addr)
		}
	}
}
