package netconf

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// This file reads the key sharedRange, and the spec of the IPAMRange that it names.

// SharedRange is the checked spec of an IPAMRange.
type SharedRange struct {
	Sets             iprange.Sets
	Cooldown, Sticky time.Duration
	// SelectsNamespaces is whether it has a namespaceSelector, which only the leaser reads.
	SelectsNamespaces bool
}

// SetOf returns the index of the range set that gives addr, in turn or on request, or -1.
func (r SharedRange) SetOf(addr netip.Addr) int {
	return slices.IndexFunc(r.Sets, func(set iprange.Set) bool { return set.Usable(addr) || set.OnRequest(addr) })
}

// GivesInTurn reports whether addr can go to a pod that asks for no particular address.
func (r SharedRange) GivesInTurn(addr netip.Addr) bool {
	return slices.ContainsFunc(r.Sets, func(set iprange.Set) bool { return set.Usable(addr) })
}

// ParseSharedRange checks the JSON of a spec. Its keys mean what they do under ipam, so the same code reads them.
func ParseSharedRange(spec []byte) (SharedRange, error) {
	r, err := parseSharedRange(spec)
	if e, ok := errors.AsType[*Error](err); ok {
		rename := strings.NewReplacer("ipam.", "spec.").Replace
		key := rename(e.Key)
		if key == "ipam" {
			key = "spec.ranges"
		}
		return SharedRange{}, &Error{rename(e.Msg), rename(e.Details), Fault{key, rename(e.What), rename(e.Want)}}
	}
	return r, err
}

func parseSharedRange(spec []byte) (SharedRange, error) {
	all, err := asObject[ipamKeys]("spec", spec)
	if err != nil {
		return SharedRange{}, err
	}
	keys := ipamKeys{
		Ranges: all.Ranges, Exclude: all.Exclude, RequestOnly: all.RequestOnly,
		tuningKeys: tuningKeys{Cooldown: all.Cooldown, Sticky: all.Sticky},
	}
	var c Config
	if c.Sets, err = rangeSets(keys, nil, "1.0.0"); err != nil {
		return SharedRange{}, err
	}
	if len(c.Sets) == 0 {
		return SharedRange{}, refuse("ipam", "no IP ranges specified", "set spec.ranges, as in [[{subnet: 10.0.0.0/24}]]")
	}
	err = firstError(slices.Concat(c.readOurKeys(keys, Defaults{}), strayRequestOnly(keys, c.Sets)))
	for i, set := range c.Sets {
		if err == nil && set.Capacity() == 0 && len(set.RequestOnly) == 0 {
			err = refuse("ipam.exclude", fmt.Sprintf("ipam.exclude and the gateway leave no address in range set %d", i), "exclude fewer")
		}
	}
	var selecting struct{ NamespaceSelector *struct{} }
	_ = json.Unmarshal(spec, &selecting) // the API server has checked the selector
	return SharedRange{c.Sets, c.Cooldown, c.Sticky, selecting.NamespaceSelector != nil}, err
}

// NextHops returns the routers that the config's routes name.
func (c *Config) NextHops() (hops []netip.Addr) {
	for _, route := range c.Routes {
		if route == nil {
			continue
		}
		if hop, isNamed := netip.AddrFromSlice(route.GW); isNamed {
			hops = append(hops, hop.Unmap())
		}
	}
	slices.SortFunc(hops, netip.Addr.Compare)
	return slices.Compact(hops)
}

// Use gives a config that names a shared range the addresses and the cooldown of that range.
func (c *Config) Use(r SharedRange) error {
	c.Sets = r.Sets
	c.Cooldown, c.Origins[cooldownAt] = r.Cooldown, FromSharedRange
	// The cluster remembers pods' names, so the node sets nothing aside by itself.
	c.Sticky, c.Origins[stickyAt] = 0, FromSharedRange
	c.Options = c.Keeping
	return cmp.Or(checkTogether(c.Sets, c.CNIVersion), checkNoGateway(c.plugin, c.Sets))
}

// sharedRange reads that key. It refuses the keys beside it that only the IPAMRange may set.
func sharedRange(ipam ipamKeys, runtimeRanges value) (ident.RangeName, error) {
	const key = "ipam.sharedRange"
	if ipam.SharedRange.value == nil {
		return "", nil
	}
	name := ident.RangeName(ipam.SharedRange.text())
	if !name.Valid() {
		return "", invalid(key, ipam.SharedRange.value, "want the name of an IPAMRange, in lower-case letters, digits and -")
	}
	if passed, _ := asList("", runtimeRanges, MaxRanges); len(passed) > 0 {
		return "", refuse(key, key+" cannot stand beside the ranges that the runtime passes",
			"remove ipRanges from the plugin's capabilities")
	}
	for _, other := range []struct {
		key string
		value
	}{
		{"ranges", ipam.Ranges.value}, {"subnet", ipam.Subnet}, {"rangeStart", ipam.RangeStart.value}, {"rangeEnd", ipam.RangeEnd.value},
		{"gateway", ipam.Gateway.value}, {"exclude", ipam.Exclude.value}, {"requestOnly", ipam.RequestOnly.value},
		{"cooldown", ipam.Cooldown.value}, {"sticky", ipam.Sticky.value},
	} {
		if other.value != nil {
			return "", refuse("ipam."+other.key, key+" cannot stand beside ipam."+other.key,
				"move that into the IPAMRange "+string(name))
		}
	}
	return name, nil
}

// SharedRange returns the name of the IPAMRange that the config uses, or "".
func (u Usage) SharedRange() ident.RangeName {
	name, _ := sharedRange(u.ipam, nil)
	return name
}

// IPAM returns the JSON of the plugin's ipam object.
func (u Usage) IPAM() []byte { return u.plugin.IPAM.value }

// SpecKeys returns those of the ipam object's keys that an IPAMRange would take over, with its subnet among the ranges.
func (u Usage) SpecKeys() map[string]json.RawMessage {
	type written struct {
		Subnet     string `json:"subnet"`
		RangeStart string `json:"rangeStart,omitempty"`
		RangeEnd   string `json:"rangeEnd,omitempty"`
		Gateway    string `json:"gateway,omitempty"`
	}
	var ranges [][]written
	for _, set := range u.OwnRanges() {
		var list []written
		for _, r := range set.Ranges {
			w, hosts := written{Subnet: r.Subnet.String()}, iprange.HostsOf(r.Subnet)
			if r.First != hosts.First {
				w.RangeStart = r.First.String()
			}
			if r.Last != hosts.Last {
				w.RangeEnd = r.Last.String()
			}
			if !r.Gateway.IsValid() {
				w.Gateway = noGateway
			} else if r.Gateway != r.Subnet.Addr().Next() {
				w.Gateway = r.Gateway.String()
			}
			list = append(list, w)
		}
		ranges = append(ranges, list)
	}
	keys := map[string]json.RawMessage{}
	keys["ranges"], _ = json.Marshal(ranges) // they are only text
	for key, v := range map[string]value{
		"exclude": u.ipam.Exclude.value, "requestOnly": u.ipam.RequestOnly.value, "cooldown": u.ipam.Cooldown.value, "sticky": u.ipam.Sticky.value,
	} {
		if v != nil {
			keys[key] = json.RawMessage(v)
		}
	}
	return keys
}

// TryWith returns why an ADD would refuse the config, if its shared range were r.
func (u Usage) TryWith(r SharedRange) error {
	c := Config{plugin: u.plugin, CNIVersion: u.CNIVersion}
	return cmp.Or(firstError(u.Problems()), c.Use(r))
}
