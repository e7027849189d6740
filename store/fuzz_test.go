package store

import (
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

func FuzzOwner(f *testing.F) {
	for _, seed := range []string{"id\r\neth0", "id", "\x00\x00", " id \n eth0 \n", "\ufeffid", "a\nb\nc"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		o := parseOwner(data)
		if again := parseOwner(encodeOwner(o)); again != o || strings.Contains(string(o.ID), "\n") || (o.ID == "" && o.IfName != "") {
			t.Fatalf("%q reads as %q, and then as %q", data, o, again)
		}
	})
}

func FuzzRecord(f *testing.F) {
	whole := &Record{Owner: Owner{ID: "id", IfName: "eth0"}, Pod: Pod{Name: "a\n\"b\xff"}, bindings: []binding{{netip.IPv6Loopback(), -1}}}
	f.Add(whole.encode())
	f.Add(whole.encode()[:80])
	f.Fuzz(func(t *testing.T, body []byte) {
		r := decodeRecord(recordKind.seal(body))
		if r == nil {
			return
		}
		sealed := recordKind.seal(r.encode())
		if again := decodeRecord(sealed); !reflect.DeepEqual(again, r) {
			t.Fatalf("%+v reads back as %+v", r, again)
		}
		if decodeRecord(sealed[:len(sealed)-2]) != nil || settingsKind.unseal(sealed) != nil {
			t.Fatal("a torn file, or one of another kind, was accepted")
		}
	})
}

// FuzzSideFiles writes over part of a good index, cooling file and cursor.
func FuzzSideFiles(f *testing.F) {
	f.Add([]byte{0xff, 0xff, 0xff, 0xff}, uint16(countsAt))
	f.Add([]byte{0xff}, uint16(2*bucketSize))
	f.Add([]byte("10.0.0"), uint16(0))
	f.Add(make([]byte, 16), uint16(stampSize+16))
	f.Fuzz(func(t *testing.T, patch []byte, offset uint16) {
		s, _ := Open(t.TempDir(), "net", SystemClock())
		owner, addr := Owner{ID: "id", IfName: "eth0"}, netip.MustParseAddr("10.0.0.2")
		update := func(change func(*Tx) error) {
			if err := s.Update(t.Context(), time.Minute, change); err != nil {
				t.Fatal(err)
			}
		}
		update(func(tx *Tx) error {
			_, _ = tx.Owned(owner)
			gone, _ := tx.Reserve(addr.Next(), owner)
			_, _ = tx.ReleaseAs(Ending{}, gone)
			tx.SetCursor(0, addr)
			_, err := tx.Reserve(addr, owner)
			return err
		})
		for _, name := range []string{".ipam-local/net/index", ".ipam-local/net/cooling", "net/last_reserved_ip.0"} {
			file, err := os.OpenFile(filepath.Join(s.dataDir, name), os.O_WRONLY, 0)
			if err != nil {
				t.Fatal(err)
			}
			_, _ = file.WriteAt(patch, int64(offset))
			file.Close()
		}
		update(func(tx *Tx) error {
			tx.Cursor(0)
			owned, err := tx.Owned(owner)
			through, _ := tx.TakenThrough(addr)
			if stamps := tx.Cooling(time.Hour).Stamps(); len(owned) != 1 || through != addr || len(stamps) > 1 {
				t.Fatalf("owned %v, taken through %v, stamps %v", owned, through, stamps)
			}
			return err
		})
	})
}
