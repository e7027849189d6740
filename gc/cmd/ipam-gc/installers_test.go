package main_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestFragmentIsNeverKeptOrPutBack(t *testing.T) {
	stock := read(t, HostLocal.Path())
	for _, size := range []int{0, 100_000, len(stock) - 20_000} {
		dir := t.TempDir()
		cutShort := func() { Must(t, os.WriteFile(dir+"/host-local", []byte(stock[:size]), 0o755)) }
		copyBinary(t, HostLocal, dir+"/host-local")
		for _, actions := range [][]string{{"enable", "disable"}, {"disable"}} {
			Run(t, pluginCommand(dir, "enable"))
			cutShort()
			for _, action := range actions {
				Equal(t, action, Run(t, pluginCommand(dir, action)).Status, 0)
			}
			Equal(t, "stock is back", read(t, dir+"/host-local") == stock, true)
		}

		cutShort()
		Equal(t, "enable with no good stock", Run(t, pluginCommand(dir, "enable")).Status, 0)
		Contains(t, Run(t, pluginCommand(dir, "disable")).String(), "exit 1", "install the CNI plugins again")
		Equal(t, "ours stays", read(t, dir+"/host-local") == read(t, Plugin.Path()), true)
	}
}

func TestK3sPrunesTheKeptLinksTarget(t *testing.T) {
	for _, newer := range []bool{true, false} {
		data := t.TempDir()
		dir := data + "/cni"
		install := func(hash string) {
			Must(t, os.MkdirAll(data+"/"+hash+"/bin", 0o755))
			copyBinary(t, HostLocal, data+"/"+hash+"/bin/cni")
		}
		install("old")
		Must(t, errors.Join(os.Mkdir(dir, 0o755), os.Symlink(data+"/old/bin/cni", dir+"/host-local")))
		Run(t, pluginCommand(dir, "enable"))
		Must(t, os.RemoveAll(data+"/old"))
		want, outcome := Plugin, []string{"exit 1", "host-local.stock does not run"}
		if newer {
			install("new")
			want, outcome = HostLocal, []string{"exit 0"}
		}
		Contains(t, Run(t, pluginCommand(dir, "disable")).String(), outcome...)
		Equal(t, "host-local is "+string(want), read(t, dir+"/host-local") == read(t, want.Path()), true)
	}
}

func TestDisableOnK3sBeforeTheOldVersionIsPruned(t *testing.T) {
	data := t.TempDir()
	for _, hash := range []string{"old", "new"} {
		Must(t, os.MkdirAll(data+"/"+hash+"/bin", 0o755))
		copyBinary(t, HostLocal, data+"/"+hash+"/bin/cni")
	}
	dir := data + "/cni"
	Must(t, errors.Join(os.Mkdir(dir, 0o755), os.Symlink(data+"/old/bin/cni", dir+"/host-local"), os.Symlink(data+"/new", data+"/current")))
	for _, action := range []string{"enable", "disable"} {
		Equal(t, action, Run(t, pluginCommand(dir, action)).Status, 0)
	}
	Must(t, os.RemoveAll(data+"/old"))
	Equal(t, "host-local is stock", read(t, dir+"/host-local") == read(t, HostLocal.Path()), true)
}

// Each installer puts a newer stock binary in place at each step of ours. It must be what disable leaves.
func TestSwapRacedByInstallers(t *testing.T) {
	packed, newer := t.TempDir(), read(t, Floor.Path())
	copyBinary(t, Floor, packed+"/host-local")
	for _, installer := range []string{
		`cp $NEW .`, `install $NEW .`, `tar -C ${NEW%/*} -c host-local | tar -x`, `cp $NEW next; mv next host-local`, `ln -sf $NEW host-local`,
	} {
		for _, action := range []string{"enable", "disable"} {
			for at, raced := 0, true; raced; at++ {
				dir, changes := t.TempDir(), 0
				copyBinary(t, HostLocal, dir+"/host-local")
				if raced = false; action == "disable" {
					Run(t, pluginCommand(dir, "enable"))
				}
				Trace(t, pluginCommand(dir, action), dir, func(s Step) Fault {
					if s.Call == "linkat" || strings.HasPrefix(s.Call, "renameat") {
						if changes++; changes == at+1 {
							cmd := exec.Command("sh", "-ec", installer)
							cmd.Dir, cmd.Env, raced = dir, append(os.Environ(), "NEW="+packed+"/host-local"), true
							Equal(t, installer, Run(t, cmd).String(), "exit 0\n")
						}
					}
					return Fault{}
				})
				Equal(t, "disable", Run(t, pluginCommand(dir, "disable")).Status, 0)
				Equal(t, fmt.Sprint(installer, " at step ", at, " of ", action, " has lasted"), read(t, dir+"/host-local") == newer, raced)
				Equal(t, "the trace saw the steps", raced || at > 1, true)
				Must(t, os.RemoveAll(dir))
			}
		}
	}
}

