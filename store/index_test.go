package store_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// inPlace changes a file without the directory noticing. Only a scan sees it, so
// it shows whether there was one.
func (f *fixture) inPlace(name, pod string) {
	f.t.Helper()
	Must(f.t, os.WriteFile(filepath.Join(f.Dir(), name), []byte(Owned(pod)), 0o600))
}

func TestIndexSparesTheScanAndIsOnlyAHint(t *testing.T) {
	f := newFixture(t)
	for n := range 400 { // enough to outgrow the table twice
		f.add(n, fmt.Sprint(n))
	}
	f.inPlace("10.0.0.7", "edited")
	Equal(t, "without a scan", f.owned("edited"), "")
	Equal(t, "without a scan", f.owned("399"), "10.0.1.143")
	f.update(func(tx *store.Tx) {
		found, err := tx.Search(owner("edited"))
		Must(t, err)
		Equal(t, "found by a search", len(found), 1)
	})

	f.inPlace("10.0.0.8", "edited again")
	Equal(t, "the former owner", f.owned("8"), "")
}

func TestIndexNoticesAnotherWriter(t *testing.T) {
	for name, hide := range map[string]func(*fixture, time.Time){
		"plainly": func(*fixture, time.Time) {},
		"with the directory's mtime put back": func(f *fixture, was time.Time) {
			time.Sleep(20 * time.Millisecond) // two ticks of the clock that ctime uses
			Must(t, os.Chtimes(f.Dir(), time.Time{}, was))
		},
	} {
		f := newFixture(t)
		f.add(2, "a")
		info, err := os.Stat(f.Dir())
		Must(t, err)
		f.files.Write(t, "10.0.0.3", Owned("b"))
		hide(f, info.ModTime())
		Equal(t, name, f.owned("b"), "10.0.0.3")
	}
}

func TestIndexIsRebuiltAfterAReboot(t *testing.T) {
	f := newFixture(t)
	f.add(2, "a")
	f.inPlace("10.0.0.2", "b")
	f.now.Boot = "next"
	Equal(t, "owned", f.owned("b"), "10.0.0.2")
}

func TestIndexWithAnyByteWrong(t *testing.T) {
	f := newFixture(t)
	f.add(2, "a")
	path := filepath.Join(f.files.SideDir(), "index")
	for at := 0; ; at++ {
		data, err := os.ReadFile(path)
		Must(t, err)
		if at == 200 {
			at = len(data) - 32 // on to the one bucket
		} else if at == len(data) {
			break
		}
		data[at] ^= 1
		Must(t, os.WriteFile(path, data, 0o600))
		Must(t, CheckStore(f.Store))
	}
}

func TestIndexWithAStaleBucket(t *testing.T) {
	f := newFixture(t)
	f.add(2, "a")
	path := filepath.Join(f.files.SideDir(), "index")
	old, err := os.ReadFile(path)
	f.add(3, "b")
	current, err2 := os.ReadFile(path)
	Must(t, errors.Join(err, err2, os.WriteFile(path, append(current[:4096], old[4096:]...), 0o600)))
	Equal(t, "owned", f.owned("b"), "10.0.0.3")
}

func TestIndexWithOneOwnerOnManyFilesAndManyRuns(t *testing.T) {
	f := newFixture(t)
	for n := range 300 {
		f.files.Write(t, addr(3*n).String(), Owned("placeholder"))
	}
	r := f.add(1, "a")
	Equal(t, "owned", len(strings.Fields(f.owned("placeholder"))), 300)
	f.inPlace("10.0.0.3", "edited")
	Equal(t, "other owners still need no scan", f.owned("edited"), "")
	f.inPlace("10.0.0.3", "placeholder")
	Equal(t, "released", f.release(r), true)
}
