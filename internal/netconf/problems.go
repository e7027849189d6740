package netconf

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
)

// This file serves ipam-gc check, which lists all that is wrong with a config where
// ADD stops at the first thing.

// Problems returns every reason for which ADD would refuse the plugin's ipam object.
func (u Usage) Problems() (problems []error) {
	var samples []netip.Prefix
	// Documentation prefixes stand in for the node's. Calico fills them in only for host-local.
	if u.Main == "flannel" || (u.NeedsPodCIDRs() && !u.Ours && (u.Main == "calico" || !passesIPAMOn(u.Main))) {
		samples = SamplePodCIDRs()
	}
	var (
		c   Config
		err error
	)
	ipam := u.ipamWith(samples)
	problems = rangeProblems(ipam)
	if len(problems) == 0 {
		c.Sets, err = rangeSets(ipam, nil, u.CNIVersion)
		problems = append(problems, err)
		// A plugin that we do not know may fill the ranges in, as Antrea does.
		if err == nil && len(c.Sets) == 0 && !u.TakesRuntimeRanges() && ipam.SharedRange.value == nil && passesIPAMOn(u.Main) {
			problems = append(problems, NoRanges())
		}
	}
	_, err = sharedRange(ipam, nil)
	problems = append(problems, err)
	_, err = requested(u.plugin, callKeys{})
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

// listedRange is one object in ipam.ranges, with the key that leads to it.
type listedRange struct {
	key    string
	object value
}

// listedRanges returns them as far as they can be read.
func listedRanges(ipam ipamKeys) (ranges []listedRange) {
	sets, _ := asList("", ipam.Ranges.value, MaxRanges)
	for i, set := range sets {
		items, _ := asList("", set, MaxRanges)
		for j, item := range items {
			if _, err := asObject[rangeKeys]("", item); err == nil && len(ranges) < MaxRanges {
				ranges = append(ranges, listedRange{fmt.Sprintf("ipam.ranges[%d][%d]", i, j), item})
			}
		}
	}
	return ranges
}

// rangeProblems checks each range by itself.
func rangeProblems(ipam ipamKeys) (problems []error) {
	check := func(key string, keys rangeKeys, needsSubnet bool) {
		written, err := readRange(key, keys)
		if err != nil {
			problems = append(problems, err)
			return
		}
		if _, problem := written.check(); problem != nil && (needsSubnet || written.subnet.IsValid()) {
			problems = append(problems, problem)
		}
	}
	check("ipam", ipam.rangeKeys, false)
	for _, r := range listedRanges(ipam) {
		check(r.key, keysOf[rangeKeys](r.object), true)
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
	addUnknown := func(parent string, object value, known []string) {
		for _, name := range namesIn(object) {
			if !containsFold(known, name) {
				ignored = append(ignored, IgnoredKey{parent, name, known})
			}
		}
	}
	inRange := []string{"subnet", "rangeStart", "rangeEnd", "gateway"}
	inIPAM := slices.Concat(inRange, OurKeys(), []string{"type", "name", "ranges", "routes", "dataDir", "resolvConf"})
	addUnknown("ipam", u.plugin.IPAM.value, inIPAM)
	for _, r := range listedRanges(u.ipam) {
		addUnknown(r.key, r.object, inRange)
	}
	for _, name := range namesIn(u.plugin.whole) {
		if containsFold(OurKeys(), name) {
			ignored = append(ignored, IgnoredKey{Name: name})
		}
	}
	return ignored
}

// OurKeysInUse returns the keys of the ipam object that stock host-local would ignore.
func (u Usage) OurKeysInUse() []string {
	keys := keysOf[anyKeys](u.plugin.IPAM.value)
	isEmpty := func(name string) bool { return string(keys[name]) == `""` }
	names := slices.DeleteFunc(namesIn(u.plugin.IPAM.value), isEmpty)
	used := slices.DeleteFunc(OurKeys(), func(key string) bool { return !containsFold(names, key) })
	hasNoGateway := func(r listedRange) bool { return keysOf[rangeKeys](r.object).Gateway.text() == noGateway }
	if u.ipam.Gateway.text() == noGateway || slices.ContainsFunc(listedRanges(u.ipam), hasNoGateway) {
		used = append(used, `gateway: "none"`)
	}
	return used
}

// namesIn returns in order the keys of an object that are not null.
func namesIn(object value) []string {
	keys := keysOf[anyKeys](object)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(keys)), func(name string) bool { return keys[name] == nil })
}

func containsFold(list []string, word string) bool {
	return slices.ContainsFunc(list, func(s string) bool { return strings.EqualFold(s, word) })
}
