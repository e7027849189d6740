package rehearsal

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/version"
	"golang.org/x/sys/unix"
)

// This file is the child's side.

const (
	// scratchDir gets a tmpfs. It exists on every node, so no directory need be made there, and
	// covering it keeps the plugins from the host's devices.
	scratchDir = "/sys"
	dataDir    = scratchDir + "/networks"
)

// pod is the ID of a scratch sandbox.
type pod string

const firstPod, secondPod pod = "rehearsal", "rehearsal-2"

func (p pod) netns() string { return scratchDir + "/" + string(p) }

// Perform reads a request, rehearses it and writes the [Outcome].
func Perform(ctx context.Context, stdin io.Reader, stdout io.Writer) error {
	if os.Getpid() != 1 {
		return errors.New("only check and the agent can start a rehearsal, since it needs namespaces of its own")
	}
	var r request
	if err := json.NewDecoder(stdin).Decode(&r); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, stdin)
		os.Exit(1) // the parent has gone, and the kernel ends every plugin with us
	}()
	var outcome Outcome
	if err := r.furnish(); err != nil {
		outcome.Obstacle = err.Error()
	} else if err := r.play(ctx); err != nil {
		outcome.Failure = fmt.Sprintf("%.500s", strings.Join(strings.Fields(err.Error()), " "))
	}
	return json.NewEncoder(stdout).Encode(outcome)
}

// furnish makes the scratch directory, the sandboxes and the stand-ins.
func (r request) furnish() error {
	// The host's unmounts still reach us, so we keep no volume busy.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep new mounts from the host: %w", err)
	}
	// The plugins find their own netns there by their process ID, which is new.
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	if err := unix.Mount("rehearsal", scratchDir, "tmpfs", 0, "size=16m"); err != nil {
		return fmt.Errorf("mount a scratch directory: %w", err)
	}
	// The configs lead only to the scratch directory. Since Linux 5.12, nothing else can be written at all.
	if unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}) == nil {
		for _, own := range []string{"/proc", scratchDir} {
			if err := unix.MountSetattr(unix.AT_FDCWD, own, 0, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}); err != nil {
				return fmt.Errorf("make %s writable: %w", own, err)
			}
		}
	}
	if err := errors.Join(makeSandbox(firstPod.netns()), makeSandbox(secondPod.netns())); err != nil {
		return fmt.Errorf("make a scratch sandbox: %w", err)
	}
	for i, s := range r.StandIns {
		if err := s.make(i); err != nil {
			return fmt.Errorf("make a stand-in for %s: %w", s.Name, err)
		}
	}
	if r.HostLocal != "" {
		if err := os.Symlink(r.HostLocal, scratchDir+"/host-local"); err != nil {
			return err
		}
	}
	return errors.Join(
		os.Setenv("XTABLES_LOCKFILE", scratchDir+"/xtables.lock"),
		os.Setenv("TMPDIR", scratchDir), // bridge passes nft its rules against spoofing in a file
		os.Setenv("PATH", os.Getenv("PATH")+":/usr/local/sbin:/usr/sbin:/sbin"))
}

func makeSandbox(path string) error {
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // the thread ends with this goroutine, so no other runs in the sandbox
		err := unix.Unshare(unix.CLONE_NEWNET)
		if err == nil {
			err = unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, "")
		}
		done <- err
	}()
	return <-done
}

type pluginRunner struct {
	invoke.RawExec
	version.PluginDecoder
}

