package check

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc/internal/history"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/engine"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/store"
)

// collectorPeriod is how long a node may go without a collection. The timer and the
// agent run once a minute.
const collectorPeriod = 15 * time.Minute

// Facts is what has been learnt of a node.
type Facts struct {
	*node.Node
	Report *engine.Report
	Plugin swap.Status
	// NoRuntime is whether the kernel's evidence was used alone.
	NoRuntime bool
	Now       store.Instant
	// Reader is who will type the commands that remedies suggest.
	Reader advice.Reader
	// MaxPods is kubelet's limit, or 0 if that is unknown.
	MaxPods int
}

// Node checks the configs, the plugin, the evidence, the collector and the ranges.
func (r *Result) Node(f Facts) {
	r.Files(f.ConfFiles)
	if len(f.ConfFiles) == 0 && len(f.Networks) == 0 {
		r.fail(Problem{Message: "there is no CNI config in " + strings.Join(slices.Sorted(slices.Values(f.ConfDirs)), " or "), Remedy: "install a pod network, or name its directory with --cni-conf-dir"})
	}
	r.resolvConfs(f)
	r.plugin(f)
	r.evidence(f)
	usage := f.Measure(f.Report)
	r.collector(f, usage)
	for _, u := range usage {
		r.room(f, u)
	}
}

func (r *Result) resolvConfs(f Facts) {
	for _, c := range f.Configs {
		if _, err := os.Stat(c.ResolvConf()); c.ResolvConf() != "" && errors.Is(err, fs.ErrNotExist) {
			r.fail(Problem{c.File, c.Key + "ipam.resolvConf", "there is no " + c.ResolvConf() + ", so no pod can start", "make that file, or remove the key"})
		}
	}
}

func (r *Result) plugin(f Facts) {
	if f.Plugin.Drifted() {
		r.fail(Problem{Message: "something has put stock back at " + f.Plugin.HostLocal.Path + ", where ipam-local was", Remedy: "run: " + f.Reader.Command("plugin enable")})
	}
	for _, c := range f.Configs {
		binary := f.Plugin.HostLocal
		if c.Ours {
			binary = f.Plugin.IPAMLocal
		}
		ignored := c.OurKeysInUse()
		switch {
		case !c.Named || c.Main == "antrea": // which IPAM it runs is its own affair
		case binary.Kind == swap.Absent && c.Ours:
			r.fail(Problem{c.File, c.Key + "ipam.type", "the runtime's plugin directory has no ipam-local, so no pod can start", "run: " + LinkCommand(f.BinDirs)})
		case binary.Kind == swap.Absent:
			r.fail(Problem{c.File, c.Key + "ipam.type", "there is no " + binary.Path + ", so no pod can start", "run: " + f.Reader.Command("plugin enable")})
		case binary.Kind == swap.Stock && len(ignored) > 0:
			r.fail(Problem{c.File, c.Key + "ipam", "stock host-local serves this config, and does not know " + strings.Join(ignored, ", "), "run: " + f.Reader.Command("plugin enable")})
		default:
			r.pass(fmt.Sprintf("network %s is served by %s, version %s, at %s", c.Network, binary.Kind, binary.Version, binary.Path))
		}
	}
}

// LinkCommand makes the type ipam-local work in the first of the runtime's plugin directories.
func LinkCommand(binDirs []string) string {
	source, err := swap.FindSource(binDirs)
	if err != nil || strings.HasPrefix(source, "/proc/") {
		return "make install CNI_BIN_DIR=" + ident.ShellWord(binDirs[0])
	}
	return "mkdir -p " + ident.ShellWord(binDirs[0]) + " && ln -s " + ident.ShellWord(source) + " " + ident.ShellWord(filepath.Join(binDirs[0], "ipam-local"))
}

func (r *Result) evidence(f Facts) {
	oneLine := func(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }
	switch {
	case f.Report.Doubt != nil:
		r.fail(Problem{Message: "nothing can be freed: " + oneLine(f.Report.Doubt), Remedy: "run it as root on the host, while the runtime is up"})
	case f.Report.Unseen != nil:
		r.fail(Problem{Message: "not every sandbox can be seen: " + oneLine(f.Report.Unseen), Remedy: "run it as root on the host"})
	case f.NoRuntime:
		r.pass("the kernel can be asked about sandboxes; no CRI runtime is asked")
	default:
		r.pass(strings.Join(strings.Fields("the runtime "+f.Runtime.Name+" "+f.Runtime.Version+" answers, and the kernel can be asked about sandboxes"), " "))
	}
}

func (r *Result) collector(f Facts, usage []node.Usage) {
	inUse := slices.DeleteFunc(slices.Clone(usage), func(u node.Usage) bool { return len(u.Verdicts) == 0 })
	switch {
	case len(inUse) == 0, inUse[0].Store.CheckSideState() != nil: // without root there is no telling
	case slices.ContainsFunc(inUse, func(u node.Usage) bool { return u.Store.StartedAfter(store.Collecting, f.Now.Uptime-collectorPeriod) }):
		r.pass("a collector has run in the last 15 minutes")
	default:
		r.fail(Problem{Message: "no collector has run in the last 15 minutes", Remedy: "run: systemctl enable --now ipam-gc.timer; or give the agent the mode collect or replace"})
	}
}

func (r *Result) room(f Facts, u node.Usage) {
	churn := history.MeasureChurn(u.Store, f.Now, u.Ranges.Cooldown)
	for _, set := range u.Sets {
		capacity, _ := set.Capacity.Float64()
		name, pods := fmt.Sprintf("range set %s of network %s", set, u.Store.Network()), set.Used-set.Leaked
		switch {
		case set.Leaked > 0 && set.Free.Sign() == 0:
			r.fail(Problem{Message: fmt.Sprintf("%s is full, and %d of its addresses have leaked", name, set.Leaked), Remedy: "run: " + f.Reader.Command()})
		case float64(pods) >= capacity:
			r.fail(Problem{Message: name + " is full", Remedy: "see what holds it with: " + f.Reader.Command("status") + "; or give the node a larger range"})
		case u.Configured && float64(f.MaxPods) > capacity:
			r.fail(Problem{Message: fmt.Sprintf("%s has %.0f addresses, and kubelet may start %d pods", name, capacity, f.MaxPods), Remedy: "lower kubelet's maxPods, or give the node a larger range"})
		case !u.CooldownRefuses():
			r.pass(fmt.Sprintf("%s has room for its %s", name, report.Plural(pods, "pod")))
		case float64(pods+churn.Peak) > capacity:
			r.fail(Problem{Message: fmt.Sprintf("%s has room for %.0f, and needs room for %s and for the %d that have ended within one cooldown", name, capacity, report.Plural(pods, "running pod"), churn.Peak), Remedy: report.CooldownRemedy(u, set, churn)})
		case churn.Refused > 0 && report.IsTightest(u, set):
			r.fail(Problem{Message: fmt.Sprintf("%s lately refused %s because of the cooldown", name, report.Plural(churn.Refused, "ADD")), Remedy: report.CooldownRemedy(u, set, churn)})
		case churn.Peak == 0:
			r.pass(fmt.Sprintf("%s has room for its %s", name, report.Plural(pods, "pod")))
		default:
			r.pass(fmt.Sprintf("%s has room for its %s, and the %d that ended within one cooldown", name, report.Plural(pods, "pod"), churn.Peak))
		}
	}
}
