// Package testbed gives the tests, the benchmarks and the demo a machine of their
// own: private namespaces, the real binaries, sandboxes, and injected faults.
package testbed

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
)

// T is the part of testing.TB that the demo can also provide.
type T interface {
	Helper()
	Fatal(args ...any)
	Cleanup(func())
	TempDir() string
}

// Must ends the test if err is set.
func Must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Tests move threads into other namespaces, and /proc/PID must go on showing ours.
func init() { runtime.LockOSThread() }

// The program runs itself again in these roles.
const (
	roleVar   = "TESTBED_ROLE"
	rootVar   = "TESTBED_ROOT"
	roleInit  = "init"
	roleMain  = "main"
	rolePause = "pause"
)

// Main builds the binaries, and then runs the program again as root of private
// mount, network and PID namespaces, where it calls run and exits. The default
// paths there are empty, and all that it starts ends with it.
func Main(run func() int) {
	var (
		status int
		err    error
	)
	switch os.Getenv(roleVar) {
	case roleMain:
		status = run()
	case rolePause:
		for {
			_ = unix.Pause()
		}
	case roleInit:
		status, err = beInit()
	default:
		if err = build(); err == nil {
			status, err = isolate(os.Stdout, os.Stderr)
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testbed:", err)
		status = 1
	}
	os.Exit(status)
}

func self(role string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Args[0], _ = os.Executable() // the fuzzer starts its workers by this name
	cmd.Env = append(os.Environ(), roleVar+"="+role)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}

// isolate runs this program again in namespaces of its own, with more arguments, and returns its exit status.
func isolate(stdout, stderr io.Writer, args ...string) (int, error) {
	runtime.LockOSThread() // the child is killed when the thread that started it ends
	defer runtime.UnlockOSThread()
	tmp, err := os.MkdirTemp("", "ipam")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(tmp)
	cmd := self(roleInit)
	cmd.Args = append(cmd.Args, args...)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	cmd.Env = append(cmd.Env, "TMPDIR="+tmp, "CONTAINER_RUNTIME_ENDPOINT=", "CRI_CONFIG_FILE=",
		"GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID,
		Pdeathsig: unix.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err = cmd.Start(); err == nil {
		passSignalsTo(cmd.Process)
		err = cmd.Wait()
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode(), nil
	} else if err != nil {
		return 0, fmt.Errorf("make private namespaces (this takes root, or unprivileged user namespaces): %w", err)
	}
	return 0, nil
}

// passSignalsTo lets the innermost process decide what an interrupt means, so that the others live to clean up.
func passSignalsTo(p *os.Process) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP)
	go func() {
		for s := range signals {
			_ = p.Signal(s) // it may have ended
		}
	}()
}

func beInit() (int, error) {
	if os.Getpid() != 1 {
		return 0, errors.New(roleVar + " is set outside the private namespaces")
	}
	if err := furnish(); err != nil {
		return 0, fmt.Errorf(
			"set up the private namespaces (this takes root, or unrestricted user namespaces): %w", err)
	}
	cmd := self(roleMain)
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	passSignalsTo(cmd.Process)
	for {
		var status unix.WaitStatus
		if pid, _ := unix.Wait4(-1, &status, 0, nil); pid == cmd.Process.Pid {
			return status.ExitStatus(), nil
		}
	}
}

func furnish() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	usual := []string{"/run", "/var/lib", "/var/snap", "/etc/cni", "/opt/cni"}
	for _, dir := range slices.Concat(usual, platform.BinDirs(), platform.ConfDirs()) {
		if err := hide(dir, Root(), os.TempDir(), filepath.Dir(os.Args[0])); err != nil {
			return fmt.Errorf("hide %s: %w", dir, err)
		}
	}
	if err := unix.Mount(os.DevNull, "/etc/crictl.yaml", "", unix.MS_BIND, ""); err != nil &&
		!errors.Is(err, unix.ENOENT) {
		return err
	}
	return errors.Join(
		os.MkdirAll(pinDir, 0o755),
		reboot(),
		unix.Mount(bootIDFile, "/proc/sys/kernel/random/boot_id", "", unix.MS_BIND, ""),
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}),
		// ipam-gc takes a container with no network for one that has only been given a node's files.
		netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "node0", TxQLen: -1}}),
	)
}

// hide mounts an empty tmpfs on dir, and brings back those of keep that were in it.
func hide(dir string, keep ...string) error {
	kept := map[string]*os.File{}
	for _, path := range keep {
		if strings.HasPrefix(path, dir+"/") {
			f, err := os.Open(path)
			if err != nil {
				return err
			}
			defer f.Close()
			kept[path] = f
		}
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755"); err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	for path, f := range kept {
		if err := errors.Join(os.MkdirAll(path, 0o755),
			unix.Mount(fmt.Sprint("/proc/self/fd/", f.Fd()), path, "", unix.MS_BIND|unix.MS_REC, "")); err != nil {
			return err
		}
	}
	return nil
}

// Shadow lets a test make entries in dir, such as /etc/cni, which the machine may lack and must not get.
// Until the test ends, dir is a tmpfs with a link to each of the machine's entries but those hidden.
func Shadow(t T, dir string, hidden ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	Must(t, err)
	own := t.TempDir()
	Must(t, errors.Join(unix.Mount("tmpfs", own, "tmpfs", 0, "mode=755"), os.Mkdir(own+"/.machine", 0o755)))
	Must(t, unix.Mount(dir, own+"/.machine", "", unix.MS_BIND|unix.MS_REC, ""))
	for _, e := range entries {
		if target, _ := os.Readlink(filepath.Join(dir, e.Name())); !slices.Contains(hidden, e.Name()) {
			Must(t, os.Symlink(cmp.Or(target, ".machine/"+e.Name()), filepath.Join(own, e.Name())))
		}
	}
	Must(t, unix.Mount(own, dir, "", unix.MS_MOVE, ""))
	t.Cleanup(func() { Must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

// NodeDefaults gives the node a defaults file until the test ends, and returns its path.
func NodeDefaults(t T, text string) string {
	t.Helper()
	Shadow(t, "/etc", "cni")
	WriteFile(t, netconf.DefaultsFile, text)
	return netconf.DefaultsFile
}

const bootIDFile = "/run/boot_id"

// SameBoot starts a script that has mounted a /proc of its own, which hides the testbed's boot ID.
const SameBoot = "mount --bind " + bootIDFile + " /proc/sys/kernel/random/boot_id && "

func reboot() error {
	id, err := os.ReadFile("/proc/sys/kernel/random/uuid")
	return errors.Join(err, os.WriteFile(bootIDFile, id, 0o644))
}

// NewBootID makes every process started from now on see a new boot.
func NewBootID(t T) { t.Helper(); Must(t, reboot()) }

// Tmpfs returns a new filesystem with the given mount options.
func Tmpfs(t T, options string) string {
	t.Helper()
	dir := t.TempDir()
	Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, options))
	t.Cleanup(func() { Must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}
