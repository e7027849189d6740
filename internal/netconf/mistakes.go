package netconf

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// Mistakes returns the parts of a config that are well formed, and cannot do what they
// were written for. ipam-gc check reports these, and the plugin does not look for them.
func (u Usage) Mistakes() (found []Fault) {
	ipam := u.ipam
	if !u.Named && passesIPAMOn(u.Main) && len(namesIn(u.plugin.IPAM.value)) > 0 {
		found = append(found, Fault{"ipam.type", "it is missing, so no IPAM plugin is run", `add "type": "ipam-local"`})
	}
	for _, key := range []string{"rangeStart", "rangeEnd", "gateway"} {
		if containsFold(namesIn(u.plugin.IPAM.value), key) && ipam.Subnet == nil && passesIPAMOn(u.Main) {
			found = append(found, Fault{"ipam." + key, "it is ignored, as there is no subnet beside it",
				"move it into the range that it is for"})
		}
	}
	routes, _ := asList("", ipam.Routes.value, MaxRoutes)
	for i, raw := range routes {
		if route, err := asObject[routeKeys]("", raw); err == nil && raw != nil && route.Dst == nil {
			found = append(found, Fault{"ipam.routes[" + strconv.Itoa(i) + "]",
				"it has no dst, so the main plugin cannot read the result", `write it as {"dst": "0.0.0.0/0"}`})
		}
	}
	return append(found, u.mistakesInExclude(ipam)...)
}

// StrayRouters returns the routes that the main plugin cannot add, as the pod's link does not lead to their gw.
func (u Usage) StrayRouters() (found []Fault) {
	sets := u.OwnRanges()
	if len(sets) == 0 || !u.ShowsEverySubnet() || !slices.Contains([]string{"bridge", "macvlan", "ipvlan"}, u.Main) {
		return nil
	}
	subnets := sets.Subnets()
	ipam := u.ipam
	routes, _ := asList("", ipam.Routes.value, MaxRoutes)
	for i, raw := range routes {
		route := keysOf[routeKeys](raw)
		if route.Scope != nil { // it may put a later gw on the link
			break
		}
		gw, _ := parseAddr(route.GW.text())
		if _, onLink := subnets.Find(gw); gw.IsGlobalUnicast() && !onLink {
			found = append(found, Fault{itemKey("routes", i),
				"its gw " + gw.String() + " is in none of the network's subnets, so every ADD fails",
				"name a router in the pods' subnet"})
		}
	}
	return found
}

func (u Usage) mistakesInExclude(ipam ipamKeys) (found []Fault) {
	sets := u.OwnRanges()
	for _, set := range sets {
		if set.Capacity() == 0 && len(set.RequestOnly) == 0 {
			found = append(found, Fault{
				"ipam", fmt.Sprintf("the gateway and ipam.exclude leave no address to give in %s", set),
				"exclude less, or widen the range",
			})
		}
	}
	if len(sets) == 0 || !u.ShowsEverySubnet() {
		return found
	}
	known := sets.Subnets()
	excludes, _ := asList("", ipam.Exclude.value, MaxExcludes)
	for i, item := range excludes {
		if span, err := addressSpan("", item); err == nil {
			if _, inside := known.Overlapping(span); !inside {
				found = append(found, Fault{
					itemKey("exclude", i),
					clip(item) + " lies in none of the network's subnets, so it protects nothing",
					"correct it, or remove it",
				})
			}
		}
	}
	return found
}

// IPAMType returns the type under the plugin's ipam key, or "".
func (u Usage) IPAMType() string { return u.ipam.Type.text() }

// MisnamedIPAM returns a key other than ipam that has a host-local or ipam-local object, or "".
func (u Usage) MisnamedIPAM() string {
	keys := keysOf[anyKeys](u.plugin.whole)
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if kind := keysOf[ipamKeys](keys[key]).Type.text(); kind == "host-local" || kind == "ipam-local" {
			return key
		}
	}
	return ""
}
