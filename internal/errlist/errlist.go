// Package errlist gathers the errors of work in which one failure stops nothing else.
package errlist

import (
	"errors"
	"fmt"
)

// most keeps a read-only disk from giving one line for each of its files.
const most = 20

// List keeps the first errors, and counts the rest. The zero value is empty.
type List struct {
	kept    []error
	dropped int
}

// Add ignores nil.
func (l *List) Add(err error) {
	switch {
	case err == nil:
	case len(l.kept) < most:
		l.kept = append(l.kept, err)
	default:
		l.dropped++
	}
}

// Err returns nil if nothing was added.
func (l *List) Err() error {
	if l.dropped > 0 {
		return errors.Join(errors.Join(l.kept...), fmt.Errorf("and %d more errors", l.dropped))
	}
	return errors.Join(l.kept...)
}
