package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/cri"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/internal/teardown"
	"github.com/ipamlocal/ipam-local/gc/kernel"
)

// session is one command's look at the node.
type session struct {
	*options
	stdout io.Writer
	style  report.Style
	node   *node.Node
	report *gc.Report
	// err is all that has gone wrong so far.
	err error
}

// examine checks the flags, finds the node's networks, runs work on them and
// hands the outcome to show.
func (o *options) examine(cmd *cobra.Command, work func(*gc.Collector, context.Context) *gc.Report, show func(*session) error) error {
	if err := o.check(); err != nil {
		return err
	}
	if cmd.Flags().Changed("network") && len(o.networks) == 0 {
		return errors.New("--network is empty") // an unset variable must not mean every network
	}
	stdout, stderr := cmd.OutOrStdout(), cmd.ErrOrStderr()
	s := &session{options: o, stdout: stdout, style: report.Style{Terminal: isTerminal(stdout)}}
	s.style.Colour = s.style.Terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"

	progress := showProgress(stderr, isTerminal(stderr) && os.Getenv("TERM") != "dumb")
	search := o.search()
	s.node, s.err = node.Discover(search)
	collector := &gc.Collector{
		Targets: s.node.Targets(), Cache: s.node.Cache, Kernel: kernel.New(), Clock: search.Clock,
		Grace: o.grace, OrphanGrace: o.orphanGrace, LockTimeout: o.timeout, DryRun: o.dryRun, Progress: progress.changed,
		Sleep: func(ctx context.Context, d time.Duration) error {
			progress.set("waiting for any ADD in flight, to look again")
			return sleep(ctx, d)
		},
	}
	if !o.noRuntime {
		collector.Runtime = cri.Runtimes{Search: cri.AsCrictl(o.sockets), Timeout: o.timeout}
	}
	if o.teardown {
		collector.Teardown = teardown.Replayer{BinDirs: o.binDirs, CacheDir: o.cacheDir, Timeout: o.timeout, Stderr: stderr}.Sandbox
	}
	if s.err != nil && len(collector.Targets) == 0 {
		s.report = new(gc.Report) // a wrong path or name is the whole story
	} else {
		s.report = work(collector, cmd.Context())
	}
	progress.stop()

	for _, name := range []string{"cni-conf-dir", "cni-cache-dir"} { // the defaults need not exist
		if f := cmd.Flag(name); f.Changed {
			if _, err := os.Stat(f.Value.String()); err != nil {
				s.node.Warnings = append(s.node.Warnings, fmt.Errorf("--%s: %w", name, err))
			}
		}
	}
	for _, warning := range s.node.Warnings {
		fmt.Fprintln(stderr, "ipam-gc: warning:", report.Escape(warning.Error()))
	}
	s.err = errors.Join(s.err, s.report.Err(), cmd.Context().Err())
	if err := errors.Join(s.err, show(s)); err != nil {
		return failure{err}
	}
	return nil
}

// blank reports whether the command failed before it had anything to show.
func (s *session) blank() bool { return s.err != nil && len(s.report.Networks) == 0 }

func (s *session) outcome() report.Outcome {
	return report.Outcome{Complete: s.report.Doubt == nil && !s.blank(), Errors: errorLines(s.err)}
}

func (s *session) println(text string) error {
	_, err := fmt.Fprintln(s.stdout, report.Escape(text))
	return err
}

func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
