package kernel

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// askingTime is how long a question that fails is asked again.
const askingTime = time.Second

// askAgain repeats a question while it fails, and returns its last error.
func askAgain(ctx context.Context, ask func() error) error {
	deadline := time.Now().Add(askingTime)
	err := ask()
	for _, pause := range [...]time.Duration{time.Millisecond, 10 * time.Millisecond, 50 * time.Millisecond} {
		if err == nil || isLasting(err) || ctx.Err() != nil || time.Now().After(deadline) {
			break
		}
		time.Sleep(pause)
		err = ask()
	}
	return err
}

// isLasting reports whether this kernel, or this process's rights, do not allow the question.
// Asking again would then only delay every pod.
func isLasting(err error) bool {
	causes := []error{
		fs.ErrPermission, errors.ErrUnsupported, unix.ENOPROTOOPT, unix.EAFNOSUPPORT, unix.EPROTONOSUPPORT,
	}
	return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}
