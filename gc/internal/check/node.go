package check

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/store"
)

// collectorPeriod is how long a node may go without a collection. The timer and the
// agent run once a minute.
const collectorPeriod = 15 * time.Minute

// Facts is what has been learnt of a node.
type Facts struct {
	Context context.Context
	*node.Node
	Report *gc.Report
	Plugin output.Installed
	Host   *Host
	// NoRuntime is whether the kernel's evidence was used alone.
	NoRuntime bool
	// Rehearsals are those that need not be repeated.
	Rehearsals rehearsal.Memory
	Now        store.Instant
	Kubelet    Kubelet
	// Observing is whether an agent watches the node and is meant to change nothing.
	Observing bool
}

// Node checks the configs, the host's links, the plugins, the evidence, the collector and the ranges.
func (r *Result) Node(f Facts) {
	usage := f.Measure(f.Report)
	r.facts, r.answers, r.usage = &f, map[string]answer{}, map[store.Network][]*node.Usage{}
	for i, u := range usage {
		r.usage[u.Store.Network()] = append(r.usage[u.Store.Network()], &usage[i])
	}
	r.configFiles(f.ConfFiles)
	if len(f.ConfFiles) == 0 && len(f.Networks) == 0 {
		r.fail(onNode(NoConfig,
			"there is no CNI config in "+strings.Join(slices.Sorted(slices.Values(f.ConfDirs)), " or "),
			"install a pod network, or name its directory with --cni-conf-dir"))
	}
	if f.Runtime.Complaint != "" {
		r.fail(onNode(NotReady, f.Runtime.Name+" starts no pod, and says: "+f.Runtime.Complaint,
			"mend the other problems\nif there are none, restart "+f.Runtime.Name))
	}
	r.defaults(netconf.DefaultsFile, f.DefaultsErrors)
	r.links()
	for _, n := range r.networks {
		if !n.spare {
			r.neededFiles(n)
		}
	}
	for _, s := range r.configs {
		isOfRuntime := s.chosen && (f.Runtime.ConfDir == "" || sameDir(filepath.Dir(s.file), f.Runtime.ConfDir))
		// An engine that is no CRI runtime uses every config, and only the admin knows where its plugins are.
		isOfEngine := f.PluginsAreCertain && !s.spare
		if (f.NoRuntime && isOfEngine) || (!f.NoRuntime && isOfRuntime) {
			r.otherPlugins(s)
		}
	}
	r.ipamPlugin()
	for _, s := range r.configs {
		r.rehearse(s)
	}
	r.kubelet()
	r.evidence()
	r.conflicts()
	r.cutOffPods()
	r.collector(usage)
	r.leasers(usage)
	for i := range usage {
		r.dataDir(&usage[i])
		r.failedLooks(&usage[i])
		r.sharing(&usage[i])
		r.capacity(&usage[i])
	}
}

func sameDir(a, b string) bool {
	x, _ := os.Stat(a)
	y, _ := os.Stat(b)
	return os.SameFile(x, y)
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }

func (r *Result) evidence() {
	if err := r.facts.Report.Trouble; err != nil {
		r.warn(onNode(NoEvidence, "a netns cannot be seen whole, so what may be its own is kept: "+oneLine(err),
			"if it lasts, end the pod or the process that has that netns"))
	}
	switch f := r.facts; {
	case f.Report.QueryErr != nil:
		r.fail(onNode(NoEvidence, "nothing can be freed: "+oneLine(f.Report.QueryErr),
			"run it as root on the host, while the runtime is up"))
	case f.Report.VisibilityErr != nil:
		r.fail(onNode(NoEvidence, "not every sandbox can be seen: "+oneLine(f.Report.VisibilityErr),
			"run it as root on the host"))
	case f.NoRuntime:
		r.pass("the kernel can be asked about sandboxes; no CRI runtime is asked")
	default:
		runtime := strings.TrimSpace("the runtime " + f.Runtime.Name + " " + f.Runtime.Version)
		r.pass(runtime + " answers, and the kernel can be asked about sandboxes")
	}
}

// failedLookTime is how long the error of an ADD's look is worth a warning.
const failedLookTime = 24 * time.Hour

