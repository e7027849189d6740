package holdings

import (
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/period"
)

func TestParseTime(t *testing.T) {
	paris, err := ParseZone("Europe/Paris")
	if err != nil {
		t.Fatal(err)
	}
	now := time.Date(2026, 12, 25, 12, 0, 0, 0, paris)
	for text, want := range map[string]string{
		"2026-12-24T14:05:00Z": "24 14:05:00", "2026-12-24T14:05:00.5+02:00": "24 12:05:00", "2026-12-24 14:05": "24 13:05:00", "2026-12-24": "23 23:00:00",
		"2026-12-24 14:05:09 CET": "24 13:05:09", "2026-12-24 14:05:09 UTC": "24 14:05:09", " 11:30 ": "25 10:30:00", "14:05": "24 13:05:00",
		"3h": "25 08:00:00", "1.5d ago": "23 23:00:00",
		"": "", "3": "", "-3h": "", "25:00": "", "12/24/2026": "", "2026-12-24 14:05:09 PST": "", "NaNd": "",
	} {
		got := ""
		if at, err := ParseTime(text, now); err == nil {
			got = at.UTC().Format("02 15:04:05")
		}
		if got != want {
			t.Errorf("%q gives %q, want %q", text, got, want)
		}
	}
}

func FuzzTime(f *testing.F) {
	for _, seed := range []string{"2026-12-24T14:05:00Z", "14:05", "3h", "1e9d"} {
		f.Add(seed)
	}
	now := time.Date(2026, 12, 25, 12, 0, 0, 0, time.UTC)
	f.Fuzz(func(t *testing.T, text string) {
		if ago, ok := period.Parse(text); ok && ago < 0 {
			t.Fatalf("%q is %s ago", text, ago)
		}
		_, _ = ParseTime(text, now)
	})
}
