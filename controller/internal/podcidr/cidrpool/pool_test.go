package cidrpool

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
)

func one(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }

func poolOf(cidr string, bits int) Range { return Range{CIDR: one(cidr)[0], Bits: bits} }

func take(l *Ledger, r Range, owner Owner) (netip.Prefix, error) {
	blocks, err := l.Take(Pool{Ranges: []Range{r}}, 0, owner)
	if err != nil {
		return netip.Prefix{}, err
	}
	return blocks[0], nil
}

func TestAutoFitsTheNode(t *testing.T) {
	for pods, want := range map[int64]int{1: 28, 30: 26, 32: 26, 33: 25, 110: 24, 250: 23} {
		if got := poolOf("10.0.0.0/16", Auto).For(pods).Bits; got != want {
			t.Errorf("%d pods get a /%d, want a /%d", pods, got, want)
		}
	}
}

func TestSmallBlocksLeaveRoomForLargeOnes(t *testing.T) {
	var ledger Ledger
	pools := []Pool{{Ranges: []Range{poolOf("10.0.0.0/22", Auto)}}}
	MarkMixed(pools)
	ledger.Follow(pools)
	// The sizes add up to the whole pool, so a single badly placed block starves a later Node.
	for i, pods := range []int64{30, 110, 30, 30, 250, 30} {
		blocks, err := ledger.Take(pools[0], pods, Owner(fmt.Sprint(i)))
		if err != nil {
			t.Fatal(i, err)
		}
		ledger.Record(Owner(fmt.Sprint(i)), blocks)
	}
	if use := ledger.UseOf(pools[0])[0]; use.Nodes != 6 || use.Left != 0 {
		t.Fatal(use)
	}
}

// The model is a plain list, searched block by block. Claims come in any size, and
// the pool lies at the end of the address space.
func TestAgainstAModel(t *testing.T) {
	p := poolOf("255.255.255.192/26", 29)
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
		block, err := take(&ledger, p, owner)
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
	p := poolOf("10.0.0.0/22", 24)
	ledger.Follow([]Pool{{Ranges: []Range{p}}})
	for range 5 {
		block, _ := take(&ledger, p, "n")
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
	p := poolOf("fd00::/8", 124)
	ledger.Record(Services, one("fd00::/9"))
	if block, err := take(&ledger, p, "n"); block.String() != "fd80::/124" || ledger.Used(p) != p.Capacity()/2 {
		t.Fatal(block, err, ledger.Used(p))
	}
}

func TestConcurrentTakesDiffer(t *testing.T) {
	var ledger Ledger
	var takers sync.WaitGroup
	p := poolOf("fd00::/32", 64)
	for i := range 200 {
		takers.Go(func() { _, _ = take(&ledger, p, Owner(fmt.Sprint(i))) })
	}
	if takers.Wait(); ledger.Used(p) != 200 {
		t.Fatal(ledger.Used(p))
	}
}
