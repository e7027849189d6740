package main

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/testbed"
)

// peakMiB runs cmd and reads its peak resident size as it exits. The figure in
// rusage will not do: it starts from that of the parent.
func (b *bench) peakMiB(cmd *exec.Cmd) (mib float64) {
	runtime.LockOSThread() // ptrace is per thread
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
	testbed.Must(b, cmd.Start())
	pid := cmd.Process.Pid
	for first := true; ; first = false {
		var status unix.WaitStatus
		_, err := unix.Wait4(pid, &status, 0, nil)
		testbed.Must(b, err)
		signal := status.StopSignal()
		switch {
		case first:
			testbed.Must(b, unix.PtraceSetOptions(pid, unix.PTRACE_O_TRACEEXIT))
			signal = 0
		case !status.Stopped() || status.TrapCause() == unix.PTRACE_EVENT_EXIT:
			text, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/status"))
			testbed.Must(b, err)
			_, peak, _ := strings.Cut(string(text), "VmHWM:")
			_, err = fmt.Sscan(peak, &mib)
			testbed.Must(b, err)
			testbed.Must(b, unix.PtraceDetach(pid))
			testbed.Must(b, cmd.Wait())
			return mib / 1024
		}
		_ = unix.PtraceCont(pid, int(signal)) // fails if it is already on its way out
	}
}
