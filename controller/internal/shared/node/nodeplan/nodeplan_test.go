package nodeplan

import (
	"net/netip"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// The model in clusterplan runs this package too. The monitor makes up for the loss of these rules, so the model would not miss them.

var key = v1alpha1.KeyOf("r", netip.MustParseAddr("10.0.0.1"))

func TestOnlyAFreeLeaseIsGivenUp(t *testing.T) {
	for trace, want := range map[Trace]int{Unknown: 0, Present: 0, OnInterface: 0, Warm: 1, Absent: 1} {
		// The cluster has no lease for it, so it is unwanted.
		n := Node{InTouch: true, Held: map[v1alpha1.Key]Held{key: {Key: key, Standing: Usable}}, Traces: map[v1alpha1.Key]Trace{key: trace}}
		if got := len(n.Next().GiveUp); got != want {
			t.Errorf("with the trace %d the node gives up %d, want %d", trace, got, want)
		}
	}
}

func TestNodeReturnsOnlyItsOwnBootsLeases(t *testing.T) {
	for boot, want := range map[string]int{"this": 1, "a clone's": 0} {
		holder := v1alpha1.Holder{Node: "a", Identity: lease.Identity{Boot: boot}}
		l := v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: holder}, v1alpha1.LeaseStatus{})
		n := Node{
			Name: "a", Identity: lease.Identity{Boot: "this"}, InTouch: true,
			Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{key: l}, Traces: map[v1alpha1.Key]Trace{key: Absent},
		}
		if got := len(n.Next().Request.Returns); got != want {
			t.Errorf("the node returns %d leases of %s boot, want %d", got, boot, want)
		}
	}
}

// The node has no file of the lease, as after the loss of /run.
func TestOnlyAFreeAddressIsReturned(t *testing.T) {
	l := v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: v1alpha1.Holder{Node: "a"}}, v1alpha1.LeaseStatus{})
	for trace, want := range map[Trace]int{Unknown: 0, Present: 0, OnInterface: 0, Warm: 1, Absent: 1} {
		n := Node{Name: "a", InTouch: true, Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{key: l}, Traces: map[v1alpha1.Key]Trace{key: trace}}
		if got := len(n.Next().Request.Returns); got != want {
			t.Errorf("with the trace %d the node returns %d, want %d", trace, got, want)
		}
	}
}
