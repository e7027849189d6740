package store

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// BootID names one boot of the machine. It is empty if it could not be read.
type BootID string

// Instant is a moment on both clocks. Ages and cooldowns use Uptime, which
// nobody can step; Wall only dates files.
type Instant struct {
	Boot   BootID
	Uptime time.Duration
	Wall   time.Time
}

// Clock tells the time.
type Clock func() Instant

// SystemClock returns the machine's clock.
func SystemClock() Clock {
	boot := sync.OnceValue(func() BootID { return BootID(readID("/proc/sys/kernel/random/boot_id")) })
	return func() Instant {
		var up unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) // fails only for a clock that Linux lacks
		return Instant{Boot: boot(), Uptime: time.Duration(up.Nano()), Wall: time.Now()}
	}
}
