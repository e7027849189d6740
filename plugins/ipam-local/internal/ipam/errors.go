package ipam

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// errPluginNotAvailable is the spec's code for a STATUS that fails.
const errPluginNotAvailable = 50

// CNIError gives err its CNI code. Where the spec has none that fits, such as
// for a full range, the code is host-local's: 999.
func CNIError(err error) error {
	if err == nil {
		return nil
	}
	return coded(err)
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }

func coded(err error) *types.Error {
	text := oneLine(err)
	if e, ok := errors.AsType[*types.Error](err); ok {
		return e
	}
	if e, ok := errors.AsType[*refusal](err); ok {
		return types.NewError(e.cause.code(), text, e.details)
	}
	if e, ok := errors.AsType[*netconf.Error](err); ok {
		return types.NewError(types.ErrInvalidNetworkConfig, e.Msg, e.Details)
	}
	if _, ok := errors.AsType[*netconf.ArgsError](err); ok {
		return types.NewError(types.ErrInvalidEnvironmentVariables, text, "see CNI_ARGS")
	}
	if e, ok := errors.AsType[*store.LockTimeoutError](err); ok {
		return types.NewError(types.ErrTryAgainLater, text,
			"lslocks shows which process holds "+e.Path+"; the wait is set by ipam.lockTimeout")
	}
	if _, ok := errors.AsType[*fs.PathError](err); ok {
		return types.NewError(types.ErrIOFailure, text,
			"check that the data directory's filesystem is writable and has free blocks and inodes")
	}
	return types.NewError(types.ErrInternal, text, "")
}

// retryable rewords a DEL error. containerd takes one that has either of these
// phrases for success, and would never try again.
func retryable(err error) error {
	e := coded(err)
	reword := strings.NewReplacer("no such file or directory", "ENOENT", "not found", "absent")
	return types.NewError(e.Code, reword.Replace(e.Msg), reword.Replace(e.Details))
}

// cause is why an ADD was refused.
type cause uint8

const (
	badRequest  cause = iota // nothing that the store holds could change the answer
	repeated                 // the attachment has an address already
	unavailable              // a requested address is taken
	full
	onlyCooling
	// The rest are of shared ranges.
	noLease
	badRange
)

func (c cause) code() uint {
	switch c {
	case onlyCooling, noLease:
		return types.ErrTryAgainLater
	case badRange:
		return types.ErrInvalidNetworkConfig
	default:
		return types.ErrInternal
	}
}

// refusal is an ADD that cannot be granted. Its message is host-local's.
type refusal struct {
	cause        cause
	msg, details string
	// wait is how soon a cooling address is free.
	wait time.Duration
	// earlierPicks are from the range sets before the one that is refused.
	earlierPicks []pick
}

func (r *refusal) Error() string { return r.msg }

// inSet names the range set, as host-local does.
func (r *refusal) inSet(i int) *refusal {
	r.msg = fmt.Sprintf("failed to allocate for range %d: %s", i, r.msg)
	return r
}

func noAddresses(set iprange.Set) string {
	return "no IP addresses available in range set: " + set.String()
}

// counterFor returns the counter of an ADD that failed with err, if it has one.
func counterFor(err error) (eventlog.Counter, bool) {
	if r, ok := errors.AsType[*refusal](err); ok {
		return [...]eventlog.Counter{
			badRequest: eventlog.RefusedBadRequest, repeated: eventlog.RefusedRepeated,
			unavailable: eventlog.RefusedUnavailable,
			full:        eventlog.RefusedFull, onlyCooling: eventlog.RefusedCooling,
			noLease: eventlog.RefusedNoLease, badRange: eventlog.RefusedBadRequest,
		}[r.cause], true
	}
	_, timedOut := errors.AsType[*store.LockTimeoutError](err)
	return eventlog.RefusedLockTimeout, timedOut
}

// whoHoldsThem names the command that explains a full range.
func whoHoldsThem(conf *netconf.Config) string {
	return "to see who holds them, run: " + command(conf, "status")
}

func command(conf *netconf.Config, words ...string) string {
	reader := advice.Reader{Flags: []string{"--network", string(conf.Network)}}
	if conf.DataDir != store.DefaultDataDir {
		reader.Flags = append(reader.Flags, "--data-dir", ident.ShellWord(conf.DataDir))
	}
	return reader.Command(words...)
}
