package leaser

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// The end-to-end tests have the real plugin and the real kernel. These have the orders of events that those cannot be made to show.

type fakeKernel struct {
	holders kernel.Holders
	err     error
}

func (k *fakeKernel) Holders(context.Context, kernel.Question) (kernel.Answer, error) {
	return kernel.Answer{Holders: k.holders}, k.err
}

// oneLease is a node that has one.
type oneLease struct {
	*testing.T
	*Disk
	kernel *fakeKernel
	store  *store.Store
	lease  *v1alpha1.IPAMLease
	nodeplan.Held
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newNode(t *testing.T) oneLease {
	n := oneLease{T: t, kernel: new(fakeKernel)}
	n.Key = v1alpha1.KeyOf("r", netip.MustParseAddr("10.0.0.2"))
	n.Network = lease.Network{Range: "r", Name: "net", DataDir: t.TempDir()}
	identity := lease.Identity{Boot: string(store.SystemClock()().Boot)}
	var err error
	n.Disk, err = OpenDisk(leasedir.Dir(t.TempDir()), []string{n.Network.DataDir}, func() (lease.Identity, error) { return identity, nil }, n.kernel)
	must(t, err)
	t.Cleanup(func() { must(t, n.Close()) })
	n.store, err = store.Open(n.Network.DataDir, "net", store.SystemClock())
	must(t, err)
	n.Request = "request"
	holder := v1alpha1.Holder{Node: "a", Identity: identity, Network: "net", DataDir: n.Network.DataDir, Request: n.Request}
	n.lease = v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: n.Key, Holder: holder}, v1alpha1.LeaseStatus{})
	n.identity = identity
	must(t, errors.Join(n.Take(t.Context(), nodeplan.Taking{Lease: n.lease, Holder: holder}), n.Confirm(t.Context(), n.Held, probe.Answer{})))
	return n
}

var owner = store.Owner{ID: "sandbox", IfName: "net1"}

// add writes what the plugin does.
func (n oneLease) add() {
	must(n.T, n.store.Update(n.Context(), 0, func(tx *store.Tx) error {
		netns := store.NetNS{Path: "/run/netns/a", Inode: 1}
		must(n.T, n.inFolder(n.Context(), n.Network, func(folder *leasedir.Locked) error {
			held, err := folder.Get(n.Addr())
			held.Use = leasedir.Use{Record: store.NewRecordCopy(owner, netns, store.Pod{}), Uptime: tx.Now().Uptime, RecordsID: tx.RecordsID()}
			return errors.Join(err, folder.Put(held))
		}))
		r, err := tx.Reserve(n.Addr(), owner)
		tx.SaveRecord(owner, netns, store.Pod{}, []store.Reservation{r})
		return err
	}))
}

func (n oneLease) del() {
	must(n.T, n.store.Update(n.Context(), 0, func(tx *store.Tx) error {
		r, _, err := tx.Get(n.Addr())
		_, releaseErr := tx.Release(r, "")
		return errors.Join(err, releaseErr)
	}))
}

func (n oneLease) observe(name string) (nodeplan.Node, error) {
	r := new(v1alpha1.IPAMRange)
	must(n.T, json.Unmarshal([]byte(`{"metadata":{"name":"r"},"spec":{"ranges":[[{"subnet":"10.0.0.0/24"}]],"cooldown":0}}`), r))
	node := nodeplan.Node{
		Name: name, InTouch: true, Ranges: map[ident.RangeName]*ranges.Range{"r": ranges.Parse(r)}, Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{n.Key: n.lease},
	}
	_, err := n.Observe(n.Context(), &node)
	return node, err
}

func (n oneLease) wantTrace(what string, want nodeplan.Trace) {
	n.Helper()
	node, err := n.observe("a")
	if got := node.Traces[n.Key]; got != want || len(node.Held) != 1 {
		n.Fatalf("%s: got the trace %d of %d leases (%v), want %d of one", what, got, len(node.Held), err, want)
	}
}

