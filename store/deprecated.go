package store

import (
	"context"
	"iter"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/store"
)

// Ending says who releases a reservation, and why.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type Ending = store.Ending

// Observed is a reservation that our plugin did not make.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type Observed = store.Observed

// StickyAddress is an address that a pod of one name has or last had.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type StickyAddress = store.StickyAddress

// Job is slow work that one process does at a time.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type Job = store.Job

// The jobs.
//
// Deprecated: They are details of this module's commands.
const (
	Reclaiming      = store.Reclaiming
	Collecting      = store.Collecting
	TearingDown     = store.TearingDown
	Restoring   Job = "restoring"
)

// Counters returns the network's totals.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) Counters() map[eventlog.Counter]uint64 { return s.inner().Counters() }

// LogRefusal counts and logs an ADD that was refused.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) LogRefusal(owner Owner, pod Pod, cause eventlog.Counter) {
	s.inner().LogRefusal(owner, pod, cause)
}

// History yields the log in chunks of whole lines.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) History() iter.Seq[[]byte] { return s.inner().History() }

// ReleasedWithin reports whether addr was lately released from id.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) ReleasedWithin(period time.Duration, addr netip.Addr, id ContainerID) bool {
	return s.inner().ReleasedWithin(period, addr, id)
}

// LogObserved logs how present differs from the last collector's list.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) LogObserved(ctx context.Context, present []Observed) {
	s.inner().LogObserved(ctx, present)
}

// CheckSideState fails if this process may not read the side state.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) CheckSideState() error { return s.inner().CheckSideState() }

// StickyAddresses reads them without the lock.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) StickyAddresses() []StickyAddress { return s.inner().StickyAddresses() }

// Settings returns what [Tx.SaveSettings] last stored, or nil.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) Settings() []byte { return s.inner().Settings() }

// Exclusively runs work once no other process is doing job.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) Exclusively(ctx context.Context, job Job, timeout time.Duration, work func() error) error {
	return s.inner().Exclusively(ctx, job, timeout, work)
}

// NoteStart records the start of a run of job that has now ended.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) NoteStart(job Job, started Instant) { s.inner().NoteStart(job, started) }

// StartedAfter reports whether the last finished run of job began after uptime.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (s *Store) StartedAfter(job Job, uptime time.Duration) bool {
	return s.inner().StartedAfter(job, uptime)
}

// Log adds an event to the history.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) Log(e eventlog.Event) { tx.inner().Log(e) }

// Adopt writes a record for a file that has none.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) Adopt(r Reservation, netns NetNS, pod Pod) bool { return tx.inner().Adopt(r, netns, pod) }

// CountLostDEL counts an attachment that outlived its sandbox.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) CountLostDEL(by eventlog.Actor) { tx.inner().CountLostDEL(by) }

// CountAtMost bounds the number of reservations of addr's family.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) CountAtMost(addr netip.Addr) int { return tx.inner().CountAtMost(addr) }

// StickyAddresses reads them under the lock.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) StickyAddresses() []StickyAddress { return tx.inner().StickyAddresses() }

// TakenThrough returns an address up to which all from addr on are taken, or the zero Addr.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) TakenThrough(addr netip.Addr) (netip.Addr, error) { return tx.inner().TakenThrough(addr) }

// Len counts the stamps that have not expired.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (c *Cooling) Len() int { return c.inner().Len() }

// Through returns an address up to which all from addr on are cooling, or the zero Addr.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (c *Cooling) Through(addr netip.Addr) netip.Addr { return c.inner().Through(addr) }

// LastHeldUnderName returns the cooling addresses whose last owner had pod's name.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (c *Cooling) LastHeldUnderName(pod Pod) []netip.Addr { return c.inner().LastHeldUnderName(pod) }

// RestoreAs is [Tx.Restore] with what the history should say.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) RestoreAs(by eventlog.Actor, addr netip.Addr, owner Owner, pod Pod) error {
	return tx.inner().Restore(by, addr, owner, pod)
}

// ReleaseAs is [Tx.Release] with what the history should say.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) ReleaseAs(end Ending, r Reservation) (bool, error) { return tx.inner().Release(end, r) }

// HasRecord reports whether owner has a record.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (tx *Tx) HasRecord(owner Owner) bool { return tx.inner().RecordOf(owner) != nil }
