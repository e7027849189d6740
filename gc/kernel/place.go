package kernel

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// These are the inodes that Linux gives the machine's own namespaces.
const (
	InitialPIDNamespace  = 0xEFFFFFFC
	initialUserNamespace = 0xEFFFFFFD
)

// CheckPlace says why this process would not see the sandboxes of the runtimes
// that have these process IDs. With none, it checks what it can about the host.
func (h *Host) CheckPlace(runtimePIDs []int) error {
	for _, pid := range runtimePIDs {
		process := "/proc/" + strconv.Itoa(pid)
		// A process that we may not trace shows no PID namespace. We do see it, and so its pods.
		if theirs := linkedInode(process + "/ns/pid"); pid == 0 || (theirs != 0 && theirs != h.vantage().PID) {
			return errors.New("this process is not in the runtime's PID namespace")
		}
		if !mostlyInOurNetNS(process) {
			return fmt.Errorf("this process is not in the network namespace of the runtime, process %d", pid)
		}
	}
	if len(runtimePIDs) > 0 {
		return nil
	}
	// Only the machine's own netns has this setting.
	_, notInitialNetNS := os.Stat("/proc/sys/net/core/netdev_max_backlog")
	switch {
	case os.Getpid() == 1, notInitialNetNS == nil && h.vantage().PID != InitialPIDNamespace:
		return errors.New("this process is in a container's PID namespace")
	case !InNetNSOfInit():
		return errors.New("this process is not in the network namespace of process 1")
	}
	return nil
}

// InNetNSOfInit reports whether this process is in the netns of process 1. On Talos that
// is the machine's netns, though process 1 is not the machine's first.
func InNetNSOfInit() bool { return mostlyInOurNetNS("/proc/1") }

// mostlyInOurNetNS asks every thread, because a runtime moves single threads, even its
// first, into its sandboxes.
func mostlyInOurNetNS(process string) bool {
	threads, _ := listNumbers(process + "/task")
	balance := 0
	for _, tid := range threads {
		if task := process + "/task/" + tid; inOurNetNS(task) {
			balance++
		} else if _, err := os.Stat(task); err == nil {
			balance--
		}
	}
	return balance > 0
}

// initStarted returns the uptime at which process 1 started, or 0.
func initStarted() time.Duration {
	const tick = 10 * time.Millisecond // /proc counts in these on every architecture
	ticks, _ := startTime(1)
	return time.Duration(ticks) * tick
}

// bootStamp returns the earliest of some timestamps that were made as the machine
// booted, by the clock as it then stood. A later step of the clock does not move them.
func bootStamp() (earliest time.Time) {
	note := func(t unix.StatxTimestamp) {
		if at := time.Unix(t.Sec, int64(t.Nsec)); earliest.IsZero() || at.Before(earliest) {
			earliest = at
		}
	}
	// A service or a pod has a /proc of its own, which was mounted later.
	for _, root := range []string{"", "/proc/1/root"} {
		var (
			st unix.Statx_t
			fs unix.Statfs_t
		)
		if unix.Statx(unix.AT_FDCWD, root+"/proc", 0, unix.STATX_CTIME, &st) == nil &&
			unix.Statfs(root+"/proc", &fs) == nil && fs.Type == unix.PROC_SUPER_MAGIC {
			note(st.Ctime)
		}
		if unix.Statx(unix.AT_FDCWD, root+"/run", 0, unix.STATX_BTIME, &st) == nil && st.Mask&unix.STATX_BTIME != 0 &&
			unix.Statfs(root+"/run", &fs) == nil && fs.Type == unix.TMPFS_MAGIC {
			note(st.Btime)
		}
	}
	return earliest
}
