package node

import (
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// Supply says what a new pod would meet in a range set. dead are the addresses that the plugin's own
// healer has found an ADD would reclaim, and isCurrent is whether that was of the files as they are now.
func (r Ranges) Supply(s SetUsage, dead []netip.Addr, isCurrent bool) nodestate.Supply {
	switch {
	case s.Free.Sign() > 0,
		r.SharedRange != "", // a pod would fare no better on another node
		s.Capacity.Sign() == 0 && len(s.RequestOnly) > 0,
		s.Cooling > 0 && !r.CooldownRefuses():
		return nodestate.Available
	case r.Reclaim && slices.ContainsFunc(dead, s.Usable) && isCurrent:
		return nodestate.Available
	case s.Cooling > 0:
		return nodestate.Cooling
	case r.Reclaim && !isCurrent:
		return nodestate.Unknown
	}
	return nodestate.None
}
