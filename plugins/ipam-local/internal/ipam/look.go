package ipam

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc/kernel"
)

// For the kernel's answer to go wrong, another sandbox must take an address and then lose its file
// and its record. So the answer stands only if the lock was had at once, and the asking did not stall.
const longestWait, longestAsking = 5 * time.Millisecond, 250 * time.Millisecond

// answer is who had the ranges' addresses between two uptimes.
type answer struct {
	holders     kernel.Holders
	from, until time.Duration
}

// look asks the kernel. Where the question can never be answered, ADD goes on as host-local would.
func (a *add) look(ctx context.Context) (answer, error) {
	from := a.Clock().Uptime
	holders, err := a.Kernel.Holders(ctx, kernel.Question{Ranges: a.conf.Sets, Sandbox: a.netns, Link: a.conf.Link})
	if a.conf.Unasked = ""; errors.Is(err, kernel.ErrCannotAsk) {
		a.conf.Unasked, _, _ = strings.Cut(err.Error(), "\n")
	}
	return answer{holders, from, a.Clock().Uptime}, mustRetry(err)
}

// giveIDs makes the sandboxes that host-local started visible to look, if the network has no state.
// When it fails, no state is written, so the next ADD tries again.
func (a *add) giveIDs(ctx context.Context) error {
	if a.saved != nil {
		return nil
	}
	return mustRetry(a.healer.GiveIDs(ctx))
}

// mustRetry returns the refusal for a question that failed this time, and otherwise nil.
func mustRetry(err error) error {
	if err == nil || errors.Is(err, kernel.ErrCannotAsk) {
		return nil
	}
	return &refusal{cause: noAnswer, msg: "could not ask the kernel which addresses are in use", details: oneLine(err)}
}

// confirm asks again if the answer grew old before the files were written, as in a wait for the
// lock. Asking before the lock instead could go on for ever, since others take the lock meanwhile.
func (a *add) confirm(ctx context.Context, before answer, chosen choice) error {
	if chosen.at-before.until <= longestWait && before.until-before.from <= longestAsking {
		return nil
	}
	now, err := a.look(ctx)
	for _, g := range chosen.grants {
		isNew := func(h kernel.Holder) bool { return !slices.Contains(before.holders[g.Addr], h) }
		if err == nil && slices.ContainsFunc(now.holders[g.Addr], isNew) {
			err = errOutdated
		}
	}
	if err == nil {
		return nil
	}
	if undoErr := a.undo(ctx, chosen, "it could not be shown to be free"); undoErr != nil {
		return undoErr
	}
	return err
}
