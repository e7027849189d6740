// Package eventlog is the format of a network's history: one line of text for
// each event. The store appends the lines, and ipam-gc reads them.
package eventlog

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Heading is the first line of every file of the log.
const Heading = "ipam-local history 1"

// DefaultSize holds over 50,000 events, and MinSize a few hundred.
const (
	DefaultSize = 16 << 20
	MinSize     = 64 << 10
)

// Kind is what happened.
type Kind string

// The kinds of event.
const (
	Granted  Kind = "grant"
	Released Kind = "release"
	Restored Kind = "restore"
	TornDown Kind = "teardown"
	Refused  Kind = "refusal"
	// PortsRemoved is for a dead sandbox whose file had gone, so that no release tells of its host ports.
	PortsRemoved Kind = "ports-removed"
)

// Actor is who did it.
type Actor string

// The actors.
const (
	ByAdd       Actor = "add"
	ByDel       Actor = "del"
	ByReclaim   Actor = "reclaim"
	ByGCVerb    Actor = "gc-verb"
	ByCollector Actor = "collector"
	ByAdmin     Actor = "admin"
	// Observed is a change that host-local or an admin made, and that the
	// collector noticed at the event's time.
	Observed Actor = "observed"
)

// Event is one line.
type Event struct {
	// Wall is what the clock said. Boot and Uptime let a reader correct it
	// after the clock has been stepped.
	Wall   time.Time
	Boot   string
	Uptime time.Duration

	Kind  Kind
	By    Actor
	Addr  netip.Addr // unset in a refusal
	Owner ident.Owner
	Pod   ident.Pod // without its UID
	// Held is how long the owner had had the address by then. With it, the line
	// that ends a holding tells all of it, even once its grant has left the log.
	Held time.Duration
	Why  string
}

const (
	fieldCount = 12
	// bootLength is enough of a random boot ID to tell one boot from another.
	bootLength = 8
	// maxText holds any Kubernetes namespace and pod name.
	maxText = 320
)

// ShortBoot returns the part of a boot ID that a line has.
func ShortBoot(boot string) string { return boot[:min(len(boot), bootLength)] }

// Clip returns the part of an ID, a name or a reason that a line has.
func Clip(text string) string { return text[:min(len(text), maxText)] }

// Append adds e's line to b. The newline comes first, so a line that a crash cut
// short does not run into the next one.
//
// The fields have tabs between them: the time in milliseconds, the start of the boot ID, the uptime, the kind, the actor,
// the address, the ID, the interface, the pod, how long it was held, the reason, and a checksum. Text is quoted as in Go.
func (e Event) Append(b []byte) []byte {
	b = append(b, '\n')
	start := len(b)
	number := func(n int64) { b = append(strconv.AppendInt(b, n, 10), '\t') }
	text := func(s string) { b = append(strconv.AppendQuote(b, Clip(s)), '\t') }
	number(e.Wall.UnixMilli())
	text(ShortBoot(e.Boot))
	number(e.Uptime.Milliseconds())
	b = append(b, string(e.Kind)+"\t"+string(e.By)+"\t"...)
	b = append(e.Addr.AppendTo(b), '\t')
	text(string(e.Owner.ID))
	text(string(e.Owner.IfName))
	text(ident.FullName(e.Pod))
	number(e.Held.Milliseconds())
	text(e.Why)
	return strconv.AppendUint(b, checksum(b[start:]), 16)
}

// checksum takes eight bytes at a time, since a query may check the whole log.
func checksum(data []byte) uint64 {
	const multiplier = 0x9e3779b97f4a7c15
	sum := uint64(len(data))
	for ; len(data) >= 8; data = data[8:] {
		sum = bits.RotateLeft64((sum^binary.LittleEndian.Uint64(data))*multiplier, 31)
	}
	for _, c := range data {
		sum = bits.RotateLeft64((sum^uint64(c))*multiplier, 31)
	}
	return sum * multiplier >> 32
}

// Parse reads one line, without its newline. It reports false for a damaged one.
func Parse(line []byte) (e Event, whole bool) {
	end := bytes.LastIndexByte(line, '\t') + 1
	if sum, err := strconv.ParseUint(string(line[end:]), 16, 64); err != nil || sum != checksum(line[:end]) {
		return e, false
	}
	f := strings.Split(string(line), "\t")
	if len(f) != fieldCount {
		return e, false
	}
	whole = true
	number := func(s string) int64 {
		n, err := strconv.ParseInt(s, 10, 64)
		whole = whole && err == nil
		return n
	}
	text := func(s string) string {
		unquoted, err := strconv.Unquote(s)
		whole = whole && err == nil
		return unquoted
	}
	e = Event{
		Wall: time.UnixMilli(number(f[0])), Boot: text(f[1]), Uptime: time.Duration(number(f[2])) * time.Millisecond,
		Kind: Kind(f[3]), By: Actor(f[4]),
		Owner: ident.Owner{ID: ident.ContainerID(text(f[6])), IfName: ident.IfName(text(f[7]))},
		Pod:   ident.ParsePod(text(f[8])), Held: time.Duration(number(f[9])) * time.Millisecond, Why: text(f[10]),
	}
	e.Addr, _ = netip.ParseAddr(f[5]) // a refusal has none
	return e, whole
}

// Counter names a total that a network keeps, whether or not its history is on.
type Counter string

// The counters. The first two count attachments, and the others ADDs.
const (
	// Reclaims counts the LostDELs that the plugin itself freed, in an ADD.
	Reclaims Counter = "reclaims"
	// LostDELs counts the attachments that outlived their sandbox, and were then freed.
	LostDELs Counter = "lost-dels"

	// FailedLooks counts the ADDs that went on without a whole answer from the kernel.
	FailedLooks Counter = "failed-looks"

	RefusedFull        Counter = "full"
	RefusedCooling     Counter = "cooling"
	RefusedRepeated    Counter = "repeated"
	RefusedUnavailable Counter = "unavailable"
	RefusedBadRequest  Counter = "bad-request"
	RefusedLockTimeout Counter = "lock-timeout"
	// RefusedNoLease is an ADD on a shared range that got no lease in time.
	RefusedNoLease Counter = "no-lease"
	// RefusedNoAnswer is only in the totals that store format 3 kept.
	RefusedNoAnswer Counter = "no-answer"
)

// Refusals lists the causes for which an ADD can be refused.
func Refusals() []Counter {
	return []Counter{
		RefusedFull, RefusedCooling, RefusedRepeated, RefusedUnavailable, RefusedBadRequest,
		RefusedLockTimeout, RefusedNoLease, RefusedNoAnswer,
	}
}
