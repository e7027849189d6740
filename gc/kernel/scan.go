package kernel

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
)

const (
	self = "/proc/thread-self"
	// mostProblems is enough to show the cause, which is nearly always one.
	mostProblems = 3
)

// scan is one pass over the machine. It keeps each netns open until the end, so
// that an inode number means one netns throughout.
type scan struct {
	found    []*gc.Namespace
	handles  []handle
	byInode  map[uint64]*gc.Namespace
	nsfs     uint64
	problems []error
}

// Scan implements [gc.Kernel]. Its order follows a sandbox's life (pinned, then
// entered, and with a veth to the last), so one that changes meanwhile is still met.
func (h *Host) Scan(ctx context.Context) ([]gc.Namespace, error) {
	s := &scan{byInode: map[uint64]*gc.Namespace{}}
	defer func() {
		for _, opened := range s.handles {
			opened.close()
		}
	}()
	var st unix.Stat_t
	host, err := s.meet(self+"/ns/net", "the host's netns")
	if err == nil {
		err = unix.Fstat(s.handles[0].fd, &st)
	}
	if err != nil {
		return nil, fmt.Errorf("open %s/ns/net (/proc must be that of this PID namespace): %w", self, err)
	}
	host.Host, s.nsfs = true, st.Dev

	s.pins(self, "")
	s.processes(ctx, h.vantage().Mount)
	for i, opened := range s.handles {
		if ctx.Err() == nil {
			s.fail(s.found[i].Where, inspect(opened, s.found[i]))
		}
	}
	peers, err := inspectPeers(s.handles)
	s.fail("the namespaces behind the host's veths", err)

	all := make([]gc.Namespace, 0, len(s.found)+len(peers))
	for _, ns := range s.found {
		all = append(all, *ns)
	}
	return append(all, peers...), errors.Join(ctx.Err(), errors.Join(s.problems...))
}

// fail notes a problem, unless it is only that something ended during the scan.
func (s *scan) fail(what string, err error) {
	if err == nil || vanished(err) || errors.Is(err, errNotNetNS) || len(s.problems) == mostProblems {
		return
	}
	s.problems = append(s.problems, fmt.Errorf("%s: %w", what, err))
}

// meet opens the netns at path, if it is new.
func (s *scan) meet(path, where string) (*gc.Namespace, error) {
	opened, err := openNetNS(path)
	if err != nil {
		return nil, err
	}
	if ns := s.byInode[opened.inode]; ns != nil {
		opened.close()
		return ns, nil
	}
	ns := &gc.Namespace{ID: opened.id(), Where: where}
	s.byInode[opened.inode], s.found, s.handles = ns, append(s.found, ns), append(s.handles, opened)
	return ns, nil
}

// pins meets what is mounted in a process's mount namespace, by way of root.
func (s *scan) pins(process, root string) {
	pins, err := readPins(process)
	if !errors.Is(err, unix.EINVAL) { // it has just exited
		s.fail("read the mounts of "+process, err)
	}
	for _, p := range pins {
		ns := s.byInode[p.inode]
		if ns == nil {
			ns, err = s.meet(root+p.path, "netns "+root+p.path)
			s.fail("open "+root+p.path, err)
		}
		if ns != nil && !slices.Contains(ns.Pins, p.path) {
			ns.Pins = append(ns.Pins, p.path)
		}
	}
}

func (s *scan) processes(ctx context.Context, ownMounts uint64) {
	pids, err := listNumbers("/proc")
	if err != nil {
		s.problems = append(s.problems, err)
	}
	own, seenMounts := strconv.Itoa(os.Getpid()), map[uint64]bool{0: true, ownMounts: true}
	for _, pid := range pids {
		if pid == own || ctx.Err() != nil {
			continue
		}
		process := "/proc/" + pid
		if _, err := readNamespaceLink(process + "/ns/net"); errors.Is(err, fs.ErrPermission) {
			s.guarded(process, err)
			continue
		}
		if mounts := linkedInode(process + "/ns/mnt"); !seenMounts[mounts] {
			seenMounts[mounts] = true
			s.pins(process, process+"/root")
		}
		s.threads(process, pid)
		s.descriptors(process, pid)
	}
}

// guarded handles a process that we may not look into. Even root meets some, such
// as the init of a sandboxed machine. One in our own netns is no sandbox; the
// files under /proc/PID/net, which anyone may see, tell whether it is.
func (s *scan) guarded(process string, denied error) {
	const probe = "/net/dev"
	if _, err := os.Stat(process + probe); vanished(err) {
		return
	}
	if !sameFile(process+probe, self+probe) || !capable(unix.CAP_SYS_PTRACE) {
		s.fail("look into "+process, denied)
	}
}

func capable(capability uint) bool {
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&(1<<capability) != 0
}

// exiting turns the refusal that /proc gives for a task that is on its way out
// into what it means.
func exiting(task string, err error) error {
	if errors.Is(err, fs.ErrPermission) {
		if _, again := os.Readlink(task + "/ns/net"); vanished(again) {
			return again
		}
	}
	return err
}

// threads looks at each one, since a thread can have a netns of its own.
func (s *scan) threads(process, pid string) {
	tids, err := listNumbers(process + "/task")
	s.fail("list the threads of "+process, err)
	for _, tid := range tids {
		task := process + "/task/" + tid
		inode, err := readNamespaceLink(task + "/ns/net")
		ns := s.byInode[inode]
		if err == nil && ns == nil {
			ns, err = s.meet(task+"/ns/net", "the netns of process "+pid)
		}
		s.fail("look into "+task, exiting(task, err))
		if ns != nil && ns.PID == 0 {
			ns.PID, _ = strconv.Atoi(pid)
		}
	}
}

// descriptors finds a netns that only an open file keeps alive. The link's text
// cannot tell: it is a mere path for one that was opened through its pin.
func (s *scan) descriptors(process, pid string) {
	fds, err := listNumbers(process + "/fd")
	s.fail("list the open files of "+process, exiting(process, err))
	for _, fd := range fds {
		path := process + "/fd/" + fd
		var st unix.Statx_t
		// DONT_SYNC keeps a dead NFS or FUSE server from holding us up. A file
		// that cannot be asked is not on nsfs, which always answers.
		err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &st)
		if errors.Is(err, unix.ENOSYS) {
			s.fail("statx", err)
		}
		if err == nil && unix.Mkdev(st.Dev_major, st.Dev_minor) == s.nsfs && s.byInode[st.Ino] == nil {
			_, err := s.meet(path, "the netns that process "+pid+" has open")
			s.fail("open "+path, exiting(process, err))
		}
	}
}
