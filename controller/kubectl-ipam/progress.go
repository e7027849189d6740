package main

import (
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

// progress says how many nodes are done, once a command has taken long enough to wonder.
// On a terminal it keeps one line up to date, and in a log it writes a line now and then.
type progress struct {
	done, total atomic.Int64
	quit        chan struct{}
	stopped     sync.WaitGroup
}

func newProgress(w io.Writer, doing string) *progress {
	p := &progress{quit: make(chan struct{})}
	interval, erase, end := 5*time.Second, "", "\n"
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" {
		interval, erase, end = 500*time.Millisecond, "\r\x1b[K", ""
	}
	p.stopped.Go(func() {
		for {
			select {
			case <-time.After(interval):
				fmt.Fprintf(w, "%s%s: %d of %d done%s", erase, doing, p.done.Load(), p.total.Load(), end)
			case <-p.quit:
				fmt.Fprint(w, erase)
				return
			}
		}
	})
	return p
}

func (p *progress) set(done, total int) {
	p.done.Store(int64(done))
	p.total.Store(int64(total))
}

func (p *progress) stop() {
	close(p.quit)
	p.stopped.Wait()
}
