package report

import (
	"bufio"
	"encoding/json"
	"io"
	"net/netip"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// The types here are the documented output. Fields may be added, never changed.

// Finding is one line of a report.
type Finding struct {
	Network    store.Network     `json:"network"`
	DataDir    string            `json:"dataDir"`
	Address    netip.Addr        `json:"address"`
	Owner      store.ContainerID `json:"owner"`
	IfName     store.IfName      `json:"ifName"`
	Pod        *Pod              `json:"pod"`
	AgeSeconds int64             `json:"ageSeconds"`
	Verdict    gc.Verdict        `json:"verdict"`
	Reason     string            `json:"reason"`
	Orphan     bool              `json:"orphan"`
	Action     gc.Action         `json:"action"`
}

// Pod names a finding's pod.
type Pod struct {
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	UID       store.PodUID `json:"uid"`
}

// PodOf returns nil for no pod.
func PodOf(pod store.Pod) *Pod {
	if pod == (store.Pod{}) {
		return nil
	}
	return (*Pod)(&pod)
}

func (p *Pod) fullName() string {
	if p == nil {
		return ""
	}
	return ident.FullName(store.Pod(*p))
}

// Outcome opens every document.
type Outcome struct {
	// Complete is false if a witness is missing.
	Complete bool     `json:"complete"`
	Errors   []string `json:"errors"`
	// KernelOnly is set if no runtime was asked.
	KernelOnly bool `json:"kernelOnly,omitempty"`
}

// Document is the output of a run, of list and of release.
type Document struct {
	Outcome
	DryRun   bool               `json:"dryRun"`
	Verdicts map[gc.Verdict]int `json:"verdicts"`
	Actions  map[gc.Action]int  `json:"actions"`
	// Withheld is only in the output of list.
	Withheld []Withheld `json:"withheld,omitempty"`
	// Findings is written by [WriteJSON] one at a time.
	Findings []Finding `json:"findings,omitempty"`
}

// WriteJSON writes a [Document], with one finding to a line.
func WriteJSON(w io.Writer, outcome Outcome, fs Findings, dryRun bool) error {
	doc := Document{Outcome: outcome, DryRun: dryRun, Withheld: fs.Withheld}
	doc.Verdicts, doc.Actions = fs.Tally()
	head, err := json.Marshal(doc)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(w, 64<<10)
	_, _ = out.Write(append(head[:len(head)-1], `,"findings":[`...)) // Flush reports errors
	separator := "\n"
	for s, f := range fs.All() {
		item := Finding{
			Network: s.Network(), DataDir: s.DataDir(), Address: f.Addr, Owner: f.Owner.ID, IfName: f.Owner.IfName,
			AgeSeconds: int64(f.Age.Seconds()), Verdict: f.Verdict, Reason: f.Reason,
			Orphan: f.Orphan, Action: f.Action, Pod: PodOf(f.Pod),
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

// StatusDocument is the output of status.
type StatusDocument struct {
	Outcome
	Networks []NetworkStatus `json:"networks"`
	Plugin   swap.Status     `json:"plugin"`
}

// NetworkStatus is one network. Its settings are null or empty if unknown.
type NetworkStatus struct {
	Network         store.Network               `json:"network"`
	DataDir         string                      `json:"dataDir"`
	RangesFrom      string                      `json:"rangesFrom"`
	CooldownSeconds *float64                    `json:"cooldownSeconds"`
	CooldownPolicy  netconf.Policy              `json:"cooldownPolicy"`
	RangeSets       []SetStatus                 `json:"rangeSets"`
	Outside         Count                       `json:"outside"`
	OnRequest       Count                       `json:"onRequest,omitzero"`
	Settings        []netconf.Setting           `json:"settings,omitempty"`
	Verdicts        map[gc.Verdict]int          `json:"verdicts"`
	Orphans         int                         `json:"orphans"`
	StickySeconds   float64                     `json:"stickySeconds"`
	Reclaims        uint64                      `json:"reclaims"`
	LostDELs        uint64                      `json:"lostDels"`
	RefusedADDs     map[eventlog.Counter]uint64 `json:"refusedAdds"`
	FailedLooks     uint64                      `json:"failedLooks"`
	Shared          bool                        `json:"shared"`
	OtherMachines   []string                    `json:"otherMachines,omitempty"`
	Advice          []string                    `json:"advice"`
}

// Count is a number of reservations. Leaked is null if a witness is missing.
type Count struct {
	Used   int  `json:"used"`
	Leaked *int `json:"leaked"`
}

// SetStatus is one range set. Capacity and Free are decimal strings, as the size
// of an IPv6 range does not fit the numbers of most JSON readers.
type SetStatus struct {
	Ranges   []string `json:"ranges"`
	Capacity string   `json:"capacity"`
	Count
	Cooling  int    `json:"cooling"`
	Free     string `json:"free"`
	SetAside int    `json:"setAside"`
	// Unreserved of the used addresses have no file.
	Unreserved int `json:"unreserved"`
}

// WriteStatusJSON writes a [StatusDocument].
func WriteStatusJSON(w io.Writer, outcome Outcome, status Status, plugin swap.Status) error {
	count := func(c node.Count) Count {
		if outcome.Complete {
			return Count{c.Used, &c.Leaked}
		}
		return Count{Used: c.Used}
	}
	doc := StatusDocument{Outcome: outcome, Networks: []NetworkStatus{}, Plugin: plugin}
	for _, u := range status.Usage {
		n := NetworkStatus{
			Network: u.Store.Network(), DataDir: u.Store.DataDir(), RangesFrom: u.Source, CooldownPolicy: u.Policy,
			RangeSets: []SetStatus{}, Outside: count(u.Outside), Verdicts: u.Verdicts, Orphans: u.Orphans,
			StickySeconds: u.Sticky.Seconds(),
			Reclaims:      u.Counters[eventlog.Reclaims], LostDELs: u.Counters[eventlog.LostDELs],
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
			set := SetStatus{Capacity: s.Capacity.String(), Count: count(s.Count), Cooling: s.Cooling,
				Free: s.Free.String(), SetAside: s.SetAside, Unreserved: s.Unreserved}
			for _, r := range s.Ranges {
				set.Ranges = append(set.Ranges, r.String())
			}
			n.RangeSets = append(n.RangeSets, set)
		}
		doc.Networks = append(doc.Networks, n)
	}
	return WriteIndented(w, doc)
}

// document is any command's output, all of which open with an [Outcome].
type document interface{ isDocument() }

func (Outcome) isDocument() {}

// WriteIndented writes a document for people to read too.
func WriteIndented(w io.Writer, doc document) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(doc)
}
