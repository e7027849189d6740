package cli

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc/internal/report"
	"github.com/ipamlocal/ipam-local/gc/internal/visit"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/progress"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// session is one command's visit to the node, with where its output goes.
type session struct {
	*options
	*visit.Visit
	ctx    context.Context
	stdout io.Writer
	style  report.Style
}

// begin checks the flags. Its error is wrong usage.
func (o *options) begin(cmd *cobra.Command) (*session, error) {
	if err := o.check(cmd.Flags()); err != nil {
		return nil, err
	}
	o.plan.Stderr = cmd.ErrOrStderr()
	s := &session{options: o, Visit: visit.Begin(o.plan), ctx: cmd.Context(), stdout: cmd.OutOrStdout()}
	s.style.Style = table.StyleOf(s.stdout)
	return s, nil
}

// examine finds the node's networks, runs do on them and hands the outcome to show.
func (o *options) examine(cmd *cobra.Command, do visit.Work, show func(*session) error) error {
	s, err := o.begin(cmd)
	if err != nil {
		return err
	}
	line := progress.OnTerminal(s.Stderr, "reading reservations and asking what is alive")
	s.Discover(s.ctx)
	s.Collect(s.ctx, do, line)
	line.Stop()
	s.warn()
	return s.end(show(s))
}

// noRuntimeNote is how a command says that it has done without a runtime.
const noRuntimeNote = "this host has no CRI runtime, so only the kernel was asked"

func (s *session) warn() {
	if errs := s.Node.DefaultsErrors; len(errs) > 0 {
		fmt.Fprintf(s.Stderr, "ipam-gc: warning: %s is ignored: %s\n", netconf.DefaultsFile,
			table.Escape(errs[0].Error()))
	}
	for _, warning := range s.Node.Warnings {
		fmt.Fprintln(s.Stderr, "ipam-gc: warning:", table.Escape(warning.Error()))
	}
}

// end returns all that went wrong, as the failure of a command that was used rightly.
func (s *session) end(showErr error) error {
	if err := errors.Join(s.Err, showErr); err != nil {
		return failure{err}
	}
	return nil
}

// blank reports whether the command failed before it had anything to show.
func (s *session) blank() bool { return s.Err != nil && len(s.Report.Networks) == 0 }

func (s *session) outcome() output.Outcome {
	return output.Outcome{
		Complete: s.Report.Complete() && !s.blank(), Errors: errorLines(s.Err), KernelOnly: s.KernelOnly(),
	}
}

func (s *session) println(text string) error {
	_, err := fmt.Fprintln(s.stdout, table.Escape(text))
	return err
}

// noteAbsentRuntime ends a table.
func (s *session) noteAbsentRuntime() error {
	if !s.RuntimeAbsent {
		return nil
	}
	return s.println(noRuntimeNote)
}
