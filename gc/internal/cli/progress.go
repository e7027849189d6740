package cli

import (
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/store"
)

const (
	// progressDelay keeps a usual run from flickering.
	progressDelay    = 500 * time.Millisecond
	progressInterval = 100 * time.Millisecond
	eraseLine        = "\r\x1b[K"
)

// progress keeps one line of a terminal up to date during a long run.
type progress struct {
	text       atomic.Pointer[string]
	quit, done chan struct{}
}

func showProgress(w io.Writer, enabled bool) *progress {
	p := &progress{quit: make(chan struct{}), done: make(chan struct{})}
	p.set("reading reservations and asking what is alive")
	go func() {
		defer close(p.done)
		start := time.Now()
		for wait := progressDelay; enabled; wait = progressInterval {
			select {
			case <-time.After(wait):
				fmt.Fprintf(w, "%s%s (%.0fs)", eraseLine, *p.text.Load(), time.Since(start).Seconds())
			case <-p.quit:
				if wait != progressDelay {
					fmt.Fprint(w, eraseLine)
				}
				return
			}
		}
	}()
	return p
}

func (p *progress) set(text string) { p.text.Store(&text) }

func (p *progress) changed(network store.Network, done, total int) {
	p.set(fmt.Sprintf("%s: %d of %d done", table.Escape(string(network)), done, total))
}

func (p *progress) stop() {
	close(p.quit)
	<-p.done
}
