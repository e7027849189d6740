package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/output"
)

func mendCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "mend CODE",
		Short: "Run the commands that check gives for one kind of problem",
		Long: `Check this node again, and run the commands in the remedy of each problem or warning
with this code. It is how kubectl ipam reaches a node on which you have no shell.`,
		Example: `  ipam-gc mend bridge-address --dry-run
  ipam-gc mend bridge-address`,
		Args:      cobra.ExactArgs(1),
		ValidArgs: codeNames(),
		RunE: func(cmd *cobra.Command, args []string) error {
			s, err := o.begin(cmd)
			codes, badCode := parseCodes(args)
			if err := cmp.Or(err, badCode); err != nil {
				return err
			}
			return s.end(s.mend(codes[0], s.surveyAndCheck()))
		},
	}
	cmd.Flags().BoolVar(&o.plan.DryRun, "dry-run", false, "show the commands, and run none")
	return cmd
}

func (s *session) mend(code output.Code, result *check.Result) (err error) {
	commands, onNode := []string{}, advice.Reader{Flags: s.Reader.Flags}
	for _, p := range slices.Concat(result.Problems, result.Warnings) {
		command := onNode.Steps(string(code), p.Steps...)
		if p.Code != code || slices.Contains(commands, command) {
			continue
		}
		if len(p.Steps) == 0 {
			s.Err = errors.Join(s.Err, fmt.Errorf("no command mends this: %s; %s", p.Message, p.Remedy))
			continue
		}
		commands = append(commands, command)
		if !s.DryRun {
			s.Err = errors.Join(s.Err, s.take(p.Steps))
		}
	}
	if s.output == asJSON {
		return output.Write(s.stdout, output.Mend{Outcome: s.outcome(), DryRun: s.DryRun, Commands: commands})
	}
	label := "ran: "
	if s.DryRun {
		label = "would run: "
	}
	for _, command := range commands {
		err = errors.Join(err, s.println(label+command))
	}
	if len(commands) == 0 && s.Err == nil {
		return s.println("nothing to do")
	}
	return err
}

// take stops at the first step that fails.
func (s *session) take(steps []advice.Step) error {
	for _, step := range steps {
		cmd := exec.CommandContext(s.ctx, step[0], step[1:]...)
		if step[0] == advice.Self {
			cmd = exec.CommandContext(s.ctx, "/proc/self/exe", slices.Concat(step[1:], s.whereFlags)...)
		}
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", strings.Join(step, " "), err, out)
		}
	}
	return nil
}
