package netconf

import (
	"fmt"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// noGateway is the value of gateway that keeps no address back for one.
const noGateway = "none"

// checkNoGateway refuses a range with no gateway under a main plugin that needs one.
// bridge would not fail: it would give itself an address that a pod can have too.
func checkNoGateway(plugin pluginKeys, sets []iprange.Set) error {
	for _, set := range sets {
		for _, r := range set.Ranges {
			if r.Gateway.IsValid() {
				continue
			}
			own := r.Subnet.Addr().Next()
			isUsable := func(s iprange.Set) bool { return s.Usable(own) }
			switch main := plugin.Type.text(); {
			case main == "ptp":
				return refuse("ipam", fmt.Sprintf(`ptp needs a gateway, and %s has "gateway": "none"`, r.Subnet),
					"remove that key")
			case main == "bridge" && (plugin.IsGateway.isTrue() || plugin.IsDefaultGateway.isTrue()) &&
				slices.ContainsFunc(sets, isUsable):
				return refuse("ipam",
					fmt.Sprintf(
						`bridge takes %s as its own address, and with "gateway": "none" a pod would get it too`, own),
					"remove that key, or isGateway and isDefaultGateway")
			}
		}
	}
	return nil
}
