package kernel

import (
	"errors"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// walk goes through /proc. It looks at every thread, and at the depth Everything also
// at every mount table and open file, which takes seconds on a busy node.
func (l *look) walk(depth Depth, ownMounts uint64) {
	pids, err := listNumbers("/proc")
	l.errs.Add(err)
	own := strconv.Itoa(os.Getpid())
	seenMounts := map[uint64]bool{0: true, ownMounts: true}
	for _, pid := range pids {
		if pid == own || l.ctx.Err() != nil {
			continue
		}
		process := "/proc/" + pid
		if _, err := readNamespaceLink(process + "/ns/net"); errors.Is(err, fs.ErrPermission) {
			l.checkGuarded(process, err)
			continue
		}
		l.addThreads(process, pid)
		if depth < Everything {
			continue
		}
		if mounts := linkedInode(process + "/ns/mnt"); !seenMounts[mounts] {
			seenMounts[mounts] = true
			l.addPins(process, process+"/root")
		}
		l.addDescriptors(process, pid)
	}
}

// checkGuarded handles a process that we may not look into. Even root meets some, such
// as the init of a sandboxed machine. One in our own netns is no sandbox. Nor is any, if we are
// the root of a rootless engine, who may look into all the processes of that engine's containers.
func (l *look) checkGuarded(process string, denied error) {
	if _, err := os.Stat(process + "/net/dev"); vanished(err) {
		return
	}
	rootless := linkedInode(self+"/ns/user") != initialUserNamespace && l.conn.administered()
	if isNoSandbox := rootless || inOurNetNS(process); !isNoSandbox || !capable(unix.CAP_SYS_PTRACE) {
		l.fail("look into "+process, denied)
	}
}

// ignoreExiting returns ENOENT in place of the EACCES that /proc gives for a task
// that is on its way out.
func ignoreExiting(task string, err error) error {
	if errors.Is(err, fs.ErrPermission) {
		if _, again := os.Readlink(task + "/ns/net"); vanished(again) {
			return again
		}
	}
	return err
}

// addThreads looks at each one, since a thread can have a netns of its own.
func (l *look) addThreads(process, pid string) {
	tids, err := listNumbers(process + "/task")
	l.fail("list the threads of "+process, err)
	for _, tid := range tids {
		task := process + "/task/" + tid
		inode, err := readNamespaceLink(task + "/ns/net")
		ns := l.byInode[inode]
		if err == nil && ns == nil {
			var opened handle
			if opened, err = openNetNS(task + "/ns/net"); err == nil {
				ns = l.addOpened(opened, task+"/ns/net", "the netns of process "+pid)
			}
		}
		l.fail("look into "+task, ignoreExiting(task, err))
		if ns != nil && ns.PID == 0 {
			ns.PID, _ = strconv.Atoi(pid)
		}
	}
}

// addDescriptors finds a netns that only an open file keeps alive. The link's text
// cannot tell: it is a mere path for one that was opened through its pin.
func (l *look) addDescriptors(process, pid string) {
	dir, err := os.Open(process + "/fd")
	if err != nil {
		l.fail("list the open files of "+process, ignoreExiting(process, err))
		return
	}
	defer dir.Close()
	fds, err := dir.Readdirnames(-1)
	l.fail("list the open files of "+process, ignoreExiting(process, err))
	nsfs, err := nsfsDevice()
	l.fail("statx", err)
	for _, fd := range fds {
		// A file that cannot be asked is not on nsfs, which always answers.
		if dev, inode, err := identify(int(dir.Fd()), fd); err != nil || dev != nsfs || l.byInode[inode] != nil {
			continue
		}
		path := process + "/fd/" + fd
		opened, err := openNetNS(path)
		if err == nil {
			l.addOpened(opened, path, "the netns that process "+pid+" has open")
		}
		l.fail("open "+path, ignoreExiting(process, err))
	}
}
