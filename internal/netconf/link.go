package netconf

import (
	"bytes"
	"cmp"
	"encoding/json"
	"hash/fnv"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/link"
)

// defaultBridge is that of the bridge plugin.
const defaultBridge = "cni0"

// linkOf returns what a main plugin attaches its pods to.
func linkOf(plugin pluginKeys) link.Link {
	number := func(v value) int {
		n, _ := strconv.Atoi(string(v))
		return n
	}
	switch main := plugin.Type.text(); {
	case main == "" || main == "host-local" || main == "ipam-local": // there is no main plugin
		return link.Link{}
	case main == "ptp" || main == "calico":
		return link.Link{Kind: link.Routed}
	case main == "bridge":
		return link.Link{
			Kind: link.Bridge, Name: cmp.Or(clip(plugin.Bridge.text()), defaultBridge), VLAN: number(plugin.VLAN),
			// The bridge gets its address only after the first pod has got its own.
			HostRoutes: plugin.IsGateway.isTrue() || plugin.IsDefaultGateway.isTrue(),
		}
	case (main == "macvlan" || main == "ipvlan" || main == "vlan") && !plugin.LinkInContainer.isTrue():
		return link.Link{Kind: link.Parent, Name: clip(plugin.Master.text()), VLAN: number(plugin.VLANID)}
	}
	// Two configs that differ only in these keys may be one network under two names.
	ignored := []string{"name", "cniVersion", "ipam", "args", "runtimeConfig", "capabilities", "prevResult", "deviceID"}
	digest, keys := fnv.New64a(), keysOf[anyKeys](plugin.whole)
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		text := bytes.NewBufferString(key)
		if !containsFold(ignored, key) && json.Compact(text, keys[key]) == nil {
			digest.Write(text.Bytes())
		}
	}
	return link.Link{Kind: link.Other, Name: strconv.FormatUint(digest.Sum64(), 16)}
}

// Attachment is how a main plugin joins its pods to the host.
type Attachment struct {
	Link link.Link
	// Routed is whether the host gets a route to the pods. ForcesAddress is the key forceAddress of bridge.
	Routed, ForcesAddress bool
}

// Attachment goes by flannel's delegate, which is a bridge with a gateway unless it says otherwise.
func (u Usage) Attachment() Attachment {
	plugin := u.plugin
	if u.Main == "flannel" {
		plugin, _ = asPlugin("delegate", u.plugin.Delegate)
		if plugin.Type == nil {
			plugin.Type = value(`"bridge"`)
		}
		if plugin.IsGateway == nil {
			plugin.IsGateway = value("true")
		}
	}
	a := Attachment{Link: linkOf(plugin), ForcesAddress: plugin.ForceAddress.isTrue()}
	a.Routed = a.Link.Kind == link.Routed || a.Link.HostRoutes
	return a
}

// linkInFormat2 reads a line such as `segment bridge="cni0",100`.
func linkInFormat2(segment string) link.Link {
	key, value, _ := strings.Cut(segment, "=")
	quoted, vlan, _ := strings.Cut(value, ",")
	l := link.Link{Kind: map[string]link.Kind{"routed": link.Routed, "bridge": link.Bridge, "master": link.Parent}[key]}
	l.Name, _ = strconv.Unquote(quoted)
	l.VLAN, _ = strconv.Atoi(vlan)
	if l.Kind == link.Bridge {
		l.Name = cmp.Or(l.Name, defaultBridge)
	}
	return l
}
