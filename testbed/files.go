package testbed

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/store"
)

// Files returns the small regular files of the network's directory, by name.
func (n Network) Files(t T) map[string]string {
	t.Helper()
	files := map[string]string{}
	entries, err := os.ReadDir(n.Dir())
	if !errors.Is(err, fs.ErrNotExist) {
		Must(t, err)
	}
	for _, e := range entries {
		if info, err := e.Info(); err == nil && info.Mode().IsRegular() && info.Size() < 1<<20 {
			data, err := os.ReadFile(filepath.Join(n.Dir(), e.Name()))
			Must(t, err)
			files[e.Name()] = string(data)
		}
	}
	return files
}

// Reservations is those of Files that are named for an address.
func (n Network) Reservations(t T) map[string]string {
	t.Helper()
	files := n.Files(t)
	maps.DeleteFunc(files, func(name, _ string) bool { _, err := netip.ParseAddr(name); return err != nil })
	return files
}

// Reserved returns the reserved addresses in order, joined by spaces.
func (n Network) Reserved(t T) string {
	t.Helper()
	return strings.Join(slices.SortedFunc(maps.Keys(n.Reservations(t)), func(a, b string) int {
		return netip.MustParseAddr(a).Compare(netip.MustParseAddr(b))
	}), " ")
}

// Write puts a file in the network's directory, as host-local did an hour ago, or just
// after the boot if that was later.
func (n Network) Write(t T, name, content string) {
	t.Helper()
	path := filepath.Join(n.Dir(), name)
	Must(t, errors.Join(os.MkdirAll(n.Dir(), 0o755), os.WriteFile(path, []byte(content), 0o600),
		os.Chtimes(path, time.Time{}, earlierInThisBoot())))
}

func bootTime() time.Time {
	now := store.SystemClock()()
	return now.Wall.Add(-now.Uptime)
}

// earlierInThisBoot is always beyond the collector's default grace. On a machine that
// has only just booted, it waits until there is such a time.
func earlierInThisBoot() time.Time {
	const margin, pastGrace = 10 * time.Second, 125 * time.Second
	earliest := bootTime().Add(margin)
	time.Sleep(time.Until(earliest.Add(pastGrace)))
	return slices.MaxFunc([]time.Time{earliest, time.Now().Add(-time.Hour)}, time.Time.Compare)
}

// Backdate makes all the network's files older than this boot, by any clock.
func (n Network) Backdate(t T) {
	t.Helper()
	for name := range n.Files(t) {
		Must(t, os.Chtimes(filepath.Join(n.Dir(), name), time.Time{}, bootTime().AddDate(0, 0, -1)))
	}
}

// DowngradeRecords rewrites every record in format 1, which has no netns ID.
func (n Network) DowngradeRecords(t T) {
	t.Helper()
	paths, _ := filepath.Glob(n.SideDir() + "/records/*")
	for _, path := range paths {
		text, err := os.ReadFile(path)
		Must(t, err)
		newer := regexp.MustCompile(`(?m)^(ipam-local record|machine-id|hostname|from-cookie|has-nsid|nsid|host-link|adopted) .*\n`)
		body := newer.ReplaceAll(text, nil)
		sum := fnv.New64a()
		sum.Write(body)
		Must(t, os.WriteFile(path, fmt.Appendf(nil, "ipam-local record 1 %x\n%s", sum.Sum64(), body), 0o600))
	}
}

// Owned returns the content of the named pod's reservation file.
func Owned(pod string) string { return ID(pod) + "\r\neth0" }

// Junk fills the network's directory with all that should not be there. It takes
// the addresses prefix+"2" to prefix+"7", of which the first two are empty files.
func (n Network) Junk(t T, prefix string) {
	t.Helper()
	n.Write(t, prefix+"2", "")
	n.Write(t, prefix+"3", strings.Repeat("\x00", 70))
	n.Write(t, prefix+"4", "")
	n.Write(t, "last_reserved_ip.0", "\xff\xfegarbled")
	n.Write(t, "notes.txt", Owned("victim"))
	n.Write(t, prefix+"09", Owned("victim"))
	at := func(name string) string { return filepath.Join(n.Dir(), name) }
	Must(t, errors.Join(
		os.Truncate(at(prefix+"4"), 64<<30),
		os.Mkdir(at(prefix+"5"), 0o755), os.WriteFile(at(prefix+"5/inner"), []byte(Owned("victim")), 0o600),
		os.Symlink("notes.txt", at(prefix+"6")),
		unix.Mkfifo(at(prefix+"7"), 0o600), unix.Mkfifo(at("last_reserved_ip.1"), 0o600),
	))
}

// Fingerprint describes a whole tree, times included.
func Fingerprint(t T, root string) string {
	t.Helper()
	var b strings.Builder
	Must(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		err = errors.Join(err, unix.Lstat(path, &st))
		fmt.Fprintln(&b, path, st.Ino, st.Mode, st.Size, st.Mtim, st.Ctim)
		return err
	}))
	return b.String()
}

var (
	cursorName = regexp.MustCompile(`^last_reserved_ip\.\d+$`)
	wholeOwner = regexp.MustCompile(`^[\w.-]+\r\n[\w.-]+$`)
)

// CheckWhole fails unless the directory holds only whole files of host-local's.
func (n Network) CheckWhole(t T) {
	t.Helper()
	for name, content := range n.Files(t) {
		_, notAddr := netip.ParseAddr(name)
		_, notCursor := netip.ParseAddr(content)
		whole := (name == "lock" && content == "") || (cursorName.MatchString(name) && notCursor == nil) ||
			(notAddr == nil && wholeOwner.MatchString(content))
		if !whole {
			t.Fatal(fmt.Sprintf("torn or stray file %s: %q", name, content))
		}
	}
}

// Check is the invariant that holds after every test: whatever the side state is,
// the store's answers agree with the files.
func (n Network) Check(t T) {
	t.Helper()
	s, err := store.Open(n.DataDir, store.Network(n.Name), store.SystemClock())
	Must(t, err)
	Must(t, CheckStore(s))
}

// CheckStore is Network.Check for a store with a clock of its own.
func CheckStore(s *store.Store) error {
	snap, err := s.Snapshot(context.Background())
	if err != nil || !snap.Exists {
		return err
	}
	taken := map[netip.Addr]bool{}
	for _, r := range snap.Reservations {
		taken[r.Addr] = true
	}
	return s.Update(context.Background(), time.Minute, func(tx *store.Tx) error {
		checkedTo := netip.Addr{}
		for _, r := range snap.Reservations {
			if checkedTo.Less(r.Addr) {
				if checkedTo, err = tx.TakenThrough(r.Addr); err != nil || !checkedTo.IsValid() {
					return fmt.Errorf("%s is reserved, and the store calls it free (%w)", r.Addr, err)
				}
				for a := r.Addr; a.IsValid() && !checkedTo.Less(a); a = a.Next() {
					if !taken[a] {
						return fmt.Errorf("%s is free, and the store calls it taken", a)
					}
				}
			}
			if r.Owner.ID == "" {
				continue
			}
			owned, err := tx.Owned(r.Owner)
			if err != nil || !slices.ContainsFunc(owned, r.Same) {
				return fmt.Errorf("the store does not find %s under its owner (%w)", r.Addr, err)
			}
		}
		return nil
	})
}

// AwaitFile reports whether a file appears within limit.
func AwaitFile(path string, limit time.Duration) bool {
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if _, err := os.Stat(path); err == nil {
			return true
		}
	}
	return false
}