func TestFileRecordAndInterfaceEachKeepALease(t *testing.T) {
	n := newNode(t)
	n.wantTrace("a spare", nodeplan.Cooled)
	n.kernel.holders = kernel.Holders{n.Addr(): {{NSID: 1, Index: 2}}}
	n.wantTrace("on an interface", nodeplan.OnInterface)
	n.kernel.holders, n.kernel.err = nil, os.ErrPermission
	n.wantTrace("with no answer from the kernel", nodeplan.Unknown)
	n.kernel.err = nil
	n.add()
	n.wantTrace("with a file", nodeplan.Reserved)
	n.del()
	n.wantTrace("after its DEL", nodeplan.Cooled)
	n.add()
	must(t, os.Remove(n.store.Dir()+"/10.0.0.2"))
	n.wantTrace("with only a record", nodeplan.Reserved)
}

func TestEachUseOfALeaseIsSeen(t *testing.T) {
	n := newNode(t)
	var earlier time.Duration
	// The leaser looks neither before the first ADD, nor between the DEL and the second.
	for i := range 2 {
		n.add()
		node, err := n.observe("a")
		must(t, err)
		if usedAt := node.Held[n.Key].UsedAt; usedAt == earlier {
			t.Errorf("the leaser has not seen ADD number %d", i+1)
		}
		earlier = node.Held[n.Key].UsedAt
		n.del()
	}
}

func TestLostDataDirectoryIsRebuilt(t *testing.T) {
	for _, isSeenFirst := range []bool{false, true} {
		n := newNode(t)
		n.add()
		if isSeenFirst {
			n.wantTrace("with a file", nodeplan.Reserved)
		}
		must(t, errors.Join(os.RemoveAll(n.store.Dir()), os.RemoveAll(n.store.SideDir())))
		n.wantTrace("with neither file nor record", nodeplan.Reserved)
		if r, _ := n.store.Get(n.Addr()); r.Owner != owner || r.Record == nil || r.Record.NetNS.Path != "/run/netns/a" {
			t.Fatalf("got the reservation %+v, want the sandbox's with its record", r)
		}
		n.del()
		n.wantTrace("after its DEL", nodeplan.Cooled)
	}
}

func TestADDAfterTheLookKeepsItsLease(t *testing.T) {
	n := newNode(t)
	givesUp := func() bool {
		gaveUp, err := n.GiveUp(t.Context(), []nodeplan.Held{n.Held})
		must(t, err)
		return gaveUp
	}
	n.wantTrace("a spare", nodeplan.Cooled)
	n.add()
	if givesUp() {
		t.Fatal("gave up a lease that has a file")
	}
	n.del()
	if givesUp() {
		t.Fatal("gave up a lease that was used since the kernel was asked, and may still be on an interface")
	}
	n.wantTrace("after its DEL", nodeplan.Cooled)
	if !givesUp() {
		t.Fatal("kept a lease that nothing has")
	}
}

func TestPowerCutsDebrisIsRemoved(t *testing.T) {
	n := newNode(t)
	debris := string(n.dir) + "/leases/r/net/10.0.0.3"
	must(t, os.WriteFile(debris, nil, 0o600))
	n.wantTrace("beside an empty lease", nodeplan.Cooled)
	if _, err := os.Stat(debris); err == nil {
		t.Error("the file is still there")
	}
}

func TestLostLeaseIsRebuiltAndNeverGivenAgain(t *testing.T) {
	n := newNode(t)
	n.add()
	must(t, os.RemoveAll(string(n.dir)+"/leases/r"))
	node, err := n.observe("a")
	must(t, err)
	if held := node.Held[n.Key]; held.Readiness != nodeplan.Rebuilt || held.Request != n.Request {
		t.Fatalf("got %+v, want the lease's own request, as rebuilt", held)
	}
}

func TestLeaserRemembersTheNodesEarlierName(t *testing.T) {
	n := newNode(t)
	node, err := n.observe("a")
	must(t, err)
	n.namesBoot = "" // as after a restart
	renamed, err := n.observe("b")
	must(t, err)
	if len(node.EarlierNames) > 0 || !slices.Equal(renamed.EarlierNames, []string{"a"}) {
		t.Fatalf("got %q and then %q, want none and then a", node.EarlierNames, renamed.EarlierNames)
	}
}
