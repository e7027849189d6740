package rehearsal

import (
	"cmp"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/ipamlocal/ipam-local/gc/internal/flannel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// This file decides what of a network config is run.
// It runs only the reference plugins that act on nothing but their own netns, the sandbox's, and a data directory.
// Among the others, firewall may talk to firewalld, and bandwidth loads a module that makes links on the host.

// MakesInterface reports whether a plugin is one of those, and gives the sandbox its interface.
func MakesInterface(plugin string) bool {
	return slices.Contains([]string{"bridge", "ptp", "macvlan", "ipvlan", "vlan", "loopback"}, plugin)
}

func adjustsInterface(plugin string) bool {
	return slices.Contains([]string{"portmap", "tuning", "sbr", "vrf"}, plugin)
}

func keepsFiles(ipam string) bool { return ipam == "host-local" || ipam == "ipam-local" }

// Script is the calls of one rehearsal.
type Script struct {
	Network, CNIVersion string
	// PlainVersion is the config's cniVersion. CNIVersion may be a newer one, from its cniVersions.
	PlainVersion string
	Steps        []step
	Second       SecondPod
	// IPRanges and IPs are what a runtime would pass with the call.
	IPRanges json.RawMessage
	IPs      []netip.Addr
	// HasSampleRanges is whether they stand in for ranges that the node does not show.
	HasSampleRanges bool
	// Loopback is whether the plugin of that name runs first, as it does under containerd.
	Loopback bool
	// LeftOut are the config's plugins that are not run.
	LeftOut []string
}

// SecondPod says when a second pod starts. It asks for a host port.
type SecondPod uint8

// The second pod starts beside the first, unless the network has only one address.
const (
	NoSecondPod SecondPod = iota
	BesideTheFirst
	AfterTheFirst
)

// step is one plugin's config. Key leads to it in the file, if it is there as it stands.
type step struct {
	Config object
	Key    string
	AsIs   bool
}

func (s step) ipamType() string { return objectOf(s.Config.get("ipam")).text("type") }

// Types returns the plugins that the script runs, each once.
func (s Script) Types() (types []string) {
	if s.Loopback {
		types = append(types, "loopback")
	}
	for _, step := range s.Steps {
		for _, name := range []string{step.Config.text("type"), step.ipamType()} {
			if name != "" && !slices.Contains(types, name) {
				types = append(types, name)
			}
		}
	}
	return types
}

// SetsOf returns the ranges that the node has for a config.
type SetsOf func(netconf.Usage) iprange.Sets

// Script returns what can be rehearsed of a config file, which has that text. It fails if no runtime could load it.
func (s Stage) Script(file string, text []byte, setsOf SetsOf) (Script, error) {
	list, err := load(file, text)
	if err != nil {
		return Script{}, err
	}
	script := Script{Network: list.Name, CNIVersion: list.CNIVersion, Second: BesideTheFirst}
	script.PlainVersion = cmp.Or(objectOf(text).text("cniVersion"), list.CNIVersion)
	hasInterface := false
	for i, plugin := range list.Plugins {
		next := step{Config: objectOf(plugin.Bytes), AsIs: true}
		if filepath.Ext(file) == ".conflist" {
			next.Key = fmt.Sprintf("plugins[%d].", i)
		}
		name := next.Config.text("type")
		uses, _ := netconf.UsesAs(ident.Network(list.Name), plugin.Bytes) // the plugin will say what is wrong
		for _, use := range uses {
			script.fillCall(use, setsOf(use))
			if use.SharedRange() != "" {
				next.Config = next.Config.with("ipam", script.withOwnRanges(use, setsOf(use)).encode())
			}
		}
		if s.canRun(next) && (MakesInterface(name) || hasInterface) {
			script.Steps = append(script.Steps, next)
			hasInterface = hasInterface || name != "loopback"
			continue
		}
		script.LeftOut = append(script.LeftOut, name)
		if len(uses) > 0 && !hasInterface {
			hasInterface = s.addSubstitute(&script, uses[0], setsOf(uses[0]))
		}
	}
	return script, nil
}

func load(file string, text []byte) (*libcni.NetworkConfigList, error) {
	if filepath.Ext(file) == ".conflist" {
		return libcni.NetworkConfFromFile(file) // it may have plugins in files beside it
	}
	single, err := libcni.NetworkPluginConfFromBytes(text)
	if err != nil {
		return nil, err
	}
	return &libcni.NetworkConfigList{
		Name: single.Network.Name, CNIVersion: single.Network.CNIVersion, Plugins: []*libcni.PluginConfig{single},
	}, nil
}

func (s Stage) canRun(next step) bool {
	name, ipam := next.Config.text("type"), next.ipamType()
	isKnown := MakesInterface(name) || adjustsInterface(name)
	// Such a master is an interface of the pod's, which another network has made.
	needsAnother := string(next.Config.get("linkInContainer")) == "true"
	return isKnown && !needsAnother && s.find(name) != "" && (ipam == "" || (keepsFiles(ipam) && s.has(ipam)))
}

func (s Stage) has(plugin string) bool {
	return s.find(plugin) != "" || (plugin == "host-local" && s.HostLocal != "")
}

// addSubstitute adds what a plugin that is left out would call: flannel's delegate, or else its IPAM alone.
// It reports whether that makes an interface.
func (s Stage) addSubstitute(script *Script, use netconf.Usage, sets iprange.Sets) bool {
	ipamType := "host-local"
	if use.Ours {
		ipamType = "ipam-local"
	}
	if !use.Named || use.Main == "antrea" || !s.has(ipamType) { // Antrea brings its own host-local
		return false
	}
	plugin := objectOf(use.Filled(script.subnetsOf(sets)))
	ipam := objectOf(plugin.get("ipam")).with("type", quoted(ipamType))
	if use.SharedRange() != "" {
		ipam = script.withOwnRanges(use, sets)
	}
	if use.Main == "flannel" {
		ipam = ipam.with("ranges", asRanges(script.subnetsOf(sets)))
		next := step{Config: delegateOf(plugin, use).with("ipam", ipam.encode())}
		if s.canRun(next) {
			script.Steps = append(script.Steps, next)
			return true
		}
		script.LeftOut = append(script.LeftOut, next.Config.text("type"))
	}
	script.Steps = append(script.Steps, step{Config: plugin.with("type", quoted(ipamType)).with("ipam", ipam.encode())})
	return false
}

// withOwnRanges returns an ipam object that needs no lease. A rehearsal must take no address from the cluster.
func (s *Script) withOwnRanges(use netconf.Usage, sets iprange.Sets) object {
	return objectOf(use.IPAM()).without("sharedRange").with("ranges", asRanges(s.subnetsOf(sets)))
}

// delegateOf fills in a flannel plugin's delegate as flannel does.
func delegateOf(plugin object, use netconf.Usage) object {
	subnetFile, _ := use.FlannelFiles()
	env := flannel.Read(subnetFile)
	return objectOf(plugin.get("delegate")).
		orElse("type", quoted("bridge")).
		orElse("isGateway", []byte("true")).
		orElse("mtu", []byte(strconv.Itoa(env.MTU))).
		orElse("ipMasq", []byte(strconv.FormatBool(env.LeavesMasquerading)))
}

// fillCall adds what the config leaves to its caller.
func (s *Script) fillCall(use netconf.Usage, sets iprange.Sets) {
	if use.TakesRuntimeRanges() && len(use.OwnRanges()) == 0 {
		subnets := s.subnetsOf(sets)
		if s.HasSampleRanges { // nothing shows that the node is meant to have IPv6
			subnets = subnets[:1]
		}
		s.IPRanges = asRanges(subnets)
	}
	for _, set := range sets {
		if len(set.UsableSpans()) == 0 && len(set.RequestOnly) > 0 {
			s.IPs = append(s.IPs, set.RequestOnly[0].First)
		}
	}
	hasOneAddress := func(set iprange.Set) bool { return set.Capacity() < 2 }
	if use.RequestsAnAddress() || slices.ContainsFunc(sets, hasOneAddress) {
		s.Second = AfterTheFirst
	}
}

func (s *Script) subnetsOf(sets iprange.Sets) (subnets []netip.Prefix) {
	if len(sets) == 0 {
		s.HasSampleRanges = true
		return netconf.SamplePodCIDRs()
	}
	for _, set := range sets {
		subnets = append(subnets, set.Ranges[0].Subnet)
	}
	return subnets
}

func asRanges(subnets []netip.Prefix) json.RawMessage {
	var sets []string
	for _, subnet := range subnets {
		sets = append(sets, `[{"subnet":"`+subnet.String()+`"}]`)
	}
	return json.RawMessage("[" + strings.Join(sets, ",") + "]")
}

// withoutEachKey yields the script with one key of the file left out, for each key that a network can do without.
func (s Script) withoutEachKey() iter.Seq2[string, Script] {
	needed := []string{"type", "name", "cniVersion", "ipam", "subnet", "ranges", "dataDir", "capabilities"}
	optional := func(o object) []string {
		return slices.DeleteFunc(slices.Sorted(maps.Keys(o)), func(key string) bool { return slices.Contains(needed, key) })
	}
	return func(yield func(string, Script) bool) {
		for i, original := range s.Steps {
			if !original.AsIs {
				continue
			}
			// The keys inside ipam come first: without isGateway, a wrong route may go unnoticed.
			reduced := map[string]object{}
			ipam := objectOf(original.Config.get("ipam"))
			var keys []string
			for _, key := range optional(ipam) {
				keys = append(keys, "ipam."+key)
				reduced["ipam."+key] = original.Config.with("ipam", ipam.without(key).encode())
			}
			for _, key := range optional(original.Config) {
				keys = append(keys, key)
				reduced[key] = original.Config.without(key)
			}
			for _, key := range keys {
				changed := s
				changed.Steps = slices.Clone(s.Steps)
				changed.Steps[i].Config = reduced[key]
				if !yield(original.Key+key, changed) {
					return
				}
			}
		}
	}
}
