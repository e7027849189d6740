package leader

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// view is one process's access to a Lease that accepts every write.
type view struct {
	resourcelock.Interface
	identity string
	lease    *resourcelock.LeaderElectionRecord
}

func (v view) Identity() string { return v.identity }

func (v view) Get(context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	return v.lease, nil, nil
}

func (v view) Create(_ context.Context, record resourcelock.LeaderElectionRecord) error {
	*v.lease = record
	return nil
}

func TestDeletedLeaseMakesNoSecondLeader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lease := new(resourcelock.LeaderElectionRecord)
		leader, standby := &Lock{Interface: view{identity: "a", lease: lease}}, &Lock{Interface: view{identity: "b", lease: lease}}
		creates := func(l *Lock) bool {
			return l.Create(t.Context(), resourcelock.LeaderElectionRecord{HolderIdentity: l.Identity()}) == nil
		}
		if !creates(leader) || !leader.Current() || leader.Inherited() {
			t.Fatal("the first leader must start at once, with nothing to fence")
		}
		_, _, _ = standby.Get(t.Context())
		for ; !creates(standby); time.Sleep(time.Second) {
		}
		if leader.Current() || !standby.Current() || !standby.Inherited() {
			t.Fatal("the standby must wait out the leader, and then fence")
		}

		lease.HolderIdentity = "a newcomer"
		if _, _, _ = standby.Get(t.Context()); standby.Current() {
			t.Fatal("a leader must stop once it has seen another")
		}
	})
}

func TestFrozenLeaderCannotRecreateADeletedLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leader := &Lock{Interface: view{identity: "a", lease: new(resourcelock.LeaderElectionRecord)}}
		create := func() error {
			return leader.Create(t.Context(), resourcelock.LeaderElectionRecord{HolderIdentity: "a"})
		}
		if err := errors.Join(create(), create()); err != nil {
			t.Fatal("a leader that is awake makes its Lease again: ", err)
		}
		time.Sleep(Duration)
		if err := create(); !errors.Is(err, ErrDeposed) || leader.Current() || !errors.Is(leader.Watch(t.Context()), ErrDeposed) {
			t.Fatal(err)
		}
	})
}
