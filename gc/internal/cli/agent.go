package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ipamlocal/ipam-local/gc/internal/agent"
	"github.com/ipamlocal/ipam-local/internal/engine"
)

// agentRun is the hidden command that the agent starts for each run.
const agentRun = "agent-run"

func agentCommand(o *options) *cobra.Command {
	a, address := &agent.Agent{Mode: agent.Observe}, ""
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Collect again and again, as a DaemonSet's process",
		Long: `Run a collection at an interval, in the host's namespaces, and serve /metrics,
/healthz and /readyz. It needs a privileged pod with hostPID and hostNetwork, and no
Kubernetes credentials.

Modes:
  observe   change nothing
  collect   free leaks and restore missing files
  replace   also keep ipam-local in host-local's place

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
			a.Log, a.RunArgs = cmd.ErrOrStderr(), []string{agentRun}
			cmd.Flags().Visit(func(f *pflag.Flag) {
				if !slices.Contains([]string{"interval", "run-timeout", "listen", "output"}, f.Name) {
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
			fmt.Fprintf(a.Log, "ipam-gc: agent: mode %s, every %s, serving on %s\n", a.Mode, a.Interval, listener.Addr())
			if err := a.Run(cmd.Context(), listener); err != nil {
				return failure{err}
			}
			return nil
		},
	}
	o.addRunFlags(cmd)
	f := cmd.Flags()
	f.Var(&a.Mode, "mode", "observe, collect or replace")
	f.DurationVar(&a.Interval, "interval", time.Minute, "the time from the end of one run to the start of the next")
	f.DurationVar(&a.RunTimeout, "run-timeout", 10*time.Minute, "end a run that takes longer")
	f.StringVar(&address, "listen", ":10382", "serve on this `ADDRESS`")
	return cmd
}

func agentRunCommand(o *options) *cobra.Command {
	mode := agent.Observe
	cmd := &cobra.Command{
		Use: agentRun, Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			s, err := o.begin(cmd)
			if err != nil {
				return err
			}
			// The agent reads standard output, so the report goes to its log.
			start, toAgent := time.Now(), s.stdout
			s.stdout, o.dryRun = s.stderr, mode == agent.Observe
			s.discover(true)
			var outcome agent.Outcome
			done, pluginErr := outcome.SettlePlugin(s.ctx, mode, s.node.BinDirs)
			if done != "" {
				pluginErr = errors.Join(pluginErr, s.println(done))
			}
			progress := showProgress(s.stderr, false)
			s.collect((*engine.Collector).Collect, progress)
			progress.stop()
			s.warn()
			s.err = errors.Join(s.err, pluginErr)
			outcome.Run = s.measureRun(start)
			return s.end(errors.Join(json.NewEncoder(toAgent).Encode(outcome), s.showRun(false)))
		},
	}
	o.addRunFlags(cmd)
	cmd.Flags().Var(&mode, "mode", "")
	return cmd
}
