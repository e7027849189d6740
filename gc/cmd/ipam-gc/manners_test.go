package main_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// Each script starts from the network "net" in $DATA, and a runtime that has web-1:
//
//	10.0.0.2, fd00::2  live, the pod web-1     10.0.0.3, fd00::3  leaked, job-1
//	10.0.0.4, fd00::4  cooling                 10.0.0.10          a placeholder
//	10.9.0.2           leaked, from an old range
func TestScripts(t *testing.T) {
	scripts, _ := filepath.Glob("testdata/*.txtar")
	Equal(t, "found scripts", len(scripts) > 0, true)
	for _, script := range scripts {
		t.Run(filepath.Base(script), func(t *testing.T) {
			n := NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/28"}],[{"subnet":"fd00::/64"}]],"cooldown":"1h","exclude":["10.0.0.14/31"]`)
			_, live := running(t, n, "web-1")
			leak(t, n, "job-1")
			leak(t, n, "done")
			n.Del(t, "done")
			n.Write(t, "10.0.0.10", "router")
			n.Write(t, "10.9.0.2", Owned("old"))
			socket := NewRuntime(t, live).Socket
			testscript.Run(t, testscript.Params{
				Files: []string{script},
				Setup: func(env *testscript.Env) error {
					env.Vars = append(env.Vars, "PATH="+BinDir()+":"+env.Getenv("PATH"), "DATA="+n.DataDir, "CONTAINER_RUNTIME_ENDPOINT="+socket,
						"WEB="+ID("web-1"), "SHORT_WEB="+ID("web-1")[:13], "SHORT_JOB="+ID("job-1")[:13], "GORACE=atexit_sleep_ms=0")
					return nil
				},
				Cmds: map[string]func(*testscript.TestScript, bool, []string){
					// exits STATUS COMMAND...
					"exits": func(ts *testscript.TestScript, _ bool, args []string) {
						got := 0
						if exit, ok := errors.AsType[*exec.ExitError](ts.Exec(args[1], args[2:]...)); ok {
							got = exit.ExitCode()
						}
						if fmt.Sprint(got) != args[0] {
							ts.Fatalf("exit status %d", got)
						}
					},
				},
			})
		})
	}
}

func TestHostileTextStaysText(t *testing.T) {
	n := NewNetwork(t, subnet)
	n.Write(t, "10.0.0.9", "\x1b[2J\u202e\xff\tx\r\n../../etc")
	add := n.Call(Add, "a", nil)
	add.Args = "K8S_POD_NAMESPACE=\"ns;K8S_POD_NAME=a\nfake line\x07"
	add.Must(t)
	odd := n
	odd.Name = "odd\"\n\xff"
	odd.Write(t, "10.1.0.2", "x")
	metrics := filepath.Join(t.TempDir(), "gc.prom")

	table := Run(t, n.Collector("--no-runtime", "--dry-run", "--metrics-file", metrics)).Stdout
	Contains(t, table, `\x1b[2J\u202e\xff\tx`, `"ns/a\nfake line\a`, `odd"\n\xff`)
	Equal(t, "lines", strings.Count(table, "\n"), 5)
	Equal(t, "raw escapes", strings.ContainsAny(table+Run(t, n.Collector("status", "--no-runtime")).Stdout, "\x1b\x07\t\u202e"), false)
	Equal(t, "pod", RunReport(t, n.Collector("list", "--no-runtime")).Findings[0].Pod.Name, "a\nfake line\x07")
	Contains(t, read(t, metrics), `network="odd\"\n`+"\ufffd\"")
}

// onTerminal runs cmd with a pseudo-terminal for both its outputs.
func onTerminal(t *testing.T, cmd *exec.Cmd, env ...string) string {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	Must(t, err)
	defer master.Close()
	Must(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, master.Fd(), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
	Equal(t, "errno", errno, 0)
	terminal := os.NewFile(fd, "terminal")
	cmd.Stdout, cmd.Stderr, cmd.Env = terminal, terminal, env
	Must(t, errors.Join(cmd.Start(), terminal.Close()))
	var out bytes.Buffer
	_, _ = io.Copy(&out, master) // ends with EIO
	Must(t, cmd.Wait())
	return out.String()
}

func TestColourAndProgressOnlyOnATerminal(t *testing.T) {
	n := NewNetwork(t, subnet)
	n.Write(t, "10.0.0.2", Owned("a"))
	const red = "\x1b[31m"
	slow := NewFaultyRuntime(t, "", func(context.Context, string) error { time.Sleep(500 * time.Millisecond); return nil })
	list := func() *exec.Cmd { return n.Collector("list", slow.Flag(), "--network=net") }
	Contains(t, onTerminal(t, list(), "TERM=xterm"), red+"leaked", ID("a")[:13]+" ", "asking what is alive")
	Equal(t, "colour with NO_COLOR", strings.Contains(onTerminal(t, list(), "NO_COLOR=1"), red), false)
	Equal(t, "escapes on a dumb terminal", strings.Contains(onTerminal(t, list(), "TERM=dumb"), "\x1b"), false)
	Equal(t, "escapes in a pipe", strings.ContainsAny(Run(t, list()).String(), "\x1b\r"), false)
}

func TestTooFewPrivileges(t *testing.T) {
	n := NewNetwork(t, subnet)
	running(t, n, "live")
	leak(t, n, "dead")
	n.Write(t, "10.0.0.9", "unreadable")
	Must(t, os.Chmod(n.Dir()+"/10.0.0.9", 0))
	Contains(t, withoutCapabilities(n.Collector("--no-runtime", now)), "exit 1", "too few privileges", "10.0.0.9: permission denied", "scan is incomplete")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.3 10.0.0.9")

	Must(t, os.Chmod(n.SideDir(), 0))
	history := withoutCapabilities(n.Collector("history"))
	Contains(t, history, "exit 1", "too few privileges")
	Equal(t, "claims that the log is empty: "+history, strings.Contains(history, "has no "), false)
}

func withoutCapabilities(cmd *exec.Cmd) string {
	done := make(chan string)
	go func() {
		runtime.LockOSThread() // for good: the thread cannot have its capabilities back
		for c := uintptr(0); unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0) == nil; c++ {
		}
		out, err := TryRun(cmd)
		done <- fmt.Sprint(out, err)
	}()
	return <-done
}

func TestStatusOfAFullRange(t *testing.T) {
	n, configs := NewNetwork(t, `"subnet":"10.0.0.0/30","cooldown":"1h"`), t.TempDir()
	// Either plugin may be installed under the name that this config has.
	Must(t, os.WriteFile(configs+"/10-net.conf", []byte(n.Using(HostLocal).Config()), 0o600))
	status := func() string { return Run(t, n.Collector("status", "--no-runtime", "--cni-conf-dir", configs)).Stdout }
	ns, _ := running(t, n, "a")
	Contains(t, status(), "cooldown 1h0m0s", "next: 1 in use, and none free")
	n.Del(t, "a")
	Contains(t, status(), "in use with no file: 1 of the used addresses (10.0.0.2: the address is on an interface")
	ns.Destroy()
	Contains(t, status(), "next: 1 cooling: the first is free in ")

	n.Using(HostLocal).Add(t, "b", nil)
	Contains(t, status(), "no cooldown, ranges from "+configs)
}
