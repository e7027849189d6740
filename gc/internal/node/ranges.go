package node

import (
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/engine"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/internal/store"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// Ranges is a network's settings and where they were found. Without a Source,
// nothing is known.
type Ranges struct {
	netconf.Settings
	Source string
}

// CooldownRefuses reports whether an ADD can fail because addresses are cooling.
func (r Ranges) CooldownRefuses() bool { return r.Cooldown > 0 && r.Policy != netconf.BestEffort }

// lastAdd returns what our last ADD noted, if anything.
func lastAdd(s *store.Store) Ranges {
	saved, ok := netconf.DecodeSettings(s.Settings())
	if !ok {
		return Ranges{Settings: saved}
	}
	return Ranges{saved, "the last ADD"}
}

// findRanges prefers what the last ADD used. host-local leaves no such note, so while
// it serves a network, the ranges come from the config. entry may be nil.
func (d discovery) findRanges(s *store.Store, last Ranges, configs []Config, entry *engine.CacheEntry) Ranges {
	if last.Source != "" && !s.LastAddUnrecorded() {
		return last
	}
	for _, c := range configs {
		if ranges, ok := d.rangesOf(s, c.Usage, nil, c.File); ok {
			return ranges
		}
	}
	// Only the cache has Multus's networks, and ranges that the runtime passes with each call.
	if entry != nil {
		if f, err := cachefile.Read(entry.File); err == nil {
			uses, _ := netconf.UsesAs(f.Network, f.Config)
			for _, use := range uses {
				if ranges, ok := d.rangesOf(s, use, f.CapabilityArgs["ipRanges"], "libcni's cache"); ok {
					return ranges
				}
			}
		}
	}
	return last
}

func (d discovery) rangesOf(s *store.Store, use netconf.Usage, ipRanges []byte, source string) (Ranges, bool) {
	if use.Network != s.Network() {
		return Ranges{}, false
	}
	var podCIDRs []netip.Prefix
	if use.NeedsPodCIDRs() {
		if podCIDRs, source = findPodCIDRs(s, use); len(podCIDRs) == 0 {
			return Ranges{}, false
		}
	}
	settings, err := use.Settings(ipRanges, podCIDRs)
	servedByOurs := use.Ours || (d.enabled && use.Main != "antrea") // Antrea brings its own host-local
	if !servedByOurs {                                              // host-local knows none of these keys, but the collector keeps the history
		settings.Cooldown, settings.Policy, settings.Sticky = 0, "", 0
		for i := range settings.Sets {
			settings.Sets[i].Exclude = nil
		}
	}
	return Ranges{settings, source}, err == nil && len(settings.Sets) > 0
}

// findPodCIDRs returns the subnets that flannel or Calico fills in, and where it found them.
func findPodCIDRs(s *store.Store, use netconf.Usage) ([]netip.Prefix, string) {
	if use.Main == "flannel" {
		subnetFile, savedDir := use.FlannelFiles()
		if subnets := flannelSubnets(subnetFile); len(subnets) > 0 {
			return subnets, subnetFile
		}
		return savedSubnets(s, savedDir), savedDir
	}
	// Calico keeps them in no file. It routes each to a blackhole, unless it is Canal,
	// which leaves routing to flannel. Only a subnet with one of our files in it counts.
	addrs, _ := s.Addresses()
	unused := func(p netip.Prefix) bool { return !slices.ContainsFunc(addrs, p.Contains) }
	if subnets := slices.DeleteFunc(flannelSubnets(platform.FlannelSubnetFile), unused); len(subnets) > 0 {
		return subnets, platform.FlannelSubnetFile
	}
	return slices.DeleteFunc(blackholes(), unused), "Calico's blackhole routes"
}

func flannelSubnets(file string) (subnets []netip.Prefix) {
	data, _ := textfile.Read(file, 1<<16)
	for line := range strings.Lines(string(data)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		if p, err := netip.ParsePrefix(value); err == nil && (key == "FLANNEL_SUBNET" || key == "FLANNEL_IPV6_SUBNET") {
			subnets = append(subnets, p.Masked())
		}
	}
	slices.SortStableFunc(subnets, func(a, b netip.Prefix) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return subnets
}

// savedSubnets reads the newest config that flannel has saved for the network.
func savedSubnets(s *store.Store, dir string) (subnets []netip.Prefix) {
	for _, saved := range slices.Backward(readSavedConfigs(dir)) {
		if settings, err := saved.Settings(nil, nil); err == nil && saved.Network == s.Network() {
			for _, set := range settings.Sets {
				subnets = append(subnets, set.Ranges[0].Subnet)
			}
			break
		}
	}
	return subnets
}

// readSavedConfigs returns those that flannel keeps for its DELs, the oldest first.
// Each file is named for its container.
func readSavedConfigs(dir string) (saved []Config) {
	entries, _ := os.ReadDir(dir)
	modified := map[string]int64{}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if info, err := entry.Info(); err == nil {
			modified[path] = info.ModTime().UnixNano()
		}
		data, _ := textfile.Read(path, netconf.MaxSize)
		uses, _ := netconf.Uses(data)
		for _, use := range uses {
			saved = append(saved, Config{Usage: use, File: path})
		}
	}
	slices.SortStableFunc(saved, func(a, b Config) int { return cmp.Compare(modified[a.File], modified[b.File]) })
	return saved
}

// blackholes returns the destinations of such routes, the narrowest first.
func blackholes() (subnets []netip.Prefix) {
	routes, _ := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Type: unix.RTN_BLACKHOLE}, netlink.RT_FILTER_TYPE)
	for _, route := range routes {
		if p, err := netip.ParsePrefix(route.Dst.String()); err == nil && p.Bits() > 0 {
			subnets = append(subnets, p)
		}
	}
	slices.SortStableFunc(subnets, func(a, b netip.Prefix) int { return b.Bits() - a.Bits() })
	return subnets
}
