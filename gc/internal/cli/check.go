package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc/internal/check"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/engine"
)

func checkCommand(o *options) *cobra.Command {
	return &cobra.Command{
		Use:   "check [FILE...]",
		Short: "Check CNI configs, or this whole node",
		Long: `With files, report all that ADD would refuse, keys that seem misspelt, and networks
that overlap. A file is a .conf, a .conflist, or YAML with a ConfigMap or a
NetworkAttachmentDefinition. A directory stands for such files in it, and - for
standard input. That needs no root and no node.

With none, check this node: its configs, the IPAM binary that the runtime runs, the
runtime and the kernel's evidence, the collector, and the room in each range.

It changes nothing, and exits with 1 if it finds a problem.`,
		Example: `  ipam-gc check 10-podnet.conflist manifests/*.yaml
  kubectl get net-attach-def -A -o yaml | ipam-gc check -
  ipam-gc check`,
		RunE: func(cmd *cobra.Command, files []string) error {
			s, err := o.begin(cmd)
			if err != nil {
				return err
			}
			result := check.NewResult()
			if len(files) > 0 {
				result.Files(files)
			} else {
				s.checkNode(result)
			}
			return s.end(s.showCheck(result))
		},
	}
}

func (s *session) checkNode(result *check.Result) {
	s.discover(true)
	found := s.err
	progress := showProgress(s.stderr, false)
	s.collect((*engine.Collector).Survey, progress)
	progress.stop()
	if s.report.Complete() {
		found = s.err
	}
	s.err = found // a missing witness is one of the problems
	result.Node(check.Facts{
		Node: s.node, Report: s.report, Plugin: swap.Inspect(s.ctx, s.node.BinDirs), NoRuntime: s.kernelOnly(),
		Now: s.clock(), Reader: s.reader, MaxPods: check.MaxPods(),
	})
}

func (s *session) showCheck(result *check.Result) (err error) {
	if s.output == asJSON {
		err = report.WriteIndented(s.stdout, checkDocument{s.outcome(), result})
	} else {
		for _, text := range result.Passed {
			err = errors.Join(err, s.println("ok: "+text))
		}
		for _, p := range result.Problems {
			parts := slices.DeleteFunc([]string{"problem", p.File, p.Key, p.Message}, func(part string) bool { return part == "" })
			err = errors.Join(err, s.println(strings.Join(parts, ": ")), s.println("  remedy: "+p.Remedy))
		}
	}
	if n := len(result.Problems); n > 0 {
		return errors.Join(err, fmt.Errorf("found %s", report.Plural(n, "problem")))
	}
	return err
}

// checkDocument is the output of check.
type checkDocument struct {
	report.Outcome
	*check.Result
}
