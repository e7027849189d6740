package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

func (n Network) lockPath() string { return filepath.Join(n.Dir(), "lock") }

// HoldLock takes the network's lock as host-local does, and returns its release.
func (n Network) HoldLock(t T) (release func()) {
	t.Helper()
	Must(t, os.MkdirAll(n.Dir(), 0o755))
	f, err := os.OpenFile(n.lockPath(), os.O_CREATE|os.O_RDONLY, 0o750)
	Must(t, err)
	Must(t, unix.Flock(int(f.Fd()), unix.LOCK_EX))
	release = func() { _ = f.Close() } // twice does no harm
	t.Cleanup(release)
	return release
}

// AwaitLockWaiter returns once the kernel shows a process that is blocked on the network's lock.
func (n Network) AwaitLockWaiter(t T) {
	t.Helper()
	var st unix.Stat_t
	Must(t, unix.Stat(n.lockPath(), &st))
	for start := time.Now(); time.Since(start) < 30*time.Second; time.Sleep(time.Millisecond) {
		locks, err := os.ReadFile("/proc/locks")
		Must(t, err)
		for line := range strings.Lines(string(locks)) {
			if strings.Contains(line, "->") && strings.Contains(line, fmt.Sprintf(":%d ", st.Ino)) {
				return
			}
		}
	}
	t.Fatal("nothing waits for ", n.lockPath())
}
