// Package leader is the leader's lock, and knows for how long it is sure to be held.
// The elector alone would let a process that wakes from a freeze work on for seconds
// beside its successor.
package leader

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

const (
	// Duration is how long the others wait after a renewal.
	Duration = 15 * time.Second
	// RenewDeadline is how long the leader trusts a renewal.
	RenewDeadline = 10 * time.Second
)

// Lock is a Lease. A nil Lock stands for a process that has no rivals.
type Lock struct {
	resourcelock.Interface
	created atomic.Bool
	renewed atomic.Pointer[time.Time]
	// rivalSeen is when the Lease was last seen to be another's.
	rivalSeen atomic.Pointer[time.Time]
	// deposed is set, for good, once a leader learns that another may have led.
	deposed atomic.Bool
}

// ErrDeposed means that this process must exit. Another leader may have assigned CIDRs
// that this one has not counted, and only a fresh start counts them.
var ErrDeposed = errors.New("another process has held the Lease since this one did")

// Watch returns [ErrDeposed] as soon as that is so, or nil when ctx ends.
func (l *Lock) Watch(ctx context.Context) error {
	for l == nil || !l.deposed.Load() {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(100 * time.Millisecond):
		}
	}
	return ErrDeposed
}

// New returns the Lock on the Lease of this name.
func New(config *rest.Config, namespace, name string) (*Lock, error) {
	config = rest.CopyConfig(config)
	// One hung request must not cost the lease, and neither must an API server that is only slow.
	config.Timeout = RenewDeadline - 2*time.Second
	leases, err := coordinationv1.NewForConfig(config)
	host, _ := os.Hostname()
	return &Lock{Interface: &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: namespace, Name: name},
		Client:     leases,
		LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + rand.Text()},
	}}, err
}

// Get reads the Lease.
func (l *Lock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(ctx)
	if err == nil && record.HolderIdentity != l.Identity() {
		// An empty Lease counts too: whoever led meanwhile has given it up.
		if l.renewed.Swap(nil) != nil {
			l.deposed.Store(true)
		}
		l.rivalSeen.Store(new(time.Now()))
	}
	return record, raw, err
}

// Create is called by the first leader ever, and after someone has deleted the Lease.
// That does not stop its holder, so a standby waits as it would for an expiry.
func (l *Lock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	start, rivalSeen := time.Now(), l.rivalSeen.Load()
	if renewed := l.renewed.Load(); renewed != nil && start.Sub(*renewed) >= Duration {
		l.deposed.Store(true) // the deleted Lease cannot show that nobody led meanwhile
	}
	if l.deposed.Load() {
		return ErrDeposed
	}
	if rivalSeen != nil && start.Sub(*rivalSeen) < Duration {
		return errors.New("the Lease was deleted, and its holder may still be at work")
	}
	err := l.Interface.Create(ctx, record)
	if err == nil {
		l.created.Store(rivalSeen == nil)
		l.renewed.Store(&start)
	}
	return err
}

// Update takes the Lease, renews it or gives it up.
func (l *Lock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	start := time.Now()
	if l.deposed.Load() {
		return ErrDeposed
	}
	if record.HolderIdentity != l.Identity() {
		l.renewed.Store(nil)
		return l.Interface.Update(ctx, record)
	}
	err := l.Interface.Update(ctx, record)
	if err == nil {
		l.renewed.Store(&start)
	}
	return err
}

// Inherited reports whether another leader came before.
func (l *Lock) Inherited() bool { return l != nil && !l.created.Load() }

// Current reports whether no other leader can have begun.
func (l *Lock) Current() bool {
	if l == nil {
		return true
	}
	renewed := l.renewed.Load()
	return !l.deposed.Load() && renewed != nil && time.Since(*renewed) < RenewDeadline
}
