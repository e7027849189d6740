package eventlog

import (
	"bytes"
	"net/netip"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

func FuzzLine(f *testing.F) {
	f.Add("id", "a\n\tb\"\xff", uint(30))
	f.Fuzz(func(t *testing.T, id, why string, cut uint) {
		e := Event{Wall: time.UnixMilli(1), Boot: "boot", Kind: Granted, By: ByAdd, Addr: netip.IPv6Loopback(), Owner: ident.Owner{ID: ident.ContainerID(Clip(id))}, Why: Clip(why)}
		line := e.Append(nil)[1:]
		if got, whole := Parse(line); !whole || got != e || bytes.Contains(line, []byte("\n")) {
			t.Fatalf("%+v reads back as %+v", e, got)
		}
		if _, whole := Parse(line[:cut%uint(len(line))]); whole {
			t.Fatal("a torn line was accepted")
		}
		_, _ = Parse([]byte(why))
	})
}
