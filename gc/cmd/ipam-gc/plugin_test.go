package main_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func copyBinary(t *testing.T, b Binary, to string) {
	t.Helper()
	Must(t, errors.Join(os.WriteFile(to+".copy", []byte(read(t, b.Path())), 0o755), os.Rename(to+".copy", to)))
}

// listing describes every file by what disable must restore.
func listing(t *testing.T, dir string) (text string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	Must(t, err)
	for _, e := range entries {
		var st unix.Stat_t
		Must(t, unix.Lstat(filepath.Join(dir, e.Name()), &st))
		text += fmt.Sprintln(e.Name(), st.Ino, st.Mode, st.Size, st.Mtim)
	}
	return text
}

func pluginCommand(dir, action string) *exec.Cmd {
	return exec.Command(Collector.Path(), "plugin", action, "--cni-bin-dir", dir)
}

func TestEnableAndDisable(t *testing.T) {
	for name, arrange := range map[string]func(dir string){
		"a file": func(dir string) { copyBinary(t, HostLocal, dir+"/host-local") },
		"a link, as on k3s": func(dir string) {
			copyBinary(t, HostLocal, dir+"/cni")
			Must(t, os.Symlink("cni", dir+"/host-local"))
		},
		"nothing": func(string) {},
	} {
		dir := t.TempDir()
		arrange(dir)
		before := listing(t, dir)
		for range 2 {
			Contains(t, name+Run(t, pluginCommand(dir, "enable")).String(), "exit 0", "host-local is ipam-local 1.")
		}
		Equal(t, name+": ours", read(t, dir+"/host-local") == read(t, Plugin.Path()), true)
		for range 2 {
			Equal(t, name+": status", Run(t, pluginCommand(dir, "disable")).Status, 0)
			Equal(t, name, listing(t, dir), before)
		}
	}
}

func TestStatusKnowsTheCooldownBeforeOurFirstADD(t *testing.T) {
	n, bin, conf := NewNetwork(t, subnet).Using(HostLocal).WithTop(`"type":"bridge"`), t.TempDir(), t.TempDir()
	Must(t, os.WriteFile(conf+"/net.conf", []byte(n.Config()), 0o644))
	copyBinary(t, HostLocal, bin+"/host-local")
	n.Add(t, "a", nil)
	list := func(command string) string {
		return Run(t, n.Collector(command, "--no-runtime", "--cni-bin-dir", bin, "--cni-conf-dir", conf)).Stdout
	}
	Contains(t, list("status"), "no cooldown")
	Run(t, pluginCommand(bin, "enable"))
	n.Using(Plugin).Del(t, "a")
	Contains(t, list("status"), "cooldown 30s (strict)")
	Contains(t, list("list"), "cooling")
}

func TestEnableKeepsTheNewerStockBinary(t *testing.T) {
	dir := t.TempDir()
	copyBinary(t, HostLocal, dir+"/host-local")
	Run(t, pluginCommand(dir, "enable"))
	copyBinary(t, Floor, dir+"/host-local") // an upgrade of the node
	Contains(t, Run(t, pluginCommand(dir, "status")).Stdout, "something has put it back")
	Run(t, pluginCommand(dir, "enable"))
	Run(t, pluginCommand(dir, "disable"))
	Equal(t, "the newer one is back", read(t, dir+"/host-local") == read(t, Floor.Path()), true)
}

func TestInstallMakesTheDirectory(t *testing.T) {
	dir := t.TempDir() + "/bin"
	Contains(t, Run(t, pluginCommand(dir, "install")).String(), "exit 0", "copied ipam-local into "+dir)
	Equal(t, "it is a copy", read(t, dir+"/ipam-local") == read(t, Plugin.Path()), true)
}

