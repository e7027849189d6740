package kernel

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// linkedInode reads the number in a link such as net:[4026531840], or returns 0.
func linkedInode(path string) uint64 {
	inode, _ := readNamespaceLink(path)
	return inode
}

func readNamespaceLink(path string) (uint64, error) {
	target, err := os.Readlink(path)
	return bracketed(target), err
}

func bracketed(text string) uint64 {
	_, number, _ := strings.Cut(strings.TrimSuffix(text, "]"), "[")
	inode, _ := strconv.ParseUint(number, 10, 64)
	return inode
}

// processOf returns the PID in /proc/PID/ns/net or /proc/PID/task/TID/ns/net.
func processOf(path string) (int, bool) {
	parts := strings.Split(path, "/")
	hasShape := len(parts) == 5 || (len(parts) > 5 && parts[3] == "task")
	if !hasShape || parts[1] != "proc" || !strings.HasSuffix(path, "/ns/net") {
		return 0, false
	}
	pid, err := strconv.Atoi(parts[2])
	return pid, err == nil
}

func startTime(pid int) (uint64, error) {
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	if err != nil {
		return 0, err
	}
	return parseStartTime(stat)
}

// parseStartTime reads field 22. Field 2, the command, may hold any byte.
func parseStartTime(stat []byte) (uint64, error) {
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) < 20 {
		return 0, errors.New("short /proc/PID/stat")
	}
	return strconv.ParseUint(string(fields[19]), 10, 64)
}

// vanished reports whether err says that a path or a process is no more.
func vanished(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.ENOTDIR)
}

// listNumbers returns the PIDs, thread IDs or descriptors in a /proc directory.
func listNumbers(path string) ([]string, error) {
	d, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer d.Close()
	names, err := d.Readdirnames(-1)
	return slices.DeleteFunc(names, func(name string) bool { return name[0] < '0' || name[0] > '9' }), err
}

func sameFile(a, b string) bool {
	devA, inodeA, errA := identify(unix.AT_FDCWD, a)
	devB, inodeB, errB := identify(unix.AT_FDCWD, b)
	return errA == nil && errB == nil && devA == devB && inodeA == inodeB
}

// inOurNetNS reports whether a task shares our netns. Anyone may look at its files
// under net/, which are the netns's own, while ns/net takes the right to trace it.
func inOurNetNS(task string) bool { return sameFile(task+"/net/dev", self+"/net/dev") }

func capable(capability uint) bool {
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&(1<<capability) != 0
}
