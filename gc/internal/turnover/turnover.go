// Package turnover counts how fast pods come and go under stock host-local, which keeps no
// history. That tells, before ipam-local is swapped in, whether its cooldown would refuse any.
package turnover

import (
	"net/netip"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// period is how long an end is remembered, and mostEnds how many are for each network.
	period, mostEnds = 24 * time.Hour, 4096
)

// Seen has, for each network's directory, the times at which reservations were removed, in milliseconds since 1970.
type Seen map[string][]int64

// Peak is the most that were removed from a directory within one cooldown.
func (s Seen) Peak(dir string, cooldown time.Duration) (peak int) {
	ends, first := s[dir], 0
	for last, at := range ends {
		for first <= last && at-ends[first] >= cooldown.Milliseconds() {
			first++
		}
		peak = max(peak, last-first+1)
	}
	return peak
}

// Watcher notes each removal. The zero value is ready, and watches nothing.
type Watcher struct {
	// Paused is set while our own collector may be removing leaks, which are no turnover.
	Paused atomic.Bool

	mu     sync.Mutex
	notify *fsnotify.Watcher
	// names has each directory by the path that is watched. ends has the times for each family, since a pod has
	// one of each.
	names map[string]string
	ends  map[family][]int64
}

type family struct {
	dir string
	is4 bool
}

// Watch adds a network's directory, which this process reaches by path. One that cannot be watched is not counted.
func (w *Watcher) Watch(dir, path string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.notify == nil {
		notify, err := fsnotify.NewWatcher()
		if err != nil {
			return
		}
		w.notify, w.names, w.ends = notify, map[string]string{}, map[family][]int64{}
		go w.count()
	}
	w.names[path], _ = dir, w.notify.Add(path)
}

func (w *Watcher) count() {
	for {
		select {
		case <-w.notify.Errors: //nolint:errcheck // events were lost, so the count is low
		case e := <-w.notify.Events:
			addr, err := netip.ParseAddr(filepath.Base(e.Name))
			if err != nil || !e.Has(fsnotify.Remove) || w.Paused.Load() {
				continue
			}
			w.mu.Lock()
			key := family{w.names[filepath.Dir(e.Name)], addr.Is4()}
			ends := append(w.ends[key], time.Now().UnixMilli())
			w.ends[key] = ends[max(len(ends)-mostEnds, 0):]
			w.mu.Unlock()
		}
	}
}

// Seen returns the removals of the last day.
func (w *Watcher) Seen() Seen {
	w.mu.Lock()
	defer w.mu.Unlock()
	seen := Seen{}
	for key, ends := range w.ends {
		recent, _ := slices.BinarySearch(ends, time.Now().Add(-period).UnixMilli())
		if len(ends[recent:]) > len(seen[key.dir]) {
			seen[key.dir] = slices.Clone(ends[recent:])
		}
	}
	return seen
}
