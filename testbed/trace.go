package testbed

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Step is a system call that a traced process is about to make on a file.
type Step struct {
	// N counts the steps from 0.
	N          int
	Call, Path string
	// Flags are those of an openat.
	Flags int
	// PID is the calling thread's.
	PID int
}

func (s Step) String() string { return fmt.Sprintf("step %d, %s %s", s.N, s.Call, s.Path) }

// Fault is what happens at a step. The zero value lets it run.
type Fault struct {
	// Errno fails the call without running it.
	Errno unix.Errno
	// Crash kills the process before the call.
	Crash bool
	// Hang leaves the call waiting until the process ends.
	Hang bool
	// Garble, if set, changes the bytes that a read of netlink or /proc returns.
	Garble func([]byte) []byte
}

// tracedCalls are system calls by their numbers. Each takes a descriptor first, and some of them then a path.
type tracedCalls map[int32]struct {
	name    string
	hasPath bool
}

// lookCalls are those with which a program asks netlink or reads /proc.
var lookCalls = tracedCalls{
	unix.SYS_SOCKET: {"socket", false}, unix.SYS_WRITE: {"write", false}, unix.SYS_RECVMMSG: {"recvmmsg", false},
	unix.SYS_SETSOCKOPT: {"setsockopt", false}, unix.SYS_GETSOCKOPT: {"getsockopt", false},
	unix.SYS_OPENAT: {"openat", true}, unix.SYS_READLINKAT: {"readlinkat", true}, unix.SYS_STATX: {"statx", true},
	unix.SYS_NEWFSTATAT: {"fstatat", true}, unix.SYS_READ: {"read", false}, unix.SYS_GETDENTS64: {"getdents", false},
}

var fileCalls = tracedCalls{
	unix.SYS_OPENAT: {"openat", true}, unix.SYS_MKDIRAT: {"mkdirat", true}, unix.SYS_UNLINKAT: {"unlinkat", true},
	unix.SYS_LINKAT: {"linkat", true}, unix.SYS_RENAMEAT: {"renameat", true}, unix.SYS_RENAMEAT2: {"renameat", true},
	unix.SYS_UTIMENSAT:  {"utimensat", true},
	unix.SYS_NEWFSTATAT: {"fstatat", true}, unix.SYS_FSTAT: {"fstat", false}, unix.SYS_FLOCK: {"flock", false},
	unix.SYS_PREAD64: {"pread", false}, unix.SYS_PWRITE64: {"pwrite", false}, unix.SYS_LSEEK: {"lseek", false},
	unix.SYS_GETDENTS64: {"getdents", false}, unix.SYS_FTRUNCATE: {"ftruncate", false},
}

// The kernel's struct seccomp_notif and struct seccomp_notif_resp.
type (
	notice struct {
		id         uint64
		pid, flags uint32
		call       int32
		_          uint32
		_          uint64
		args       [6]uint64
	}
	answer struct {
		id    uint64
		value int64
		errno int32
		flags uint32
	}
)

// Trace runs a real binary and stops it before each system call on a file under
// dir, until decide returns. So faults need no switch in the product, and a new
// step is covered as soon as it is written. It takes Linux 5.5.
func Trace(t T, cmd *exec.Cmd, dir string, decide func(Step) Fault) Outcome {
	t.Helper()
	return trace(t, cmd, fileCalls, decide, func(_, path string) (string, bool) {
		return strings.TrimPrefix(path, dir), path == dir || strings.HasPrefix(path, dir+"/")
	})
}

// NetlinkPath is the Path of a step on a netlink socket.
const NetlinkPath = "netlink"

// TraceLooks is Trace for each netlink call, and each call on a file in /proc.
func TraceLooks(t T, cmd *exec.Cmd, decide func(Step) Fault) Outcome {
	t.Helper()
	return trace(t, cmd, lookCalls, decide, func(call, path string) (string, bool) {
		if call == "socket" || strings.HasPrefix(path, "socket:") {
			return NetlinkPath, true
		}
		return path, strings.HasPrefix(path, "/proc")
	})
}

// trace stops at the calls that choose wants, and gives decide the path that choose returns.
func trace(
	t T, cmd *exec.Cmd, calls tracedCalls, decide func(Step) Fault, choose func(call, path string) (string, bool),
) Outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	listeners, ended := make(chan int, 1), make(chan error, 1)
	go func() {
		// The child inherits this thread's filter. The thread is never
		// unlocked, so it ends with the goroutine.
		runtime.LockOSThread()
		listener, err := filterThread(calls)
		listeners <- listener
		if err == nil {
			err = cmd.Run()
		}
		ended <- err
	}()
	listener := <-listeners
	defer unix.Close(listener)

	for steps := 0; ; {
		select {
		case err := <-ended:
			if !errors.As(err, new(*exec.ExitError)) {
				Must(t, err)
			}
			return Outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
		default:
		}
		var n notice
		ready := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		if _, _ = unix.Poll(ready, 1); ready[0].Revents&unix.POLLIN == 0 ||
			ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&n)) != 0 {
			continue
		}
		reply := answer{id: n.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		call := calls[n.call]
		if path, wanted := choose(call.name, n.path(call.hasPath)); wanted {
			fault := decide(Step{N: steps, Call: call.name, Path: path, Flags: int(n.args[2]), PID: int(n.pid)})
			steps++
			if fault.Crash {
				Must(t, unix.Kill(int(n.pid), unix.SIGKILL))
				continue
			}
			if fault.Hang {
				continue
			}
			if fault.Errno != 0 {
				reply = answer{id: n.id, errno: -int32(fault.Errno)}
			}
			if fault.Garble != nil {
				if result, done := n.garble(fault.Garble); done {
					reply = answer{id: n.id, value: result}
				}
			}
		}
		ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&reply)) // fails if a signal came first
	}
}

func ioctl(fd int, request uintptr, arg unsafe.Pointer) unix.Errno {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(arg))
	return errno
}

func filterThread(calls tracedCalls) (listener int, err error) {
	program := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}}
	for call := range calls {
		program = append(program,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(call), Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_USER_NOTIF})
	}
	program = append(program, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	// Where the kernel has the second flag, a signal cannot make a step show twice.
	var errno unix.Errno
	for _, flags := range []uintptr{unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, 0} {
		var fd uintptr
		fd, _, errno = unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
			flags|unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&filter)))
		if errno == 0 {
			return int(fd), nil
		}
	}
	return -1, fmt.Errorf("install a seccomp filter: %w", errno)
}

// path returns the file that the call is about.
func (n *notice) path(hasPath bool) string {
	base, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", n.pid, int32(n.args[0])))
	if !hasPath {
		return base
	}
	buf := make([]byte, unix.PathMax)
	if memory, err := unix.Open(fmt.Sprintf("/proc/%d/mem", n.pid), unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = unix.Pread(memory, buf, int64(n.args[1])) // the buffer stays empty if the process has gone
		unix.Close(memory)
	}
	name := unix.ByteSliceToString(buf)
	if strings.HasPrefix(name, "/proc/self/fd/") {
		name, _ = os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", n.pid, strings.TrimPrefix(name, "/proc/self/fd/")))
	}
	if strings.HasPrefix(name, "/") {
		return name
	}
	return strings.TrimSuffix(base+"/"+name, "/")
}
