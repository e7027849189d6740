package ipam

import (
	"os"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
)

// refuseOwnNetNS makes skel's check that CNI_NETNS is not the plugin's own netns, and
// turns skel's off. skel checks only after an ADD, which leaves the reservation behind,
// and it starts a thread to do so.
func refuseOwnNetNS(args *skel.CmdArgs, isOwn bool) error {
	allowed := args.NetnsOverride == "1" || strings.EqualFold(args.NetnsOverride, "true")
	args.NetnsOverride = "1"
	if isOwn && !allowed {
		return types.NewError(types.ErrInvalidNetNS,
			"plugin's netns and netns from CNI_NETNS should not be the same", "")
	}
	return nil
}

// isOwnNetNS is for DEL, in which no thread leaves the plugin's netns.
func isOwnNetNS(path string) bool {
	theirs, err := os.Stat(path)
	if err != nil {
		return false
	}
	ours, err := os.Stat("/proc/self/ns/net")
	return err == nil && os.SameFile(theirs, ours)
}
