package testbed

import (
	"encoding/binary"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// garble makes a stopped process's read for it, and hands it the changed bytes. It returns the
// call's result, or false for a call that reads nothing.
func (n *notice) garble(change func([]byte) []byte) (result int64, done bool) {
	if n.call != unix.SYS_READ && n.call != unix.SYS_RECVMMSG {
		return 0, false
	}
	memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", n.pid), os.O_RDWR, 0)
	if err != nil {
		return 0, false
	}
	defer memory.Close()
	word := func(at uint64) uint64 {
		var b [8]byte
		_, _ = memory.ReadAt(b[:], int64(at)) // it is 0 if the process has gone
		return binary.NativeEndian.Uint64(b[:])
	}
	buffer, size := n.args[1], n.args[2]
	if n.call == unix.SYS_RECVMMSG {
		vector := word(n.args[1] + uint64(unsafe.Offsetof(unix.Msghdr{}.Iov)))
		buffer, size = word(vector), word(vector+8)
	}
	data := n.readForIt(int(size))
	if len(data) == 0 {
		return 0, false
	}
	data = change(data)
	_, _ = memory.WriteAt(data, int64(buffer))
	if n.call == unix.SYS_READ {
		return int64(len(data)), true
	}
	_, _ = memory.WriteAt(binary.NativeEndian.AppendUint32(nil, uint32(len(data))), int64(n.args[1]+unix.SizeofMsghdr))
	return 1, true
}

var threadGroup = regexp.MustCompile(`Tgid:\s+(\d+)`)

// readForIt reads from the descriptor that the call names.
func (n *notice) readForIt(size int) []byte {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", n.pid))
	match := threadGroup.FindSubmatch(status)
	if match == nil {
		return nil
	}
	pid, _ := strconv.Atoi(string(match[1]))
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, int(n.args[0]), 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	data := make([]byte, size)
	if n.call == unix.SYS_RECVMMSG {
		size, _, _ = unix.Recvfrom(fd, data, unix.MSG_DONTWAIT)
	} else {
		size, _ = unix.Read(fd, data)
	}
	return data[:max(size, 0)]
}
