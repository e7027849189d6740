package history

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/store"
)

// A node with no hardware clock boots in 1970, and learns the time later.
func TestClockStepsChangeNoAnswer(t *testing.T) {
	noon := time.Date(2026, 12, 24, 12, 0, 0, 0, time.UTC)
	now := store.Instant{Boot: "first", Uptime: time.Minute, Wall: time.Unix(60, 0)}
	clock := func() store.Instant { return now }
	s, _ := store.Open(t.TempDir(), "net", clock)
	s = s.With(store.Options{HistorySize: eventlog.DefaultSize})
	addr := netip.MustParseAddr("10.0.0.2")
	log := func(kind eventlog.Kind, id store.ContainerID) {
		if err := s.Update(t.Context(), time.Minute, func(tx *store.Tx) error {
			tx.Log(eventlog.Event{Kind: kind, Addr: addr, Owner: store.Owner{ID: id}})
			return nil
		}); err != nil {
			t.Fatal(err)
		}
	}
	log(eventlog.Granted, "a")
	now.Uptime, now.Wall = time.Hour, noon
	log(eventlog.Released, "a")
	now = store.Instant{Boot: "second", Uptime: time.Minute, Wall: noon.AddDate(5, 0, 0)}
	log(eventlog.Granted, "b")
	now.Uptime, now.Wall = time.Hour, noon.AddDate(5, 0, 1)
	log(eventlog.Released, "b")
	now.Uptime, now.Wall = 2*time.Hour, noon.Add(4*time.Hour)

	for offset, want := range map[time.Duration]store.ContainerID{-30 * time.Minute: "a", time.Hour: "", 150 * time.Minute: "b", 200 * time.Minute: ""} {
		answer := ask(t, s, clock, holdings.Query{At: noon.Add(offset)})
		var got store.ContainerID
		for _, h := range answer {
			got += h.Owner.ID
		}
		if got != want {
			t.Errorf("at noon + %s: %q, want %q", offset, got, want)
		}
	}
}

// A query for one address reads all its lines, and one for all addresses only some.
func TestAllAddressesAtOnceAgreeWithEachAlone(t *testing.T) {
	for _, step := range []time.Duration{0, time.Hour} {
		rng, start := rand.New(rand.NewPCG(1, 2)), time.Date(2026, 12, 24, 12, 0, 0, 0, time.UTC)
		now := store.Instant{Boot: "boot", Uptime: time.Minute, Wall: start.Add(-step)}
		clock := func() store.Instant { return now }
		s, _ := store.Open(t.TempDir(), "net", clock)
		s = s.With(store.Options{HistorySize: eventlog.DefaultSize})
		address := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}) }
		granted := map[netip.Addr]eventlog.Event{}
		for i := range 400 {
			now.Uptime, now.Wall = now.Uptime+10*time.Second, now.Wall.Add(10*time.Second)
			if i == 300 {
				now.Wall = now.Wall.Add(step)
			}
			e := eventlog.Event{Kind: eventlog.Granted, By: eventlog.ByAdd, Addr: address(rng.IntN(4)), Owner: store.Owner{ID: store.ContainerID(fmt.Sprint(i))}, Uptime: now.Uptime}
			if grant, held := granted[e.Addr]; held {
				e.Kind, e.By, e.Owner, e.Held = eventlog.Released, eventlog.ByDel, grant.Owner, now.Uptime-grant.Uptime
				delete(granted, e.Addr)
			} else {
				granted[e.Addr] = e
			}
			if err := s.Update(t.Context(), time.Minute, func(tx *store.Tx) error { tx.Log(e); return nil }); err != nil {
				t.Fatal(err)
			}
		}
		compared := 0
		for at := start; at.Before(now.Wall); at = at.Add(95 * time.Second) {
			all := ask(t, s, clock, holdings.Query{At: at})
			for i := range 4 {
				alone := ask(t, s, clock, holdings.Query{At: at, Filter: holdings.ParseFilter(address(i).String())})
				got := slices.DeleteFunc(slices.Clone(all), func(h holdings.Holding) bool { return h.Addr != address(i) })
				if compared += len(got); !slices.Equal(got, alone) {
					t.Fatalf("with a step of %s, at %s: %v, want %v", step, at, got, alone)
				}
			}
		}
		if compared < 50 {
			t.Error("only ", compared, " holdings were compared")
		}
	}
}

func ask(t *testing.T, s *store.Store, clock store.Clock, q holdings.Query) (found []holdings.Holding) {
	t.Helper()
	keep := func(h holdings.Holding) { found = append(found, h) }
	if _, err := Ask(t.Context(), s, clock, q, Sink{Holding: keep}); err != nil {
		t.Fatal(err)
	}
	return found
}
