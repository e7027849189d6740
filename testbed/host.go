package testbed

import (
	"errors"
	"net"
	"os/exec"
	"runtime"
	"slices"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// HostInterface gives the host an interface with addresses such as 10.0.0.1/24, until the test ends.
func HostInterface(t T, name string, cidrs ...string) netlink.Link {
	t.Helper()
	host, err := netlink.NewHandle(unix.NETLINK_ROUTE) // it stays in the netns of this thread
	Must(t, err)
	device := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: name, Flags: net.FlagUp, TxQLen: -1}}
	Must(t, host.LinkAdd(device))
	t.Cleanup(func() { _ = host.LinkDel(device); host.Close() }) // the test may have removed it
	for _, cidr := range cidrs {
		addr, err := netlink.ParseAddr(cidr)
		Must(t, errors.Join(err, host.AddrAdd(device, addr)))
	}
	return device
}

// RemoveBridgesAfter removes those that the test's main plugins make, with their addresses and routes.
func RemoveBridgesAfter(t T) {
	t.Helper()
	before, err := netlink.LinkList()
	Must(t, err)
	t.Cleanup(func() {
		after, _ := netlink.LinkList() // at worst some stay
		for _, l := range after {
			same := func(old netlink.Link) bool { return old.Attrs().Index == l.Attrs().Index }
			if l.Type() == "bridge" && !slices.ContainsFunc(before, same) {
				Must(t, netlink.LinkDel(l))
			}
		}
	})
}

// Denying returns the output of cmd under a seccomp filter that fails one system call.
func Denying(cmd *exec.Cmd, call uint32, errno unix.Errno) (stdout []byte, err error) {
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good: the child inherits this thread's filter
		filter := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
		_, _, failed := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0,
			uintptr(unsafe.Pointer(&filter)))
		if err = failed; failed == 0 {
			stdout, err = cmd.Output()
		}
	}()
	<-done
	return stdout, err
}
