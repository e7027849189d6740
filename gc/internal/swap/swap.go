// Package swap puts ipam-local in host-local's place in a runtime's plugin directory,
// and takes it out again. Every step is a rename, so the name host-local always leads
// to a whole plugin, and a run that is interrupted can simply be repeated.
package swap

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// The files in the plugin directory.
const (
	hostLocal = "host-local"
	// stockName keeps what was there: the same inode, be it a file or a link.
	stockName  = "host-local.stock"
	stagedName = ".host-local.new"
	// noStockName marks that there was no host-local to keep.
	noStockName = ".host-local.was-absent"
	// agentName marks that the agent wants ipam-local in place.
	agentName = ".host-local.by-agent"
)

// Dir is the directory from which the runtime runs host-local.
type Dir string

// Choose returns the first of the runtime's directories that has host-local, since
// that is the one that it runs.
func Choose(binDirs []string) Dir {
	for _, name := range []string{hostLocal, stockName} {
		for _, dir := range binDirs {
			if Dir(dir).has(name) {
				return Dir(dir)
			}
		}
	}
	return Dir(binDirs[0])
}

func (d Dir) path(name string) string { return filepath.Join(string(d), name) }

func (d Dir) has(name string) bool {
	_, err := os.Lstat(d.path(name))
	return err == nil
}

func (d Dir) remove(names ...string) (err error) {
	for _, name := range names {
		if failed := os.Remove(d.path(name)); !errors.Is(failed, fs.ErrNotExist) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// change runs do under a lock on the directory, and then syncs the directory. After a
// power cut, a plugin that is only half on the disk would stop every pod.
func (d Dir) change(ctx context.Context, do func() error) error {
	dir, err := os.Open(string(d))
	if err != nil {
		return fmt.Errorf("%w; --cni-bin-dir must name the runtime's plugin directory", err)
	}
	defer dir.Close()
	for unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for another run's lock on %s: %w", d, ctx.Err())
		case <-time.After(20 * time.Millisecond):
		}
	}
	if err := d.remove(stagedName, stagedName+".stock"); err != nil {
		return err
	}
	return errors.Join(do(), d.remove(stagedName, stagedName+".stock"), dir.Sync())
}

// Enable puts the binary at source in host-local's place, and reports whether that
// changed anything. byAgent lets a later agent in another mode take it out again.
func (d Dir) Enable(ctx context.Context, source string, byAgent bool) (changed bool, err error) {
	binary, err := os.ReadFile(source)
	if err != nil {
		return false, err
	}
	err = d.change(ctx, func() error {
		if byAgent && !d.has(agentName) {
			if err := os.WriteFile(d.path(agentName), nil, 0o644); err != nil {
				return err
			}
		}
		if current, _ := os.ReadFile(d.path(hostLocal)); bytes.Equal(current, binary) && verify(ctx, d.path(hostLocal)) == nil {
			return nil
		}
		if err := d.stage(binary); err != nil {
			return err
		}
		if err := verify(ctx, d.path(stagedName)); err != nil {
			return fmt.Errorf("the new binary does not work, so nothing was replaced: %w", err)
		}
		if err := d.keepStock(); err != nil {
			return err
		}
		if err := os.Rename(d.path(stagedName), d.path(hostLocal)); err != nil {
			return err
		}
		if err := verify(context.WithoutCancel(ctx), d.path(hostLocal)); err != nil {
			return errors.Join(fmt.Errorf("the new binary does not work in its place, so it is being taken out again: %w", err), d.putStockBack())
		}
		changed = true
		return nil
	})
	return changed, err
}

func (d Dir) stage(binary []byte) error {
	f, err := os.OpenFile(d.path(stagedName), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	_, err = f.Write(binary)
	return errors.Join(err, f.Chmod(0o755), f.Sync(), f.Close())
}

// keepStock saves what has the name host-local now, unless that is ours. A stock binary
// that an upgrade has put back replaces the older one that was kept.
func (d Dir) keepStock() error {
	switch {
	case isOurs(d.path(hostLocal)):
		return nil
	case !d.has(hostLocal) && d.has(stockName):
		return nil
	case !d.has(hostLocal):
		return os.WriteFile(d.path(noStockName), nil, 0o644)
	}
	// A hard link does not follow a symbolic one, and keeps owner, mode and times.
	staged := d.path(stagedName + ".stock")
	if err := os.Link(d.path(hostLocal), staged); err != nil {
		return fmt.Errorf("keep the stock binary: %w", err)
	}
	return errors.Join(os.Rename(staged, d.path(stockName)), d.remove(noStockName))
}

// Disable restores what was there before [Dir.Enable], and reports whether that changed anything.
func (d Dir) Disable(ctx context.Context) (changed bool, err error) {
	err = d.change(ctx, func() error {
		if changed = isOurs(d.path(hostLocal)) || (!d.has(hostLocal) && d.has(stockName)); changed {
			if err := d.putStockBack(); err != nil {
				return err
			}
		}
		// If something has put stock back already, the kept binary is the older one.
		return d.remove(stockName, noStockName, agentName)
	})
	return changed && err == nil, err
}

func (d Dir) putStockBack() error {
	switch {
	case d.has(stockName):
		return os.Rename(d.path(stockName), d.path(hostLocal))
	case d.has(noStockName):
		return d.remove(hostLocal)
	}
	return fmt.Errorf("%s is ipam-local, and there is no %s to put back; install the CNI plugins again", d.path(hostLocal), stockName)
}
