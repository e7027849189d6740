package agent

import (
	"context"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// This file is the agent's part in shared ranges. The leaser does the rest, since only that has a token.

// prepareSharedRanges tells the leaser which boot this is, and installs the plugin. It reports whether that was new.
func prepareSharedRanges(ctx context.Context, n *node.Node) (bool, error) {
	if err := leasedir.Default.SetIdentity(leasedir.ThisBoot()); err != nil {
		return false, err
	}
	source, err := swap.FindSource(n.Plugins.Runtime)
	if err != nil {
		return false, err
	}
	return n.Plugins.Provide(ctx, source)
}
