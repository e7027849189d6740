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

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/store"
)

// Ranges is a network's settings and where they were found. Without a Source,
// nothing is known.
type Ranges struct {
	netconf.Settings
	Source string
	// Stock is whether stock host-local serves the network, which follows none of the settings.
	Stock bool
	// UnderOurs is what ipam-local would follow in its place.
	UnderOurs netconf.Tuning
}

// CooldownRefuses reports whether an ADD can fail because addresses are cooling.
func (r Ranges) CooldownRefuses() bool { return r.Cooldown > 0 && r.Policy != netconf.BestEffort }

// TakesDefaults reports whether the config leaves the cooldown's policy to the node's defaults file.
func (r Ranges) TakesDefaults() bool {
	return slices.ContainsFunc(r.List(), func(s netconf.Setting) bool {
		return s.Key == "cooldownPolicy" && s.Origin != netconf.FromConfig
	})
}

// join makes one of the ranges of a network's ipam objects. The first gives the settings, and
// wins where two overlap. Their order is that of their addresses, whichever made the last ADD.
func join(objects []Ranges) (all Ranges) {
	var kept []Ranges
	for _, o := range objects {
		if !slices.ContainsFunc(kept, func(k Ranges) bool { return k.Overlaps(o.Settings) }) {
			kept = append(kept, o)
		}
	}
	if len(kept) > 0 {
		all = kept[0]
		all.Sets = nil
	}
	slices.SortStableFunc(kept,
		func(a, b Ranges) int { return a.Sets[0].Ranges[0].First.Compare(b.Sets[0].Ranges[0].First) })
	for _, k := range kept {
		all.Sets = append(all.Sets, k.Sets...)
	}
	return all
}

// lastAdds returns what our last ADD noted, if anything, with the defaults as they are now. Of earlier ADDs it
// keeps the ranges that have a reservation or are in a config, since those may be of another ipam object.
func (d discovery) lastAdds(s *store.Store, configs []Config) Ranges {
	var objects []Ranges
	for i, saved := range netconf.DecodeSaved(s.Settings()) {
		inConfig := func(c Config) bool { return saved.Overlaps(netconf.Settings{Sets: c.OwnRanges()}) }
		if i > 0 && !slices.ContainsFunc(configs, inConfig) {
			if addrs, _ := s.Addresses(); !slices.ContainsFunc(addrs, iprange.Sets(saved.Sets).Contains) {
				continue
			}
		}
		saved.Tuning = saved.Under(d.defaults, s.Network()).KeepingHistory(s.Settings())
		objects = append(objects, Ranges{Settings: saved, Source: "the last ADD"})
	}
	return join(objects)
}

// findRanges prefers what the last ADD used. host-local leaves no such note, so while
// it serves a network, the ranges come from the config. entry may be nil.
func (d discovery) findRanges(s *store.Store, last Ranges, configs []Config, entry *gc.CacheEntry) Ranges {
	if last.Source != "" && !s.LastAddUnrecorded() {
		return last
	}
	var found []Ranges
	for i, c := range configs {
		if len(found) > 0 && c.File != configs[i-1].File {
			break
		} else if ranges, ok := d.rangesOf(s, c.Usage, nil, c.File); ok {
			found = append(found, ranges)
		}
	}
	// Only the cache has Multus's networks, and ranges that the runtime passes with each call.
	if entry != nil && len(found) == 0 {
		found = d.rangesInCache(s, entry.File, last)
	}
	if len(found) == 0 {
		return last
	}
	return join(found)
}

func (d discovery) rangesInCache(s *store.Store, file string, last Ranges) (found []Ranges) {
	f, err := cachefile.Read(file)
	if err != nil {
		return nil
	}
	uses, _ := netconf.UsesAs(f.Network, f.Config)
	for _, use := range uses {
		if ranges, ok := d.rangesOf(s, use, f.CapabilityArgs["ipRanges"], "libcni's cache"); ok {
			if last.Source != "" { // the entry may be an old pod's
				ranges.HistorySize = last.HistorySize
			}
			found = append(found, ranges)
		}
	}
	return found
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
	settings, err := use.Settings(ipRanges, podCIDRs, d.defaults)
	stock := !use.Ours && (!d.enabled || use.Main == "antrea") // Antrea brings its own host-local
	underOurs := settings.Tuning
	if stock { // it knows none of these keys, but the collector keeps the history
		settings.Cooldown, settings.Policy, settings.Sticky, settings.Reclaim = 0, "", 0, false
		for i := range settings.Sets {
			settings.Sets[i].Exclude, settings.Sets[i].RequestOnly = nil, nil
		}
	}
	return Ranges{settings, source, stock, underOurs}, err == nil && len(settings.Sets) > 0
}

// findPodCIDRs returns the subnets that flannel or Calico fills in, and where it found them.
func findPodCIDRs(s *store.Store, use netconf.Usage) ([]netip.Prefix, string) {
	if use.Main == "flannel" {
		subnetFile, savedDir := use.FlannelFiles()
		if subnets := FlannelSubnets(subnetFile); len(subnets) > 0 {
			return subnets, subnetFile
		}
		return savedSubnets(s, savedDir), savedDir
	}
	// Calico keeps them in no file. It routes each to a blackhole, unless it is Canal,
	// which leaves routing to flannel. Only a subnet with one of our files in it counts.
	addrs, _ := s.Addresses()
	unused := func(p netip.Prefix) bool { return !slices.ContainsFunc(addrs, p.Contains) }
	if subnets := slices.DeleteFunc(FlannelSubnets(platform.FlannelSubnetFile), unused); len(subnets) > 0 {
		return subnets, platform.FlannelSubnetFile
	}
	return slices.DeleteFunc(blackholes(), unused), "Calico's blackhole routes"
}

// FlannelSubnets reads those that flanneld has written for this node, IPv4 first.
func FlannelSubnets(file string) (subnets []netip.Prefix) {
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
		if settings, err := saved.Settings(nil, nil, netconf.Defaults{}); err == nil && saved.Network == s.Network() {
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
	routes, _ := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Type: unix.RTN_BLACKHOLE},
		netlink.RT_FILTER_TYPE)
	for _, route := range routes {
		if p, err := netip.ParsePrefix(route.Dst.String()); err == nil && p.Bits() > 0 {
			subnets = append(subnets, p)
		}
	}
	slices.SortStableFunc(subnets, func(a, b netip.Prefix) int { return b.Bits() - a.Bits() })
	return subnets
}

// nextRanges returns what the next ADD will go by. The runtime's config shows that sooner than the last ADD does.
func (d discovery) nextRanges(s *store.Store, configs []Config, known Ranges) Ranges {
	var found []Ranges
	for _, c := range configs {
		// An engine that is no CRI runtime uses every config.
		if (!c.Active && d.Runtime.Name != "") || (c.Main != "flannel" && !c.ShowsEverySubnet()) {
			continue
		} else if ranges, ok := d.rangesOf(s, c.Usage, nil, c.File); ok {
			found = append(found, ranges)
		}
	}
	if len(found) == 0 {
		return known
	}
	return join(found)
}
