package netconf

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// This file serves ipam-gc check, which lists all that is wrong with a config where
// ADD stops at the first thing.

// Problems returns every reason for which ADD would refuse the plugin's ipam object.
func (u Usage) Problems() (problems []error) {
	var samples []netip.Prefix
	// Documentation prefixes stand in for the node's. Calico fills them in only for host-local.
	if u.Main == "flannel" || (u.NeedsPodCIDRs() && !u.Ours && (u.Main == "calico" || !passesIPAMOn(u.Main))) {
		samples = samplePodCIDRs()
	}
	ipam, err := u.ipamWith(samples)
	if err != nil {
		return []error{err}
	}
	var c Config
	if problems = rangeProblems(ipam); len(problems) == 0 {
		c.Sets, err = rangeSets(ipam, nil, u.CNIVersion)
		problems = append(problems, err)
		// A plugin that we do not know may fill the ranges in, as Antrea does.
		if err == nil && len(c.Sets) == 0 && !u.takesRuntimeRanges() && passesIPAMOn(u.Main) {
			problems = append(problems, NoRanges())
		}
	}
	_, err = requested(u.plugin, nil)
	problems = slices.Concat(problems, []error{err}, c.readResultKeys(ipam), c.readOurKeys(ipam, Defaults{}))
	problems = append(problems, checkNoGateway(u.plugin, c.Sets))
	if u.ShowsEverySubnet() {
		problems = append(problems, strayRequestOnly(ipam, c.Sets)...)
	}
	listed := map[string]bool{}
	return slices.DeleteFunc(problems, func(err error) bool {
		if err == nil || listed[err.Error()] {
			return true
		}
		listed[err.Error()] = true
		return false
	})
}

func (u Usage) takesRuntimeRanges() bool {
	capabilities, _ := asObject("capabilities", u.plugin.get("capabilities"))
	return capabilities.isTrue("ipRanges")
}

// ShowsEverySubnet is false if the runtime or the main plugin adds some to each call.
func (u Usage) ShowsEverySubnet() bool { return !u.takesRuntimeRanges() && !u.NeedsPodCIDRs() }

// OwnRanges returns the range sets that the config itself spells out, if they are valid.
func (u Usage) OwnRanges() []iprange.Set {
	ipam, _ := asObject("ipam", u.plugin.get("ipam"))
	var (
		c   Config
		err error
	)
	if c.Sets, err = rangeSets(ipam, nil, "1.0.0"); err != nil {
		return nil
	}
	c.readOurKeys(ipam, Defaults{}) // for exclude; Problems reports what is wrong
	return c.Sets
}

// writtenRanges returns each range's object by its key, as far as they can be read.
func writtenRanges(ipam object) (keys []string, ranges []object) {
	keys, ranges = []string{"ipam"}, []object{ipam}
	sets, _ := asList("", ipam.get("ranges"), MaxRanges)
	for i, set := range sets {
		items, _ := asList("", set, MaxRanges)
		for j, item := range items {
			if fields, err := asObject("", item); err == nil && len(ranges) <= MaxRanges {
				keys = append(keys, "ipam.ranges["+strconv.Itoa(i)+"]["+strconv.Itoa(j)+"]")
				ranges = append(ranges, fields)
			}
		}
	}
	return keys, ranges
}

// rangeProblems checks each range by itself.
func rangeProblems(ipam object) (problems []error) {
	keys, ranges := writtenRanges(ipam)
	for i, fields := range ranges {
		w, err := readRange(keys[i], fields)
		if err != nil {
			problems = append(problems, err)
		} else if _, problem := w.check(); problem != nil && (i > 0 || w.subnet.IsValid()) {
			problems = append(problems, problem)
		}
	}
	return problems
}

// IgnoredKey is a key that the plugin does not read where it stands.
type IgnoredKey struct {
	// Parent leads to its object from the plugin, and is empty for the plugin itself.
	Parent, Name string
	// Known are the keys that would have an effect there.
	Known []string
}

// IgnoredKeys returns those of the ipam object and its ranges, and any of our keys
// that stands beside ipam and not inside it.
func (u Usage) IgnoredKeys() (ignored []IgnoredKey) {
	ipam, _ := asObject("ipam", u.plugin.get("ipam"))
	inRange := []string{"subnet", "rangeStart", "rangeEnd", "gateway"}
	inIPAM := slices.Concat(inRange, OurKeys(), []string{"type", "name", "ranges", "routes", "dataDir", "resolvConf"})
	keys, ranges := writtenRanges(ipam)
	for i, fields := range ranges {
		known := inRange
		if i == 0 {
			known = inIPAM
		}
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			if !containsFold(known, name) {
				ignored = append(ignored, IgnoredKey{keys[i], name, known})
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(u.plugin)) {
		if containsFold(OurKeys(), name) {
			ignored = append(ignored, IgnoredKey{Name: name})
		}
	}
	return ignored
}

// OurKeysInUse returns the keys of the ipam object that stock host-local would ignore.
func (u Usage) OurKeysInUse() []string {
	ipam, _ := asObject("ipam", u.plugin.get("ipam"))
	used := slices.DeleteFunc(OurKeys(), func(key string) bool { return ipam.get(key) == nil })
	_, ranges := writtenRanges(ipam)
	if slices.ContainsFunc(ranges, func(fields object) bool { return fields.text("gateway") == noGateway }) {
		used = append(used, `gateway: "none"`)
	}
	return used
}

func containsFold(list []string, word string) bool {
	return slices.ContainsFunc(list, func(s string) bool { return strings.EqualFold(s, word) })
}
