// Package table writes text from files and pods as columns. It runs on any system, since kubectl ipam uses it too.
package table

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Style is what the output device can take.
type Style struct {
	Terminal, Colour bool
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

// Line is [Escape] for text of any length, which must not flood a terminal. JSON has all of it.
func Line(text string) string {
	const longest = 1024
	if len(text) > longest {
		text = strings.ToValidUTF8(text[:longest], "") + "..."
	}
	return Escape(text)
}

// rowsAligned is how many rows are lined up with each other. The tabwriter holds that many in memory.
const rowsAligned = 2000

// Write writes nothing if there are no rows. An empty cell is a dash.
func (st Style) Write(w io.Writer, header []string, rows iter.Seq[[]Cell]) error {
	buffered := bufio.NewWriterSize(w, 64<<10) // its Flush reports any error
	columns := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	written := 0
	for row := range rows {
		if written == 0 {
			_, _ = columns.Write(st.render(Cells(header...)))
		}
		_, _ = columns.Write(st.render(row))
		written++
		if written%rowsAligned == 0 {
			_ = columns.Flush()
		}
	}
	return errors.Join(columns.Flush(), buffered.Flush())
}

func (st Style) render(row []Cell) (line []byte) {
	const plain, reset = "\x1b[39m", "\x1b[0m"
	for _, cell := range row {
		text := cmp.Or(Line(cell.Text), "-")
		// The tabwriter counts colour codes as text, so every cell gets codes of the same length.
		switch {
		case st.Colour && cell.Colour != "":
			text = "\x1b[" + string(cell.Colour) + "m" + text + reset
		case st.Colour:
			text = plain + reset + text
		}
		line = append(append(line, text...), '\t')
	}
	line[len(line)-1] = '\n'
	return line
}

// Plural counts a noun.
func Plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

// Owner shortens a container's ID as crictl does. JSON has all of it.
func Owner(id ident.ContainerID) string {
	const crictlWidth, longest = 13, 64
	switch {
	case ident.IsCRI(id):
		return string(id[:crictlWidth])
	case ident.IsNerdctl(id) && len(id) < 2*longest:
		return string(id[:len(id)-64+crictlWidth])
	case len(id) > longest:
		return strings.ToValidUTF8(string(id[:longest]), "") + "..."
	}
	return string(id)
}

// StyleOf returns what w can take.
func StyleOf(w io.Writer) Style {
	f, ok := w.(*os.File)
	terminal := ok && term.IsTerminal(int(f.Fd()))
	return Style{Terminal: terminal, Colour: terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// SomeOf names the first few, and counts the rest.
func SomeOf(names []string) string {
	const most = 5
	text := strings.Join(names[:min(len(names), most)], ", ")
	if len(names) > most {
		text += fmt.Sprintf(" and %d more", len(names)-most)
	}
	return text
}

// Render returns a plain table, or nothing if there are no rows.
func Render(header []string, rows [][]string) string {
	var out strings.Builder
	_ = Style{}.Write(&out, header, func(yield func([]Cell) bool) { // a Builder cannot fail
		for _, row := range rows {
			if !yield(Cells(row...)) {
				return
			}
		}
	})
	return out.String()
}

// Join puts an empty line between two tables, unless one is empty.
func Join(first, second string) string {
	if first == "" || second == "" {
		return first + second
	}
	return first + "\n" + second
}
