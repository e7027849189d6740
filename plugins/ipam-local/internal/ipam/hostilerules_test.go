package ipam_test

import (
	"context"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/hostport"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
	"github.com/ipamlocal/ipam-local/testbed/fakenode"
)

// This file has the hostile model's packet filter. The real remover of host ports runs
// scripts in place of the plugins, and the model then does what each of those would have done.

// filter has the sandbox that each rule was made for, by the address in it, as in "10.0.0.2 on red".
type filter struct {
	// ports are portmap's, whose DEL goes by ID. accepts are firewall's, whose DEL goes by address.
	ports, accepts map[string]string
	// addressOf is what each sandbox was given. mapped are those that asked for a host port.
	addressOf map[string]string
	mapped    map[string]bool
}

func newFilter() filter {
	return filter{map[string]string{}, map[string]string{}, map[string]string{}, map[string]bool{}}
}

// The first plugin declares portMappings too, as Multus does.
const chain = `{"plugins":[{"type":"macvlan","capabilities":{"portMappings":true}},` +
	`{"type":"portmap","capabilities":{"portMappings":true}},{"type":"firewall"}]}`

// scriptedPlugins returns a directory of plugins that only say that they were run.
func scriptedPlugins(t *testing.T) string {
	dir := t.TempDir()
	for _, name := range []string{"macvlan", "portmap", "firewall"} {
		Must(t, os.WriteFile(dir+"/"+name, []byte("#!/bin/sh\necho "+name+" >&2\n"), 0o755))
	}
	return dir
}

// addRules fails if a host port of another pod's leads to the new one, and may give that a port of its own.
func (h *hostile) addRules(t *rapid.T, id string, s *fakenode.Sandbox) {
	onLink := fmt.Sprint(s.Addrs[0], " on ", s.Link.Name)
	if !h.forgetful {
		Equal(h.tb(), "the pod whose host port points to "+onLink, h.ports[onLink], "")
	}
	h.addressOf[id], h.accepts[onLink] = onLink, id
	if rapid.IntRange(0, 3).Draw(t, "hostPort") != 0 {
		return
	}
	h.ports[onLink], h.mapped[id] = id, true
	network := h.networks[s.Link.Name].Name
	CacheEntry{Network: network, ID: id, NetNS: s.Path, Config: chain, HostPort: 8080}.Write(h.tb(), h.cacheDir)
	h.Cache[id] = gc.CacheEntry{
		File: h.cacheDir + "/results/" + network + "-" + id + "-eth0", Network: store.Network(network), NetNS: s.Path,
		HasPortMappings: true, Owner: store.Owner{ID: store.ContainerID(ID(id)), IfName: "eth0"},
	}
}

func (f filter) removePorts(id string) {
	maps.DeleteFunc(f.ports, func(_, owner string) bool { return owner == id })
}

func (h *hostile) removePortsOf(ctx context.Context, entries []*gc.CacheEntry) error {
	for _, e := range entries {
		id := strings.Split(e.File[strings.LastIndexByte(e.File, '/'):], "-")[1]
		Equal(h.tb(), "the DEL of "+id+" is replayed while it runs", h.Running[id] != nil, false)
		var ran strings.Builder
		remover := hostport.Remover{BinDirs: []string{h.plugins}, Timeout: time.Minute, Stderr: &ran}
		Must(h.tb(), remover.Remove(ctx, []*gc.CacheEntry{e}))
		for plugin := range strings.FieldsSeq(ran.String()) {
			switch plugin {
			case "portmap":
				h.counts["replayed"]++
				h.removePorts(id)
			case "firewall":
				delete(h.accepts, h.addressOf[id])
			default:
				h.t.Fatal("a list's first plugin was run")
			}
		}
	}
	return nil
}

// checkRules fails if a running pod has lost one.
func (h *hostile) checkRules() {
	for id, s := range h.Running {
		if len(s.Addrs) == 0 {
			continue
		}
		Equal(h.tb(), "the firewall's rule for "+h.addressOf[id], h.accepts[h.addressOf[id]], id)
		if h.mapped[id] {
			Equal(h.tb(), "the host port to "+h.addressOf[id], h.ports[h.addressOf[id]], id)
		}
	}
}