func TestPluginDirsOfOpenShiftAndGKE(t *testing.T) {
	UseDefaultPaths(t)
	Shadow(t, "/home", "kubernetes")
	for _, dir := range []string{"/home/kubernetes/bin", "/var/lib/cni/bin"} {
		Must(t, os.MkdirAll(dir, 0o755))
		copyBinary(t, HostLocal, dir+"/host-local")
		Contains(t, Run(t, exec.Command(Collector.Path(), "plugin", "enable")).String(), "exit 0", dir+"/host-local is ipam-local")
	}
}

func TestCopyThatMultusRunsFirst(t *testing.T) {
	UseDefaultPaths(t)
	configs, own := t.TempDir(), t.TempDir()
	WriteFile(t, configs+"/00-multus.conf", `{"name":"multus","type":"multus","binDir":"`+own+`"}`)
	Must(t, os.MkdirAll("/var/lib/cni/bin", 0o755))
	copyBinary(t, HostLocal, "/var/lib/cni/bin/host-local")
	copyBinary(t, HostLocal, own+"/host-local")
	plugin := func(action string) string {
		return Run(t, exec.Command(Collector.Path(), "plugin", action, "--cni-conf-dir", configs)).Stdout
	}
	Contains(t, plugin("enable"), "/var/lib/cni/bin/host-local is ipam-local", "under Multus, "+own+"/host-local is ipam-local")
	copyBinary(t, HostLocal, own+"/host-local")
	Contains(t, plugin("status"), "something has put it back")
	Equal(t, "stock binaries", strings.Count(plugin("disable"), "is stock host-local"), 2)
}

// Only the machine's own netns has that setting, and the testbed's first process is not the machine's.
func TestAgentOnTalos(t *testing.T) {
	const talos = `mount -t tmpfs none /proc/sys/net/core; touch /proc/sys/net/core/netdev_max_backlog; exec timeout 1 "$@"`
	agent := exec.Command("unshare", "--mount", "sh", "-ec", talos, "sh", Collector.Path(), "agent", "--listen=127.0.0.1:0", NewRuntime(t).Flag())
	Contains(t, Run(t, agent).String(), "exit 124", "serving on")
}

func TestNoStoreIsMadeThatNothingUses(t *testing.T) {
	const config = `{"name":"antrea","plugins":[{"type":"bridge","ipam":{"type":"host-local"}}]}`
	gc := stockNode(t, "/run/antrea/cni/networks", "antrea", "10.10.0.2", "")
	ns := NewNetNS(t)
	ns.Plug("10.10.0.2")
	CacheEntry{Network: "antrea", ID: ID("pod"), Namespace: "default", Pod: "pod", NetNS: ns.Path, Config: config, Addrs: []string{"10.10.0.2"}}.Write(t, "/var/lib/cni")
	Contains(t, gc(NewRuntime(t, Sandbox{Pod: "pod", Ready: true, Addrs: []string{"10.10.0.2"}}).Flag()).Stdout, "1 live; nothing to do")
	_, err := os.Stat(defaultDir)
	Equal(t, "the default directory is absent", errors.Is(err, os.ErrNotExist), true)
}

func TestMachinesOwnPluginsAreHidden(t *testing.T) {
	for _, dir := range []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni", "/etc/cni/net.d", "/etc/kubernetes/cni/net.d"} {
		entries, _ := os.ReadDir(dir)
		Equal(t, "entries of "+dir, len(entries), 0)
	}
}
