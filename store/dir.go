package store

import (
	"errors"
	"io"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// openFlags keep an open from following a link, waiting on a FIFO or adopting a terminal.
const openFlags = unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC

// dir is an open directory. Working relative to it keeps one operation in one
// directory, even if that is renamed or replaced meanwhile. It uses bare
// descriptors because os.File costs several system calls more for each file.
type dir struct {
	fd   int
	path string
}

// restart repeats a call that a signal interrupted, as FUSE and NFS allow.
func restart(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func openAt(at int, name string, flags int, mode uint32) (fd int, err error) {
	err = restart(func() error {
		fd, err = unix.Openat(at, name, flags, mode)
		return err
	})
	return fd, err
}

func openDir(path string) (*dir, error) {
	fd, err := openAt(unix.AT_FDCWD, path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &dir{fd, path}, nil
}

func (d *dir) close() {
	if d != nil && d.fd >= 0 {
		unix.Close(d.fd)
		d.fd = -1 // the kernel will give the number to the next file that is opened
	}
}

// exists reports whether the directory has not been removed since it was opened.
func (d *dir) exists() bool {
	var st unix.Stat_t
	return unix.Fstat(d.fd, &st) == nil && st.Nlink > 0
}

// wrap names the operation and the path in err, which may be nil.
func (d *dir) wrap(op, name string, err error) error {
	if err == nil {
		return nil
	}
	if d.fd < 0 {
		err = errTxEnded
	}
	return &fs.PathError{Op: op, Path: filepath.Join(d.path, name), Err: err}
}

// passOwnerOn gives a new entry to the directory's owner. A rootless engine could
// not read what a collection as root has left in its store otherwise.
func (d *dir) passOwnerOn(fd int) {
	var st unix.Stat_t
	if unix.Fstat(d.fd, &st) == nil && st.Uid != 0 {
		_ = unix.Fchown(fd, int(st.Uid), int(st.Gid)) // only root may
	}
}

// sub opens a subdirectory, or returns nil.
func (d *dir) sub(name string, create bool) *dir {
	if d == nil {
		return nil
	}
	const flags = unix.O_RDONLY | unix.O_DIRECTORY | openFlags
	fd, err := openAt(d.fd, name, flags, 0)
	if create && errors.Is(err, unix.ENOENT) {
		_ = unix.Mkdirat(d.fd, name, 0o700) // the second open tells
		if fd, err = openAt(d.fd, name, flags, 0); err == nil {
			d.passOwnerOn(fd)
		}
	}
	if err != nil {
		return nil
	}
	return &dir{fd, filepath.Join(d.path, name)}
}

func (d *dir) names() ([]string, error) {
	if _, err := unix.Seek(d.fd, 0, io.SeekStart); err != nil {
		return nil, d.wrap("list", "", err)
	}
	var names []string
	buf := make([]byte, 2<<10) // every ADD lists the data directory, which has few entries
	for {
		var n int
		err := restart(func() (err error) {
			n, err = unix.Getdents(d.fd, buf)
			return err
		})
		if err != nil || n == 0 {
			return names, d.wrap("list", "", err)
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
		if n > len(buf)/2 && len(buf) < 32<<10 {
			buf = make([]byte, 32<<10)
		}
	}
}

func (d *dir) stat(name string) (st unix.Stat_t, err error) {
	err = restart(func() error { return unix.Fstatat(d.fd, name, &st, unix.AT_SYMLINK_NOFOLLOW) })
	return st, d.wrap("stat", name, err)
}

func (d *dir) remove(name string) error {
	return d.wrap("remove", name, restart(func() error { return unix.Unlinkat(d.fd, name, 0) }))
}

// touch sets the mtime, in nanoseconds since 1970.
func (d *dir) touch(name string, mtime int64) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(mtime)}
	return d.wrap("set the time of", name, restart(func() error {
		return unix.UtimesNanoAt(d.fd, name, times, unix.AT_SYMLINK_NOFOLLOW)
	}))
}

var (
	errTxEnded    = errors.New("the Tx was used after its Update had returned")
	errNotRegular = errors.New("not a regular file")
	errTooLarge   = errors.New("too large")
)

// open opens a regular file and refuses anything else.
func (d *dir) open(name string, flags int) (fd int, st unix.Stat_t, err error) {
	// O_NOATIME spares a scan from dirtying every inode, but only the file's
	// owner may ask for it.
	fd, err = openAt(d.fd, name, flags|openFlags|unix.O_NOATIME, 0o600)
	if errors.Is(err, unix.EPERM) {
		fd, err = openAt(d.fd, name, flags|openFlags, 0o600)
	}
	switch {
	case errors.Is(err, unix.ELOOP), errors.Is(err, unix.ENXIO), errors.Is(err, unix.EISDIR):
		return -1, st, d.wrap("open", name, errNotRegular)
	case err != nil:
		return -1, st, d.wrap("open", name, err)
	}
	err = unix.Fstat(fd, &st)
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFREG {
		err = errNotRegular
	}
	if err != nil {
		unix.Close(fd)
		return -1, st, d.wrap("open", name, err)
	}
	if flags&unix.O_CREAT != 0 && st.Size == 0 && st.Nlink == 1 {
		d.passOwnerOn(fd)
	}
	return fd, st, nil
}

// read returns a regular file of at most limit bytes, with its mtime.
func (d *dir) read(name string, limit int64) (data []byte, mtime int64, err error) {
	fd, st, err := d.open(name, unix.O_RDONLY)
	if err != nil {
		return nil, 0, err
	}
	defer unix.Close(fd)
	if st.Size > limit {
		return nil, 0, d.wrap("read", name, errTooLarge)
	}
	data, err = readAt(fd, make([]byte, st.Size), 0)
	return data, st.Mtim.Nano(), d.wrap("read", name, err)
}

// readAt fills buf, or as much of it as the file has.
func readAt(fd int, buf []byte, offset int64) ([]byte, error) {
	done := 0
	for done < len(buf) {
		n, err := unix.Pread(fd, buf[done:], offset+int64(done))
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || n == 0 {
			return buf[:done], err
		}
		done += n
	}
	return buf, nil
}

func writeAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case n == 0:
			return io.ErrShortWrite
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

// create writes a new file in place, and removes it again if that fails.
func (d *dir) create(name string, data []byte) error {
	fd, err := openAt(d.fd, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|openFlags, 0o600)
	if err != nil {
		return d.wrap("create", name, err)
	}
	d.passOwnerOn(fd)
	err = writeAt(fd, data, 0)
	if closeErr := unix.Close(fd); err == nil {
		err = closeErr
	}
	if err != nil {
		return errors.Join(d.wrap("write", name, err), d.remove(name))
	}
	return nil
}

// recreate is create for a name that may be in use. It neither truncates nor
// renames over the old file, since ext4 answers both by writing to the disk.
func (d *dir) recreate(name string, data []byte) error {
	err := d.create(name, data)
	if errors.Is(err, fs.ErrExist) {
		if err = d.remove(name); err == nil {
			err = d.create(name, data)
		}
	}
	return err
}
