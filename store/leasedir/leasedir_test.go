package leasedir

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/lease"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAnADDGetsItsFinalAnswer(t *testing.T) {
	d := Dir(t.TempDir())
	asking, err := d.Ask(Request{Need: lease.Need{Network: lease.Network{Range: "r"}}}, 0)
	must(t, err)
	if requests, err := d.Requests(); requests[asking.Waiter].Range != "r" || err != nil {
		t.Fatalf("got the requests %v (%v), want one of r", requests, err)
	}
	d.Answer(asking.Waiter, lease.Answer{Outcome: lease.Waiting, Message: "why"})
	if got := asking.Await(50 * time.Millisecond); got.Message != "why" {
		t.Errorf("got %v after the wait, want the last reason", got)
	}
	d.Answer(asking.Waiter, lease.Answer{Outcome: lease.Granted})
	if got := asking.Await(time.Minute); got.Outcome != lease.Granted {
		t.Errorf("got %v, want a grant", got)
	}
	if asking.Close(); d.IsWaiting(asking.Waiter) {
		t.Error("the request has outlasted its ADD")
	}
}

func TestRequestOfAKilledADDIsRemoved(t *testing.T) {
	d := Dir(t.TempDir())
	asking, err := d.Ask(Request{}, 0)
	must(t, errors.Join(err, asking.answers.Close()))
	requests, err := d.Requests()
	left, _ := os.ReadDir(d.RequestsPath())
	if len(requests)+len(left) > 0 || err != nil {
		t.Fatalf("got %v and the files %v (%v), want none", requests, left, err)
	}
}

func TestOnlyARunningLeaserCounts(t *testing.T) {
	d := Dir(t.TempDir())
	lock, err := d.BecomeLeaser()
	must(t, err)
	if !d.HasLeaser() || !d.IsLeaser(lock) {
		t.Error("the leaser is not found")
	}
	must(t, lock.Close())
	if d.HasLeaser() {
		t.Error("a leaser that has ended is found")
	}
	lock, err = d.BecomeLeaser()
	must(t, errors.Join(err, os.RemoveAll(string(d))))
	defer lock.Close()
	if d.IsLeaser(lock) {
		t.Error("the leaser has not noticed the loss of its directory")
	}
}

func TestFolderHasOneWriter(t *testing.T) {
	folder, addr := Dir(t.TempDir()).Folder(lease.Network{Range: "r", Name: "net"}), netip.MustParseAddr("fd00::1")
	locked, err := folder.Lock(t.Context(), 0)
	must(t, errors.Join(err, locked.Put(Lease{Address: addr})))
	if _, err := folder.Lock(t.Context(), 10*time.Millisecond); err == nil {
		t.Error("a second writer has the lock too")
	}
	locked.Unlock()
	if got, err := folder.Addresses(t.Context(), time.Minute); !slices.Equal(got, []netip.Addr{addr}) || err != nil {
		t.Errorf("got %v (%v), want %s", got, err, addr)
	}
	must(t, os.Truncate(folder.fileOf(addr), 10))
	if _, err := folder.Get(addr); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v for a file that is cut short, want that it is no lease", err)
	}
}

func TestOnlyTheNamespacesThatWereSetAreAdmitted(t *testing.T) {
	d := Dir(t.TempDir())
	must(t, d.SetAdmitted("r", map[string]bool{"blue": true, "former": true}))
	must(t, d.SetAdmitted("r", map[string]bool{"blue": true}))
	must(t, d.SetAdmitted("other", map[string]bool{"red": true}))
	for namespace, want := range map[string]bool{"blue": true, "former": false, "red": false, "../other/red": false, "": false, ".": false} {
		if got := d.Admits("r", namespace); got != want {
			t.Errorf("got %v for %q, want %v", got, namespace, want)
		}
	}
}

func TestEarlierNamesAreOfThisBoot(t *testing.T) {
	d := Dir(t.TempDir())
	for _, c := range []struct {
		boot, name string
		want       []string
	}{{"1", "a", nil}, {"1", "a", nil}, {"1", "b", []string{"a"}}, {"2", "c", nil}} {
		if got, err := d.NoteName(c.boot, c.name); !slices.Equal(got, c.want) || err != nil {
			t.Errorf("got %q (%v) for %s in boot %s, want %q", got, err, c.name, c.boot, c.want)
		}
	}
}
