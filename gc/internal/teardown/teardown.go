// Package teardown sends a sandbox the CNI DEL that its runtime never did.
package teardown

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/pluginexec"
)

// Replayer replays DELs from libcni's cache.
type Replayer struct {
	BinDirs, ConfDirs []string
	// Timeout is for one sandbox.
	Timeout time.Duration
	Stderr  io.Writer
}

// pluginRunner is how libcni runs a plugin.
type pluginRunner struct {
	version.PluginDecoder
	stderr io.Writer
}

func (r *pluginRunner) ExecPlugin(ctx context.Context, path string, stdin []byte, env []string) ([]byte, error) {
	return pluginexec.Run(ctx, path, stdin, env, r.stderr)
}

func (*pluginRunner) FindInPath(plugin string, paths []string) (string, error) {
	path, err := invoke.FindInPath(plugin, paths)
	if err != nil {
		return "", fmt.Errorf("%w; name the plugins' directory with --cni-bin-dir", err)
	}
	return path, nil
}

// Sandbox deletes every attachment and then, if all went well, unpins the netns, unless that is empty.
func (r Replayer) Sandbox(ctx context.Context, attachments []*gc.CacheEntry, netns string) error {
	if err := r.replayAll(ctx, attachments); err != nil {
		return err
	}
	return unpin(netns)
}

// replayAll is not cut short by a signal: half a DEL helps nobody.
func (r Replayer) replayAll(ctx context.Context, attachments []*gc.CacheEntry) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.Timeout)
	defer cancel()
	runner := &pluginRunner{stderr: r.Stderr}
	var errs []error
	for _, a := range attachments {
		// The runtime's own entry comes first. If that is for Multus, its DEL has
		// removed the entries of its delegates.
		if _, err := os.Lstat(a.File); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		cni := libcni.NewCNIConfigWithCacheDir(r.BinDirs, filepath.Dir(filepath.Dir(a.File)), runner)
		if err := r.replay(ctx, cni, a); err != nil {
			errs = append(errs, fmt.Errorf("DEL on network %s: %w", a.Network, err))
		}
	}
	return errors.Join(errs...)
}

func (r Replayer) replay(ctx context.Context, cni libcni.CNI, entry *gc.CacheEntry) error {
	f, err := cachefile.Read(entry.File)
	if err != nil {
		return err
	}
	if f.NetNS != entry.NetNS {
		return errors.New("its container has started again")
	}
	call := &libcni.RuntimeConf{ContainerID: string(f.ContainerID), IfName: string(f.IfName), NetNS: f.NetNS,
		Args: f.Args}
	call.CapabilityArgs = make(map[string]any, len(f.CapabilityArgs)) // libcni's type
	for name, value := range f.CapabilityArgs {
		call.CapabilityArgs[name] = value
	}
	if list, err := libcni.NetworkConfFromBytes(f.Config); err == nil {
		// The config may list a newer version than the runtime used, and than the plugins know.
		list.CNIVersion = cmp.Or(f.CNIVersion, list.CNIVersion)
		list.Plugins = append(list.Plugins, r.pluginsBeside(list)...)
		if len(list.Plugins) > 0 {
			return cni.DelNetworkList(ctx, list, call)
		}
	}
	single, err := libcni.NetworkPluginConfFromBytes(f.Config)
	if err != nil {
		return fmt.Errorf("the config in %s: %w", entry.File, err)
	}
	return cni.DelNetwork(ctx, single, call)
}

// pluginsBeside returns those that libcni 1.3 adds to a list from CONFDIR/NETWORK, and leaves out of its cache.
func (r Replayer) pluginsBeside(cached *libcni.NetworkConfigList) []*libcni.PluginConfig {
	for _, dir := range r.ConfDirs {
		files, _ := libcni.ConfFiles(dir, []string{".conflist"})
		for _, file := range files {
			now, err := libcni.NetworkConfFromFile(file)
			if err == nil && now.Name == cached.Name && !cached.LoadOnlyInlinedPlugins {
				beside, _ := libcni.NetworkPluginConfsFromFiles(dir, now.Name) // the list has just loaded them
				return beside
			}
		}
	}
	return nil
}
