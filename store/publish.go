package store

import (
	"errors"
	"io/fs"
	"strconv"

	"golang.org/x/sys/unix"
)

// stagedName is the one temporary file. It lives with the side state, because
// host-local and Calico trip over unknown files in a network's directory.
const stagedName = "staged"

// publish makes name appear in the network's directory with all of data or not
// at all. It never replaces an entry: that is fs.ErrExist.
func (tx *Tx) publish(name string, data []byte) error {
	err := tx.linkUnnamed(name, data)
	if errors.Is(err, errors.ErrUnsupported) {
		err = tx.linkStaged(name, data)
	}
	if errors.Is(err, errors.ErrUnsupported) {
		// As host-local does it. A crash can leave an empty file, which ipam-gc frees.
		err = tx.dir.create(name, data)
	}
	return err
}

// linkUnnamed writes a file that has no name yet, so a crash leaves nothing.
func (tx *Tx) linkUnnamed(name string, data []byte) error {
	fd, err := openAt(tx.dir.fd, ".", unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
	if errors.Is(err, unix.EISDIR) || errors.Is(err, unix.EINVAL) {
		return errors.ErrUnsupported // what old kernels say for EOPNOTSUPP
	}
	if err != nil {
		return tx.dir.wrap("create", name, err)
	}
	defer unix.Close(fd)
	tx.dir.passOwnerOn(fd)
	if err := writeAt(fd, data, 0); err != nil {
		return tx.dir.wrap("write", name, err)
	}
	err = restart(func() error { return unix.Linkat(fd, "", tx.dir.fd, name, unix.AT_EMPTY_PATH) })
	if errors.Is(err, unix.ENOENT) { // before Linux 6.10 that form is for root alone
		path := "/proc/self/fd/" + strconv.Itoa(fd)
		err = restart(func() error { return unix.Linkat(unix.AT_FDCWD, path, tx.dir.fd, name, unix.AT_SYMLINK_FOLLOW) })
	}
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EXDEV) {
		return errors.ErrUnsupported
	}
	return tx.dir.wrap("create", name, err)
}

// linkStaged serves filesystems that have no O_TMPFILE.
func (tx *Tx) linkStaged(name string, data []byte) error {
	d := tx.side.top(true)
	if d == nil || d.recreate(stagedName, data) != nil {
		return errors.ErrUnsupported
	}
	err := restart(func() error { return unix.Linkat(d.fd, stagedName, tx.dir.fd, name, 0) })
	_ = d.remove(stagedName) // else the next call does
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return errors.ErrUnsupported
	}
	return tx.dir.wrap("create", name, err)
}
