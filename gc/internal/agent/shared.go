package agent

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/lease"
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

// serveLeases reads the files for each request. After a restore of etcd, the monitor must hear what is true now.
func (a *Agent) serveLeases(w http.ResponseWriter, r *http.Request) {
	const dir = hostRoot + leasedir.Default
	// One reader at a time, so that no crowd of clients keeps ADD from the leases' lock.
	a.readingLeases.Lock()
	identity, err := dir.Identity()
	var report lease.Report
	if err == nil {
		report, err = dir.Report(r.Context(), identity)
	}
	a.readingLeases.Unlock()
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(report) // the monitor may have gone
}
