package node

import (
	"slices"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/flannel"
	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// This file is the one place that works out a network's ranges.

// Ranges is what a network's next ADD will go by, and where that was found. Without a Source,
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
	return slices.ContainsFunc(r.List(), func(s output.Setting) bool {
		return s.Key == "cooldownPolicy" && s.Origin != string(netconf.FromConfig)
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

// lastADDs returns what our last ADD noted, if anything, with the defaults as they are now. Of earlier ADDs it
// keeps the ranges that have a reservation or are in a config, since those may be of another ipam object.
func (d discovery) lastADDs(s *store.Store, configs []Config) Ranges {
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

// findRanges goes by the first of these that knows them: a config in force that shows every subnet, the last
// ADD if ipam-local made it, any other config, libcni's cache, and an earlier ADD. entry may be nil.
func (d discovery) findRanges(s *store.Store, last Ranges, configs []Config, entry *gc.CacheEntry) Ranges {
	oursMadeLast := last.Source != "" && !s.LastAddUnrecorded()
	inForce := d.rangesInConfigs(s, slices.DeleteFunc(slices.Clone(configs), func(c Config) bool { return !d.decides(c) }))
	switch {
	case oursMadeLast && inForce.hasSetsOf(last):
		return last.updatedBy(inForce)
	case inForce.Source != "":
		return inForce
	case oursMadeLast:
		return last
	}
	if found := d.rangesInConfigs(s, configs); found.Source != "" {
		return found
	}
	// Only the cache has Multus's networks, and ranges that the runtime passes with each call.
	if entry != nil {
		if found := d.rangesInCache(s, entry.File, last); len(found) > 0 {
			return join(found)
		}
	}
	return last
}

// decides reports whether c shows the ranges of the next ADD. An engine that is no CRI runtime uses every config.
func (d discovery) decides(c Config) bool {
	isInForce := c.Active || d.Runtime.Name == ""
	return isInForce && (c.Main == "flannel" || c.ShowsEverySubnet())
}

func (r Ranges) hasSetsOf(other Ranges) bool {
	return slices.EqualFunc(r.Sets, other.Sets, func(a, b iprange.Set) bool { return slices.Equal(a.Ranges, b.Ranges) })
}

// updatedBy gives the last ADD's ranges the settings that their config has now.
func (r Ranges) updatedBy(config Ranges) Ranges {
	if config.Stock { // that is a guess from the plugin directory, and the ADD shows otherwise
		return r
	}
	config.Source = r.Source
	if !config.PolicyIsSet() && !r.PolicyIsSet() { // it depends on the caller, whom only the ADD has seen
		config.Policy = r.Policy
	}
	return config
}

// rangesInConfigs goes by the first file that has any, since a later one may be a copy.
func (d discovery) rangesInConfigs(s *store.Store, configs []Config) Ranges {
	var found []Ranges
	for i, c := range configs {
		if len(found) > 0 && c.File != configs[i-1].File {
			break
		}
		if ranges, ok := d.rangesOf(s, c.Usage, nil, c.File); ok {
			found = append(found, ranges)
		}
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
	filling := netconf.Filling{IPRanges: ipRanges}
	if use.NeedsPodCIDRs() {
		filling.PodCIDRs, source = findPodCIDRs(s, use)
		if len(filling.PodCIDRs) == 0 {
			return Ranges{}, false
		}
	}
	settings, err := use.Settings(filling, d.defaults)
	isRefused := err != nil && use.Ours                        // host-local ignores a fault in one of our keys
	stock := !use.Ours && (!d.enabled || use.Main == "antrea") // Antrea brings its own host-local
	underOurs := settings.Tuning
	if stock { // it knows none of these keys, but the collector keeps the history
		settings.Cooldown, settings.Policy, settings.Sticky, settings.Reclaim = 0, "", 0, false
		for i := range settings.Sets {
			settings.Sets[i].Exclude, settings.Sets[i].RequestOnly = nil, nil
		}
	}
	return Ranges{settings, source, stock, underOurs}, !isRefused && len(settings.Sets) > 0
}

// SetsOf returns the range sets of one config, whether or not it is in force. Where the config leaves them to
// something else, they are flannel's, an IPAMRange's, or those that were found for its network.
func (n *Node) SetsOf(use netconf.Usage) iprange.Sets {
	if use.Main == "flannel" {
		subnetFile, _ := use.FlannelFiles()
		settings, _ := use.Settings(netconf.Filling{PodCIDRs: flannel.Read(subnetFile).Subnets}, netconf.Defaults{})
		return settings.Sets
	}
	if name := use.SharedRange(); name != "" {
		spec, _ := leasedir.Default.Spec(name) // check reports a range that the node does not know
		shared, _ := netconf.ParseSharedRange(spec)
		return shared.Sets
	}
	own := use.OwnRanges()
	if len(own) > 0 || use.ShowsEverySubnet() {
		return own
	}
	at := slices.IndexFunc(n.Networks, func(network Network) bool { return network.Store.Network() == use.Network })
	if at < 0 {
		return nil
	}
	return n.Networks[at].Sets
}