func TestEnableChecksTheNewBinaryFirst(t *testing.T) {
	dir := t.TempDir()
	copyBinary(t, HostLocal, dir+"/host-local")
	before := listing(t, dir)
	cmd := pluginCommand(dir, "enable")
	cmd.Env = append(os.Environ(), "IPAM_LOCAL_BINARY="+Bridge.Path())
	Contains(t, Run(t, cmd).String(), "exit 1", "nothing was replaced")
	Equal(t, "files", listing(t, dir), before)

	copyBinary(t, Plugin, dir+"/host-local")
	Contains(t, Run(t, pluginCommand(dir, "disable")).String(), "exit 1", "there is no host-local.stock")
}

func TestSwapSurvivesAKillAtEachStep(t *testing.T) {
	stock, ours := read(t, HostLocal.Path()), read(t, Plugin.Path())
	for _, action := range []string{"enable", "disable"} {
		at := 0
		for killed := true; killed; at++ {
			dir := t.TempDir()
			Must(t, os.WriteFile(dir+"/host-local", []byte(stock), 0o755))
			before := listing(t, dir)
			if action == "disable" {
				Run(t, pluginCommand(dir, "enable"))
			}
			changes := 0
			killed = Trace(t, pluginCommand(dir, action), dir, func(s Step) Fault {
				if strings.HasSuffix(s.Call, "linkat") || s.Call == "renameat" || s.Flags&unix.O_CREAT != 0 && s.Call == "openat" {
					changes++
					return Fault{Crash: changes == at+1}
				}
				return Fault{}
			}).Status != 0
			now := read(t, dir+"/host-local")
			Equal(t, "a whole plugin is in place", now == stock || now == ours, true)
			for _, again := range []string{action, "disable"} {
				Equal(t, again, Run(t, pluginCommand(dir, again)).Status, 0)
			}
			Equal(t, fmt.Sprint(action, " killed at ", at), listing(t, dir), before)
			Must(t, os.RemoveAll(dir))
		}
		Equal(t, "the trace saw the steps", at > 4, true)
	}
}

// agent is one that serves on the testbed's own loopback.
type agent struct {
	t   *testing.T
	cmd *exec.Cmd
}

func startAgent(t *testing.T, n Network, args ...string) agent {
	t.Helper()
	a := agent{t, n.Collector(append([]string{"agent", "--interval=20ms", "--listen=127.0.0.1:10382", now}, args...)...)}
	Must(t, a.cmd.Start())
	t.Cleanup(a.stop)
	return a
}

func (a agent) stop() { _, _ = a.cmd.Process.Signal(syscall.SIGTERM), a.cmd.Wait() }

// await returns the page once it has all the parts.
func (a agent) await(path string, parts ...string) (page string) {
	a.t.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if reply, err := http.Get("http://127.0.0.1:10382" + path); err == nil {
			body, _ := io.ReadAll(reply.Body)
			page = string(body)
			Must(a.t, reply.Body.Close())
		}
		if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(page, part) }) {
			break
		}
	}
	Contains(a.t, page, parts...)
	return page
}

func TestAgentModes(t *testing.T) {
	n, dir := NewNetwork(t, subnet), t.TempDir()
	copyBinary(t, HostLocal, dir+"/host-local")
	_, live := running(t, n, "secret-name")
	leak(t, n, "dead")
	start := func(mode string) agent {
		a := startAgent(t, n, "--mode="+mode, "--cni-bin-dir", dir, NewRuntime(t, live).Flag())
		a.await("/readyz", "ok\n")
		return a
	}
	const stock, ours = `ipam_gc_plugin_info{plugin="host-local"`, `ipam_gc_plugin_info{plugin="ipam-local",version="1.`
	node := func() string { return Fingerprint(t, n.DataDir) + Fingerprint(t, dir) }
	before, plugins := node(), listing(t, dir)

	a := start("observe")
	Equal(t, "a pod's name", strings.Contains(a.await("/metrics", `verdict="leaked"} 1`, stock, `mode="observe"`), "secret-name"), false)
	a.stop()
	Equal(t, "the node", node(), before)

	a = start("collect")
	a.await("/metrics", "ipam_gc_releases_total 1\n", stock)
	a.stop()

	a = start("replace")
	a.await("/metrics", ours, "ipam_gc_plugin_drifts_total 0\n")
	Must(t, os.Rename(dir+"/host-local.stock", dir+"/put-back"))
	Must(t, errors.Join(os.Link(dir+"/put-back", dir+"/host-local.stock"), os.Rename(dir+"/put-back", dir+"/host-local")))
	a.await("/metrics", ours, "ipam_gc_plugin_drifts_total 1\n", "ipam_gc_plugin_drift 0\n")
	a.stop()
	Contains(t, Run(t, pluginCommand(dir, "status")).Stdout, "is ipam-local", "kept there by the agent")

	start("observe").stop()
	Equal(t, "the plugins", listing(t, dir), plugins)
	// What an admin has enabled is not the agent's to take out.
	Run(t, pluginCommand(dir, "enable"))
	start("collect").await("/metrics", ours)
}

