package spool

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
)

func fill(s *Spool) (records []string) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		records = append(records, strings.Repeat(fmt.Sprint(rng.IntN(5000)), rng.IntN(300)))
		s.Add([]byte(records[len(records)-1]))
	}
	return records
}

func TestSortsBeyondMemory(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	var s Spool
	want := slices.Sorted(slices.Values(fill(&s)))
	for range 2 {
		var got []string
		for record := range s.All() {
			got = append(got, string(record))
		}
		if !slices.Equal(got, want) || len(s.ends) < 2 {
			t.Fatalf("%d records from %d runs are not the %d in order", len(got), len(s.ends), len(want))
		}
	}
	if left, _ := os.ReadDir(os.TempDir()); s.Close() != nil || len(left) > 0 {
		t.Fatal(s.err, left)
	}
}

func TestNoRoomIsAnError(t *testing.T) {
	t.Setenv("TMPDIR", "/nowhere")
	var s Spool
	fill(&s)
	if err := s.Close(); err == nil || !strings.Contains(err.Error(), "set TMPDIR") {
		t.Fatal(err)
	}
}
