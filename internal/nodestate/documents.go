package nodestate

import (
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file says a state as the node's own commands would, so that the cluster's code reads one shape, whoever has told it.

// Status returns as much of the output of ipam-gc status as a state has.
func (s State) Status() output.Status {
	status := output.Status{Outcome: output.Outcome{Errors: []string{}}, Networks: []output.Network{}}
	status.Plugin.HostLocal = output.Binary{Kind: output.Program(s.Plugin.Name), Version: s.Plugin.Version}
	for _, n := range s.Networks {
		network := output.Network{
			Network: ident.Network(n.Name), DataDir: n.DataDir, SharedRange: ident.RangeName(n.SharedRange), Outward: n.Outward,
			Settings: n.Settings, Verdicts: map[output.Verdict]int{}, Orphans: n.Orphans, RangeSets: []output.RangeSet{},
		}
		for verdict, count := range n.Verdicts {
			network.Verdicts[output.Verdict(verdict)] = count
		}
		for _, setting := range n.Settings {
			if setting.Key == "cooldownPolicy" { // only ipam-local has one
				network.CooldownPolicy, status.Plugin.IPAMLocal.Kind = setting.Value, output.IPAMLocal
			}
		}
		for _, set := range n.Sets {
			network.RangeSets = append(network.RangeSets,
				output.RangeSet{Ranges: set.Ranges, Capacity: set.Capacity, Count: output.Count{Used: set.Used}, Cooling: set.Cooling, Free: set.Free})
		}
		status.Networks = append(status.Networks, network)
	}
	return status
}

// Check returns as much of the output of ipam-gc check as a state has.
func (s State) Check() output.Check {
	return output.Check{Outcome: output.Outcome{Errors: []string{}}, Problems: s.Problems, Warnings: s.Warnings, Skipped: s.Skipped}
}
