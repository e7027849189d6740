package main_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// sideFiles returns the size of each file of a data directory's side state.
func sideFiles(t *testing.T, dataDir string) map[string]int64 {
	t.Helper()
	sizes := map[string]int64{}
	Must(t, filepath.Walk(dataDir+"/.ipam-local", func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() && info.Size() > 0 {
			sizes[path] = info.Size()
		}
		return err
	}))
	return sizes
}

func TestHistoryShrinksOnlyToASizeThatIsSet(t *testing.T) {
	for name, next := range map[string]func(t *testing.T, n Network, defaults string) Network{
		"a typo in the defaults": func(t *testing.T, n Network, defaults string) Network {
			WriteFile(t, defaults, `{"history": "64MiB",}`)
			return n
		},
		"an ipam object without the key": func(t *testing.T, n Network, defaults string) Network {
			Must(t, os.Remove(defaults))
			return n.With(`"subnet":"10.1.0.0/24"`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			defaults, n := NodeDefaults(t, `{"history": "64MiB"}`), NewNetwork(t, small)
			n.Add(t, "first", nil)
			for _, file := range []string{"history", "history.1", "history.2", "history.3", "history.4", "history.5"} {
				WriteFile(t, n.SideDir()+"/"+file, "ipam-local history 1")
				Must(t, os.Truncate(n.SideDir()+"/"+file, 7<<20))
			}
			logSize := func() (mib int64) {
				for path, size := range sideFiles(t, n.DataDir) {
					if strings.Contains(filepath.Base(path), "history") {
						mib += size >> 20
					}
				}
				return mib
			}
			n = next(t, n, defaults)
			addDead(t, n, "second")
			n.Del(t, "first")
			Run(t, n.Collector("--no-runtime", "--grace=0s"))
			Equal(t, "MiB of history", logSize(), 42)
			n.With(small+`,"history":"16MiB"`).Add(t, "third", nil)
			Equal(t, "MiB once it is set smaller", logSize(), 14)
		})
	}
}

// Hard links keep the blocks, as a snapshot does.
func TestFullDiskOnWhichRemovingFreesNothing(t *testing.T) {
	disk := Tmpfs(t, "size=512k")
	n := Network{Binary: Plugin, Name: "net", Version: "1.0.0", DataDir: disk + "/networks", IPAM: small}
	for _, name := range []string{"other", "net"} {
		n.Name = name
		n.Add(t, "a", NewNetNS(t))
		n.Add(t, "b", nil)
		n.Del(t, "b")
	}
	before := sideFiles(t, n.DataDir)
	for path := range before {
		Must(t, os.Link(path, disk+"/snapshot"+strings.ReplaceAll(path[len(disk):], "/", "-")))
	}
	exhaust(t, disk, make([]byte, 4096))
	for range 5 {
		refused(t, n.Call(Add, "new", nil), 5, "no space left")
	}
	Equal(t, "side files that are gone", len(before)-len(sideFiles(t, n.DataDir)), 1)
}

func TestFileWithHalfAnID(t *testing.T) {
	const uuid = "0b7e3c1a-52f4-4d0e-9a41-6f1d2c3b4a59"
	n := NewNetwork(t, `"subnet":"10.0.0.0/28"`)
	addDead(t, n, "recorded")
	Must(t, os.Truncate(n.Dir()+"/10.0.0.2", 6))
	for i, text := range []string{ID("a")[:32], "default-" + ID("b")[:20], uuid[:24], "aabbcc001122", "reserved-20261229"} {
		n.Write(t, fmt.Sprint("10.0.0.", 3+i), text)
	}
	n.Backdate(t)
	NewBootID(t)
	report := RunReport(t, n.Collector("--no-runtime"))
	Equal(t, "what an admin has written, in "+report.String(), n.Reserved(t), "10.0.0.6 10.0.0.7")
}

func TestDELOnAReadOnlyDisk(t *testing.T) {
	n, ns := Network{Binary: Plugin, Name: "net", Version: "1.1.0", DataDir: Tmpfs(t, ""), IPAM: single}, NewNetNS(t)
	n.Add(t, "a", ns)
	ns.Destroy()
	Must(t, unix.Mount("", n.DataDir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	n.Using(HostLocal).Del(t, "a")
	n.Del(t, "a")
	Must(t, unix.Mount("", n.DataDir, "", unix.MS_REMOUNT|unix.MS_BIND, ""))
	collectorKeeps(t, n, "leaked/released")
}
