package cli

import (
	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
)

func statusCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show how full each range set is",
		Long: `Show each range set's capacity and its used, cooling, free and leaked addresses.
Leaked addresses are among the used ones. It changes nothing.`,
		Example: `  ipam-gc status
  ipam-gc status --network cbr0 -o json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return o.examine(cmd, (*gc.Collector).Survey, func(s *session) error {
				usage := s.node.Measure(s.report)
				switch {
				case s.output == asJSON:
					return report.WriteStatusJSON(s.stdout, s.outcome(), usage)
				case s.blank():
					return nil
				}
				return s.style.Status(s.stdout, usage, s.report.Doubt == nil)
			})
		},
	}
	o.addGraceFlag(cmd)
	return cmd
}
