package gc

import (
	"errors"
	"fmt"
)

// mostErrors keeps a read-only disk from giving one line for each of its files.
const mostErrors = 20

// errorList gathers errors so that one failure stops nothing else.
type errorList struct {
	kept    []error
	dropped int
}

func (l *errorList) add(err error) {
	switch {
	case err == nil:
	case len(l.kept) < mostErrors:
		l.kept = append(l.kept, err)
	default:
		l.dropped++
	}
}

func (l *errorList) err() error {
	if l.dropped > 0 {
		return errors.Join(errors.Join(l.kept...), fmt.Errorf("and %d more errors", l.dropped))
	}
	return errors.Join(l.kept...)
}
