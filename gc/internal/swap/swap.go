// Package swap puts ipam-local in host-local's place in a plugin directory, and takes it out again.
//
// Each swap is one exchange of two names, so host-local always leads to a whole plugin, and
// whatever an installer has just put there comes out in our hands. Only then is it judged: a
// binary that runs is kept, and any other is not. An interrupted run can simply be repeated.
package swap

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/dirlock"
)

// The files in the plugin directory.
const (
	hostLocal = "host-local"
	// stockName keeps what was there: the same inode, be it a file or a link.
	stockName = "host-local.stock"
	// stagedName is what is about to be exchanged with host-local, and then what was there.
	stagedName = ".host-local.new"
	// noStockName marks that there was no host-local to keep, and brokenStockName that there was none that ran.
	noStockName, brokenStockName = ".host-local.was-absent", ".host-local.was-broken"
	// agentName marks that the agent wants ipam-local in place.
	agentName = ".host-local.by-agent"
)

// Dir is a directory from which host-local is run.
type Dir string

func (d Dir) path(name string) string { return filepath.Join(string(d), name) }

func (d Dir) has(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { _, err := os.Lstat(d.path(name)); return err == nil })
}

func (d Dir) mark(name string) error { return os.WriteFile(d.path(name), nil, 0o644) }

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
	if _, err := dirlock.Take(ctx, int(dir.Fd()), time.Hour); err != nil { // the caller's context ends sooner
		return fmt.Errorf("wait for another run's lock on %s: %w", d, err)
	}
	// A run that was killed may have left the stock binary under the staged name.
	if err := d.keepIfStock(ctx); err != nil {
		return err
	}
	return errors.Join(do(), dir.Sync())
}

// keepIfStock empties the staged name. A stock binary there replaces the older one that was kept.
func (d Dir) keepIfStock(ctx context.Context) error {
	if d.has(stagedName) && d.isStock(ctx, stagedName) {
		if err := os.Rename(d.path(stagedName), d.path(stockName)); err != nil {
			return fmt.Errorf("keep the stock binary: %w", err)
		}
		return d.remove(stagedName, noStockName, brokenStockName) // a rename between two links of one file does nothing
	}
	return d.remove(stagedName)
}

// isStock reports whether name is a plugin that runs, and is not ours. It waits while an installer is at work on it.
func (d Dir) isStock(ctx context.Context, name string) bool {
	const quiet, longest = 500 * time.Millisecond, 20 * time.Second
	ctx = context.WithoutCancel(ctx) // a signal must not make a good binary look broken
	for start, last, changed := time.Now(), (unix.Timespec{}), time.Now(); !isOurs(d.path(name)); {
		err := Runs(ctx, d.path(name), hostLocal)
		var st unix.Stat_t
		_ = unix.Stat(d.path(name), &st)
		if st.Ctim != last || errors.Is(err, unix.ETXTBSY) {
			last, changed = st.Ctim, time.Now()
		}
		if err == nil || time.Since(changed) > quiet || time.Since(start) > longest {
			return err == nil && !isOurs(d.path(name))
		}
		time.Sleep(quiet / 10)
	}
	return false
}

// exchange swaps the staged name and host-local. If there is no host-local, it only moves the staged file there.
func (d Dir) exchange() error {
	staged, target := d.path(stagedName), d.path(hostLocal)
	for {
		err := unix.Renameat2(unix.AT_FDCWD, staged, unix.AT_FDCWD, target, unix.RENAME_EXCHANGE)
		if errors.Is(err, unix.ENOENT) {
			err = unix.Renameat2(unix.AT_FDCWD, staged, unix.AT_FDCWD, target, unix.RENAME_NOREPLACE)
		}
		switch {
		case errors.Is(err, unix.EEXIST): // an installer came between the two
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOSYS):
			return d.exchangeInSteps()
		case err != nil:
			return &os.LinkError{Op: "exchange", Old: staged, New: target, Err: err}
		default:
			return nil
		}
	}
}

// exchangeInSteps is for a filesystem such as NFS. What an installer puts there between the steps is lost.
func (d Dir) exchangeInSteps() error {
	const aside = stagedName + ".stock"
	if err := errors.Join(d.remove(aside), os.Link(d.path(hostLocal), d.path(aside))); err != nil &&
		!errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.Rename(d.path(stagedName), d.path(hostLocal)); err != nil || !d.has(aside) {
		return err
	}
	return os.Rename(d.path(aside), d.path(stagedName))
}

