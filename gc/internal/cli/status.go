package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
)

func statusCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show how full each range set is",
		Long: `Show each range set's capacity and its used, cooling, free and leaked addresses.
Leaked addresses are among the used ones. It also counts what has been healed and
refused, and says what to do next. It changes nothing.`,
		Example: `  ipam-gc status
  ipam-gc status --network cbr0 -o json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return o.examine(cmd, (*gc.Collector).Survey, func(s *session) error {
				status := report.Status{IsOutward: s.IsOutward, Usage: s.Node.Measure(s.Report), LeaksKnown: s.Report.Complete(),
					Reader: s.Reader, Now: s.Clock()}
				status.HasDefaults = !s.Node.Defaults.IsEmpty()
				switch {
				case s.output == asJSON:
					return report.WriteStatusJSON(s.stdout, s.outcome(), status, s.Node.Plugins.Inspect(s.ctx))
				case s.blank():
					return nil
				}
				return errors.Join(s.style.Status(s.stdout, status), s.noteAbsentRuntime())
			})
		},
	}
	o.addGraceFlag(cmd)
	return cmd
}
