package report

import (
	"bufio"
	"encoding/json"
	"io"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// WriteJSON writes an [output.Findings], with one finding to a line.
func WriteJSON(w io.Writer, outcome output.Outcome, fs Findings, dryRun bool) error {
	doc := output.Findings{Outcome: outcome, DryRun: dryRun, Withheld: fs.Withheld}
	verdicts, actions := fs.Tally()
	doc.Verdicts = renamed[output.Verdict](verdicts)
	doc.Actions = renamed[output.Action](actions)
	doc.Replays = replaysInJSON(fs.Replays)
	head, err := json.Marshal(doc)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(w, 64<<10)
	_, _ = out.Write(append(head[:len(head)-1], `,"findings":[`...)) // Flush reports errors
	separator := "\n"
	for s, f := range fs.All() {
		item := output.Finding{
			Network: s.Network(), DataDir: s.DataDir(), Address: f.Addr, Owner: f.Owner.ID, IfName: f.Owner.IfName,
			AgeSeconds: int64(f.Age.Seconds()), Verdict: output.Verdict(f.Verdict), Reason: f.Reason,
			Orphan: f.Orphan, Action: output.Action(f.Action), Pod: output.PodOf(f.Pod),
		}
		line, err := json.Marshal(item)
		if err != nil {
			return err
		}
		_, _ = out.WriteString(separator)
		_, _ = out.Write(line)
		separator = ",\n"
	}
	_, _ = out.WriteString("\n]}\n")
	return out.Flush()
}

// WriteStatusJSON writes an [output.Status].
func WriteStatusJSON(w io.Writer, outcome output.Outcome, status Status, plugin output.Installed) error {
	count := func(c node.Count) output.Count {
		if outcome.Complete {
			return output.Count{Used: c.Used, Leaked: &c.Leaked}
		}
		return output.Count{Used: c.Used}
	}
	doc := output.Status{Outcome: outcome, Networks: []output.Network{}, Plugin: plugin}
	for _, u := range status.Usage {
		n := output.Network{
			Network: u.Store.Network(), DataDir: u.Store.DataDir(), RangesFrom: u.Source, CooldownPolicy: string(u.Policy),
			RangeSets: []output.RangeSet{}, Outside: count(u.Outside), Verdicts: renamed[output.Verdict](u.Verdicts), Orphans: u.Orphans,
			StickySeconds: u.Sticky.Seconds(), SharedRange: u.SharedRange, Outward: status.IsOutward(u),
			Reclaims: u.Counters[eventlog.Reclaims], LostDELs: u.Counters[eventlog.LostDELs],
			FailedLooks: u.Counters[eventlog.FailedLooks], Shared: u.Sharing.Shared(), OtherMachines: u.Sharing.Machines,
			RefusedADDs: map[eventlog.Counter]uint64{}, Advice: Advice(u, status.Reader, status.Now),
		}
		for _, cause := range eventlog.Refusals() {
			if count := u.Counters[cause]; count > 0 {
				n.RefusedADDs[cause] = count
			}
		}
		if u.OnRequest.Used > 0 {
			n.OnRequest = count(u.OnRequest)
		}
		if u.Source != "" && !u.Stock {
			n.Settings = u.List()
		}
		if u.Source != "" {
			n.CooldownSeconds = new(u.Ranges.Cooldown.Seconds())
		}
		for _, s := range u.Sets {
			set := output.RangeSet{Capacity: s.Capacity.String(), Count: count(s.Count), Cooling: s.Cooling,
				Free: s.Free.String(), SetAside: s.SetAside, Unreserved: s.Unreserved}
			for _, r := range s.Ranges {
				set.Ranges = append(set.Ranges, r.String())
			}
			n.RangeSets = append(n.RangeSets, set)
		}
		doc.Networks = append(doc.Networks, n)
	}
	return output.Write(w, doc)
}

// renamed converts the keys of counts.
func renamed[To, From ~string](counts map[From]int) map[To]int {
	converted := make(map[To]int, len(counts))
	for key, count := range counts {
		converted[To(key)] = count
	}
	return converted
}
