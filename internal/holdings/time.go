package holdings

import (
	"fmt"
	"strings"
	"time"
	_ "time/tzdata" // nodes such as Talos have no zone files

	"github.com/ipamlocal/ipam-local/internal/period"
)

// ParseTime reads a moment as people write it. A time with no zone is in now's, and
// a time with no date is the last such moment up to now.
func ParseTime(text string, now time.Time) (time.Time, error) {
	trimmed := strings.TrimSpace(text)
	clocks := []string{"15:04:05Z07:00", "15:04Z07:00", "15:04:05 -07:00", "15:04:05 -0700", "15:04:05", "15:04"}
	for _, date := range []string{"2006-01-02T", "2006-01-02 ", ""} {
		for _, clock := range clocks {
			t, err := time.ParseInLocation(date+clock, trimmed, now.Location())
			if err == nil && date == "" {
				year, month, day := now.In(t.Location()).Date()
				t = time.Date(year, month, day, t.Hour(), t.Minute(), t.Second(), t.Nanosecond(), t.Location())
				if t.After(now) {
					t = t.AddDate(0, 0, -1)
				}
			}
			if err == nil {
				return t, nil
			}
		}
	}
	if t, err := time.ParseInLocation(time.DateOnly, trimmed, now.Location()); err == nil {
		return t, nil
	}
	// Our own tables name the zone. Another zone's abbreviation could mean several.
	t, err := time.ParseInLocation(TimeLayout, trimmed, now.Location())
	if err == nil && (t.Location() == now.Location() || t.Location() == time.UTC) {
		return t, nil
	}
	if ago, ok := period.Parse(strings.TrimSuffix(trimmed, " ago")); ok {
		return now.Add(-ago), nil
	}
	return time.Time{}, fmt.Errorf(`%q is not a time; write 2026-12-24T14:05:00Z, "2026-12-24 14:05", 14:05, `+
		"or a duration ago such as 90m, 3h or 2d", text)
}

// TimeLayout is how tables show a time.
const TimeLayout = "2006-01-02 15:04:05 MST"

// ParseZone reads a name such as Europe/Paris, or an offset such as +01:00.
func ParseZone(text string) (*time.Location, error) {
	if t, err := time.Parse("-07:00", text); err == nil {
		_, offset := t.Zone()
		return time.FixedZone(text, offset), nil
	}
	zone, err := time.LoadLocation(text)
	if err != nil {
		return nil, fmt.Errorf("%q is not a time zone; "+
			"write UTC, a name such as Europe/Paris, or an offset such as +01:00", text)
	}
	return zone, nil
}
