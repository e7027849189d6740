package kernel

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

var errNotNetNS = errors.New("not a network namespace")

// errNoProc is no variable, since every call of the plugin would then pay to format it.
func errNoProc() error {
	return fmt.Errorf("cannot read %s/ns/net; /proc must be that of this PID namespace: %w", self, errors.ErrUnsupported)
}

// handle is an open netns. While it is open the netns cannot die, so close it soon.
type handle struct {
	fd    netns.NsHandle
	inode uint64
}

func (h handle) close() { _ = h.fd.Close() }

func descriptorPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// identify returns a file's device and inode. It does not ask the file's server, so a
// stalled NFS or FUSE mount cannot hold it up.
func identify(dir int, name string) (dev, inode uint64, err error) {
	var st unix.Statx_t
	err = unix.Statx(dir, name, unix.AT_STATX_DONT_SYNC|unix.AT_EMPTY_PATH, unix.STATX_INO, &st)
	return unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino, err
}

// nsfsDevice is the device that every namespace is on.
var nsfsDevice = sync.OnceValues(func() (uint64, error) {
	dev, _, err := identify(unix.AT_FDCWD, self+"/ns/net")
	return dev, err
})

func openNetNS(path string) (handle, error) {
	entry, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return handle{}, err
	}
	return reopenNetNS(entry)
}

// reopenNetNS turns an O_PATH descriptor into a handle, and closes the descriptor. It
// never opens anything but a namespace: opening a device or a FIFO can block, or have effects.
func reopenNetNS(entry int) (handle, error) {
	defer unix.Close(entry)
	nsfs, err := nsfsDevice()
	if err != nil {
		return handle{}, errNoProc() // and not the ENOENT of a missing netns
	}
	dev, inode, err := identify(entry, "")
	if err != nil || dev != nsfs {
		return handle{}, errNotNetNS
	}
	fd, err := netns.GetFromPath(descriptorPath(entry))
	if err != nil {
		return handle{}, err
	}
	h := handle{fd, inode}
	if kind, err := unix.IoctlRetInt(int(fd), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		h.close()
		return handle{}, errNotNetNS
	}
	return h, nil
}

// enter runs do inside the netns. This thread goes there itself if it has the right to come
// back, which is quicker. Otherwise another thread goes, and ends there.
func (h handle) enter(do func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.GetFromPath(self + "/ns/net")
	if err != nil {
		return err
	}
	defer home.Close()
	if netns.Set(home) != nil {
		err := ns.WithNetNSPath(descriptorPath(int(h.fd)), func(ns.NetNS) error { return do() })
		if err != nil && strings.HasSuffix(err.Error(), unix.EPERM.Error()) { // that package keeps only the text
			return fmt.Errorf("enter it: %w", unix.EPERM)
		}
		return err
	}
	if err := netns.Set(h.fd); err != nil {
		return err
	}
	defer func() {
		if err := netns.Set(home); err != nil { // every later question would be put to the wrong netns
			panic(fmt.Errorf("return to this process's netns: %w", err))
		}
	}()
	return do()
}

// id asks for the cookie in the cheapest way that this kernel has. The way never
// changes within a boot, so the answers can be compared.
func (h handle) id() Identity {
	id := Identity{Inode: h.inode}
	// This call came with Linux 6.18.
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(h.fd), unix.NS_GET_ID, uintptr(unsafe.Pointer(&id.Cookie)))
	if errno == unix.ENOTTY || errno == unix.EINVAL {
		id.Cookie = h.socketCookie()
	}
	return id
}

func (h handle) socketCookie() (cookie uint64) {
	_ = h.enter(func() error {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err == nil {
			cookie = cookieOf(fd)
			unix.Close(fd)
		}
		return err
	})
	return cookie
}

// cookieOf returns the cookie of a socket's netns, or 0 before Linux 5.14.
func cookieOf(socket int) uint64 {
	cookie, _ := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return cookie
}

// owner is the user namespace in which a netns was made, as seen from ours.
type owner uint8

const (
	ourUserNS owner = iota
	innerUserNS
	// outerUserNS is one in which we have no rights, as the machine's is to a rootless engine.
	outerUserNS
)

func (h handle) owner() owner {
	userNS, err := unix.IoctlRetInt(int(h.fd), unix.NS_GET_USERNS)
	if errors.Is(err, unix.EPERM) {
		return outerUserNS
	}
	if err != nil {
		return innerUserNS
	}
	defer unix.Close(userNS)
	if _, inode, err := identify(userNS, ""); err != nil || inode != linkedInode(self+"/ns/user") {
		return innerUserNS
	}
	return ourUserNS
}
