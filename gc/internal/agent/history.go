package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// printHistory prints each network's events as lines of JSON until ctx ends. It notes its place in the
// network's side state only after a line is out, so a restart repeats some lines at worst.
func (a *Agent) printHistory(ctx context.Context) {
	places := map[output.Source]history.Position{}
	out := json.NewEncoder(a.History)
	for stopping := false; !stopping; {
		stopping = gc.Sleep(ctx, time.Second) != nil
		a.mu.Lock()
		watched, boot := a.found.Watched, a.found.Boot
		a.mu.Unlock()
		for _, w := range watched {
			s := w.open(boot)
			source := output.Source{Node: NodeName(), Network: w.Network, DataDir: w.DataDir}
			from, known := places[source]
			if !known {
				from = history.SavedPosition(s)
			}
			to, err := history.ReadOn(s, from,
				func(e eventlog.Event) error { return out.Encode(holdings.LineOf(source, e)) })
			places[source] = to
			if to != from {
				history.SavePosition(s, to)
			}
			if err != nil {
				fmt.Fprintln(a.Log, "ipam-gc: agent: print the history:", err)
			}
		}
	}
}
