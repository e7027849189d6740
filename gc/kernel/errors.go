package kernel

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"
)

// ErrCannotAsk marks an error that asking again will not mend: this kernel, or this
// process's rights, do not allow the question.
var ErrCannotAsk = errors.New("the kernel cannot be asked")

// mostErrors is enough to show the cause, which is nearly always one.
const mostErrors = 3

// errorList gathers the errors of one look, and keeps those that may pass apart from those that will not.
type errorList struct{ passing, lasting []error }

func (l *errorList) add(err error) {
	list := &l.passing
	if isLasting(err) {
		list = &l.lasting
	}
	if err != nil && len(*list) < mostErrors {
		*list = append(*list, err)
	}
}

// err is an [ErrCannotAsk] only if no error may pass.
func (l *errorList) err() error {
	if len(l.passing) > 0 {
		return errors.Join(l.passing...)
	}
	return classify(errors.Join(l.lasting...))
}

func isLasting(err error) bool {
	causes := []error{
		ErrCannotAsk, fs.ErrPermission, errors.ErrUnsupported,
		unix.ENOPROTOOPT, unix.EAFNOSUPPORT, unix.EPROTONOSUPPORT,
	}
	return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}

// classify adds [ErrCannotAsk] to an error that will not pass.
func classify(err error) error {
	if isLasting(err) && !errors.Is(err, ErrCannotAsk) {
		return fmt.Errorf("%w: %w", ErrCannotAsk, err)
	}
	return err
}
