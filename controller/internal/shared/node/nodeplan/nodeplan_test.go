package nodeplan

import (
	"encoding/json"
	"net/netip"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// The model in clusterplan runs this package too. The monitor makes up for the loss of these rules, so the model would not miss them.

var key = v1alpha1.KeyOf("r", netip.MustParseAddr("10.0.0.1"))

func TestOnlyAFreeLeaseIsGivenUp(t *testing.T) {
	for trace, want := range map[Trace]int{Unknown: 0, Reserved: 0, OnInterface: 0, Cooling: 1, Cooled: 1} {
		// The cluster has no lease for it, so it is unwanted.
		n := Node{InTouch: true, Held: map[v1alpha1.Key]Held{key: {Key: key, Readiness: Usable}}, Traces: map[v1alpha1.Key]Trace{key: trace}}
		if got := len(n.Next().GiveUp); got != want {
			t.Errorf("with the trace %d the node gives up %d, want %d", trace, got, want)
		}
	}
}

func TestNodeReturnsOnlyItsOwnBootsLeases(t *testing.T) {
	for boot, want := range map[string]int{"this": 1, "a clone's": 0} {
		for _, adopted := range [][]v1alpha1.AdoptedPod{nil, {{Node: "a"}}} {
			holder := v1alpha1.Holder{Node: "a", Identity: lease.Identity{Boot: boot}}
			l := v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: holder, Adopted: adopted}, v1alpha1.LeaseStatus{})
			n := Node{
				Name: "a", Identity: lease.Identity{Boot: "this"}, InTouch: true,
				Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{key: l}, Traces: map[v1alpha1.Key]Trace{key: Cooled},
			}
			if got := len(n.Next().Request.Returns); got != want {
				t.Errorf("the node returns %d leases of %s boot with %d adopted pods, want %d", got, boot, len(adopted), want)
			}
		}
	}
}

// The node has no file of the lease, as after the loss of /run.
func TestOnlyAFreeAddressIsReturned(t *testing.T) {
	l := v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: v1alpha1.Holder{Node: "a"}}, v1alpha1.LeaseStatus{})
	for trace, want := range map[Trace]int{Unknown: 0, Reserved: 0, OnInterface: 0, Cooling: 1, Cooled: 1} {
		n := Node{Name: "a", InTouch: true, Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{key: l}, Traces: map[v1alpha1.Key]Trace{key: trace}}
		if got := len(n.Next().Request.Returns); got != want {
			t.Errorf("with the trace %d the node returns %d, want %d", trace, got, want)
		}
	}
}

// Four pods have just ended. Their addresses come before those of the two spares, as they usually do.
func TestScaleDownKeepsTheSparesThatAreReady(t *testing.T) {
	r := new(v1alpha1.IPAMRange)
	if err := json.Unmarshal([]byte(`{"metadata":{"name":"r"},"spec":{"ranges":[[{"subnet":"10.0.0.0/24"}]]}}`), r); err != nil {
		t.Fatal(err)
	}
	network := lease.Network{Range: "r", Name: "net"}
	for ended, want := range map[Trace]int{Cooling: 0, Cooled: 2} {
		n := Node{
			Name: "a", InTouch: true, Ranges: map[ident.RangeName]*ranges.Range{"r": ranges.Parse(r)}, Spares: map[lease.Network]int{network: 2},
			Held: map[v1alpha1.Key]Held{}, Traces: map[v1alpha1.Key]Trace{}, Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{},
		}
		for i, trace := range []Trace{ended, ended, ended, ended, Cooled, Cooled} {
			key := v1alpha1.KeyOf("r", netip.AddrFrom4([4]byte{10, 0, 0, byte(10 + i)}))
			n.Held[key], n.Traces[key] = Held{Key: key, Network: network, Readiness: Usable}, trace
			n.Leases[key] = v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: v1alpha1.Holder{Node: "a"}}, v1alpha1.LeaseStatus{})
		}
		if got := len(n.Next().GiveUp); got != want {
			t.Errorf("with the trace %d for the pods' addresses the node gives up %d, want %d", ended, got, want)
		}
	}
}
