package teardown

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// pinnedAt returns the inode of the namespace that is mounted on path, or 0.
func pinnedAt(path string) uint64 {
	var (
		mounted unix.Statfs_t
		file    unix.Stat_t
	)
	if unix.Statfs(path, &mounted) != nil || mounted.Type != unix.NSFS_MAGIC || unix.Stat(path, &file) != nil {
		return 0
	}
	return file.Ino
}

func unpin(path string) error {
	inode := pinnedAt(path)
	if inode == 0 || strings.HasPrefix(filepath.Clean(path), "/proc/") {
		return nil
	}
	err := unmountAndRemove(path)
	if !errors.Is(err, unix.EBUSY) {
		return err
	}
	// systemd leaves a copy of every mount under a service's root, out of reach.
	hostErr := inMountsOfInit(func() error {
		if pinnedAt(path) != inode {
			return errors.New("the netns is not there")
		}
		return unmountAndRemove(path)
	})
	if hostErr != nil {
		return fmt.Errorf("%w; in the mounts of PID 1: %w", err, hostErr)
	}
	return nil
}

// unmountAndRemove ends the mount in every mount namespace: removing the file does that.
func unmountAndRemove(path string) error {
	if err := unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("unmount %s: %w", path, err)
	}
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func inMountsOfInit(run func() error) error {
	mounts, err := os.Open("/proc/1/ns/mnt")
	if err != nil {
		return err
	}
	defer mounts.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		err := unix.Unshare(unix.CLONE_FS)
		if err == nil {
			err = unix.Setns(int(mounts.Fd()), unix.CLONE_NEWNS)
		}
		if err == nil {
			err = run()
		}
		done <- err
	}()
	return <-done
}
