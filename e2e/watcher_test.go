//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// watcher reads every pod's interfaces on every node, again and again, with none of our code.
type watcher struct {
	subnet netip.Prefix

	mu sync.Mutex
	// dirs has where each node's namespaces are mounted.
	dirs map[string]string
	// seen counts the pairs of a netns and an address, and twice has the addresses that two had at once.
	seen  map[sighting]bool
	twice []string
}

type sighting struct {
	node, netns string
	addr        netip.Addr
}

func (c *cluster) watch(subnet string) *watcher {
	w := &watcher{subnet: netip.MustParsePrefix(subnet), dirs: map[string]string{}, seen: map[sighting]bool{}}
	for name, n := range c.nodes {
		w.follow(name, n)
	}
	ctx, stop := context.WithCancel(c.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			w.look()
		}
	})
	c.t.Cleanup(func() { stop(); running.Wait() })
	return w
}

// follow must be called again after a reboot.
func (w *watcher) follow(name string, n *node) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dirs[name] = n.path("/run/netns")
}

func (w *watcher) look() {
	w.mu.Lock()
	dirs := maps.Clone(w.dirs)
	w.mu.Unlock()
	holders := map[netip.Addr]sighting{}
	for name, dir := range dirs {
		paths, _ := filepath.Glob(dir + "/*")
		for _, path := range paths {
			for addr := range w.addressesIn(path) {
				here := sighting{name, path, addr}
				first, isTaken := holders[addr]
				// The address may have moved between the two readings, so the first is repeated.
				isTwice := isTaken && w.addressesIn(first.netns)[addr]
				w.mu.Lock()
				if w.seen[here] = true; isTwice {
					w.twice = append(w.twice, fmt.Sprintf("\n%s: %s in %s on %s, and in %s on %s",
						time.Now().Format(time.StampMilli), addr, filepath.Base(first.netns), first.node, filepath.Base(path), name))
				}
				w.mu.Unlock()
				holders[addr] = here
			}
		}
	}
}

// addressesIn returns none for a netns that has just ended.
func (w *watcher) addressesIn(path string) map[netip.Addr]bool {
	ns, err := netns.GetFromPath(path)
	if err != nil {
		return nil
	}
	defer ns.Close()
	inside, err := netlink.NewHandleAt(ns, unix.NETLINK_ROUTE)
	if err != nil {
		return nil
	}
	defer inside.Close()
	found := map[netip.Addr]bool{}
	all, _ := inside.AddrList(nil, netlink.FAMILY_V4)
	for _, a := range all {
		if addr, _ := netip.AddrFromSlice(a.IP.To4()); w.subnet.Contains(addr) {
			found[addr] = true
		}
	}
	return found
}

// check fails if it has ever seen an address twice, or has seen fewer pods than it should.
func (w *watcher) check(t T, fewest int) int {
	t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.twice) > 0 || len(w.seen) < fewest {
		t.Fatal("the watcher has seen ", len(w.seen), " pods, and wanted ", fewest, "; it has seen these addresses twice: ", w.twice)
	}
	return len(w.seen)
}
