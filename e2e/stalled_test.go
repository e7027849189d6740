//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// stall covers dir with a FUSE filesystem whose server never answers.
func stall(t testing.TB, dir string) {
	t.Helper()
	server, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	Must(t, err)
	Must(t, unix.Mount("stalled", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", server.Fd())))
	t.Cleanup(func() { Must(t, errors.Join(server.Close(), unix.Unmount(dir, unix.MNT_DETACH))) })
}

// inTime fails a command that hangs. Its limit is far above what any needs.
func inTime(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	limited := exec.Command("timeout", append([]string{"--signal=KILL", "60"}, cmd.Args...)...)
	limited.Env, limited.Stdin = cmd.Env, cmd.Stdin
	return Run(t, limited).String()
}

func TestPinOnAStalledFilesystem(t *testing.T) {
	dir := t.TempDir()
	own := NewNetwork(t, `"subnet":"10.1.0.0/30"`)
	own.Add(t, "behind-the-stall", NewNetNSAt(t, dir+"/pin"))
	own.DowngradeRecords(t)
	stall(t, dir)

	for _, format1 := range []bool{false, true} {
		for _, collect := range []bool{false, true} {
			n, ns := NewNetwork(t, `"subnet":"10.0.0.0/30","cooldown":0`), NewNetNS(t)
			if n.Add(t, "old", ns); format1 {
				n.DowngradeRecords(t)
			}
			if ns.Destroy(); collect {
				Contains(t, inTime(t, n.Collector("--no-runtime", now, "--timeout=2s")), "exit 0", "released 1")
			}
			Contains(t, inTime(t, n.Call(Add, "new", nil).Command()), "exit 0", "10.0.0.2")
		}
	}
	// The reservation that is for that very netns is kept.
	Contains(t, inTime(t, own.Collector("--no-runtime", now, "--timeout=10s")), "1 held")
}

func TestSIGTERMEndsALookThatHangs(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/30"`)
	n.Write(t, "10.0.0.2", Owned("leaked"))
	for message, timeout := range map[string]string{"stopped by a signal": "1h", "it was not done in time": "1s"} {
		// The walk's first step into a process stays unanswered, while all else goes on.
		out := Trace(t, n.Collector(NewRuntime(t).Flag(), "--network=net", "--timeout", timeout), "/proc/1/fd", func(s Step) Fault {
			if timeout == "1h" {
				process, err := strconv.Atoi(regexp.MustCompile(`Tgid:\s*(\d+)`).FindStringSubmatch(readFile(t, fmt.Sprint("/proc/", s.PID, "/status")))[1])
				Must(t, errors.Join(err, unix.Kill(process, syscall.SIGTERM)))
			}
			return Fault{Hang: true}
		})
		Contains(t, out.String(), "exit 1", message)
		Equal(t, "reserved", n.Reserved(t), "10.0.0.2")
	}
}
