package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/output"
)

func pluginCommand(o *options) *cobra.Command {
	return &cobra.Command{
		Use:   "plugin enable|disable|install|status|dependents",
		Short: "Put ipam-local in host-local's place, or take it out",
		Long: `enable       puts ipam-local where the runtime looks for host-local, and keeps the
             stock binary beside it as host-local.stock
disable      restores exactly what was there
install      copies ipam-local into the runtime's plugin directory under its own name,
             for configs that have the type ipam-local
status       says which binary the runtime runs for each IPAM type
dependents   names the configs and pods that need the binary called ipam-local, and
             exits with 1 if there are any; removal runs it

Each takes effect with the next pod, and is safe to repeat or to interrupt.`,
		Example: `  ipam-gc plugin enable
  ipam-gc plugin status
  ipam-gc plugin disable`,
		ValidArgs: []string{"enable", "disable", "install", "status", "dependents"},
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 || !slices.Contains(cmd.ValidArgs, args[0]) {
				return errors.New("name one of " + strings.Join(cmd.ValidArgs, ", "))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if args[0] == "dependents" {
				return o.examine(cmd, (*gc.Collector).Survey, (*session).showDependents)
			}
			s, err := o.begin(cmd)
			if err != nil {
				return err
			}
			s.Discover(s.ctx)
			var done string
			done, s.Err = s.swapPlugin(args[0]) // trouble with the networks is no concern here
			return s.end(s.showPlugin(done))
		},
	}
}

// swapPlugin also says what it did.
func (s *session) swapPlugin(action string) (done string, err error) {
	ctx, cancel := context.WithTimeout(s.ctx, s.Timeout)
	defer cancel()
	var changed bool
	switch action {
	case "enable":
		var source string
		if source, err = swap.FindSource(s.Node.Plugins.Runtime); err == nil {
			changed, err = s.Node.Plugins.Enable(ctx, source, nil)
		}
		done = "put ipam-local in host-local's place; to undo that, run: " +
			advice.Reader{Flags: s.Reader.Flags}.Command("plugin disable")
	case "install":
		var source string
		if source, err = swap.FindSource(s.Node.Plugins.Runtime); err == nil {
			err = s.Node.Plugins.Install(ctx, source)
		}
		return "copied ipam-local into " + s.Node.Plugins.Runtime[0], err
	case "disable":
		changed, err = s.Node.Plugins.Disable(ctx)
		done = "took ipam-local out of host-local's place, and put back what was there"
	default:
		return "", nil
	}
	if !changed {
		done = "nothing to do"
	}
	return done, err
}

func (s *session) showPlugin(done string) error {
	status := s.Node.Plugins.Inspect(s.ctx)
	if s.output == asJSON {
		outcome := output.Outcome{Complete: s.Err == nil, Errors: errorLines(s.Err)}
		return output.Write(s.stdout, output.Plugin{Outcome: outcome, Installed: status})
	}
	if s.Err != nil { // the error has the advice
		return nil
	}
	if done != "" {
		if err := s.println(done); err != nil {
			return err
		}
	}
	byName := "type host-local: " + describeBinary(status.HostLocal)
	for _, other := range status.OtherCopies {
		byName += "; under Multus, " + describeBinary(other)
	}
	switch {
	case status.Drifted():
		byName += "; something has put it back in ipam-local's place; run: " + s.Reader.Steps(string(check.Drift),
			advice.Own("plugin", "enable"))
	case status.ByAgent:
		byName += ", kept there by the agent"
	}
	byType := "type ipam-local: " + describeBinary(status.IPAMLocal)
	if status.IPAMLocal.Kind == output.NoProgram {
		byType += "; to use this type, run: " + s.Reader.Steps(string(check.NoPlugin),
			check.LinkSteps(s.Node.Plugins.Runtime)...)
	}
	return errors.Join(s.println(byName), s.println(byType))
}

func describeBinary(b output.Binary) string {
	switch b.Kind {
	case output.NoProgram:
		return "there is no " + b.Path
	case output.HostLocal:
		return fmt.Sprintf("%s is stock host-local, version %s", b.Path, b.Version)
	default:
		return fmt.Sprintf("%s is ipam-local %s", b.Path, b.Version)
	}
}

// showDependents needs neither the runtime nor the kernel: without them, more reservations count as running.
func (s *session) showDependents() error {
	s.Err = nil
	if reasons := s.Node.Dependents(s.Report); len(reasons) > 0 {
		s.Err = errors.New(strings.Join(reasons, "\n"))
	}
	if s.output == asJSON {
		return output.Write(s.stdout, s.outcome())
	}
	if s.Err == nil {
		return s.println("nothing needs the binary called ipam-local")
	}
	return nil
}
