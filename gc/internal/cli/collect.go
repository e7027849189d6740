package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
)

func rootCommand(o *options) *cobra.Command {
	return collecting(o, &cobra.Command{
		Use:   "ipam-gc",
		Short: "Find, explain and free leaked pod addresses",
		Long: `ipam-gc compares the reservation files of host-local or ipam-local with the
sandboxes that the container runtime and the kernel know of. With no command, it
frees the reservations that have leaked and restores those that are missing.
When evidence is lacking it keeps the address, and says why.

Verdicts:
  live        the runtime shows it in use
  held        the kernel shows it in use
  young       newer than --grace
  leaked      its sandbox is gone; only these are freed
  foreign     the owner is not a sandbox ID, or another machine made it
  unverified  evidence is lacking; the reason says which
  missing     a running pod has no reservation; it is restored
  conflict    two sandboxes have the address; it is left alone

Exit status: 0 done, 1 something failed, 2 wrong usage.`,
		Example: `  ipam-gc status               # how full is each range, and why?
  ipam-gc --dry-run            # what would be freed?
  ipam-gc                      # free it
  ipam-gc check                # is this node set up rightly?
  ipam-gc history 10.244.1.17  # who had this address?
  ipam-gc --grace 0s           # also judge reservations under two minutes old
  ipam-gc --teardown-orphans   # also remove sandboxes that the runtime forgot`,
	})
}

func collectCommand(o *options) *cobra.Command {
	return collecting(o, &cobra.Command{
		Use:   "collect",
		Short: "Free leaked addresses and restore missing files, as ipam-gc does with no command",
		Example: `  ipam-gc collect --dry-run
  ipam-gc collect`,
		Args: cobra.NoArgs,
	})
}

// collecting makes cmd run a collection.
func collecting(o *options, cmd *cobra.Command) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return o.examine(cmd, (*gc.Collector).Collect, func(s *session) error {
			// First, so that a closed pipe on stdout cannot lose them.
			err := s.writeMetrics()
			return errors.Join(err, s.showRun(s.DryRun))
		})
	}
	o.addRunFlags(cmd)
	f := cmd.Flags()
	f.BoolVar(&o.plan.DryRun, "dry-run", false, "show every verdict, and change no reservation")
	f.StringVar(&o.metricsFile, "metrics-file", "", "write metrics to `PATH`, for node_exporter's textfile collector")
	return cmd
}

// showRun keeps the table short unless it is asked for everything, since a timer logs
// one each minute. It leaves out healthy addresses, and those that are in doubt only because
// the runtime or the kernel did not answer.
func (s *session) showRun(everything bool) error {
	all := report.Findings{Report: s.Report}
	if s.output == asJSON {
		return report.WriteJSON(s.stdout, s.outcome(), all, s.DryRun)
	}
	if s.blank() {
		return nil
	}
	shown := all
	if !everything {
		shown.Wanted = func(f *gc.Finding) bool {
			// A running container that is not the CRI runtime's is held.
			healthy := f.Verdict == gc.Live ||
				(f.Verdict == gc.Held && (s.KernelOnly() || f.Pod.Namespace == ""))
			return f.Action != "" || f.Verdict == gc.Conflict || (!healthy && s.Report.QueryErr == nil)
		}
	}
	if err := s.style.Table(s.stdout, shown, true); err != nil {
		return err
	}
	for _, replay := range s.Report.Replays {
		if err := s.println(report.DescribeReplay(replay)); err != nil {
			return err
		}
	}
	summary := report.Summary(all, s.DryRun)
	if s.RuntimeAbsent {
		summary += "; " + noRuntimeNote
	}
	return s.println(summary)
}

func (s *session) writeMetrics() error {
	if s.metricsFile == "" {
		return nil
	}
	return metrics.Write(s.metricsFile, s.Measure())
}
