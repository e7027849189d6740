package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/internal/teardown"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/store"
)

// session is one command's look at the node.
type session struct {
	*options
	ctx            context.Context
	stdout, stderr io.Writer
	style          report.Style
	clock          store.Clock
	node           *node.Node
	report         *gc.Report
	// runtimeAbsent is whether the host turned out to have no CRI runtime.
	runtimeAbsent bool
	// err is all that has gone wrong so far.
	err error
}

// begin checks the flags. Its error is wrong usage.
func (o *options) begin(cmd *cobra.Command) (*session, error) {
	s := &session{
		options: o, ctx: cmd.Context(), stdout: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr(),
		clock: store.SystemClock(), report: new(gc.Report),
	}
	s.style.Style = table.StyleOf(s.stdout)
	return s, o.check(cmd.Flags())
}

// discover finds the node's networks. With askRuntime, the runtime says where to look.
func (s *session) discover(askRuntime bool) {
	search := s.search()
	if askRuntime && !s.noRuntime {
		search.Runtime = s.runtime.Info(s.ctx)
	}
	s.node, s.err = node.Discover(search)
	for flag, dir := range map[string]string{"cni-conf-dir": search.ConfDir, "cni-cache-dir": search.CacheDir} {
		if _, err := os.Stat(dir); dir != "" && err != nil {
			s.node.Warnings = append(s.node.Warnings, fmt.Errorf("--%s: %w", flag, err))
		}
	}
}

// work is what a command asks of the collector.
type work func(*gc.Collector, context.Context) *gc.Report

// examine finds the node's networks, runs do on them and hands the outcome to show.
func (o *options) examine(cmd *cobra.Command, do work, show func(*session) error) error {
	s, err := o.begin(cmd)
	if err != nil {
		return err
	}
	progress := showProgress(s.stderr, table.StyleOf(s.stderr).Terminal && os.Getenv("TERM") != "dumb")
	s.discover(true)
	s.collect(do, progress)
	progress.stop()
	s.warn()
	return s.end(show(s))
}

func (s *session) collect(do work, progress *progress) {
	if s.err != nil && len(s.node.Networks) == 0 {
		return // a wrong path or name is the whole story
	}
	collector := &gc.Collector{
		Targets: s.node.Targets(), Cache: s.node.Cache, Kernel: kernel.New(), Clock: s.clock,
		Grace: s.grace, OrphanGrace: s.orphanGrace, LockTimeout: s.timeout, LookTimeout: s.timeout,
		DryRun: s.dryRun, Progress: progress.changed,
		Sleep: func(ctx context.Context, d time.Duration) error {
			progress.set("waiting for any CNI call in flight, to look again")
			return gc.Sleep(ctx, d)
		},
	}
	s.runtimeAbsent = !s.noRuntime && s.node.Runtime.Name == "" && s.runtime.Absent(s.ctx) &&
		!s.node.ShowsKubernetes(s.ctx)
	if !s.kernelOnly() {
		collector.Runtime = s.runtime
	}
	replayer := teardown.Replayer{
		ConfDirs: s.node.ConfDirs, BinDirs: s.node.Plugins.Runtime, Timeout: s.timeout, Stderr: s.stderr,
	}
	collector.ReplayDEL = replayer.Ended
	if s.teardown {
		collector.Teardown = replayer.Sandbox
	}
	s.report = do(collector, s.ctx)
	s.reader.AddToReasons(s.report)
	s.err = errors.Join(s.err, s.report.Err(), s.ctx.Err())
}

func (s *session) kernelOnly() bool { return s.noRuntime || s.runtimeAbsent }

// noRuntimeNote is how a command says that it has done without a runtime.
const noRuntimeNote = "this host has no CRI runtime, so only the kernel was asked"

func (s *session) warn() {
	if errs := s.node.DefaultsErrors; len(errs) > 0 {
		fmt.Fprintf(s.stderr, "ipam-gc: warning: %s is ignored: %s\n", netconf.DefaultsFile,
			table.Escape(errs[0].Error()))
	}
	for _, warning := range s.node.Warnings {
		fmt.Fprintln(s.stderr, "ipam-gc: warning:", table.Escape(warning.Error()))
	}
}

// end returns all that went wrong, as the failure of a command that was used rightly.
func (s *session) end(showErr error) error {
	if err := errors.Join(s.err, showErr); err != nil {
		return failure{err}
	}
	return nil
}

// blank reports whether the command failed before it had anything to show.
func (s *session) blank() bool { return s.err != nil && len(s.report.Networks) == 0 }

func (s *session) outcome() report.Outcome {
	return report.Outcome{
		Complete: s.report.Complete() && !s.blank(), Errors: errorLines(s.err), KernelOnly: s.kernelOnly(),
	}
}

func (s *session) println(text string) error {
	_, err := fmt.Fprintln(s.stdout, table.Escape(text))
	return err
}

// noteAbsentRuntime ends a table.
func (s *session) noteAbsentRuntime() error {
	if !s.runtimeAbsent {
		return nil
	}
	return s.println(noRuntimeNote)
}
