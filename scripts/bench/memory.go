package main

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/testbed"
)

// peakMiB runs cmd and reads its peak resident size as it exits. The figure in
// rusage will not do: it starts from that of the parent.
func (b *bench) peakMiB(cmd *exec.Cmd, wantStatus int) float64 {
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
			peak := b.statusMiB(pid, "VmHWM:")
			testbed.Must(b, unix.PtraceDetach(pid))
			_ = cmd.Wait() // the status tells
			testbed.Equal(b, "exit status", cmd.ProcessState.ExitCode(), wantStatus)
			return peak
		}
		_ = unix.PtraceCont(pid, int(signal)) // fails if it is already on its way out
	}
}

// statusMiB reads one size from /proc/PID/status.
func (b *bench) statusMiB(pid int, key string) (kib float64) {
	text, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/status"))
	testbed.Must(b, err)
	_, value, _ := strings.Cut(string(text), key)
	_, err = fmt.Sscan(value, &kib)
	testbed.Must(b, err)
	return kib / 1024
}
