package store_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// fixture is a store with a clock that stands still. It is checked when the test ends.
type fixture struct {
	*store.Store
	files Network
	t     *testing.T
	now   store.Instant
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	f := &fixture{t: t, files: Network{Name: "net", DataDir: t.TempDir()}, now: store.Instant{Boot: "boot", Uptime: time.Hour}}
	var err error
	f.Store, err = store.Open(f.files.DataDir, "net", func() store.Instant { now := f.now; now.Wall = time.Now(); return now })
	Must(t, err)
	t.Cleanup(func() { Must(t, CheckStore(f.Store)) })
	return f
}

func (f *fixture) update(change func(*store.Tx)) {
	f.t.Helper()
	Must(f.t, f.Update(f.t.Context(), time.Minute, func(tx *store.Tx) error { change(tx); return nil }))
}

func addr(n int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})
}

func owner(pod string) store.Owner {
	return store.Owner{ID: store.ContainerID(ID(pod)), IfName: "eth0"}
}

// add does what an ADD does.
func (f *fixture) add(n int, pod string) (r store.Reservation) {
	f.t.Helper()
	f.update(func(tx *store.Tx) {
		_, err := tx.Owned(owner(pod))
		Must(f.t, err)
		r, err = tx.Reserve(addr(n), owner(pod))
		Must(f.t, err)
		tx.SaveRecord(owner(pod), store.NetNS{Path: pod}, store.Pod{Name: pod}, []store.Reservation{r})
	})
	return r
}

func (f *fixture) owned(pod string) (addrs string) {
	f.t.Helper()
	f.update(func(tx *store.Tx) {
		owned, err := tx.Owned(owner(pod))
		Must(f.t, err)
		for _, r := range owned {
			addrs = strings.TrimSpace(addrs + " " + r.Addr.String())
		}
	})
	return addrs
}

func (f *fixture) release(r store.Reservation) (released bool) {
	f.t.Helper()
	f.update(func(tx *store.Tx) {
		var err error
		released, err = tx.ReleaseAs(store.Ending{}, r)
		Must(f.t, err)
	})
	return released
}

func (f *fixture) snapshot() store.Snapshot {
	f.t.Helper()
	snap, err := f.Snapshot(f.t.Context())
	Must(f.t, err)
	return snap
}

func TestNetworkNameStaysInsideTheDataDir(t *testing.T) {
	for _, name := range []store.Network{"", ".", "..", "../x", "a/b", ".ipam-local"} {
		_, err := store.Open("/nowhere", name, nil)
		Equal(t, "refused "+string(name), err != nil, true)
	}
}

func TestFailedUpdateRemovesOnlyWhatItMade(t *testing.T) {
	f := newFixture(t)
	f.add(2, "a")
	f.add(4, "b")
	err := f.Update(t.Context(), time.Minute, func(tx *store.Tx) error {
		_, err := tx.Reserve(addr(3), owner("a"))
		Must(t, err)
		_, err = tx.Reserve(addr(4), owner("a"))
		return err
	})
	Equal(t, "taken", errors.Is(err, fs.ErrExist), true)
	Equal(t, "reserved", f.files.Reserved(t), "10.0.0.2 10.0.0.4")
	Equal(t, "owner", f.files.Files(t)["10.0.0.4"], Owned("b"))
	Equal(t, "cooling", len(f.Cooling(time.Hour).Stamps()), 0)
}

func TestReleaseRereadsTheFile(t *testing.T) {
	f := newFixture(t)
	for _, pod := range []string{"a", "b"} { // remade by its own owner, and by another
		judged := f.add(2, "a")
		Equal(t, "released", f.release(judged), true)
		remade := f.add(2, pod)
		Equal(t, "released a file that was remade", f.release(judged), false)
		Equal(t, "released", f.release(remade), true)
	}
	judged := f.add(2, "a")
	f.update(func(tx *store.Tx) { _, err := tx.Renew(judged); Must(t, err) })
	Equal(t, "released a file that was renewed", f.release(judged), false)
}

func TestRecordIsBoundByOwnerAndTime(t *testing.T) {
	f := newFixture(t)
	f.add(2, "a")
	Equal(t, "pod", f.snapshot().Reservations[0].Record.Pod.Name, "a")
	path := filepath.Join(f.Dir(), "10.0.0.2")
	info, err := os.Stat(path)
	Must(t, err)
	Must(t, os.Chtimes(path, time.Time{}, info.ModTime().Add(time.Nanosecond)))
	Equal(t, "record after a new mtime", f.snapshot().Reservations[0].Record, nil)
	Must(t, errors.Join(os.Remove(path), os.WriteFile(path, []byte(Owned("b")), 0o600), os.Chtimes(path, time.Time{}, info.ModTime())))
	Equal(t, "record after a new owner", f.snapshot().Reservations[0].Record, nil)
}

func TestRecordsStayBoundedBehindAnotherWriter(t *testing.T) {
	f := newFixture(t)
	f.add(1, "stays")
	for i := range 1200 {
		f.add(2, fmt.Sprint(i))
		Must(t, os.Remove(filepath.Join(f.Dir(), "10.0.0.2")))
	}
	snap := f.snapshot()
	Equal(t, "records", len(snap.Records), 1024+2)
	Equal(t, "pod", snap.Reservations[0].Record.Pod.Name, "stays")
}

