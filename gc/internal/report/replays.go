package report

import (
	"fmt"
	"strings"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file tells of the host ports that a run has removed.

func replayVerb(action gc.Action) string {
	switch action {
	case gc.Replayed:
		return "removed"
	case gc.WouldReplay:
		return "would remove"
	default:
		return "could not remove"
	}
}

// DescribeReplay is a replay in one line.
func DescribeReplay(r gc.Replay) string {
	sandbox := table.Owner(r.ID)
	if r.Pod.Name != "" {
		sandbox += " (" + ident.FullName(r.Pod) + ")"
	}
	var addrs []string
	for _, a := range r.Addrs {
		addrs = append(addrs, a.String())
	}
	return fmt.Sprintf("%s the host ports of %s, which has ended, to %s on network %s",
		replayVerb(r.Action), sandbox, strings.Join(addrs, " and "), r.Network.Network())
}

// summariseReplays returns a few words for each kind of outcome.
func summariseReplays(replays []gc.Replay) (parts []string) {
	counts := map[gc.Action]int{}
	for _, r := range replays {
		counts[r.Action]++
	}
	for _, action := range []gc.Action{gc.Replayed, gc.WouldReplay, gc.Failed} {
		if counts[action] > 0 {
			parts = append(parts, replayVerb(action)+" the host ports of "+table.Plural(counts[action], "container"))
		}
	}
	return parts
}

func replaysInJSON(replays []gc.Replay) (items []output.Replay) {
	for _, r := range replays {
		item := output.Replay{
			Network: r.Network.Network(), DataDir: r.Network.DataDir(), Addresses: r.Addrs,
			Owner: r.ID, Pod: output.PodOf(r.Pod), Action: output.Action(r.Action),
		}
		if r.Err != nil {
			item.Error = r.Err.Error()
		}
		items = append(items, item)
	}
	return items
}