func TestAgentOutlivesRunsThatHangOrCrash(t *testing.T) {
	n := NewNetwork(t, subnet)
	leak(t, n, "dead")
	var signals atomic.Int32
	a := startAgent(t, n, "--mode=collect", "--run-timeout=2s", NewFaultyRuntime(t, "", func(ctx context.Context, method string) error {
		if method != "ListPodSandbox" {
			return nil
		}
		// The agent's only child is the run that is calling.
		children, _ := exec.Command("sh", "-c", `grep -l agent-ru[n] /proc/[0-9]*/cmdline | cut -d/ -f3`).Output()
		pid, _ := strconv.Atoi(strings.TrimSpace(string(children)))
		if turn := int(signals.Add(1)) - 1; turn < 2 && pid > 1 {
			return unix.Kill(pid, []unix.Signal{unix.SIGKILL, unix.SIGSTOP}[turn])
		}
		return nil
	}).Flag())
	a.await("/metrics", "ipam_gc_releases_total 1\n", "ipam_gc_last_run_success 1\n")
	a.await("/healthz", "ok\n")
	Equal(t, "it took a third run", signals.Load() > 2, true)
}

func TestAgentNamesTheMissingPodSetting(t *testing.T) {
	agent := []string{Collector.Path(), "agent", "--listen=127.0.0.1:0"}
	for setting, wrapper := range map[string][]string{
		"hostPID: true":                    {"unshare", "--pid", "--fork", "--mount-proc"},
		"hostNetwork: true":                {"unshare", "--net"},
		"securityContext.privileged: true": {"setpriv", "--bounding-set=-sys_admin"},
	} {
		Contains(t, Run(t, exec.Command(wrapper[0], append(wrapper[1:], agent...)...)).String(), "exit 1", "the pod needs "+setting+"\n")
	}
}

func TestCheckOfTheNode(t *testing.T) {
	n, configs, dir := NewNetwork(t, subnet+`,"exclude":["10.0.0.9"]`).Using(HostLocal).WithTop(`"type":"bridge"`), t.TempDir(), t.TempDir()
	WriteFile(t, configs+"/10-net.conf", n.Config())
	copyBinary(t, HostLocal, dir+"/host-local")
	Must(t, os.Symlink(Bridge.Path(), dir+"/bridge"))
	_, live := running(t, n, "live")
	check := func(runtime string) Outcome {
		return Run(t, n.Collector("check", runtime, "--cni-conf-dir", configs, "--cni-bin-dir", dir))
	}
	Contains(t, check("--runtime-endpoint=/run/none.sock").String(), "exit 1", "problem: nothing can be freed: the runtime at /run/none.sock")
	runtime := NewRuntime(t, live).Flag()
	out := check(runtime)
	Contains(t, out.String(), "exit 1", "found 2 problems", "host-local serves this config, and does not know exclude", "no collector has run")
	Equal(t, "the remedy", suggested(t, out.Stdout).Status, 0)
	Run(t, n.Collector(runtime))
	Contains(t, check(runtime).String(), "exit 0", "ok: network net is served by ipam-local, version 1.", "has room for its 1 pod", "a collector has run")

	WriteFile(t, configs+"/10-net.conf", n.Using(Plugin).Config())
	Contains(t, check(runtime).String(), "exit 1", "has no ipam-local", "ln -s "+Plugin.Path())
}