func TestCoolingSurvivesATornStampAndNotAReboot(t *testing.T) {
	f := newFixture(t)
	for n := range 40 {
		f.release(f.add(n, "a"))
	}
	path := filepath.Join(f.files.SideDir(), "cooling")
	Must(t, os.Truncate(path, 41*64-10))
	f.release(f.add(40, "a"))
	cooling := f.Cooling(time.Second)
	for n := range 42 {
		Equal(t, fmt.Sprint("cooling ", n), cooling.Through(addr(n)).IsValid(), n != 39 && n != 41)
	}
	Equal(t, "held by", string(cooling.Stamps()[0].HeldBy), ID("a")[:16])
	f.now.Boot = "next"
	Equal(t, "cooling after a reboot", len(f.Cooling(time.Second).Stamps()), 0)
}

func TestRunsOfCoolingAddresses(t *testing.T) {
	f := newFixture(t)
	f.release(f.add(6, "expired"))
	f.now.Uptime += time.Minute
	for _, n := range []int{65536, 5, 3, 65535, 7, 4, 65534, 65537} {
		f.release(f.add(n, "a"))
	}
	cooling := f.Cooling(time.Minute)
	for _, c := range [][2]int{{2, 0}, {3, 5}, {5, 5}, {6, 0}, {7, 7}, {65534, 65535}, {65536, 65537}, {65536 + 3, 0}, {4, 5}} {
		want := netip.Addr{}
		if c[1] != 0 {
			want = addr(c[1])
		}
		Equal(t, fmt.Sprint("from ", c[0]), cooling.Through(addr(c[0])), want)
	}
}

func TestLockTimesOutAndLetsGo(t *testing.T) {
	f := newFixture(t)
	release := f.files.HoldLock(t)
	for _, timeout := range []time.Duration{0, 10 * time.Millisecond} {
		err := f.Update(t.Context(), timeout, func(*store.Tx) error { return errors.New("ran without the lock") })
		_, timedOut := errors.AsType[*store.LockTimeoutError](err)
		Equal(t, fmt.Sprint(err), timedOut, true)
	}
	release()
	f.add(2, "a") // the abandoned waits must not keep the lock
}

func TestLockFileReplacedDuringTheWait(t *testing.T) {
	f := newFixture(t)
	releaseOld := f.files.HoldLock(t)
	done := make(chan error, 1)
	go func() { done <- f.Update(t.Context(), time.Minute, func(*store.Tx) error { return nil }) }()
	f.files.AwaitLockWaiter(t)

	Must(t, os.RemoveAll(f.Dir()))
	releaseNew := f.files.HoldLock(t)
	releaseOld()
	f.files.AwaitLockWaiter(t)
	releaseNew()
	Must(t, <-done)
}

func TestTxIsUselessAfterItsUpdate(t *testing.T) {
	f, other := newFixture(t), newFixture(t)
	r := f.add(2, "a")
	var escaped *store.Tx
	f.update(func(tx *store.Tx) { _, _ = tx.Owned(owner("a")); escaped = tx })
	before := Fingerprint(t, f.DataDir())
	other.update(func(*store.Tx) { // its directory now has the descriptor that escaped had
		_, reserveErr := escaped.Reserve(addr(3), owner("b"))
		_, releaseErr := escaped.ReleaseAs(store.Ending{}, r)
		_, ownedErr := escaped.Owned(owner("a"))
		for _, err := range []error{reserveErr, releaseErr, ownedErr} {
			Contains(t, fmt.Sprint(err), "after its Update had returned")
		}
		escaped.SetCursor(0, addr(3))
		escaped.SaveRecord(owner("b"), store.NetNS{}, store.Pod{}, nil)
		escaped.SaveSettings([]byte("x"))
	})
	Equal(t, "the other network", fmt.Sprint(other.files.Files(t)), "map[lock:]")
	Equal(t, "its own network", Fingerprint(t, f.DataDir()), before)
}

func TestPanicRollsBackAndUnlocks(t *testing.T) {
	f := newFixture(t)
	func() {
		defer func() { Equal(t, "the panic", fmt.Sprint(recover()), "oops") }()
		f.update(func(tx *store.Tx) { _, _ = tx.Reserve(addr(2), owner("a")); panic("oops") })
	}()
	Equal(t, "reserved", f.files.Reserved(t), "")
	Must(t, f.Update(t.Context(), 0, func(*store.Tx) error { return nil }))
}

// go-filemutex opens the lock without O_CLOEXEC.
func TestNoChildKeepsTheLock(t *testing.T) {
	f := newFixture(t)
	f.update(func(*store.Tx) {
		open := Run(t, exec.Command("ls", "-l", "/proc/self/fd/")).Stdout
		Contains(t, open, " 1 -> ")
		Equal(t, "a child's descriptors: "+open, strings.Contains(open, f.DataDir()), false)
	})
}

func TestHistoryHoldsFiftyThousandEvents(t *testing.T) {
	f := newFixture(t)
	f.Store = f.With(store.Options{HistorySize: eventlog.DefaultSize})
	e := eventlog.Event{
		Kind: eventlog.Released, By: eventlog.ByDel, Addr: netip.MustParseAddr("2001:db8:aaaa:bbbb::1234"), Owner: owner("a"), Held: time.Hour,
		Pod: store.Pod{Namespace: "a-long-name-for-a-namespace", Name: "a-long-name-for-a-deployment-5d8f7c9b6d-x2x9k"},
	}
	for batch := range 150 {
		f.update(func(tx *store.Tx) {
			for range 1000 {
				tx.Log(e)
			}
		})
		events, size := 0, 0
		for chunk := range f.History() {
			events, size = events+bytes.Count(chunk, []byte("\n")), size+len(chunk)
		}
		Equal(t, fmt.Sprint(events, " events in ", size, " bytes"), events >= min(1000*(batch+1), 50_000) && size <= eventlog.DefaultSize, true)
	}
}
