package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/agent"
	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/store"
)

// agentRun is the hidden command that the agent starts for each run.
const agentRun = "agent-run"

func agentCommand(o *options) *cobra.Command {
	a, wish, address, logHistory := new(agent.Agent), agent.Wish{Mode: agent.Observe}, "", false
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Collect again and again, as a DaemonSet's process",
		Long: `Run a collection at an interval, in the host's namespaces, and serve /metrics, /node,
/healthz and /readyz. It needs a privileged pod with hostPID and hostNetwork, and no
Kubernetes credentials.

Modes:
  observe   change nothing
  collect   free leaks and restore missing files
  replace   also keep ipam-local in host-local's place, once it has worked in a trial

An agent in another mode than replace takes out a plugin that an agent has put in.
Stopping the agent takes out nothing.`,
		Example:           `  ipam-gc agent --mode collect --teardown-orphans`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := o.check(cmd.Flags()); err != nil {
				return err
			} else if a.Interval <= 0 || a.RunTimeout <= 0 {
				return errors.New("--interval and --run-timeout must be above zero")
			}
			if _, errs := netconf.ParseDefaults([]byte(wish.Defaults)); len(errs) > 0 {
				return fmt.Errorf("--plugin-defaults: %w; %s", errs[0], errs[0].Want)
			}
			if a.Mode, a.Log, a.RunArgs = wish.Mode, cmd.ErrOrStderr(), []string{agentRun}; logHistory {
				a.History = cmd.OutOrStdout()
			}
			cmd.Flags().Visit(func(f *pflag.Flag) {
				if !slices.Contains([]string{"interval", "run-timeout", "listen", "output", "log-history"}, f.Name) {
					a.RunArgs = append(a.RunArgs, asArguments(f)...)
				}
			})
			if err := agent.CheckPod(); err != nil {
				return failure{err}
			}
			listener, err := net.Listen("tcp", address)
			if err != nil {
				return failure{fmt.Errorf("--listen: %w", err)}
			}
			fmt.Fprintf(a.Log, "ipam-gc: agent: mode %s, every %s, serving on %s\n", a.Mode, a.Interval,
				listener.Addr())
			if err := a.Run(cmd.Context(), listener); err != nil {
				return failure{err}
			}
			return nil
		},
	}
	o.addRunFlags(cmd)
	f := cmd.Flags()
	addWishFlags(f, &wish)
	f.BoolVar(&logHistory, "log-history", false,
		"print each event of the history as a line of JSON, as history --follow does")
	f.DurationVar(&a.Interval, "interval", time.Minute, "the time from the end of one run to the start of the next")
	f.DurationVar(&a.RunTimeout, "run-timeout", 10*time.Minute, "end a run that takes longer")
	f.StringVar(&address, "listen", ":10382", "serve on this `ADDRESS`")
	return cmd
}

func addWishFlags(f *pflag.FlagSet, wish *agent.Wish) {
	f.Var(&wish.Mode, "mode", "observe, collect or replace")
	f.StringVar(&wish.Defaults, "plugin-defaults", "", "in replace, keep the node's defaults file equal to this `JSON`")
	f.BoolVar(&wish.Leaving, "leave", false,
		"before an uninstall: put stock back, unless the node's config needs ipam-local")
}

func agentRunCommand(o *options) *cobra.Command {
	wish, probe := agent.Wish{Mode: agent.Observe}, false
	cmd := &cobra.Command{
		Use: agentRun, Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			s, err := o.begin(cmd)
			if err != nil {
				return err
			}
			// The agent reads standard output, so the report goes to its log.
			toAgent := json.NewEncoder(s.stdout)
			s.stdout, o.dryRun = s.stderr, wish.Mode == agent.Observe || probe
			if probe {
				return s.end(toAgent.Encode(s.probe()))
			}
			outcome := s.runForAgent(wish)
			return s.end(errors.Join(toAgent.Encode(outcome), s.showRun(false)))
		},
	}
	o.addRunFlags(cmd)
	addWishFlags(cmd.Flags(), &wish)
	cmd.Flags().BoolVar(&probe, agent.ProbeFlag, false, "")
	return cmd
}

func (s *session) runForAgent(wish agent.Wish) (outcome agent.Outcome) {
	start := time.Now()
	s.discover(true)
	done, pluginErr := outcome.Settle(s.ctx, wish, s.node)
	for _, line := range done {
		pluginErr = errors.Join(pluginErr, s.println(line))
	}
	if len(done) > 0 { // the networks now have other settings
		s.discover(true)
	}
	progress := showProgress(s.stderr, false)
	s.collect((*gc.Collector).Collect, progress)
	progress.stop()
	s.warn()
	s.err = errors.Join(s.err, pluginErr)
	outcome.Run, outcome.Findings = s.measureRun(start), s.findings(outcome.Plugin)
	return outcome
}

// probe logs nothing: the next run will.
func (s *session) probe() agent.Findings {
	s.discover(true)
	progress := showProgress(io.Discard, false)
	s.collect((*gc.Collector).Survey, progress)
	progress.stop()
	defer func() { s.err = nil }()
	return s.findings(s.node.Plugins.Inspect(s.ctx))
}

// findings are served to anyone who can reach the node, so they name no pod.
func (s *session) findings(plugin swap.Status) (f agent.Findings) {
	for _, u := range s.node.Measure(s.report) {
		f.Watched = append(f.Watched, agent.Watch(u, func() []store.Reservation {
			healer := gc.Healer{
				Collector: gc.Collector{Targets: []gc.Target{u.Target}, Kernel: kernel.New(), Clock: s.clock},
				ReadCache: func() ([]gc.CacheEntry, error) { return s.node.Cache, nil },
			}
			return healer.Dead(s.ctx, func(store.Reservation) bool { return true })
		}))
	}
	public := func(problems []check.Problem) (list []nodestate.Problem) {
		for _, p := range problems {
			if p.Code == check.Conflict {
				p.Message, p.Remedy = "an address has two holders", "see which with: "+s.reader.Command("list conflict")
			}
			list = append(list, nodestate.Problem{Code: string(p.Code), File: p.File, Key: p.Key, Message: p.Message,
				Remedy: p.Remedy})
		}
		return slices.Compact(list)
	}
	result := s.checkNode(plugin)
	f.Problems, f.Warnings = public(result.Problems), public(result.Warnings)
	return f
}
