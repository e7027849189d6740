package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

func checkCommand(o *options) *cobra.Command {
	var (
		strict  bool
		ignored []string
	)
	cmd := &cobra.Command{
		Use:   "check [FILE...]",
		Short: "Say why pods get no address, on this node or from these CNI configs",
		Long: `With no file, check this node: its configs as the runtime loads them, its bridges and
routes, its plugins, the kernel's evidence, the collector, and the room in each range.
As root it also rehearses: it runs each network's plugins, ADD and then DEL, in scratch
namespaces that leave nothing behind.

With files, report all that they alone can show. A file is a .conf, a .conflist, a
defaults.json, or YAML with a ConfigMap or a NetworkAttachmentDefinition. A directory
stands for such files in it, and - for standard input. That needs no root and no node.

Each problem has a code and a remedy. A warning is legal, but probably wrong. What
could not be checked is listed as skipped. It changes nothing, and exits with 1 if it
finds a problem.`,
		Example: `  ipam-gc check
  ipam-gc check --strict --ignore no-collector
  ipam-gc check 10-podnet.conflist manifests/*.yaml
  kubectl get net-attach-def -A -o yaml | ipam-gc check -`,
		RunE: func(cmd *cobra.Command, files []string) error {
			s, err := o.begin(cmd)
			codes, badCode := parseCodes(ignored)
			if err := cmp.Or(err, badCode); err != nil {
				return err
			}
			result := check.NewResult(s.Reader)
			if len(files) > 0 {
				result.Files(files)
			} else {
				result = s.surveyAndCheck()
			}
			result.Ignore(codes)
			return s.end(s.showCheck(result, strict))
		},
	}
	cmd.Flags().BoolVar(&strict, "strict", false, "exit with 1 for a warning too")
	cmd.Flags().StringSliceVar(&ignored, "ignore", nil, "leave out problems and warnings with this `CODE` (repeatable)")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("ignore",
		cobra.FixedCompletions(codeNames(), cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

func codeNames() (names []string) {
	for _, code := range check.Codes() {
		names = append(names, string(code))
	}
	return names
}

func parseCodes(names []string) (codes []output.Code, _ error) {
	for _, name := range names {
		if !slices.Contains(codeNames(), name) {
			return nil, fmt.Errorf("%q is no code; they are: %s", name, strings.Join(codeNames(), ", "))
		}
		codes = append(codes, output.Code(name))
	}
	return codes, nil
}

func (s *session) surveyAndCheck() *check.Result {
	s.Discover(s.ctx)
	discoveryErr := s.Err
	s.Collect(s.ctx, (*gc.Collector).Survey, nil)
	// check reports an unreachable runtime or kernel as a problem, so do not also return it as an error.
	if !s.Report.Complete() {
		s.Err = discoveryErr
	}
	return s.Check(s.ctx, s.Node.Plugins.Inspect(s.ctx))
}

func (s *session) showCheck(result *check.Result, strict bool) (err error) {
	if s.output == asJSON {
		result.Outcome = s.outcome()
		err = output.Write(s.stdout, result.Check)
	} else {
		for _, text := range result.Passed {
			err = errors.Join(err, s.println("ok: "+text))
		}
		for _, text := range result.Skipped {
			err = errors.Join(err, s.println("skipped: "+text))
		}
		err = errors.Join(err, s.showProblems("warning", result.Warnings), s.showProblems("problem", result.Problems))
	}
	if n := len(result.Problems); n > 0 {
		return errors.Join(err, fmt.Errorf("found %s", table.Plural(n, "problem")))
	}
	if n := len(result.Warnings); n > 0 && strict {
		return errors.Join(err, fmt.Errorf("found %s", table.Plural(n, "warning")))
	}
	return err
}

func (s *session) showProblems(label string, problems []output.Problem) error {
	var text strings.Builder
	for _, p := range problems {
		text.WriteString(p.Text(label, ""))
	}
	_, err := io.WriteString(s.stdout, text.String())
	return err
}

// rehearseCommand is hidden, since only check and the agent can give it namespaces of its own.
func rehearseCommand() *cobra.Command {
	return &cobra.Command{
		Use: rehearsal.Command, Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return rehearsal.Perform(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
}
