package store

import (
	"errors"
	"iter"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// This file makes side state give way to reservations on a full disk, so that ADD
// succeeds wherever host-local's would. Any side state may be missing at any time.

func isFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

const (
	// mostRemovals is how many blocks or inodes one step can need: two directories, a file, and a longer directory.
	mostRemovals = 4
	// noRoomName is an empty file that says when removing files last did not help.
	noRoomName = ".no-room"
	// noRoomTime keeps kubelet's retries from wearing the side state away, a file each.
	noRoomTime = time.Hour
)

// makingRoom runs try. While that fails for want of room, it removes the next of spare and tries again. It
// stops when removing does not help, as under a snapshot or when another writer takes all that is freed.
func (s *Store) makingRoom(spare iter.Seq[string], try func() error) error {
	err := try()
	if !isFull(err) {
		return err
	}
	noRoom := filepath.Join(s.dataDir, sideRoot, noRoomName)
	if info, statErr := os.Lstat(noRoom); statErr == nil && time.Since(info.ModTime()).Abs() < noRoomTime {
		return err
	}
	removals := 0
	for path := range spare {
		before := s.freeRoom()
		var st unix.Stat_t
		if unix.Lstat(path, &st) != nil || (st.Blocks == 0 && before.Ffree > mostRemovals) || os.Remove(path) != nil {
			continue // an empty file would free only an inode, and those are not short
		}
		err = try()
		if !isFull(err) {
			break
		}
		removals++
		after := s.freeRoom()
		freedNoBlock := st.Blocks > 0 && after.Bavail == 0 && after.Bfree <= before.Bfree
		if freedNoBlock || removals == mostRemovals {
			_ = os.Remove(noRoom)
			_ = unix.Mknod(noRoom, unix.S_IFREG|0o600, 0) // else the next call finds out again
			break
		}
	}
	return err
}

func (s *Store) freeRoom() (fs unix.Statfs_t) {
	_ = unix.Statfs(s.dataDir, &fs) // nothing is then free
	return fs
}

// sideDirs returns those of all the networks in the data directory. It follows no link.
func (s *Store) sideDirs() (dirs []string) {
	root := filepath.Join(s.dataDir, sideRoot)
	if info, err := os.Lstat(root); err != nil || !info.IsDir() {
		return nil
	}
	entries, _ := os.ReadDir(root)
	for _, e := range entries {
		if e.IsDir() {
			dirs = append(dirs, filepath.Join(root, e.Name()))
		}
	}
	return dirs
}

// inEachSideDir yields each name in every network, and then the next name.
func (s *Store) inEachSideDir(names []string, yield func(string) bool) bool {
	dirs := s.sideDirs()
	for _, name := range names {
		if slices.ContainsFunc(dirs, func(dir string) bool { return !yield(filepath.Join(dir, name)) }) {
			return false
		}
	}
	return true
}

func historyOldestFirst() (names []string) {
	for age := historyFiles - 1; age >= 0; age-- {
		names = append(names, historyFile(age))
	}
	return names
}

// spareHistory yields what gives way to a record.
func (s *Store) spareHistory(yield func(string) bool) { s.inEachSideDir(historyOldestFirst(), yield) }

// spareState yields what gives way to a reservation, the least missed first. A record
// that names an address with no file stays, since it alone may keep that from a second pod.
// So does one that names another machine, which alone keeps this one from freeing the address.
func (s *Store) spareState(yield func(string) bool) {
	files := append(historyOldestFirst(), stagedName, FollowedNote, observedName, failedLookName, walkedName, peersName, indexName,
		string(Reclaiming), string(Collecting), string(TearingDown),
		countersName, stickyName, coolingName, settingsName)
	if !s.inEachSideDir(files, yield) {
		return
	}
	for _, dir := range s.sideDirs() {
		network := Store{dataDir: s.dataDir, network: Network(filepath.Base(dir))}
		if !network.boundRecords(yield) || !yield(filepath.Join(dir, recordsName)) || !yield(dir) {
			return
		}
	}
	yield(filepath.Join(s.dataDir, sideRoot))
}

func (s *Store) boundRecords(yield func(string) bool) bool {
	side := s.side()
	defer side.close()
	d := side.recordsDir(false)
	if d == nil {
		return true
	}
	names, _ := d.names()
	here := ThisMachine()
	return !slices.ContainsFunc(names, func(name string) bool {
		data, _, _ := d.read(name, maxRecord)
		record := decodeRecord(data)
		isNeeded := record != nil && (slices.ContainsFunc(record.Addresses(), func(a netip.Addr) bool { return !s.Has(a) }) ||
			(record.NetNS.Machine.Known() && record.NetNS.Machine != here))
		return !isNeeded && !yield(filepath.Join(d.path, name))
	})
}

// letGo closes the side state, since a file that is open takes up room after its removal.
func (tx *Tx) letGo() {
	x := tx.loadIndex()
	x.close()
	x.valid = false
	tx.side.close()
	tx.side.closed = false
}