// enable puts binary in host-local's place, and reports whether that changed anything.
func (d Dir) enable(ctx context.Context, binary []byte, agent Trial) (changed bool, err error) {
	err = d.change(ctx, func() error {
		markAgent := func() error {
			if agent == nil || d.has(agentName) {
				return nil
			}
			return d.mark(agentName)
		}
		current, _ := os.ReadFile(d.path(hostLocal))
		if bytes.Equal(current, binary) && verify(ctx, d.path(hostLocal)) == nil {
			return markAgent()
		}
		if err := d.stage(binary); err != nil {
			return errors.Join(err, d.remove(stagedName))
		}
		err := verify(ctx, d.path(stagedName))
		if err == nil && agent != nil {
			err = agent(ctx, d.path(stagedName))
		}
		if err != nil {
			return errors.Join(fmt.Errorf("the new binary does not work, so nothing was replaced: %w", err),
				d.remove(stagedName))
		}
		if err = errors.Join(markAgent(), d.markMissingStock()); err == nil {
			err = d.exchange()
		}
		if err := errors.Join(err, d.keepIfStock(ctx)); err != nil {
			return err
		}
		// If an installer has overwritten it already, that is drift for the next run to mend.
		if err := verify(context.WithoutCancel(ctx), d.path(hostLocal)); err != nil && isOurs(d.path(hostLocal)) {
			return errors.Join(
				fmt.Errorf("the new binary does not work in its place, so it is being taken out again: %w", err),
				d.putStockBack(ctx))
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

// markMissingStock notes what disable should do if no stock binary comes out of the exchange.
func (d Dir) markMissingStock() error {
	if !d.has(hostLocal, stockName, noStockName, brokenStockName) {
		time.Sleep(200 * time.Millisecond) // install and tar remove the old file before they make the new one
	}
	switch {
	case d.has(stockName) || isOurs(d.path(hostLocal)):
		return nil
	case d.has(hostLocal):
		return errors.Join(d.mark(brokenStockName), d.remove(noStockName))
	case d.has(brokenStockName):
		return nil
	}
	return d.mark(noStockName)
}

// disable restores what was there before enable, and reports whether that changed anything.
func (d Dir) disable(ctx context.Context) (changed bool, err error) {
	err = d.change(ctx, func() error {
		// If something has put stock back already, the kept binary is the older one.
		changed = isOurs(d.path(hostLocal)) || (d.has(stockName) && !d.isStock(ctx, hostLocal))
		if changed {
			if err := d.putStockBack(ctx); err != nil {
				return err
			}
		}
		return d.remove(stockName, noStockName, brokenStockName, agentName)
	})
	return changed && err == nil, err
}

func (d Dir) putStockBack(ctx context.Context) error {
	var err error
	if !d.has(stockName) && d.has(noStockName) {
		err = os.Rename(d.path(hostLocal), d.path(stagedName))
	} else if err = d.stageStock(ctx); err == nil {
		err = d.exchange()
	}
	// What came out is an installer's, and newer, if it is a stock binary.
	if err == nil && d.has(stagedName) && d.isStock(ctx, stagedName) {
		err = os.Rename(d.path(stagedName), d.path(hostLocal))
	}
	return errors.Join(err, d.remove(stagedName))
}

// stageStock gives the staged name to a stock binary that runs: the kept one, or else a link to another.
func (d Dir) stageStock(ctx context.Context) error {
	why := errors.New("there is no " + stockName)
	others := d.otherStock()
	// After an upgrade the kept link may still work, but only until its target is pruned.
	isOutdated := len(others) > 0 && !sameFile(others[0], d.path(stockName)) && Runs(ctx, others[0], hostLocal) == nil
	if d.has(stockName) && !isOutdated {
		why = Runs(ctx, d.path(stockName), hostLocal)
		if why == nil {
			return os.Link(d.path(stockName), d.path(stagedName)) // a hard link does not follow a symbolic one
		}
		why = fmt.Errorf("%s does not run (%w), and there is no other host-local", stockName, why)
	}
	for _, path := range others {
		if !isOurs(path) && Runs(ctx, path, hostLocal) == nil {
			return os.Symlink(path, d.path(stagedName))
		}
	}
	return fmt.Errorf("%s stays as it is, as %w to put back; install the CNI plugins again", d.path(hostLocal), why)
}

func sameFile(a, b string) bool {
	x, _ := os.Stat(a)
	y, _ := os.Stat(b)
	return os.SameFile(x, y)
}

// otherStock returns where the target of a kept link may have gone, the current version first. k3s links all
// its plugins to one binary in data/HASH/bin, prunes that after an upgrade, and keeps data/current up to date.
func (d Dir) otherStock() (paths []string) {
	targetOf := func(name string) string {
		target, _ := os.Readlink(d.path(name))
		if target != "" && !filepath.IsAbs(target) {
			return d.path(target)
		}
		return target
	}
	kept := targetOf(stockName)
	if kept == "" {
		return nil
	}
	versions := filepath.Join(kept, "../../..")
	inVersion := filepath.Join(filepath.Base(filepath.Dir(kept)), filepath.Base(kept))
	paths = append(paths, filepath.Join(versions, "current", inVersion))
	siblings, _ := os.ReadDir(string(d))
	for _, sibling := range siblings {
		if target := targetOf(sibling.Name()); filepath.Base(target) == filepath.Base(kept) {
			paths = append(paths, target)
		}
	}
	others, _ := os.ReadDir(versions)
	for _, version := range others {
		paths = append(paths, filepath.Join(versions, version.Name(), inVersion))
	}
	return paths
}
