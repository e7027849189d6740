// Package kernel is the real [gc.Kernel]: it identifies, locates and scans the
// machine's network namespaces through /proc, nsfs and netlink.
package kernel

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/store"
)

// Host is the machine as this process sees it. It is not safe for concurrent use.
type Host struct {
	vantage func() store.Vantage
	// pinsIn holds the mount tables of other mount namespaces, once read. An old
	// table can only make a netns seem to be pinned still.
	pinsIn map[uint64]mountTable
}

// New returns the host's view. It makes no system call.
func New() *Host {
	return &Host{vantage: sync.OnceValue(func() store.Vantage {
		// Any thread of ours may be visiting another netns, the first included.
		return store.Vantage{
			Mount: linkedInode("/proc/thread-self/ns/mnt"),
			PID:   linkedInode("/proc/thread-self/ns/pid"),
			Net:   linkedInode("/proc/thread-self/ns/net"),
		}
	})}
}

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

var errNotNetNS = errors.New("not a network namespace")

// handle is an open netns.
type handle struct {
	fd    int
	inode uint64
}

func (h handle) close() { unix.Close(h.fd) }

// openNetNS never opens anything but a namespace: opening a device or a FIFO
// can block, or have effects.
func openNetNS(path string) (handle, error) {
	var fs unix.Statfs_t
	if err := unix.Statfs(path, &fs); err != nil {
		return handle{}, err
	}
	if fs.Type != unix.NSFS_MAGIC {
		return handle{}, errNotNetNS
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return handle{}, err
	}
	var st unix.Stat_t
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET || unix.Fstat(fd, &st) != nil {
		unix.Close(fd)
		return handle{}, errNotNetNS
	}
	return handle{fd, st.Ino}, nil
}

// id asks for the cookie in the cheapest way that this kernel has. The way never
// changes within a boot, so the answers can be compared.
func (h handle) id() gc.NamespaceID {
	id := gc.NamespaceID{Inode: h.inode}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(h.fd), unix.NS_GET_ID, uintptr(unsafe.Pointer(&id.Cookie))) // Linux 6.18
	if errno == unix.ENOTTY || errno == unix.EINVAL {
		id.Cookie = h.socketCookie()
	}
	return id
}

func (h handle) socketCookie() (cookie uint64) {
	_ = h.visit(func() error {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE) // Linux 5.14
		return err
	})
	return cookie
}

// visit runs do with the calling thread inside the netns.
func (h handle) visit(do func() error) error {
	runtime.LockOSThread()
	home, err := unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(home)
		err = unix.Setns(h.fd, unix.CLONE_NEWNET)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter it: %w", err)
	}
	err = do()
	if back := unix.Setns(home, unix.CLONE_NEWNET); back != nil {
		return fmt.Errorf("leave it: %w", back) // the thread stays locked, so no other goroutine gets it
	}
	runtime.UnlockOSThread()
	return err
}

// Identify notes what a later proof of a netns's death will need. The Inode is 0
// if path is not a netns.
func (h *Host) Identify(path string) store.NetNS {
	if abs, err := filepath.Abs(path); err == nil {
		path = abs
	}
	ns := store.NetNS{Path: path}
	opened, err := openNetNS(path)
	if err != nil {
		return ns
	}
	defer opened.close()
	id := opened.id()
	ns.Inode, ns.Cookie, ns.SeenFrom = id.Inode, id.Cookie, h.vantage()
	if pid, ok := processOf(path); ok {
		ns.ProcessStart, _ = startTime(pid)
	} else if !strings.HasPrefix(path, "/proc/") && !strings.HasPrefix(path, "/dev/fd/") {
		// Those paths mean something else to every process that follows them.
		ns.ParentDev, ns.ParentInode = parentOf(path)
	}
	return ns
}

func parentOf(path string) (dev, inode uint64) {
	var st unix.Stat_t
	if unix.Stat(filepath.Dir(path), &st) != nil {
		return 0, 0
	}
	return st.Dev, st.Ino
}

// processOf returns the PID in /proc/PID/ns/net or /proc/PID/task/TID/ns/net.
func processOf(path string) (int, bool) {
	parts := strings.Split(path, "/")
	if len(parts) < 5 || parts[1] != "proc" || !strings.HasSuffix(path, "/ns/net") || (len(parts) != 5 && parts[3] != "task") {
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
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH)
}
