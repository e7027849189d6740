//go:build e2e

// Package e2e tests the binaries on real containerd, Kubernetes and systemd. Each
// test has a node of its own in private namespaces, with no route out.
package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestMain(m *testing.M) {
	if guestPhase() != "" { // the whole virtual machine is the test's own
		os.Exit(m.Run())
	}
	if os.Getenv(clusterVar) != "" {
		runClusterByHand()
	}
	MainInShards(m, "TestControlPlaneChanges", "TestPlannedChanges", "TestAdminsAtRandom", "TestAdminsAtRandomBesideDevices",
		"TestOnDebiansKernel", "TestChartWithSharedRanges", "TestFleet", "TestSharedRanges")
}

// machine is a set of namespaces with a disk that outlives them.
type machine struct {
	t       testing.TB
	dir     string
	cgroups []string
	unshare *exec.Cmd
	// initPID and anchorPID are as the test sees them.
	initPID, anchorPID int
}

func newMachine(t testing.TB) *machine {
	t.Helper()
	dir, err := os.MkdirTemp("", "node")
	Must(t, err)
	m := &machine{t: t, dir: dir}
	if guestPhase() != "" {
		m.anchorPID = 1
		return m
	}
	t.Cleanup(func() {
		m.halt()
		if t.Failed() {
			logs, _ := filepath.Glob(dir + "/*.log")
			logs = slices.DeleteFunc(logs, func(log string) bool { return strings.HasSuffix(log, "/etcd.log") })
			t.Log(Run(t, exec.Command("tail", append([]string{"-v", "-n", "8", os.DevNull}, logs...)...)))
		}
		Must(t, os.RemoveAll(dir))
	})
	m.boot()
	return m
}

// eventually retries check until it passes.
func eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		err := check()
		if err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal("waiting for ", what, ": ", err)
		}
	}
}

// makeCgroups nests under the test's own groups, so that their limits still apply.
func (m *machine) makeCgroups() {
	own, err := os.ReadFile("/proc/self/cgroup")
	Must(m.t, err)
	lines := strings.Fields(string(own))
	m.cgroups = nil
	for _, line := range lines {
		f := strings.SplitN(line, ":", 3)
		parent := filepath.Join("/sys/fs/cgroup", strings.TrimPrefix(f[1], "name="), f[2])
		if len(lines) == 1 && f[2] != "/" {
			parent = filepath.Dir(parent) // on v2, a group with processes hands down no controller
		} else if len(lines) > 1 && f[1] == "" {
			parent = filepath.Join("/sys/fs/cgroup/unified", f[2])
		}
		group := filepath.Join(parent, "ipam-"+filepath.Base(m.dir))
		Must(m.t, os.Mkdir(group, 0o755))
		m.cgroups = append(m.cgroups, group)
		if f[1] == "cpuset" {
			for _, name := range []string{"/cpuset.cpus", "/cpuset.mems"} {
				value, err := os.ReadFile(parent + name)
				Must(m.t, errors.Join(err, os.WriteFile(group+name, value, 0o644)))
			}
		}
	}
}

// inCgroups returns a command that joins the machine's groups first, as runc needs.
func (m *machine) inCgroups(args ...string) *exec.Cmd {
	const join = `for g in $GROUPS_TO_JOIN; do [ -d $g/init ] && g=$g/init; echo $$ >$g/cgroup.procs; done; exec "$@"`
	cmd := exec.Command("sh", append([]string{"-c", join, "sh"}, args...)...)
	cmd.Env = append(os.Environ(), "GROUPS_TO_JOIN="+strings.Join(m.cgroups, " "), "NODE="+m.dir, "TESTBED_ROLE=",
		"KUBECONFIG="+m.dir+"/kubeconfig", "KUBECACHEDIR="+m.dir+"/kubecache",
		"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:"+Root()+"/.tools:"+Root()+"/bin:"+Root()+"/.tools/kube/bin:"+Root()+"/.tools/conda/bin:"+os.Getenv("PATH"))
	return cmd
}

func (m *machine) boot() {
	m.t.Helper()
	m.makeCgroups()
	log, err := os.Create(m.dir + "/init.log")
	Must(m.t, err)
	defer log.Close()
	m.unshare = m.inCgroups("unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--mount-proc", "--kill-child", Root()+"/e2e/init.sh", m.dir)
	m.unshare.Stdout, m.unshare.Stderr = log, log
	Must(m.t, m.unshare.Start())
	eventually(m.t, "the node to boot", func() error { return os.Remove(m.dir + "/booted") })
	m.initPID = m.childOf(m.unshare.Process.Pid)
	m.anchorPID = m.childOf(m.initPID)
}

