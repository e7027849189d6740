package cli

import (
	"encoding/json"
	"errors"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/agent"
	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/store"
)

const (
	// followEvery is how often the logs are read, and discoverEvery how often new networks are sought.
	followEvery, discoverEvery = 200 * time.Millisecond, 2 * time.Second
)

// follow prints events until it is interrupted. A network that appears later is read from its start.
func (s *session) follow(query holdings.Query, zone *time.Location) error {
	s.DiscoverFiles()
	s.warn()
	places := map[string]history.Position{}
	for _, n := range s.Node.Networks {
		s.Err = errors.Join(s.Err, n.Store.CheckSideState())
		if query.Since.IsZero() {
			places[n.Store.Dir()] = history.End(n.Store)
		}
	}
	if s.Err != nil {
		return nil
	}
	for discovered := time.Now(); ; {
		// After an interrupt it reads once more, so that nothing before it is lost.
		interrupted := gc.Sleep(s.ctx, followEvery) != nil
		if interrupted || time.Since(discovered) > discoverEvery {
			s.DiscoverFiles()
			s.Err, discovered = nil, time.Now() // what it could not find may be there next time
		}
		for _, n := range s.Node.Networks {
			var err error
			places[n.Store.Dir()], err = history.ReadOn(n.Store, places[n.Store.Dir()], func(e eventlog.Event) error {
				if e.Wall.Before(query.Since) || !query.Matches(e.Addr, e.Owner.ID, e.Pod) {
					return nil
				}
				return s.printEvent(n.Store, e, zone)
			})
			if err != nil {
				return err
			}
		}
		if interrupted {
			return nil
		}
	}
}

func (s *session) printEvent(network *store.Store, e eventlog.Event, zone *time.Location) error {
	source := output.Source{Node: agent.NodeName(), Network: network.Network(), DataDir: network.DataDir()}
	line := holdings.LineOf(source, e)
	if s.output == asJSON {
		return json.NewEncoder(s.stdout).Encode(line)
	}
	line.At = line.At.In(zone)
	return s.println(line.String())
}
