// Package progress says how far a command has come, once it has taken long enough to wonder.
package progress

import (
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ipamlocal/ipam-local/internal/table"
)

// Line is the one that is being shown. A nil Line shows nothing.
type Line struct {
	text    atomic.Pointer[string]
	quit    chan struct{}
	stopped sync.WaitGroup
}

// OnTerminal keeps one line up to date. It returns nil if w is no terminal that can do that.
func OnTerminal(w io.Writer, text string) *Line {
	if !table.StyleOf(w).Terminal || os.Getenv("TERM") == "dumb" {
		return nil
	}
	return show(w, text, 500*time.Millisecond, "\r\x1b[K", "")
}

// Anywhere is [OnTerminal], and in a log it writes a line now and then.
func Anywhere(w io.Writer, text string) *Line {
	if line := OnTerminal(w, text); line != nil {
		return line
	}
	return show(w, text, 5*time.Second, "", "\n")
}

func show(w io.Writer, text string, every time.Duration, erase, end string) *Line {
	l, start := &Line{quit: make(chan struct{})}, time.Now()
	l.Set(text)
	l.stopped.Go(func() {
		for toErase := ""; ; toErase = erase {
			select {
			case <-time.After(every):
				fmt.Fprintf(w, "%s%s (%.0fs)%s", erase, table.Escape(*l.text.Load()), time.Since(start).Seconds(), end)
			case <-l.quit:
				fmt.Fprint(w, toErase)
				return
			}
		}
	})
	return l
}

// Set may be called from any goroutine.
func (l *Line) Set(text string) {
	if l != nil {
		l.text.Store(&text)
	}
}

// Counting returns a function that shows how many of something are done.
func (l *Line) Counting(what string) func(done, total int) {
	return func(done, total int) { l.Set(fmt.Sprintf("%s: %d of %d done", what, done, total)) }
}

// Stop erases the line.
func (l *Line) Stop() {
	if l != nil {
		close(l.quit)
		l.stopped.Wait()
	}
}
