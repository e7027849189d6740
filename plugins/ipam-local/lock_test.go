package main_test

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// host-local reads its cursor under the lock. A FIFO in the cursor's place keeps it there.
func TestWaitsWhileHostLocalHasTheLock(t *testing.T) {
	n := NewNetwork(t, small+`,"lockTimeout":"50ms"`)
	addr := n.Add(t, "a", nil)
	cursor := filepath.Join(n.Dir(), "last_reserved_ip.0")
	Must(t, os.Remove(cursor))
	Must(t, unix.Mkfifo(cursor, 0o600))
	stuck := n.Using(HostLocal).Call(Add, "b", nil).Command()
	Must(t, stuck.Start())
	t.Cleanup(func() { _ = stuck.Process.Kill(); _ = stuck.Wait() })
	writer, err := os.OpenFile(cursor, os.O_WRONLY, 0) // returns when host-local has opened it too
	Must(t, err)
	defer writer.Close()
	Must(t, os.Remove(cursor))

	for _, verb := range []Verb{Add, Del, Check} {
		refused(t, n.Call(verb, "a", nil), 11, filepath.Join(n.Dir(), "lock"))
	}
	Equal(t, "reserved", n.Reserved(t), addr)
}

func TestHostLocalWaitsWhileWeHaveTheLock(t *testing.T) {
	n := NewNetwork(t, small)
	s, err := store.Open(n.DataDir, store.Network(n.Name), store.SystemClock())
	Must(t, err)
	add := n.Using(HostLocal).Call(Add, "a", nil).Command()
	Must(t, s.Update(t.Context(), time.Minute, func(*store.Tx) error {
		Must(t, add.Start())
		n.AwaitLockWaiter(t)
		Equal(t, "reserved meanwhile", n.Reserved(t), "")
		return nil
	}))
	Must(t, add.Wait())
	Equal(t, "reserved afterwards", n.Reserved(t), "10.0.0.2")
}

// Without the lock, two of these would both find that the pod has no address.
func TestConcurrentRepeatsGetOneAddress(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/24"`)
	for round := range 10 {
		var all sync.WaitGroup
		for range 8 {
			all.Go(func() { _ = n.Call(Add, fmt.Sprint("p", round), nil).Command().Run() })
		}
		all.Wait()
		Equal(t, "reservations", len(n.Reservations(t)), round+1)
	}
}

func TestRunsBesideHostLocal(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/24"`)
	var all sync.WaitGroup
	for w := range 8 {
		all.Go(func() {
			mine, other := n.Using([]Binary{Plugin, HostLocal}[w%2]), n.Using([]Binary{HostLocal, Plugin}[w%2])
			for i := range 25 {
				pod := fmt.Sprint("p", w, "-", i)
				if mine.Call(Add, pod, nil).Command().Run() != nil || other.Call(Add, pod, nil).Command().Run() == nil ||
					(i%2 == 1 && other.Call(Del, pod, nil).Command().Run() != nil) {
					t.Errorf("%s: want the ADD granted, its repeat refused and the DEL done", pod)
				}
			}
		})
	}
	all.Wait()
	Equal(t, "reservations", len(n.Reservations(t)), 8*13)
	n.CheckWhole(t)
}
