package report

import (
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/ipamlocal/ipam-local/internal/table"
)

func FuzzEscape(f *testing.F) {
	for _, seed := range []string{"plain é", "\x1b[2J", "\xff\u202e\n\"", "\ufffd"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got := table.Escape(text)
		if !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return !strconv.IsPrint(r) }) || table.Escape(got) != got {
			t.Fatalf("%q gives %q", text, got)
		}
	})
}
