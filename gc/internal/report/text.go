// Package report renders findings and usage as tables and as JSON.
package report

import (
	"bufio"
	"fmt"
	"io"
	"iter"
	"math/big"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ipamlocal/ipam-local/internal/engine"
)

// Style is what the output device can take.
type Style struct {
	// Terminal shortens IDs as crictl does. A pipe or the journal gets all of them.
	Terminal bool
	Colour   bool
}

// Escape makes text from files or pods safe to show on one line.
func Escape(s string) string {
	plain := func(r rune) bool { return r != utf8.RuneError && strconv.IsPrint(r) }
	if !strings.ContainsFunc(s, func(r rune) bool { return !plain(r) }) {
		return s
	}
	var b strings.Builder
	for s != "" {
		r, size := utf8.DecodeRuneInString(s)
		if plain(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(s[:size]), `"`))
		}
		s = s[size:]
	}
	return b.String()
}

// colour is an SGR parameter.
type colour string

const (
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

func verdictColour(v engine.Verdict) colour {
	switch v {
	case engine.Live:
		return green
	case engine.Leaked, engine.Conflict, engine.Missing:
		return red
	default:
		return yellow
	}
}

type cell struct {
	text   string
	colour colour
}

func cells(texts ...string) []cell {
	row := make([]cell, len(texts))
	for i, text := range texts {
		row[i].text = text
	}
	return row
}

// longestCell keeps a name or an ID of any length from flooding a table. JSON has all of it.
const longestCell = 1024

func cellText(text string) string {
	if len(text) > longestCell {
		text = strings.ToValidUTF8(text[:longestCell], "") + "..."
	}
	return Escape(text)
}

// widestColumn keeps one huge owner from padding every row to its width.
const widestColumn = 80

// table goes over rows twice, for the widths and then the text, so that it holds
// none of them. text/tabwriter would hold them all, and count colour codes as text.
func (st Style) table(w io.Writer, header []string, rows iter.Seq[[]cell]) error {
	widths, empty := make([]int, len(header)), true
	measure := func(row []cell) {
		for i, c := range row {
			widths[i] = min(max(widths[i], utf8.RuneCountInString(cellText(c.text))), widestColumn)
		}
	}
	measure(cells(header...))
	for row := range rows {
		measure(row)
		empty = false
	}
	if empty {
		return nil
	}
	out, spaces := bufio.NewWriterSize(w, 64<<10), strings.Repeat(" ", widestColumn+2)
	write := func(row []cell) {
		for i, c := range row {
			text := cellText(c.text)
			padding := spaces[:max(widths[i]-utf8.RuneCountInString(text), 0)+2]
			if st.Colour && c.colour != "" {
				text = "\x1b[" + string(c.colour) + "m" + text + "\x1b[0m"
			}
			if i == len(row)-1 {
				padding = "\n"
			}
			_, _ = out.WriteString(text) // Flush reports it
			_, _ = out.WriteString(padding)
		}
	}
	write(cells(header...))
	for row := range rows {
		write(row)
	}
	return out.Flush()
}

// shortDuration has one unit, as kubectl's ages do.
func shortDuration(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d < 2*time.Minute:
		return strconv.Itoa(int(d/time.Second)) + "s"
	case d < 2*time.Hour:
		return strconv.Itoa(int(d/time.Minute)) + "m"
	case d < 2*day:
		return strconv.Itoa(int(d/time.Hour)) + "h"
	}
	return strconv.Itoa(int(d/day)) + "d"
}

// shortNumber keeps the size of an IPv6 range readable.
func shortNumber(n *big.Int) string {
	if n.BitLen() <= 32 {
		return n.String()
	}
	f, _ := n.Float64()
	return strings.Replace(fmt.Sprintf("%.1e", f), "e+", "e", 1)
}

// Plural counts a noun.
func Plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}
