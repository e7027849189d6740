package node

import (
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc/internal/flannel"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/store"
)

// This file finds the subnets that flannel and Calico put into each call.

// findPodCIDRs returns the subnets that flannel or Calico fills in, and where it found them.
func findPodCIDRs(s *store.Store, use netconf.Usage) ([]netip.Prefix, string) {
	if use.Main == "flannel" {
		subnetFile, savedDir := use.FlannelFiles()
		if subnets := flannel.Read(subnetFile).Subnets; len(subnets) > 0 {
			return subnets, subnetFile
		}
		return savedSubnets(s, savedDir), savedDir
	}
	// Calico keeps them in no file. It routes each to a blackhole, unless it is Canal,
	// which leaves routing to flannel. Only a subnet with one of our files in it counts.
	addrs, _ := s.Addresses()
	unused := func(p netip.Prefix) bool { return !slices.ContainsFunc(addrs, p.Contains) }
	if subnets := slices.DeleteFunc(flannel.Read(platform.FlannelSubnetFile).Subnets, unused); len(subnets) > 0 {
		return subnets, platform.FlannelSubnetFile
	}
	return slices.DeleteFunc(blackholes(), unused), "Calico's blackhole routes"
}

// savedSubnets reads the newest config that flannel has saved for the network.
func savedSubnets(s *store.Store, dir string) (subnets []netip.Prefix) {
	for _, saved := range slices.Backward(readSavedConfigs(dir)) {
		if settings, err := saved.Settings(netconf.Filling{}, netconf.Defaults{}); err == nil && saved.Network == s.Network() {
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
