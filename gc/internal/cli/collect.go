package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
)

func collectCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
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
  foreign     the owner is not a sandbox ID
  unverified  evidence is lacking; the reason says which
  missing     a running pod has no reservation; it is restored
  conflict    two sandboxes have the address; it is left alone

Exit status: 0 done, 1 something failed, 2 wrong usage.`,
		Example: `  ipam-gc status               # how full is each range, and why?
  ipam-gc --dry-run            # what would be freed?
  ipam-gc                      # free it
  ipam-gc --grace 0s           # also judge reservations under two minutes old
  ipam-gc --teardown-orphans   # also remove sandboxes that the runtime forgot`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			start := time.Now()
			return o.examine(cmd, (*gc.Collector).Collect, func(s *session) error {
				// First, so that a closed pipe on stdout cannot lose them.
				err := s.writeMetrics(start)
				return errors.Join(err, s.showRun())
			})
		},
	}
	o.addGraceFlag(cmd)
	f := cmd.Flags()
	f.BoolVar(&o.dryRun, "dry-run", false, "show every verdict, and change no reservation")
	f.BoolVar(&o.teardown, "teardown-orphans", false, "send a CNI DEL to each sandbox that the runtime has forgotten and that has no process")
	f.DurationVar(&o.orphanGrace, "orphan-grace", 15*time.Minute, "never tear down a sandbox that is newer than this")
	f.StringVar(&o.metricsFile, "metrics-file", "", "write metrics to `PATH`, for node_exporter's textfile collector")
	return cmd
}

// showRun keeps a real run short, since a timer logs one each minute: it leaves
// out healthy addresses, and those that only a missing witness puts in doubt.
func (s *session) showRun() error {
	all := report.Findings{Report: s.report}
	if s.output == asJSON {
		return report.WriteJSON(s.stdout, s.outcome(), all, s.dryRun)
	}
	if s.blank() {
		return nil
	}
	shown := all
	if !s.dryRun {
		shown.Wanted = func(f *gc.Finding) bool {
			// With no runtime to ask, every running sandbox is held.
			healthy := f.Verdict == gc.Live || (f.Verdict == gc.Held && s.noRuntime)
			return f.Action != "" || f.Verdict == gc.Conflict || (!healthy && s.report.Doubt == nil)
		}
	}
	if err := s.style.Table(s.stdout, shown, true); err != nil {
		return err
	}
	return s.println(report.Summary(all, s.dryRun))
}

func (s *session) writeMetrics(start time.Time) error {
	if s.metricsFile == "" {
		return nil
	}
	_, actions := report.Findings{Report: s.report}.Tally()
	return metrics.Write(s.metricsFile, metrics.Run{
		Usage: s.node.Measure(s.report), Actions: actions, Succeeded: s.err == nil, Ended: time.Now(), Took: time.Since(start),
	})
}
