package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/agent"
	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/gc/kernel"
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

With files, report all that they alone can show. A file is a .conf, a .conflist, a
defaults.json, or YAML with a ConfigMap or a NetworkAttachmentDefinition. A directory
stands for such files in it, and - for standard input. That needs no root and no node.

Each problem has a code and a remedy. A warning is legal, but probably wrong. It changes
nothing, and exits with 1 if it finds a problem.`,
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
			result := check.NewResult(s.reader)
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

func parseCodes(names []string) (codes []check.Code, _ error) {
	for _, name := range names {
		if !slices.Contains(codeNames(), name) {
			return nil, fmt.Errorf("%q is no code; they are: %s", name, strings.Join(codeNames(), ", "))
		}
		codes = append(codes, check.Code(name))
	}
	return codes, nil
}

func (s *session) surveyAndCheck() *check.Result {
	s.discover(true)
	found := s.err
	progress := showProgress(s.stderr, false)
	s.collect((*gc.Collector).Survey, progress)
	progress.stop()
	if s.report.Complete() {
		found = s.err
	}
	s.err = found // a missing witness is one of the problems
	return s.checkNode(s.node.Plugins.Inspect(s.ctx))
}

// checkNode goes by the session's report.
func (s *session) checkNode(plugin swap.Status) *check.Result {
	seen, observing := agent.AskOwnAgent(s.ctx)
	host, err := check.ReadHost()
	if err != nil {
		s.err = errors.Join(s.err, fmt.Errorf("read the host's links and routes: %w", err))
	}
	result := check.NewResult(s.reader)
	result.Node(check.Facts{
		Context: s.ctx, Node: s.node, Report: s.report, Plugin: plugin, Host: host, NoRuntime: s.kernelOnly(),
		KernelErr: kernel.New().CanAsk(), Now: s.clock(), MaxPods: check.ReadMaxPods(),
		Observing: observing, Turnover: seen,
	})
	return result
}

func (s *session) showCheck(result *check.Result, strict bool) (err error) {
	if s.output == asJSON {
		err = report.WriteIndented(s.stdout, checkDocument{s.outcome(), result})
	} else {
		for _, text := range result.Passed {
			err = errors.Join(err, s.println("ok: "+text))
		}
		err = errors.Join(err, s.showProblems("warning", result.Warnings), s.showProblems("problem", result.Problems))
	}
	if n := len(result.Problems); n > 0 {
		return errors.Join(err, fmt.Errorf("found %s", table.Plural(n, "problem")))
	} else if n := len(result.Warnings); n > 0 && strict {
		return errors.Join(err, fmt.Errorf("found %s", table.Plural(n, "warning")))
	}
	return err
}

func (s *session) showProblems(label string, problems []check.Problem) (err error) {
	for _, p := range problems {
		parts := slices.DeleteFunc([]string{label, p.File, p.Key, p.Message},
			func(part string) bool { return part == "" })
		err = errors.Join(err, s.println(strings.Join(parts, ": ")+" ["+string(p.Code)+"]"),
			s.println("  remedy: "+p.Remedy))
	}
	return err
}

// checkDocument is the output of check.
type checkDocument struct {
	report.Outcome
	*check.Result
}
