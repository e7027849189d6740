package pool

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
)

func one(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }

// The model is a plain list, searched block by block. Claims come in any size, and
// the pool lies at the end of the address space.
func TestAgainstAModel(t *testing.T) {
	p := Pool{netip.MustParsePrefix("255.255.255.192/26"), 29}
	at := func(last, bits int) netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{255, 255, 255, byte(last)}), bits).Masked()
	}
	random := rand.New(rand.NewPCG(1, 1))
	var ledger Ledger
	model := map[Owner]netip.Prefix{}
	holders := func(prefix netip.Prefix) (count int) {
		for _, held := range model {
			if held.Overlaps(prefix) {
				count++
			}
		}
		return count
	}
	for step := range 20000 {
		owner := Owner(fmt.Sprint(random.IntN(12)))
		ledger.Release(owner)
		delete(model, owner)
		used, overlapping := 0.0, 0
		for last := 192; last < 256; last += 8 {
			used += float64(min(holders(at(last, 29)), 1))
		}
		for _, held := range model {
			overlapping += min(holders(held)-1, 1)
		}
		if ledger.Used(p) != used || ledger.Overlapping() != overlapping {
			t.Fatalf("step %d: %v used and %d overlapping in %v", step, ledger.Used(p), ledger.Overlapping(), model)
		}
		if random.IntN(3) == 0 {
			prefix := at(160+random.IntN(96), 32-random.IntN(1+random.IntN(9)))
			if others := ledger.Record(owner, []netip.Prefix{prefix}); len(others) != holders(prefix) {
				t.Fatalf("step %d: %s overlaps %v in %v", step, prefix, others, model)
			}
			model[owner] = prefix
			continue
		}
		block, err := ledger.Take(p, owner)
		if errors.Is(err, ErrExhausted) != (used == 8) || (err == nil && (holders(block) > 0 || block.Bits() != 29 || !p.CIDR.Contains(block.Addr()))) {
			t.Fatalf("step %d: took %s, %v from %v", step, block, err, model)
		} else if err == nil {
			model[owner] = block
		}
	}
}

func TestFreedBlocksComeRoundLast(t *testing.T) {
	var ledger Ledger
	var order string
	for range 5 {
		block, _ := ledger.Take(Pool{one("10.0.0.0/22")[0], 24}, "n")
		ledger.Record("n", []netip.Prefix{block})
		ledger.Release("n")
		order += block.String()[5:6]
	}
	if order != "01230" {
		t.Fatal(order)
	}
}

func TestHugePoolIsSkippedByArithmetic(t *testing.T) {
	var ledger Ledger
	p := Pool{one("fd00::/8")[0], 124}
	ledger.Record(Services, one("fd00::/9"))
	if block, err := ledger.Take(p, "n"); block.String() != "fd80::/124" || ledger.Used(p) != p.Capacity()/2 {
		t.Fatal(block, err, ledger.Used(p))
	}
}

func TestConcurrentTakesDiffer(t *testing.T) {
	var ledger Ledger
	var takers sync.WaitGroup
	p := Pool{one("fd00::/32")[0], 64}
	for i := range 200 {
		takers.Go(func() { _, _ = ledger.Take(p, Owner(fmt.Sprint(i))) })
	}
	if takers.Wait(); ledger.Used(p) != 200 {
		t.Fatal(ledger.Used(p))
	}
}
