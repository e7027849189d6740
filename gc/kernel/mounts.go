package kernel

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// pin is a netns that is mounted on a path.
type pin struct {
	inode uint64
	path  string
	// mayStall is whether the path crosses a filesystem that has a server.
	mayStall bool
	// onlyRootMayStall is whether that is just the root filesystem, as on a diskless node.
	onlyRootMayStall bool
}

// servedFilesystems start the names of those that wait on a process or the network.
var servedFilesystems = [...]string{
	"fuse", "nfs", "cifs", "smb", "9p", "ceph", "autofs", "afs", "virtiofs", "lustre", "gfs", "ocfs",
}

// readPins reads the mount table of the process whose /proc directory is given.
func readPins(process string) ([]pin, error) {
	table, err := os.ReadFile(process + "/mountinfo")
	return parsePins(table), err
}

// parseMounts parses lines of a mount table together, since the parser takes a new buffer at each call. If it cannot
// take one, as when a pod has mounted on a very long path, it takes them one at a time, so that one hides no other.
func parseMounts(lines [][]byte) []*mountinfo.Info {
	mounts, err := mountinfo.GetMountsFromReader(bytes.NewReader(bytes.Join(lines, nil)), nil)
	if err == nil || len(lines) == 1 {
		return mounts
	}
	for i := range lines {
		mounts = append(mounts, parseMounts(lines[i:i+1])...)
	}
	return mounts
}

// parsePins hands the parser only the lines that matter.
func parsePins(table []byte) (pins []pin) {
	var ofNamespaces, ofServers [][]byte
	for line := range bytes.Lines(table) {
		_, kind, _ := bytes.Cut(line, []byte(" - "))
		isKind := func(name string) bool { return bytes.HasPrefix(kind, []byte(name)) }
		if isKind("nsfs ") {
			ofNamespaces = append(ofNamespaces, line)
		} else if slices.ContainsFunc(servedFilesystems[:], isKind) {
			ofServers = append(ofServers, line)
		}
	}
	var served []string
	for _, m := range parseMounts(ofServers) {
		served = append(served, strings.TrimSuffix(m.Mountpoint, "/")+"/")
	}
	for _, m := range parseMounts(ofNamespaces) {
		if strings.HasPrefix(m.Root, "net:[") {
			pins = append(pins, pin{inode: bracketed(m.Root), path: m.Mountpoint})
		}
	}
	for i, p := range pins {
		crossed := func(dir string) bool { return strings.HasPrefix(p.path+"/", dir) }
		pins[i].mayStall = slices.ContainsFunc(served, crossed)
		crossedBelowRoot := func(dir string) bool { return dir != "/" && crossed(dir) }
		pins[i].onlyRootMayStall = pins[i].mayStall && !slices.ContainsFunc(served, crossedBelowRoot)
	}
	return pins
}

// resolveCached makes openat2 fail with EAGAIN where it would have to ask a
// filesystem. It came with Linux 5.12.
const resolveCached = 0x20

// open opens the pin under a root directory without ever waiting on a filesystem's
// server: a process that has asked a stalled one cannot even be killed. ownMounts
// is whether the pin is in our own mount table, which no pod can rearrange meanwhile.
func (p pin) open(root int, ownMounts bool) (handle, error) {
	const flags, resolve = unix.O_PATH | unix.O_CLOEXEC, unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS
	cached := &unix.OpenHow{Flags: flags, Resolve: resolve | resolveCached}
	entry, err := unix.Openat2(root, p.path, cached)
	// A mount anywhere on the machine can also cause EAGAIN.
	for try := 0; try < 3 && errors.Is(err, unix.EAGAIN); try++ {
		entry, err = unix.Openat2(root, p.path, cached)
	}
	oldKernel := errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM)
	// If our own root had stalled, nothing on the node would run.
	cannotStall := !p.mayStall || (ownMounts && p.onlyRootMayStall)
	if cannotStall && (oldKernel || (ownMounts && errors.Is(err, unix.EAGAIN))) {
		entry, err = unix.Openat2(root, p.path, &unix.OpenHow{Flags: flags, Resolve: resolve})
		if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) {
			entry, err = unix.Openat(root, "."+p.path, flags|unix.O_NOFOLLOW, 0)
		}
	}
	if err != nil {
		return handle{}, err
	}
	opened, err := reopenNetNS(entry)
	if err == nil && opened.inode != p.inode {
		opened.close()
		return handle{}, errors.New("another mount covers it")
	}
	return opened, err
}
