package check

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// This file finds in an IPAMRange what the API server would refuse, and the plugin's parser passes over: unknown keys and bad selectors.

// The keys of each part of a spec. A test compares them with the chart's schema.
var (
	specKeys = []string{
		"cooldown", "exclude", "fenceDeletedNodes", "link", "namespaceSelector", "probe", "ranges", "requestOnly", "sticky", "whereabouts",
	}
	rangeKeys       = []string{"gateway", "nodeSelector", "rangeEnd", "rangeStart", "subnet"}
	whereaboutsKeys = []string{"namespace", "networkName"}
	selectorKeys    = []string{"matchExpressions", "matchLabels"}
	labelTestKeys   = []string{"key", "operator", "values"}
)

var (
	labelValue = regexp.MustCompile(`^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$`)
	labelKey   = regexp.MustCompile(`^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$`)
	// kubectl reads these words as true or false unless they are quoted.
	truthWord = regexp.MustCompile(`^([yYnN]|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$`)
)

// specFaults are those of one spec.
type specFaults []netconf.Fault

func (f *specFaults) add(key, what, want string) {
	*f = append(*f, netconf.Fault{Key: key, What: what, Want: want})
}

// object returns the keys of a mapping, and notes those that are not known. With no known keys, it takes any.
func (f *specFaults) object(path string, value yaml.Node, known []string) (keys map[string]yaml.Node) {
	if !value.IsZero() && value.Decode(&keys) != nil {
		f.add(path, "it is no mapping", "write it as {KEY: VALUE}")
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if known != nil && !slices.Contains(known, key) {
			f.add(path+"."+key, "an IPAMRange has no such key", "the keys there are "+strings.Join(known, ", "))
		}
	}
	return keys
}

func (f *specFaults) list(path string, value yaml.Node) (items []yaml.Node) {
	if !value.IsZero() && value.Decode(&items) != nil {
		f.add(path, "it is no list", "write it as [ITEM, ITEM]")
	}
	return items
}

// faultsInSpec takes one whose ranges the plugin's parser may yet refuse.
func faultsInSpec(spec yaml.Node) (f specFaults) {
	keys := f.object("spec", spec, specKeys)
	var sets [][]yaml.Node
	ranges := keys["ranges"]
	_ = ranges.Decode(&sets) // that parser says what is wrong with their form
	for i, set := range sets {
		for j, r := range set {
			path := fmt.Sprintf("spec.ranges[%d][%d]", i, j)
			f.labels(path+".nodeSelector", f.object(path, r, rangeKeys)["nodeSelector"])
		}
	}
	f.object("spec.whereabouts", keys["whereabouts"], whereaboutsKeys)
	const path = "spec.namespaceSelector"
	selector := f.object(path, keys["namespaceSelector"], selectorKeys)
	f.labels(path+".matchLabels", selector["matchLabels"])
	for i, test := range f.list(path+".matchExpressions", selector["matchExpressions"]) {
		f.labelTest(fmt.Sprintf("%s.matchExpressions[%d]", path, i), test)
	}
	for _, key := range []string{"probe", "fenceDeletedNodes"} {
		if value := followed(keys[key]); !value.IsZero() && (value.Decode(new(bool)) != nil || value.Style != 0) {
			f.add("spec."+key, "it is neither true nor false", "write one of those, with no quotes")
		}
	}
	return f
}

func (f *specFaults) labels(path string, value yaml.Node) {
	const most = 8
	labels := f.object(path, value, nil)
	if len(labels) > most {
		f.add(path, "it has too many labels", fmt.Sprint("write at most ", most))
	}
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		f.labelKey(path, key)
		f.labelValue(path+"."+key, labels[key])
	}
}

func (f *specFaults) labelKey(path, key string) {
	if !labelKey.MatchString(key) {
		f.add(path, fmt.Sprintf("%.80q is no label's name", key), "write a name such as topology.kubernetes.io/zone")
	}
}

func (f *specFaults) labelValue(path string, written yaml.Node) {
	switch value := followed(written); {
	case value.Kind != yaml.ScalarNode || !labelValue.MatchString(value.Value):
		f.add(path, "it is no label's value", "write at most 63 letters, digits, -, _ and dots")
	case value.ShortTag() != "!!str" || (value.Style == 0 && truthWord.MatchString(value.Value)):
		f.add(path, "kubectl does not read it as text", fmt.Sprintf("write %q", value.Value))
	}
}

func (f *specFaults) labelTest(path string, test yaml.Node) {
	keys := f.object(path, test, labelTestKeys)
	f.labelKey(path+".key", followed(keys["key"]).Value)
	values := f.list(path+".values", keys["values"])
	for i, value := range values {
		f.labelValue(fmt.Sprintf("%s.values[%d]", path, i), value)
	}
	switch operator := followed(keys["operator"]).Value; {
	case !slices.Contains([]string{"In", "NotIn", "Exists", "DoesNotExist"}, operator):
		f.add(path+".operator", fmt.Sprintf("%.40q is none", operator), "write In, NotIn, Exists or DoesNotExist")
	case strings.HasSuffix(operator, "In") != (len(values) > 0):
		f.add(path+".values", "they do not fit the operator", "In and NotIn need values, and the other operators take none")
	}
}