// tryLook asks the kernel what an ADD of ipam-local would ask it, and returns the error or "".
func (r *Result) tryLook(u *node.Usage) string {
	_, err := kernel.New().Holders(r.facts.Context, kernel.Question{Ranges: u.Ranges.Sets, Link: u.Link, Brief: true})
	if err == nil || errors.Is(err, fs.ErrPermission) { // evidence reports a lack of rights
		return ""
	}
	return oneLine(err)
}

// failedLooks goes first by what ADDs have met, since they may run with fewer rights than this process.
func (r *Result) failedLooks(u *node.Usage) {
	at, why := u.Store.LastFailedLook()
	if age := r.facts.Now.Wall.Sub(at); age > failedLookTime {
		why = ""
	} else if why != "" {
		why += fmt.Sprintf("; last met %s ago, by %d so far", max(age, 0).Truncate(time.Second), u.Counters[eventlog.FailedLooks])
	}
	if why == "" && u.InConfig && len(u.Ranges.Sets) > 0 {
		why = r.tryLook(u)
	}
	if why != "" {
		r.warn(onNode(CannotAsk, fmt.Sprintf(
			"ADD on network %s cannot ask the kernel who has an address (%s); pods start, "+
				"but an address whose file is lost can go to a second pod",
			u.Store.Network(), why),
			"mend what the error names\nADD needs Linux 5.0 or later, /proc, and netlink with CAP_NET_ADMIN"))
	}
}

func (r *Result) sharing(u *node.Usage) {
	var remedies []string
	message := "it has reservations of " + strings.Join(u.Sharing.Machines, ", ") + ", which nothing here frees"
	if u.Sharing.Shared() {
		message = report.DescribeSharing(u.Sharing)
		remedies = append(remedies, "give each node a data directory of its own")
	}
	for _, machine := range u.Sharing.Machines {
		remedies = append(remedies, "a disk that was cloned from "+machine+" has its reservations too", r.reader.ReleaseMachine(machine))
	}
	if len(remedies) > 0 {
		r.warn(onNode(SharedDataDir, u.Store.DataDir()+": "+message, strings.Join(remedies, "\n")))
	}
}

func (r *Result) conflicts() {
	for n, f := range r.facts.Report.Findings() {
		if f.Verdict != gc.Conflict {
			continue
		}
		message := fmt.Sprintf("%s of network %s has two holders: %s", f.Addr, n.Store.Network(), f.Reason)
		if !strings.Contains(message, nameOf(f)) {
			message += "; one of them is " + nameOf(f)
		}
		r.fail(onNode(Conflict, message, r.restart(f)))
	}
}

// oldestReservation returns for how long the node has had something to collect.
func (r *Result) oldestReservation() (oldest time.Duration) {
	for _, f := range r.facts.Report.Findings() {
		oldest = max(oldest, f.Age)
	}
	return min(oldest, r.facts.Now.Uptime)
}

func (r *Result) collector(usage []node.Usage) {
	inUse := slices.DeleteFunc(slices.Clone(usage), func(u node.Usage) bool { return len(u.Verdicts) == 0 })
	wasCollected := func(u node.Usage) bool {
		return u.Store.StartedAfter(store.Collecting, r.facts.Now.Uptime-collectorPeriod)
	}
	wasEverCollected := func(u node.Usage) bool { return u.Store.StartedAfter(store.Collecting, 0) }
	switch {
	case len(inUse) == 0:
	case inUse[0].Store.CheckSideState() != nil:
		r.skip("whether a collector runs: it takes root to read that")
	case slices.ContainsFunc(inUse, wasCollected):
		r.pass("a collector has run in the last 15 minutes")
	case r.reader.Node != "" && !r.facts.Observing && !slices.ContainsFunc(inUse, wasEverCollected) && r.oldestReservation() < collectorPeriod:
		r.skip("whether the agent collects: it has had no run since the node's first pod")
	case r.reader.Node != "":
		r.report(!r.facts.Observing, onNode(NoCollector, "no collector has run in the last 15 minutes",
			"run: "+r.reader.Command()+"\nthat collects once; to go on, set the chart's mode to collect or replace"))
	default:
		r.fail(onNode(NoCollector, "no collector has run in the last 15 minutes",
			"run: systemctl enable --now ipam-gc.timer"))
	}
}