// play calls the plugins as a runtime does.
func (r request) play(ctx context.Context) error {
	cni := libcni.NewCNIConfigWithCacheDir(slices.Concat([]string{scratchDir}, r.BinDirs), scratchDir+"/cache", new(pluginRunner))
	if r.Script.Loopback {
		lo, err := Script{Network: "cni-loopback", CNIVersion: "0.3.1", Steps: []step{{Config: object{"type": quoted("loopback")}}}}.list()
		if err == nil {
			_, err = cni.AddNetworkList(ctx, lo, Script{}.call(firstPod, "lo"))
		}
		if err != nil {
			return err
		}
	}
	list, err := r.Script.list()
	if err != nil {
		return err
	}
	first := r.Script.call(firstPod, "eth0")
	if _, err := cni.AddNetworkList(ctx, list, first); err != nil {
		return err
	}
	reserves := slices.ContainsFunc(r.Script.Steps, func(s step) bool { return keepsFiles(s.ipamType()) })
	if reserves && !hasReservations() {
		return errors.New("ADD reserves no address")
	}
	if r.Script.Second == BesideTheFirst {
		second := r.Script.call(secondPod, "eth0")
		if err := startWithPort(ctx, cni, list, second); err != nil {
			return fmt.Errorf("a second pod, with a host port: %w", err)
		}
		// Most of a DEL is the kernel's wait before it removes an interface, so the two run side by side.
		ended := make(chan error)
		go func() { ended <- cni.DelNetworkList(ctx, list, second) }()
		err = cmp.Or(cni.DelNetworkList(ctx, list, first), <-ended)
	} else {
		err = cni.DelNetworkList(ctx, list, first)
	}
	if err != nil {
		return err
	}
	if r.Script.Second == AfterTheFirst { // under the first one's ID, so that it need not wait for the cooldown
		if err := cmp.Or(startWithPort(ctx, cni, list, first), cni.DelNetworkList(ctx, list, first)); err != nil {
			return fmt.Errorf("a pod with a host port: %w", err)
		}
	}
	if hasReservations() {
		return errors.New("DEL leaves the address reserved")
	}
	return nil
}

// startWithPort gives the pod a host port. libcni passes that only to the plugins that declare portMappings.
func startWithPort(ctx context.Context, cni libcni.CNI, list *libcni.NetworkConfigList, call *libcni.RuntimeConf) error {
	call.CapabilityArgs["portMappings"] = json.RawMessage(`[{"hostPort":8080,"containerPort":80,"protocol":"tcp"}]`)
	_, err := cni.AddNetworkList(ctx, list, call)
	return err
}

func hasReservations() bool {
	files, _ := filepath.Glob(dataDir + "/*/*")
	return slices.ContainsFunc(files, func(file string) bool {
		_, err := netip.ParseAddr(filepath.Base(file))
		return err == nil
	})
}

// list returns the script as a network config whose plugins write only to the scratch directory.
func (s Script) list() (*libcni.NetworkConfigList, error) {
	list := &libcni.NetworkConfigList{Name: s.Network, CNIVersion: s.CNIVersion}
	for _, step := range s.Steps {
		config := step.Config
		if config.text("type") == "tuning" {
			config = config.withPath("dataDir", scratchDir+"/tuning")
		}
		// A plugin merges objects whose keys differ only in case.
		for _, key := range config.spellings("ipam") {
			if ipam := objectOf(config[key]); len(ipam) > 0 {
				config[key] = ipam.withPath("dataDir", dataDir).encode()
			}
		}
		plugin, err := libcni.NetworkPluginConfFromBytes(config.encode())
		if err != nil {
			return nil, err
		}
		list.Plugins = append(list.Plugins, plugin)
	}
	return list, nil
}

func (s Script) call(p pod, ifName string) *libcni.RuntimeConf {
	call := &libcni.RuntimeConf{
		ContainerID: string(p), NetNS: p.netns(), IfName: ifName, Args: [][2]string{{"IgnoreUnknown", "1"}},
		CapabilityArgs: map[string]any{}, // libcni's type
	}
	if s.IPRanges != nil {
		call.CapabilityArgs["ipRanges"] = s.IPRanges
	}
	var requested []string
	for _, addr := range s.IPs {
		requested = append(requested, addr.String())
	}
	if len(requested) > 0 {
		call.Args = append(call.Args, [2]string{"IP", strings.Join(requested, ",")})
	}
	return call
}
