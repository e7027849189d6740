package leaser

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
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
	lending.Holding
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newNode(t *testing.T) oneLease {
	n := oneLease{T: t, kernel: new(fakeKernel)}
	n.Key = lending.Key{Range: "r", Addr: netip.MustParseAddr("10.0.0.2")}
	n.Network = lease.Network{Range: "r", Name: "net", DataDir: t.TempDir()}
	identity := lease.Identity{Boot: string(store.SystemClock()().Boot)}
	var err error
	n.Disk, err = OpenDisk(leasedir.Dir(t.TempDir()), func() (lease.Identity, error) { return identity, nil }, n.kernel)
	must(t, err)
	t.Cleanup(func() { must(t, n.Close()) })
	n.store, err = store.Open(n.Network.DataDir, "net", store.SystemClock())
	must(t, err)
	l := lending.NewLease(lending.LeaseSpec{Network: n.Network, Address: n.Addr, Identity: identity}, lending.Spare)
	must(t, errors.Join(n.Take(t.Context(), lending.Taking{Lease: l}), n.Confirm(t.Context(), n.Holding)))
	return n
}

var owner = store.Owner{ID: "sandbox", IfName: "net1"}

// add writes what the plugin does.
func (n oneLease) add() {
	must(n.T, n.store.Update(n.Context(), 0, func(tx *store.Tx) error {
		netns := store.NetNS{Path: "/run/netns/a", Inode: 1}
		must(n.T, n.inFolder(n.Context(), n.Network, func(folder *leasedir.Locked) error {
			held, err := folder.Get(n.Addr)
			held.Use = leasedir.Use{Record: store.NewRecordCopy(owner, netns, store.Pod{}), Uptime: tx.Now().Uptime, Witness: tx.Witness()}
			return errors.Join(err, folder.Put(held))
		}))
		r, err := tx.Reserve(n.Addr, owner)
		tx.SaveRecord(owner, netns, store.Pod{}, []store.Reservation{r})
		return err
	}))
}

func (n oneLease) del() {
	must(n.T, n.store.Update(n.Context(), 0, func(tx *store.Tx) error {
		r, _, err := tx.Get(n.Addr)
		_, releaseErr := tx.Release(r, "")
		return errors.Join(err, releaseErr)
	}))
}

func (n oneLease) wantTrace(what string, want lending.Trace) {
	n.Helper()
	r := lending.NewRange(&lending.IPAMRange{Spec: json.RawMessage(`{"ranges":[[{"subnet":"10.0.0.0/24"}]],"cooldown":0}`)})
	node := lending.Node{Ranges: map[ident.RangeName]*lending.Range{"r": r}}
	_, err := n.Observe(n.Context(), &node)
	if got := node.Traces[n.Key]; got != want || len(node.Held) != 1 {
		n.Fatalf("%s: got the trace %d of %d leases (%v), want %d of one", what, got, len(node.Held), err, want)
	}
}

func TestFileRecordAndInterfaceEachKeepALease(t *testing.T) {
	n := newNode(t)
	n.wantTrace("a spare", lending.Absent)
	n.kernel.holders = kernel.Holders{n.Addr: {{NSID: 1, Index: 2}}}
	n.wantTrace("on an interface", lending.OnInterface)
	n.kernel.holders, n.kernel.err = nil, os.ErrPermission
	n.wantTrace("with no answer from the kernel", lending.Unknown)
	n.kernel.err = nil
	n.add()
	n.wantTrace("with a file", lending.Present)
	n.del()
	n.wantTrace("after its DEL", lending.Absent)
	n.add()
	must(t, os.Remove(n.store.Dir()+"/10.0.0.2"))
	n.wantTrace("with only a record", lending.Present)
}

func TestLostDataDirectoryIsRebuilt(t *testing.T) {
	for _, isSeenFirst := range []bool{false, true} {
		n := newNode(t)
		n.add()
		if isSeenFirst {
			n.wantTrace("with a file", lending.Present)
		}
		must(t, errors.Join(os.RemoveAll(n.store.Dir()), os.RemoveAll(n.store.SideDir())))
		n.wantTrace("with neither file nor record", lending.Present)
		if r, _ := n.store.Get(n.Addr); r.Owner != owner || r.Record == nil || r.Record.NetNS.Path != "/run/netns/a" {
			t.Fatalf("got the reservation %+v, want the sandbox's with its record", r)
		}
		n.del()
		n.wantTrace("after its DEL", lending.Absent)
	}
}

func TestADDAfterTheLookKeepsItsLease(t *testing.T) {
	n := newNode(t)
	givesUp := func() bool {
		gaveUp, err := n.GiveUp(t.Context(), []lending.Holding{n.Holding})
		must(t, err)
		return gaveUp
	}
	n.wantTrace("a spare", lending.Absent)
	n.add()
	if givesUp() {
		t.Fatal("gave up a lease that has a file")
	}
	n.del()
	if givesUp() {
		t.Fatal("gave up a lease that was used since the kernel was asked, and may still be on an interface")
	}
	n.wantTrace("after its DEL", lending.Absent)
	if !givesUp() {
		t.Fatal("kept a lease that nothing has")
	}
}

func TestPowerCutsDebrisIsRemoved(t *testing.T) {
	n := newNode(t)
	debris := string(n.dir) + "/leases/r/net/10.0.0.3"
	must(t, os.WriteFile(debris, nil, 0o600))
	report, err := n.dir.Report(t.Context(), n.identity)
	must(t, err)
	n.wantTrace("beside an empty lease", lending.Absent)
	if _, err := os.Stat(debris); err == nil || len(report.Held) > 1 {
		t.Errorf("got %v for the file, and the report %v; want no file, and no claim for it", err, report)
	}
}
