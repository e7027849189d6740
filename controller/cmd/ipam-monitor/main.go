// Command ipam-monitor shows each node's pod addresses in the cluster, and keeps pods off a node that has none left.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/monitor"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/rollout"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/boot"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/allocator"
)

// version is set by the Makefile.
var version = "devel"

const usage = `ipam-monitor polls each node's agent, and writes an IPAMNode, a condition and Events.

  ipam-monitor [--on-full=report|taint|evict] [--shared-ranges]

The chart's hooks run it once, with a command before the flags:

  wait            until every live node has the mode and plugin asked for, as kubectl ipam wait
  guard           fail if a pod may have an address of a shared range
  remove-ranges   delete the IPAMRanges, or fail as guard does
  untaint         remove our taints
  clean           remove our taints, conditions and IPAMNodes
  uninstall       have every agent put host-local back, and then clean

With --shared-ranges, the last two also remove the ranges and their resources.

`

// config is the checked arguments.
type config struct {
	boot.Flags
	monitor.Options
	command, job string
	timeout      time.Duration
	sharedRanges bool
}

func main() {
	var c config
	parse := func() (boot.Flags, error) { err := c.parse(os.Args[1:]); return c.Flags, err }
	boot.Main(installed.Monitor, version, parse, func(ctx context.Context) error { return c.run(ctx) })
}

func (c *config) parse(args []string) error {
	if len(args) > 0 && slices.Contains([]string{"wait", "guard", "remove-ranges", "untaint", "clean", "uninstall"}, args[0]) {
		c.command, args = args[0], args[1:]
	}
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	c.Add(flags)
	flags.StringVar(&c.Namespace, "namespace", "kube-system", "the `NAMESPACE` of the agents")
	onFull := flags.String("on-full", string(monitor.Report),
		"what to do about a node with no address left: `report|taint|evict`")
	flags.StringVar(&c.TaintKey, "taint-key", monitor.DefaultTaintKey, "the `KEY` of the taint")
	flags.IntVar(&c.EvictionsPerMinute, "evictions-per-minute", 60,
		"evict at most this `NUMBER` of pods a minute in the cluster")
	flags.BoolVar(&c.Leaving, "leave", false, "take every taint and condition off the Nodes, before an uninstall with no hooks")
	flags.BoolVar(&c.sharedRanges, "shared-ranges", false, "also lease the addresses of the IPAMRanges to the nodes")
	flags.DurationVar(&c.timeout, "timeout", 4*time.Minute, "how long wait and uninstall wait for the nodes")
	flags.StringVar(&c.job, "job", "", "the `NAME` of the Job that runs a command")
	err := c.Parse(flags, args, usage, os.Stdout)
	c.OnFull = monitor.OnFull(*onFull)
	switch {
	case err != nil || c.Version:
		return err
	case !slices.Contains([]monitor.OnFull{monitor.Report, monitor.Taint, monitor.Evict}, c.OnFull):
		return fmt.Errorf("--on-full is %q, and must be report, taint or evict", c.OnFull)
	case len(validation.IsQualifiedName(c.TaintKey)) > 0:
		return fmt.Errorf("--taint-key %q: %s", c.TaintKey, validation.IsQualifiedName(c.TaintKey)[0])
	case c.EvictionsPerMinute < 1 || c.timeout <= 0:
		return errors.New("--evictions-per-minute and --timeout must be above 0")
	}
	return nil
}

func (c *config) run(ctx context.Context) error {
	cluster, err := c.Cluster()
	if err != nil {
		return err
	}
	if c.command != "" {
		return c.runOnce(ctx, cluster)
	}
	m, lock, err := c.Manager(cluster, installed.Monitor, monitor.CacheOptions(c.Namespace))
	if err != nil {
		return err
	}
	if c.sharedRanges {
		if err := c.addAllocator(m, cluster, lock.Current); err != nil {
			return err
		}
	}
	watcher, err := monitor.New(m, cluster, lock.Current, c.Options)
	if err != nil {
		return err
	}
	metrics.Registry.MustRegister(watcher)
	if err := m.Add(manager.RunnableFunc(watcher.Run)); err != nil {
		return err
	}
	return m.Start(ctx)
}

func (c *config) addAllocator(m manager.Manager, cluster *rest.Config, leads func() bool) error {
	client, err := resource.NewClient(cluster)
	if err != nil {
		return err
	}
	a := allocator.New(allocator.Options{Client: client, Namespace: c.Namespace, Leads: leads, Events: m.GetEventRecorder(installed.Monitor)})
	metrics.Registry.MustRegister(a)
	return m.Add(manager.RunnableFunc(a.Run))
}

func (c *config) runOnce(ctx context.Context, cluster *rest.Config) (err error) {
	api, err := kubernetes.NewForConfig(cluster)
	if err != nil {
		return err
	}
	fleet := hook{rollout.Fleet{API: api, Namespace: c.Namespace}}
	removesRanges := c.command == "remove-ranges" || (c.sharedRanges && (c.command == "uninstall" || c.command == "clean"))
	if removesRanges {
		if err := fleet.ranges().RemoveRanges(ctx); err != nil {
			return fleet.explain(ctx, err)
		}
	}
	switch c.command {
	case "remove-ranges":
	case "guard":
		err = fleet.explain(ctx, fleet.ranges().RefuseIfInUse(ctx))
	case "wait":
		ctx, cancel := context.WithTimeout(ctx, c.timeout)
		defer cancel()
		nodes, err := fleet.Wait(ctx, func(int, int) {})
		if err != nil {
			return err
		}
		text, ok := rollout.Report(nodes)
		fmt.Print(text)
		if !ok {
			return errors.New("the rollout is not complete")
		}
	case "uninstall":
		if err := fleet.leave(ctx, c.timeout, os.Stdout); err != nil {
			return err
		}
		fallthrough
	case "clean":
		err = errors.Join(fleet.stopMonitor(ctx), monitor.Clean(ctx, api, c.TaintKey, true))
		if removesRanges {
			err = errors.Join(err, fleet.ranges().RemoveKept(ctx))
		}
	default:
		err = monitor.Clean(ctx, api, c.TaintKey, false)
	}
	if c.job != "" {
		err = errors.Join(err, fleet.dropStrandedPods(ctx, c.job))
	}
	return err
}
