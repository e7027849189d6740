// Package table writes text from files and pods as columns. It runs on any system, since kubectl ipam uses it too.
package table

import (
	"bufio"
	"cmp"
	"io"
	"iter"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/ipamlocal/ipam-local/internal/ident"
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

// Colour is an SGR parameter.
type Colour string

// The colours.
const (
	Red    Colour = "31"
	Green  Colour = "32"
	Yellow Colour = "33"
)

// Cell is one value of a row.
type Cell struct {
	Text   string
	Colour Colour
}

// Cells returns a row with no colour.
func Cells(texts ...string) []Cell {
	row := make([]Cell, len(texts))
	for i, text := range texts {
		row[i].Text = text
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

// Write goes over rows twice, for the widths and then the text, so that it holds
// none of them. text/tabwriter would hold them all, and count colour codes as text.
func (st Style) Write(w io.Writer, header []string, rows iter.Seq[[]Cell]) error {
	widths, empty := make([]int, len(header)), true
	measure := func(row []Cell) {
		for i, c := range row {
			widths[i] = min(max(widths[i], utf8.RuneCountInString(cellText(c.Text))), widestColumn)
		}
	}
	measure(Cells(header...))
	for row := range rows {
		measure(row)
		empty = false
	}
	if empty {
		return nil
	}
	out, spaces := bufio.NewWriterSize(w, 64<<10), strings.Repeat(" ", widestColumn+2)
	write := func(row []Cell) {
		for i, c := range row {
			text := cellText(c.Text)
			padding := spaces[:max(widths[i]-utf8.RuneCountInString(text), 0)+2]
			if st.Colour && c.Colour != "" {
				text = "\x1b[" + string(c.Colour) + "m" + text + "\x1b[0m"
			}
			if i == len(row)-1 {
				padding = "\n"
			}
			_, _ = out.WriteString(text) // Flush reports it
			_, _ = out.WriteString(padding)
		}
	}
	write(Cells(header...))
	for row := range rows {
		write(row)
	}
	return out.Flush()
}

// Plural counts a noun.
func Plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

// Owner is a container's ID as a cell shows it.
func (st Style) Owner(id ident.ContainerID) string {
	const crictlWidth, longest = 13, 128
	switch {
	case st.Terminal && len(id) == 64:
		return string(id[:crictlWidth])
	case len(id) > longest:
		return string(id[:longest]) + "..."
	}
	return cmp.Or(string(id), "-")
}

// StyleOf returns what w can take.
func StyleOf(w io.Writer) Style {
	f, ok := w.(*os.File)
	terminal := ok && term.IsTerminal(int(f.Fd()))
	return Style{Terminal: terminal, Colour: terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}