func (m *machine) childOf(pid int) (child int) {
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/children", pid, pid))
	Must(m.t, err)
	_, err = fmt.Sscan(string(children), &child)
	Must(m.t, err)
	return child
}

// halt is a power-off: the end of a PID namespace's init ends all in it.
func (m *machine) halt() {
	if m.initPID != 0 {
		Must(m.t, unix.Kill(m.initPID, unix.SIGKILL))
		_ = m.unshare.Wait() // it reports the kill
		m.initPID = 0
	}
	for _, group := range m.cgroups {
		eventually(m.t, "the removal of "+group, func() error {
			var dirs []string
			err := filepath.WalkDir(group, func(path string, e fs.DirEntry, err error) error {
				if err == nil && e.IsDir() {
					dirs = append(dirs, path)
				}
				return err
			})
			for _, dir := range slices.Backward(dirs) {
				err = errors.Join(err, unix.Rmdir(dir))
			}
			return err
		})
	}
	m.cgroups = nil
}

// command returns a command that runs on the machine.
func (m *machine) command(args ...string) *exec.Cmd {
	if guestPhase() != "" {
		return m.inCgroups(args...)
	}
	return m.inCgroups(append([]string{"nsenter", "--target", fmt.Sprint(m.anchorPID), "--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup"}, args...)...)
}

// try runs a script on the machine. It may be called from any goroutine.
//
// Every command of a pipe must succeed, so none may end in grep -q or head: a writer
// that is not done by then fails. bash goes on after a command with a ! before it,
// so that is a check only at a script's end.
func (m *machine) try(script string) (string, error) {
	out, err := TryRun(m.command("bash", "-euo", "pipefail", "-c", script))
	if err != nil || out.Status != 0 {
		return out.Stdout, errors.Join(err, fmt.Errorf("%s: %v", script, out))
	}
	return strings.TrimSpace(out.Stdout), nil
}

// sh runs a script that must succeed.
func (m *machine) sh(script string) string {
	m.t.Helper()
	out, err := m.try(script)
	Must(m.t, err)
	return out
}

// await runs a script until it succeeds.
func (m *machine) await(script string) (out string) {
	m.t.Helper()
	eventually(m.t, "a script", func() (err error) { out, err = m.try(script); return err })
	return out
}

// awaitNone runs a command until it succeeds and prints none of the words.
func (m *machine) awaitNone(command string, words ...string) {
	m.t.Helper()
	m.await("printed=$(" + command + "); ! grep -wF -e " + strings.Join(words, " -e ") + ` <<<"$printed"`)
}

// lacks runs a command, which must succeed and print none of the texts.
func (m *machine) lacks(command string, texts ...string) {
	m.t.Helper()
	printed := m.sh(command)
	for _, text := range texts {
		if strings.Contains(printed, text) {
			m.t.Fatalf("%s has printed %q:\n%s", command, text, printed)
		}
	}
}

// daemon starts a command line and returns its PID on the machine.
func (m *machine) daemon(name, line string) string {
	m.t.Helper()
	return m.sh(fmt.Sprintf(`setsid %s </dev/null >>$NODE/%s.log 2>&1 & echo $!`, line, name))
}

// kill returns once the machine's processes with these IDs are gone.
func (m *machine) kill(pids ...string) {
	m.t.Helper()
	m.sh(`for p in ` + strings.Join(pids, " ") + `; do kill -9 $p 2>/dev/null || true; done
		for p in ` + strings.Join(pids, " ") + `; do while grep -qs '^State:.[^Z]' /proc/$p/task/*/status; do sleep 0.02; done; done`)
}

// path turns a path on the machine into one that the test can open.
func (m *machine) path(path string) string { return fmt.Sprint("/proc/", m.anchorPID, "/root", path) }

// write replaces a file by rename.
func (m *machine) write(path, text string) {
	m.t.Helper()
	staged := m.path(filepath.Dir(path) + "/.staged")
	Must(m.t, errors.Join(os.MkdirAll(filepath.Dir(staged), 0o755), os.WriteFile(staged, []byte(text), 0o755), os.Rename(staged, m.path(path))))
}

func (m *machine) startSystemd() {
	m.t.Helper()
	Must(m.t, unix.Kill(m.initPID, unix.SIGUSR1))
	m.await("systemctl is-active node.target")
}
