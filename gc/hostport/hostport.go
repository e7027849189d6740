// Package hostport removes the rules that lead a node's ports to a sandbox that has ended.
//
// It sends a DEL to just those chained plugins that declare the capability portMappings. They find their rules
// by the container's ID. Other plugins, such as firewall, delete by address, and another sandbox may have that by now.
// It links no libcni, since the plugin uses it too.
package hostport

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/pluginexec"
)

// Remover replays part of a DEL from libcni's cache.
type Remover struct {
	// BinDirs are searched in order for the plugins. ConfDirs hold the node's network configs.
	BinDirs, ConfDirs []string
	// Timeout is for one sandbox.
	Timeout time.Duration
	Stderr  io.Writer
}

// Remove is a [gc.Collector]'s RemoveHostPorts. Only the timeout cuts it short, since half a DEL helps nobody.
func (r Remover) Remove(ctx context.Context, entries []*gc.CacheEntry) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.Timeout)
	defer cancel()
	for _, entry := range entries {
		if err := r.removeOne(ctx, entry); err != nil {
			return fmt.Errorf("network %s: %w", entry.Network, err)
		}
	}
	return nil
}

func (r Remover) removeOne(ctx context.Context, entry *gc.CacheEntry) error {
	cached, err := cachefile.Read(entry.File)
	if errors.Is(err, fs.ErrNotExist) { // the runtime has sent the DEL after all
		return nil
	}
	if err != nil {
		return err
	}
	if cached.NetNS != entry.NetNS {
		return errors.New("its container has started again")
	}
	for _, p := range slices.Backward(portPlugins(cached, r.ConfDirs)) {
		if err := r.sendDEL(ctx, p, cached); err != nil {
			return fmt.Errorf("%s: %w", p.Type, err)
		}
	}
	return nil
}

// sendDEL names no netns, since the cached path may lead into another sandbox by now.
func (r Remover) sendDEL(ctx context.Context, p plugin, cached *cachefile.File) error {
	path, err := r.find(p.Type)
	if err != nil {
		return err
	}
	config, err := json.Marshal(p.configFor(cached))
	if err != nil {
		return err
	}
	var args []string
	for _, pair := range cached.Args {
		args = append(args, pair[0]+"="+pair[1])
	}
	env := append(os.Environ(),
		"CNI_COMMAND=DEL",
		"CNI_CONTAINERID="+string(cached.ContainerID),
		"CNI_IFNAME="+string(cached.IfName),
		"CNI_NETNS=",
		"CNI_ARGS="+strings.Join(args, ";"),
		"CNI_PATH="+strings.Join(r.BinDirs, ":"))
	_, err = pluginexec.Run(ctx, path, config, env, r.Stderr)
	return err
}

func (r Remover) find(name string) (string, error) {
	if name != filepath.Base(name) {
		return "", errors.New("a plugin's type cannot be a path")
	}
	for _, dir := range r.BinDirs {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			return filepath.Abs(path)
		}
	}
	return "", fmt.Errorf("there is no such plugin in %s; ipam-gc takes another directory with --cni-bin-dir",
		strings.Join(r.BinDirs, " or "))
}
