package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ipamlocal/ipam-local/gc/internal/agent"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// agentRun is the hidden command that the agent starts for each run.
const agentRun = "agent-run"

func agentCommand(o *options) *cobra.Command {
	a := new(agent.Agent)
	wish := agent.Wish{Mode: nodestate.Observe}
	address := ""
	logHistory := false
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Collect again and again, as a DaemonSet's process",
		Long: `Run a collection at an interval, in the host's namespaces, and serve /metrics, /node,
/leases, /healthz and /readyz. It needs a privileged pod with hostPID and hostNetwork, and no
Kubernetes credentials.

Modes:
  observe   change nothing
  collect   free leaks and restore missing files
  replace   also keep ipam-local in host-local's place, once it has worked in a rehearsal
  leave     before an uninstall: put host-local back, unless the node's config needs ipam-local

An agent in another mode than replace takes out a plugin that an agent has put in.
Stopping the agent takes out nothing.`,
		Example:           `  ipam-gc agent --mode collect --teardown-orphans`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := o.check(cmd.Flags()); err != nil {
				return err
			}
			if a.Interval <= 0 || a.RunTimeout <= 0 {
				return errors.New("--interval and --run-timeout must be above zero")
			}
			if _, errs := netconf.ParseDefaults([]byte(wish.Defaults)); len(errs) > 0 {
				return fmt.Errorf("--plugin-defaults: %w; %s", errs[0], errs[0].Want)
			}
			a.Mode, a.Log, a.RunArgs = wish.Mode, cmd.ErrOrStderr(), []string{agentRun}
			if logHistory {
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
	f.Var(agent.ModeFlag{Mode: &wish.Mode}, "mode", "observe, collect, replace or leave")
	f.StringVar(&wish.Defaults, "plugin-defaults", "", "in replace, keep the node's defaults file equal to this `JSON`")
	f.BoolVar(&wish.SharedRanges, "shared-ranges", false, "in collect and replace, install ipam-local under that name, for ipam-leaser")
}

func agentRunCommand(o *options) *cobra.Command {
	wish, probe := agent.Wish{Mode: nodestate.Observe}, false
	cmd := &cobra.Command{
		Use: agentRun, Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			s, err := o.begin(cmd)
			if err != nil {
				return err
			}
			var last agent.Findings
			_ = json.NewDecoder(cmd.InOrStdin()).Decode(&last) // without them, it rehearses again
			maps.Copy(s.Rehearsals, last.Rehearsals)
			s.Rehearsals.Forget(time.Now())
			// The agent reads standard output, so the report goes to its log.
			toAgent := json.NewEncoder(s.stdout)
			s.stdout = s.Stderr
			if probe {
				return toAgent.Encode(agent.Probe(s.ctx, s.Visit, wish))
			}
			outcome := agent.RunOnce(s.ctx, s.Visit, wish)
			s.warn()
			return s.end(errors.Join(toAgent.Encode(outcome), s.showRun(false)))
		},
	}
	o.addRunFlags(cmd)
	addWishFlags(cmd.Flags(), &wish)
	cmd.Flags().BoolVar(&probe, agent.ProbeFlag, false, "")
	return cmd
}
