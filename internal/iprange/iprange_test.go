package iprange

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func at(n int) netip.Addr { return netip.AddrFrom4([4]byte{255, 255, 255, byte(224 + n)}) }

// The addresses end at 255.255.255.255, where Next runs out.
func TestSpansAgainstASet(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	var (
		spans Spans
		in    [32]bool
	)
	for range 5000 {
		n := rng.IntN(len(in))
		if in[n] = rng.IntN(3) > 0; in[n] {
			spans = spans.With(at(n))
		} else {
			spans = spans.Without(at(n))
		}
		var singles []Span
		for n, want := range in {
			if _, got := spans.Find(at(n)); got != want {
				t.Fatalf("%v has %s: %t", spans, at(n), got)
			} else if want {
				singles = append(singles, One(at(n)), One(at(n)))
			}
		}
		if merged := Merge(singles); !slices.Equal(merged, spans) {
			t.Fatalf("%v and %v differ", merged, spans)
		}
	}
}

func TestNextGoesOnceRound(t *testing.T) {
	set := Set{
		Ranges:  []Range{{Span: Span{at(28), at(31)}, Gateway: at(29)}, {Span: Span{at(0), at(5)}, Gateway: at(0)}},
		Exclude: Spans{{at(2), at(4)}},
	}
	for cursor, want := range map[netip.Addr][]netip.Addr{
		{}:     {at(28), at(30), at(31), at(1), at(5)},
		at(30): {at(31), at(1), at(5), at(28), at(30)},
		at(31): {at(1), at(5), at(28), at(30), at(31)},
		at(3):  {at(5), at(28), at(30), at(31), at(1)},
	} {
		var tried []netip.Addr
		got, err := set.Next(cursor, func(a netip.Addr) (netip.Addr, error) { tried = append(tried, a); return a, nil })
		if got.IsValid() || err != nil || !slices.Equal(tried, want) {
			t.Errorf("after %v: tried %v, got %v, %v", cursor, tried, got, err)
		}
	}
}
